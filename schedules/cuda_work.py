"""Counts what one thread of a kernel does and keeps: instructions, registers and shared memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Fold, Input, Map, Node, State, is_map, walk
from scanfold.schedules import algebra
from scanfold.schedules.cuda_staging import coalesced, nodes_of, roots_of, shelf, staging, trips
from scanfold.schedules.cuda_tilings import Layout, Tiling
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import Pass

Axes = frozenset[str]


@dataclass(slots=True)
class Work:
    """Instructions in all, and those among them for the special-function, the float64 and the load-store units.

    The last counts the cycles of that unit for a warp: a shuffle is one, and an access one for each 128 bytes.
    """

    issued: float = 0
    special: float = 0
    doubles: float = 0
    moves: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.issued + other.issued,
            self.special + other.special,
            self.doubles + other.doubles,
            self.moves + other.moves,
        )

    def __mul__(self, times: float) -> "Work":
        return Work(self.issued * times, self.special * times, self.doubles * times, self.moves * times)


_PLAIN, _SHUFFLE, _CONVERSION = Work(1), Work(1, moves=1), Work(1, 1)
_FLOAT32 = {
    **{"neg": Work(), "abs": Work(), "gap": Work(3), "div": Work(2), "exp": Work(3, 1), "exp2": Work(4, 1)},
    **{"sigmoid": Work(4, 2), "softplus": Work(13, 1), "sqrt": Work(8, 1), "rsqrt": Work(4, 1), "tanh": Work(16, 2)},
    **{"log": Work(22), "log1p": Work(28), "expm1": Work(22, 1), "sin": Work(30, 1), "cos": Work(30, 1)},
    **dict.fromkeys(("pow", "atan2", "mod", "floordiv", "gcd"), Work(60, 2)),
}


def _cost(node: Node, wide: bool = False) -> Work:
    if not isinstance(node, Map):
        return Work()
    work = _FLOAT32.get(node.primitive, _PLAIN)
    if is_map(node, "add") and any(is_map(arg, "mul") for arg in node.args):
        return Work()  # It is fused with the product.
    if is_map(node, "cast"):
        return _CONVERSION
    if node.dtype == "float64" or (wide and node.dtype == "float32"):
        count = 20 + work.issued if work.special or work.issued > 3 or is_map(node, "div") else work.issued
        return Work(2) if is_map(node, "where") else Work(count, doubles=count)
    return work * (2 if node.dtype == "int64" else 1)


def _tally(nodes: Iterable[Node], launch: Launch) -> dict[Axes, Work]:
    """The maps and the conversions of inputs that are done at each position of the sweep, by their axes."""
    tally: dict[Axes, Work] = defaultdict(Work)
    for node in (node for node in nodes if launch.sweep in node.axes):
        quick = is_map(node, "exp") and node.dtype == "float32" and not node.axes.isdisjoint(dict(launch.inner))
        narrow = isinstance(node, Input) and dtypes.itemsize(node.array.dtype) < 4
        tally[node.axes] += Work(1, 1) if quick else _PLAIN if narrow else _cost(node)
    return dict(tally)


def _total(tally: Mapping[Axes, Work], layout: Layout) -> Work:
    issued = special = doubles = 0.0
    for axes, work in tally.items():
        count = layout.count(axes)
        issued, special, doubles = (
            issued + work.issued * count,
            special + work.special * count,
            doubles + work.doubles * count,
        )
    return Work(issued, special, doubles)


def _words(dtype: str) -> int:
    return max(1, dtypes.itemsize(dtype) // 4)


@dataclass(frozen=True)
class _Merging:
    """One merge of a fold's live fields, and of those that a serial sweep carries; and the words of its state."""

    live: dict[Axes, Work]
    carried: dict[Axes, Work]
    words: dict[Axes, Work]
    carried_words: dict[Axes, Work]
    widened: dict[Axes, Work]
    has_gains: bool


@lru_cache(maxsize=4096)
def _merging(launch: Launch, fold: Fold, wide: bool) -> _Merging:
    merge, used = fold.merge, launch.used_fields(fold)
    live, carried = merge.closure(used), merge.closure(used, ("left",))
    drifting = {f for f in algebra.accumulating(merge) if wide and merge.identity[f].dtype == "float32"}
    above = {merge.left[field] for field in drifting}
    above |= {node for node in walk(merge.results) if not above.isdisjoint(walk([node]))}

    def tally(fields: Iterable[int], words: bool = False) -> dict[Axes, Work]:
        found: dict[Axes, Work] = defaultdict(Work)
        seen: set[Node] = set()
        for field in fields:
            fresh = [node for node in walk([merge.results[field]]) if node not in seen]
            seen.update(fresh)
            size = Work(_words(merge.identity[field].dtype) + (field in drifting))
            found[fold.field_axes(field) - {fold.axis}] += (
                size if words else sum((_cost(n, n in above) for n in fresh), Work())
            )
        return dict(found)

    widened = {axes: _CONVERSION * (size.issued / 2) for axes, size in tally(drifting & {*live}, True).items()}
    return _Merging(
        tally(live), tally(carried), tally(live, True), tally(carried, True), widened, bool(algebra.gains(merge, used))
    )


