"""`torch.ops.scanfold.call`: the operator that stands for a kernel in traced graphs and for tensor subclasses.

Eager calls on plain tensors pass it by, since torch's dispatcher costs more than a small kernel does.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from scanfold.autograd import call
from scanfold.calls import Caller
from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.ir import digest
from scanfold.runtime.outputs import listed
from scanfold.runtime.specs import Problem, constant_key
from scanfold.tapes import split
from scanfold.tensors import SYMBOLS, without_symbols

_TENSOR, _NUMBER = object(), object()
_library: Any = torch.library.Library("scanfold", "DEF")  # type: ignore[no-untyped-call]
_library.define(
    "call(str site, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)),
)
operator = torch.ops.scanfold.call.default


@dataclass(frozen=True)
class _Site:
    """A call with holes for its tensors and numbers."""

    caller: Caller
    items: tuple[Any, ...]
    keywords: tuple[str, ...]

    def arguments(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        rest = {id(_TENSOR): iter(tensors), id(_NUMBER): iter(numbers)}
        return split([next(rest[id(item)]) if id(item) in rest else item for item in self.items], self.keywords)

    def problem(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Problem:
        """Sizes may be symbols. What binding asks of them becomes guards of the graph."""
        spec = self.caller.spec
        return spec.problem(spec.gather(*self.arguments(tensors, without_symbols(numbers))))


_sites: dict[str, _Site] = {}
_names: dict[Hashable, str] = {}


def operator_arguments(
    caller: Caller, items: Sequence[Any], keywords: Sequence[str]
) -> tuple[str, list[Tensor], list[Any]]:
    """What `operator` takes for a call. The name holds the program's digest, since torch caches graphs on disk."""
    holes, tensors, numbers = [], [], []
    for item, is_array in zip(items, caller.are_arrays(len(items), keywords), strict=True):
        if item is None or not is_array:
            holes.append(item)
        elif isinstance(item, (int, float, *SYMBOLS)):
            holes.append(_NUMBER)
            numbers.append(item)
        else:
            holes.append(_TENSOR)
            tensors.append(torch.as_tensor(item))
    site = _Site(caller, tuple(holes), tuple(keywords))
    program = site.problem(tensors, numbers).program
    key = caller, site.keywords, constant_key(site.items), program.digest
    if key not in _names:
        choices = (f"{program.name}.{digest(program.digest, at)[:12]}" for at in count())
        _names[key] = next(name for name in choices if name not in _sites)
        _sites[_names[key]] = site
    return _names[key], tensors, numbers


def through_operator(caller: Caller, items: Sequence[Any], keywords: Sequence[str]) -> tuple[Tensor, ...]:
    return tuple(operator(*operator_arguments(caller, items, keywords)))


def _site(name: str) -> _Site:
    if name not in _sites:
        fix = "Trace or export the model again in this process."
        raise ArgumentError(f"this graph calls the kernel {name}, which was traced in another process. {fix}")
    return _sites[name]


def _run(name: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    site = _site(name)
    return list(listed(site.caller.run(*site.arguments(tensors, numbers))))


def _fake(name: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    results = _site(name).problem(tensors, numbers).results.values()
    return [tensors[0].new_empty_strided(r.shape, r.strides, dtype=getattr(torch, r.dtype)) for r in results]


def _differentiated(name: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        site = _site(name)
        return list(listed(call(site.caller, *site.arguments(tensors, numbers))))
    with torch._C._AutoDispatchBelowAutograd():
        return list(operator(name, tensors, numbers))


_library.impl("call", _run, "CompositeExplicitAutograd")
_library.impl("call", _differentiated, "Autograd")
torch.library.register_fake(operator, _fake, lib=_library)
