"""Typed values and structured statements over raw TIRx nodes, for both back ends.

Nodes are made by their constructors, which fold nothing, and no simplifying pass may run over the result: TVM's
simplifier breaks IEEE arithmetic (`x * 0`, `x - x`, `x != x`). Temporaries are one-element local buffers, since
long chains of `Bind` hang its analyzer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from scanfold.codegen.compiler import nodes, tirx
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Number

Expr = Any
_FOLDED: dict[str, Callable[[Any, Any], Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Min": min, "Max": max},
    **{"LT": operator.lt, "LE": operator.le, "EQ": operator.eq},
}


def tvm_type(dtype: str, lanes: int = 1) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


@cache
def _immediate(value: str, dtype: str) -> Expr:
    if dtypes.kind(dtype) == "float":
        with np.errstate(over="ignore"):
            return nodes.FloatImm(dtype, float(dtypes.to_numpy(dtype).type(value)))
    if dtype == "uint64" and int(value) >= 2**63:
        return nodes.Cast(dtype, nodes.IntImm("int64", int(value) - 2**64))
    return nodes.IntImm(dtype, int(value))


def _binary(node: str, swap: bool = False) -> Callable[[Value, Value | Number], Value]:
    def method(self: Value, other: Value | Number) -> Value:
        return self.builder.binary(node, other, self) if swap else self.builder.binary(node, self, other)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """An expression with its type. `known` is its value in every lane, if it is a constant.

    Its operators are the machine's: `//` and `%` truncate, and integers must not overflow.
    """

    builder: Builder
    expr: Expr
    dtype: str
    lanes: int = 1
    known: Number | None = None

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)
    __floordiv__, __mod__ = _binary("Div"), _binary("Mod")
    __lt__, __gt__ = _binary("LT"), _binary("LT", swap=True)
    __le__, __ge__ = _binary("LE"), _binary("LE", swap=True)
    __and__, __or__, __xor__ = _binary("BitwiseAnd"), _binary("BitwiseOr"), _binary("BitwiseXor")
    __lshift__, __rshift__ = _binary("LShift"), _binary("RShift")
    equals, min, max = _binary("EQ"), _binary("Min"), _binary("Max")

    def __neg__(self) -> Value:
        return self * -1 if self.is_float else 0 - self

    def __invert__(self) -> Value:
        if self.dtype == "bool" and self.known is not None:
            return self.builder.const(not self.known, "bool", self.lanes)
        return self.like((nodes.Not if self.dtype == "bool" else nodes.BitwiseNot)(self.expr))

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth value; use Builder.when")

    @property
    def is_float(self) -> bool:
        return dtypes.kind(self.dtype) == "float"

    def like(self, expr: Expr, dtype: str | None = None) -> Value:
        return Value(self.builder, expr, dtype or self.dtype, self.lanes)

    def to(self, dtype: str) -> Value:
        """Converts. A constant is rounded only once, to its final type."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return ~self.equals(0)
        if self.known is not None and (dtypes.kind(dtype) == "float" or 0 <= self.known < 128):
            return self.builder.const(self.known, dtype, self.lanes)
        if self.dtype == "bool":
            return self.builder.select(self, self.builder.const(1, dtype), 0)
        return self.like(nodes.Cast(tvm_type(dtype, self.lanes), self.expr), dtype)

    def bits_as(self, dtype: str) -> Value:
        return self.like(tirx.call_intrin(tvm_type(dtype, self.lanes), "tirx.reinterpret", self.expr), dtype)

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane of a vector."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        return Value(self.builder, nodes.Broadcast(self.expr, lanes), self.dtype, lanes, self.known)

    def held(self, name: str = "value") -> Value:
        """Computed once, here. Do this to whatever is used twice, or reads memory that may change."""
        return self if self.known is not None else self.builder.variable(self, name).value


@dataclass(frozen=True)
class Variable:
    """A register that can be assigned."""

    builder: Builder
    buffer: Any
    dtype: str
    lanes: int

    @property
    def value(self) -> Value:
        """Whatever it holds where the expression is used. `get` gives what it holds now."""
        load = tirx.BufferLoad(self.buffer, [_immediate("0", "int32")])
        if self.dtype == "bool" and self.lanes > 1:
            return Value(self.builder, load, "int32", self.lanes) < 0
        return Value(self.builder, load, self.dtype, self.lanes)

    def get(self) -> Value:
        return self.value.held()

    def set(self, value: Value | Number) -> None:
        stored = self.builder.operand(value, self.dtype).to(self.dtype).spread(self.lanes)
        if self.dtype == "bool" and self.lanes > 1:  # TVM cannot keep a vector of flags in a buffer.
            stored = self.builder.select(stored, self.builder.const(-1, "int32"), 0)
        self.builder.emit(tirx.BufferStore(self.buffer, stored.expr, [_immediate("0", "int32")]))


