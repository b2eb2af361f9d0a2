"""Takes a block's rows through the passes of a launch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from scanfold.codegen.builder import Value, Variable
from scanfold.codegen.cuda import folds
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.cuda.checkpoints import Checkpoints
from scanfold.codegen.cuda.grids import Grid, window_at
from scanfold.codegen.cuda.memory import Transfer
from scanfold.codegen.cuda.parking import Parking, Visit
from scanfold.codegen.cuda.places import Place, Window
from scanfold.codegen.cuda.staging import SharedTile, Total
from scanfold.codegen.cuda.teams import Team
from scanfold.codegen.cuda.tiles import Tile
from scanfold.codegen.expressions import State as Fields
from scanfold.dsl.ir import Array, Fold, Node, Store
from scanfold.schedules.cuda_staging import Staging, coalesced, own_reads, roots_of, staging, summand, trips
from scanfold.schedules.cuda_tilings import Layout, Tiling
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import Pass

Visitor = Callable[[Tile, int], None]  # Emits what can be done once the folds have reached an item.


def by_array(stores: Iterable[Store]) -> list[list[Store]]:
    return [list(alike) for _, alike in groupby(sorted(stores, key=lambda s: s.array.name), lambda s: s.array)]


class Sweep:
    """The code for the rows in `windows`. With `exact` it is the reference's loop.

    writes:  whether the thread writes at all.
    adding:  whether earlier rows of the group have already left their sums.
    """

    def __init__(
        self,
        grid: Grid,
        launch: Launch,
        tiling: Tiling,
        windows: Mapping[str, Window],
        writes: Value,
        adding: Value | None,
        exact: bool,
    ) -> None:
        self.grid, self.launch, self.tiling, self.writes, self.adding = grid, launch, tiling, writes, adding
        self.block: Block = grid.block
        self.builder, self.sweep, self.spread = self.block.builder, launch.sweep, tiling.layout[launch.sweep]
        self.team = Team(self.block, self.spread, tiling.cluster, grid.rank)
        self.stretch = grid.stretch(launch, tiling, windows)
        self.row = Tile(self.block, launch, tiling.layout, {**windows, self.sweep: self.stretch.window(grid.rank)})
        chain = grid.chain(self.team) if tiling.levels else None
        self.runs = {fold: folds.running(self.row, fold, self.team, tiling.wide, exact, chain) for fold in launch.folds}
        self.checkpoints: dict[Fold, Checkpoints] = {}

    def run(self, kept: Sequence[Store] = ()) -> Tile:
        """Leaves out the `kept` stores of a held row, and gives the row with all final states."""
        done: set[Fold] = set()
        if self.tiling.held:
            self._prefetch(lambda array: self.tiling.layout)
        for number, trip in enumerate(trips(self.launch), 1):
            self.builder.comment(f"Pass {number}{', from the end' if trip.reverse else ''}.")
            if self.tiling.held:
                self._held(trip, done, kept)
            else:
                self._streamed(trip)
        self.write(self.row, (store for store in self.launch.stores if self.sweep not in store.array.axes))
        return self.row

    def write(self, tile: Tile, stores: Iterable[Store]) -> None:
        for alike in by_array(stores):
            summed = self.launch.sums(alike[0])
            tile.store(alike, self.writes & self.grid.owns(alike[0].array), self.adding if summed else None)

    def _advance(
        self, tile: Tile, trip: Pass, carries: Mapping[Fold, Fields | None], visit: Visitor
    ) -> dict[Fold, Fields]:
        """Item by item, so that a state's registers are free again as soon as its users have had it."""
        progress = {fold: self.runs[fold].enter(tile, carries[fold]) for fold in self.launch.folds if fold in carries}
        advancing = {fold: found for fold, found in progress.items() if self.tiling.held or fold not in trip.replayed}
        if self.tiling.rounds and trip.replayed:
            for fold in trip.replayed:
                progress[fold].finish()
            tile.forget_cheap_values()
        for item in range(self.spread.count)[:: -1 if trip.reverse else 1]:
            for found in advancing.values():
                found.visit(item)
            visit(tile, item)
        return {fold: found.finish() for fold, found in advancing.items()}

    def _compute_stores(self, trip: Pass, tile: Tile, item: int) -> None:
        for store in trip.stores:
            self._compute(tile, summand(store.value) if self.launch.sums(store) else store.value, item)

    def _compute(self, tile: Tile, node: Node, item: int) -> None:
        for point in tile.layout.points(node.axes - {self.sweep}):
            tile.value(node, tile.layout.moved(point, self.sweep, item))

    def _held(self, trip: Pass, done: set[Fold], kept: Sequence[Store]) -> None:
        self.row.load(self.row.arrays(roots_of(trip)))
        fresh = dict.fromkeys(fold for fold in (*trip.replayed, *trip.carried) if fold not in done)
        done.update(fresh)
        carries = self._advance(self.row, trip, fresh, lambda tile, item: self._compute_stores(trip, tile, item))
        self.write(self.row, (store for store in trip.stores if store not in kept))
        folds.finish(self.row, self.team, {self.runs[fold]: carry for fold, carry in carries.items()})

    def _streamed(self, trip: Pass) -> None:
        if self.builder.depth and (trip.checkpointed or self.tiling.rounds):
            self.block.barrier()  # The rows before may still be reading.
        for fold in trip.checkpointed:
            self.checkpoints[fold] = Checkpoints(self.grid, self.runs[fold])
        plan = staging(self.launch, trip) if self.tiling.rounds and not self.tiling.parked else None
        trip = plan.trip if plan else trip
        carries = {fold: self.runs[fold].variables() for fold in trip.carried}
        if self.tiling.parked:
            self._parked(trip, carries)
        elif plan:
            self._staged(plan, carries)
        else:

            def body(tile: Tile, number: Value) -> None:
                self._round(tile, trip, carries, number, lambda tile, item: self._compute_stores(trip, tile, item))
                self.write(tile, trip.stores)

            self.row.hoist(roots_of(trip))
            with self._tiles(trip, {self.row: self.row.arrays(roots_of(trip))}) as (number, _, tiles):
                self._whole_or_ragged(tiles[0], lambda tile: body(tile, number))
        finals = {self.runs[fold]: {slot: held.value for slot, held in carries[fold].items()} for fold in trip.finished}
        folds.finish(self.row, self.team, finals)
        if trip.checkpointed:
            self.block.barrier()

    def _round(
        self, tile: Tile, trip: Pass, carries: Mapping[Fold, Mapping[int, Variable]], number: Value, visit: Visitor
    ) -> None:
        states: dict[Fold, Fields] = {f: {slot: held.get() for slot, held in carries[f].items()} for f in carries}
        for fold in trip.checkpointed:
            self.checkpoints[fold].save(number, states[fold])
        states |= {fold: self.checkpoints[fold].load(number, trip.reverse) for fold in trip.replayed}
        for fold, state in self._advance(tile, trip, states, visit).items():
            for slot, held in carries[fold].items():
                held.set(state[slot])

    def _whole_or_ragged(self, tile: Tile, body: Callable[[Tile], None]) -> None:
        """Whole tiles may get a copy of the code that masks nothing."""
        if not self.tiling.twice:
            body(tile)
            return
        whole, windows, in_use = self.builder.flag(True), {}, self.block.shared_in_use
        for axis in (self.sweep, *([self.launch.group.axis] if self.launch.group else [])):
            window = tile.place.windows[axis]
            if window.whole is not None:
                whole, windows[axis] = whole & window.whole, Window(window.origin)
        with self.builder.when(whole):
            body(tile.inside(windows))
        self.block.shared_in_use = in_use
        with self.builder.otherwise():
            body(tile.inside({}))

    @contextmanager
    def _tiles(self, trip: Pass, work: Mapping[Tile, Sequence[Array]]) -> Iterator[tuple[Value, Window, list[Tile]]]:
        """The loop over tiles. For each row given, it gives the tile with those arrays loaded."""
        count, stretch = self.stretch.tiles, self.stretch
        arrays = {row: [array for array in work[row] if self.sweep in array.axes] for row in work}

        def numbered(step: Value) -> Value:
            return count - 1 - step if trip.reverse else step

        def windows_at(window: Window) -> dict[str, Window]:
            """The rounds of a replay leave no registers for the offsets of the rows, so each tile finds them anew."""
            windows = {**self.row.place.windows, self.sweep: window}
            for axis in self.tiling.grid if self.tiling.rounds and trip.replayed else ():
                origin = self.builder.call("sf_afresh", "int64", windows[axis].origin).held("origin")
                windows[axis] = replace(windows[axis], origin=origin)
            return windows

        def load_ahead(step: Value) -> None:
            windows = windows_at(stretch.window(numbered(step)))
            for row, transfers in ahead.items():
                place = Place(self.block, row.layout, windows)
                for transfer in transfers:
                    transfer.load(place)

        ahead: dict[Tile, list[Transfer]] = {}
        if self.tiling.prefetch:
            ahead = {row: [Transfer(self.block, row.layout, array) for array in arrays[row]] for row in work}
            load_ahead(self.builder.const(0, "int64"))
        with self.builder.loop(count, "step") as step:
            number = numbered(step).held("tile")
            window = stretch.window(number)
            tiles = [row.inside(windows_at(window)) for row in work]
            for row, tile in zip(work, tiles, strict=True):
                tile.transfers |= {transfer.array: transfer.copy() for transfer in ahead.get(row, ())}
                tile.load(arrays[row])
            if ahead:
                with self.builder.when(step + 1 < count):
                    load_ahead(step + 1)
            yield number, window, tiles

    def _parked(self, trip: Pass, carries: Mapping[Fold, Mapping[int, Variable]]) -> None:
        inputs = [array for array in self.row.arrays(roots_of(trip)) if self.sweep in array.axes]
        parking = Parking(self.block, self.launch, self.tiling, inputs, by_array(trip.stores))
        windows = self.row.place.windows
        parking.fetch(windows)
        self._prefetch(lambda array: coalesced(array, self.launch, self.tiling))
        self.row.hoist(roots_of(trip))
        self.builder.do("sf_await_fetches")
        self.block.barrier()

        def body(tile: Tile) -> None:
            visit = Visit(parking, tile, trip.reverse)
            self._round(tile, trip, carries, self.builder.int(0), lambda tile, item: visit.leave(item))

        self._whole_or_ragged(self.row, body)
        self.block.barrier()
        parking.drain(windows, {store.array: self.writes & self.grid.owns(store.array) for store in trip.stores})

    def _prefetch(self, layout_of: Callable[[Array], Layout]) -> None:
        """Asks the cache for the tile of a later block, so that memory has work while this one computes or waits."""
        if not self.tiling.prefetches_others:
            return
        later, rows = self.grid.successor(self.row.place.windows)
        windows = {**rows, self.sweep: later.stretch(self.launch, self.tiling, rows).window(later.rank)}
        for array in own_reads(self.launch):
            place = Place(self.block, layout_of(array), windows)
            Transfer(self.block, place.layout, array).prefetch(place)

    def _staged(self, plan: Staging, carries: Mapping[Fold, Mapping[int, Variable]]) -> None:
        trip, block, in_use = plan.trip, self.block, self.block.shared_in_use
        operands, results = (
            [SharedTile(block, staged, self.launch, self.tiling) for staged in side]
            for side in (plan.operands, plan.results)
        )
        outlets = {store: coalesced(store.array, self.launch, self.tiling) for store in trip.stores}
        roots: dict[Layout, list[Node]] = {}
        for layout, node in (*((s.layout, s.node) for s in operands), *((at, s.value) for s, at in outlets.items())):
            roots.setdefault(layout, []).append(node)
        for staged in plan.totals:
            roots[coalesced(staged.array, self.launch, self.tiling)].append(summand(staged.node))
        cuts = [shared.node for shared in results]
        rows = {Tile(block, self.launch, layout, self.row.place.windows): nodes for layout, nodes in roots.items()}
        for row, nodes in rows.items():
            row.hoist(nodes, cuts)
        self.row.hoist([*trip.replayed, *trip.carried, *cuts], {shared.node for shared in operands})
        totals = [Total(SharedTile(block, total, self.launch, self.tiling), rows) for total in plan.totals]

        def fill_results(shift: Value, tile: Tile, item: int) -> None:
            for shared in results:
                batch = shared.batch(tile)
                if trip.replayed and shared.staged.summed:  # Its terms free the registers of the replayed states.
                    self._compute(tile, summand(shared.node), item)
                if item % batch == (0 if trip.reverse else batch - 1):
                    shared.fill(tile, shift, range(item - item % batch, item - item % batch + batch))

        with self._tiles(trip, {row: row.arrays(nodes, cuts) for row, nodes in rows.items()}) as (
            number,
            window,
            loaded,
        ):
            tiles, extent = {tile.layout: tile for tile in loaded}, self.spread.extent
            for shared in operands:
                shared.fill(tiles[shared.layout])
            block.barrier()
            assert window.high is not None
            high, count = window.high, ((window.high + (extent - 1)) // extent).held("rounds")
            with self.builder.loop(count if self.tiling.rounds > 1 else self.builder.int(1), "turn") as turn:
                index = (count - 1 - turn if trip.reverse else turn).held("round_index")
                shift = (index * extent).held("shift")

                def body(tile: Tile) -> None:
                    for shared in operands:
                        shared.supply(tile, shift)
                    position = number * self.tiling.rounds + index
                    self._round(tile, trip, carries, position, lambda tile, item: fill_results(shift, tile, item))

                part = window_at(window.origin + shift, high - shift, extent)
                self._whole_or_ragged(self.row.inside({self.sweep: part}), body)
            block.barrier()
            for layout in dict.fromkeys(outlets.values()):
                for shared in (*results, *(shared for shared in operands if shared.is_private(layout))):
                    shared.supply(tiles[layout])
                self.write(tiles[layout], (store for store in trip.stores if outlets[store] == layout))
            for total in totals:
                total.add(tiles[total.shared.layout])
        for total in totals:
            total.finish(self.row)
        block.barrier()
        block.shared_in_use = in_use
