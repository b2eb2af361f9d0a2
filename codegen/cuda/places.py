"""A thread's positions in a tile, and which of them exist."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block, axis_name
from scanfold.codegen.cuda.teams import Team
from scanfold.schedules.cuda_tilings import Layout, Point

WORTH_A_BRANCH = 8  # Positions of a thread, which then need no test each where all exist.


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

    def forget(self) -> None:
        """Later tests are made anew. The compiler would otherwise keep the result of each, in registers."""
        for axis, high in self._highs.items():
            self._highs[axis] = self.block.builder.call("sf_unfused", "int32", high).held("left")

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

    def has(self, axis: str, offset: Value) -> Value:
        """Whether the position exists that is so far from the thread's first."""
        low, inside = self.windows[axis].low, self.block.builder.flag(True)
        inside = inside if low is None else self.start(axis) + offset >= low
        return inside & (offset < self._highs[axis]) if axis in self._highs else inside

    def is_whole(self, axes: Iterable[str]) -> Value | None:
        """A test, the same for the whole block, that all positions exist; None if they never do."""
        flags = [self.windows[axis].whole for axis in axes if axis in self._highs]
        known = [flag for flag in flags if flag is not None]
        return reduce(Value.__and__, known, self.block.builder.flag(True)) if len(known) == len(flags) else None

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
