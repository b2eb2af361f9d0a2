"""Transformations of merges: guards, an "empty" flag, resets, and the simplification of finite values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from scanfold.dsl.ir import (
    Const,
    Map,
    Merge,
    Node,
    apply,
    const,
    is_const,
    is_map,
    numpy_scalar,
    operands,
    rewrite,
    walk,
    where,
)
from scanfold.dsl.reference import function_of

_EXPONENTIALS = ("exp", "exp2")
SELECTIONS = ("maximum", "minimum", "fmax", "fmin")


def is_float(node: Node) -> bool:
    return node.dtype.startswith("float")


def simplified(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Identities of finite numbers. Use them only where a value that is not finite is caught afterwards."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Map):
            return node
        first, last, name = node.args[0], node.args[-1], node.primitive
        if name in ("sub", "gap") and first is last:
            return const(0, node.dtype)
        if name in SELECTIONS and first is last:
            return first
        if name in ("lt", "le", "eq", "ne") and (first is last or isinstance(first, Const) and isinstance(last, Const)):
            a, b = (first.value, last.value) if isinstance(first, Const) and isinstance(last, Const) else (0, 0)
            return const({"lt": a < b, "le": a <= b, "eq": a == b, "ne": a != b}[name], "bool")
        if name in ("add", "sub") and is_const(last, 0):
            return first
        if name == "add" and is_const(first, 0):
            return last
        if (name == "mul" and is_const(last, 0)) or (name in ("mul", "div", "abs") and is_const(first, 0)):
            return const(0, node.dtype)
        if name in ("exp", "exp2") and is_const(first, 0):
            return const(1, node.dtype)
        return node

    return rewrite(roots, rule)


def affine_merge(dtype: str) -> Merge:
    (a1, b1), (a2, b2) = operands("left", [dtype] * 2), operands("right", [dtype] * 2)
    return Merge("affine", (a2 * a1, a2 * b1 + b2), (const(1, dtype), const(0, dtype)))


def guarded(results: Sequence[Node]) -> tuple[Node, ...]:
    """Applies two rewrites that change nothing over the reals, and keep infinities from making NaN.

    A subtraction that feeds `exp` is 0 where its operands are equal, and `t * exp(u)` is 0 where `u` is -inf.
    """
    exponents = [node.args[0] for node in walk(results) if is_map(node, *_EXPONENTIALS, "expm1")]
    differences = {node for node in walk(exponents) if is_map(node, "sub") and node.dtype.startswith("float")}
    done: dict[Node, Node] = {}
    for node in walk(results):
        args = [done[arg] for arg in node.args]
        done[node] = apply("gap", *args) if node in differences else node.rebuild(args)
        if is_map(node, "mul") and not any(isinstance(arg, Const) for arg in args):
            for factor in args:
                if is_map(factor, *_EXPONENTIALS):
                    done[node] = where(apply("eq", factor.args[0], -math.inf), 0, done[node])
    return tuple(done[result] for result in results)


def unguarded(results: Sequence[Node]) -> tuple[Node, ...]:
    """Takes the guards out again. The results are the same wherever neither is NaN."""

    def rule(node: Node) -> Node:
        if is_map(node, "gap"):
            return node.args[0] - node.args[1]
        if isinstance(node, Map) and node.primitive == "where":
            flag, zero, product = node.args
            for factor in (
                product.args if is_map(product, "mul") and isinstance(zero, Const) and zero.value == 0 else ()
            ):
                if is_map(factor, *_EXPONENTIALS) and flag is apply("eq", factor.args[0], -math.inf):
                    return product
        return node

    return rewrite(results, rule)


def keeps_identity(merge: Merge) -> bool:
    """Whether the identity merged with itself is itself in floats; outside an invariant it may be 0 / 0."""
    identity = [numpy_scalar(node) for node in merge.identity if isinstance(node, Const)]
    merged = function_of(merge.results, (*merge.left, *merge.right))(*identity, *identity)
    return all(got == expected for got, expected in zip(merged, identity, strict=True))


def _flags(merge: Merge) -> tuple[Node, Node]:
    types = [*(node.dtype for node in merge.identity), "bool"]
    return operands("left", types)[-1], operands("right", types)[-1]


def with_presence(merge: Merge) -> Merge:
    """Adds a last field that is false for the empty state. That state is an identity whatever its other fields."""
    has_left, has_right = _flags(merge)
    results = (
        where(has_right, where(has_left, merged, right), left)
        for merged, left, right in zip(merge.results, merge.left, merge.right, strict=True)
    )
    identity = (*merge.identity, const(False, "bool"))
    return replace(merge, results=(*results, has_left | has_right), identity=identity, leader=None)


def with_resets(merge: Merge) -> Merge:
    """Adds a last field that is true where a state starts afresh, selecting away all before it."""
    reset_left, reset_right = _flags(merge)
    results = (where(reset_right, right, merged) for merged, right in zip(merge.results, merge.right, strict=True))
    identity = (*merge.identity, const(False, "bool"))
    return Merge(merge.name, (*results, reset_left | reset_right), identity, wrapping=merge.wrapping)
