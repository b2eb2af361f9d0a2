"""Kernels under `torch.compile`. Dynamo records one opaque call, which torch then traces down to the operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from scanfold.autograd import call
from scanfold.calls import Caller, callers
from scanfold.tapes import split
from scanfold.tensors import SYMBOLS


def call_in_graph(caller: Caller, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    """Dynamo traces this function."""
    items = (*args, *kwargs.values())
    if not any(isinstance(item, torch.Tensor) for item in items):
        return outside_graph(caller, args, kwargs, out)
    results = _recorded(caller.token, tuple(kwargs), out, *items)
    return results if out is None else out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_graph(caller: Caller, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    return caller(*args, out=out, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _recorded(token: str, keywords: tuple[str, ...], out: Any, *items: Any) -> Any:
    """A compile-time constant that dynamo has made a symbol is fixed again, by a guard."""
    caller = callers[token]
    pairs = zip(items, caller.are_arrays(len(items), keywords), strict=True)
    fixed = [SYMBOLS[type(item)](item) if type(item) in SYMBOLS and not is_array else item for item, is_array in pairs]
    return call(caller, *split(fixed, keywords), out)
