"""From a loop to a scan. Fields that feed each other are one fold, and may read the states of the folds before."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scanfold.dsl import dtypes
from scanfold.dsl.declarations import regroup
from scanfold.dsl.errors import Line, ProofError, spec_error
from scanfold.dsl.functions import cast, resolve_axis
from scanfold.dsl.ir import Fold, Map, Node, View, const, is_map, substitute, walk, where
from scanfold.dsl.lemmas import Settle
from scanfold.dsl.linear_forms import EXTREMES, dependents, is_widening, with_zeros_folded
from scanfold.dsl.printing import merge_formulas
from scanfold.dsl.proofs import Proof
from scanfold.dsl.recurrence_blocks import MOST_COUPLED, solve
from scanfold.dsl.recurrence_forms import Composition, Nodes
from scanfold.dsl.recurrence_steps import Step, Traced
from scanfold.dsl.values import Scope, as_value, current_scope, tracing

_FAMILIES = (
    "A loop is a scan when two of its steps in a row make one step of the same form. scanfold derives that for steps "
    "that are affine in the state, fractional linear in one field, or made of sums and a maximum or a minimum. Values "
    "that depend only on the inputs may pass through any function, so move the nonlinearity there, as minGRU does. "
    "If you know an associative form, declare it with @sf.operator."
)


@dataclass(frozen=True)
class StepProof(Proof):
    """The verdict on a recurrence. It is "refuted" where the step is of no family that scanfold derives."""

    def __str__(self) -> str:
        headline = {
            "proved": f"`{self.name}` is a scan: its derived operator is proved to agree with the step",
            "refuted": f"`{self.name}` cannot be made a scan: {self.advice[0] if self.advice else ''}",
            "unknown": f"it is unknown whether the operator derived for `{self.name}` agrees with the step",
        }[self.status]
        quoted = self.line.text if self.line and self.status != "proved" else ""
        parts = [
            f"{headline} ({self.line})" if self.line else headline,
            quoted and f"    {quoted}",
            "\n".join(f"  {note}" for note in self.notes),
            *self.advice[self.status == "refuted" :],
        ]
        return "\n\n".join(part for part in parts if part)


class _Refusal(ProofError):
    def __init__(self, proof: StepProof) -> None:
        super().__init__(str(proof))
        self.proof = proof

    def __reduce__(self) -> tuple[Any, ...]:
        return ProofError, self.args


@dataclass(frozen=True)
class _Loop:
    """The real fields of the loop's state, in each view; and the operator of each group of them."""

    states: dict[View, Nodes]
    operators: list[tuple[Sequence[int], Composition]]

    @property
    def commutative(self) -> bool:
        return len(self.operators) == 1 and self.operators[0][1].merge.commutative


def scan(
    step: Step,
    settle: Settle,
    inputs: Sequence[object],
    over: str,
    initial: object,
    reverse: bool,
    exclusive: bool,
    reset: object,
) -> tuple[Any, Any]:
    """The states along the axis, and the one after it."""
    axis, traced = resolve_axis(over), step.trace(inputs, initial)
    if any(axis in node.axes for node in traced.initial):
        raise spec_error(f"`initial` varies along `{axis}`", "It is the one state before that axis starts.")
    flag = const(False, "bool") if reset is None else cast(as_value(reset), bool).nodes[0]
    loop = _derive(step, traced, settle, axis, bool(reverse), flag)
    current_scope().proofs.append((step.name, "proved", loop.commutative))
    scanned, final = loop.states["before" if exclusive else "after"], loop.states["final"]
    return traced.shape.pack(regroup(scanned, traced.types)), traced.shape.pack(regroup(final, traced.types))


class _AnyAxes(tuple[str, ...]):
    """Outside a kernel, a step may name any axis."""

    def __contains__(self, axis: object) -> bool:
        return True


def check(step: Step, settle: Settle) -> StepProof:
    with tracing(Scope("float64", _AnyAxes())):
        traced = step.trace_alone()
    try:
        loop = _derive(step, traced, settle, "time", False, const(False, "bool"))
    except _Refusal as refusal:
        return refusal.proof
    notes = tuple(line for fields, operator in loop.operators for line in _described(traced, fields, operator))
    return StepProof("proved", loop.commutative or None, notes=notes, name=step.name, line=step.line)


def _described(traced: Traced, fields: Sequence[int], operator: Composition) -> Iterator[str]:
    names = list(dict.fromkeys(traced.names[field] for field in fields))
    whose = "The state" if len(names) == len(traced.types) else f"Field{'s' * (len(names) > 1)} {', '.join(names)}"
    count = len(operator.merge.results)
    letters = [chr(ord("a") + at) if count <= 12 else f"f{at}" for at in range(count)]
    yield f"{whose}: {operator.family}. Steps ({', '.join(letters)}) merge as"
    yield from (f"  {line}" for line in merge_formulas(operator.merge, letters))


