"""Spreads one long sweep over many workers: reduce each part, merge the parts' states, then finish each part."""

from collections import defaultdict
from dataclasses import replace

from scanfold.dsl.ir import Fold, Input, Node, State, Store, View, cast, digest, substitute, walk
from scanfold.schedules import algebra
from scanfold.schedules.launches import Launch, Redo, Split, workspace_array


def split_sweep(launch: Launch, span: int, wide: bool = False, lanes: str | None = None) -> list[Launch]:
    """Launches that together do the work of `launch`, with `span` positions of the sweep to a row.

    Those with a `split` sweep the data. The others sweep the axis `split.part`, merging states, or only redo rows.
    With `wide`, the parts' states of folds that have gains are kept and merged in float64. They lie along
    `lanes`, if that is given.
    """
    tag = digest(launch.writes)[:6]
    split = Split(launch.sweep, span, f"part.{tag}")
    order = sorted((*launch.parallel, split.part, *(axis for axis, _ in launch.inner)), key=lambda axis: axis == lanes)
    names = (f"workspace.{tag}.{count}" for count in range(1 << 30))
    sweeping: dict[int, list[Store]] = defaultdict(list)
    merging: dict[int, list[Store]] = defaultdict(list)

    def spill(stores: list[Store], node: Node, by_part: bool) -> Node:
        axes = [axis for axis in order if axis in node.axes or (by_part and axis == split.part)]
        stores.append(Store(workspace_array(next(names), node.dtype, axes), node))
        return Input(stores[-1].array)

    def level_of(node: Node) -> int:
        return max((levels[part] for part in walk([node], levels.__contains__) if part in levels), default=0)

    levels: dict[Node, int] = {}
    given: dict[Node, Node] = {}
    merged: dict[Node, Node] = {}  # A final state's place in the workspace, and how its merging launch computes it.
    for fold in launch.folds:
        level = levels[fold] = level_of(fold) + 1
        merge, live = fold.merge, fold.merge.closure(launch.used_fields(fold))
        elements, initial = substitute(fold.elements, given), substitute(fold.initial, given)
        partial = Fold(merge, fold.axis, elements, merge.identity, fold.reverse).states("final")
        across = Fold(merge, split.part, partial, initial, fold.reverse)
        across = algebra.widened(across) if wide and algebra.gains(merge, live) else across
        totals = tuple(
            spill(sweeping[level - 1], node, True) if field in live else across.merge.identity[field]
            for field, node in enumerate(across.elements)
        )
        across = replace(across, elements=totals)
        final = [cast(state, own.dtype) for state, own in zip(across.states("final"), merge.identity, strict=True)]
        starts = list(merge.identity)
        for field in merge.closure(launch.used_fields(fold), ("left",)) if fold in launch.scans else ():
            starts[field] = cast(spill(merging[level], State(across, field, "before"), True), starts[field].dtype)
        resumed = Fold(merge, fold.axis, elements, tuple(starts), fold.reverse)
        views: tuple[View, ...] = ("before", "after")
        for field in live:
            given |= {State(fold, field, view): State(resumed, field, view) for view in views}
            if State(fold, field, "final") in launch.nodes:
                place = given[State(fold, field, "final")] = spill(merging[level], final[field], False)
                merged[place] = final[field]

    stores, last = list(launch.stores), []
    if launch.redo:
        suspect = spill(stores, launch.redo.condition, False)
        last.append(replace(launch, stores=(), redo=Redo(suspect, launch.redo.stores)))
    for store in stores:
        level, (value,) = level_of(store.value), substitute([store.value], given)
        if launch.sweep in store.array.axes:
            sweeping[level].append(replace(store, value=value))
        else:
            fresh = {Input(spilled.array) for spilled in merging[level]}
            (value,) = substitute([value], {place: state for place, state in merged.items() if place in fresh})
            merging[level].append(replace(store, value=value))

    launches = []
    for level in range(max(levels.values(), default=0) + 1):
        if merging[level]:
            launches.append(Launch(split.part, launch.parallel, launch.inner, tuple(merging[level])))
        if sweeping[level]:
            group = launch.group if any(launch.sums(store) for store in sweeping[level]) else None
            parallel = (*launch.parallel, split.part)
            launches.append(Launch(launch.sweep, parallel, launch.inner, tuple(sweeping[level]), split, group))
    return _without_unread(launches, launch, last) + last


def _without_unread(launches: list[Launch], original: Launch, last: list[Launch]) -> list[Launch]:
    wanted = {*original.writes, *(array for launch in (*launches, *last) for array in launch.reads)}
    pruned = (replace(launch, stores=tuple(s for s in launch.stores if s.array in wanted)) for launch in launches)
    return [launch for launch in pruned if launch.stores]
