"""What to tell the author of an operator that is not proved. Any mend that it names has been proved to work."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import combinations, pairwise, takewhile
from typing import Literal, NamedTuple

from scanfold.dsl import dtypes
from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import PREDICATES, Const, Map, Node, apply, is_const, is_map, operands, substitute, walk
from scanfold.dsl.proofs import Law, spell
from scanfold.dsl.prover.budget import Budget, OutOfTime
from scanfold.dsl.prover.exact import Point
from scanfold.dsl.prover.laws import Laws
from scanfold.dsl.prover.questions import PROVED, Question
from scanfold.dsl.prover.terms import FALSE
from scanfold.dsl.prover.verdicts import judge

_ASSUME = "If you know that it holds, pass assume=True, and test your kernels with .verify()."
_LOOP = "This looks like the body of a loop. Declare it with @sf.recurrence, which derives the operator."
_SYMBOLS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}


class _Code(NamedTuple):
    """A node, and its Python over the state `s`."""

    node: Node
    text: str


def on_unknown(claim: Claim, time_limit: float | None) -> tuple[str, ...]:
    if time_limit is None:
        cause = "The prover has no method that settles it, and found no counterexample."
    else:
        cause = (
            f"The prover found neither a proof nor a counterexample in {time_limit:g} s. "
            f"Give it longer, with .check(time_limit={max(60, 6 * time_limit):g}): a verdict is stored for later runs."
        )
    narrower = "An invariant that says which states occur may help. " if claim.invariant is None else ""
    return cause, narrower + _ASSUME


def on_refuted(laws: Laws, law: Law, point: Point, budget: Budget) -> tuple[str, ...]:
    claim, advice = laws.claim, []
    if law == "invariant":
        needless = _is_proved(replace(claim, invariant=None), budget)
        fix = "Every merge of two states that meet the invariant must meet it too."
        return ("The operator is proved without the invariant: remove it." if needless else fix,)
    if claim.wrapping and law != "identity" and _is_proved(_without_wrapping(claim), budget):
        advice.append("It fails only where a value overflows. Declare the fields `int` if none can.")
    elif law == "identity" and (identity := _mending_identity(claim, budget)):
        advice.append(f"It is proved with identity={identity}.")
    elif invariant := _mending_invariant(laws, law, point, budget):
        how = "if its invariant also says" if claim.invariant else "with invariant=lambda s:"
        advice.append(f"It is proved {how} {invariant}")
    if law == "identity" and _is_proved(replace(claim, identity=None), budget):
        advice.append("It is proved with no identity: give `fields` instead, and the compiler adds an empty state.")
    if law == "defined":
        advice.append("Select the case away, as in sf.where(n == 0, 0, x / n), or rule it out with an invariant.")
    if law == "associativity" and _is_loop_body(claim):
        advice.append(_LOOP)
    return tuple(advice)


def _is_proved(claim: Claim, budget: Budget) -> bool:
    return budget.left > 0 and judge(claim, budget.part(budget.left / 2)).answer is PROVED


def _without_wrapping(claim: Claim) -> Claim:
    types = tuple("int64" if at in claim.wrapping else dtype for at, dtype in enumerate(claim.types))
    wider = dict(zip((*claim.left, *claim.right), (*operands("left", types), *operands("right", types)), strict=True))
    invariant = claim.invariant and substitute([claim.invariant], wider)[0]
    results = substitute(claim.results, wider)
    return replace(claim, types=types, wrapping=(), results=results, identity=None, invariant=invariant)


def _mending_identity(claim: Claim, budget: Budget) -> str | None:
    """One that differs in a single field."""
    assert claim.identity is not None
    if len(claim.fields) < len(claim.types):
        return None
    for at, dtype in enumerate(claim.types):
        for number in (False, True) if dtype == "bool" else (0, 1, -math.inf, math.inf):
            identity = (*claim.identity[:at], number, *claim.identity[at + 1 :])
            if number != claim.identity[at] and _is_proved(replace(claim, identity=identity), budget):
                return spell(identity if len(identity) > 1 else number).replace("inf", "sf.inf")
    return None


def _mending_invariant(laws: Laws, law: Law, point: Point, budget: Budget) -> str | None:
    claim, known = laws.claim, [(law, point)]
    for candidate in takewhile(lambda _: budget.left > 0, _invariants(claim, law)):
        if any(_survives(laws, candidate.node, *counterexample) for counterexample in known):
            continue
        invariant = candidate.node if claim.invariant is None else claim.invariant & candidate.node
        verdict = judge(replace(claim, invariant=invariant), budget.part(budget.left * 0.7))
        if verdict.answer is PROVED:
            return candidate.text
        if verdict.obligation and verdict.answer.point and verdict.obligation.law != "invariant":
            known.append((verdict.obligation.law, verdict.answer.point))
    return None


def _survives(laws: Laws, condition: Node, law: Law, point: Point) -> bool:
    """Whether all the states of a counterexample meet the condition."""
    states = (laws.a, laws.b, laws.c)[: {"identity": 1, "associativity": 3}.get(law, 2)]
    with suppress(OutOfTime):
        return Question(tuple(laws.evaluate([condition], s, s)[0].value for s in states), FALSE).fails_at(point)
    return True


def _compare(field: _Code, relation: str, other: _Code | float) -> _Code:
    node, text = other if isinstance(other, _Code) else (other, spell(other))
    swapped = {"gt": "lt", "ge": "le"}.get(relation)
    condition = apply(swapped, node, field.node) if swapped else apply(relation, field.node, node)
    return _Code(condition, f"{field.text} {_SYMBOLS[relation]} {text}")


def _join(primitive: Literal["and", "or"], *parts: _Code) -> _Code:
    if len(parts) == 1:
        return parts[0]
    text = (" & " if primitive == "and" else " | ").join(f"({p.text})" if " " in p.text else p.text for p in parts)
    return _Code(reduce(lambda a, b: apply(primitive, a, b), (part.node for part in parts)), text)


def _invariants(claim: Claim, law: Law) -> Iterator[_Code]:
    """Those that real operators need: signs, ranges, flags, order, and an empty state that is all 0."""
    fields = [
        _Code(claim.left[field.parts[0]], _reference(claim, field.name))
        for field in claim.fields
        if len(field.parts) == 1
    ]
    numbers = [field for field in fields if field.node.dtype != "bool"]
    nodes = list(walk(claim.results))
    bounds = sorted({node.value for node in nodes if isinstance(node, Const) and 1 < node.value < math.inf})
    whole = all(dtypes.kind(field.node.dtype) == "int" for field in numbers)

    def or_empty(present: _Code, *absent: _Code) -> _Code:
        return _join("or", present, _join("and", *absent, *(_compare(field, "eq", 0) for field in numbers)))

    def everywhere(*ends: tuple[str, float]) -> _Code:
        return _join("and", *(_compare(field, *end) for field in numbers for end in ends))

    if not numbers:
        return
    for field in numbers:
        if _is_used_as_flag(claim, field.node, nodes):
            yield _join("or", _compare(field, "eq", 0), _compare(field, "eq", 1))
        yield _compare(field, "ge", 0)
    if law == "identity":
        yield from (or_empty(field) for field in fields if field not in numbers)
    for field in numbers:
        if len(numbers) > 1:
            yield from (or_empty(_compare(field, *end)) for end in (("gt", 0), ("ge", 1)))
        yield from (_compare(field, relation, 0) for relation in ("gt", "ne"))
    if len(numbers) > 1:
        for relation in ("ge", "le"):
            yield _join("and", *(_compare(a, relation, b) for a, b in pairwise(numbers)))
        yield from (everywhere((relation, 0)) for relation in ("ge", "gt"))
        for pair in combinations(numbers, 2) if len(numbers) in range(3, 7) else ():
            yield _join("and", *(_compare(field, "ge", 0) for field in pair))
            yield _compare(pair[0], "le", pair[1])
    elif not whole:
        yield from (everywhere(("gt", low), ("lt", 1)) for low in (-1, 0))
    for bound in bounds[-2:] if whole or len(numbers) == 1 else ():
        yield from (everywhere(("ge", 0), (relation, bound)) for relation in ("le", "lt"))


def _reference(claim: Claim, name: str) -> str:
    return f"s.{name}" if not name.isdigit() else f"s[{name}]" if len(claim.fields) > 1 else "s"


def _is_used_as_flag(claim: Claim, field: Node, nodes: list[Node]) -> bool:
    """As in 1 - f or f > 0. Restricting any other number to 0 and 1 might prove the operator, and help nobody."""
    sides = (field, claim.right[claim.left.index(field)])
    uses = (node for node in nodes if is_map(node, "sub", *PREDICATES) and any(side in node.args for side in sides))
    return any(is_const(arg, 0) or is_const(arg, 1) for node in uses for arg in node.args)


def _is_loop_body(claim: Claim) -> bool:
    """Whether the right side is one input, and the left is only added, scaled, divided and clamped."""
    nodes = list(walk(claim.results))
    inputs = [field for field in claim.fields if any(claim.right[at] in nodes for at in field.parts)]
    if len(inputs) > 1 or "bool" in claim.types:
        return False
    carried = set(claim.left)
    for node in nodes:
        reads = [arg in carried for arg in node.args]
        if isinstance(node, Map) and any(reads):
            simple = node.primitive in ("add", "sub", "neg", "div", "maximum", "minimum", "where", "cast")
            if not (simple or (node.primitive == "mul" and not all(reads))):
                return False
            carried.add(node)
    return True
