"""Takes cotangents back through a fold.

In general that is a scan in the other direction, of the linear maps that the merge's Jacobians make. With
`after[t]` the whole cotangent of the state after element t, and `before[t]` that of the state before it,

    after[t] = direct[t] + before[t + 1]        before[t] = J[t]' after[t] + direct cotangents of that view

Fields that do not feed each other get separate scans. Sums, maxima and reductions with a leader need none.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

from scanfold.dsl import complexes, dtypes, merges
from scanfold.dsl.cancellation import vanishes
from scanfold.dsl.cotangents import Cotangents
from scanfold.dsl.ir import (
    Fold,
    Merge,
    Node,
    State,
    View,
    cast,
    const,
    operands,
    plain_merge,
    walk,
)
from scanfold.dsl.leaders import Lifting, lifting
from scanfold.dsl.terms import Term, add, conjunction, negation, term_of
from scanfold.dsl.ties import share_among_ties

_VIEWS: tuple[View, ...] = ("before", "after", "final")
Matrix = list[list[Term | None]]


def pass_fold(cotangents: Cotangents, fold: Fold) -> None:
    fields = [state.field for state in _states(fold, "final") if state in cotangents.active]
    direct = {state: term for view in _VIEWS for state in _states(fold, view) if (term := cotangents.take(state))}
    reduction = all(state.view == "final" for state in direct)
    lift = lifting(fold.merge)
    if lift:
        _discount_leader(cotangents, fold, lift, direct)
        fields = [field for field in fields if field != lift.field]
    if lift and reduction:
        _pass_lifted(cotangents, fold, lift, direct)
    elif lift:
        _pass_lifted_scan(cotangents, fold, lift, fields, direct)
    else:
        steps = fold.merge(fold.states("before"), fold.elements)
        _Scan(cotangents, fold, steps, ()).solve(fields, direct)


def _states(fold: Fold, view: View) -> list[State]:
    return [State(fold, field, view) for field in range(len(fold.elements))]


def _discount_leader(cotangents: Cotangents, fold: Fold, lift: Lifting, direct: dict[State, Term]) -> None:
    """Leaves the leader only the cotangent that remains when the other fields are rescaled to follow it.

    Results such as m + log(d) do not change then, so nothing remains, and the leader is as good as a constant.
    """
    for view in _VIEWS:
        states = _states(fold, view)
        top = states[lift.field]
        scratch = Cotangents(cotangents.forward, {top} if top in cotangents.active else ())
        scratch.give(top, direct.pop(top, None), top.axes)
        for state, drift in zip(states, lift.drifts(states), strict=True):
            if state in direct:
                scratch.give(top, direct[state] * term_of(cast(drift, state.dtype), states), state.axes)
        if (term := scratch.take(top)) and not vanishes(term.value()):
            direct[top] = term


def _pass_lifted(cotangents: Cotangents, fold: Fold, lift: Lifting, direct: dict[State, Term]) -> None:
    """Given the leader of them all, the other fields are sums."""
    top = State(fold, lift.field, "final")
    boundary = set(walk(fold.args))
    for state, along in ((fold.elements, {fold.axis}), (fold.initial, set())):
        terms = lift(state, top, cotangents.forward.nodes)
        seeds = [(terms[at.field], term, at.axes | along) for at, term in direct.items() if at is not top]
        cotangents.through(seeds, boundary, [top])
    if top in direct:
        share_among_ties(cotangents, top, direct[top])


def _pass_lifted_scan(
    cotangents: Cotangents, fold: Fold, lift: Lifting, fields: Sequence[int], direct: dict[State, Term]
) -> None:
    before = fold.states("before")
    steps = list(fold.merge(before, fold.elements))
    top = steps[lift.field]
    for field, earlier, later in zip(range(len(steps)), lift(before, top), lift(fold.elements, top), strict=True):
        steps[field] = earlier + later if field in fields else steps[field]
    starts = _Scan(cotangents, fold, steps, [top, before[lift.field]]).solve(fields, direct)
    _Scan(cotangents, fold, steps, ()).solve([lift.field], direct)
    drifts = lift.drifts(fold.initial)
    for field, start in starts.items():
        drift = term_of(cast(drifts[field], start.dtype), fold.initial)
        cotangents.give(fold.initial[lift.field], -start * drift, State(fold, field, "final").axes)


@dataclass(frozen=True)
class _Scan:
    """`steps` are the states after an element, from those before it. The `held` nodes count as constants."""

    cotangents: Cotangents
    fold: Fold
    steps: Sequence[Node]
    held: Collection[Node]

    def solve(self, fields: Sequence[int], direct: dict[State, Term]) -> dict[int, Term]:
        """Gives the elements and the initial state their cotangents, and returns those of the initial state."""
        fold, cotangents = self.fold, self.cotangents
        before = _states(fold, "before")
        boundary = {*walk(fold.args), *before}
        starts: dict[int, Term] = {}
        for block in _blocks(fold.merge, fields):
            after, final = ([direct.get(State(fold, field, view)) for field in block] for view in _VIEWS[1:])
            entering = [add([direct.get(before[field]), cotangents.take(before[field])]) for field in block]
            if not any((*after, *final, *entering)):
                continue
            wholes, firsts = self._sweep(self._jacobian(block, boundary), after, entering, final)
            seeds = [(self.steps[at], term, before[at].axes) for at, term in zip(block, wholes, strict=True) if term]
            cotangents.through(seeds, boundary, [*self.held, *(before[field] for field in block)])
            starts |= {field: term for field, term in zip(block, firsts, strict=True) if term}
        for field, term in starts.items():
            cotangents.give(fold.initial[field], term, State(fold, field, "final").axes)
        return starts

    def _jacobian(self, block: Sequence[int], boundary: Collection[Node]) -> Matrix:
        """Transposed: a row for each field before the element."""
        before = [State(self.fold, field, "before") for field in block]
        columns = []
        for field, state in zip(block, before, strict=True):
            slopes = Cotangents(self.cotangents.forward, before)
            slopes.through([(self.steps[field], Term(state.dtype), state.axes)], boundary, self.held)
            columns.append([slopes.take(earlier) for earlier in before])
        return [list(row) for row in zip(*columns, strict=True)]

    def _sweep(
        self, gains: Matrix, after: list[Term | None], entering: list[Term | None], final: list[Term | None]
    ) -> tuple[list[Term | None], list[Term | None]]:
        """The whole cotangents of the states after each element, and of the initial state."""
        entries = [gain for row in gains for gain in row if gain]
        dtype = reduce(dtypes.promote, (term.dtype for term in (*entries, *after, *entering, *final) if term))
        unit = len(gains) == 1 and gains[0][0] == Term(dtype)
        if unit and not any((*after, *entering)):
            return final, final

        def node(term: Term | None) -> Node:
            return term.to(dtype).value() if term else const(0, dtype)

        # Where no field depends on the earlier state, the scan starts afresh, so that no NaN gets across.
        masks = [mask for mask in entries[0].masks if all(mask in e.masks for e in entries)] if entries else []
        matrix = [[node(gain.without(masks)) if gain else None for gain in row] for row in gains]
        direct = [term and term_of(node(term)) for term in after]
        offsets = []
        for row, extra in zip(matrix, entering, strict=True):
            pairs = zip(row, direct, strict=True)
            passed = add(term_of(gain) * term for gain, term in pairs if gain and term)
            offsets.append(node(add([passed and passed * Term(dtype, masks=tuple(masks)), extra and extra.to(dtype)])))
        if len(gains) == 2 and gains[0][0] == gains[1][1] and gains[0][1] and gains[1][0] == -gains[0][1]:
            merge, coefficients = _complex_merge(dtype), [matrix[0][0], matrix[1][0]]
        elif matrix == [[const(1, dtype)]]:
            merge, coefficients = plain_merge("add", dtype), []
        else:
            merge, coefficients = _matrix_merge(len(gains), dtype), [gain for row in matrix for gain in row]
        skipped = len(coefficients)
        elements = (*(gain or const(0, dtype) for gain in coefficients), *offsets)
        initial = (*merge.identity[:skipped], *map(node, final))
        if masks or not entries:
            afresh = negation(conjunction(masks)) if entries else const(True, "bool")
            merge, elements, initial = merges.with_resets(merge), (*elements, afresh), (*initial, const(False, "bool"))
        back = Fold(merge, self.fold.axis, elements, initial, not self.fold.reverse)
        later, own, first = ([term_of(state) for state in back.states(view)[skipped:][: len(gains)]] for view in _VIEWS)
        if unit and not any(entering):
            return [*own], [*first]
        return [add(pair) for pair in zip(direct, later, strict=True)], [*first]


def _blocks(merge: Merge, fields: Sequence[int]) -> list[tuple[int, ...]]:
    """Fields that feed each other, each block before those that feed it."""
    feeds = {field: merge.closure([field], ("left",)) for field in fields}
    blocks = (tuple(other for other in fields if feeds[other] == feeds[field]) for field in fields)
    return sorted(dict.fromkeys(blocks), key=lambda block: -len(feeds[block[0]]))


def _matrix_merge(size: int, dtype: str) -> Merge:
    """Composes maps v -> M v + b. The fields are M by rows, and then b."""
    square = size * size
    left, right = (operands(side, [dtype] * (square + size)) for side in ("left", "right"))

    def applied(column: Sequence[Node]) -> list[Node]:
        return [reduce(Node.__add__, map(Node.__mul__, right[at : at + size], column)) for at in range(0, square, size)]

    columns = [applied(left[at:square:size]) for at in range(size)]
    matrix = [column[row] for row in range(size) for column in columns]
    offset = map(Node.__add__, applied(left[square:]), right[square:])
    identity = [const(at < square and at % (size + 1) == 0, dtype) for at in range(square + size)]
    return Merge("adjoint", (*matrix, *offset), tuple(identity))


def _complex_merge(dtype: str) -> Merge:
    """Composes maps z -> a z + b of complex numbers."""
    left, right = (operands(side, [dtype] * 4) for side in ("left", "right"))
    gain, passed = (complexes.operate("mul", [right[:2], earlier]) for earlier in (left[:2], left[2:]))
    results = (*gain, *complexes.operate("add", [passed, right[2:]]))
    return Merge("adjoint", results, tuple(const(value, dtype) for value in (1, 0, 0, 0)))
