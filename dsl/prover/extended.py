"""Exact numbers with infinities and NaN, and IEEE's rules for them, spelled in terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.terms import FALSE, NOUGHT, Term, all_of, any_of, function, number

_LOG_2, _LOG_10 = function("log", number(2)), function("log", number(10))
_NAMED_LITERALS = {
    math.log(2): _LOG_2,
    1 / math.log(2): terms.inverse(_LOG_2),
    math.log(10): _LOG_10,
    1 / math.log(10): terms.inverse(_LOG_10),
}
_LARGEST_PLAIN_DENOMINATOR = 1000


@dataclass(frozen=True)
class Extended:
    """At most one of `above` (+inf), `below` (-inf) and `nan` holds; if none does, the number is `value`.

    Where `undefined` holds nothing is known of it: x / 0 has the sign of a zero, which the reals lack.
    """

    value: Term
    above: Term = FALSE
    below: Term = FALSE
    nan: Term = FALSE
    undefined: Term = FALSE

    @property
    def infinite(self) -> Term:
        return self.above | self.below

    @property
    def finite(self) -> Term:
        return ~(self.infinite | self.nan)

    @property
    def positive(self) -> Term:
        return self.above | (self.finite & terms.less(NOUGHT, self.value))

    @property
    def negative(self) -> Term:
        return self.below | (self.finite & terms.less(self.value, NOUGHT))

    @property
    def zero(self) -> Term:
        return self.finite & terms.equal(self.value, NOUGHT)

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.value, self.above, self.below, self.nan, self.undefined


def literal(value: bool | int | float) -> Extended:
    """A float means the decimal that it spells, unless it is the nearest float to log(2), say, or to 1 / 3."""
    if isinstance(value, bool):
        return Extended(terms.TRUE if value else FALSE)
    if isinstance(value, int):
        return Extended(number(value))
    if not math.isfinite(value):
        flags = (value > 0, value < 0, math.isnan(value))
        return Extended(NOUGHT, *(terms.TRUE if flag else FALSE for flag in flags))
    if abs(value) in _NAMED_LITERALS:
        return Extended(_NAMED_LITERALS[abs(value)] * number(terms.sign_of(value)))
    plain = Fraction(value).limit_denominator(_LARGEST_PLAIN_DENOMINATOR)
    return Extended(number(plain if float(plain) == value and abs(value) < 1e6 else Fraction(repr(value))))


def select(condition: Term, a: Extended, b: Extended) -> Extended:
    return Extended(*(terms.where(condition, *pair) for pair in zip(a.parts, b.parts, strict=True)))


def negate(x: Extended) -> Extended:
    return Extended(-x.value, x.below, x.above, x.nan)


def add(a: Extended, b: Extended) -> Extended:
    nan = any_of([a.nan, b.nan, a.above & b.below, a.below & b.above])
    return Extended(a.value + b.value, (a.above | b.above) & ~nan, (a.below | b.below) & ~nan, nan)


def subtract(a: Extended, b: Extended) -> Extended:
    return add(a, negate(b))


def gap(a: Extended, b: Extended) -> Extended:
    return select((a.above & b.above) | (a.below & b.below), Extended(NOUGHT), subtract(a, b))


def multiply(a: Extended, b: Extended) -> Extended:
    infinite = a.infinite | b.infinite
    if infinite is FALSE:
        return Extended(a.value * b.value, nan=a.nan | b.nan)
    above = infinite & ((a.positive & b.positive) | (a.negative & b.negative))
    below = infinite & ((a.positive & b.negative) | (a.negative & b.positive))
    return Extended(a.value * b.value, above, below, any_of([a.nan, b.nan, a.infinite & b.zero, b.infinite & a.zero]))


def divide(a: Extended, b: Extended) -> Extended:
    inverse = Extended(terms.where(b.infinite, NOUGHT, terms.inverse(b.value)), nan=b.nan | b.zero)
    return replace(multiply(a, inverse), undefined=all_of([b.zero, ~a.zero, ~a.nan]))


def maximum(a: Extended, b: Extended) -> Extended:
    nan = a.nan | b.nan
    value = terms.where(a.below, b.value, terms.where(b.below, a.value, terms.maximum(a.value, b.value)))
    return Extended(value, (a.above | b.above) & ~nan, a.below & b.below, nan)


def minimum(a: Extended, b: Extended) -> Extended:
    return negate(maximum(negate(a), negate(b)))


def absolute(x: Extended) -> Extended:
    return Extended(terms.maximum(x.value, -x.value), above=x.infinite, nan=x.nan)


def exp(x: Extended) -> Extended:
    return Extended(terms.where(x.below, NOUGHT, function("exp", x.value)), above=x.above, nan=x.nan)


def log(x: Extended) -> Extended:
    return Extended(function("log", x.value), x.above, x.zero, x.nan | x.negative)


def sqrt(x: Extended) -> Extended:
    return Extended(function("sqrt", x.value), above=x.above, nan=x.nan | x.negative)


def periodic(op: str, x: Extended) -> Extended:
    return Extended(function(op, x.value), nan=~x.finite)


def power(base: Extended, exponent: Extended) -> Extended:
    size = exp(multiply(exponent, log(absolute(base))))
    even, whole = (terms.equal(terms.modulo(exponent.value, number(by)), NOUGHT) for by in (2, 1))
    if exponent.value.sort == "whole":
        whole = terms.TRUE
    of_negative = select(even, size, select(whole, negate(size), literal(math.nan)))
    one = exponent.zero | (~exponent.finite & equal(base, literal(1)))
    result = select(one, literal(1), select(base.negative, of_negative, size))
    return replace(
        result, undefined=(base.zero & exponent.negative) | (base.negative & ~(base.finite & exponent.finite))
    )


def less(a: Extended, b: Extended) -> Term:
    by_kind = all_of([~a.nan, ~b.nan, (a.below & ~b.below) | (b.above & ~a.above)])
    return by_kind | all_of([a.finite, b.finite, terms.less(a.value, b.value)])


def equal(a: Extended, b: Extended) -> Term:
    return any_of([a.above & b.above, a.below & b.below, all_of([a.finite, b.finite, terms.equal(a.value, b.value)])])


def same(a: Extended, b: Extended) -> Term:
    """Equality, with NaN the same as NaN."""
    return equal(a, b) | (a.nan & b.nan)
