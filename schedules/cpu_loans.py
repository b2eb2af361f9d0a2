"""Lends a result's own memory to a costly value, where rows are too large to keep it on chip between two passes.

Softmax along a first axis then takes one exp an element: a pass writes the exps, and the next scales them in place.
"""

from collections.abc import Sequence
from dataclasses import replace

from scanfold.dsl.ir import Input, Map, Node, Store, substitute, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import Pass, is_final

WORTH_KEEPING = 6  # The cost of a primitive from which storing its result beats computing it again.


def is_costly(node: Node) -> bool:
    return isinstance(node, Map) and PRIMITIVES[node.primitive].cost >= WORTH_KEEPING


def with_loan(launch: Launch, trips: Sequence[Pass]) -> Sequence[Pass]:
    """The last pass must only write one array, and need no other input, so that it reads no more than it did."""
    if len(trips) < 2 or len(trips[-1].stores) != 1 or trips[-1].carried or trips[-1].replayed:
        return trips
    *first, before, last = trips
    (store,), sweep = last.stores, launch.sweep
    array = store.array
    if launch.sums(store) or launch.repeats(array) or store.value.dtype != array.dtype:
        return trips

    def along(roots: Sequence[Node]) -> list[Node]:
        return [node for node in walk(roots, lambda node: is_final(node, launch)) if sweep in node.axes]

    computed = set(along([element for fold in before.carried for element in fold.elements]))
    finals = {node: node for node in launch.nodes if is_final(node, launch)}
    for node in reversed(along([store.value])):
        if node in computed and is_costly(node) and node.axes == set(array.axes) and node.dtype == array.dtype:
            (value,) = substitute([store.value], finals | {node: Input(array)})
            if all(not isinstance(part, Input) or part.array == array for part in along([value])):
                lent = replace(before, stores=(*before.stores, Store(array, node)))
                return [*first, lent, replace(last, stores=(replace(store, value=value),))]
    return trips
