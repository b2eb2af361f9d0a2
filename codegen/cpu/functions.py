"""Math functions as vector code. TVM's own become one libm call a lane, which is about ten times slower.

The float32 polynomials are minimax fits on the stated ranges; the float64 ones are Taylor series. Each function is
within 4 ulp over its whole domain, with subnormals, infinities and NaN as in libm.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from scanfold.codegen.builder import Value, tvm_type
from scanfold.codegen.compiler import nodes
from scanfold.codegen.cpu.machine import Machine
from scanfold.codegen.expressions import Arithmetic
from scanfold.dsl import dtypes

_LN2 = math.log(2)


@dataclass(frozen=True)
class _Format:
    bits: str
    mantissa: int
    bias: int
    ln2: tuple[float, float]  # In two parts, of which the first has few enough bits that its multiples are exact.
    exp: tuple[float, ...]  # (exp(r) - 1) / r for |r| <= ln(2) / 2
    exp2: tuple[float, ...]  # (2^r - 1) / r for |r| <= 1 / 2
    expm1: tuple[float, ...]  # (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
    steps: int  # How many powers 2^(j / steps) two AVX-512 registers hold.
    exp_of_step: tuple[float, ...]  # As `exp` and `exp2`, on a range that many times shorter.
    exp2_of_step: tuple[float, ...]


_FORMATS = {
    "float32": _Format(
        "int32",
        23,
        127,
        (0.693359375, -2.12194440e-4),
        (0.999999702, 0.499991447, 0.166676402, 0.0418983884, 0.00829022937),
        (0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273),
        (0.49999997, 0.166665435, 0.0416672006, 0.00836658012, 0.00138825097),
        32,
        (1.00001466, 0.49999997),
        (0.693157315, 0.240226492),
    ),
    "float64": _Format(
        "int64",
        52,
        1023,
        (6.93147180369123816490e-01, 1.90821492927058770002e-10),
        tuple(1 / math.factorial(k) for k in range(1, 14)),
        tuple(_LN2**k / math.factorial(k) for k in range(1, 14)),
        tuple(1 / math.factorial(k) for k in range(2, 14)),
        16,
        tuple(1 / math.factorial(k) for k in range(1, 8)),
        tuple(_LN2**k / math.factorial(k) for k in range(1, 8)),
    ),
}
# (log1p(f) - f) / f^2, for |f| <= 1 / 3 and for 0 <= f <= 1.
_LOG = (-0.499999374, 0.333331972, -0.250078201, 0.200111687, -0.164159611, 0.139958069, -0.153885394, 0.140263572)
_LOG_TO_TWO = (
    *(-0.499999315, 0.33330512, -0.249585867, 0.196954012, -0.153553963),
    *(0.106805556, -0.0576644428, 0.020204585, -0.0033184723),
)
_ATANH = tuple(2 / (2 * k + 3) for k in range(11))  # (2 atanh(s) - 2 s) / s^3 in s^2, for |s| <= 1 / 5
_SINE = (-0.166666597, 0.00833306462, -0.000198094756, 2.60548154e-06)  # (sin(r) - r) / r^3 in r^2, for |r| <= pi / 2
_PI = (3.141592651605606, 1.9841871593610808e-09)  # The first part has 28 bits.
_EXP_OF_EIGHTH = (1.00000005, 0.500065037, 0.166642889)  # As `_Format.exp` and `exp2`, on an eighth of the range.
_EXP2_OF_EIGHTH = (0.693147214, 0.24025763, 0.0554962216)
_EIGHTHS = tuple(round((2 ** (j / 8) - 1 - j / 8) * 2**23) for j in range(8))  # From the mantissa j / 8 to 2^(j / 8).
_HEADROOM = 60  # How many powers of two `_small_exp` moves from its polynomial to its scale.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


class CpuArithmetic(Arithmetic):
    builder: Machine

    def each_lane(self, function: Callable[..., Value], *args: Value) -> Value:
        return self.builder.each_lane(function, *args)

    def product(self, a: Value, b: Value) -> Value:
        return self.builder.intrinsic("arithmetic.fence", a * b)

    def wrapping(self, node: str, a: Value, b: Value) -> Value:
        """TVM tells LLVM that integers of 32 bits or more never overflow, so these are computed at twice the width."""
        size = dtypes.itemsize(a.dtype)
        if size < 4:
            return a.like(getattr(nodes, node)(a.expr, b.expr))
        signed = (value.to(f"int{8 * size}").expr for value in (a, b))
        wide = getattr(nodes, node)(*(nodes.Cast(tvm_type(f"int{16 * size}", a.lanes), expr) for expr in signed))
        return a.like(nodes.Cast(tvm_type(a.dtype, a.lanes), wide))

    def function(self, primitive: str, *args: Value) -> Value:
        x, machine = args[0], self.builder
        match primitive:
            case "abs" | "floor" | "sqrt":
                return machine.intrinsic("fabs" if primitive == "abs" else primitive, x)
            case "rsqrt":
                return 1 / machine.intrinsic("sqrt", x)
            case "exp" | "exp2":
                return self._exp(x, base_two=primitive == "exp2")
            case "fexp" | "fexp2":
                return self._exp(x, base_two=primitive == "fexp2", small=True)
            case "expm1":
                return self._expm1(x)
            case "log":
                return self._log(x)
            case "log1p":
                return self._log1p(x)
            case "tanh":
                grown = self._expm1(self._at_most(self.function("abs", x) * 2, 40)).held()
                return machine.intrinsic("copysign", grown / (grown + 2), x)
            case "sigmoid":
                small = self._exp_of_minus_abs(x)
                return machine.select(x < 0, small, 1) / (1 + small)
            case "softplus":
                small = self._exp_of_minus_abs(x)
                if x.dtype == "float64":
                    return self._at_least(x, 0) + self._log1p(small)
                return self._at_least(x, 0) + (_polynomial(small, _LOG_TO_TWO) * (small * small) + small)
            case "sin" | "cos" if x.dtype == "float32":
                return self._sine(primitive, x)
            case "to_float16":
                return x.to("float32").to("float16").to(x.dtype)
            case "to_bfloat16":
                return self.from_memory(self.to_memory(x, "bfloat16"), "bfloat16").to(x.dtype)
        return self._libm(primitive, *args)

    def from_memory(self, value: Value, dtype: str) -> Value:
        """What was loaded from an array of `dtype`, in the type that it is computed in."""
        if dtype == "bfloat16":
            return (value.to("uint32") << 16).bits_as("float32")
        return value.to(dtypes.computed_in(dtype))

    def to_memory(self, value: Value, dtype: str) -> Value:
        if dtype != "bfloat16":
            return value.to(dtypes.computed_in(dtype))
        single = value.to("float32").held()
        bits = self.builder.select(single.equals(single), single, math.nan).bits_as("uint32").held()
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to("uint16")

    def _libm(self, name: str, *args: Value) -> Value:
        dtype = args[0].dtype
        symbol = name + ("f" if dtype == "float32" else "")
        return self.builder.each_lane(lambda *scalars: self.builder.call(symbol, dtype, *scalars).held(), *args)

    def _at_least(self, x: Value, bound: float) -> Value:
        """Keeps a NaN, as does `_at_most`."""
        x = x.held()
        return self.builder.select(x < bound, bound, x).held()

    def _at_most(self, x: Value, bound: float) -> Value:
        x = x.held()
        return self.builder.select(x > bound, bound, x).held()

    def _reduce(self, x: Value, offset: int, base_two: bool = False, steps: int = 1) -> tuple[Value, Value, Value]:
        """Splits x into n ln(2) + r. Gives a word whose low bits are the integer (n + offset) * steps, n, and r."""
        form = _FORMATS[x.dtype]
        magic = 1.5 * 2**form.mantissa / steps + offset  # Adding it rounds to a step.
        shifted = (x + magic if base_two else x * (1 / _LN2) + magic).held()
        whole = (shifted - magic).held()
        rest = x - whole if base_two else whole * -form.ln2[1] + (whole * -form.ln2[0] + x)
        return shifted.bits_as("u" + form.bits).held(), whole, rest.held()

    def _exp(self, x: Value, base_two: bool = False, small: bool = False) -> Value:
        """`small` promises a result of at most 2^60."""
        form, unit = _FORMATS[x.dtype], 1 if base_two else _LN2
        x = self._at_least(x, -(form.bias + form.mantissa + 2) * unit)
        x = x if small else self._at_most(x, (form.bias + 2) * unit)
        if self.builder.has_tables:
            return self._exp_by_table(x, base_two)
        return self._small_exp(x, base_two) if small else self._exp_in_halves(x, base_two)

    def _exp_by_table(self, x: Value, base_two: bool) -> Value:
        machine, form = self.builder, _FORMATS[x.dtype]
        word, whole, rest = self._reduce(x, 0, base_two, form.steps)
        step = machine.look_up([2 ** (j / form.steps) for j in range(form.steps)], word, x.dtype)
        slope = _polynomial(rest, form.exp2_of_step if base_two else form.exp_of_step)
        return machine.scale(slope * (step * rest) + step, whole)

    def _exp_in_halves(self, x: Value, base_two: bool) -> Value:
        """The power of two is applied in two halves, so that results may be subnormal or overflow."""
        form = _FORMATS[x.dtype]
        word, _, rest = self._reduce(x, 2 * form.bias, base_two)
        half, exponent = (word << form.mantissa - 1).held(), (2 * form.bias + 1) << form.mantissa
        lower, upper = half & exponent, (half + (1 << form.mantissa - 1)) & exponent
        near_one = _polynomial(rest, (1, *(form.exp2 if base_two else form.exp)))
        return near_one * lower.bits_as(x.dtype) * upper.bits_as(x.dtype)

    def _small_exp(self, x: Value, base_two: bool) -> Value:
        """The scale is always a normal number, so one product rounds to a subnormal."""
        form, in_eighths = _FORMATS[x.dtype], x.dtype == "float32" and self.builder.target.arch == "x86-64-v3"
        word, _, rest = self._reduce(x, form.bias + _HEADROOM, base_two, 8 if in_eighths else 1)
        slope, scale = form.exp2 if base_two else form.exp, word << form.mantissa
        if in_eighths:
            slope, scale = (
                _EXP2_OF_EIGHTH if base_two else _EXP_OF_EIGHTH,
                (word << 20) + self.builder.pick(_EIGHTHS, word),
            )
        tiny = _polynomial(rest, [coefficient * 2.0**-_HEADROOM for coefficient in (1, *slope)])
        return tiny * scale.bits_as(x.dtype)

    def _exp_of_minus_abs(self, x: Value) -> Value:
        negative = self.builder.intrinsic("copysign", x, self.builder.const(-1, x.dtype, x.lanes))
        return self._exp(negative, small=True).held()

    def _expm1(self, x: Value) -> Value:
        form = _FORMATS[x.dtype]
        x = self._at_most(self._at_least(x, -40), (form.bias + 1.25) * _LN2)
        word, _, rest = self._reduce(x, form.bias - 1)
        half = (word << form.mantissa).bits_as(x.dtype).held()
        near_zero = (_polynomial(rest, form.expm1) * (rest * rest) + rest).held()
        far = (half * near_zero + (half - 0.5)) * 2
        return self.builder.select(half.equals(0.5), self.builder.intrinsic("copysign", near_zero, x), far)

    def _log_of_normal(self, x: Value, doubled: Value | int = 0) -> Value:
        """log(x / 2^doubled), from x = 2^n (1 + f) with |f| <= 1 / 3."""
        form = _FORMATS[x.dtype]
        two_thirds = int(np.array(2 / 3, x.dtype).view(form.bits))
        offset = ((x.bits_as(form.bits) & int(np.iinfo(form.bits).max)) - two_thirds).held()
        f = (((offset & (1 << form.mantissa) - 1) + two_thirds).bits_as(x.dtype) - 1).held()
        n = ((offset >> form.mantissa) - doubled).to("int32").to(x.dtype).held()
        if x.dtype == "float32":
            return n * _LN2 + (_polynomial(f, _LOG) * (f * f) + f)
        s = (f / (f + 2)).held()
        square = (s * s).held()
        return n * form.ln2[0] + ((n * form.ln2[1] - s * (f - square * _polynomial(square, _ATANH))) + f)

    def _log(self, x: Value) -> Value:
        machine, form, x = self.builder, _FORMATS[x.dtype], x.held()
        tiny = float(np.finfo(x.dtype).tiny)
        result = machine.variable(self._log_of_normal(x), "log")
        with machine.rarely(machine.any(~((x >= tiny) & (x < math.inf)))):
            subnormal = (x < tiny).held()
            raised = machine.select(subnormal, x * 2.0**form.mantissa, x).held()
            finite = self._log_of_normal(raised, machine.select(subnormal, machine.const(form.mantissa, form.bits), 0))
            special = machine.select(x.equals(0), -math.inf, machine.select(x < 0, math.nan, x))
            result.set(machine.select((x > 0) & (x < math.inf), finite, special))
        return result.get()

    def _log1p(self, x: Value) -> Value:
        """The logarithm of the rounded sum, corrected by what the rounding lost."""
        select, whole = self.builder.select, (x + 1).held()
        lost = select((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)
        return select(whole.equals(1), x, self._log(whole) + lost)

    def _sine(self, name: str, x: Value) -> Value:
        """Multiples of pi are taken off in float64. Beyond 2^22 that is not exact enough, and libm does the work."""
        machine, wide, phase, magic = self.builder, x.to("float64").held(), 0.5 * (name == "cos"), 1.5 * 2**52
        shifted = ((wide * (1 / math.pi) + phase) + magic).held()
        turns = ((shifted - magic) - phase).held()
        rest = (turns * -_PI[1] + (turns * -_PI[0] + wide)).to("float32").held()
        square = (rest * rest).held()
        sine = _polynomial(square, _SINE) * square * rest + rest
        flipped = sine.bits_as("uint32") ^ (shifted.bits_as("uint64").to("uint32") << 31)
        result = machine.variable(flipped.bits_as("float32"), name)
        large = (self.function("abs", x) > 2**22).held()
        with machine.rarely(machine.any(large)):
            result.set(machine.select(large, self._libm(name, x), result.value))
        return result.get()
