"""A thunk's quick way on the CPU. Python takes 0.3 us to check an array and find its address, and native code 0.03.

The native `enter` takes a list with an item for each of the program's arrays, and then a gate, which says what to
expect. An item is an argument, or what allocates a result and is replaced by it. `enter` runs the program, or says that
something is not as expected. The thunk then goes on by itself.
"""

import ctypes
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.codegen.cpu.artifacts import MOST_SLOTS, Gate, Holder, Reader, Slot, in_order
from scanfold.runtime.arrays import MEMORY, Like, is_tensor, numpy_address
from scanfold.runtime.jobs import Runner

# The first five are of torch's stable C interface.
_FUNCTIONS = {
    Reader.DATA_PTR: "aoti_torch_get_data_ptr",
    Reader.DTYPE: "aoti_torch_get_dtype",
    Reader.DIM: "aoti_torch_get_dim",
    Reader.SIZES: "aoti_torch_get_sizes",
    Reader.STRIDES: "aoti_torch_get_strides",
    Reader.REQUIRES_GRAD: "_ZNK3c1010TensorImpl13requires_gradEv",
    Reader.VERSION_COUNTER: "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    Reader.BUMP_VERSION: "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}


@dataclass(frozen=True)
class Expected:
    """A gate's table but for its runner, and the types and dtypes whose addresses that holds."""

    head: Mapping[Gate, int]
    body: Sequence[int]
    kept_alive: Sequence[object]


def expect(items: Sequence[Any], inputs: int, pairs: Sequence[Sequence[int]]) -> Expected | None:
    """Arrays like `items`, where a `Like` stands for a fresh result. All but the first `inputs` are written."""
    tensors = any(item.holder == "torch" if isinstance(item, Like) else is_tensor(item) for item in items)
    reader = _reader() if tensors else None
    if (tensors and reader is None) or len(items) > MOST_SLOTS:
        return None
    slots = list[int]()
    for number, item in enumerate(items):
        (facts, axes), fresh = _slot(item), isinstance(item, Like)
        facts |= {Slot.FRESH: fresh, Slot.WRITTEN: number >= inputs and not fresh, Slot.RANK: len(axes)}
        slots += [*in_order(facts, Slot.AXES), *chain(*axes)]
    head = {
        Gate.READER: 0 if reader is None else numpy_address(reader),
        Gate.SLOTS: len(items),
        Gate.PAIRS: len(pairs),
        Gate.FIRST_PAIR: Gate.FIRST_SLOT + len(slots),
    }
    return Expected(head, [*slots, *chain(*pairs)], [(type(item), getattr(item, "dtype", None)) for item in items])


def gate(expected: Expected, runner: Runner) -> tuple[object, ...]:
    """The address of its table, and all that must live as long as that."""
    head = {**expected.head, Gate.STEPS: runner.address, Gate.THREADS: runner.shared}
    table = np.array([*in_order(head, Gate.FIRST_SLOT), *expected.body], np.int64)
    return numpy_address(table), table, runner, expected


def _slot(item: Any) -> tuple[dict[Slot, int], list[tuple[int, int]]]:
    """The words that describe an item, and the size and the stride of each of its axes."""
    if isinstance(item, Like):
        return {Slot.HOLDER: Holder.TENSOR if item.holder == "torch" else Holder.NUMPY}, []
    facts = {Slot.TYPE: id(type(item))}
    if isinstance(item, int | float):
        return facts | {Slot.HOLDER: Holder.FLOAT if isinstance(item, float) else Holder.INT}, []
    if isinstance(item, np.ndarray):
        facts |= {Slot.HOLDER: Holder.NUMPY, Slot.DTYPE: id(item.dtype)}
        return facts | {Slot.MISALIGNED: item.dtype.alignment - 1}, [*zip(item.shape, item.strides, strict=True)]
    facts |= {Slot.HOLDER: Holder.TENSOR, Slot.DTYPE: _dtype_code(item), Slot.KEYS: _dispatch_keys(item)}
    return facts | {Slot.REQUIRES_GRAD: item.requires_grad}, [*zip(item.shape, item.stride(), strict=True)]


def _dispatch_keys(tensor: Any) -> int:
    return int(sys.modules["torch"]._C._dispatch_keys(tensor).raw_repr())


def _dtype_code(tensor: Any) -> int:
    code = ctypes.c_int32()
    getattr(_library(), _FUNCTIONS[Reader.DTYPE])(ctypes.byref(ctypes.c_void_p(tensor._cdata)), ctypes.byref(code))
    return code.value


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(sys.modules["torch"]._C.__file__)


@cache
def _reader() -> NDArray[np.int64] | None:
    """None for a torch that is built another way. The two offsets are found where a tensor shows them."""
    torch = sys.modules["torch"]
    probe = torch._C._dynamo.guards._empty_strided_cpu((), (), torch.float32)

    def offset(start: int, word: int) -> int:
        return next(at for at in range(0, 256, 8) if MEMORY[(start + at - object.__basicsize__) >> 3] == word)

    try:
        words = {word: ctypes.cast(_library()[name], ctypes.c_void_p).value or 0 for word, name in _FUNCTIONS.items()}
        words |= {
            Reader.HANDLE: offset(id(probe), probe._cdata),
            Reader.KEYS: offset(probe._cdata, _dispatch_keys(probe)),
        }
    except (AttributeError, OSError, StopIteration):
        return None
    return np.array(in_order(words, len(Reader)), np.int64)
