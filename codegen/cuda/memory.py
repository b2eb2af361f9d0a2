"""A thread's loads and stores in a tile.

Runs move as vectors where a test at run time finds them aligned and whole, and else element by element.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from functools import reduce
from operator import or_

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block, array_name, stored_as
from scanfold.codegen.cuda.places import WORTH_A_BRANCH, Place
from scanfold.codegen.cuda.source import C_TYPES, CudaBuilder, Registers
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Part
from scanfold.dsl.programs import parts
from scanfold.schedules.cuda_tilings import Layout, Point

_WORD = 4
Spot = Callable[[Point], tuple[Value, Value]]  # Where a run lies in shared memory: a pointer and an offset.


def is_aligned(block: Block, array: Array, width: int) -> Value:
    """Whether vectors of `width` elements are aligned in every row. All threads of the grid agree."""
    builder, size = block.builder, width * dtypes.itemsize(array.dtype)
    strides = (block.stride(array, axis) for axis in array.axes if axis != array.unit)
    whole = (reduce(or_, strides, builder.const(0, "int64")).to("int32") & width - 1).equals(0)
    return (
        builder.call("sf_is_aligned", "bool", block.pointer(array), builder.const(0, "int64"), builder.int(size))
        & whole
    )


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

    def run_of(self, point: Point) -> Point:
        index = self.layout.index(point, self.unit)
        return self.layout.moved(point, self.unit, index - index % self.width)

    def _cell(self, point: Point, part: Part) -> int:
        within = self.layout.index(point, self.unit) % self.width
        return (self._numbers[self.run_of(point)] * self.width + within) * len(self.parts) + self.parts.index(part)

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

    def _walk(self, place: Place, start: Value) -> Iterator[tuple[Point, Value, Value]]:
        """Each run with a pointer and an offset, which follow from those before."""
        strided, last = [axis for axis in self.array.axes if axis != self.unit], self.runs[0]
        builder, data = self.block.builder, self.block.pointer(self.array)
        pointer, address = data, builder.call("sf_address", "int64", data, start)
        for run in self.runs:
            steps = [(axis, step) for axis in strided if (step := place.offset(axis, run) - place.offset(axis, last))]
            if steps:
                moves = (self._stride(axis) * (step * dtypes.itemsize(self.dtype)) for axis, step in steps)
                address, last = builder.call("sf_afresh", "int64", sum(moves, address)).held("address"), run
                pointer, start = builder.call("sf_at", "uint64", data, address), builder.const(0, "int64")
            yield run, pointer, start + place.offset(self.unit, run) * len(self.parts)

    def _word(self, run: Point) -> Value:
        return self.block.builder.int(self._numbers[run] * self.width * dtypes.itemsize(self.array.dtype) // _WORD)

    def _move_vectors(self, verb: str, place: Place, wanted: Value, spot: Spot | None = None) -> None:
        """Between memory and the registers, or the `spot` of each run. The usual tile passes one test for all."""
        builder, whole, start = self.block.builder, place.is_whole(self.array.axes), self._start(place)

        def move(form: str, run: Point, *rest: Value) -> None:
            own = spot(run) if spot else (self.cells.pointer, self._word(run))
            builder.do(f"sf_{verb}_{form}<{self.width * len(self.parts)}>", *own, *rest)

        if whole is not None:
            on_a_vector = (place.windows[self.unit].origin.to("int32") & self.width - 1).equals(0)
            with builder.when(whole & on_a_vector & is_aligned(self.block, self.array, self.width)):
                for run, pointer, offset in self._walk(place, start):
                    move("vector", run, pointer, offset, wanted)
        with builder.otherwise() if whole is not None else nullcontext():
            self._move_with_tests(move, place, start, wanted)

    def _move_with_tests(self, move: Callable[..., None], place: Place, start: Value, wanted: Value) -> None:
        builder, size = self.block.builder, self.width * dtypes.itemsize(self.array.dtype)
        quick = builder.call("sf_is_aligned", "bool", self.block.pointer(self.array), start, builder.int(size))
        others = [axis for axis in self.array.axes if axis != self.unit]
        for axis in others:
            if self.layout[axis].count > 1:
                quick = quick & (self.block.stride(self.array, axis) & self.width - 1).equals(0)
        with builder.when(quick & place.has_whole_vectors(self.unit, self.width)):
            for run, pointer, offset in self._walk(place, start):
                move("vector", run, pointer, offset, wanted & place.exists(self.array.axes, run))
        with builder.otherwise():
            for run, pointer, offset in self._walk(place, start):
                low, high = place.bounds(self.unit, run)
                low, high = builder.int(0 if low is None else low), builder.int(self.width if high is None else high)
                high = builder.select(wanted & place.exists(others, run), high, 0)
                move("ragged", run, pointer, offset, low * len(self.parts), high * len(self.parts))

    def load(self, place: Place, wanted: Value | None = None) -> "Transfer":
        """What does not exist, or is not wanted, is 0."""
        wanted = self.block.builder.flag(True) if wanted is None else wanted
        if self.vectors:
            self._move_vectors("load", place, wanted)
        else:
            self._move_elements(self._load_element, place, wanted)
        return self

    def _move_elements(self, move: Callable[[Point, Value, Value, Value], None], place: Place, wanted: Value) -> None:
        """`move` takes a point, its pointer and offset, and whether to move it. Many are worth one test for all."""
        builder, start = self.block.builder, self._start(place)
        whole = place.is_whole(self.array.axes) if len(self.runs) >= WORTH_A_BRANCH else None
        if whole is not None:
            with builder.when(whole):
                for point, pointer, offset in self._walk(place, start):
                    move(point, pointer, offset, wanted)
        with builder.otherwise() if whole is not None else nullcontext():
            for point, pointer, offset in self._walk(place, start):
                move(point, pointer, offset, wanted & place.exists(self.array.axes, point))

    def _load_element(self, point: Point, pointer: Value, offset: Value, wanted: Value) -> None:
        for at, part in enumerate(self.parts):
            self.cells[self._cell(point, part)] = self.block.load(pointer, offset + at, self.dtype, wanted)

    def prefetch(self, place: Place) -> None:
        """Asks the device's cache for the tile."""
        for run, pointer, offset in self._walk(place, self._start(place)):
            self.block.builder.do("sf_prefetch", pointer, offset, place.exists(self.array.axes, run))

    def put(self, values: Mapping[tuple[Point, Part], Value]) -> None:
        """Sets registers. With vectors, `values` must cover whole runs."""
        dtype, call = self.array.dtype, self.block.builder.call
        cells = {self._cell(*key): value.to(dtypes.computed_in(dtype)) for key, value in values.items()}
        for at in sorted(cells):
            if dtype not in dtypes.HALVES and self.vectors:
                set_element(self.cells, at, cells[at].to(self.dtype))
            elif dtype not in dtypes.HALVES:
                self.cells[at] = cells[at].to(self.dtype)
            elif not self.vectors:
                self.cells[at] = call(f"sf_pack_{dtype}", "uint32", cells[at], cells[at]).to(self.dtype)
            elif at % 2:
                self.cells[at // 2] = call(f"sf_pack_{dtype}", "uint32", cells[at - 1], cells[at])

    def store(self, place: Place, wanted: Value, written: Collection[Part], spot: Spot | None = None) -> None:
        """From the registers, or the `spot` of each run. With vectors, every part must be `written`."""

        def store_element(point: Point, pointer: Value, offset: Value, exists: Value) -> None:
            if spot:
                self.take(point, spot)
            for at, part in enumerate(self.parts):
                if part in written:
                    self.block.store(pointer, offset + at, self.cells[self._cell(point, part)], exists)

        if self.vectors:
            if spot:
                for run in self.runs:
                    self.take(run, spot)
            self._move_vectors("store", place, wanted)
        else:
            self._move_elements(store_element, place, wanted)

    def fetch(self, place: Place, spot: Spot) -> None:
        """Starts copying the tile to shared memory. Vectors go past the registers."""
        always = self.block.builder.flag(True)

        def fetch_element(point: Point, pointer: Value, offset: Value, exists: Value) -> None:
            self._load_element(point, pointer, offset, exists)
            self.share(point, spot, always)  # At once, or the registers could not hold them all.

        with self.block.builder.when(self.block.is_first_of(~self.layout.bits(self.array.axes))):
            if self.vectors:
                self._move_vectors("fetch", place, always, spot)
            else:
                self._move_elements(fetch_element, place, always)

    def share(self, run: Point, spot: Spot, wanted: Value) -> None:
        """Writes a run's registers to shared memory."""
        (pointer, offset), count = spot(run), self.width * len(self.parts)
        if self.vectors:
            self.block.builder.do(
                f"sf_share_vector<{count}>", self.cells.pointer, self._word(run), pointer, offset, wanted
            )
            return
        for at, part in enumerate(self.parts):
            self.block.store(pointer, offset + at, self.cells[self._cell(run, part)], wanted)

    def take(self, run: Point, spot: Spot) -> None:
        """Reads a run's registers from shared memory."""
        (pointer, offset), count, builder = spot(run), self.width * len(self.parts), self.block.builder
        if self.vectors:
            builder.do(
                f"sf_load_vector<{count}>", self.cells.pointer, self._word(run), pointer, offset, builder.flag(True)
            )
            return
        for at, part in enumerate(self.parts):
            self.cells[self._cell(run, part)] = self.block.load(pointer, offset + at, self.dtype)
