"""Complex arithmetic on pairs of real nodes. Nothing after tracing knows of complex numbers."""

from collections.abc import Sequence

from scanfold.dsl.errors import spec_error
from scanfold.dsl.ir import Node, apply, const, where

Pair = tuple[Node, ...]  # One node is a real number, whose products are cheaper and keep infinities apart.


def _full(z: Pair) -> Pair:
    return z if len(z) == 2 else (z[0], const(0, z[0].dtype))


def _multiply(z: Pair, w: Pair) -> Pair:
    if len(z) == 1 or len(w) == 1:
        return tuple(left * right for left in z for right in w)
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _scale(z: Pair) -> Node:
    """A divisor that keeps the squares of both parts in range."""
    largest = apply("maximum", apply("abs", z[0]), apply("abs", z[1]))
    return where((largest > 0) & (largest < float("inf")), largest, 1)


def _divide(z: Pair, w: Pair) -> Pair:
    if len(w) == 1:
        return tuple(part / w[0] for part in z)
    scale = _scale(w)
    x, y = w[0] / scale, w[1] / scale
    return tuple(part / (x * w[0] + y * w[1]) for part in _multiply(z, (x, -y)))


def _modulus(z: Pair) -> Node:
    scale = _scale(z)
    x, y = z[0] / scale, z[1] / scale
    squares = x * x + y * y
    zero = apply("eq", squares, 0)  # Selected away on both sides of the root, so that the gradient there is 0.
    return where(zero, 0, scale * apply("sqrt", where(zero, 1, squares)))


def _polar(length: Node, angle: Node) -> Pair:
    return length * apply("cos", angle), length * apply("sin", angle)


def _exp(z: Pair) -> Pair:
    return _polar(apply("exp", z[0]), z[1])


def _log(z: Pair) -> Pair:
    return apply("log", _modulus(z)), apply("atan2", z[1], z[0])


def _expm1(z: Pair) -> Pair:
    half = apply("sin", z[1] * 0.5)
    return apply("expm1", z[0]) * apply("cos", z[1]) - 2 * half * half, _exp(z)[1]


def operate(primitive: str, args: Sequence[Pair]) -> Pair:
    """The parts of the result: one node where it is real."""
    z, w = _full(args[0]), _full(args[-1])
    x, y = z
    match primitive:
        case "add" | "sub":
            return apply(primitive, x, w[0]), apply(primitive, y, w[1])
        case "neg":
            return -x, -y
        case "mul":
            return _multiply(*args)
        case "div":
            return _divide(*args)
        case "eq":
            return (apply("eq", x, w[0]) & apply("eq", y, w[1]),)
        case "ne":
            return (apply("ne", x, w[0]) | apply("ne", y, w[1]),)
        case "isnan":
            return (apply("isnan", x) | apply("isnan", y),)
        case "abs":
            return (_modulus(z),)
        case "exp":
            return _exp(z)
        case "exp2":
            return _polar(apply("exp2", x), y * 0.6931471805599453)
        case "expm1":
            return _expm1(z)
        case "log":
            return _log(z)
        case "log1p":
            return 0.5 * apply("log1p", x * (2 + x) + y * y), apply("atan2", y, 1 + x)
        case "pow":
            return _exp(_multiply(_log(z), args[1]))
        case "sqrt" | "rsqrt":
            return _polar(apply(primitive, _modulus(z)), apply("atan2", y, x) * (0.5 if primitive == "sqrt" else -0.5))
        case "sin" | "cos":
            up, down = apply("expm1", y), apply("expm1", -y)
            cosh, sinh, sin, cos = 1 + 0.5 * (up + down), 0.5 * (up - down), apply("sin", x), apply("cos", x)
            return (sin * cosh, cos * sinh) if primitive == "sin" else (cos * cosh, -(sin * sinh))
        case "tanh":
            real, tangent = apply("tanh", x), apply("sin", y) / apply("cos", y)
            return _divide((real, tangent), (const(1, x.dtype), real * tangent))
        case "sigmoid":
            real, imag = operate("tanh", [(x * 0.5, y * 0.5)])
            return 0.5 + 0.5 * real, 0.5 * imag
    raise spec_error(f"complex numbers have no `{primitive}`", "Take sf.real, sf.imag or sf.abs first.")
