"""What a staged pass puts through shared memory.

The threads that sweep are laid out for the folds, which seldom suits memory, and many of them want the same operand.
So the whole block first computes each operand once, laid out as its array is, into shared memory. Results leave
the same way.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Fold, Input, Node, State, total, walk
from scanfold.schedules.cuda_tilings import VECTOR_BYTES, Layout, Spread, Tiling, doubled
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import Pass, is_final, passes
from scanfold.schedules.plan import is_sum


@dataclass(frozen=True)
class Staged:
    """A value in shared memory, and the array whose layout it is loaded or stored in.

    Of a `summed` value, which is a sum across threads, each warp leaves its own part there.
    """

    node: Node
    array: Array
    summed: bool = False


@dataclass(frozen=True)
class Staging:
    """`totals` are sums along the sweep that are added up in the layout of a result. `trip` is without them."""

    trip: Pass
    operands: tuple[Staged, ...]
    results: tuple[Staged, ...]
    totals: tuple[Staged, ...]


@lru_cache(maxsize=256)
def with_group_sums(launch: Launch) -> Launch:
    """The stores that add over a group say so, by a sum along its axis. That sum covers one block's rows."""
    if launch.group is None:
        return launch
    axes = [launch.group.axis]
    stores = (replace(s, value=total("add", s.value, axes)) if launch.sums(s) else s for s in launch.stores)
    return replace(launch, stores=tuple(stores))


def summand(final: Node) -> Node:
    """What the final state of a sum adds up."""
    return final.args[0].args[0]


@lru_cache(maxsize=256)
def trips(launch: Launch) -> tuple[Pass, ...]:
    return passes(launch)


def own_reads(launch: Launch) -> list[Array]:
    """The arrays of which each block reads another tile. What all rows share is in the cache anyway."""
    along = [array for array in launch.reads if launch.sweep in array.axes]
    return [array for array in along if launch.split or not set(launch.parallel).isdisjoint(array.axes)]


def roots_of(trip: Pass) -> list[Node]:
    return [*trip.replayed, *trip.carried, *(store.value for store in trip.stores)]


def nodes_of(roots: Iterable[Node], launch: Launch, stop: Collection[Node] = ()) -> Iterator[Node]:
    """What a pass computes for these roots, short of the work of earlier passes."""
    return walk(roots, lambda node: node in stop or is_final(node, launch))


@lru_cache(maxsize=256)
def staging(launch: Launch, trip: Pass) -> Staging:
    below: dict[Node, frozenset[Array] | None] = {}  # The arrays that a value is a map of; None if it needs a fold.
    for node in launch.nodes:
        parts = [below[arg] for arg in node.args]
        found = frozenset({node.array} if isinstance(node, Input) else ()).union(*filter(None, parts))
        below[node] = None if isinstance(node, Fold) or None in parts else found

    def source(node: Node) -> Array | None:
        """An array as large as the value, if that is a map of arrays."""
        arrays = (array for array in below[node] or () if node.axes == set(array.axes) and launch.sweep in node.axes)
        return min(arrays, key=lambda array: (dtypes.itemsize(array.dtype), array.name), default=None)

    def is_result(node: Node) -> bool:
        return isinstance(node, State) or (below[node] is None and launch.sweep not in node.axes)

    totals = _totals(launch, trip)
    carried, finished = (tuple(fold for fold in some if fold not in totals) for some in (trip.carried, trip.finished))
    trip, results = replace(trip, carried=carried, finished=finished), dict[Node, Array]()
    leaving = [(s.value, s.array) for s in trip.stores] + [(fold.elements[0], totals[fold]) for fold in totals]
    for value, outlet in leaving:
        for node in filter(is_result, walk([value], is_result)):
            results.setdefault(node, outlet)
    core = [*trip.replayed, *trip.carried, *(node.args[0] for node in results if launch.sweep in node.axes)]
    computed = list(walk(core, lambda node: launch.sweep not in node.axes or source(node) is not None))

    def is_summed(node: Node) -> bool:
        across = launch.sweep in node.axes and node.args[0] not in launch.folds
        return across and is_sum(node.args[0]) and node not in computed

    return Staging(
        trip,
        tuple(Staged(node, array) for node in computed if (array := source(node))),
        tuple(Staged(node, array, is_summed(node)) for node, array in results.items()),
        tuple(Staged(State(fold, 0, "final"), array) for fold, array in totals.items()),
    )


def _totals(launch: Launch, trip: Pass) -> dict[Fold, Array]:
    """The sums to add up in the layout of a result, each with that result.

    The threads across the inner axes would each need every term in full. In float64 another order could overflow.
    """
    plain = (s.array for s in trip.stores if launch.inner and dict(launch.inner).keys().isdisjoint(s.array.axes))
    outlets = {frozenset(array.axes): array for array in plain if not launch.sums(array)}
    sums = (f for f in trip.finished if is_sum(f) and f not in launch.scans and f.elements[0].dtype != "float64")
    return {fold: outlets[fold.elements[0].axes] for fold in sums if fold.elements[0].axes in outlets}


def tile_extents(launch: Launch, tiling: Tiling) -> dict[str, int]:
    return {spread.axis: spread.extent for spread in tiling.layout.spreads} | {launch.sweep: tiling.tile(launch.sweep)}


def coalesced(array: Array, launch: Launch, tiling: Tiling, vectors: bool = True) -> Layout:
    """A tile of an array, dealt to the block in the order of memory."""
    extents, spreads, stride = tile_extents(launch, tiling), [], 1
    axes = [axis for axis in reversed(array.axes) if axis in extents]
    for axis in axes:
        extent, run = extents[axis], 1
        if axis == array.unit and vectors:
            share = doubled(tiling.layout.extent(axes) * tiling.rounds // tiling.threads)
            run = min(VECTOR_BYTES // dtypes.itemsize(array.dtype), extent & -extent, max(share, 4))
        threads = min(tiling.threads // stride, doubled(extent // run))
        spreads.append(Spread(axis, threads, stride, run, -(-extent // (run * threads))))
        stride *= threads
    return Layout(tuple(reversed(spreads)))


@dataclass(frozen=True)
class Shelf:
    """Where a staged value's tile lies in shared memory, in elements. There are `copies` of it, `size` apart."""

    strides: dict[str, int]
    fastest: str | None
    size: int
    copies: int


def shelf(staged: Staged, launch: Launch, tiling: Tiling) -> Shelf:
    """Rows are an odd number of vectors apart, so that vectors of neighbouring rows fall in different banks."""
    outer, extents = coalesced(staged.array, launch, tiling), tile_extents(launch, tiling)
    axes = [axis for axis in reversed(staged.array.axes) if axis in staged.node.axes and axis in extents]
    vector = max(VECTOR_BYTES // dtypes.itemsize(staged.node.dtype), 1)
    if staged.array in launch.reads:  # A thread wants all its inner positions at once, and one step at a time.
        axes.sort(key=lambda axis: axis not in dict(launch.inner) or tiling.layout[axis].run == 1)
    strides, size = {}, 1
    for axis in axes:
        strides[axis], size = size, size * max(extents[axis], outer[axis].extent)
        if axis == axes[0] and size > vector:
            size = (-(-size // vector) | 1) * vector
        elif axis == axes[0]:
            size = doubled(size)
    fold = staged.node.args[0] if staged.summed else None
    copies = tiling.layout[fold.axis].warps if isinstance(fold, Fold) else 1
    return Shelf(strides, axes[0] if axes else None, -(-size // vector) * vector, copies)
