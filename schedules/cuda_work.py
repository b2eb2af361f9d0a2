"""Counts what one thread of a kernel does and keeps in a pass: instructions, registers and shared memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Fold, Input, Map, Node, State, is_map, walk
from scanfold.schedules import algebra
from scanfold.schedules.cuda_instructions import CONVERSION, PLAIN, SHUFFLE, Work, instructions
from scanfold.schedules.cuda_parking import parked_bytes
from scanfold.schedules.cuda_picks import picked_by
from scanfold.schedules.cuda_staging import coalesced, nodes_of, roots_of, shelf, staging, trips
from scanfold.schedules.cuda_tilings import Layout, Tiling
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import Pass

Axes = frozenset[str]
Tally = Mapping[Axes, Work]  # Work that is done once at each point of some axes.
_SHUFFLE_WAIT, _BARRIER_WAIT = 30, 80  # Cycles.
_PARKED_RUNS = 12  # The registers for the runs of a parked tile that are on their way.
_LONG_DIVISION = 32  # The registers that leave ptxas room for a merge that divides in float64.


def _tally(nodes: Iterable[Node], launch: Launch) -> Tally:
    """The maps, and the conversions of inputs, at each position of the sweep."""
    tally: dict[Axes, Work] = defaultdict(Work)
    for node in (node for node in nodes if launch.sweep in node.axes):
        quick = is_map(node, "exp") and node.dtype == "float32" and not node.axes.isdisjoint(dict(launch.inner))
        narrow = isinstance(node, Input) and dtypes.itemsize(node.array.dtype) < 4
        tally[node.axes] += Work(1, 1) if quick else PLAIN if narrow else instructions(node)
    return dict(tally)


def _total(tally: Tally, layout: Layout) -> Work:
    return sum((work * layout.count(axes) for axes, work in tally.items()), Work())


def _words(dtype: str) -> int:
    return max(1, dtypes.itemsize(dtype) // 4)


@dataclass(frozen=True)
class _Fields:
    """Some fields of a fold: the work of one merge, that of widening an element, and their words (as `issued`)."""

    merge: Tally
    widening: Tally
    words: Tally


@lru_cache(maxsize=4096)
def _fields(fold: Fold, fields: tuple[int, ...], wide: bool) -> _Fields:
    merge, seen = fold.merge, set[Node]()
    drifting = {f for f in algebra.accumulating(merge) if merge.identity[f].dtype == "float32"} if wide else set()
    widened = {merge.left[field] for field in drifting}
    for node in walk(merge.results):
        widened.update([] if widened.isdisjoint(node.args) else [node])
    merging, widening, words = (defaultdict[Axes, Work](Work) for _ in range(3))
    for field in fields:
        axes, fresh = fold.field_axes(field) - {fold.axis}, set(walk([merge.results[field]])) - seen
        seen |= fresh
        merging[axes] += sum((instructions(node, node in widened) for node in fresh), Work())
        widening[axes] += CONVERSION * (field in drifting)
        words[axes] += Work(_words(merge.identity[field].dtype) + (field in drifting))
    return _Fields(dict(merging), dict(widening), dict(words))


@dataclass(frozen=True)
class _Use:
    """The fields of a fold that a tree merges, and those that a serial sweep carries."""

    live: tuple[int, ...]
    carried: tuple[int, ...]
    has_gains: bool


@lru_cache(maxsize=4096)
def _use(launch: Launch, fold: Fold) -> _Use:
    merge, used = fold.merge, launch.used_fields(fold)
    return _Use(merge.closure(used), merge.closure(used, ("left",)), bool(algebra.gains(merge, used)))


@lru_cache(maxsize=1024)
def _lifted(launch: Launch, fold: Fold) -> Tally:
    """What a fold with a leader does with each element."""
    assert fold.merge.leader is not None
    leader = fold.merge.leader.field
    given = {*fold.elements, top := State(fold, leader, "final")}
    terms = walk(algebra.lifted(fold.merge, fold.elements, top), given.__contains__)
    tally = defaultdict(Work, _tally((node for node in terms if node not in given), launch))
    tally[fold.elements[leader].axes] += Work(2)
    return dict(tally)


@dataclass(frozen=True)
class _Profile:
    """A pass, or all of a held row: what the sweeping threads compute, and what the whole block does for staging."""

    core: Tally
    around: Tally
    folds: tuple[Fold, ...]
    reads: tuple[Array, ...]
    hoisted: tuple[Node, ...]


@lru_cache(maxsize=4096)
def _profile(launch: Launch, trip: Pass | None, staged: bool) -> _Profile:
    nodes = list(nodes_of(roots_of(trip), launch) if trip else launch.nodes)
    core = set(nodes)
    if trip and staged:
        plan = staging(launch, trip)
        operands = {found.node for found in plan.operands}
        roots = [*trip.replayed, *plan.trip.carried, *(found.node for found in plan.results)]
        core = set(nodes_of(roots, launch, operands)) - operands
    picks = [node.elements[0] for node in nodes if isinstance(node, Fold) and picked_by(node)]
    skipped = {node for pick in picks for node in (pick, pick.args[0])}  # One selection takes the place of the sum.
    along = [node for node in nodes if launch.sweep in node.axes and node not in skipped]
    hoisted = (arg for node in along if node in core and isinstance(node, Map) for arg in node.args)
    return _Profile(
        _tally((node for node in along if node in core), launch),
        _tally((node for node in along if node not in core), launch),
        tuple(node for node in along if isinstance(node, Fold) and node in core),
        tuple(dict.fromkeys(node.array for node in along if isinstance(node, Input))),
        tuple(dict.fromkeys(arg for arg in hoisted if arg.axes and launch.sweep not in arg.axes)),
    )


class Trip:
    """One thread's share of a pass, or of all passes over a held row.

    each_round, each_tile, once:  its work; a tile has one round unless it is staged.
    waits:                        the cycles of a round that its warp spends waiting for shuffles and barriers.
    reads, writes:                the arrays along the sweep, each with the layout that it is moved in.
    saved_words:                  of the checkpoints that it writes or reads in a round.
    registers:                    a guess, fitted to what ptxas needs for the benchmark's kernels.
    """

    def __init__(self, launch: Launch, tiling: Tiling, trip: Pass | None) -> None:
        self._launch, self._tiling, self._layout, self._trip = launch, tiling, tiling.layout, trip
        staged = bool(tiling.rounds) and not tiling.parked
        self._sweep, profile = tiling.layout[launch.sweep], _profile(launch, trip, staged)
        stores = trip.stores if trip else [store for store in launch.stores if launch.sweep in store.array.axes]
        self.reads, self.writes = (
            {array: coalesced(array, launch, tiling) if tiling.rounds else tiling.layout for array in arrays}
            for arrays in (profile.reads, [store.array for store in stores])
        )
        self.each_round, self.each_tile, self.once = _total(profile.core, self._layout) + Work(10), Work(20), Work(20)
        self.waits = self.saved_words = 0.0
        self.shared_bytes = 0
        # The tiles that are in registers at once. Much of a staged one has left them when the next is loaded.
        ahead = (tiling.prefetch and not tiling.held) / (2 if tiling.rounds else 1)
        copies = 0 if tiling.parked else 1 + ahead
        self._loaded = sum(self._registers_of(array, layout) for array, layout in self.reads.items())
        self.registers = 24 + 3 * (len(self.reads) + len(self.writes)) + self._loaded * copies
        self.registers += sum(self._layout.count(node.axes) * _words(node.dtype) for node in profile.hoisted)
        # The most that is made for all items before any of it is used. Results take the place of a held row's data.
        results = sum(own.count(array.axes) * dtypes.itemsize(array.dtype) / 4 for array, own in self.writes.items())
        self._passing = max(0, results - self._loaded * tiling.held)
        summed = self._stage(trip, profile) if trip and staged else set()
        if tiling.parked:
            self._park(profile)
        for fold in profile.folds:
            if fold.axis == launch.sweep:
                self._fold_along(fold)
            else:
                self._fold_across(fold, fold in summed)
        if tiling.held and launch.group:
            sums = (array for array in self.writes if launch.sums(array))
            self.registers += sum(self._layout.count({*array.axes, launch.group.axis}) for array in sums)
        self.registers += self._passing

    def _registers_of(self, array: Array, layout: Layout) -> float:
        """Narrow elements stay packed, unless the tile is held."""
        least = 1 if self._tiling.held else 1 / layout.width(array)
        return layout.count(array.axes) * max(dtypes.itemsize(array.dtype) / 4, least)

    def _park(self, profile: _Profile) -> None:
        """All is read and computed twice, a run at a time."""
        layout, arrays = self._layout, (*self.reads, *self.reads, *self.writes)
        self.shared_bytes += parked_bytes(list(self.reads), list(self.writes), self._launch, self._tiling)
        self.each_round += _total(profile.core, layout)
        for array in arrays:
            size = layout.width(array) * dtypes.itemsize(array.dtype)
            self.each_round += Work(1, moves=max(1, size / 4)) * (layout.count(array.axes) / layout.width(array))
        self._passing = _PARKED_RUNS

    def _stage(self, trip: Pass, profile: _Profile) -> set[Node]:
        """Gives the folds that are summed on their way to shared memory."""
        launch, tiling, layout, plan = self._launch, self._tiling, self._layout, staging(self._launch, trip)
        for found in (*plan.operands, *plan.results):
            place, count = shelf(found, launch, tiling), layout.count(found.node.axes)
            fastest = place.fastest or ""
            width = 1 if found.summed else min(4, layout[fastest].run)
            self.shared_bytes += place.size * place.copies * dtypes.itemsize(found.node.dtype)
            self.each_round += Work(1, moves=max(1, width / 2)) * (count / width)
            self.each_tile += Work(0.5, moves=1) * (place.size * place.copies / tiling.threads)
            self.registers += min(count, width * layout.count(found.node.axes - {launch.sweep, fastest}))
        for found in plan.totals:
            own, size = coalesced(found.array, launch, tiling), shelf(found, launch, tiling).size
            exchanged = own.count(found.node.axes) * tiling.threads // own[launch.sweep].lanes
            self.shared_bytes += size * dtypes.itemsize(found.node.dtype) + 8 * exchanged * (
                own[launch.sweep].warps > 1
            )
        for axes, work in profile.around.items():
            self.each_tile += work * (layout.extent(axes) * tiling.rounds / tiling.threads)
        self.waits += _BARRIER_WAIT / tiling.rounds
        return {found.node.args[0] for found in plan.results if found.summed}

    def _measure(self, fold: Fold, fields: tuple[int, ...], wide: bool) -> tuple[Work, float]:
        """The work of one merge, and the words of one state."""
        found = _fields(fold, fields, wide)
        return _total(found.merge, self._layout), _total(found.words, self._layout).issued

    def _exchange(self, fold: Fold, merge: Work, words: float) -> Work:
        """Merging the warps of a team, and the blocks of a cluster. Looking back does that a second time."""
        spread, tiling = self._layout[fold.axis], self._tiling
        if spread.warps == 1 and tiling.cluster == 1:
            return Work()
        shelves = int(words) * (4 * tiling.threads // spread.lanes + 16)
        self.shared_bytes += shelves * (2 if tiling.levels or tiling.cluster > 1 else 1)
        return (merge + (SHUFFLE + PLAIN) * words) * min(spread.warps, 5)

    def _fold_across(self, fold: Fold, summed: bool) -> None:
        spread, (merge, words) = self._layout[fold.axis], self._measure(fold, _use(self._launch, fold).live, False)
        step, steps = merge + SHUFFLE * words, (spread.lanes - 1).bit_length()
        fused = all(is_map(element, "mul") for element in fold.elements)
        self.each_round += merge * (0 if fused else spread.count - 1)
        self.waits += _SHUFFLE_WAIT * steps
        if summed:
            self.each_round += (step + PLAIN * 2 * words) * (1 - 1 / spread.lanes)
            return
        self.each_round += step * steps + self._exchange(fold, merge, words)
        self.waits += _BARRIER_WAIT * (spread.warps > 1)
        self._passing = max(self._passing, words)

    def _fold_along(self, fold: Fold) -> None:
        launch, tiling, sweep, use = self._launch, self._tiling, self._sweep, _use(self._launch, fold)
        alone = sweep.threads * tiling.cluster == 1
        wide = tiling.wide and (alone or use.has_gains)
        (merge, words), (serial, carried) = (self._measure(fold, fields, wide) for fields in (use.live, use.carried))
        step, steps = merge + SHUFFLE * words, (sweep.lanes - 1).bit_length()
        masks = PLAIN * words * (not (tiling.twice or tiling.held))
        self.each_round += (_total(_fields(fold, use.live, wide).widening, self._layout) + masks) * sweep.count
        narrow, saved = self._measure(fold, use.carried, False)
        if fold not in launch.scans and fold.merge.commutative:
            # A leader's carry is rescaled as if it were one more element.
            led = fold.merge.leader and _total(_lifted(launch, fold), self._layout) * (1 + 1 / sweep.count)
            self.each_round += led or merge * sweep.count
            self.once += step * steps + self._exchange(fold, merge, words)
            self.registers += words * (1 if launch.inner else 2)
            divides = any(is_map(node, "div") and node.dtype == "float64" for node in walk(fold.merge.results))
            self.registers += _LONG_DIVISION * divides
        elif alone and not tiling.levels:
            self.each_round += serial * sweep.count
            self.waits += (8 if wide else 4) * sweep.count / max(carried, 1)
            self.registers += carried
        else:
            self.each_round += (merge + narrow * (fold in launch.scans)) * sweep.count
            self.each_round += (step + PLAIN * words) * (steps + 2) * sweep.chunks + self._exchange(fold, merge, words)
            self.waits += 1.5 * _SHUFFLE_WAIT * steps + 2.5 * _BARRIER_WAIT * (sweep.warps > 1)
            self.registers += words * (sweep.chunks + 3) + 2 * carried * (not tiling.held)
            elements = self._measure(fold, use.live, False)[1] * sweep.count
            self._passing = max(self._passing, (elements - self._loaded) * (not tiling.parked))
        if self._trip and fold in (*self._trip.checkpointed, *self._trip.replayed):
            self.saved_words += saved
            self.registers += 2 * saved * sweep.count * (fold in self._trip.replayed)


def work_of(launch: Launch, tiling: Tiling) -> list[Trip]:
    """`launch` has its group sums."""
    return [Trip(launch, tiling, trip) for trip in ([None] if tiling.held else trips(launch))]
