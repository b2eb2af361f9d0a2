"""Builds a kernel's body in TIRx, and has TVM print it as CUDA C that needs no header."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanfold.codegen.builder import Builder, Value
from scanfold.codegen.compiler import tirx, tvm, tvm_ffi
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Number

C_TYPES = {
    **{"bool": "bool", "float32": "float", "float64": "double"},
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
    **{"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "unsigned long long"},
}
_TVM_TYPES = {"int64_t": "int64", "uint64_t": "uint64", "uint": "uint32", "ushort": "uint16", "uchar": "uint8"}
_KERNEL_LAUNCH = 2  # TVM's calling convention for a `__global__` function.


@dataclass(frozen=True)
class Registers:
    """An array that is only ever indexed by constants, so that it stays in registers."""

    builder: "CudaBuilder"
    buffer: Any
    dtype: str
    count: int

    @property
    def pointer(self) -> Value:
        return Value(self.builder, self.buffer.data, "handle")

    def __getitem__(self, index: int) -> Value:
        return Value(self.builder, tirx.BufferLoad(self.buffer, [self.builder.int(index).expr]), self.dtype)

    def __setitem__(self, index: int, value: Value) -> None:
        self.builder.emit(tirx.BufferStore(self.buffer, value.expr, [self.builder.int(index).expr]))


class CudaBuilder(Builder):
    """`depth` counts the loops that are open."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0

    def verbatim(self, text: str, dtype: str) -> Value:
        """A C expression, carried through TVM as the name of a function."""
        return self.call(f"@{text}@", dtype)

    def comment(self, text: str) -> None:
        self.run(self.verbatim(f"// {text}", "int32"))

    def const(self, value: Number, dtype: str, lanes: int = 1) -> Value:
        """TVM prints a double to 15 digits only, a float in hexadecimal, and an infinity as a header's macro."""
        if dtypes.kind(dtype) != "float":
            return super().const(value, dtype, lanes)
        with np.errstate(over="ignore"):
            rounded = dtypes.to_numpy(dtype).type(value)
        text = f"{rounded!s}{'f' if dtype == 'float32' else ''}"
        if not math.isfinite(rounded):
            special = "SF_NAN" if math.isnan(rounded) else "SF_INFINITY" if rounded > 0 else "-SF_INFINITY"
            text = special if dtype == "float32" else f"(double){special}"
        return Value(self, self.verbatim(text, dtype).expr, dtype, 1, float(value))

    def int(self, value: Value | Number) -> Value:
        return self.operand(value, "int32").to("int32")

    def flag(self, value: bool) -> Value:
        return self.const(value, "bool")

    def do(self, function: str, *args: Value) -> None:
        self.run(self.call(function, "int32", *args))

    def parameter(self, name: str, dtype: str) -> Value:
        return Value(self, tirx.Var(name, dtype), dtype)

    def registers(self, dtype: str, count: Number, name: str) -> Registers:
        """At least two long, since a buffer of one is printed as a plain variable."""
        return Registers(self, self.local(dtype, max(2, int(count)), name), dtype, int(count))

    @contextmanager
    def loop(self, count: Value | Number, name: str = "i") -> Iterator[Value]:
        """Never unrolled: a body already holds as many steps as the schedule wants in registers."""
        extent = self.operand(count)
        zero = self.const(0, extent.dtype)
        if extent.known == 1:
            yield zero
            return
        counter, rolled = tirx.Var(self.name(name), extent.dtype), {"disable_unroll": True}
        self.depth += 1
        with self.block(
            lambda body: tirx.For(counter, zero.expr, extent.expr, tirx.ForKind.SERIAL, body, None, rolled)
        ):
            yield Value(self, counter, extent.dtype)
        self.depth -= 1

    def print_body(self, parameters: Sequence[Value], arch: str) -> str:
        """No pass runs: the statements are already as low as TVM's code generator wants them."""
        target = tvm.target.Target({"kind": "cuda", "arch": arch})
        attributes = {"global_symbol": "body", "calling_conv": _KERNEL_LAUNCH, "tirx.kernel_launch_params": []}
        function = tirx.PrimFunc([value.expr for value in parameters], self.finish()).with_attr(attributes)
        module = tvm_ffi.get_global_func("target.build.cuda")(tvm.IRModule({"body": function}), target)
        definition = module.inspect_source().rpartition("__global__")[2]
        return _tidied(definition[definition.index("{\n") + 2 : definition.rindex("}")])


def _tidied(text: str) -> str:
    """One-element buffers become plain variables, and TVM's names for types become C's."""
    text = re.sub(r"@(// [^@\n]*)@\(\);", r"\1", text)
    text = re.sub(r"@([^@\n]*)@\(\)", r"\1", text).replace(" ^ 0)", ")")
    text = re.sub(r"alignas\(\d+\) ([\w ]+) (\w+)_ptr\[1\];\n *\2_ptr\[0\] =", r"\1 \2_scalar =", text)
    scalars = set(re.findall(r"\b(\w+)_scalar =", text))
    text = re.sub(r"\b(\w+)_ptr\[0\]", lambda found: found[1] if found[1] in scalars else found[0], text)
    text = re.sub(r"\b(\w+)_(?:ptr|scalar)\b|alignas\(\d+\) ", lambda found: found[1] or "", text)
    text = re.sub(r"\(int64_t\)(-?\d+)\b", r"\1LL", text).replace("(bool)1", "true").replace("(bool)0", "false")
    text = re.sub(rf"\b({'|'.join(_TVM_TYPES)})\b", lambda found: C_TYPES[_TVM_TYPES[found[1]]], text)
    return re.sub(r"(?<= = )\((.*)\);$", _unwrapped, text, flags=re.MULTILINE)


def _unwrapped(found: re.Match[str]) -> str:
    depth = 0
    for character in re.findall(r"[()]", found[1]):
        depth += 1 if character == "(" else -1
        if depth < 0:
            return found[0]
    return f"{found[1]};"
