"""NumPy arrays, torch tensors and Python numbers, behind one description. torch is never imported here."""

import ctypes
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl import dtypes
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime import pages

# NumPy's ABI puts an array's data pointer right after the object header. Reading it there takes a tenth of the time
# of `array.ctypes.data`.
MEMORY = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))
ADDRESS_OF = "MEMORY[id({}) >> 3]"


@dataclass(frozen=True)
class Like:
    """An argument without its data. Strides count elements."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    holder: Literal["numpy", "torch", "number", "nothing"] = "nothing"
    device: str = "cpu"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def byte_range(self) -> tuple[int, int]:
        """Where its memory starts and ends, from its first element."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + 1
        return low * dtypes.itemsize(self.dtype), high * dtypes.itemsize(self.dtype)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the dimensions from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(range(len(shape)) if order is None else order):
        strides[dimension], step = step, step * max(shape[dimension], 1)
    return tuple(strides)


def like(shape: int | Sequence[int], dtype: Hashable = "float32") -> Like:
    """Stands for a contiguous argument where no data is needed, as in `explain`, `compile` and `tune`."""
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ArgumentError(f"a shape is a tuple of sizes that are 0 or more, not {shape!r}")
    sizes = tuple(map(int, sizes))
    return Like(sizes, dtypes.name_of(dtype), dense_strides(sizes))


def is_tensor(item: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def normalized(name: str, item: Any) -> Any:
    """An argument in a form that a kernel can address. It is the same object unless a copy cannot be avoided."""
    if isinstance(item, Like) or type(item) in (bool, float):
        return item
    if isinstance(item, int):
        return int(item) if -(2**63) <= item < 2**63 else float(item)
    if isinstance(item, np.generic) and (item.dtype.kind in "biuf" or item.dtype.name == "bfloat16"):
        return float(item) if item.dtype.kind in "fV" else normalized(name, item.item())
    if is_tensor(item):
        if str(item.layout) != "torch.strided" or item.is_nested:
            raise ArgumentError(f"`{name}` is a sparse or nested tensor. Pass a dense one")
        try:
            dtypes.name_of(item.dtype)
        except ArgumentError as error:
            raise ArgumentError(f"`{name}` is a tensor that holds no usable numbers: {error}") from None
        return item.clone() if item._is_zerotensor() else item.resolve_conj().resolve_neg()
    if isinstance(item, np.ma.MaskedArray):
        raise ArgumentError(f"`{name}` is a masked array, whose mask would be ignored. Pass `{name}.filled(value)`")
    try:
        array = np.asarray(item)
        dtypes.name_of(array.dtype)
    except (ValueError, TypeError, RuntimeError, ArgumentError) as error:
        raise ArgumentError(f"`{name}` is a {type(item).__name__} that holds no usable numbers: {error}") from None
    if not (array.dtype.isnative and array.flags.aligned) or any(stride % array.itemsize for stride in array.strides):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def describe(item: Any) -> Like:
    """Of a normalized argument."""
    if isinstance(item, Like):
        return item
    if isinstance(item, np.ndarray):
        return Like(
            item.shape, dtypes.name_of(item.dtype), tuple(stride // item.itemsize for stride in item.strides), "numpy"
        )
    if isinstance(item, bool | int | float):
        return Like(
            (), "bool" if isinstance(item, bool) else "int64" if isinstance(item, int) else "float64", (), "number"
        )
    return Like(tuple(item.shape), dtypes.name_of(item.dtype), item.stride(), "torch", str(item.device))


def to_numpy(item: Any) -> NDArray[Any]:
    """A view of the data where it is on the CPU, else a copy."""
    if isinstance(item, Like):
        raise ArgumentError("sf.like stands for an array with no data. Pass real arrays here")
    if not is_tensor(item):
        return np.asarray(item)
    torch, tensor = sys.modules["torch"], item.detach().cpu()
    array: NDArray[Any] = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array.view(dtypes.to_numpy(dtypes.name_of(item.dtype)))


def numpy_address(array: NDArray[Any]) -> int:
    address: int = MEMORY[id(array) >> 3]
    return address


def allocator(description: Like) -> Callable[[], Any]:
    """How to make a fresh array with dense strides."""
    shape, strides, size = description.shape, description.strides, dtypes.itemsize(description.dtype)
    total = math.prod(shape) * size
    if description.holder == "torch":
        torch = sys.modules["torch"]
        element = getattr(torch, description.dtype)
        if description.device != "cpu":
            return partial(torch.empty_strided, shape, strides, dtype=element, device=torch.device(description.device))
        if total >= pages.LARGE_BYTES:
            return lambda: torch.frombuffer(pages.borrow(total), dtype=element).as_strided_(shape, strides)
        # What torch.compile allocates with. It skips the dispatcher, and takes a third of the time.
        return partial(torch._C._dynamo.guards._empty_strided_cpu, shape, strides, element)
    dtype, steps = dtypes.to_numpy(description.dtype), tuple(stride * size for stride in strides)
    if total >= pages.LARGE_BYTES:
        return lambda: np.ndarray(shape, dtype, pages.borrow(total), 0, steps)
    if strides == dense_strides(shape) or 0 in shape:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, steps)
