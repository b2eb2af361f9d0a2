"""Lends a result's own memory to a costly value, where rows are too large to keep it on chip between two passes.

Softmax along a first axis then takes one exp an element: a pass writes the exps, and the next scales them in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from scanfold.dsl.ir import Input, Map, Node, Store, apply, is_map, substitute, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.algebra import is_quick_top
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import Pass, is_final

WORTH_KEEPING = 6  # The cost of a primitive from which storing its result beats computing it again.


def is_costly(node: Node) -> bool:
    return isinstance(node, Map) and PRIMITIVES[node.primitive].cost >= WORTH_KEEPING


def with_loan(launch: Launch, trips: Sequence[Pass]) -> Sequence[Pass]:
    if len(trips) < 2 or trips[-1].carried or trips[-1].replayed:
        return trips
    *first, before, last = trips
    computed = set(_along(launch, [element for fold in before.carried for element in fold.elements]))
    found = _borrower(launch, last.stores, lambda node, lent: lent if node in computed else None)
    if found is None:
        return trips
    node, store = found
    return [*first, replace(before, stores=(*before.stores, Store(store.array, node))), replace(last, stores=(store,))]


def with_loan_by_parts(launches: Sequence[Launch]) -> Sequence[Launch]:
    """For a split sweep. Each part leaves exps that are below its own maximum, and they are scaled to the row's."""
    if len(launches) < 3 or not launches[0].split or not launches[2].split or launches[2].folds or launches[0].group:
        return launches
    reducing, merging, finishing, *rest = launches
    tops = {store.value: Input(store.array) for store in reducing.stores if is_quick_top(store.value)}
    own = {node.args[0].args[0]: node for node in reducing.nodes if _below(node) in tops}

    def rescaled(node: Node, lent: Node) -> Node | None:
        top = _below(node)
        if top is None or finishing.sweep in top.axes or (weight := own.get(node.args[0].args[0])) is None:
            return None
        return lent * apply("fexp", tops[weight.args[0].args[1]] - top)

    found = _borrower(finishing, [store for store in finishing.stores if finishing.sweep in store.array.axes], rescaled)
    if found is None:
        return launches
    node, store = found
    lending = replace(reducing, stores=(*reducing.stores, Store(store.array, own[node.args[0].args[0]])))
    stores = tuple(store if other.array == store.array else other for other in finishing.stores)
    return [lending, merging, replace(finishing, stores=stores), *rest]


def _below(node: Node) -> Node | None:
    """The `top` of exp(x - top), where that is known to be no less than x."""
    return node.args[0].args[1] if is_map(node, "fexp") and is_map(node.args[0], "sub") else None


def _along(launch: Launch, roots: Sequence[Node]) -> list[Node]:
    return [node for node in walk(roots, lambda node: is_final(node, launch)) if launch.sweep in node.axes]


def _borrower(
    launch: Launch, stores: Sequence[Store], read: Callable[[Node, Node], Node | None]
) -> tuple[Node, Store] | None:
    """A costly node of the last store, and that store as it is when `read` gives the node from the lent array.

    It must be the only store, and need no other input, so that its pass reads no more than it did.
    """
    if len(stores) != 1:
        return None
    array, value = stores[0].array, stores[0].value
    if launch.sums(array) or launch.repeats(array) or value.dtype != array.dtype:
        return None
    finals = {node: node for node in launch.nodes if is_final(node, launch)}
    for node in reversed(_along(launch, [value])):
        fits = is_costly(node) and node.axes == set(array.axes) and node.dtype == array.dtype
        if fits and (lent := read(node, Input(array))) is not None:
            (rest,) = substitute([value], finals | {node: lent})
            if all(not isinstance(part, Input) or part.array == array for part in _along(launch, [rest])):
                return node, replace(stores[0], value=rest)
    return None
