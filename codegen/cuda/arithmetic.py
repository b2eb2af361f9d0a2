"""CUDA's math functions, and where a quicker form of one is chosen. Nothing is built with fast-math."""

import math
from collections.abc import Sequence

from scanfold.codegen.builder import Value
from scanfold.codegen.expressions import Arithmetic
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Map, Node, apply, is_map, rewrite, walk, where
from scanfold.schedules.cuda_instructions import is_rough_log
from scanfold.schedules.launches import Launch

_OWN = ("exp", "exp2", "sigmoid", "softplus", "quotient", "flushed_exp2", "rough_log")  # In float32; see prelude.h.


class CudaArithmetic(Arithmetic):
    def function(self, primitive: str, *args: Value) -> Value:
        call, x = self.builder.call, args[0]
        if primitive.startswith("to_"):
            half, single = primitive.removeprefix("to_"), x.to("float32")
            bits = call(f"sf_pack_{half}", "uint32", single, single).to("uint16")
            return call(f"sf_from_{half}", "float32", bits).to(x.dtype)
        if x.dtype == "float32" and primitive in _OWN:
            return call(f"sf_{primitive}", x.dtype, *args)
        match primitive:
            case "quotient":
                return x / args[1]
            case "sigmoid":
                return 1 / (1 + self.function("exp", -x))
            case "softplus":
                rest = self.function("log1p", self.function("exp", -self.function("abs", x)))
                return self.function("fmax", x, self.builder.const(0, x.dtype)) + rest
        name = {"abs": "fabs", "flushed_exp2": "exp2", "rough_log": "log"}.get(primitive, primitive)
        return call(f"{name}f" if x.dtype == "float32" else name, x.dtype, *args)

    def wrapping(self, node: str, a: Value, b: Value) -> Value:
        unsigned = "uint64" if dtypes.itemsize(a.dtype) == 8 else "uint32"
        if a.known is not None and b.known is not None:  # The builder would fold two constants without wrapping.
            a = self.builder.variable(a).value
        return self.builder.binary(node, a.to(unsigned), b.to(unsigned)).to(a.dtype)

    def product(self, a: Value, b: Value) -> Value:
        return self.builder.call("__fmul_rn" if a.dtype == "float32" else "__dmul_rn", a.dtype, a, b)

    def apply(self, primitive: str, args: Sequence[Value], dtype: str) -> Value:
        value = super().apply(primitive, args, dtype)
        chooses = primitive in ("maximum", "minimum", "where") and dtypes.kind(value.dtype) == "int"
        if chooses and value.known is None and dtypes.itemsize(value.dtype) <= 4:
            return self.builder.call("sf_unfused", "int32", value.to("int32")).to(value.dtype)
        return value

    def _on_floats(self, primitive: str, args: Sequence[Value]) -> Value:
        a, b = args[0], args[-1]
        if primitive in ("sub", "gap"):
            # Never fused with a product: `x * s - max(x * s)` must be 0 at the maximum.
            difference = self.builder.call("__fsub_rn" if a.dtype == "float32" else "__dsub_rn", a.dtype, a, b)
            return difference if primitive == "sub" else self.builder.select(a.equals(b), 0, difference)
        if primitive in ("fmax", "fmin"):
            return self.function(primitive, a, b)
        if primitive in ("maximum", "minimum") and a.dtype == "float32":
            return self.builder.call(f"sf_{primitive}", a.dtype, a, b)
        if primitive in ("maximum", "minimum"):  # CUDA's fmax drops a NaN on either side.
            return self.builder.select((a > b if primitive == "maximum" else a < b) | ~a.equals(a), a, b)
        return super()._on_floats(primitive, args)


def with_quick_functions(launch: Launch) -> Launch:
    """Chooses quicker float32 forms for what is computed at each position of the sweep.

    A quotient is within 2 ulp, and the log of a sum of exps is the hardware's, unless something jumps with them, as
    `floor` does. An exponential for each inner position is where special functions are the limit: it takes one
    instruction, and gives 0 below 1.2e-38.
    """
    values = [store.value for store in launch.stores]
    jumps = (node for node in walk(values) if isinstance(node, Map) and _jumps(node))
    exact = {node.primitive for node in walk(jumps) if isinstance(node, Map)}
    inner = {axis for axis, _ in launch.inner}

    def rule(node: Node) -> Node:
        if node.dtype != "float32" or launch.sweep not in node.axes:
            return node
        if is_map(node, "div") and "div" not in exact:
            return apply("quotient", *node.args)
        if is_map(node, "exp") and node.axes & inner:
            return apply("flushed_exp2", _in_base_two(node.args[0], launch.sweep))
        return apply("rough_log", *node.args) if is_rough_log(node) and "log" not in exact else node

    return launch.with_roots(rewrite(launch.roots, rule))


def _jumps(node: Map) -> bool:
    return dtypes.kind(node.dtype) != "float" or is_map(node, "floordiv", "mod")


def _in_base_two(exponent: Node, sweep: str) -> Node:
    """Scales a factor that is the same all along the sweep, if there is one, so that it is scaled only once."""
    for fixed, other in (exponent.args, exponent.args[::-1]) if is_map(exponent, "mul") else ():
        if sweep not in fixed.axes:
            scaled = fixed * math.log2(math.e)
            return other * where(apply("abs", scaled) < math.inf, scaled, fixed)
    return exponent * math.log2(math.e)
