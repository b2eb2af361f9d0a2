"""From a call to running code. A call like an earlier one goes straight to its thunk."""

from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.arrays import Like, is_tensor
from scanfold.runtime.outputs import listed
from scanfold.runtime.specs import Problem, Spec
from scanfold.runtime.thunks import MISS, Thunk, always_miss, thunk
from scanfold.runtime.thunks import Run as Run
from scanfold.schedules import records, targets
from scanfold.schedules.choice import Choices
from scanfold.schedules.launches import Sizes
from scanfold.schedules.plan import grades
from scanfold.schedules.steps import Schedule, Solution
from scanfold.schedules.targets import Target

MAX_CALLS = 1024  # How many distinct shapes of call one kernel remembers.
_MAX_ALIKE = 32  # How many of them may differ only in dtypes, devices or constants.


class Executable(Protocol):
    """What `runtime.cpu.load` and `runtime.cuda.load` make of a solution."""

    @property
    def source(self) -> str: ...

    def bind(self, sizes: Sizes, strides: Mapping[str, Mapping[str, int]], device: str) -> Run: ...


def load(solution: Solution) -> Executable:
    executable: Executable = import_module(f"scanfold.runtime.{solution.target.kind}").load(solution)
    return executable


def resolve_target(target: str | Target | None, device: str = "cpu") -> Target:
    """The named target, or else that of the device which the arguments are on."""
    if isinstance(target, Target):
        return target
    name = device if target is None else str(target).strip().lower()
    if name == "cpu":
        return targets.host()
    if name.split(":")[0] == "cuda":
        from scanfold.runtime.cuda import device_target

        return device_target(device if name == "cuda" and device.startswith("cuda") else name)
    if target is None:
        raise ArgumentError(f"the arguments are on {device}, but scanfold runs on the CPU and on CUDA devices")
    return targets.architecture(name)


_dispatchers: WeakSet["Dispatcher"] = WeakSet()


def forget_choices() -> None:
    """Makes every kernel look at the tuning records again."""
    for dispatcher in list(_dispatchers):
        dispatcher.forget()


class Dispatcher:
    """Runs a spec: for `target` with `schedule` where given, else for its arguments' device with the best known."""

    last: Thunk  # That of the latest call.
    sets_aside = True  # Whether `_bind` heeds `Problem.aside`.

    def __init__(self, spec: Spec, target: Target | None = None, schedule: Schedule | None = None) -> None:
        self.spec, self.target, self.schedule = spec, target, schedule
        self.forget()
        _dispatchers.add(self)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any:
        """Gradients are not this class's concern: it reads tensors as plain data."""
        result = self.last(args, kwargs, out, None)
        if result is not MISS:
            return result
        key = (*map(_key, args), *kwargs, *map(_key, kwargs.values()), type(out), *map(_key, listed(out)))
        for known in self._thunks.get(key, ()):
            if (result := known(args, kwargs, out, None)) is not MISS:
                self.last = known
                return result
        values = self.spec.gather(args, kwargs)
        raw = {**dict(zip(values, args, strict=False)), **kwargs}
        if any(values[name] is not raw[name] for name in raw):
            return self._call_on_copies(raw, values, out)
        if any(isinstance(item, Like) for item in raw.values()):
            raise ArgumentError("sf.like stands for an array with no data. Pass real arrays to run a kernel")
        if len(self._thunks) >= MAX_CALLS:
            self._thunks.clear()
        made = self.last = thunk(self.spec, values, args, kwargs, out, self._bind, self.sets_aside)
        self._thunks[key] = (made, *self._thunks.get(key, ())[: _MAX_ALIKE - 1])
        return made(args, kwargs, out, None)

    def forget(self) -> None:
        self.last = always_miss
        self._thunks: dict[object, tuple[Thunk, ...]] = {}
        self._solutions: dict[Hashable, list[Solution]] = {}

    def _call_on_copies(self, raw: Mapping[str, Any], values: Mapping[str, Any], out: Any) -> Any:
        updated = self.spec.updates
        if updated and not isinstance(raw[updated], np.ndarray) and not is_tensor(raw[updated]):
            raise ArgumentError(f"`{updated}` is updated in place, so it must be an array or a tensor")
        results = self.spec.call_function(lambda *args, **kwargs: self(args, kwargs, out), values)
        if updated and values[updated] is not raw[updated]:
            raw[updated][...] = values[updated]
        return results

    def solve(self, problem: Problem) -> Solution:
        target = self.target or resolve_target(None, problem.device)
        key = problem.program.digest, target, *grades(problem.program, problem.sizes).values()
        known = self._solutions.setdefault(key, [])
        for solution in known:
            if solution.fixed_sizes.items() <= problem.sizes.items():
                return solution
        choices = Choices(problem.program, problem.sizes, target)
        forced = None if problem.binding.structure.empty else self.schedule  # An empty axis leaves other launches.
        known.append(choices.solve(forced or records.best(choices)))
        return known[-1]

    def _bind(self, problem: Problem) -> Run:
        if self.target and (
            self.target.kind != problem.device.split(":")[0] or self.target.kind == "cpu" and not self.target.device
        ):
            fix = "Use `.simulate` to run CUDA code on the CPU." if self.target.kind == "cuda" else "Compile it again."
            raise ArgumentError(
                f"this kernel is compiled for {self.target}, but its arguments are on {problem.device}. {fix}"
            )
        solution = self.solve(problem)
        if not solution.steps:
            return lambda *addresses: None
        if problem.aside:
            from scanfold.runtime import cpu

            return cpu.load(solution).bind(problem.sizes, problem.strides, problem.device, problem.aside)
        return load(solution).bind(problem.sizes, problem.strides, problem.device)


def _key(item: Any) -> object:
    """Narrows down the thunks to try."""
    if isinstance(item, np.ndarray):
        return item.shape, item.strides
    return item.shape if is_tensor(item) and not item.is_nested else type(item)