@dataclass(frozen=True)
class _Profile:
    """A pass, or all of a held row: what the sweeping threads compute, and what the whole block does for staging."""

    core: dict[Axes, Work]
    around: dict[Axes, Work]
    folds: tuple[Fold, ...]
    reads: tuple[Array, ...]
    hoisted: tuple[Node, ...]


@lru_cache(maxsize=4096)
def _profile(launch: Launch, trip: Pass | None, staged: bool) -> _Profile:
    nodes = list(nodes_of(roots_of(trip), launch) if trip else launch.nodes)
    core = nodes
    if trip and staged:
        plan = staging(launch, trip)
        operands = {found.node for found in plan.operands}
        roots = [*trip.replayed, *trip.carried, *(found.node for found in plan.results)]
        core = [node for node in nodes_of(roots, launch, operands) if node not in operands]
    along, inside = [node for node in nodes if launch.sweep in node.axes], set(core)
    hoisted = (arg for node in along if node in inside and isinstance(node, Map) for arg in node.args)
    return _Profile(
        _tally(core, launch),
        _tally((node for node in nodes if node not in inside), launch),
        tuple(node for node in along if isinstance(node, Fold)),
        tuple(dict.fromkeys(node.array for node in along if isinstance(node, Input))),
        tuple(dict.fromkeys(arg for arg in hoisted if arg.axes and launch.sweep not in arg.axes)),
    )


@dataclass(frozen=True)
class Trip:
    """One thread's share of a pass.

    each_round, each_tile, once:  its work; a tile has one round unless it is staged.
    waits:                        the cycles of a round that its warp spends waiting for shuffles and barriers.
    reads, writes:                the arrays along the sweep, each with the layout that it is moved in.
    saved_words:                  of the checkpoints that it writes or reads in a round.
    """

    each_round: Work
    each_tile: Work
    once: Work
    waits: float
    reads: dict[Array, Layout]
    writes: dict[Array, Layout]
    saved_words: float
    registers: float
    shared_bytes: int


def work_of(launch: Launch, tiling: Tiling) -> list[Trip]:
    """`launch` has its group sums. A held row makes one trip."""
    if tiling.held:
        return [_trip(launch, tiling, None)]
    return [_trip(launch, tiling, trip) for trip in trips(launch)]