def _derive(step: Step, traced: Traced, settle: Settle, axis: str, reverse: bool, reset: Node) -> _Loop:
    def chained(groups: Sequence[Sequence[int]]) -> _Loop:
        views: dict[View, dict[int, Node]] = {"before": {}, "after": {}, "final": {}}
        known: dict[Node, Node] = {}  # What the fields that are solved stand for in the step.
        operators = []
        for fields in groups:
            zeros: dict[Node, Node] = {own: const(0, own.dtype) for own in (traced.variables[at] for at in fields)}
            results = substitute((traced.results[field] for field in fields), known)
            results = tuple(where(reset, with_zeros_folded(result, zeros), result) for result in results)
            operator = _proved_operator(step, traced, fields, results, settle)
            start = operator.start([traced.initial[field] for field in fields])
            fold = Fold(operator.merge, axis, operator.elements, start, reverse)
            for view, states in views.items():
                states.update(zip(fields, operator.read(fold.states(view)), strict=True))
            for field, variable, result in zip(fields, zeros, results, strict=True):
                views["before"][field] = known[variable] = where(reset, zeros[variable], views["before"][field])
                if not dependents(results, zeros):
                    views["after"][field] = result
                elif isinstance(traced.results[field], Map):
                    known[traced.results[field]] = views["after"][field]
            operators.append((fields, operator))
        return _Loop({view: tuple(states[at] for at in sorted(states)) for view, states in views.items()}, operators)

    groups = _groups(traced)
    if _is_one_system(traced, groups):
        with suppress(_Refusal):
            return chained([range(len(traced.variables))])
    return chained(groups)


def _proved_operator(step: Step, traced: Traced, fields: Sequence[int], results: Nodes, settle: Settle) -> Composition:
    """`results` are those of `fields`, with the earlier folds' states and the resets put in."""
    solved = solve(results, tuple(traced.variables[field] for field in fields), settle)
    if solved is None:
        reason, line = _reason(traced, fields)
        raise _Refusal(StepProof("refuted", None, advice=(reason, _FAMILIES), name=step.name, line=line or step.line))
    operator, lemmas = solved
    if not all(settle(lemma) for lemma in lemmas):
        advice = f"The step looks {operator.family}. Write it more simply, or declare its merge with @sf.operator."
        raise _Refusal(StepProof("unknown", None, advice=(advice,), name=step.name, line=step.line))
    return operator


def _reads(traced: Traced) -> list[set[int]]:
    """The fields that each field's next value depends on directly."""
    used = (set(walk([result])) for result in traced.results)
    return [{at for at, variable in enumerate(traced.variables) if variable in nodes} for nodes in used]


def _groups(traced: Traced) -> list[Sequence[int]]:
    """The sets of fields that feed each other, each after those that feed it."""
    reach = [{field, *read} for field, read in enumerate(_reads(traced))]
    for through in range(len(reach)):
        reach = [found | reach[through] if through in found else found for found in reach]
    ordered = sorted(range(len(reach)), key=lambda field: len(reach[field]))
    return list(dict.fromkeys(tuple(at for at in sorted(reach[field]) if field in reach[at]) for field in ordered))


def _is_one_system(traced: Traced, groups: Sequence[Sequence[int]]) -> bool:
    """Whether to try all fields as one fold, which a long row reads less often than a chain of them.

    Not where a field is selected or is a plain delay: by itself, its fold forgets a NaN just as the loop does.
    """
    reads = _reads(traced)
    selects = any(is_map(node, "where") for node in dependents(traced.results, traced.variables))
    chained = any(reads[field] - set(group) for group in groups for field in group)
    return chained and not selects and all(reads[group[0]] & set(group) for group in groups)


def _reason(traced: Traced, fields: Sequence[int]) -> tuple[str, Line | None]:
    """Why no family fits these fields, and the line that shows it."""
    variables = [traced.variables[field] for field in fields]
    inside = dependents([traced.results[field] for field in fields], variables)
    arithmetic = ("add", "sub", "neg", "mul", "div", "where", "lt", "le", "eq", "ne", "not", "and", "or", *EXTREMES)
    for node in inside:
        if isinstance(node, Fold):
            return f"it reduces or scans the state over `{node.axis}`, which mixes its elements", None
        if isinstance(node, Map) and not is_map(node, *arithmetic) and not is_widening(node):
            if len({traced.names[field] for field in fields}) < len(fields):  # The user wrote none of its real parts.
                return "the state is complex, and the step is not affine in it", None
            return f"the state passes through `{node.primitive}`", node.line
    if len(variables) > MOST_COUPLED:
        return f"{len(variables)} real fields feed each other, and the limit is {MOST_COUPLED}", None
    if variables[0].dtype == "bool" or len({variable.dtype for variable in variables}) > 1:
        return "several flags, or fields of different types, feed each other", None
    extremes = [node for node in inside if is_map(node, *EXTREMES)]
    for node in inside:
        if is_map(node, "where") and node.args[0] in inside:
            return "the state decides a `where`, and not as in a maximum or a minimum of sums", node.line
        if is_map(node, "mul") and all(arg in inside for arg in node.args):
            return "the state is multiplied by itself", node.line
        if is_map(node, "div") and node.args[1] in inside:
            return "the state is in a divisor, and the step is not (a h + b) / (c h + d) for one field h", node.line
    if extremes and dtypes.kind(variables[0].dtype) == "int":
        return "a maximum or a minimum is taken of integers that are scaled or may wrap", extremes[0].line
    if extremes:
        return "a maximum or a minimum is taken of terms that scale the state, each in its own way", extremes[0].line
    return "too many conditions select among its values", None
