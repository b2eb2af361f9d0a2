"""The functions that operators and kernels are written with."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal

from scanfold.dsl import dtypes
from scanfold.dsl.errors import ArgumentError, spec_error
from scanfold.dsl.ir import Fold, Index, Merge, Size, apply, const, operands, total
from scanfold.dsl.values import Operable, Value, as_value, current_scope, default_dtype, operate

inf = math.inf
Axes = str | Sequence[str]


def _unary(primitive: str, meaning: str) -> Callable[[Operable], Value]:
    def function(x: Operable) -> Value:
        return operate(primitive, x)

    function.__name__ = function.__qualname__ = primitive
    function.__doc__ = meaning
    return function


exp = _unary("exp", "e to the power of x.")
exp2 = _unary("exp2", "2 to the power of x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
softplus = _unary("softplus", "log(1 + exp(x)), without overflow.")
abs = _unary("abs", "The absolute value.")
isnan = _unary("isnan", "Whether x is NaN.")


def silu(x: Operable) -> Value:
    """x * sigmoid(x)."""
    return sigmoid(x) * x


def maximum(a: Operable, b: Operable) -> Value:
    """The greater of two values; NaN if either is."""
    return operate("maximum", a, b)


def minimum(a: Operable, b: Operable) -> Value:
    """The less of two values; NaN if either is."""
    return operate("minimum", a, b)


def gcd(a: Operable, b: Operable) -> Value:
    """The greatest common divisor, which is never negative."""
    return operate("gcd", a, b)


def where(condition: Operable, if_true: Operable, if_false: Operable) -> Value:
    """Selects. Nothing of the other value, not even a NaN, reaches the result."""
    return operate("where", condition, if_true, if_false)


def real(z: Operable) -> Value:
    """The real part."""
    return as_value(z).real


def imag(z: Operable) -> Value:
    """The imaginary part."""
    return as_value(z).imag


def conj(z: Operable) -> Value:
    """The complex conjugate."""
    value = as_value(z)
    return Value((value.nodes[0], *(-node for node in value.nodes[1:])), value.dtype, value.weak)


def cast(x: Operable, dtype: Hashable, *, rounding: bool = True) -> Value:
    """Converts to a dtype, such as `np.int32`, "bfloat16" or another value's `.dtype`.

    `float` and `complex` stand for the kernel's own precision. With `rounding=False`, a half-precision value stays
    in float32 until it is stored.
    """
    try:
        name = dtypes.name_of(dtype)
    except ArgumentError as error:
        raise spec_error(str(error)) from None
    if dtype is float or dtype is complex:  # Not `==`, by which NumPy's float64 is `float` too.
        name = default_dtype(dtypes.kind(name))
    value = as_value(x)
    if name == "bool":
        return value if value.dtype == "bool" else operate("ne", value, 0)
    converted = value.to(name)
    if rounding and name in dtypes.HALVES:
        return Value([apply(f"to_{name}", converted.nodes[0])], name)
    return converted


def resolve_axes(over: Axes) -> tuple[str, ...]:
    """The IR's axes for "n", "h w", ("h", "w") or "..."."""
    scope = current_scope()
    if scope.axes is None:
        raise spec_error(
            "axes exist only in a kernel's body, not in an operator or outside a kernel",
            "Scan and reduce in a function declared with @sf.kernel, and pass positions in as a field.",
        )
    names = over.replace(",", " ").split() if isinstance(over, str) else over
    known = f"The axes of this kernel are: {', '.join(scope.axes) or 'none'}."
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise spec_error(f"axes are given by name, not as {over!r}", known)
    for name in names:
        if name not in scope.axes:
            raise spec_error(f"unknown axis `{name}`", known)
    if len(set(names)) < len(names):
        raise spec_error(f"an axis is repeated in {over!r}")
    return tuple(axis for name in names for axis in (scope.batch if name == "..." else (name,)))


def resolve_axis(over: Axes) -> str:
    axes = resolve_axes(over)
    if len(axes) != 1 or axes[0] in current_scope().batch:
        raise spec_error(f"one named axis is needed here, not {over!r}")
    return axes[0]


def index(axis: str) -> Value:
    """The position along an axis, as int64."""
    return Value([Index(resolve_axis(axis))], "int64")


def size(axis: Axes) -> Value:
    """The length of an axis, or the product of several: a run-time int64."""
    return math.prod((Value([Size(name)], "int64") for name in resolve_axes(axis)), start=as_value(1))


def _reduce(primitive: Literal["add", "mul", "maximum", "minimum"], x: Operable, over: Axes) -> Value:
    current_scope().count(folds=1)
    value, axes = as_value(x), resolve_axes(over)[::-1]
    value = value.to(value.settled().dtype, value.weak)
    if primitive in ("add", "mul") and value.kind in ("bool", "int") and value.dtype != "uint64":
        value = value.to("int64")
    if value.kind != "complex" or primitive == "add":
        return Value([total(primitive, node, axes) for node in value.nodes], value.dtype, value.weak)
    inner = value.nodes[0].dtype
    left, right = (Value(operands(side, [inner] * 2), value.dtype) for side in ("left", "right"))
    merge = Merge(primitive, operate(primitive, left, right).nodes, (const(1, inner), const(0, inner)), True)
    for axis in axes:
        value = Value(Fold(merge, axis, value.nodes, merge.identity).states("final"), value.dtype)
    return value


def sum(x: Operable, over: Axes) -> Value:
    """The sum over one axis or several. Flags and small integers add in int64."""
    return _reduce("add", x, over)


def prod(x: Operable, over: Axes) -> Value:
    """The product over one axis or several."""
    return _reduce("mul", x, over)


def max(x: Operable, over: Axes) -> Value:
    """The greatest element: NaN if any is, and the type's least value if there is none."""
    return _reduce("maximum", x, over)


def min(x: Operable, over: Axes) -> Value:
    """The least element: NaN if any is, and the type's greatest value if there is none."""
    return _reduce("minimum", x, over)
