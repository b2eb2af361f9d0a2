"""The public names of the package."""

from scanfold.dsl.errors import ArgumentError, ProofError, ScanfoldError, SpecError, ToolchainError
from scanfold.dsl.functions import (
    abs, cast, conj, cos, exp, exp2, expm1, gcd, imag, index, inf, isnan, log, log1p, max, maximum, min, minimum,
    prod, real, rsqrt, sigmoid, silu, sin, size, softplus, sqrt, sum, tanh, where,
)  # fmt: skip
from scanfold.dsl.proofs import Proof
from scanfold.dsl.values import Value
from scanfold.kernels import Kernel, kernel
from scanfold.runtime.arrays import like
from scanfold.operators import Operator, operator

__all__ = [
    "Kernel", "kernel", "like",
    "ArgumentError", "Operator", "Proof", "ProofError", "ScanfoldError", "SpecError", "ToolchainError", "Value",
    "abs", "cast", "conj", "cos", "exp", "exp2", "expm1", "gcd", "imag", "index", "inf", "isnan", "log", "log1p",
    "max", "maximum", "min", "minimum", "operator", "prod", "real", "rsqrt", "sigmoid", "silu", "sin", "size",
    "softplus", "sqrt", "sum", "tanh", "where",
]  # fmt: skip
