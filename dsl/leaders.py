"""How the fields of a merge with a leader follow that leader: the fact behind softmax's short backward."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scanfold.dsl.cotangents import Cotangents, Forward
from scanfold.dsl.ir import Merge, Node, apply, const, is_const, is_map, rewrite, substitute, walk
from scanfold.dsl.merges import simplified, unguarded
from scanfold.dsl.terms import Term

_PIECEWISE = ("lt", "le", "eq", "ne", "maximum", "minimum", "abs", "floordiv", "mod")


@dataclass(frozen=True)
class Lifting:
    """`terms` are what the right operands add to each field, under a leader `merge.left[field]` that is no less."""

    merge: Merge
    field: int
    terms: tuple[Node, ...]

    def __call__(self, state: Sequence[Node], leader: Node, computed: Collection[Node] = ()) -> tuple[Node, ...]:
        """A difference that is among the `computed` nodes without its guard is shared with them."""

        def rule(node: Node) -> Node:
            if is_map(node, "gap") and node.args[0] - node.args[1] in computed:
                return node.args[0] - node.args[1]
            if is_map(node, "where") and is_const(node.args[1], 0) and is_map(node.args[2], "exp", "exp2"):
                return node.args[2] if node.args[0] is apply("eq", node.args[2].args[0], -math.inf) else node
            return node

        given = dict(zip((self.merge.left[self.field], *self.merge.right), (leader, *state), strict=True))
        return rewrite(self.terms, rule, given)

    def drifts(self, state: Sequence[Node]) -> tuple[Node, ...]:
        """The slope of each field as the state is lifted to a greater leader."""
        leader, slopes = self.merge.left[self.field], []
        for term in unguarded(self.terms):
            cotangents = Cotangents(Forward(frozenset(), frozenset(), ()), {leader})
            cotangents.through([(term, Term(term.dtype), frozenset())], {leader}, ())
            slopes.append((cotangents.take(leader) or Term(leader.dtype, 0)).value())
        level = simplified(substitute(slopes, {leader: self.merge.right[self.field]}))
        return substitute(level, dict(zip(self.merge.right, state, strict=True)))


def lifting(merge: Merge) -> Lifting | None:
    """None unless the merge is a plain maximum or minimum, or has a leader that the other fields follow smoothly."""
    field = merge.leader.field if merge.leader else 0
    own = {merge.left[field], merge.right[field]}
    selects = is_map(merge.results[field], "maximum", "minimum") and set(merge.results[field].args) == own
    if not selects or not (merge.leader or len(merge.results) == 1):
        return None
    zeros = {operand: const(0, operand.dtype) for operand in merge.left if operand not in own}
    terms = simplified(substitute(merge.results, {**zeros, merge.results[field]: merge.left[field]}))
    pieces = (node for node in walk(unguarded(terms)) if is_map(node, *_PIECEWISE))
    return Lifting(merge, field, terms) if own.isdisjoint(walk(pieces)) else None
