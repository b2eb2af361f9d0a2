"""What the shape of a merge says about how it may be computed. Nothing here looks at names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from scanfold.dsl.ir import (
    Const,
    Fold,
    Input,
    Map,
    Merge,
    Node,
    Operand,
    State,
    apply,
    cast,
    const,
    is_const,
    is_map,
    rewrite,
    substitute,
    walk,
    where,
)
from scanfold.dsl.merges import SELECTIONS, is_float, simplified, unguarded


def affine_form(node: Node, variable: Node) -> tuple[Node, Node] | None:
    """`(slope, rest)` with `node == slope * variable + rest`, where its operations show that, else None."""
    zero, one = const(0, node.dtype), const(1, node.dtype)
    forms: dict[Node, tuple[Node, Node]] = {variable: (one, zero)}
    for part in walk([node]):
        inside = [arg in forms for arg in part.args]
        if not any(inside):
            continue
        pairs = [forms.get(arg, (zero, arg)) for arg in part.args]
        if is_map(part, "add", "sub", "neg"):
            slope, rest = (part.rebuild(args) for args in zip(*pairs, strict=True))
        elif is_map(part, "where") and not inside[0]:
            slope, rest = (where(part.args[0], *args) for args in zip(*pairs[1:], strict=True))
        elif (is_map(part, "mul") and not all(inside)) or (is_map(part, "div") and not inside[1]):
            at = inside.index(True)
            slope, rest = (part.rebuild([*part.args[:at], term, *part.args[at + 1 :]]) for term in pairs[at])
        else:
            return None
        forms[part] = slope, rest
    slope, rest = simplified(forms.get(node, (zero, node)))
    return slope, rest


@lru_cache(maxsize=256)
def accumulating(merge: Merge) -> frozenset[int]:
    """The float fields whose rounding errors build up along a sweep, so that their carry should be wider.

    They are those that reach their own next value through arithmetic, and not only through selection.
    """
    found = set()
    for field, result in enumerate(merge.results):
        own = {merge.left[other] for other in range(len(merge.results)) if field in merge.closure([other], ("left",))}
        pending, seen = [result], set()
        while pending and is_float(result):
            node = pending.pop()
            if is_map(node, "where", *SELECTIONS) and node not in seen:
                seen.add(node)
                pending += node.args[-2:]
            elif isinstance(node, Map) and node not in seen and not own.isdisjoint(walk([node])):
                found.add(field)
    return frozenset(found)


def is_plain(merge: Merge, *primitives: str) -> bool:
    """Whether a merge has one field, and only applies one of these primitives to its two operands."""
    first = merge.results[0]
    return len(merge.results) == 1 and is_map(first, *primitives) and set(first.args) == {*merge.left, *merge.right}


def is_quick_top(node: Node) -> bool:
    """Whether it is a maximum from a finite start. A row where that is not finite is redone."""
    if not (isinstance(node, State) and is_plain(node.fold.merge, "fmax")):
        return False
    return isinstance(start := node.fold.initial[0], Const) and math.isfinite(start.value)


def gains(merge: Merge, fields: Iterable[int]) -> tuple[Node, ...]:
    """What these fields are multiplied by at each step, in terms of the right operands alone.

    A partial product of gains can underflow or overflow where the sequential loop does not.
    """
    return _gains(merge, tuple(field for field in merge.closure(fields, ("left",)) if is_float(merge.left[field])))


@lru_cache(maxsize=1024)
def _gains(merge: Merge, carried: tuple[int, ...]) -> tuple[Node, ...]:
    found: list[Node] = []
    results = unguarded([merge.results[field] for field in carried])
    for result in filter(is_float, walk(results, lambda node: not is_map(node, "where", *SELECTIONS))):
        read = [node for node in walk([result]) if isinstance(node, Operand) and node.side == "left" and is_float(node)]
        for form in filter(None, (affine_form(result, operand) for operand in read)):
            slope = form[0]
            while is_map(slope, "where") and any(isinstance(arg, Const) for arg in slope.args[1:]):
                slope = slope.args[2] if isinstance(slope.args[1], Const) else slope.args[1]
            if {node.side for node in walk([slope]) if isinstance(node, Operand)} == {"right"}:
                found.append(slope)
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=256)
def is_coupled(merge: Merge) -> bool:
    """Whether float fields feed each other through products, as a matrix's do. Such merges can be ill-conditioned."""
    feeding = [
        field
        for field in accumulating(merge)
        if any(
            field in merge.closure([other], ("left",)) for other in merge.closure([field], ("left",)) if other != field
        )
        or affine_form(unguarded([merge.results[field]])[0], merge.left[field]) is None
    ]
    products = (node for node in walk(merge.results[field] for field in feeding) if is_map(node, "mul", "div"))
    return any(not any(isinstance(arg, Const) for arg in node.args) for node in products)


