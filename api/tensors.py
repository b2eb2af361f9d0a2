"""Tells the tensors that are only data from those that torch watches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import SymBool, SymFloat, SymInt, Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active as is_transforming
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.nn import Parameter

__all__ = ["SYMBOLS", "is_opaque", "is_plain", "is_transforming", "is_watched", "without_symbols"]
SYMBOLS = {SymInt: int, SymFloat: float, SymBool: bool}
_NO_TENSORS = frozenset({np.ndarray, type(None), bool, int, float})


def is_plain(items: Sequence[Any]) -> bool:
    """Whether a call on these can pass torch by."""
    tensors = requires_grad = False
    for item in items:
        kind = type(item)
        if kind is Tensor or kind is Parameter:
            tensors, requires_grad = True, requires_grad or item.requires_grad
        elif kind not in _NO_TENSORS and isinstance(item, Tensor):
            return False
    return not (tensors and is_watched(requires_grad))


def is_watched(requires_grad: bool) -> bool:
    """Whether torch has to see a call on ordinary tensors now, given whether any of them requires grad."""
    if requires_grad and is_grad_enabled():
        return True
    return is_transforming() or _len_torch_dispatch_stack() > 0 or _is_tracing() or forward_ad._current_level >= 0


def without_symbols(items: Sequence[Any]) -> list[Any]:
    """A program depends on the type of a number that it is passed, and not on its value."""
    return [SYMBOLS[type(item)]() if type(item) in SYMBOLS else item for item in items]


def is_opaque(items: Sequence[Any]) -> bool:
    """Whether a call must go through torch's dispatcher: it is being traced, or a tensor's class handles it."""
    if _len_torch_dispatch_stack():
        return True
    return any(type(item) is not Tensor and type(item) is not Parameter and isinstance(item, Tensor) for item in items)
