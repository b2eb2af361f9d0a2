"""Advances the folds along the sweep by one tile.

A fold that needs order is an `Ordered`, whose carry is the state of all that came before. Any other is `Unordered`:
each thread carries the total of its own elements, and the threads' totals are merged once, at the end.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

from scanfold.codegen.builder import Value, Variable
from scanfold.codegen.cuda.teams import Team, select_state
from scanfold.codegen.cuda.tiles import Slots, Tile
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import doublings, scan_lanes, shift_lanes, take_state
from scanfold.dsl.ir import Const, Fold, Input, Node, State
from scanfold.schedules import algebra
from scanfold.schedules.cuda_picks import picked_by
from scanfold.schedules.cuda_tilings import Point
from scanfold.schedules.launches import workspace_array
from scanfold.schedules.plan import is_sum
from scanfold.schedules.rewrites import floor_of_leader

_LONGEST_ONTO_A_TOTAL = 32  # Each addition to a large sum rounds, so a longer run is summed apart from it.
LookBack = Callable[[Slots, Fields], Fields]  # Given a tile's total, the state of the tiles before it.


@dataclass(frozen=True)
class Progress:
    """A fold on its way through a tile. `visit` emits the work of one item, and `finish` gives the new carry."""

    visit: Callable[[int], object]
    finish: Callable[[], Fields]


class Running:
    """A fold over one row. `wide` is the tiling's."""

    def __init__(self, row: Tile, fold: Fold, team: Team, wide: bool) -> None:
        self.fold, self.team, self.used = fold, team, row.launch.used_fields(fold)
        self.slots = Slots(row, fold, fold.merge.closure(self.used))
        self.alone = team.spread.threads * team.blocks == 1
        # Products of gains are formed apart from the carry, so they need float64's range and precision.
        self.wide = wide and (self.alone or bool(algebra.gains(fold.merge, self.used)))

    def working(self, state: Fields) -> Fields:
        """In the precision of merges within a tile."""
        return self.slots.widened(state) if self.wide else self.slots.narrowed(state)

    def first_carry(self) -> Fields:
        raise NotImplementedError

    def variables(self) -> dict[int, Variable]:
        """To hold the carry from tile to tile."""
        return {slot: self.slots.block.builder.variable(value, "carry") for slot, value in self.first_carry().items()}

    def enter(self, tile: Tile, carry: Fields | None) -> Progress:
        """With no carry, the tile is the only one."""
        raise NotImplementedError