@lru_cache(maxsize=256)
def is_well_conditioned(merge: Merge, fields: tuple[int, ...]) -> bool:
    """Whether none of these fields can magnify the rounding of another, as a variance does that of its mean."""
    drifting = accumulating(merge).intersection(merge.closure(fields, ("left",)))
    return bool(merge.leader) or all(drifting.intersection(merge.closure([f], ("left",))) == {f} for f in drifting)


@lru_cache(maxsize=256)
def needs_wide_tree(merge: Merge) -> bool:
    """Whether float32 would lose too much out of order: in a product of matrices, or in moments about a mean.

    Moments are rational, and not affine, in another field that drifts.
    """
    if not merge.commutative:
        return is_coupled(merge)
    results, drifting = unguarded(merge.results), accumulating(merge)
    if merge.leader or any(is_map(node, "exp", "exp2") for node in walk(results)):
        return False
    return any(affine_form(results[field], merge.left[other]) is None for field, other in permutations(drifting, 2))


def widened(fold: Fold) -> Fold:
    """The same fold with its float32 fields in float64."""

    def widen(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(cast(node, "float64") if node.dtype == "float32" else node for node in nodes)

    def rule(node: Node) -> Node:
        if isinstance(node, Operand) and node.dtype == "float32":
            return replace(node, dtype="float64")
        return node.args[0] if is_map(node, "cast") and node.args[0].dtype == "float64" and is_float(node) else node

    merge = replace(fold.merge, results=widen(rewrite(fold.merge.results, rule)), identity=widen(fold.merge.identity))
    return Fold(merge, fold.axis, widen(fold.elements), widen(fold.initial), fold.reverse)


def with_wide_nests(roots: Sequence[Node]) -> tuple[Node, ...]:
    """A reduction with gains over several axes is widened, or the product of one line could leave float32's range."""

    def inner(fold: Fold) -> Fold | None:
        if isinstance(first := fold.elements[0], State) and fold.elements == first.fold.states("final"):
            return first.fold if first.fold.merge == fold.merge else None
        return None

    def widen(fold: Fold) -> Fold:
        below = inner(fold)
        return replace(widened(fold), elements=widen(below).states("final")) if below else widened(fold)

    states = (node for node in walk(roots) if isinstance(node, State) and inner(node.fold))
    nested = (state for state in states if gains(state.fold.merge, [state.field]))
    return substitute(roots, {state: cast(replace(state, fold=widen(state.fold)), state.dtype) for state in nested})


def lifted(merge: Merge, elements: Sequence[Node], leader: Node) -> tuple[Node, ...]:
    """For a merge with a leader: what each element adds to each other field, given the leader of them all.

    `leader` must be finite. Data that is NaN or infinite under a weight of 0 gives NaN here, where the merge gives 0.
    """
    assert merge.leader is not None
    at = merge.leader.field
    start = [leader if field == at else const(0, node.dtype) for field, node in enumerate(merge.identity)]
    given = dict(zip((*merge.left, *merge.right, merge.results[at]), (*start, *elements, leader), strict=True))

    def rule(node: Node) -> Node:
        if is_map(node, "gap"):
            return node.args[0] - node.args[1]
        if is_map(node, *SELECTIONS) and set(node.args) == {leader, elements[at]}:
            return leader if is_map(node, merge.leader.primitive if merge.leader else "") else elements[at]
        if is_map(node, "where") and is_const(node.args[1], 0) and is_map(node.args[0], "eq"):
            exponent, product = node.args[0].args[0], simplified([node.args[2]])[0]
            factors = product.args if is_map(product, "mul") else (product,)
            weights = [factor for factor in factors if is_map(factor, "exp", "exp2") and factor.args[0] is exponent]
            plain = all(factor in weights or isinstance(factor, Input | Const) for factor in factors)
            if weights and plain and is_const(node.args[0].args[1], -float("inf")):
                return product
        return node

    return simplified(rewrite(merge.results, rule, given))


def with_one_exp(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Of exp(a - max(a, b)) and exp(b - max(a, b)) one is 1, so a single exp serves both."""
    roots = list(roots)
    exponents = {node.args[0] for node in walk(roots) if is_map(node, "exp")}
    given: dict[Node, Node] = {}
    for top in (node for node in walk(roots) if is_map(node, "maximum") and is_float(node)):
        a, b = top.args
        if {apply("gap", a, top), apply("gap", b, top)} <= exponents:
            weight = apply("exp", -apply("abs", apply("gap", a, b)))
            given[apply("exp", apply("gap", a, top))] = where(b < a, 1, weight)
            given[apply("exp", apply("gap", b, top))] = where(a < b, 1, weight)
    return rewrite(roots, lambda node: given.get(node, node))
