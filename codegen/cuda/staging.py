"""Moves a staged pass's operands and results through shared memory (see `schedules.cuda_staging`)."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda import folds
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.cuda.memory import element, set_element, words_for
from scanfold.codegen.cuda.teams import Team
from scanfold.codegen.cuda.tiles import Slots, Tile
from scanfold.codegen.lanes import doublings
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Fold
from scanfold.schedules.cuda_staging import Staged, coalesced, shelf
from scanfold.schedules.cuda_tilings import VECTOR_BYTES, Layout, Point, Tiling, doubled
from scanfold.schedules.launches import Launch

_BATCH = 8  # Items. The compiler starts no later item's reads before a write, so writes are gathered.


class SharedTile:
    """A staged value's tile. A `shift` is how far along the sweep a round starts in it."""

    def __init__(self, block: Block, staged: Staged, launch: Launch, tiling: Tiling) -> None:
        self.block, self.staged, self.node, self.sweep = block, staged, staged.node, launch.sweep
        self.shelf, self.layout = shelf(staged, launch, tiling), coalesced(staged.array, launch, tiling)
        self.pointer = block.shared(self.node.dtype, self.shelf.size * self.shelf.copies)

    def _base(self, tile: Tile, shift: Value | int) -> Value:
        starts = (tile.place.start(axis) * stride for axis, stride in self.shelf.strides.items())
        return sum(starts, self.block.builder.int(shift) * self.shelf.strides.get(self.sweep, 0)).held("shelf")

    def _offset(self, tile: Tile, point: Point) -> int:
        return sum(tile.place.offset(axis, point) * stride for axis, stride in self.shelf.strides.items())

    def _width(self, tile: Tile) -> int:
        size = dtypes.itemsize(self.node.dtype)
        return min(tile.layout[self.shelf.fastest or ""].run, VECTOR_BYTES // size) if size >= 4 else 1

    def is_private(self, layout: Layout) -> bool:
        """Whether each thread reads just what it wrote there, and so needs no barrier before it writes again."""
        return layout == self.layout and layout.bits(self.node.axes) == self.block.threads - 1

    def supply(self, tile: Tile, shift: Value | int = 0) -> None:
        """Makes the tile read the value from here, so that no register need keep it."""
        builder, dtype = self.block.builder, self.node.dtype
        base, width = self._base(tile, shift), self._width(tile)

        def read(offset: int) -> Value:
            if width == 1:
                return self.block.load(self.pointer, base + offset, dtype).held("staged")
            start = offset - offset % width
            if (self.node, start) not in tile.vectors:
                words = words_for(builder, dtype, width, "vector")
                at, always = builder.int(0), builder.flag(True)
                builder.do(f"sf_load_vector<{width}>", words.pointer, at, self.pointer, base + start, always)
                tile.vectors[self.node, start] = [element(words, index, dtype).held("staged") for index in range(width)]
            return tile.vectors[self.node, start][offset % width]

        def value(point: Point) -> Value:
            offsets = (self._offset(tile, point) + copy * self.shelf.size for copy in range(self.shelf.copies))
            return reduce(self._add, map(read, offsets))

        tile.sources[self.node] = value
        for point in tile.layout.points(self.node.axes):
            tile.values.pop((self.node, point), None)

    def _add(self, a: Value, b: Value) -> Value:
        return self.block.arithmetic.apply("add", [a, b], a.dtype).held("sum")

    def _write(self, base: Value, values: dict[int, Value], width: int, writes: Value) -> None:
        builder = self.block.builder
        for start in (offset for offset in values if offset % width == 0):
            if width == 1:
                self.block.store(self.pointer, base + start, values[start], writes)
                continue
            words = words_for(builder, self.node.dtype, width, "vector")
            for index in range(width):
                set_element(words, index, values[start + index])
            builder.do(f"sf_share_vector<{width}>", words.pointer, builder.int(0), self.pointer, base + start, writes)

    def batch(self, tile: Tile) -> int:
        """How many items are best written at once: at least enough for a value for each lane."""
        fold, count = self.node.args[0], tile.layout[self.sweep].count
        if self.sweep not in self.node.axes:
            return count
        if self.staged.summed and isinstance(fold, Fold) and (lanes := tile.layout[fold.axis].lanes) > 1:
            return min(count, max(_BATCH, doubled(lanes // tile.layout.count(self.node.axes - {self.sweep}))))
        return min(count, _BATCH)

    def fill(self, tile: Tile, shift: Value | int = 0, items: Sequence[int] | None = None) -> None:
        """Writes the value from the tile, at these items or at all."""
        layout, fold = tile.layout, self.node.args[0] if self.staged.summed else None
        points = layout.points(self.node.axes)
        if items is not None and self.sweep in self.node.axes:
            points = [point for point in points if layout.index(point, self.sweep) in items]
        base, width, distinct = self._base(tile, shift), self._width(tile), layout.bits(self.node.axes)
        if not isinstance(fold, Fold):
            values = {self._offset(tile, point): tile.value(self.node, point) for point in points}
            self._write(base, values, width, self.block.is_first_of(~distinct))
            return
        values, team = {}, Team(self.block, layout[fold.axis])
        for item in dict.fromkeys(layout.index(point, self.sweep) for point in points):
            slots = Slots(tile, fold, [0], item)
            values |= {self._offset(tile, slots.places[slot][1]): value for slot, value in slots.own_total().items()}
        base = base + team.warp * self.shelf.size if team.spread.warps > 1 else base
        distinct |= team.spread.bits
        for half in doublings(team.lanes.width):
            distance, values = self._halve(team, half, values)
            base, width = base + team.lanes.choose(partial(_bit, half), *map(self.block.builder.int, (distance, 0))), 1
            distinct &= ~0 if distance else ~(half * team.spread.stride)
        self._write(base.held("shelf"), values, width, self.block.is_first_of(~distinct))

    def _halve(self, team: Team, half: int, values: dict[int, Value]) -> tuple[int, dict[int, Value]]:
        """Adds up pairs of lanes. Where the values fall into two like sets, each lane takes charge of one, which
        halves the shuffles; the result then says how far apart the sets are."""
        lanes, offsets, test = team.lanes, sorted(values), partial(_bit, half)
        lower, upper = offsets[: len(offsets) // 2], offsets[len(offsets) // 2 :]
        distance = upper[0] - offsets[0]
        if [offset + distance for offset in lower] != upper:
            return 0, {
                at: self._add(value, lanes.take(value, lambda lane: lane ^ half)) for at, value in values.items()
            }
        sums = {}
        for at in lower:
            low, high = values[at], values[at + distance]
            given = lanes.take(lanes.choose(test, low, high), lambda lane: lane ^ half)
            sums[at] = self._add(lanes.choose(test, high, low), given)
        return distance, sums


class Total:
    """A sum along the sweep that is added up in the layout of a result. `rows` are the row in each layout."""

    def __init__(self, shared: SharedTile, rows: Iterable[Tile]) -> None:
        fold, self.shared = shared.node.args[0], shared
        assert isinstance(fold, Fold)
        self.row = next(row for row in rows if row.layout == shared.layout)
        self.run = folds.WideSum(self.row, fold, Team(shared.block, shared.layout[fold.axis]), wide=True)
        self.carry = self.run.variables()

    def add(self, tile: Tile) -> None:
        progress = self.run.enter(tile, {slot: held.get() for slot, held in self.carry.items()})
        for item in range(self.run.team.spread.count):
            progress.visit(item)
        for slot, value in progress.finish().items():
            self.carry[slot].set(value)

    def finish(self, sweeping: Tile) -> None:
        """Gives the sum to the threads that sweep."""
        folds.finish(self.row, self.run.team, {self.run: {slot: held.value for slot, held in self.carry.items()}})
        self.shared.fill(self.row)
        self.shared.block.barrier()
        self.shared.supply(sweeping)
        for point in sweeping.layout.points(self.shared.node.axes):
            sweeping.value(self.shared.node, point)


def _bit(bit: int, lane: Value) -> Value:
    return lane & bit