class Builder:
    """Collects statements in order."""

    def __init__(self) -> None:
        self._blocks: list[list[Any]] = [[]]
        self._names: dict[str, int] = {}

    def name(self, stem: str) -> str:
        self._names[stem] = count = self._names.get(stem, -1) + 1
        return f"{stem}_{count}" if count else stem

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def run(self, call: Value) -> None:
        """Evaluates a call for its effect."""
        self.emit(tirx.Evaluate(call.expr))

    def finish(self) -> Any:
        """Closes the innermost block, and gives it as one statement."""
        block = self._blocks.pop() or [tirx.Evaluate(_immediate("0", "int32"))]
        return block[0] if len(block) == 1 else tirx.SeqStmt(block)

    def const(self, value: Number, dtype: str, lanes: int = 1) -> Value:
        number = float(value) if dtypes.kind(dtype) == "float" else int(value)
        return Value(self, _immediate(repr(number), dtype), dtype, 1, number).spread(lanes)

    def operand(self, value: Value | Number, dtype: str = "int64") -> Value:
        return value if isinstance(value, Value) else self.const(value, dtype)

    def alike(self, *values: Value | Number, lanes: int = 1) -> list[Value]:
        """Brought to one dtype and one number of lanes. Python numbers adopt both."""
        typed = [value for value in values if isinstance(value, Value)]
        dtype = typed[0].dtype if typed else "int64"
        for value in typed:
            dtype, lanes = dtypes.promote(dtype, value.dtype), max(lanes, value.lanes)
        return [self.operand(value, dtype).to(dtype).spread(lanes) for value in values]

    def binary(self, node: str, left: Value | Number, right: Value | Number) -> Value:
        a, b = self.alike(left, right)
        dtype = "bool" if node in ("LT", "LE", "EQ") else a.dtype
        if a.dtype == "bool":
            return self._logical(node, a, b)
        if not a.is_float:
            if a.known is not None and b.known is not None and node in _FOLDED:
                return self.const(_FOLDED[node](a.known, b.known), dtype, a.lanes)
            for known, other in ((b.known, a), (a.known if node in ("Add", "Mul") else None, b)):
                if known == {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(node, math.nan):
                    return other
                if known == 0 and node == "Mul":
                    return self.const(0, dtype, a.lanes)
        return a.like(getattr(nodes, node)(a.expr, b.expr), dtype)

    def _logical(self, node: str, a: Value, b: Value) -> Value:
        if node in ("BitwiseXor", "EQ"):
            return self.select(a, ~b, b) if node == "BitwiseXor" else self.select(a, b, ~b)
        both = {"BitwiseAnd": True, "BitwiseOr": False}[node]
        for flag, other in ((a, b), (b, a)):
            if flag.known is not None:
                return other if bool(flag.known) == both else flag
        return a.like((nodes.And if both else nodes.Or)(a.expr, b.expr))

    def select(self, condition: Value, if_true: Value | Number, if_false: Value | Number) -> Value:
        """Both sides are evaluated."""
        a, b = self.alike(if_true, if_false, lanes=condition.lanes)
        if condition.known is not None:
            return a if condition.known else b
        return a.like(nodes.Select(condition.spread(a.lanes).expr, a.expr, b.expr))

    def call(self, function: str, dtype: str, *args: Value) -> Value:
        """A call of a C function on scalars. It happens only if its value is held, run or used."""
        return Value(self, tirx.call_extern(dtype, function, *(arg.expr for arg in args)), dtype)

    def local(self, dtype: str, count: int, name: str) -> Any:
        """A TIRx buffer on the stack or in registers. Without the annotation it would come from the heap."""
        shape = (_immediate(str(count), "int32"),)
        buffer = tirx.decl_buffer(shape, dtype, self.name(name), scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": _immediate("1", "int32")}))
        return buffer

    def variable(self, initial: Value, name: str = "variable") -> Variable:
        stored = "int32" if initial.dtype == "bool" and initial.lanes > 1 else initial.dtype
        variable = Variable(self, self.local(tvm_type(stored, initial.lanes), 1, name), initial.dtype, initial.lanes)
        variable.set(initial)
        return variable

    @contextmanager
    def block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Emits `wrap` of the statements inside."""
        self._blocks.append([])
        yield
        self.emit(wrap(self.finish()))

    @contextmanager
    def loop(self, count: Value | int, name: str = "i") -> Iterator[Value]:
        """Counts from 0, in the type of `count`."""
        extent = self.operand(count)
        zero = self.const(0, extent.dtype)
        if extent.known == 1:
            yield zero
            return
        counter = tirx.Var(self.name(name), extent.dtype)
        with self.block(lambda body: tirx.For(counter, zero.expr, extent.expr, tirx.ForKind.SERIAL, body)):
            yield Value(self, counter, extent.dtype)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.block(lambda body: tirx.IfThenElse(condition.expr, body, None)):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Comes straight after a `when`."""
        branch = self._blocks[-1].pop()
        with self.block(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body)):
            yield

    @contextmanager
    def repeat_while(self, condition: Value) -> Iterator[None]:
        """`condition` is evaluated anew each time, so write it with `Variable.value`."""
        with self.block(lambda body: tirx.While(condition.expr, body)):
            yield
