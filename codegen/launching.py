"""How a solution's CUDA kernels are launched. The emitted C launcher and the in-process call both come from this.

Everything here is plain data: it pickles, and needs no TVM.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Part

MAX_GRID = 2**31 - 1


@dataclass(frozen=True)
class Product:
    factors: tuple[Extent, ...]


@dataclass(frozen=True)
class Parts:
    """How many parts of `span` cover `whole`."""

    whole: Extent
    span: int


Extent = int | str | Product | Parts
"""A number that follows from the sizes of the program's own axes. A string is the size of that axis."""


def product(factors: Iterable[Extent]) -> Extent:
    flat = [part for factor in factors for part in (factor.factors if isinstance(factor, Product) else (factor,))]
    constant = math.prod(factor for factor in flat if isinstance(factor, int))
    kept: list[Extent] = [factor for factor in flat if not isinstance(factor, int)]
    kept += [constant] if constant != 1 or not kept else []
    return kept[0] if len(kept) == 1 else Product(tuple(kept))


def parts(whole: Extent, span: int) -> Extent:
    if isinstance(whole, int):
        return -(-whole // span)
    return whole if span == 1 else Parts(whole, span)


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int:
    if isinstance(extent, Product):
        return math.prod(evaluate(factor, sizes) for factor in extent.factors)
    if isinstance(extent, Parts):
        return -(-evaluate(extent.whole, sizes) // extent.span)
    return sizes[extent] if isinstance(extent, str) else extent


def in_c(extent: Extent, size_of: Callable[[str], str]) -> str:
    """A C expression. `size_of` gives the `int64_t` expression for an axis's size."""
    if isinstance(extent, Product):
        return " * ".join(in_c(factor, size_of) for factor in extent.factors)
    if isinstance(extent, Parts):
        return f"(({in_c(extent.whole, size_of)} + {extent.span - 1}) / {extent.span})"
    return size_of(extent) if isinstance(extent, str) else str(extent)


@dataclass(frozen=True)
class Pointer:
    """The address of an argument, a result or a workspace array, as a pointer to the kernel's `c_type`."""

    array: Array


@dataclass(frozen=True)
class Scalar:
    """A number passed by value, as `dtypes.computed_in(array.dtype)`; a bool takes one byte."""

    array: Array
    part: Part = None


def scalar_format(array: Array) -> str:
    """How `struct` packs such a number; nothing for an array that is passed by its address."""
    formats = {"float64": "d", "int64": "q", "bool": "?"}
    return formats[dtypes.computed_in(array.dtype)] if array.role == "scalar" else ""


@dataclass(frozen=True)
class Stride:
    """An argument's or a result's stride, in its own elements, as an `int64_t`."""

    array: Array
    axis: str


@dataclass(frozen=True)
class Count:
    """A size, or a stride of a workspace array, as an `int64_t`."""

    extent: Extent


@dataclass(frozen=True)
class Scratch:
    """The address of memory that lives for one launch. It is aligned to 256 bytes, and `zeroed` first if need be."""

    size: Extent
    zeroed: bool


@dataclass(frozen=True)
class Parameter:
    """`name` and `c_type` are as in the kernel's declaration."""

    name: str
    c_type: str
    value: Pointer | Scalar | Stride | Count | Scratch


@dataclass(frozen=True)
class Limit:
    extent: Extent
    most: int


@dataclass(frozen=True)
class Kernel:
    """One `extern "C" __global__` function. Its grid and its blocks have one dimension.

    source:        its definition alone; `Lowered.prelude` goes before it.
    grid:          in blocks. With 0 it is not launched, and more than `MAX_GRID` must be refused.
    cluster:       blocks to a cluster, which the source declares too; it divides `grid`.
    shared_bytes:  dynamic shared memory. Above 48 KiB the launcher must raise the function's limit first.
    limits:        it is right only within these. They hold throughout the bucket of sizes that it was made for.
    fallback:      what to launch in its place outside the limits, if `lower` was asked for any size.
    """

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    grid: Extent
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    limits: tuple[Limit, ...] = ()
    fallback: Kernel | None = None

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return tuple(parameter.value for parameter in self.parameters if isinstance(parameter.value, Scratch))

    def fits(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(limit.extent, sizes) <= limit.most for limit in self.limits)


@dataclass(frozen=True)
class Workspace:
    """An array that passes values from one kernel to a later one. It takes `size` bytes, aligned to 256."""

    array: Array
    size: Extent


@dataclass(frozen=True)
class Lowered:
    """A solution as CUDA: `kernels` run in this order on one stream.

    prelude:  the device functions that the kernels call, each guarded so that preludes can be concatenated.
    """

    prelude: str
    kernels: tuple[Kernel, ...]
    workspaces: tuple[Workspace, ...]

    @property
    def source(self) -> str:
        """All the device code, for NVRTC or nvcc. It includes no header."""
        every = (each for kernel in self.kernels for each in (kernel, kernel.fallback) if each)
        return "\n".join((self.prelude, *(kernel.source for kernel in every)))
