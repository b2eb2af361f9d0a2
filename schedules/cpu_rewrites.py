"""Rewrites that save vector instructions on a CPU: cheaper exponentials, and positions in 32 bits."""

import math
from dataclasses import replace

from scanfold.dsl import dtypes
from scanfold.dsl.ir import (
    Const,
    Fold,
    Index,
    Map,
    Merge,
    Node,
    Operand,
    Size,
    State,
    apply,
    cast,
    const,
    is_map,
    rewrite,
    total,
    walk,
)
from scanfold.schedules import hazards
from scanfold.schedules.launches import Launch

_QUICK_EXP2_LIMIT = 60  # The greatest argument of "fexp2".
_COMPARISONS = ("lt", "le", "eq", "ne")
_CHOICES = ("where", "maximum", "minimum")


def _is_greatest(top: Node, value: Node) -> bool:
    if not isinstance(top, State):
        return is_map(top, "maximum") and value in top.args
    merge = top.fold.merge
    result, both = merge.results[top.field], {merge.left[top.field], merge.right[top.field]}
    is_maximum = is_map(result, "maximum", "fmax") and set(result.args) == both
    return is_maximum and top.view != "before" and top.fold.elements[top.field] is value


def quicker_exp(node: Node) -> Node:
    """An exponent that cannot be positive needs no care for overflow."""
    if not is_map(node, "exp"):
        return node
    (exponent,) = node.args
    negated = is_map(exponent, "neg") and is_map(exponent.args[0], "abs")
    below_top = is_map(exponent, "sub", "gap") and _is_greatest(exponent.args[1], exponent.args[0])
    return apply("fexp", exponent) if negated or below_top else node


def with_bounded_exps(launch: Launch, original: Launch) -> Launch:
    """The exp of an outer product is bounded by the extremes of its factors, which are few.

    So it takes no care for overflow, and a row whose bound is too high is redone as `original`.
    """
    inner, doubts = [axis for axis, _ in launch.inner], []

    def rule(node: Node) -> Node:
        if not (is_map(node, "exp") and is_map(node.args[0], "mul")):
            return node
        fixed, moving = sorted(node.args[0].args, key=lambda factor: launch.sweep in factor.axes)
        spread = [axis for axis in inner if axis in fixed.axes]
        if launch.sweep not in moving.axes - fixed.axes or not spread or not moving.axes.isdisjoint(inner):
            return node
        scaled = fixed * (1 / math.log(2))
        high, low = (hazards.extreme(primitive, moving, launch.sweep, 0) * scaled for primitive in ("fmax", "fmin"))
        too_high = (high > _QUICK_EXP2_LIMIT) | (low > _QUICK_EXP2_LIMIT) | ~(apply("abs", scaled) < math.inf)
        doubts.append(total("or", too_high, spread))
        return apply("fexp2", moving * scaled)

    fast = launch.with_roots(rewrite(launch.roots, rule))
    return hazards.redone(fast, original, doubts) if doubts else launch


def _narrow(node: Node) -> Node | None:
    """The int32 that an int64 is known to equal."""
    if is_map(node, "cast") and node.dtype == "int64" and node.args[0].dtype == "int32":
        return node.args[0]
    if isinstance(node, Index | Size) or (
        isinstance(node, Const) and node.dtype == "int64" and abs(node.value) < 2**30
    ):
        return cast(node, "int32")
    return None


def _narrow_fold(fold: Fold) -> Fold | None:
    """A fold that only ever chooses one of its elements, from an identity that it never gives back."""
    merge, element = fold.merge, _narrow(fold.elements[0])
    if len(fold.elements) > 1 or element is None or fold.initial != merge.identity:
        return None
    allowed = (*_CHOICES, *_COMPARISONS, "and", "or", "not", "isnan")
    if not all(isinstance(node, Operand) or is_map(node, *allowed) for node in walk(merge.results)):
        return None
    (identity,), (low, high) = merge.identity, dtypes.limits("int32")
    assert isinstance(identity, Const)
    results = rewrite(merge.results, lambda node: replace(node, dtype="int32") if isinstance(node, Operand) else node)
    start = (const(min(max(identity.value, low), high), "int32"),)
    return Fold(Merge(merge.name, results, start, merge.commutative), fold.axis, (element,), start, fold.reverse)


def with_narrow_positions(launch: Launch) -> Launch:
    """Positions are compared, chosen and converted in int32, at twice the lanes. Every size must be below 2^30."""

    def rule(node: Node) -> Node:
        if isinstance(node, State) and node.view != "before" and (fold := _narrow_fold(node.fold)):
            return cast(State(fold, 0, node.view), "int64")
        if not isinstance(node, Map) or node.args[-1].dtype != "int64":
            return node
        values = node.args[node.primitive == "where" :]
        narrow = [_narrow(value) for value in values]
        if node.primitive in _COMPARISONS and any(isinstance(value, Index) for value in values):
            # What is beyond every position compares the same when clipped.
            clipped = (apply("minimum", apply("maximum", value, -1), 2**30) for value in values)
            narrow = [
                known or (None if launch.sweep in value.axes else cast(within, "int32"))
                for known, value, within in zip(narrow, values, clipped, strict=True)
            ]
        args = [value for value in narrow if value is not None]
        if len(args) < len(values) or not is_map(node, *_COMPARISONS, *_CHOICES, "cast"):
            return node
        return cast(node.rebuild([*node.args[: -len(args)], *args]), node.dtype)

    return launch.with_roots(rewrite(launch.roots, rule))
