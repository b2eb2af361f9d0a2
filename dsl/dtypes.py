"""Element types, by their NumPy names, and how they promote."""

from collections.abc import Hashable
from functools import cache
from importlib import import_module
from typing import Any, Literal

import numpy as np

from scanfold.dsl.errors import ArgumentError

Kind = Literal["bool", "int", "float", "complex"]
KINDS: tuple[Kind, ...] = ("bool", "int", "float", "complex")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
HALVES = ("float16", "bfloat16")
DTYPES = ("bool", *INTEGERS, *HALVES, "float32", "float64", "complex64", "complex128")


@cache
def name_of(dtype: Hashable) -> str:
    """The name of a NumPy or torch dtype, a Python number type, or a string."""
    name = str(dtype).strip().removeprefix("torch.")
    if name not in DTYPES and dtype is not None:  # NumPy takes None for float64.
        try:
            name = np.dtype(dtype).name  # type: ignore[call-overload]
        except (TypeError, ValueError):
            name = str(dtype)
    if name not in DTYPES:
        raise ArgumentError(f"the dtype {name} is not supported. Use one of: {', '.join(DTYPES)}")
    return name


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    """`ml_dtypes` is slow to import, so only bfloat16 data does."""
    return np.dtype(import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)


@cache
def kind(dtype: str) -> Kind:
    return next(name for name in KINDS if name in dtype)


@cache
def itemsize(dtype: str) -> int:
    return 2 if dtype in HALVES else to_numpy(dtype).itemsize


def component(dtype: str) -> str:
    """The type of a complex number's parts; any other type is its own."""
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def computed_in(dtype: str) -> str:
    """The type of the IR nodes that hold a value of this type."""
    return "float32" if dtype in HALVES else component(dtype)


def limits(dtype: str) -> tuple[float, float]:
    """The least and the greatest value of a real type."""
    if kind(dtype) == "float":
        return -np.inf, np.inf
    return (False, True) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


@cache
def promote(first: str, second: str) -> str:
    """The common type, as in torch: an integer beside a float takes the float's type."""
    low, high = sorted((first, second), key=lambda dtype: (KINDS.index(kind(dtype)), itemsize(dtype)))
    if low == high:
        return low
    if kind(high) == "complex":
        return "complex128" if low == "float64" else high
    if kind(low) == kind(high) == "int":
        common = np.promote_types(low, high).name
        return common if kind(common) == "int" else "int64"
    return "float32" if high in HALVES and low in HALVES else high
