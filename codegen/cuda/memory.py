"""A thread's positions in a tile, and its loads and stores there.

Runs move as vectors where a test at run time finds them aligned and whole, and else element by element.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block, array_name, axis_name, stored_as
from scanfold.codegen.cuda.source import C_TYPES, CudaBuilder, Registers
from scanfold.codegen.cuda.teams import Team
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Part
from scanfold.dsl.programs import parts
from scanfold.schedules.cuda_tilings import Layout, Point

_WORD = 4


@dataclass(frozen=True)
class Window:
    """A tile's stretch of one axis. It starts at `origin`, and its positions from `low` and below `high` exist.

    A bound that is None holds for the whole tile. `whole` is the same in all of a block's threads, and true only if
    all positions exist.
    """

    origin: Value
    high: Value | None = None
    low: Value | None = None
    whole: Value | None = None


class Place:
    """Where a thread's positions are."""

    def __init__(self, block: Block, layout: Layout, windows: Mapping[str, Window]) -> None:
        self.block, self.layout, self.windows = block, layout, windows
        self._starts: dict[str, Value] = {}
        self._highs: dict[str, Value] = {}
        for spread in layout.spreads:
            team, name, high = Team(block, spread), axis_name(spread.axis), windows[spread.axis].high
            start = team.lanes.index * spread.run if spread.lanes > 1 else block.builder.int(0)
            start = start + team.warp * (spread.lanes * spread.count) if spread.warps > 1 else start
            self._starts[spread.axis] = start = start.held(f"first_{name}")
            if high is not None and (high.known is None or high.known < spread.extent):
                self._highs[spread.axis] = (high - start).held(f"left_{name}")

    def start(self, axis: str) -> Value:
        """The thread's first position, counted from the tile's."""
        return self._starts.get(axis, self.block.builder.int(0))

    def offset(self, axis: str, point: Point) -> int:
        return self.layout[axis].offset(self.layout.index(point, axis))

    def position(self, axis: str, point: Point) -> Value:
        return self.windows[axis].origin + (self.start(axis) + self.offset(axis, point))

    def bounds(self, axis: str, point: Point) -> tuple[Value | None, Value | None]:
        """`low` and `high`, counted from a point. A window never leaves out more than the start of a first run."""
        offset, low, high = self.offset(axis, point), self.windows[axis].low, self._highs.get(axis)
        return (
            low - self.start(axis) - offset if low is not None and offset < self.layout[axis].run else None,
            high - offset if high is not None else None,
        )

    def exists(self, axes: Iterable[str], point: Point) -> Value:
        flags = [self.block.builder.flag(True)]
        for axis in sorted(axes):
            if axis in self._highs:
                flags.append(self._highs[axis] > self.offset(axis, point))
            if (low := self.bounds(axis, point)[0]) is not None:
                flags.append(low <= 0)
        return reduce(Value.__and__, flags)

    def has_whole_vectors(self, axis: str, width: int) -> Value:
        """Whether no end of the window falls inside one of the thread's vectors."""
        spread, whole = self.layout[axis], self.block.builder.flag(True)
        if (low := self.windows[axis].low) is not None:
            whole = low <= self.start(axis)
        high = self.windows[axis].high
        if axis in self._highs and high is not None and (high.known is None or high.known % width):
            left = self._highs[axis]
            in_a_run = (left > 0) & (left <= spread.offset(spread.count - 1))
            in_a_run = in_a_run & ((left & spread.lanes * spread.run - 1) < spread.run)
            whole = whole & ((left & width - 1).equals(0) | ~in_a_run)
        return whole