def _trip(launch: Launch, tiling: Tiling, trip: Pass | None) -> Trip:
    layout, sweep, profile = tiling.layout, tiling.layout[launch.sweep], _profile(launch, trip, bool(tiling.rounds))
    stores = trip.stores if trip else [store for store in launch.stores if launch.sweep in store.array.axes]
    reads, writes = (
        {array: coalesced(array, launch, tiling) if tiling.rounds else layout for array in arrays}
        for arrays in (profile.reads, [store.array for store in stores])
    )
    each_round, each_tile, once = _total(profile.core, layout) + Work(10), Work(20), Work(20)
    loaded = sum(own.count(a.axes) * max(dtypes.itemsize(a.dtype) / 4, 1 / own.width(a)) for a, own in reads.items())
    registers = 24 + 3 * (len(reads) + len(writes)) + loaded * (1 + tiling.prefetch)
    registers += sum(layout.count(node.axes) * _words(node.dtype) for node in profile.hoisted)
    waits, saved, shared, summed = 0.0, 0.0, 0, set[Node]()
    if trip and tiling.rounds:
        plan = staging(launch, trip)
        summed = {found.node.args[0] for found in plan.results if found.summed}
        for found in (*plan.operands, *plan.results):
            place, count = shelf(found, launch, tiling), layout.count(found.node.axes)
            shared += place.size * place.copies * dtypes.itemsize(found.node.dtype)
            width = 1 if found.summed else min(4, layout[place.fastest or ""].run)
            each_round += Work(1, moves=max(1, width / 2)) * (count / width)
            each_tile += Work(0.5, moves=1) * (place.size * place.copies / tiling.threads)
            registers += min(count, width * layout.count(found.node.axes - {launch.sweep, place.fastest or ""}))
        each_tile += sum(
            (w * (layout.extent(axes) * tiling.rounds / tiling.threads) for axes, w in profile.around.items()), Work()
        )
        waits += 80 / tiling.rounds
    passing = 0.0  # The registers of the largest value that is made for all items before any is used.
    for fold in profile.folds:
        spread, alone = layout[fold.axis], sweep.threads * tiling.cluster == 1
        wide = fold.axis == launch.sweep and tiling.wide and (alone or _merging(launch, fold, False).has_gains)
        merging = _merging(launch, fold, wide)
        merge, words = _total(merging.live, layout), _total(merging.words, layout).issued
        step, steps = merge + _SHUFFLE * words, (spread.lanes - 1).bit_length()
        exchange = (step + _PLAIN * words) * min(spread.warps, 5) if spread.warps > 1 else Work()
        shared += int(words * 4 * tiling.threads // spread.lanes + 16 * words) * (
            spread.warps > 1 or tiling.cluster > 1
        )
        if fold.axis != launch.sweep:
            tree = (step + _PLAIN * 2 * words) * (1 - 1 / spread.lanes) if fold in summed else step * steps + exchange
            fused = all(is_map(element, "mul") for element in fold.elements)
            each_round += merge * (0 if fused else spread.count - 1) + tree
            waits += 25 * steps + 80 * (spread.warps > 1 and fold not in summed)
            shared -= int(words * 4 * tiling.threads // spread.lanes) * (spread.warps > 1 and fold in summed)
            passing = max(passing, 0 if fold in summed else words)
            continue
        each_round += (
            _total(merging.widened, layout) + _PLAIN * words * (not (tiling.twice or tiling.held))
        ) * sweep.count
        ordered = fold in launch.scans or not fold.merge.commutative
        carried = _total(merging.carried_words, layout).issued
        if ordered and alone and not tiling.levels:
            each_round += _total(merging.carried, layout) * sweep.count
            registers += carried
            waits += (8 if wide else 4) * sweep.count / max(carried, 1)
        elif ordered:
            each_round += merge * sweep.count + (step + _PLAIN * words) * (steps + 2) * sweep.chunks + exchange
            each_round += _total(_merging(launch, fold, False).carried, layout) * sweep.count * (fold in launch.scans)
            registers += words * (sweep.chunks + 3) + 2 * carried * (not tiling.held)
            waits += 40 * steps + 200 * (spread.warps > 1)
            elements = _total(_merging(launch, fold, False).words, layout).issued * sweep.count
            passing = max(passing, 0 if all(isinstance(node, Input) for node in fold.elements) else elements - loaded)
        else:
            each_round += _led(launch, fold, layout) if fold.merge.leader else merge * sweep.count
            once += step * steps + exchange
            registers += words * (1 if launch.inner else 2)
        if trip and fold in (*trip.checkpointed, *trip.replayed):
            saved += _total(_merging(launch, fold, False).carried_words, layout).issued
        if trip and fold in trip.replayed:
            registers += 2 * carried * sweep.count / (1 + wide)
    if tiling.held and len(trips(launch)) > 1:
        passing = max(
            passing,
            sum(
                own.count(a.axes) * _words(a.dtype)
                for a, own in reads.items()
                if len(a.axes) > 1 or not launch.parallel
            )
            - loaded,
        )
    passing = max(passing, sum(own.count(a.axes) * dtypes.itemsize(a.dtype) / 4 for a, own in writes.items()) - loaded)
    if tiling.held and launch.group:
        registers += sum(layout.count({*a.axes, launch.group.axis}) for a in writes if launch.sums(a))
    shared *= 2 if tiling.levels else 1
    return Trip(each_round, each_tile, once, waits, reads, writes, saved, registers + passing, shared)


@lru_cache(maxsize=1024)
def _lifted(launch: Launch, fold: Fold) -> dict[Axes, Work]:
    """Beyond the elements themselves."""
    assert fold.merge.leader is not None
    elements, key = set(fold.elements), fold.elements[fold.merge.leader.field]
    top = State(fold, fold.merge.leader.field, "final")
    terms = algebra.lifted(fold.merge, fold.elements, top)
    tally = defaultdict(
        Work, _tally((n for n in walk(terms, {*elements, top}.__contains__) if n not in elements), launch)
    )
    tally[key.axes] += Work(2)
    return dict(tally)


def _led(launch: Launch, fold: Fold, layout: Layout) -> Work:
    """The items' terms, and the carry's as if it were one more."""
    return _total(_lifted(launch, fold), layout) * (1 + 1 / layout[launch.sweep].count)
