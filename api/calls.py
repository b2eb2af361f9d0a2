"""What it is to call a kernel: straight to its code, unless torch has to see the call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from sys import modules
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.dispatch import Dispatcher, resolve_target
from scanfold.runtime.outputs import listed
from scanfold.runtime.specs import Problem, Spec
from scanfold.runtime.thunks import MISS, Thunk
from scanfold.schedules import records
from scanfold.schedules.choice import Choices
from scanfold.schedules.steps import Solution
from scanfold.schedules.targets import Target

if TYPE_CHECKING:
    from scanfold.backward import Derivative
    from scanfold.tapes import Tape

callers: WeakValueDictionary[str, Caller] = WeakValueDictionary()  # By token, which a compiled graph can hold.
_tokens = map(str, count())


class Dispatch(Protocol):
    """Runs a spec on plain data."""

    spec: Spec
    last: Thunk

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any: ...


def _is_watched(requires_grad: bool) -> bool:
    """Stands in until the first call on tensors."""
    from scanfold.tensors import is_watched

    globals()["_is_watched"] = is_watched
    return is_watched(requires_grad)


class Caller:
    """The base of all that is called like a kernel."""

    collective = False  # Whether other ranks take part in each call.

    def __init__(self, dispatch: Dispatch) -> None:
        self.spec, self._dispatch, self.token = dispatch.spec, dispatch, next(_tokens)
        self._are_arrays = [name in self.spec.array_names for name in self.spec.parameters.parameters]
        self.tapes: dict[Hashable, Tape] = {}
        self._relatives: dict[Spec, Caller] = {}
        callers[self.token] = self

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if (compiler := modules.get("torch.compiler")) is not None and compiler.is_dynamo_compiling():
            from scanfold.compiling import call_in_graph

            return call_in_graph(self, args, kwargs, out)
        if (result := self._dispatch.last(args, kwargs, out, _is_watched)) is not MISS:
            return result
        if compiler is not None:
            import scanfold.tensors

            if not scanfold.tensors.is_plain((*args, *kwargs.values(), *listed(out))):
                import scanfold.autograd

                return scanfold.autograd.call(self, args, kwargs, out)
        return self._dispatch(args, kwargs, out)

    def __deepcopy__(self, memo: object) -> Caller:
        return self

    def vjp(self, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        """The results, and a function from their cotangents to a gradient for each argument given (None for none).

        Nothing is updated in place: the new value of such an argument is the first result.

        >>> import numpy as np, scanfold as sf
        >>> total, pull_back = sf.ops.cumsum.vjp(np.array([1.0, 2.0, 3.0]))
        >>> pull_back(np.ones(3))
        (array([3., 2., 1.]),)
        """
        from scanfold.tapes import vjp

        return vjp(self, args, kwargs)

    def are_arrays(self, count: int, keywords: Sequence[str]) -> list[bool]:
        """Which of a call's `count` arguments, the last of them given by these keywords, are not constants."""
        positional = (self._are_arrays + [False] * count)[: count - len(keywords)]
        return positional + [name in self.spec.array_names for name in keywords] if keywords else positional

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Reads tensors as plain data."""
        return self._dispatch(args, kwargs, None)

    def derivative(self, values: Mapping[str, Any], wanted: Sequence[str]) -> Derivative:
        from scanfold.backward import differentiate

        return differentiate(self.spec, values, wanted)

    def forward_of(self, derivative: Derivative) -> Caller:
        spec = derivative.forward
        if spec is not self.spec and spec not in self._relatives:
            self._relatives[spec] = self._relative(spec, derivative)
        return self._relatives.get(spec, self)

    def backward_of(self, derivative: Derivative) -> Caller:
        spec = derivative.backward
        if spec not in self._relatives:
            self._relatives[spec] = self._relative(spec, derivative)
        return self._relatives[spec]

    def _relative(self, spec: Spec, derivative: Derivative) -> Caller:
        """Runs one of the derivative's two specs where this runs."""
        assert isinstance(self._dispatch, Dispatcher)
        target, schedule = self._dispatch.target, self._dispatch.schedule
        if spec is derivative.backward or schedule:
            return Caller(Dispatcher(spec, target, None if spec is derivative.backward else schedule))
        return Caller(_Keeping(spec, target, derivative.count))


class _Keeping(Dispatcher):
    """A forward that also stores a few states takes the schedule that was tuned for its first `count` results."""

    def __init__(self, spec: Spec, target: Target | None, count: int) -> None:
        super().__init__(spec, target)
        self._count = count

    def solve(self, problem: Problem) -> Solution:
        program, target = problem.program, self.target or resolve_target(None, problem.device)
        arrays = program.arrays[: len(problem.arguments) + self._count]
        plain = replace(program, arrays=arrays, stores=tuple(s for s in program.stores if s.array in arrays))
        if records.buckets(plain, target) and (tuned := records.best(Choices(plain, problem.sizes, target))):
            with suppress(ArgumentError):
                return Choices(program, problem.sizes, target).solve(tuned)
        return super().solve(problem)
