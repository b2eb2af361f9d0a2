"""`k.sharded`: one call over ranks that each hold a consecutive slice of an axis. They exchange only states."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.distributed import ProcessGroup

from scanfold import autograd
from scanfold.backward import Derivative
from scanfold.calls import Caller
from scanfold.derived import derived_spec
from scanfold.dsl.errors import ArgumentError, ScanfoldError
from scanfold.dsl.signatures import Signature
from scanfold.exchanges import Ranks
from scanfold.runtime.arrays import Like, dense_strides, describe, is_tensor, to_numpy
from scanfold.runtime.dispatch import MAX_CALLS
from scanfold.runtime.specs import Spec, constant_key
from scanfold.runtime.thunks import Thunk, always_miss
from scanfold.schedules.shards import DOUBTS, GROWS, OVERFLOWED, UNDERFLOWED
from scanfold.shard_stages import Arrays, Stages, outline, stages
from scanfold.tapes import returned


@dataclass(frozen=True)
class _Slice:
    """
    shapes:   of the arguments that have the axis, once they are broadcast along it.
    model:    the call's values with no data, and with at least one position of the axis.
    account:  the call in words, without this rank's length.
    """

    length: int
    shapes: dict[str, tuple[int, ...]]
    model: dict[str, Any]
    account: str
    stages: Stages


class _Collective:
    """Runs a spec with the other ranks. A backward's first `cotangents` arguments are cotangents."""

    def __init__(self, spec: Spec, axis: str, ranks: Ranks, cotangents: int = 0) -> None:
        self.spec, self.axis, self.ranks, self.cotangents = spec, axis, ranks, cotangents
        self.last: Thunk = always_miss
        self._slices: dict[Hashable, _Slice] = {}

    def slice_of(self, values: Mapping[str, Any]) -> _Slice:
        arrays = {name: describe(values[name]) for name in self.spec.array_names if values[name] is not None}
        key = tuple(arrays.get(name) or constant_key(value) for name, value in values.items())
        if key not in self._slices:
            if len(self._slices) >= MAX_CALLS:
                self._slices.clear()
            self._slices[key] = self._study({**values, **arrays}, arrays)
        return self._slices[key]

    def _study(self, values: Mapping[str, Any], arrays: Mapping[str, Like]) -> _Slice:
        spec, axis = self.spec, self.axis
        filled = {name: _reshaped(item, [size or 1 for size in item.shape]) for name, item in arrays.items()}
        signature = spec.signature_for({**values, **filled})
        if axis == "..." or axis not in signature.axes:
            named = ", ".join(name for name in signature.axes if name != "...")
            raise ArgumentError(f"`{spec.name}` has no axis `{axis}` to shard over. Its axes are: {named}")
        binding = _of_slices(spec, signature, axis).problem(values).binding

        def shape(name: str, length: int) -> tuple[int, ...]:
            sizes, pairs = (
                {**binding.sizes, axis: length},
                zip(binding.dimensions[name], arrays[name].shape, strict=True),
            )
            return tuple(math.prod(sizes[part] for part in axes) if axis in axes else size for axes, size in pairs)

        sliced = [name for name in arrays if any(axis in axes for axes in binding.dimensions[name])]
        if not sliced:
            raise ArgumentError(f"no argument of `{spec.name}` has the axis `{axis}`, so there is nothing to shard")
        length = binding.sizes[axis]
        model = {**values, **{name: _reshaped(arrays[name], shape(name, length or 1)) for name in sliced}}
        problem, shares = spec.problem(model), self.cotangents > 0
        plan = stages(spec, outline(problem.program, signature, list(problem.results), axis, shares), axis)
        words = [
            f"{name}: {arrays[name].dtype}[{', '.join(_spelled(size, axis) for size in shape(name, -1))}]"
            if name in arrays
            else f"{name}={value!r}"
            for name, value in values.items()
            if name in arrays or (name != axis and isinstance(value, int | float | str))
        ]
        shapes = {name: shape(name, length) for name in sliced}
        return _Slice(length, shapes, model, f"{spec.name}({', '.join(words)})", plan)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any:
        values = self.spec.gather(args, kwargs)
        mine, (rank, count) = self.slice_of(values), self.ranks.locate()
        lengths = self.ranks.agree(mine.length, mine.account, mine.stages.outline)
        if not any(lengths):
            self.spec.problem(values)  # Raises where an empty axis has no result.
        tensors = any(map(is_tensor, values.values()))
        for name in self.spec.array_names[: self.cotangents]:
            if values[name] is not None and name not in mine.shapes:
                values[name] = self.ranks.add(values[name])
        place = sum(lengths[:rank]), sum(lengths), rank == 0, rank == count - 1
        results = self.spec.call_function(lambda *args, **kwargs: self._run(mine.stages, place, args, kwargs), values)
        return returned(results if tensors else [to_numpy(result) for result in results])

    def _run(self, plan: Stages, place: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        rank, count = self.ranks.locate()
        starts: Arrays = {}
        finals: Arrays = {}
        results: dict[int, Any] = {}

        def sweep(level: int, in_order: bool = False) -> Arrays:
            totals, found = plan.sweep(level, place, starts, finals, args, kwargs, in_order)
            results.update(found)
            return dict(zip(totals, self.ranks.gather(list(totals.values())), strict=True)) if totals else {}

        for level in range(plan.outline.levels):
            gathered = sweep(level)
            if not any(_in_doubt(bits) for slot, bits in gathered.items() if slot[1] == DOUBTS):
                before, after = plan.merge(level + 1, place, gathered, args, kwargs)
                starts |= {slot: states[rank] for slot, states in before.items()}
                finals |= after
                continue
            # Each round hands the true state on by one rank, so that no product is formed apart from it.
            items = [item for item in plan.at(level + 1) if item.slot[1] != DOUBTS]
            for _ in range(count):
                gathered = sweep(level, in_order=True)
                starts |= {
                    item.slot: gathered[item.slot][(rank + (1 if item.reverse else -1)) % count] for item in items
                }
            finals |= {item.slot: gathered[item.slot][0 if item.reverse else -1] for item in items}
        sweep(plan.outline.levels)
        return [results[position] for position in sorted(results)]


def _in_doubt(bits: torch.Tensor) -> bool:
    """What a product loses to underflow matters only if the row also grows somewhere."""
    found = np.bitwise_or.reduce(to_numpy(bits), axis=0)
    return bool(np.any(found & OVERFLOWED) or np.any(found == UNDERFLOWED | GROWS))


@lru_cache(256)
def _of_slices(spec: Spec, signature: Signature, axis: str) -> Spec:
    """The same spec, for arguments that may hold none of the axis."""
    return derived_spec(
        spec, spec.name, {}, signature.arguments, signature.results, lambda *given: given[-1], spec.mirrors, axis
    )


def _reshaped(item: Like, shape: Sequence[int]) -> Like:
    return item if item.shape == tuple(shape) else replace(item, shape=tuple(shape), strides=dense_strides(shape))


def _spelled(size: int, axis: str) -> str:
    return str(size) if size >= 0 else axis if size == -1 else f"{-size} {axis}"


class Sharded(Caller):
    """Every rank of the group calls it with its slice, and gets its slice of a scan or the whole of a reduction.

    The loss is taken to be the sum of the ranks' losses. An argument that lacks the axis gets a share of its
    gradient on each rank, which `all_reduce` or `DistributedDataParallel` adds up, as for any other parameter.
    """

    collective = True

    def __init__(self, spec: Spec, over: str, group: ProcessGroup | Ranks | None, cotangents: int = 0) -> None:
        if not isinstance(over, str):
            raise ArgumentError(f"`over` is the name of an axis in the signature of `{spec.name}`, not {over!r}")
        ranks = group if isinstance(group, Ranks) else Ranks(group)
        self._collective = _Collective(spec, over.strip(), ranks, cotangents)
        super().__init__(self._collective)

    def __repr__(self) -> str:
        return f"<scanfold kernel {self.spec.name}, sharded over {self._collective.axis}>"

    @property
    def bytes_sent(self) -> int:
        """What this rank has put into exchanges so far, in calls and in their backward."""
        return self._collective.ranks.sent

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from scanfold.compiling import outside_graph

            return outside_graph(self, args, kwargs, out)
        if (
            self._collective.cotangents
            and torch.is_grad_enabled()
            and any(getattr(x, "requires_grad", False) for x in args)
        ):
            raise ArgumentError("a sharded kernel has no second derivative. Leave out `create_graph=True`")
        args, kwargs = self._spread(args, kwargs)
        if out is not None or self.spec.updates:
            return autograd.call(self, args, kwargs, out)
        return super().__call__(*args, **kwargs)

    def vjp(self, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        raise ArgumentError("a sharded kernel has no `vjp`. Pass torch tensors that require grad")

    def _spread(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Broadcasts along the axis, since a rank with one position could not tell such an argument from a slice."""
        self._collective.ranks.locate()
        try:
            values = self.spec.gather(args, kwargs)
            shapes = self._collective.slice_of(values).shapes
        except ScanfoldError as error:
            with suppress(ArgumentError):
                self._collective.ranks.agree(-1, str(error))
            raise
        for name, shape in shapes.items():
            if (item := values[name]).shape != shape:
                values[name] = item.expand(shape) if is_tensor(item) else np.broadcast_to(item, shape)
        return self.spec.call_function(lambda *args, **kwargs: (args, kwargs), values)  # type: ignore[no-any-return]

    def derivative(self, values: Mapping[str, Any], wanted: Sequence[str]) -> Derivative:
        return super().derivative(self._collective.slice_of(values).model, wanted)

    def _relative(self, spec: Spec, derivative: Derivative) -> Caller:
        cotangents = len(derivative.seeded) if spec is derivative.backward else 0
        return Sharded(spec, self._collective.axis, self._collective.ranks, cotangents)
