"""Evaluates IR in fractions, sharing no code with the prover. Irrational functions are taken to 600 digits."""

import math
import operator
from fractions import Fraction

import mpmath
import numpy as np

from scanfold.dsl.ir import Const


class Undefined(Exception):
    pass


def _irrational(name, domain=lambda x: True):
    def function(x):
        if not domain(x):
            raise Undefined
        if isinstance(x, float) or (name == "log" and x == 0):
            return float(getattr(mpmath, name)(float(x)))
        with mpmath.workdps(600):
            value = getattr(mpmath, name)(mpmath.mpf(x.numerator) / x.denominator)
            return Fraction(*map(int, mpmath.libmp.to_rational(value._mpf_)))

    return function


_exp, _log = _irrational("exp"), _irrational("log", lambda x: x >= 0)
MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne", "xor")},
    **{"and": operator.and_, "or": operator.or_, "floordiv": operator.floordiv, "mod": operator.mod},
    **{"maximum": max, "minimum": min, "gcd": math.gcd, "exp": _exp, "log": _log},
    **{"sin": _irrational("sin"), "cos": _irrational("cos"), "sqrt": _irrational("sqrt", lambda x: x >= 0)},
    "div": operator.truediv,
    "gap": lambda a, b: 0 if a == b else a - b,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "log1p": lambda x: _log(1 + x),
    "cast": lambda x: x,
}


def evaluate(node, values, wraps=False):
    """`values` holds the leaves, and gains the rest. Only the chosen side of a `where` is evaluated."""
    if node not in values:
        if isinstance(node, Const):
            value = node.value if node.dtype != "float64" or math.isinf(node.value) else Fraction(repr(node.value))
        elif node.primitive == "where":
            value = evaluate(node.args[1 if evaluate(node.args[0], values, wraps) else 2], values, wraps)
        else:
            try:
                value = MEANINGS[node.primitive](*(evaluate(arg, values, wraps) for arg in node.args))
            except ZeroDivisionError:
                raise Undefined from None
        if value != value:
            raise Undefined
        if node.dtype == "float64" and value not in (math.inf, -math.inf):
            value = Fraction(value)
        elif wraps and "int" in node.dtype:
            limits = np.iinfo(node.dtype)
            value = (value - limits.min) % 2**limits.bits + limits.min
        values[node] = value
    return values[node]
