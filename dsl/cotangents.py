"""Collects cotangents on nodes, and takes them back through maps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from scanfold.dsl.ir import Fold, Map, Node, State, apply, const, is_const, is_map, walk
from scanfold.dsl.merges import is_float
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.dsl.terms import Factor, Term, add, term_of


@dataclass(frozen=True)
class Forward:
    """What a derivation knows of the forward program.

    empty:     its axes of length 0.
    products:  values that the backward can read, each with its factors.
    """

    nodes: frozenset[Node]
    empty: frozenset[str]
    products: tuple[tuple[Node, tuple[Factor, ...]], ...]


def varying(roots: Iterable[Node], seeds: Collection[Node], boundary: Collection[Node] = ()) -> set[Node]:
    """The nodes that have a slope by one of `seeds`. Nodes of the `boundary` are not looked into."""
    found: set[Node] = set()
    for node in walk(roots, boundary.__contains__):
        if node in seeds:
            found.add(node)
        elif node in boundary:
            continue
        elif isinstance(node, Map):
            if is_float(node) and PRIMITIVES[node.primitive].slopes and not found.isdisjoint(node.args):
                found.add(node)
        elif isinstance(node, Fold) and (fields := _varying_fields(node, found)):
            found.add(node)
            found.update(State(node, field, view) for field in fields for view in ("before", "after", "final"))
    return found


def _varying_fields(fold: Fold, found: Collection[Node]) -> set[int]:
    merge = fold.merge
    right = {operand for operand, element in zip(merge.right, fold.elements, strict=True) if element in found}
    fields = {field for field, node in enumerate(fold.initial) if node in found}
    while True:
        inside = varying(merge.results, right | {merge.left[field] for field in fields})
        more = {field for field, result in enumerate(merge.results) if result in inside}
        if more <= fields:
            return fields
        fields |= more


class Cotangents:
    """The cotangents that have reached the `active` nodes so far. Sums are put off until a node's are all here."""

    def __init__(self, forward: Forward, active: Collection[Node]) -> None:
        self.forward, self.active = forward, active
        self._pending: dict[Node, dict[frozenset[str], list[Term]]] = {}

    def give(self, node: Node, term: Term | None, axes: frozenset[str]) -> None:
        """Adds the cotangent of `node` broadcast to `axes`."""
        over = axes - node.axes
        if term is None or node not in self.active or not term.scale or over & self.forward.empty:
            return
        for product, factors in self.forward.products:
            term = term.using(product, factors)
        self._pending.setdefault(node, {}).setdefault(over, []).append(term.to(node.dtype))

    def take(self, node: Node) -> Term | None:
        sums = ((add(terms), over) for over, terms in self._pending.pop(node, {}).items())
        return add(term.summed(over) if over else term for term, over in sums if term)

    def pass_map(self, node: Map) -> None:
        if term := self.take(node):
            for arg, slope in _slopes(node):
                self.give(arg, _unguarded(term, node, arg) * slope, node.axes)

    def through(
        self, seeds: Sequence[tuple[Node, Term, frozenset[str]]], boundary: Collection[Node], held: Collection[Node]
    ) -> None:
        """Takes cotangents of elementwise expressions back to their `boundary`. `held` nodes count as constants."""
        roots, boundary = [node for node, _, _ in seeds], {*boundary, *held}
        ends = {node for node in boundary if node in self.active and node not in held}
        local = Cotangents(self.forward, varying(roots, ends, boundary))
        for seed in seeds:
            local.give(*seed)
        for node in reversed(list(walk(roots, boundary.__contains__))):
            if isinstance(node, Map) and node not in boundary:
                local.pass_map(node)
        for node, sums in local._pending.items():
            for over, terms in sums.items():
                self._pending.setdefault(node, {}).setdefault(over, []).extend(terms)


def _slopes(node: Map) -> Iterator[tuple[Node, Term]]:
    last = node.args[-1]
    if node.primitive == "mul" and is_map(last, "div") and is_const(last.args[0], 1):
        # The slopes of a quotient, which come from the result.
        yield node.args[0], term_of(last)
        yield last.args[1], -term_of(node) * term_of(last)
        return
    rule = PRIMITIVES[node.primitive].slopes
    assert rule is not None
    for arg, slope in zip(node.args, rule(node, *node.args), strict=True):
        if slope is not None:
            yield arg, term_of(slope if isinstance(slope, Node) else const(slope, node.dtype), {node, *node.args})


def _unguarded(term: Term, node: Map, arg: Node) -> Term:
    """The guard on `t * exp(u)` keeps a NaN in `t` from the cotangent of `u`. That of `t` is 0 there anyway."""
    others = [other for other in node.args if other is not arg and is_map(other, "exp", "exp2")]
    if node.primitive != "mul" or not others:
        return term
    return term.without([~apply("eq", others[0].args[0], -math.inf)])
