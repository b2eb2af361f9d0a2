"""Lets a thread finish each part of a split scan while it is still in cache, so that memory is read only once.

The launch that merged all the parts' totals becomes a link that takes in one. Parts take turns at it, in order.
"""

from collections.abc import Sequence
from dataclasses import replace

from scanfold.dsl.ir import Index, Input, Node, Size, State, Store, substitute, where
from scanfold.schedules import algebra, rewrites
from scanfold.schedules.launches import Launch, Split, workspace_array


def chained(launches: Sequence[Launch]) -> list[Launch]:
    """For the launches of a split sweep. They stay as they are if a part needs the totals of later ones."""
    if len(launches) < 3 or launches[0].split is None:
        return [*launches]
    (reducing, merging, finishing, *rest), part = launches, launches[0].split.part
    starts = replace(merging, stores=tuple(store for store in merging.stores if store.array in finishing.reads))
    views = {node.view for node in starts.nodes if isinstance(node, State) and node.fold.axis == part}
    in_order = views == {"before"} and len({fold.reverse for fold in starts.folds}) == 1
    if not in_order or finishing.split != reducing.split or reducing.group or finishing.group:
        return [*launches]
    finals = replace(merging, stores=tuple(store for store in merging.stores if store not in starts.stores))
    return [reducing, _link(starts), replace(finishing, linked=True), *([finals] if finals.stores else []), *rest]


def _link(merging: Launch) -> Launch:
    """Its folds go on from the state that the last part left in the workspace, in float64 where it would drift."""
    merging = rewrites.widen_where(merging, lambda fold: bool(algebra.accumulating(fold.merge)))
    split = Split(merging.sweep, 1, f"link.{merging.sweep}")
    given: dict[Node, Node] = {}
    stores = []
    for number, fold in enumerate(merging.folds):
        axes = (*merging.parallel, *(axis for axis, _ in merging.inner if axis in fold.axes))
        is_first = Index(split.part) >= Size(split.part) - 1 if fold.reverse else Index(split.part) <= 0
        fields = fold.merge.closure(merging.used_fields(fold), ("left",))
        elements, initial = substitute(fold.elements, given), list(substitute(fold.initial, given))
        arrays = {f: workspace_array(f"{split.part}.{number}.{f}", initial[f].dtype, axes) for f in fields}
        for field, array in arrays.items():
            initial[field] = where(is_first, initial[field], Input(array))
        resumed = given[fold] = replace(fold, elements=elements, initial=tuple(initial))
        stores += [Store(array, State(resumed, field, "final")) for field, array in arrays.items()]
    link = merging.with_roots(substitute(merging.roots, given))
    return replace(
        link, parallel=(*link.parallel, split.part), stores=(*link.stores, *stores), split=split, linked=True
    )
