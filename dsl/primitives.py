"""The elementwise primitives. Each stands here once, with its NumPy meaning, its algebra and its derivative."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Node, apply, const, where


@dataclass(frozen=True)
class Primitive:
    """
    meaning:  the NumPy function that defines it.
    slopes:   given the result and the arguments, the derivative by each argument (None for none).
    algebra:  an equal expression over the reals, in primitives that have no `algebra` of their own.
    cost:     roughly the vector instructions that it takes on a CPU.
    """

    meaning: Callable[..., Any]
    slopes: Callable[..., tuple[Node | float | None, ...]] | None = None
    algebra: Callable[..., Node] | None = None
    cost: int = 1


def _exp(x: Node) -> Node:
    return apply("exp", x)


def _log(x: Node) -> Node:
    return apply("log", x)


def _step(above: Node, below: Node) -> Node:
    """1 where `above` is the greater and 0 where it is the less. A tie shares evenly, or logaddexp goes wrong."""
    return where(above < below, 0, where(above > below, 1, const(0.5, above.dtype)))


def _rounded(dtype: str) -> Primitive:
    return Primitive(lambda x: np.asarray(x).astype(dtypes.to_numpy(dtype)).astype(np.float64), lambda y, x: (1,))


def _power_slopes(y: Node, x: Node, p: Node) -> tuple[Node, Node]:
    by_base = where(apply("eq", p, 0), 0, p * apply("pow", x, p - 1))
    return by_base, where(apply("eq", x, 0), 0, y * _log(x))


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(np.add, lambda y, a, b: (1, 1)),
    "sub": Primitive(np.subtract, lambda y, a, b: (1, -1)),
    # A difference that is 0 where its operands are equal, even if they are infinite.
    "gap": Primitive(lambda a, b: np.where(a == b, 0.0, a - b), lambda y, a, b: (1, -1), lambda a, b: a - b, 3),
    "mul": Primitive(np.multiply, lambda y, a, b: (b, a)),
    "div": Primitive(np.divide, lambda y, a, b: (1 / b, -y / b), cost=6),
    "floordiv": Primitive(np.floor_divide, cost=40),
    "mod": Primitive(np.remainder, lambda y, a, b: (1, -apply("floordiv", a, b)), cost=40),
    "pow": Primitive(np.power, _power_slopes, cost=150),
    "neg": Primitive(np.negative, lambda y, x: (-1,)),
    "abs": Primitive(np.abs, lambda y, x: (2 * _step(x, const(0, x.dtype)) - 1,), lambda x: where(x < 0, -x, x)),
    "maximum": Primitive(
        np.maximum, lambda y, a, b: (_step(a, b), _step(b, a)), lambda a, b: where(a < b, b, a), cost=3
    ),
    "minimum": Primitive(
        np.minimum, lambda y, a, b: (_step(b, a), _step(a, b)), lambda a, b: where(b < a, b, a), cost=3
    ),
    # The compiler's own maximum and minimum, for where a NaN is caught otherwise: with one, the result is either.
    "fmax": Primitive(np.fmax, algebra=lambda a, b: where(a < b, b, a)),
    "fmin": Primitive(np.fmin, algebra=lambda a, b: where(b < a, b, a)),
    "lt": Primitive(np.less),
    "le": Primitive(np.less_equal),
    "eq": Primitive(np.equal),
    "ne": Primitive(np.not_equal),
    "isnan": Primitive(np.isnan, algebra=lambda x: const(False, "bool")),
    "where": Primitive(
        np.where, lambda y, c, a, b: (None, where(c, const(1, y.dtype), 0), where(c, const(0, y.dtype), 1))
    ),
    "and": Primitive(np.bitwise_and),
    "or": Primitive(np.bitwise_or),
    "xor": Primitive(np.bitwise_xor),
    "not": Primitive(np.invert),
    "shl": Primitive(np.left_shift),
    "shr": Primitive(np.right_shift),
    "gcd": Primitive(np.gcd, cost=400),
    "cast": Primitive(np.asarray, lambda y, x: (1,)),
    "to_float16": _rounded("float16"),
    "to_bfloat16": _rounded("bfloat16"),
    "exp": Primitive(np.exp, lambda y, x: (y,), cost=16),
    # The compiler's own exp and exp2, for where the result is known to be at most 2^60.
    "fexp": Primitive(np.exp, cost=12),
    "fexp2": Primitive(np.exp2, cost=11),
    "exp2": Primitive(np.exp2, lambda y, x: (y * math.log(2),), lambda x: _exp(x * _log(const(2, x.dtype))), 12),
    "expm1": Primitive(np.expm1, lambda y, x: (_exp(x),), lambda x: _exp(x) - 1, 20),
    "log": Primitive(np.log, lambda y, x: (1 / x,), cost=24),
    "log1p": Primitive(np.log1p, lambda y, x: (1 / (1 + x),), lambda x: _log(1 + x), 32),
    "sqrt": Primitive(np.sqrt, lambda y, x: (0.5 / y,), cost=10),
    "rsqrt": Primitive(lambda x: 1 / np.sqrt(x), lambda y, x: (-0.5 * y / x,), lambda x: 1 / apply("sqrt", x), 16),
    "sin": Primitive(np.sin, lambda y, x: (apply("cos", x),), cost=60),
    "cos": Primitive(np.cos, lambda y, x: (-apply("sin", x),), cost=60),
    "atan2": Primitive(np.arctan2, lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)), cost=150),
    "tanh": Primitive(np.tanh, lambda y, x: (1 - y * y,), lambda x: 1 - 2 / (_exp(x + x) + 1), 28),
    "sigmoid": Primitive(
        lambda x: np.exp(-np.logaddexp(0, -x)), lambda y, x: (y * (1 - y),), lambda x: 1 / (1 + _exp(-x)), 22
    ),
    "softplus": Primitive(
        lambda x: np.logaddexp(0, x), lambda y, x: (apply("sigmoid", x),), lambda x: _log(1 + _exp(x)), 34
    ),
}
