"""Computes the IR's maps and merges on generated values, with the meaning that NumPy gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from scanfold.codegen.builder import Builder, Value
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Const, Map, Merge, Node, is_map, walk

State = Mapping[int, Value]  # The live fields of a merge's state.


class Arithmetic(ABC):
    """The primitives that are the same everywhere. A back end adds its math functions.

    A float operation is as wide as its widest operand, so a merge given a float64 carry computes in float64 just
    what depends on it.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    @abstractmethod
    def function(self, primitive: str, *args: Value) -> Value:
        """On floats: abs, floor, fmod, exp, exp2, expm1, log, log1p, sqrt, rsqrt, sin, cos, atan2, pow, tanh,
        sigmoid, softplus, to_float16 and to_bfloat16."""

    @abstractmethod
    def wrapping(self, node: str, a: Value, b: Value) -> Value:
        """The integer "Add", "Sub" or "Mul" that wraps on overflow."""

    @abstractmethod
    def product(self, a: Value, b: Value) -> Value:
        """A float product that is rounded, and never fused into what uses it."""

    def each_lane(self, function: Callable[..., Value], *args: Value) -> Value:
        """Applies a function that takes only scalars."""
        return function(*args)

    def evaluate(
        self, roots: Iterable[Node], values: dict[Node, Value], leaf: Callable[[Node], Value | None]
    ) -> list[Value]:
        """Adds `roots`, and what they need, to `values`.

        `leaf` is asked first for each node, and must give all that are neither maps nor constants.
        """
        roots = list(roots)

        def is_given(node: Node) -> bool:
            if node not in values and (value := leaf(node)) is not None:
                values[node] = value
            return node in values

        for node in walk(roots, is_given):
            if isinstance(node, Const):
                values[node] = self.builder.const(node.value, node.dtype)
            elif node not in values:
                assert isinstance(node, Map), node
                args = [values[arg] for arg in node.args]
                if is_map(node, "sub", "gap") and args[0].is_float:
                    # `x * s - max(x * s)` must be 0 at the maximum, which a fused multiply-add would spoil.
                    for at, arg in enumerate(node.args):
                        if is_map(arg, "mul") and all(factor in values for factor in arg.args):
                            args[at] = self.product(*self.builder.alike(*(values[factor] for factor in arg.args)))
                values[node] = self.apply(node.primitive, args, node.dtype).held(node.primitive + "_value")
        return [values[root] for root in roots]

    def merge(self, merge: Merge, left: State, right: State, fields: Iterable[int] | None = None) -> dict[int, Value]:
        """The merged `fields`, by default those of `left`."""
        wanted = list(left if fields is None else fields)
        values = {merge.left[field]: value for field, value in left.items()}
        values |= {merge.right[field]: value for field, value in right.items()}
        return dict(zip(wanted, self.evaluate((merge.results[f] for f in wanted), values, lambda _: None), strict=True))

    def identity(self, merge: Merge, fields: Iterable[int]) -> dict[int, Value]:
        wanted = list(fields)
        return dict(zip(wanted, self.evaluate((merge.identity[f] for f in wanted), {}, lambda _: None), strict=True))

    def apply(self, primitive: str, args: Sequence[Value], dtype: str) -> Value:
        select = self.builder.select
        if primitive == "where":
            return select(*args)
        if primitive == "cast":
            narrowing = args[0].is_float and dtypes.kind(dtype) == "int" and dtypes.itemsize(dtype) < 4
            return (args[0].to("int32") if narrowing else args[0]).to(dtype)
        args = self.builder.alike(*args)
        a, b = args[0], args[-1]
        match primitive:
            case "lt":
                return a < b
            case "le":
                return a <= b
            case "eq":
                return a.equals(b)
            case "ne" | "isnan":
                return ~a.equals(b)
            case "and":
                return a & b
            case "or":
                return a | b
            case "xor":
                return a ^ b
            case "not":
                return ~a
        if a.dtype == "bool":
            return {"maximum": a | b, "minimum": a & b}[primitive]
        return self._on_floats(primitive, args) if a.is_float else self._on_integers(primitive, a, b)

    def _on_floats(self, primitive: str, args: Sequence[Value]) -> Value:
        a, b, select = args[0], args[-1], self.builder.select
        match primitive:
            case "add" | "sub" | "mul" | "div":
                return self.builder.binary(primitive.capitalize(), a, b)
            case "neg":
                return -a
            case "gap":
                return select(a.equals(b), 0, a - b)
            case "fmax":
                return select(a > b, a, b)
            case "fmin":
                return select(a < b, a, b)
            case "maximum" | "minimum":
                # The quick form keeps a NaN in its second operand.
                a, b = (b, a) if b.known is not None else (a, b)
                quick = self._on_floats("fmax" if primitive == "maximum" else "fmin", [a, b])
                return quick if a.known is not None and a.known == a.known else select(a.equals(a), quick, a)
            case "mod" | "floordiv":
                rest = self.function("fmod", a, b).held()
                wraps = (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).held()
                if primitive == "mod":
                    return select(wraps, rest + b, rest)
                whole = self.function("floor", (a - rest) / b + 0.5).held()
                return select(b.equals(0), a / b, select(wraps, whole - 1, whole))
        return self.function(primitive, *args)

    def _on_integers(self, primitive: str, a: Value, b: Value) -> Value:
        select, signed, bits = self.builder.select, a.dtype.startswith("int"), 8 * dtypes.itemsize(a.dtype)
        zero = self.builder.const(0, a.dtype, a.lanes)
        match primitive:
            case "add" | "sub" | "mul":
                return self.wrapping(primitive.capitalize(), a, b)
            case "neg":
                return self.wrapping("Sub", zero, a)
            case "abs":
                return select(a < 0, self.wrapping("Sub", zero, a), a)
            case "maximum":
                return select(a < b, b, a)
            case "minimum":
                return select(b < a, b, a)
            case "shl" | "shr":
                inside = ((b >= 0) & (b < bits)).held()
                count = select(inside, b, bits - 1)
                if primitive == "shr":
                    return a >> count if signed else select(inside, a >> count, 0)
                return select(inside, (a.to(f"uint{bits}") << count.to(f"uint{bits}")).to(a.dtype), 0)
            case "floordiv" | "mod":
                # The machine traps on a divisor of 0, and on the least integer over -1.
                negates = b.equals(-1) if signed else self.builder.const(False, "bool")
                divisor = select(b.equals(0) | negates, 1, b).held()
                rest = (a % divisor).held()
                wraps = (~rest.equals(0) & ((rest < 0) ^ (divisor < 0))).held()
                if primitive == "mod":
                    return rest + select(wraps, divisor, 0)
                quotient = a // divisor - wraps.to(a.dtype)
                return select(b.equals(0), 0, select(negates, self.wrapping("Sub", zero, a), quotient))
        assert primitive == "gcd", primitive
        magnitudes = (self._on_integers("abs", value, value).to(f"uint{bits}").held() for value in (a, b))
        return self.each_lane(self._euclid, *magnitudes).to(a.dtype)

    def _euclid(self, a: Value, b: Value) -> Value:
        larger, smaller = self.builder.variable(a, "larger"), self.builder.variable(b, "smaller")
        with self.builder.repeat_while(smaller.value > 0):
            rest = (larger.value % smaller.value).held("rest")
            larger.set(smaller.value)
            smaller.set(rest)
        return larger.value
