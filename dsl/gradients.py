"""Derives gradients as expressions in the same IR, by one pass from the results to the arguments."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scanfold.dsl.adjoints import pass_fold
from scanfold.dsl.cotangents import Cotangents, Forward, varying
from scanfold.dsl.ir import Fold, Map, Node, const, is_map, walk
from scanfold.dsl.terms import term_of


@dataclass(frozen=True)
class Seed:
    """The cotangent of a result, which is `value` broadcast to `axes`."""

    value: Node
    cotangent: Node
    axes: frozenset[str]


def gradients(
    seeds: Sequence[Seed], inputs: Sequence[Node], empty: frozenset[str] = frozenset(), known: Collection[Node] = ()
) -> list[Node]:
    """The cotangent of each of `inputs`. Where it can, it is written in terms of the `known` forward values."""
    roots = [seed.value for seed in seeds]
    order = list(walk(roots))
    factored = ((node, term_of(node, node.args)) for node in known if is_map(node, "mul", "div"))
    products = tuple((node, term.factors) for node, term in factored if term.scale == 1)
    cotangents = Cotangents(Forward(frozenset(order), empty, products), varying(roots, set(inputs)))
    for seed in seeds:
        cotangents.give(seed.value, term_of(seed.cotangent), seed.axes)
    for node in reversed(order):
        if isinstance(node, Map):
            cotangents.pass_map(node)
        elif isinstance(node, Fold) and node in cotangents.active:
            pass_fold(cotangents, node)
    return [term.value() if (term := cotangents.take(node)) else const(0, node.dtype) for node in inputs]