class Ordered(Running):
    def __init__(self, row: Tile, fold: Fold, team: Team, wide: bool, look_back: LookBack | None = None) -> None:
        super().__init__(row, fold, team, wide)
        self.scanned, self.look_back = fold in row.launch.scans, look_back
        self.carried, self._adds = fold.merge.closure(self.used, ("left",)), algebra.is_plain(fold.merge, "add")

    def first_carry(self) -> Fields:
        initial = self.slots.only(self.slots.of(self.fold.initial), self.carried)
        return self.working(initial) if self.alone else self.slots.widened(initial)

    def _in_order(self, items: range) -> range:
        return items[::-1] if self.fold.reverse else items

    def enter(self, tile: Tile, carry: Fields | None) -> Progress:
        slots, spread, parked = self.slots, self.team.spread, bool(tile.forgetful)
        carry = carry or self.first_carry()
        total: Fields | None = None
        if self.alone and not self.look_back:
            runs, starts = [self._in_order(range(spread.count))], [carry]
        else:
            chunks = self._in_order(range(spread.chunks))
            runs = [self._in_order(range(chunk * spread.run, (chunk + 1) * spread.run)) for chunk in chunks]
            if not parked:  # That has no registers for all its elements.
                slots.patch(tile)
            element = cache(lambda item: slots.element(item, tile))
            starts, total = self._starts(element, runs, carry)
        offset = None
        if total is not None and len(runs) == 1 and spread.run > _LONGEST_ONTO_A_TOTAL and self._adds:
            offset, starts = starts[0], [slots.identity()]
        histories = [[start] for start in starts]

        def forget() -> None:
            element.cache_clear()
            histories[:] = [[start] for start in starts]

        if parked and total is not None:
            tile.forgetful.append(forget)
            tile.forget()

        def step(state: Fields, item: int) -> Fields:
            if total is not None:
                return slots.merge(state, element(item))
            # A serial sweep is not checked, and so cannot trust the identity with a state that is not finite.
            merged, exists = slots.merge(state, slots.of(self.fold.elements, item, tile)), slots.exists(item, tile)
            return merged if exists.known else select_state(exists, merged, state)

        def state(item: int, after: bool) -> Fields:
            run, history = next(pair for pair in zip(runs, histories, strict=False) if item in pair[0])
            while len(history) <= run.index(item) + after:
                history.append(step(history[-1], run[len(history) - 1]))
            found = history[run.index(item) + after]
            return slots.merge(offset, found) if offset else found

        def view(field: int, after: bool, point: Point) -> Value:
            slot = slots.slot(field, point)
            return slots.narrowed({slot: state(tile.layout.index(point, self.fold.axis), after)[slot]})[slot]

        for field in self.used:
            tile.sources[State(self.fold, field, "before")] = partial(view, field, False)
            tile.sources[State(self.fold, field, "after")] = partial(view, field, True)
        if total is None:
            return Progress(lambda item: state(item, True), lambda: state(runs[0][-1], True))
        return Progress(lambda item: None, lambda: total)

    def _starts(
        self, element: Callable[[int], Fields], runs: Sequence[range], carry: Fields
    ) -> tuple[list[Fields], Fields]:
        """The state before each of the thread's runs, and the state after the tile."""
        slots, lanes, reverse, merge = self.slots, self.team.lanes, self.fold.reverse, self.slots.merge
        identity = self.working(slots.identity())
        befores: list[Fields] = []
        total: Fields | None = None
        for run in runs:
            own = reduce(merge, (self.working(element(item)) for item in run))
            scanned = scan_lanes(lanes, merge, own, reverse)
            if self.scanned:
                before = shift_lanes(lanes, scanned, identity, reverse)
                befores.append(merge(total, before) if total else before)
            of_chunk = take_state(lanes, scanned, lambda _: 0 if reverse else lanes.width - 1)
            total = merge(total, of_chunk) if total else of_chunk
        assert total is not None
        earlier, total = self.team.across_warps(merge, total, identity if self.scanned else None, reverse)
        if self.look_back:
            if earlier and len(befores) == 1:  # One state fewer is then kept meanwhile.
                befores, earlier = [merge(earlier, befores[0])], None
            carry = merge(carry, self.look_back(slots, slots.widened(total)))
        start = merge(self.working(carry), earlier) if earlier else self.working(carry)
        return [slots.narrowed(merge(start, before)) for before in befores], merge(carry, total)


