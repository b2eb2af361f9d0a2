"""A cotangent as a product that is not yet multiplied out.

While its factors are apart, a sum can leave outside those that are constant along it, an addition can take out
those that are common, and a selection stays outermost, so that no NaN of an unselected branch gets through.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from scanfold.dsl.ir import Const, Node, Size, cast, const, is_const, is_map, total, where

Factor = tuple[Node, int]  # A node, to the power of 1 or -1.
_MOST_FACTORS = 24  # Beyond it they are multiplied out, which keeps a long chain of maps linear.


@dataclass(frozen=True)
class Term:
    """`scale` times the product of `factors` where all `masks` hold, and 0 elsewhere."""

    dtype: str
    scale: float = 1
    factors: tuple[Factor, ...] = ()
    masks: tuple[Node, ...] = ()

    def __neg__(self) -> Term:
        return replace(self, scale=-self.scale)

    def __mul__(self, other: Term) -> Term:
        masks = tuple(dict.fromkeys((*self.masks, *other.masks)))
        product = Term(self.dtype, self.scale * other.scale, self.factors + other.factors, masks)
        if len(product.factors) > _MOST_FACTORS:
            return Term(self.dtype, 1, ((product.unmasked(), 1),), masks)
        return product

    def without(self, masks: Collection[Node]) -> Term:
        return replace(self, masks=tuple(mask for mask in self.masks if mask not in masks))

    def to(self, dtype: str) -> Term:
        if dtype == self.dtype or not self.factors:
            return replace(self, dtype=dtype)
        return Term(dtype, 1, ((cast(self.unmasked(), dtype), 1),), self.masks)

    def using(self, product: Node, factors: Sequence[Factor]) -> Term:
        """With `product` in place of `factors`, if they are all here."""
        if not Counter(factors) <= Counter(self.factors):
            return self
        return replace(self, factors=(*_less(self.factors, factors), (product, 1)))

    def unmasked(self) -> Node:
        """Factors of few axes are multiplied first, and the rest in order, so that terms share their beginnings."""
        groups: dict[frozenset[str], list[Factor]] = {}
        for factor in self.factors:
            groups.setdefault(factor[0].axes, []).append(factor)
        one, value = const(1, self.dtype), None
        for axes in sorted(groups, key=rank):
            part: Node = one
            for node, power in sorted(groups[axes], key=lambda factor: -factor[1]):
                part = part * node if power > 0 else part / node
            value = part * abs(self.scale) if value is None else value * part
        if value is None:
            return const(self.scale, self.dtype)
        return -value if self.scale < 0 else value

    def value(self) -> Node:
        return selected(self.masks, self.unmasked())

    def summed(self, axes: frozenset[str]) -> Term:
        """Named axes are summed before batch axes, whose number depends on the layout."""
        inside = [factor for factor in self.factors if factor[0].axes & axes]
        masks = tuple(mask for mask in self.masks if mask.axes & axes)
        summand = Term(self.dtype, 1, tuple(inside), masks).value()
        order = sorted(axes, key=lambda axis: (is_batch(axis), axis))
        counts = [cast(Size(axis), self.dtype) for axis in order if axis not in summand.axes]
        sums = [total("add", summand, [axis for axis in order if axis in summand.axes])] if inside or masks else []
        factors = (*_less(self.factors, inside), *((node, 1) for node in (*counts, *sums)))
        return replace(self.without(masks), factors=factors)


def is_batch(axis: str) -> bool:
    return axis.startswith("_")


def rank(axes: Iterable[str]) -> int:
    """The batch counts as one axis, so that a derivation takes the same course however its axes are fused."""
    return len({"..." if is_batch(axis) else axis for axis in axes})


def term_of(node: Node, whole: Collection[Node] | None = None) -> Term:
    """Products, quotients and selections against 0 are taken apart, down to the nodes in `whole` (None for all)."""
    if isinstance(node, Const) and math.isfinite(node.value):
        return Term(node.dtype, node.value)
    if whole is None or node in whole:
        return Term(node.dtype, 1, ((node, 1),))
    if is_map(node, "neg"):
        return -term_of(node.args[0], whole)
    if is_map(node, "mul"):
        return term_of(node.args[0], whole) * term_of(node.args[1], whole)
    if is_map(node, "div"):
        return term_of(node.args[0], whole) * Term(node.dtype, 1, ((node.args[1], -1),))
    if is_map(node, "where") and any(is_const(branch, 0) for branch in node.args[1:]):
        flag, if_true, if_false = node.args
        mask, kept = (flag, if_true) if is_const(if_false, 0) else (negation(flag), if_false)
        return Term(node.dtype, masks=(mask,)) * term_of(kept, whole)
    return term_of(node)


def negation(flag: Node) -> Node:
    return flag.args[0] if is_map(flag, "not") else ~flag


def conjunction(masks: Iterable[Node]) -> Node:
    return reduce(Node.__and__, [const(True, "bool"), *sorted(masks, key=lambda mask: rank(mask.axes))])


def selected(masks: Iterable[Node], value: Node, otherwise: Node | float = 0) -> Node:
    flag = conjunction(masks)
    return where(flag.args[0], otherwise, value) if is_map(flag, "not") else where(flag, value, otherwise)


def add(terms: Iterable[Term | None]) -> Term | None:
    """The sum, with what is common taken out; None stands for 0."""
    alike: dict[object, Term] = {}
    for term in filter(None, terms):
        key = frozenset(Counter(term.factors).items()), frozenset(term.masks)
        alike[key] = replace(alike[key], scale=alike[key].scale + term.scale) if key in alike else term
    kept = [term for term in alike.values() if term.scale]
    if len(kept) < 2:
        return kept[0] if kept else None
    first = kept[0]
    common = tuple(reduce(Counter.__and__, (Counter(term.factors) for term in kept)).elements())
    shared = tuple(mask for mask in first.masks if all(mask in term.masks for term in kept))
    scale = max(term.scale for term in kept) if len({abs(term.scale) for term in kept}) == 1 else 1
    by_masks: dict[tuple[Node, ...], list[Node]] = {}
    for term in sorted(kept, key=lambda term: rank(axis for node, _ in term.factors for axis in node.axes)):
        rest = Term(term.dtype, term.scale / scale, _less(term.factors, common))
        by_masks.setdefault(term.without(shared).masks, []).append(rest.unmasked())
    flags = [conjunction(masks) for masks in by_masks]
    values = [reduce(Node.__add__, nodes) for nodes in by_masks.values()]
    if len(flags) == 2 and flags[0] is negation(flags[1]):
        return Term(first.dtype, scale, (*common, (selected(flags[:1], *values), 1)), shared)
    value = reduce(Node.__add__, (selected([flag], value) for flag, value in zip(flags, values, strict=True)))
    anywhere = () if () in by_masks else (reduce(Node.__or__, flags),)
    return Term(first.dtype, scale, (*common, (value, 1)), (*shared, *anywhere))


def _less(factors: Sequence[Factor], taken: Iterable[Factor]) -> tuple[Factor, ...]:
    rest = list(factors)
    for factor in taken:
        rest.remove(factor)
    return tuple(rest)
