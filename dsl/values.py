"""Traced values: what the user's functions compute with. They promote as torch tensors do, and build the IR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from scanfold.dsl import complexes, dtypes
from scanfold.dsl.errors import spec_error, user_line
from scanfold.dsl.ir import Const, Input, Node, apply, cast, const

MAX_OPERATIONS = 20_000
MAX_FOLDS = 1_000
_WIDEST = {"bool": "bool", "int": "int64", "float": "float64", "complex": "complex128"}


@dataclass
class Scope:
    """What is known while one kernel, or one merge, is traced."""

    default_float: str = "float32"  # What integers and Python numbers become when a float is needed.
    axes: tuple[str, ...] | None = None  # None inside a merge, which has none.
    batch: tuple[str, ...] = ()
    empty: frozenset[str] = frozenset()
    operations: int = 0
    folds: int = 0
    orders_batch: bool = False
    conditions: list[tuple[str, Node]] = field(default_factory=list)
    proofs: list[tuple[str, str, bool]] = field(default_factory=list)

    def count(self, operations: int = 0, folds: int = 0) -> None:
        """Stops a trace that outgrows the limits."""
        self.operations += operations
        self.folds += folds
        if self.operations > MAX_OPERATIONS or self.folds > MAX_FOLDS:
            excess = f"{MAX_OPERATIONS:,} operations" if operations else f"{MAX_FOLDS:,} scans, reductions and merges"
            raise spec_error(f"more than {excess}", "Use a scan for a long loop, or split the kernel.")


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def is_tracing() -> bool:
    return _scope.get() is not None


def current_scope() -> Scope:
    return _scope.get() or Scope("float64")


@contextmanager
def tracing(scope: Scope) -> Iterator[Scope]:
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


def _binary(primitive: str, swap: bool = False) -> Callable[[Value, Operable], Value]:
    def method(self: Value, other: Operable) -> Value:
        return operate(primitive, other, self) if swap else operate(primitive, self, other)

    return method


class Value:
    """One node, or two for a complex number.

    `dtype` is the type that the user sees. A `weak` value, such as a Python number, takes the type of the data
    that it meets.
    """

    __slots__ = ("dtype", "nodes", "weak")

    def __init__(self, nodes: Sequence[Node], dtype: str, weak: bool = False) -> None:
        self.nodes, self.dtype, self.weak = tuple(nodes), dtype, weak

    def __repr__(self) -> str:
        return f"<traced {self.dtype} over ({' '.join(sorted(self.axes))})>"

    @property
    def axes(self) -> frozenset[str]:
        return self.nodes[0].axes | self.nodes[-1].axes

    @property
    def kind(self) -> dtypes.Kind:
        return dtypes.kind(self.dtype)

    @property
    def real(self) -> Value:
        return Value(self.nodes[:1], dtypes.component(self.dtype), self.weak)

    @property
    def imag(self) -> Value:
        return Value(self.nodes[1:] or [const(0, self.nodes[0].dtype)], dtypes.component(self.dtype), self.weak)

    def to(self, dtype: str, weak: bool = False) -> Value:
        """The same value in another type, with no rounding to half precision."""
        inner = dtypes.computed_in(dtype)
        parts = (*self.nodes, const(0, inner))[: 2 if dtypes.kind(dtype) == "complex" else 1]
        return Value([cast(node, inner) for node in parts], dtype, weak)

    def settled(self) -> Value:
        """A weak value in the type that it gets when it meets no data."""
        return self.to(default_dtype(self.kind)) if self.weak else self

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", swap=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", swap=True)
    __and__, __rand__ = _binary("and"), _binary("and", swap=True)
    __or__, __ror__ = _binary("or"), _binary("or", swap=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swap=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", swap=True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return operate("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return operate("abs", self)

    def __invert__(self) -> Value:
        return operate("not", self)

    def __pow__(self, exponent: Operable) -> Value:
        power = as_value(exponent)
        known = power.nodes[0].value if isinstance(power.nodes[0], Const) and power.kind != "complex" else None
        if known is None or not float(2 * known).is_integer() or abs(known) > 64:
            return operate("pow", self, power)
        base = self.to(*common_type([self, power]))
        whole = reduce(lambda acc, bit: acc * acc * (base if bit == "1" else 1), f"{int(abs(known)):b}", base.one())
        result = whole if float(known).is_integer() else whole * operate("sqrt", base)
        return 1 / result if known < 0 else result

    def __rpow__(self, base: Operable) -> Value:
        return operate("pow", base, self)

    def one(self) -> Value:
        return as_value(1).to(self.dtype, self.weak)

    def __bool__(self) -> NoReturn:
        raise spec_error(
            "a traced value has no truth value, so it cannot decide an `if`, `and`, `or`, `not`, `max` or `min`",
            "Use sf.where(condition, a, b), the operators & | ~, or sf.maximum and sf.minimum. To choose when the "
            "kernel is compiled, make the parameter keyword-only.",
        )

    def __float__(self) -> NoReturn:
        raise spec_error(
            "a traced value is not a Python number, so `math` functions, `float` and `int` cannot take it",
            "Use scanfold's functions: sf.exp for math.exp, sf.cast(x, float) for float(x), and so on.",
        )

    __int__ = __index__ = __complex__ = __float__

    def __getitem__(self, key: object) -> NoReturn:
        raise spec_error(
            "a traced value stands for one element, so it cannot be indexed or unpacked",
            "Values broadcast by axis name; sf.index(axis) gives the position. For a state of several fields, give "
            "the operator an identity or `fields` with that many.",
        )

    def __iter__(self) -> NoReturn:
        self.__getitem__(0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        """NumPy numbers reach a traced value this way, as in `np.float32(2) * x`."""
        reflected = _REFLECTED.get(ufunc.__name__)
        if reflected and method == "__call__" and not isinstance(inputs[0], Value):
            result: Value = getattr(self, reflected)(inputs[0])
            return result
        raise spec_error(f"np.{ufunc.__name__} cannot take a traced value", "Use scanfold's functions, such as sf.exp.")

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        fix = "Use scanfold's functions, such as sf.where and sf.sum."
        raise spec_error(f"np.{function.__name__} cannot take a traced value", fix)

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **options: Any) -> NoReturn:
        raise spec_error(
            f"torch's `{function.__name__}` cannot take a traced value",
            "Use scanfold's functions, such as sf.exp, and pass tensors as arguments of the kernel.",
        )


Operable = Value | bool | int | float | complex
_REFLECTED = {
    **{"add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "divide": "__rtruediv__"},
    **{"floor_divide": "__rfloordiv__", "remainder": "__rmod__", "power": "__rpow__"},
    **{"less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__"},
    **{"equal": "__eq__", "not_equal": "__ne__", "left_shift": "__rlshift__", "right_shift": "__rrshift__"},
    **{"bitwise_and": "__rand__", "bitwise_or": "__ror__", "bitwise_xor": "__rxor__"},
}
_COMPARISONS = ("lt", "le", "eq", "ne")
_ON_FLAGS = frozenset({"and", "or", "xor", "not", "eq", "ne", "maximum", "minimum", "where"})
_ON_INTEGERS_ONLY = frozenset({"and", "or", "xor", "not", "shl", "shr", "gcd"})
_ON_INTEGERS = _ON_FLAGS | _ON_INTEGERS_ONLY | {"add", "sub", "mul", "neg", "abs", "floordiv", "mod", "lt", "le"}


def default_dtype(kind: dtypes.Kind) -> str:
    real = current_scope().default_float
    return {"float": real, "complex": dtypes.promote(real, "complex64")}.get(kind, _WIDEST[kind])


def as_value(item: object) -> Value:
    if isinstance(item, Value):
        return item
    if isinstance(item, np.generic | np.ndarray) and item.ndim == 0:
        item = item.item()
    if isinstance(item, complex):
        return Value([const(item.real, "float64"), const(item.imag, "float64")], "complex128", weak=True)
    if isinstance(item, bool | int | float):
        dtype = "bool" if isinstance(item, bool) else "int64" if isinstance(item, int) else "float64"
        if dtype == "int64" and not -(2**63) <= item < 2**63:
            dtype = "uint64" if 0 < item < 2**64 else "float64"
        return Value([const(item, dtype)], dtype, weak=True)
    if item is None:
        raise spec_error("None is used as a number", "Test an optional argument with `is None` before using it.")
    raise spec_error(
        f"a {type(item).__name__} is used where a number or a traced value is needed",
        "Pass arrays as arguments of the kernel, and unpack a state into its fields.",
    )


def common_type(values: Sequence[Value], at_least: dtypes.Kind = "bool") -> tuple[str, bool]:
    """The type that `values` are brought to, and whether it is still weak."""
    kind = max(at_least, *(value.kind for value in values), key=dtypes.KINDS.index)
    deciding = ("float", "complex") if kind == "complex" else (kind,)
    strong = [value.dtype for value in values if value.kind in deciding and not value.weak]
    if strong:
        return reduce(dtypes.promote, strong, "complex64" if kind == "complex" else strong[0]), False
    if all(value.weak and not value.axes and value.nodes[0].dtype != "float32" for value in values):
        return _WIDEST[kind], True
    return default_dtype(kind), True


def operate(primitive: str, *items: object) -> Value:
    """Applies a primitive to values and numbers."""
    current_scope().count(operations=1)
    values = [as_value(item) for item in items]
    condition = values.pop(0) if primitive == "where" else None
    at_least: dtypes.Kind = "bool" if primitive in _ON_FLAGS else "int" if primitive in _ON_INTEGERS else "float"
    dtype, weak = common_type(values, at_least)
    if condition is not None and weak and not condition.weak:
        dtype = default_dtype(dtypes.kind(dtype))
    if primitive in _ON_INTEGERS_ONLY and dtypes.kind(dtype) not in ("bool", "int"):
        raise spec_error(
            f"the operation `{primitive}` needs integers or flags, but got {dtype}",
            "Comparisons bind less tightly than & and |: write (a < b) & (c < d). Otherwise use sf.cast.",
        )
    if dtypes.kind(dtype) == "int":
        dtype = _without_wrapping(primitive, dtype, values)
    elif primitive in _COMPARISONS and dtypes.kind(dtype) == "float" and any(map(_is_data, values)):
        values = [_as_stored(value, dtype) for value in values]
    parts = [value.to(dtype).nodes for value in values]
    if condition is not None:
        flag = (condition if condition.dtype == "bool" else operate("ne", condition, 0)).nodes[0]
        nodes = tuple(apply("where", flag, *pair) for pair in zip(*parts, strict=True))
    elif dtypes.kind(dtype) == "complex":
        nodes = complexes.operate(primitive, [value.to(dtype).nodes[: len(value.nodes)] for value in values])
    else:
        if dtype == "bool":
            primitive = {"maximum": "or", "minimum": "and"}.get(primitive, primitive)
        nodes = (apply(primitive, *(part[0] for part in parts)),)
    for node in nodes:
        node.__dict__["line"] = user_line()
    if nodes[0].dtype == "bool":
        return Value(nodes, "bool", all(value.weak and not value.axes for value in values) and condition is None)
    return Value(nodes, dtype if len(nodes) == 2 else dtypes.component(dtype), weak)


def holding(dtype: str, values: Iterable[Value]) -> str:
    """int64 in place of a narrower integer type that one of these values, a Python integer, is beyond."""
    if dtypes.kind(dtype) != "int" or dtype == "uint64":
        return dtype
    return "int64" if any(_is_beyond(value, dtype) for value in values) else dtype


def _is_beyond(value: Value, dtype: str) -> bool:
    (low, high), node = dtypes.limits(dtype), value.nodes[0]
    return value.weak and isinstance(node, Const) and math.isfinite(node.value) and not low <= node.value <= high


def _without_wrapping(primitive: str, dtype: str, values: Sequence[Value]) -> str:
    """The type for an operation on integers. A Python integer may wrap only where the result would wrap alike."""
    if primitive in _COMPARISONS and dtype == "uint64" and any(_is_beyond(value, dtype) for value in values):
        return "float64"
    if primitive in (*_COMPARISONS, "floordiv", "mod"):
        unknown = any(value.weak and not isinstance(value.nodes[0], Const) for value in values)
        return "int64" if unknown and dtype != "uint64" else holding(dtype, values)
    return holding(dtype, values) if primitive in ("maximum", "minimum", "where", "gcd") else dtype


def _is_data(value: Value) -> bool:
    return value.kind == "float" and not value.weak and isinstance(value.nodes[0], Input)


def _as_stored(value: Value, dtype: str) -> Value:
    """A Python number as an array of a float type would hold it, so that `x == 0.1` finds the 0.1 in `x`."""
    node = value.nodes[0]
    if value.weak and isinstance(node, Input) and dtype in dtypes.HALVES:
        return Value([apply(f"to_{dtype}", cast(node, "float32"))], dtype, weak=False)
    if not (value.weak and isinstance(node, Const)):
        return value
    with np.errstate(over="ignore"):
        rounded = float(np.array(node.value, float).astype(dtypes.to_numpy(dtype)))
    return as_value(rounded) if 0 < abs(rounded) < math.inf else value
