"""Derives the operator for fields of a state that feed each other, and proves that it agrees with the step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from scanfold.dsl import dtypes, merges
from scanfold.dsl.ir import (
    Const,
    Map,
    Merge,
    Node,
    Operand,
    apply,
    const,
    is_const,
    is_map,
    operands,
    rewrite,
    substitute,
    walk,
    where,
)
from scanfold.dsl.lemmas import Lemma, Settle
from scanfold.dsl.linear_forms import EXTREMES, OutsideFamily, all_equal, dependents, domain, is_widening
from scanfold.dsl.polynomials import TooLong
from scanfold.dsl.recurrence_extremes import clamped, with_signs_apart
from scanfold.dsl.recurrence_forms import Block, Composition, Nodes, OnNan, split
from scanfold.dsl.recurrence_fractions import fractional
from scanfold.dsl.recurrence_matrices import affine, tropical
from scanfold.dsl.reference import function_of

MOST_COUPLED = 8
Family = Callable[[Block], Composition]


def _unchanged(block: Block) -> Composition:
    """The step keeps the state, except where it replaces it."""
    if any(leaf != block.variables for leaf in block.cases.leaves):
        raise OutsideFamily(block.variables[0])
    nothing = (const(0, block.dtype),) * len(block.variables)
    merge = Merge("latest value", operands("left", [block.dtype] * len(nothing)), nothing)
    return Composition(merge.name, merge, nothing, tuple, tuple)


def _table(block: Block) -> Composition:
    """Any step on one flag is its results for false and for true."""
    variable, *others = block.variables
    if others:
        raise OutsideFamily(variable)
    step, flags = block.cases.select([leaf[0] for leaf in block.cases.leaves]), (False, True)
    identity = tuple(const(flag, "bool") for flag in flags)
    left, (if_false, if_true) = (operands(side, ["bool"] * 2) for side in ("left", "right"))
    merge = Merge("flag", tuple(where(field, if_true, if_false) for field in left), identity)
    elements = tuple(substitute([step], {variable: flag})[0] for flag in identity)
    return Composition(merge.name, merge, elements, lambda state: (state[0],) * 2, lambda fields: (fields[0],))


@dataclass(frozen=True)
class _Attempt:
    """A family, and the primitives that it sees into among what does not depend on the state."""

    family: Family
    opened: tuple[str, ...] = ("neg",)
    bends: bool = False


def _attempts(dtype: str) -> Iterator[_Attempt]:
    yield _Attempt(_unchanged)
    if dtype == "bool":
        yield _Attempt(_table)
        return
    yield _Attempt(affine)
    for primitive in EXTREMES:
        yield _Attempt(partial(tropical, primitive=primitive), bends=True)
    yield _Attempt(clamped, bends=True)
    # A factor may cancel only when products, or even sums, of inputs are multiplied out.
    for opened in ((), ("mul", "div", "cast"), ("mul", "div", "cast", "add", "sub")):
        yield _Attempt(fractional, ("neg", *opened))


def solve(results: Nodes, variables: Nodes, settle: Settle) -> tuple[Composition, tuple[Lemma, ...]] | None:
    """The operator for a step from `variables` to `results`, and the lemmas that remain to be proved of it."""
    inside = dependents(results, variables)
    alike = len({variable.dtype for variable in variables}) == 1 and len(variables) <= MOST_COUPLED
    if not alike or any(node.dtype == "state" for node in inside):
        return None
    if variables[0].dtype != "bool":
        results, on_nan = _with_extremes_named(results, variables, settle)
    else:
        on_nan = "nan"
    for attempt in _attempts(variables[0].dtype):
        try:
            return _try(attempt, results, variables, on_nan, settle)
        except (OutsideFamily, TooLong):
            continue
    return None


def _with_extremes_named(results: Nodes, variables: Nodes, settle: Settle) -> tuple[Nodes, OnNan]:
    """Replaces each `where` on the state that is proved to be a maximum or a minimum."""
    inside = dependents(results, variables)
    done: dict[Node, Node] = {}
    fallbacks: list[OnNan] = []
    for node in inside:
        done[node] = rebuilt = node.rebuild([done.get(arg, arg) for arg in node.args]) if node.args else node
        if is_map(node, *EXTREMES):
            fallbacks.append("nan")
        if is_map(rebuilt, "where") and node.args[0] in inside and node.dtype != "bool":
            for extreme in (apply(primitive, *rebuilt.args[1:]) for primitive in EXTREMES):
                if settle(Lemma(apply("eq", rebuilt, extreme), domain([rebuilt]))):
                    done[node] = extreme
                    fallbacks.append(_on_nan(node, inside))
                    break
    single = len(fallbacks) == len(variables) == 1 and variables[0].dtype.startswith("float")
    return tuple(done.get(result, result) for result in results), fallbacks[0] if single else "nan"


def _on_nan(selection: Node, inside: dict[Node, None]) -> OnNan:
    """A comparison with a NaN is false."""
    flag, yes, no = selection.args
    flag, fallback = (flag.args[0], yes) if is_map(flag, "not") else (flag, no)
    if not is_map(flag, "lt", "le"):
        return "nan"
    if yes in inside and no in inside:
        return "nan"
    return "state" if fallback in inside else "input"


def _try(
    attempt: _Attempt, results: Nodes, variables: Nodes, on_nan: OnNan, settle: Settle
) -> tuple[Composition, tuple[Lemma, ...]]:
    state = operands("state", [variable.dtype for variable in variables])
    step, meanings = _over_operands(results, dict(zip(variables, state, strict=True)), attempt.opened)
    facts: list[Node] = []

    def is_true(condition: Node) -> bool:
        (meant,) = rewrite([condition], _folded, meanings)
        proved = bool(meant.value) if isinstance(meant, Const) else settle(Lemma(meant, domain([meant])))
        facts.extend([condition] if proved else [])
        return proved

    if attempt.bends and state[0].dtype in dtypes.INTEGERS and state[0].dtype != "int64":
        _refuse_wrapping(step, state)
    cases = split(with_signs_apart(step, state, is_true) if attempt.bends else step, state)
    fresh = [not dependents(leaf, state) for leaf in cases.leaves]
    composition = attempt.family(Block(state, cases.among([not flag for flag in fresh]), on_nan, is_true))
    if any(fresh):
        afresh = cases.among(fresh)
        values = [afresh.select(field) for field in zip(*afresh.leaves, strict=True)]
        composition = _restarting(composition, cases.applies(fresh), values)
    lemmas = _lemmas(composition, state, step, facts, attempt.bends)
    composition = _kept_positive(composition)
    merge = composition.merge
    if attempt.family is affine:  # Sums and products that wrap are still associative.
        merge = replace(
            merge, wrapping=tuple(at for at, node in enumerate(merge.left) if node.dtype in dtypes.INTEGERS)
        )
    return replace(composition, merge=merge, elements=rewrite(composition.elements, _folded, meanings)), lemmas


def _kept_positive(composition: Composition) -> Composition:
    """A slope of 0 would make NaN of an infinite bound. The least normal number errs no more than underflow does."""

    def floored(fields: Nodes) -> Nodes:
        return tuple(
            apply("maximum", node, float(np.finfo(node.dtype).tiny)) if at in composition.positive else node
            for at, node in enumerate(fields)
        )

    merge = replace(composition.merge, results=floored(composition.merge.results))
    return replace(composition, merge=merge, elements=floored(composition.elements))


def _folded(node: Node) -> Node:
    """Arithmetic on constants alone, such as 1 - 0.001, is done here and rounded once."""
    constant = isinstance(node, Map) and all(isinstance(arg, Const) for arg in node.args)
    return const(function_of([node], [])()[0].item(), node.dtype) if constant else node


def _refuse_wrapping(step: Nodes, state: Nodes) -> None:
    """A sum that wraps does not keep order."""
    for node in dependents(step, state):
        if node not in state and not is_map(node, "where", *EXTREMES):
            raise OutsideFamily(node)


def _over_operands(
    results: Nodes, renamed: dict[Node, Node], opened: tuple[str, ...]
) -> tuple[Nodes, dict[Node, Node]]:
    """The step with an operand for each value that does not depend on the state, and what each stands for."""
    inside = dependents(results, renamed)

    def is_opaque(node: Node) -> bool:
        exact = is_map(node, *opened) and all(arg.dtype.startswith("float") for arg in (node, *node.args))
        return node in renamed or not (node in inside or exact or (is_map(node, "not") and node.dtype == "bool"))

    inputs = [node for node in walk(results, is_opaque) if is_opaque(node) and node not in renamed]
    names = {node: Operand("input", at, node.dtype) for at, node in enumerate(inputs) if not isinstance(node, Const)}
    return substitute(results, {**renamed, **names}), {operand: node for node, operand in names.items()}


def _restarting(composition: Composition, flag: Node, values: Sequence[Node]) -> Composition:
    """Where `flag` holds the step gives `values`, and what came before is selected away, not multiplied by zero."""
    merge, fields = composition.merge, composition.merge.left
    holding = merge.closure(
        [fields.index(node) for node in walk(composition.read(fields)) if node in fields], ("left",)
    )
    pairs = enumerate(zip(composition.start(values), composition.elements, strict=True))
    keeps = merge.results == fields  # Then the elements count only where the flag holds.
    elements = (new if keeps else where(flag, new, old) if at in holding else old for at, (new, old) in pairs)
    return Composition(
        composition.family,
        merges.with_resets(merge),
        (*elements, flag),
        lambda state: (*composition.start(state), const(False, "bool")),
        lambda fields: composition.read(fields[:-1]),
        lambda fields: composition.invariant(fields[:-1]),
        composition.laws,
        composition.positive,
    )


def _lemmas(
    composition: Composition, state: Nodes, step: Nodes, facts: Sequence[Node], bends: bool
) -> tuple[Lemma, ...]:
    """An element does what the step does, and a merged pair what its parts do in turn, however it is bracketed."""
    merge, start, read, invariant = composition.merge, composition.start, composition.read, composition.invariant
    left, right, before = merge.left, merge.right, start(state)

    def lemma(goals: Sequence[Node], assuming: Sequence[Node]) -> Lemma:
        roots = (reduce(Node.__and__, goals), *assuming)
        goal, *given = roots if state[0].dtype == "bool" else _over_reals(roots, bends)
        return Lemma(goal, tuple(given))

    elements = composition.elements
    agrees = lemma([all_equal(read(merge(before, elements)), step), *invariant(elements)], [*facts, *domain(step)])
    if composition.laws:
        return agrees, *composition.laws
    midway = merge(before, left)
    in_turn = read(merge(start(read(midway)), right))
    brackets = [all_equal(read(merged), in_turn) for merged in (merge(midway, right), merge(before, merge.results))]
    return agrees, lemma([*brackets, *invariant(merge.results)], [*invariant(left), *invariant(right)])


def _over_reals(roots: Sequence[Node], bends: bool) -> Nodes:
    """What holds of sums, products and extremes over the reals holds of integers. Their limits stand for infinities.

    A product that is selected to be 0 where a factor is 0 is the product, which spares the prover those cases.
    """
    done: dict[Node, Node] = {}
    for node in walk(roots):
        args = [done[arg] for arg in node.args]
        if isinstance(node, Operand) and node.dtype != "bool":
            done[node] = replace(node, dtype="float64")
        elif isinstance(node, Const) and node.dtype in dtypes.INTEGERS:
            low, high = dtypes.limits(node.dtype)
            signed = node.value - high - 1 if low == 0 and node.value > high // 2 else node.value
            done[node] = const(
                {low: -math.inf, high: math.inf}.get(node.value, node.value) if bends else signed, "float64"
            )
        elif is_widening(node):
            done[node] = args[0]
        elif is_map(node, "shl") and isinstance(args[1], Const):
            done[node] = args[0] * 2.0 ** args[1].value
        elif is_map(node, "where") and is_const(args[1], 0) and is_map(args[2], "mul"):
            done[node] = args[2] if args[0] is apply("eq", args[2].args[0], 0) else node.rebuild(args)
        else:
            done[node] = node.rebuild(args)
    return tuple(done[root] for root in roots)
