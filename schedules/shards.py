"""Cuts a program along an axis that ranks hold consecutive slices of.

As in `splitting`, each fold along the axis becomes a reduction of the slice, a merge of the slices' states, and a
fold resumed from there. Folds that do not depend on each other have one level, and share an exchange.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from scanfold.dsl.cancellation import is_total
from scanfold.dsl.ir import (
    Const,
    Fold,
    Index,
    Node,
    Size,
    State,
    View,
    apply,
    cast,
    const,
    is_map,
    substitute,
    total,
    walk,
    where,
)
from scanfold.dsl.merges import is_float, with_presence
from scanfold.schedules import algebra

Slot = tuple[int, int]  # A fold's place among those along the axis, and a field.
DOUBTS = -1  # The "field" that tells, in these bits, why a slice's state may not stand for its elements:
OVERFLOWED, UNDERFLOWED, GROWS = 1, 2, 4
_SHARE = "share of a sum"  # The name of a fold that covers only this rank's slice.
_ALONG: tuple[View, ...] = ("before", "after")


@dataclass(frozen=True)
class Place:
    """Where a rank's slice lies in the whole axis."""

    offset: Node
    length: Node
    first: Node
    last: Node


class Cut:
    """Each root that `shared` marks is given as shares, which add up to it over the ranks."""

    def __init__(self, roots: Sequence[Node], axis: str, place: Place, shared: Sequence[bool]) -> None:
        self.axis, self.place = axis, place
        roots = [self._share(root) if marked else root for root, marked in zip(roots, shared, strict=True)]
        self.roots = substitute(roots, {Index(axis): Index(axis) + place.offset, Size(axis): place.length})
        self.levels: dict[Node, int] = {}
        self.folds: list[Fold] = []
        for node in walk(self.roots):
            self.levels[node] = max((self.levels[arg] for arg in node.args), default=0)
            if isinstance(node, Fold) and node.axis == axis and node.merge.name != _SHARE:
                self.levels[node] += 1
                self.folds.append(node)

    def _share(self, root: Node) -> Node:
        """A sum along the axis that reaches `root` linearly stays local. All else is the first rank's."""
        local: dict[Node, Node] = {}

        def share(node: Node) -> Node:
            return local.get(node) or where(self.place.first, node, const(0, node.dtype))

        for node in walk([root], lambda node: self.axis in node.axes):
            if isinstance(node, State) and is_total(node, "add"):
                fold = node.fold
                if fold.axis == self.axis:
                    local[node] = State(replace(fold, merge=replace(fold.merge, name=_SHARE)), 0, "final")
                elif fold.elements[0] in local:
                    local[node] = total("add", local[fold.elements[0]], [fold.axis])
            elif is_float(node) and (linear := [at for at, arg in enumerate(node.args) if arg in local]):
                if is_map(node, "add", "sub", "neg", "cast", "where"):
                    local[node] = node.rebuild([share(arg) if is_float(arg) else arg for arg in node.args])
                elif is_map(node, "mul") or (is_map(node, "div") and linear[0] == 0):
                    local[node] = node.rebuild([share(a) if at == linear[0] else a for at, a in enumerate(node.args)])
        return share(root)

    def _used(self, fold: Fold, *views: View) -> list[int]:
        return [
            field for field in range(len(fold.elements)) if any(State(fold, field, v) in self.levels for v in views)
        ]

    def _at(self, level: int) -> list[tuple[int, Fold]]:
        return [(at, fold) for at, fold in enumerate(self.folds) if self.levels[fold] == level]

    def sweep(
        self, level: int, starts: Mapping[Slot, Node], finals: Mapping[Slot, Node]
    ) -> tuple[dict[Slot, Node], tuple[Node, ...]]:
        """The states of this rank's slice for the folds of the next level, and the roots as far as they are known.

        `starts` are the states before the slice, and `finals` those after the whole axis.
        """
        given: dict[Node, Node] = {}
        totals: dict[Slot, Node] = {}
        for at, fold in (pair for earlier in range(1, level + 2) for pair in self._at(earlier)):
            leads = self.place.last if fold.reverse else self.place.first
            own = fold.states("final")
            known = [_like(starts.get((at, f), node), own[f]) for f, node in enumerate(fold.merge.identity)]
            start = tuple(where(leads, *pair) for pair in zip(substitute(fold.initial, given), known, strict=True))
            local = replace(fold, elements=substitute(fold.elements, given), initial=start)
            if self.levels[fold] > level:
                live = fold.merge.closure(self._used(fold, *_ALONG, "final"))
                totals |= {(at, field): node for field, node in _totals(local, live).items()}
                continue
            given |= {
                State(fold, field, view): State(local, field, view) for field in range(len(own)) for view in _ALONG
            }
            given |= {own[field]: _like(node, own[field]) for (place, field), node in finals.items() if place == at}
        return totals, substitute(self.roots, given)

    def merge(self, level: int, totals: Mapping[Slot, Node], ranks: str) -> tuple[dict[Slot, Node], dict[Slot, Node]]:
        """From every slice's states, along the axis `ranks`: the state before each slice, and that after all."""
        starts: dict[Slot, Node] = {}
        finals: dict[Slot, Node] = {}
        for at, fold in self._at(level):
            # The first state is taken as it is, since an identity times its overflowed fields would be NaN.
            merge = with_presence(_precise(fold).merge)
            elements = (*(totals.get((at, f), node) for f, node in enumerate(merge.identity[:-1])), const(True, "bool"))
            across = Fold(merge, ranks, elements, merge.identity, fold.reverse)
            carried = fold.merge.closure(self._used(fold, *_ALONG), ("left",))
            starts |= {(at, field): State(across, field, "before") for field in carried}
            finals |= {(at, field): State(across, field, "final") for field in self._used(fold, "final")}
        return starts, finals


def _like(node: Node, state: Node) -> Node:
    """An array has all batch axes or none, so it may hold copies of a state."""
    return cast(total("maximum" if node.dtype != "bool" else "or", node, sorted(node.axes - state.axes)), state.dtype)


def _precise(fold: Fold) -> Fold:
    return algebra.widened(fold) if algebra.is_coupled(fold.merge) else fold


def _totals(fold: Fold, live: Sequence[int]) -> dict[int, Node]:
    merge, states = fold.merge, _precise(fold).states("final")
    totals = {field: states[field] for field in live}
    floats = [field for field in live if is_float(states[field])]
    operations = walk(merge.results[field] for field in floats)
    if merge.leader or not any(is_map(node, "add", "sub", "mul", "div") for node in operations):
        return totals
    doubts: list[tuple[int, Node]] = []
    for field in floats:
        identity = merge.identity[field]
        finite = apply("abs", states[field]) < math.inf
        unbounded = isinstance(identity, Const) and math.isinf(identity.value)
        doubts.append((OVERFLOWED, ~(finite | apply("eq", states[field], identity) if unbounded else finite)))
    for gain in algebra.gains(merge, live):
        each, whole = (
            substitute([gain], dict(zip(merge.right, state, strict=True)))[0] for state in (fold.elements, states)
        )
        doubts.append((UNDERFLOWED, apply("abs", whole) < float(np.finfo(whole.dtype).tiny)))
        doubts.append((GROWS, total("maximum", apply("abs", each), [fold.axis]) > 1))
    return totals | {DOUBTS: reduce(Node.__or__, (where(flag, const(bit, "uint8"), 0) for bit, flag in doubts))}
