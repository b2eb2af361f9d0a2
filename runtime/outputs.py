"""Arrays that the caller provides for results: which are usable, and how they are filled when they overlap inputs."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.arrays import Like, describe, is_tensor, normalized


def listed(items: Any) -> Sequence[Any]:
    return () if items is None else items if isinstance(items, tuple | list) else (items,)


def usable(item: Any, name: str) -> Any:
    """An array that can be written, in the form that a kernel addresses."""
    if not isinstance(item, np.ndarray) and not is_tensor(item):
        raise ArgumentError(f"{name} must be an array or a tensor, not a {type(item).__name__}")
    plain = normalized("out", item)
    if plain is not item and not (isinstance(item, np.ndarray) and np.may_share_memory(plain, item)):
        raise ArgumentError(f"{name} is misaligned, byte-swapped or a conjugated view. Pass a plain array")
    if isinstance(item, np.ndarray) and not item.flags.writeable:
        raise ArgumentError(f"{name} is read-only. Pass a copy")
    return plain


def checked(item: Any, result: Like, in_place: bool) -> Like:
    """Describes an array that `result` is to be written to. One that is updated in place keeps its own dtype."""
    name = "the argument that is updated in place" if in_place else "`out`"
    found = describe(usable(item, name))
    if (found.shape, found.device) != (result.shape, result.device) or (found.dtype != result.dtype and not in_place):
        has, needs = (f"{side.dtype} of shape {side.shape} on {side.device}" for side in (found, result))
        raise ArgumentError(f"{name} is {has}, but the result is {needs}")
    reach = 1
    for stride, size in sorted((abs(stride), size) for stride, size in zip(found.strides, found.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in found.shape:
            raise ArgumentError(f"{name} overlaps itself, as a broadcast view does. Pass a copy")
        reach += (size - 1) * stride
    return found


def refuse_shared(first: Any, second: Any) -> None:
    """For two results whose ranges of memory meet. They may still be apart, as two columns of one array are."""
    if np.shares_memory(*(_outline(item) for item in (first, second))):
        raise ArgumentError("two results would be written to the same memory. Pass separate arrays as `out`")


def _outline(item: Any) -> Any:
    """An array with the addresses of `item`, on any device, that is never read."""
    if isinstance(item, np.ndarray):
        return item
    size = item.element_size()
    layout = {"shape": tuple(item.shape), "strides": tuple(stride * size for stride in item.stride())}
    interface = {"version": 3, "typestr": f"|V{size}", "data": (item.data_ptr(), True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def fill(destination: Any, result: Any) -> None:
    if is_tensor(destination):
        destination.detach().copy_(result if is_tensor(result) else sys.modules["torch"].from_numpy(result))
    else:
        destination[...] = result.numpy() if is_tensor(result) else result


def wrong_count(kernel: str, given: int, results: int) -> ArgumentError:
    return ArgumentError(f"`out` holds {given} arrays, but `{kernel}` has {results} results")