class Unordered(Running):
    def __init__(self, row: Tile, fold: Fold, team: Team, wide: bool) -> None:
        super().__init__(row, fold, team, wide)
        self.wide_carry = wide or is_sum(fold) or not row.launch.inner

    def first_carry(self) -> Fields:
        identity = self.slots.identity()
        return self.slots.widened(identity) if self.wide_carry else identity

    def enter(self, tile: Tile, carry: Fields | None) -> Progress:
        slots, run = self.slots, self.team.spread.run
        totals: dict[int, Fields] = {}  # Of each run, since short chains round less, and overlap.

        def visit(item: int) -> None:
            element = self.working(slots.element(item, tile))
            totals[item // run] = slots.merge(totals[item // run], element) if item // run in totals else element

        def finish() -> Fields:
            if carry:
                return slots.merge(carry, reduce(slots.merge, totals.values()))
            slots.patch(tile)
            for item in range(self.team.spread.count):
                visit(item)
            return reduce(slots.merge, totals.values())

        return Progress(visit if carry else lambda item: slots.of(self.fold.elements, item, tile), finish)


class WideSum(Unordered):
    """Adds float32 terms in float64 throughout, so that their order needs no check."""

    def working(self, state: Fields) -> Fields:
        return self.slots.widened(state)


class Led(Unordered):
    """Takes the leader of a thread's items first, and then only adds: one exp an element."""

    def first_carry(self) -> Fields:
        merge = self.fold.merge
        assert merge.leader is not None
        floor = floor_of_leader(merge)
        assert isinstance(floor, Const)
        carry = super().first_carry()
        leaders = self.slots.only(carry, [merge.leader.field])
        return {**carry, **dict.fromkeys(leaders, self.slots.block.builder.const(floor.value, floor.dtype))}

    def enter(self, tile: Tile, carry: Fields | None) -> Progress:
        return Progress(
            lambda item: None, partial(self._advance, tile, carry or self.slots.narrowed(self.first_carry()))
        )

    def _stand_in(self, tile: Tile, name: str, field: int, state: Fields) -> Node:
        """A node for a field of a state."""
        axes, dtype = sorted(self.fold.field_axes(field) - {self.fold.axis}), self.fold.merge.identity[field].dtype
        node = Input(workspace_array(f"{name}.{field}.{self.fold.digest}", dtype, axes))
        tile.sources[node] = lambda point: state[self.slots.slot(field, point)]
        return node

    def _advance(self, tile: Tile, carry: Fields) -> Fields:
        slots, merge, builder = self.slots, self.fold.merge, tile.block.builder
        assert merge.leader is not None
        leader, items = merge.leader.field, range(self.team.spread.count)
        tops = dict(slots.only(carry, [leader]))
        for item in items:
            for slot, top in tops.items():
                point = tile.layout.moved(slots.places[slot][1], self.fold.axis, item)
                key = builder.select(slots.exists(item, tile), tile.value(self.fold.elements[leader], point), top)
                tops[slot] = tile.block.arithmetic.apply(merge.leader.primitive, [top, key], top.dtype).held("leader")
        new = self._stand_in(tile, "leader", leader, tops)
        old = [self._stand_in(tile, "carry", field, carry) for field in range(len(merge.results))]
        rescaled = slots.of(algebra.lifted(merge, old, new), 0, tile)
        terms = algebra.lifted(merge, self.fold.elements, new)
        apart = {slot for slot in carry if slot not in tops and carry[slot].dtype != terms[slots.places[slot][0]].dtype}
        sums = {slot: value for slot, value in rescaled.items() if slot not in tops and slot not in apart}
        for item in items:
            for slot, term in slots.of(terms, item, tile).items():
                if slot not in tops:
                    term = builder.select(slots.exists(item, tile), term, 0)
                    sums[slot] = (sums[slot] + term if slot in sums else term).held("sum")
        return {**tops, **sums, **{slot: (rescaled[slot] + sums[slot]).held("sum") for slot in apart}}


class Picked(Unordered):
    """A sum that keeps one position. The bits of its number choose among a thread's items, with a selection each."""

    def __init__(self, row: Tile, fold: Fold, team: Team, wide: bool, position: Node, term: Node) -> None:
        super().__init__(row, fold, team, wide)
        self.position, self.term = position, term

    def enter(self, tile: Tile, carry: Fields | None) -> Progress:
        return Progress(lambda item: None, partial(self._advance, tile, carry))

    def _advance(self, tile: Tile, carry: Fields | None) -> Fields:
        picked = {slot: self._pick(tile, point) for slot, (_, point) in self.slots.places.items()}
        return self.slots.merge(carry, picked) if carry else picked

    def _pick(self, tile: Tile, point: Point) -> Value:
        spread, select = self.team.spread, tile.block.builder.select
        distance = tile.distance(self.position, point)
        values = [tile.value(self.term, tile.layout.moved(point, spread.axis, item)) for item in range(spread.count)]
        for step in doublings(spread.count):
            odd = (~(distance & spread.offset(step)).equals(0)).held("odd")
            values = [select(odd, b, a).held("picked") for a, b in zip(values[::2], values[1::2], strict=True)]
        own = (distance & ~spread.offset(spread.count - 1)).equals(0) & tile.place.has(spread.axis, distance)
        return select(own, values[0], 0).held("picked")


def running(row: Tile, fold: Fold, team: Team, wide: bool, exact: bool, look_back: LookBack | None) -> Running:
    """An `exact` fold is the reference's loop."""
    if fold in row.launch.scans:
        return Ordered(row, fold, team, wide, look_back)
    if exact or not fold.merge.commutative:
        return Ordered(row, fold, team, wide)
    if fold.merge.leader and fold.merge.leader.field in fold.merge.closure(row.launch.used_fields(fold)):
        return Led(row, fold, team, wide)
    if pick := picked_by(fold):
        return Picked(row, fold, team, wide, *pick)
    if team.spread.threads * team.blocks == 1 and not is_sum(fold):
        return Ordered(row, fold, team, wide)
    return Unordered(row, fold, team, wide)


def finish(row: Tile, team: Team, carries: Mapping[Running, Fields]) -> None:
    """Gives the row the final states of these folds. All the unordered ones share one exchange."""
    spread = [run for run in carries if isinstance(run, Unordered)]

    def merge(left: Fields, right: Fields) -> Fields:
        return {slot: value for run in spread for slot, value in run.slots.merge(left, right).items()}

    totals: Fields = {slot: value for run in spread for slot, value in run.working(carries[run]).items()}
    if totals:
        totals = team.reduce(merge, totals, all(run.slots.symmetric for run in spread))
    for run, state in carries.items():
        if run in spread:
            state = run.slots.from_initial({slot: totals[slot] for slot in run.slots.places})
        for slot, value in run.slots.narrowed(state).items():
            field, point = run.slots.places[slot]
            row.values[State(run.fold, field, "final"), point] = value