def words_for(builder: CudaBuilder, dtype: str, count: int, name: str) -> Registers:
    return builder.registers("uint32", count * dtypes.itemsize(dtype) // _WORD, name)


def element(words: Registers, index: int, dtype: str) -> Value:
    return words.builder.call(f"sf_element<{C_TYPES[dtype]}>", dtype, words.pointer, words.builder.int(index))


def set_element(words: Registers, index: int, value: Value) -> None:
    words.builder.do(f"sf_set_element<{C_TYPES[value.dtype]}>", words.pointer, words.builder.int(index), value)


class Transfer:
    """Registers for a thread's share of a tile of an array, as it is in memory."""

    def __init__(self, block: Block, layout: Layout, array: Array, vectors: bool = True) -> None:
        self.block, self.layout, self.array, self.unit = block, layout, array, array.unit or ""
        self.dtype, self.parts = stored_as(array.dtype), parts(array.dtype)
        width = layout.width(array)
        self.vectors = vectors and width > 1 and width * dtypes.itemsize(array.dtype) >= _WORD
        self.width = width if self.vectors else 1
        points = layout.points(array.axes)
        self.runs = [point for point in points if layout.index(point, self.unit) % self.width == 0]
        self._numbers = {run: number for number, run in enumerate(self.runs)}
        count, name = len(points) * len(self.parts), f"tile_{array_name(array).removeprefix('arg_')}"
        builder = block.builder
        self.cells = (
            words_for(builder, self.dtype, count, name) if self.vectors else builder.registers(self.dtype, count, name)
        )

    def copy(self) -> "Transfer":
        other = Transfer(self.block, self.layout, self.array)
        for at in range(self.cells.count):
            other.cells[at] = self.cells[at]
        return other

    def _cell(self, point: Point, part: Part) -> int:
        index = self.layout.index(point, self.unit)
        number = self._numbers[self.layout.moved(point, self.unit, index - index % self.width)]
        return (number * self.width + index % self.width) * len(self.parts) + self.parts.index(part)

    def value(self, point: Point, part: Part) -> Value:
        at, dtype = self._cell(point, part), self.array.dtype
        raw = element(self.cells, at, self.dtype) if self.vectors else self.cells[at]
        value = self.block.builder.call(f"sf_from_{dtype}", "float32", raw) if dtype in dtypes.HALVES else raw
        return value.to(dtypes.computed_in(dtype)).held(f"in_{array_name(self.array).removeprefix('arg_')}")

    def _start(self, place: Place) -> Value:
        """The offset of the thread's first element, in the units that memory is read in."""
        terms = (place.position(axis, self.runs[0]) * self._stride(axis) for axis in self.array.axes)
        return sum(terms, self.block.builder.const(0, "int64")).held("offset")

    def _stride(self, axis: str) -> Value:
        return self.block.stride(self.array, axis) * len(self.parts)

    def _walk(self, place: Place, start: Value) -> Iterator[tuple[Point, Value]]:
        """Each run with its offset, which follows from the one before."""
        strided, last = [axis for axis in self.array.axes if axis != self.unit], self.runs[0]
        for run in self.runs:
            steps = [(axis, step) for axis in strided if (step := place.offset(axis, run) - place.offset(axis, last))]
            if steps:
                moved, last = sum((self._stride(axis) * step for axis, step in steps), start), run
                start = self.block.builder.call("sf_afresh", "int64", moved).held("offset")
            yield run, start + place.offset(self.unit, run) * len(self.parts)

    def _move_vectors(self, verb: str, place: Place, wanted: Value) -> None:
        builder, pointer, start = self.block.builder, self.block.pointer(self.array), self._start(place)
        count, size = self.width * len(self.parts), self.width * dtypes.itemsize(self.array.dtype)
        quick = builder.call("sf_is_aligned", "bool", pointer, start, builder.int(size))
        others = [axis for axis in self.array.axes if axis != self.unit]
        for axis in others:
            if self.layout[axis].count > 1:
                quick = quick & (self.block.stride(self.array, axis) & self.width - 1).equals(0)

        def move(form: str, run: Point, offset: Value, *bounds: Value) -> None:
            at = builder.int(self._numbers[run] * size // _WORD)
            builder.do(f"sf_{verb}_{form}<{count}>", self.cells.pointer, at, pointer, offset, *bounds)

        with builder.when(quick & place.has_whole_vectors(self.unit, self.width)):
            for run, offset in self._walk(place, start):
                move("vector", run, offset, wanted & place.exists(self.array.axes, run))
        with builder.otherwise():
            for run, offset in self._walk(place, start):
                low, high = place.bounds(self.unit, run)
                low, high = builder.int(0 if low is None else low), builder.int(self.width if high is None else high)
                high = builder.select(wanted & place.exists(others, run), high, 0)
                move("ragged", run, offset, low * len(self.parts), high * len(self.parts))

    def load(self, place: Place, wanted: Value | None = None) -> "Transfer":
        """What does not exist, or is not wanted, is 0."""
        wanted = self.block.builder.flag(True) if wanted is None else wanted
        if self.vectors:
            self._move_vectors("load", place, wanted)
            return self
        pointer = self.block.pointer(self.array)
        for point, offset in self._walk(place, self._start(place)):
            exists = wanted & place.exists(self.array.axes, point)
            for at, part in enumerate(self.parts):
                self.cells[self._cell(point, part)] = self.block.load(pointer, offset + at, self.dtype, exists)
        return self

    def store(self, place: Place, values: Mapping[tuple[Point, Part], Value], wanted: Value) -> None:
        """With vectors, `values` must have every part."""
        builder, dtype = self.block.builder, self.array.dtype
        cells = {self._cell(*key): value.to(dtypes.computed_in(dtype)) for key, value in values.items()}
        if not self.vectors:
            pointer = self.block.pointer(self.array)
            for point, offset in self._walk(place, self._start(place)):
                exists = wanted & place.exists(self.array.axes, point)
                for at, part in enumerate(self.parts):
                    if (value := cells.get(self._cell(point, part))) is not None:
                        raw = (
                            builder.call(f"sf_pack_{dtype}", "uint32", value, value)
                            if dtype in dtypes.HALVES
                            else value
                        )
                        self.block.store(pointer, offset + at, raw.to(self.dtype), exists)
            return
        if dtype in dtypes.HALVES:
            for at in range(self.cells.count):
                self.cells[at] = builder.call(f"sf_pack_{dtype}", "uint32", cells[2 * at], cells[2 * at + 1])
        else:
            for at in range(len(cells)):
                set_element(self.cells, at, cells[at].to(self.dtype))
        self._move_vectors("store", place, wanted)
