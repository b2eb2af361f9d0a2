"""Which rows, and which stretch of the sweep, a block has."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import reduce

from scanfold.codegen import launching
from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block, axis_name
from scanfold.codegen.cuda.look_back import Chain, take_ticket
from scanfold.codegen.cuda.places import Place, Window
from scanfold.codegen.cuda.teams import Team
from scanfold.codegen.launching import Extent
from scanfold.dsl.ir import Array
from scanfold.schedules.cuda_staging import trips
from scanfold.schedules.cuda_tilings import Layout, Tiling
from scanfold.schedules.launches import Launch


def clamped(count: Value, most: int) -> Value:
    """A number of positions, as far as it matters to a tile."""
    return count.min(most).max(0).to("int32").held("high")


def window_at(origin: Value, count: Value, extent: int) -> Window:
    """Where `count` positions are left from `origin` on. No test reads the clamp: see `sf_unfused`."""
    return Window(origin, clamped(count, extent), whole=count >= extent)


@dataclass(frozen=True)
class Stretch:
    """The positions from `first` and below `end`, in `tiles` of `extent`.

    If any of the block's rows `shifts`, the first tile of this thread's row starts `shift` early.
    """

    first: Value
    end: Value
    extent: int
    tiles: Value
    shifts: Value | None = None
    shift: Value | None = None

    def window(self, tile: Value) -> Window:
        start = (self.first + tile.to("int64") * self.extent).held("start")
        if self.shift is None or self.shifts is None:
            return window_at(start, self.end - start, self.extent)
        origin, first = (start - self.shift).held("origin"), tile.equals(0)
        low, whole = tile.builder.select(first, self.shift, 0).held("low"), start + self.extent <= self.end
        return Window(origin, clamped(self.end - origin, self.extent), low, whole & ~(first & self.shifts))


class Grid:
    """`number` is that of the block, or of its cluster, among `blocks`."""

    def __init__(self, block: Block, launch: Launch, tiling: Tiling) -> None:
        self.block, self.launch, self.tiling, builder = block, launch, tiling, block.builder
        self._spans = {axis: tiling.layout[axis].extent for axis in tiling.grid}
        self._spans |= {launch.group.axis: launch.group.span} if launch.group else {}
        self._counts = {axis: launching.parts(block.extent(axis), span) for axis, span in self._spans.items()}
        self.blocks = launching.product(self._counts.values())
        self.longest: Extent = launch.split.span if launch.split else block.extent(launch.sweep)
        index = take_ticket(block) if tiling.levels else builder.verbatim("(int)blockIdx.x", "int32").held("block")
        self.rank = (index % tiling.cluster).held("rank") if tiling.cluster > 1 else builder.int(0)
        self._settle((index // tiling.cluster).held("number"))

    def _settle(self, number: Value) -> None:
        self.number, rest, tiling = number, number, self.tiling
        self._indices: dict[str, Value] = {}
        for axis in reversed(tiling.grid[1:]):
            count = self._count(axis).to("uint32")
            slower = (rest.to("uint32") // count).to("int32").held("slower")
            self._indices[axis], rest = (rest - slower * count.to("int32")).held(f"block_{axis_name(axis)}"), slower
        self._indices |= dict.fromkeys(tiling.grid[:1], rest)

    def _count(self, axis: str) -> Value:
        return self.block.count(f"count_{axis_name(axis)}", self._counts[axis])

    def _origin(self, axis: str) -> Value:
        index, split = self._indices[axis].to("int64"), self.launch.split
        if self.tiling.levels and split and axis == split.part and trips(self.launch)[0].reverse:
            return self._count(axis) - 1 - index
        return index * self._spans[axis]

    def _window(self, axis: str, origin: Value) -> Window:
        origin, extent = origin.held(f"origin_{axis_name(axis)}"), self.tiling.layout[axis].extent
        return window_at(origin, self.block.size(axis) - origin, extent) if extent > 1 else Window(origin)

    def windows(self) -> dict[str, Window]:
        """Along all axes but the sweep. Of a group, they cover the first rows."""
        builder, group = self.block.builder, self.launch.group
        windows = {axis: self._window(axis, self._origin(axis)) for axis in self.tiling.grid}
        windows |= {axis: Window(builder.const(0, "int64"), builder.int(size)) for axis, size in self.launch.inner}
        return windows | ({group.part: Window(self._indices[group.axis].to("int64"))} if group else {})

    @property
    def repeats(self) -> int:
        """How many times over a block must take rows to cover a group."""
        group = self.launch.group
        return group.span // self.tiling.layout[group.axis].extent if group else 1

    @contextmanager
    def each_rows(self, windows: Mapping[str, Window]) -> Iterator[tuple[dict[str, Window], Value | None]]:
        """The loop over a group. It gives the rows' windows, and whether other rows came before."""
        if self.launch.group is None or self.repeats == 1:
            yield dict(windows), None
            return
        axis, span = self.launch.group.axis, self.launch.group.span
        first, extent = windows[axis].origin, span // self.repeats
        count = (clamped(self.block.size(axis) - first, span) + (extent - 1)) // extent
        with self.block.builder.loop(count.held("repeats"), "repeat") as repeat:
            yield {**windows, axis: self._window(axis, first + repeat * extent)}, repeat > 0

    def successor(self, windows: Mapping[str, Window]) -> tuple["Grid", dict[str, Window]]:
        """The rows that follow these on the chip: the group's next, or else those of a block that starts later."""
        if self.launch.group and self.repeats > 1:
            axis = self.launch.group.axis
            origin = (windows[axis].origin + self.tiling.layout[axis].extent).min(self.block.size(axis) - 1)
            return self, {**windows, axis: self._window(axis, origin)}
        later, last = copy(self), self.block.count("count_blocks", self.blocks) - 1
        later._settle(last.min(self.number.to("int64") + self.tiling.ahead).to("int32").held("later"))
        return later, later.windows()

    def owns(self, array: Array) -> Value:
        """Whether this block is the one to write an array that lacks some of the grid's axes."""
        launch = self.launch
        flags = [self._indices[axis].equals(0) for axis in launch.repeats(array)]
        if launch.sweep not in array.axes:
            flags.append(self.rank.equals(0))
            if launch.split and launch.split.part not in array.axes:  # A chain's final state is in its last tile.
                flags.append(self._indices[launch.split.part].equals(self._count(launch.split.part) - 1))
        return reduce(Value.__and__, flags, self.block.builder.flag(True))

    def chain(self, team: Team) -> Chain:
        assert self.launch.split is not None
        part, number = self.launch.split.part, self.block.builder.const(0, "int64")
        others = [axis for axis in self.tiling.grid if axis != part]
        for axis in others:
            number = number * self._count(axis) + self._indices[axis]
        chains, bits = (
            launching.product(self._counts[axis] for axis in others),
            self.tiling.radix_bits(self.launch.sweep),
        )
        return Chain(team, self._indices[part], self._counts[part], number, chains, self.tiling.levels, bits)

    def stretch(self, launch: Launch, tiling: Tiling, windows: Mapping[str, Window]) -> Stretch:
        """A row that starts between vectors is taken to start a little early, so that its vectors are aligned.

        That goes by the strides and not by the address, so the order of merges is the same wherever the data lies.
        """
        builder, extent = self.block.builder, tiling.tile(launch.sweep)
        first, end = builder.const(0, "int64"), self.block.size(launch.sweep)
        if launch.split:
            first = (windows[launch.split.part].origin * launch.split.span).held("first")
            end = end.min(first + launch.split.span).held("end")
        array, shifts, shift, length = _aligned_to(launch, tiling), None, None, end - first
        if array is not None:
            last, axes = tiling.layout.width(array) - 1, [axis for axis in array.axes if axis != launch.sweep]
            rows = Layout(tuple(spread for spread in tiling.layout.spreads if spread.axis != launch.sweep))
            place, strides = Place(self.block, rows, windows), [self.block.stride(array, axis) for axis in axes]
            starts = (
                place.position(axis, rows.points([])[0]) * stride for axis, stride in zip(axes, strides, strict=True)
            )
            shifts = ~(reduce(lambda a, b: a | b, strides) & last).equals(0)
            shifts = (shifts & (length + last <= extent * tiling.cluster) if tiling.held else shifts).held("shifts")
            shift = builder.select(shifts, (reduce(Value.__add__, starts) & last).to("int32"), 0).held("shift")
            length = length + builder.select(shifts, last, 0)
        return Stretch(first, end, extent, ((length + (extent - 1)) // extent).held("tiles"), shifts, shift)


def _aligned_to(launch: Launch, tiling: Tiling) -> Array | None:
    """The array whose rows decide a shift, where rows are free to shift. Misaligned stores cost the most."""
    layout, sweep = tiling.layout, launch.sweep
    fixed = launch.inner or launch.group or tiling.rounds or (launch.split and tiling.held)
    if fixed or layout[sweep].threads == 1 or layout.count(launch.parallel) > 1:
        return None
    if not tiling.held and any(trip.checkpointed for trip in trips(launch)):
        return None
    arrays = [a for a in (*launch.writes, *launch.reads) if a.unit == sweep and len(a.axes) > 1 and layout.width(a) > 1]
    return max(arrays, key=lambda array: len(array.axes), default=None)
