"""The public names of the package."""

from scanfold.compiled import Compiled
from scanfold.dsl.errors import ArgumentError, ProofError, ScanfoldError, SpecError, ToolchainError
from scanfold.dsl.functions import (
    abs,
    cast,
    conj,
    cos,
    exp,
    exp2,
    expm1,
    gcd,
    imag,
    index,
    inf,
    isnan,
    log,
    log1p,
    max,
    maximum,
    min,
    minimum,
    prod,
    real,
    rsqrt,
    sigmoid,
    silu,
    sin,
    size,
    softplus,
    sqrt,
    sum,
    tanh,
    where,
)  # fmt: skip
from scanfold.dsl.proofs import Proof
from scanfold.dsl.values import Value
from scanfold.kernels import Kernel, kernel
from scanfold.operators import Operator, operator
from scanfold.recurrences import Recurrence, recurrence
from scanfold.runtime.arrays import like
from scanfold.runtime.threads import get_num_threads, set_num_threads
from scanfold.schedules.cpu import CpuSchedule
from scanfold.schedules.cuda import CudaSchedule
from scanfold.verification import Verification

__all__ = [
    "ArgumentError", "Compiled", "CpuSchedule", "CudaSchedule",
    "Kernel", "Operator", "Proof", "ProofError", "Recurrence",
    "ScanfoldError",
    "SpecError", "ToolchainError", "Value", "Verification", "abs", "cast", "conj", "cos", "exp", "exp2", "expm1", "gcd",
    "get_num_threads", "imag", "index", "inf", "isnan", "kernel", "like", "log", "log1p", "max", "maximum", "min",
    "minimum", "operator", "prod", "real", "recurrence",
    "rsqrt", "set_num_threads", "sigmoid", "silu", "sin", "size", "softplus",
    "sqrt", "sum", "tanh", "where",
]  # fmt: skip
