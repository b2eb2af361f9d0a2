"""Evaluates terms at a point: in fractions, and in rigorous intervals once a value is irrational."""

import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from mpmath.ctx_iv import MPIntervalContext
from mpmath.libmp import to_rational

from scanfold.dsl.primitives import PRIMITIVES
from scanfold.dsl.prover.budget import OutOfReach
from scanfold.dsl.prover.terms import Rational, Term, sign_of

Point = Mapping[Term, Rational]  # A variable that is left out is 0, or false.

_intervals = MPIntervalContext()
_intervals.prec = 1200  # Enough to see 1 + exp(-750), past which no float differs from 1.
_LARGEST_ARGUMENT = 100_000
_MOST_BITS = 40_000
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "shl": lambda x, by: 0 if by < 0 else x << _modest(by),
    "shr": lambda x, by: 0 if by < 0 else x >> by,
    "gcd": math.gcd,
    "mod": operator.mod,
}


class Evaluation:
    """The values of terms at one point. A comparison that the intervals leave open raises `OutOfReach`."""

    def __init__(self, point: Point) -> None:
        self._values: dict[Term, Any] = dict(point)

    def __call__(self, term: Term) -> Any:
        pending = [term]
        while pending:
            if pending[-1] in self._values:
                pending.pop()
            elif (needed := self._next_needed(pending[-1])) is not None:
                pending.append(needed)
            else:
                self._values[pending[-1]] = self._evaluate(pending[-1])
        return self._values[term]

    def rational(self, term: Term) -> Rational:
        """The value, or one within 300 digits of it."""
        return _ends(self(term))[0]

    def _next_needed(self, term: Term) -> Term | None:
        """An argument to evaluate first. Those that cannot affect the value are never evaluated."""
        args = term.args
        if term.op == "where" and args[0] in self._values:
            args = (args[1 if self._values[args[0]] else 2],)
        for arg in args:
            if arg not in self._values:
                return arg
            if term.op in ("and", "or") and bool(self._values[arg]) == (term.op == "or"):
                break
        return None

    def _evaluate(self, term: Term) -> Any:
        value = self._values.__getitem__
        match term.op:
            case "number" | "truth":
                return term.value
            case "variable":
                return 0
            case "where":
                return value(term.args[1 if value(term.args[0]) else 2])
            case "and":
                return all(map(value, term.args))
            case "or":
                return any(map(value, term.args))
            case "not":
                return not value(term.args[0])
        return _operate(term.op, *map(value, term.args))


def _operate(op: str, x: Any, y: Any = None) -> Any:
    match op:
        case "add":
            return _either(operator.add, x, y)
        case "mul":
            return 0 if _is(x, 0) or _is(y, 0) else _either(operator.mul, x, y)
        case "less" | "equal":
            return _sign(_either(operator.sub, x, y)) == (-1 if op == "less" else 0)
        case "max":
            return _greater(x, y)
        case "inverse":
            return _either(operator.truediv, Fraction(1), x) if _sign(x) else 0
        case "floordiv":
            return _unanimous(math.floor, _operate("mul", x, _operate("inverse", y)))
        case "exp" | "cos":
            return 1 if _is(x, 0) else getattr(_intervals, op)(_interval(_modest(x)))
        case "sin":
            return 0 if _is(x, 0) else _intervals.sin(_interval(_modest(x)))
        case "log":
            return 0 if _is(x, 1) or _sign(x) <= 0 else _intervals.ln(_interval(x))
        case "sqrt":
            return _root(x) if _sign(x) > 0 else 0
        case "atan2":
            return 0 if _sign(x) == 0 and _sign(y) >= 0 else _intervals.atan2(_interval(x), _interval(y))
        case "to_float16" | "to_bfloat16":
            return _unanimous(lambda end: Fraction(float(PRIMITIVES[op].meaning(float(end)))), _modest(x, 65_000))
    return _ON_INTEGERS[op](int(x), int(y))


def _is(x: Any, value: int) -> bool:
    return isinstance(x, Rational) and x == value


def _interval(x: Any) -> Any:
    return _intervals.mpf(x.numerator) / x.denominator if isinstance(x, Rational) else x


def _ends(x: Any) -> tuple[Rational, Rational]:
    if isinstance(x, Rational):
        return x, x
    if any(abs(exponent) > 8 * _MOST_BITS for _, _, exponent, _ in x._mpi_):
        raise OutOfReach
    low, high = (Fraction(*map(int, to_rational(end))) for end in x._mpi_)
    return low, high


def _either(operation: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    if not isinstance(x, Rational) or not isinstance(y, Rational):
        return operation(_interval(x), _interval(y))
    result = operation(x, y)
    if result.numerator.bit_length() + result.denominator.bit_length() > _MOST_BITS:
        raise OutOfReach
    return result


def _unanimous(monotonic: Callable[[Rational], Rational], x: Any) -> Rational:
    low, high = map(monotonic, _ends(x))
    if low != high:
        raise OutOfReach
    return low


def _sign(x: Any) -> int:
    if isinstance(x, Rational):
        return sign_of(x)
    if sign_of(x.a) != sign_of(x.b):
        raise OutOfReach
    return sign_of(x.a)


def _modest(x: Any, limit: int = _LARGEST_ARGUMENT) -> Any:
    if not -limit <= _ends(x)[0] <= _ends(x)[1] <= limit:
        raise OutOfReach
    return x


def _greater(x: Any, y: Any) -> Any:
    try:
        return y if _operate("less", x, y) else x
    except OutOfReach:
        x, y = _interval(x), _interval(y)
        return _intervals.mpf([max(x.a, y.a), max(x.b, y.b)])


def _root(x: Any) -> Any:
    if isinstance(x, Rational):
        root = Fraction(math.isqrt(x.numerator), math.isqrt(x.denominator))
        if root * root == x:
            return root
    return _intervals.sqrt(_interval(x))
