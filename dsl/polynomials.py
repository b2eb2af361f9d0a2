"""Exact polynomials whose unknowns are IR nodes. Unlike sympy's, they turn back into those very nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

from scanfold.dsl.ir import Const, Node, const

Monomial = tuple[Node, ...]  # Sorted by digest, with repeats for powers.
_MOST_TERMS = 512


class TooLong(Exception):
    """A polynomial has more terms than any step of a known family needs."""


def _sorted(unknowns: Iterable[Node]) -> Monomial:
    return tuple(sorted(unknowns, key=lambda node: node.digest))


@dataclass(frozen=True)
class Polynomial:
    """`terms` are in graded order, the leading one last."""

    terms: tuple[tuple[Monomial, Fraction], ...] = ()

    @classmethod
    def summing(cls, terms: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
        sums: dict[Monomial, Fraction] = defaultdict(Fraction)
        for monomial, coefficient in terms:
            sums[monomial] += coefficient
        if len(sums) > _MOST_TERMS:
            raise TooLong
        order = sorted(sums, key=lambda monomial: (len(monomial), [node.digest for node in monomial]))
        return cls(tuple((monomial, sums[monomial]) for monomial in order if sums[monomial]))

    @classmethod
    def of(cls, node: Node) -> Polynomial:
        """A whole number, or else an unknown: arithmetic on other constants would round."""
        if not isinstance(node, Const):
            return cls((((node,), Fraction(1)),))
        if float(node.value).is_integer() and abs(node.value) < 2**20:
            return cls.summing([((), Fraction(node.value))])
        return cls((((const(abs(node.value), "float64"),), Fraction(-1 if node.value < 0 else 1)),))

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.summing((*self.terms, *other.terms))

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple((monomial, -coefficient) for monomial, coefficient in self.terms))

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.summing((_sorted(m + n), c * d) for m, c in self.terms for n, d in other.terms)

    def divided(self, divisor: Polynomial) -> Polynomial | None:
        """The quotient, if there is no remainder."""
        quotient, rest = ZERO, self
        while rest.terms:
            (top, above), (bottom, below) = rest.terms[-1], divisor.terms[-1]
            if Counter(bottom) - Counter(top):
                return None
            term = Polynomial(((_sorted((Counter(top) - Counter(bottom)).elements()), above / below),))
            quotient, rest = quotient + term, rest + -term * divisor
        return quotient

    def degree(self, unknown: Node) -> int:
        return max((monomial.count(unknown) for monomial, _ in self.terms), default=0)

    def coefficient(self, unknown: Node, power: int) -> Polynomial:
        matching = ((monomial, value) for monomial, value in self.terms if monomial.count(unknown) == power)
        return Polynomial.summing((tuple(n for n in monomial if n is not unknown), c) for monomial, c in matching)

    def node(self, meaning: Callable[[Node], Node]) -> Node:
        """In float64, with `meaning` applied to each unknown."""
        products = []
        for monomial, coefficient in self.terms:
            product: Node = const(float(abs(coefficient)), "float64")
            product = reduce(Node.__mul__, map(meaning, monomial), product)
            products.append(-product if coefficient < 0 else product)
        return reduce(Node.__add__, products) if products else const(0, "float64")


ZERO = Polynomial()
ONE = Polynomial((((), Fraction(1)),))
