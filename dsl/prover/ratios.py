"""Rational functions over a sympy polynomial ring, with their denominators kept in factors.

No step takes a polynomial gcd, and large products go in slices, so that the time limit holds.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from sympy.polys.domains import QQ
from sympy.polys.rings import PolyRing

from scanfold.dsl.prover.budget import Budget, OutOfReach

Poly = Any  # sympy's PolyElement: a dictionary from exponents to coefficients.
Factors = tuple[tuple[Poly, int], ...]
HIGHEST_POWER = 512
_PRODUCTS_A_SLICE = 20_000
_LONGEST_DIVIDEND = 600


@dataclass(frozen=True)
class Ratio:
    """`top` over a product of monic polynomials, none of which is 0 in the case at hand."""

    top: Poly
    bottom: Factors = ()


@cache
def ring_of(size: int) -> Any:
    return PolyRing([f"x{index}" for index in range(size)], QQ)


def generators_in(poly: Poly) -> list[int]:
    return [index for index, powers in enumerate(zip(*poly, strict=True)) if any(powers)]


class Ratios:
    """The arithmetic. `relations` maps a generator to the power of it that equals a polynomial in earlier ones."""

    def __init__(self, size: int, budget: Budget) -> None:
        self.ring, self._budget = ring_of(size), budget
        self.relations: dict[int, tuple[int, Poly]] = {}
        self._order: dict[Poly, int] = {}
        self._factored: dict[Poly, Factors] = {}
        # Cases share most of their arithmetic.
        self.add, self.multiply, self.lowest = cache(self._add), cache(self._multiply), cache(self._lowest)
        self.subtract, self.invert, self.constant = cache(self._subtract), cache(self._invert), cache(self._constant)

    def _constant(self, value: Any) -> Ratio:
        return Ratio(self.ring.ground_new(QQ(value.numerator, value.denominator)))

    def times(self, a: Poly, b: Poly) -> Poly:
        self._budget.check()
        if len(a) * len(b) <= _PRODUCTS_A_SLICE or len(a) == 1:
            return a * b
        items = list(a.items())
        first, second = (self.ring.from_dict(dict(part)) for part in (items[::2], items[1::2]))
        return self.times(first, b) + self.times(second, b)

    def expand(self, factors: Iterable[tuple[Poly, int]], poly: Poly = None) -> Poly:
        """The product of the factors, and of `poly` if given."""
        poly = self.ring.one if poly is None else poly
        for factor, power in factors:
            if power > HIGHEST_POWER:
                raise OutOfReach
            for _ in range(power):
                poly = self.times(poly, factor)
        return poly

    def _sorted(self, factors: Counter[Poly]) -> Factors:
        present = (+factors).items()
        return tuple(sorted(present, key=lambda item: self._order.setdefault(item[0], len(self._order))))

    def _add(self, a: Ratio, b: Ratio) -> Ratio:
        if a.bottom == b.bottom:
            return Ratio(a.top + b.top, a.bottom)
        first, second = Counter(dict(a.bottom)), Counter(dict(b.bottom))
        top = self.expand((second - first).items(), a.top) + self.expand((first - second).items(), b.top)
        return Ratio(top, self._sorted(first | second))

    def _subtract(self, a: Ratio, b: Ratio) -> Ratio:
        return self.add(a, Ratio(-b.top, b.bottom))

    def _multiply(self, a: Ratio, b: Ratio) -> Ratio:
        top = self.times(a.top, b.top)
        if not top or not (a.bottom or b.bottom):
            return Ratio(top)
        return Ratio(top, self._sorted(Counter(dict(a.bottom)) + Counter(dict(b.bottom))))

    def _invert(self, x: Ratio) -> Ratio:
        """`x` must be known not to be 0."""
        x = self.lowest(x)
        if not x.top:  # Only in a case that cannot occur.
            return x
        return Ratio(self.expand(x.bottom).quo_ground(x.top.LC), self._sorted(Counter(dict(self.factors(x.top)))))

    def power(self, x: Ratio, exponent: int) -> Ratio:
        x, exponent = (self.invert(x), -exponent) if exponent < 0 else (x, exponent)
        bottom = tuple((factor, power * exponent) for factor, power in x.bottom if exponent)
        return Ratio(self.expand([(x.top, exponent)]), bottom)

    def reduce(self, poly: Poly) -> Poly:
        """Applies the relations, such as sqrt(x) ** 2 = x."""
        for index, (degree, value) in reversed(self.relations.items()):
            if poly.degree(index) >= degree:
                groups: dict[int, dict[tuple[int, ...], Any]] = {}
                for monomial, coefficient in poly.items():
                    power, rest = divmod(monomial[index], degree)
                    groups.setdefault(power, {})[(*monomial[:index], rest, *monomial[index + 1 :])] = coefficient
                parts = (self.expand([(value, power)], self.ring.from_dict(part)) for power, part in groups.items())
                poly = sum(parts, self.ring.zero)
        return poly

    def substitute(self, poly: Poly, index: int, value: Poly) -> Poly:
        parts = ((power, poly.coeff_wrt(index, power)) for power in range(max(poly.degree(index), 0) + 1))
        return sum((self.expand([(value, power)], part) for power, part in parts if part), self.ring.zero)

    def _quotient(self, poly: Poly, factor: Poly) -> Poly | None:
        self._budget.check()
        if len(factor) == 1:
            index = generators_in(factor)[0]
            return poly.quo_term(factor.LT) if poly.tail_degree(index) > 0 else None
        if len(poly) > _LONGEST_DIVIDEND or any(a < b for a, b in zip(poly.degrees(), factor.degrees(), strict=True)):
            return None
        quotient = self.ring.zero
        while poly:  # Unlike sympy's `div`, this stops at the first term of a remainder.
            self._budget.check()
            monomial = self.ring.monomial_div(poly.LM, factor.LM)
            if monomial is None:
                return None
            quotient += self.ring.term_new(monomial, poly.LC)
            poly -= factor.mul_term((monomial, poly.LC))
        return quotient

    def _lowest(self, x: Ratio) -> Ratio:
        """The same value with the relations applied and common factors cancelled."""
        top, bottom = self.reduce(x.top), Counter(dict(x.bottom))
        if not top:
            return Ratio(top)
        for factor in bottom:
            while bottom[factor] and (quotient := self._quotient(top, factor)) is not None:
                top = quotient
                bottom[factor] -= 1
        return Ratio(top, self._sorted(bottom))

    def factors(self, poly: Poly) -> Factors:
        """Monic factors of a polynomial other than 0; irreducible ones, where that is cheap to have."""
        poly = poly.monic()
        if poly not in self._factored:
            lowest = poly.tail_degrees()
            found = Counter({self.ring.gens[index]: power for index, power in enumerate(lowest) if power})
            rest = poly.quo_term((lowest, QQ.one))
            for known in list(self._order):
                while len(known) > 1 and (quotient := self._quotient(rest, known)) is not None:
                    rest = quotient
                    found[known] += 1
            if not rest.is_ground:
                found.update(dict(self._split(rest)))
            self._factored[poly] = self._sorted(found)
        return self._factored[poly]

    def _split(self, poly: Poly) -> list[tuple[Poly, int]]:
        used, degrees = generators_in(poly), poly.degrees()
        for index in used:
            with_it = sum(monomial[index] for monomial in poly)
            if degrees[index] == 1 and with_it in (1, len(poly) - 1):  # It has no factor but a monomial.
                return [(poly, 1)]
        if len(poly) > 24 or len(used) > 6 or max(map(sum, poly)) > 6 or max(map(_bits, poly.values())) > 64:
            return [(poly, 1)]  # sympy's factoring cannot be interrupted.
        narrow = PolyRing([self.ring.symbols[index] for index in used], QQ)
        return [(factor.set_ring(self.ring).monic(), power) for factor, power in poly.set_ring(narrow).factor_list()[1]]


def _bits(coefficient: Any) -> int:
    return int(coefficient.numerator * coefficient.denominator).bit_length()
