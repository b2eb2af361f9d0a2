"""Turns a refuted obligation into a counterexample in the user's own fields."""

import math
from decimal import Context
from fractions import Fraction

from scanfold.dsl import dtypes
from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import Node, is_map, walk
from scanfold.dsl.proofs import Counterexample, Scalar, Shown
from scanfold.dsl.prover.budget import OutOfReach, OutOfTime
from scanfold.dsl.prover.exact import Evaluation, Point
from scanfold.dsl.prover.extended import Extended
from scanfold.dsl.prover.laws import Laws, Obligation, State

_DIGITS = Context(prec=17)
_TROUBLES = {
    "div": "a division by 0",
    "floordiv": "a division by 0",
    "mod": "a division by 0",
    "log": "the log of a negative number",
    "log1p": "the log of a negative number",
    "sqrt": "the root of a negative number",
    "rsqrt": "the inverse root of a number that is not positive",
    "pow": "a power that has no real value",
    "shl": "a shift by a negative amount",
    "shr": "a shift by a negative amount",
}


def explain(laws: Laws, obligation: Obligation, point: Point) -> tuple[Counterexample, Node | None]:
    """The counterexample, and the node to blame for it."""
    claim = laws.claim
    value = Evaluation(point)
    states = tuple(_state(claim, state, value) for state in obligation.operands)
    sides = tuple((formula, _state(claim, state, value)) for formula, state in obligation.sides)
    culprit = None if obligation.field is None else claim.results[obligation.field]
    detail = ""
    if obligation.law == "defined" and culprit:
        culprit = _origin(laws, culprit, value)
        trouble = _TROUBLES.get(getattr(culprit, "primitive", ""), "an operation that has no value")
        detail = f"It meets {trouble}."
    elif obligation.field is not None:
        compared = [state for _, state in obligation.sides] + [obligation.operands[0]]
        amount = _hidden_difference(compared[0][obligation.field], compared[1][obligation.field], value)
        name = next(field.name for field in claim.fields if obligation.field in field.parts)
        place = f" in field {name}" if len(claim.fields) > 1 else ""
        detail = f"They differ{place}{amount}." if place or amount else ""
    names = tuple(field.name for field in claim.fields)
    return Counterexample(obligation.law, states, sides, names, detail), culprit


def _origin(laws: Laws, result: Node, value: Evaluation) -> Node:
    """Follows a value that is not defined back to where it arose."""
    nodes = list(walk([result]))
    try:
        meaning = dict(zip(nodes, laws.evaluate(nodes, laws.a, laws.b), strict=True))
    except OutOfTime:
        return result

    def bad(node: Node) -> bool:
        try:
            return bool(value(meaning[node].nan | meaning[node].undefined))
        except OutOfReach:
            return False

    while True:
        args = result.args
        if is_map(result, "where") and not bad(args[0]):
            args = (args[1 if value(meaning[args[0]].value) else 2],)
        if (source := next(filter(bad, args), None)) is None:
            return result
        result = source


def _hidden_difference(x: Extended, y: Extended, value: Evaluation) -> str:
    """Says by how much two values differ, where their printed digits would not show it."""
    if "real" not in (x.value.sort, y.value.sort) or not value(x.finite & y.finite & ~x.undefined):
        return ""
    try:
        first, difference = value.rational(x.value), abs(Fraction(value.rational(x.value - y.value)))
    except OutOfReach:
        return ""
    if difference > abs(Fraction(first)) / 10**9:
        return ""
    return f" by {_DIGITS.divide(difference.numerator, difference.denominator):.2g}"


def _scalar(x: Extended, dtype: str, value: Evaluation) -> Scalar:
    try:
        for flag, special in ((x.nan | x.undefined, math.nan), (x.above, math.inf), (x.below, -math.inf)):
            if value(flag):
                return special
        exact = value.rational(x.value)
    except OutOfReach:
        return math.nan
    if dtypes.kind(dtype) == "float":
        return float(_DIGITS.divide(exact.numerator, exact.denominator))
    return bool(exact) if dtype == "bool" else int(exact)


def _state(claim: Claim, state: State, value: Evaluation) -> Shown:
    parts = [_scalar(x, dtype, value) for x, dtype in zip(state, claim.types, strict=True)]
    fields = [
        complex(*(parts[at] for at in field.parts)) if len(field.parts) == 2 else parts[field.parts[0]]
        for field in claim.fields
    ]
    return fields[0] if len(fields) == 1 else tuple(fields)
