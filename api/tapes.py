"""Runs a call so that it can be differentiated afterwards. Autograd and `vjp` both go through here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scanfold.backward import is_differentiable
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.arrays import describe, is_tensor, normalized
from scanfold.runtime.outputs import listed

if TYPE_CHECKING:
    from scanfold.calls import Caller


class Tape:
    """Serves calls of one form. Their *items* are the positional arguments and then those given by keyword."""

    def __init__(self, caller: Caller, items: Sequence[Any], keywords: Sequence[str], wanted: Collection[int]) -> None:
        """`wanted` are the places of the items that need gradients."""
        spec, self.keywords = caller.spec, tuple(keywords)
        values = spec.gather(*split(items, keywords))
        names = _names(values, len(items) - len(keywords), keywords)
        self.derivative = derivative = caller.derivative(values, [names[at] for at in wanted])
        self.forward, self.backward = caller.forward_of(derivative), caller.backward_of(derivative)
        self.wanted = [names.index(name) for name in derivative.backward.mirrors]
        arrays = [at for at, name in enumerate(names) if name in spec.array_names and items[at] is not None]
        self.reads = [at for at in arrays if names[at] in derivative.reads]
        self.updated = names.index(spec.updates) if spec.updates else None

    def pull(self, cotangents: Sequence[Any], kept: Sequence[Any], items: Sequence[Any]) -> list[Any]:
        """A gradient or None for each item, from a cotangent or None for each output."""
        args, kwargs = split(items, self.keywords)
        found = listed(self.backward(*[cotangents[at] for at in self.derivative.seeded], *kept, *args, **kwargs))
        gradients: list[Any] = [None] * len(items)
        for at, gradient in zip(self.wanted, found, strict=True):
            gradients[at] = gradient
        return gradients


def _names(values: Mapping[str, Any], positional: int, keywords: Sequence[str]) -> list[str]:
    """The parameter of each item."""
    return [*list(values)[:positional], *keywords]


def split(items: Sequence[Any], keywords: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    if not keywords:
        return items, {}
    return items[: -len(keywords)], dict(zip(keywords, items[-len(keywords) :], strict=True))


def returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def vjp(caller: Caller, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    spec, keywords = caller.spec, tuple(kwargs)
    values = spec.gather(args, kwargs)
    names = _names(values, len(args), keywords)
    items = [values[name] for name in names]
    arrays = [at for at, name in enumerate(names) if name in spec.array_names and items[at] is not None]
    tape = Tape(caller, items, keywords, [at for at in arrays if is_differentiable(describe(items[at]).dtype)])
    derivative = tape.derivative
    if not tape.wanted or not derivative.seeded:
        raise ArgumentError(f"`{spec.name}` has no gradient here: it needs a float argument and a float result")
    outputs = listed(tape.forward.run(*split(items, keywords)))
    # NumPy cannot tell that an array has changed, so what the backward reads is copied.
    items = [_copy(item) if at in tape.reads else item for at, item in enumerate(items)]
    kept = [_copy(outputs[at]) if at < derivative.count else outputs[at] for at in derivative.kept]
    shapes = [tuple(output.shape) for output in outputs[: derivative.count]]

    def pull_back(*cotangents: Any) -> tuple[Any, ...]:
        if len(shapes) > 1 and len(cotangents) == 1 and isinstance(cotangents[0], tuple | list):
            cotangents = tuple(cotangents[0])
        if len(cotangents) != len(shapes):
            problem = f"`{spec.name}` has {len(shapes)} results, but got {len(cotangents)} cotangents"
            raise ArgumentError(f"{problem}. Pass one for each, or None")
        given = [item if item is None else normalized("cotangent", item) for item in cotangents]
        for item, shape in zip(given, shapes, strict=True):
            if item is not None and (found := describe(item)).holder != "number" and found.shape != shape:
                raise ArgumentError(f"a cotangent has shape {found.shape}, but its result has shape {shape}")
        return tuple(tape.pull([*given, *[None] * (len(outputs) - len(given))], kept, items))

    return returned(outputs[: derivative.count]), pull_back


def _copy(item: Any) -> Any:
    return item.clone() if is_tensor(item) else item.copy("K") if isinstance(item, np.ndarray) else item
