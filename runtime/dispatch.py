"""From a call to running code. A call like an earlier one costs a dictionary look-up and the launch."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.arrays import Like, addresser, allocator, describe, is_tensor, normalized
from scanfold.runtime.specs import Problem, Spec, constant_key
from scanfold.schedules import records, targets
from scanfold.schedules.choice import Choices
from scanfold.schedules.launches import Sizes
from scanfold.schedules.plan import bucket
from scanfold.schedules.steps import Schedule, Solution
from scanfold.schedules.targets import Target

MAX_CALLS = 1024  # How many distinct shapes of call one kernel remembers.
Run = Callable[..., None]  # Takes the address, or for a scalar the value, of each of the program's arrays.
Call = Callable[[Sequence[Any], Mapping[str, Any], Any], Any]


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
        dispatcher.calls.clear()
        dispatcher.solutions.clear()


class Dispatcher:
    """Runs a spec: for `target` with `schedule` where given, else for its arguments' device with the best known."""

    def __init__(self, spec: Spec, target: Target | None = None, schedule: Schedule | None = None) -> None:
        self.spec, self.target, self.schedule = spec, target, schedule
        self.calls: dict[Hashable, Call] = {}
        self.solutions: dict[Hashable, list[Solution]] = {}
        self._arrays = {*spec.array_names, "out"}
        self._arrays_by_position = [name in self._arrays for name in spec.parameters.parameters]
        _dispatchers.add(self)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any:
        """Gradients are not this class's concern: it reads tensors as plain data."""
        key = [_key(item, is_array) for item, is_array in zip(args, self._arrays_by_position, strict=False)]
        if kwargs:
            key += [(name, _key(item, name in self._arrays)) for name, item in kwargs.items()]
        key.append(len(args) if out is None else (len(args), *(_key(item, True) for item in _listed(out))))
        call = self.calls.get(tuple(key))
        if call is None:
            values = self.spec.gather(args, kwargs)
            raw = {**dict(zip(values, args, strict=False)), **kwargs}
            if any(values[name] is not raw[name] for name in raw):
                return self._call_on_copies(raw, values, out)
            call = self._prepare(values, len(args), kwargs, out)
            if len(self.calls) >= MAX_CALLS:
                self.calls.clear()
            self.calls[tuple(key)] = call
        return call(args, kwargs, out)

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
        key = problem.program.digest, target, *map(bucket, problem.sizes.values())
        known = self.solutions.setdefault(key, [])
        for solution in known:
            if solution.fixed_sizes.items() <= problem.sizes.items():
                return solution
        choices = Choices(problem.program, problem.sizes, target)
        forced = None if problem.binding.structure.empty else self.schedule  # An empty axis leaves other launches.
        known.append(choices.solve(forced or records.best(choices)))
        return known[-1]

    def _bind(self, problem: Problem) -> Run:
        if any(item.holder == "nothing" for item in problem.arguments.values()):
            raise ArgumentError("sf.like stands for an array with no data. Pass real arrays to run a kernel")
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
        return load(solution).bind(problem.sizes, problem.strides, problem.device)

    def _prepare(self, values: Mapping[str, Any], positional: int, kwargs: Mapping[str, Any], out: Any) -> Call:
        problem = self.spec.problem(values)
        names = list(values)
        # Where each argument is found in a later call: by position, by keyword, or as the default.
        places = [(names.index(name), name, values[name] if name not in kwargs else None) for name in problem.arguments]
        places = [(at, name, None if at < positional else default) for at, name, default in places]
        leading = [at for at, _, _ in places] == list(range(len(places))) and len(places) <= positional
        count = len(places)

        def inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
            if leading:
                return args[:count]
            return [args[at] if at < positional else kwargs.get(name, default) for at, name, default in places]

        if out is None and not self.spec.updates:
            fresh = self._fresh(problem)
            return lambda args, kwargs, out: fresh(inputs(args, kwargs))
        into = self._into(problem, values, out)
        return lambda args, kwargs, out: into(inputs(args, kwargs), out)

    def _fresh(self, problem: Problem) -> Callable[[Sequence[Any]], Any]:
        run = self._bind(problem)
        addresses = [addresser(item) for item in (*problem.arguments.values(), *problem.results.values())]
        makers = [allocator(item) for item in problem.results.values()]

        def call(inputs: Sequence[Any]) -> Any:
            results = [make() for make in makers]
            run(*[address(item) for address, item in zip(addresses, (*inputs, *results), strict=False)])
            return results[0] if len(results) == 1 else tuple(results)

        return call

    def _into(self, problem: Problem, values: Mapping[str, Any], out: Any) -> Callable[[Sequence[Any], Any], Any]:
        """Writes into the caller's arrays: directly, or through fresh ones if they overlap an input."""
        updated = list(problem.arguments).index(self.spec.updates) if self.spec.updates else None
        wanted = list(problem.results.items())
        given = _listed(out) if out is not None else []
        if out is not None and len(given) != len(wanted) - (updated is not None):
            raise ArgumentError(f"`out` holds {len(given)} arrays, but `{self.spec.name}` has {len(wanted)} results")
        targets = [*([values[self.spec.updates]] if self.spec.updates else []), *given]
        outs = {
            at: _check_out(item, result, updated is not None and at == 0)
            for (at, result), item in zip(wanted, targets, strict=False)
        }
        arguments = list(problem.arguments.values())
        addresses = [addresser(item) for item in (*arguments, *outs.values())]
        ranges = [item.byte_range() if item.holder != "number" else (0, 0) for item in (*arguments, *outs.values())]
        pairs = [
            (a, b, ranges[a][0] - ranges[b][1], ranges[a][1] - ranges[b][0])
            for b in range(len(arguments), len(ranges))
            for a in range(b)
            if ranges[a] != (0, 0) != ranges[b]
        ]
        ways: dict[bool, Callable[..., Any]] = {}

        def call(inputs: Sequence[Any], out: Any) -> Any:
            written = [*([] if updated is None else [inputs[updated]]), *([] if out is None else _listed(out))]
            for item in written:
                _touch(item)
            found = [address(item) for address, item in zip(addresses, (*inputs, *written), strict=False)]
            overlaps = [a for a, b, low, high in pairs if low < found[b] - found[a] < high]
            if not overlaps and updated is None:
                if True not in ways:
                    ways[True] = self._bind(self.spec.problem(described, outs))
                ways[True](*found)
                return out
            if len(set(found[len(inputs) :])) < len(written) and max(overlaps) >= len(inputs):
                raise ArgumentError("two results would be written to the same memory. Pass separate arrays as `out`")
            if False not in ways:
                ways[False] = self._fresh(problem)
            results = _listed(ways[False](inputs))
            for item, result in zip(written, results, strict=False):
                _copy(item, result)
            return out if out is not None else results[1] if len(results) == 2 else tuple(results[1:])

        described = {**values, **problem.arguments}
        return call


def _listed(items: Any) -> Sequence[Any]:
    return items if isinstance(items, tuple | list) else (items,)


def _key(item: Any, is_array: bool) -> Hashable:
    """All that the code and its parameters depend on. An argument that needs normalizing never matches."""
    kind = type(item)
    if not is_array:
        return item if kind is int or item is None else constant_key(item)
    if kind is np.ndarray:
        return item.dtype, item.shape, item.strides, item.flags.aligned
    if item is None or kind is float or kind is bool:
        return kind
    if kind is int:
        return -(2**63) <= item < 2**63
    if is_tensor(item) and item.layout is sys.modules["torch"].strided and not item.is_nested:
        return item.dtype, item.shape, item.stride(), item.device, item.is_conj(), item.is_neg()
    return item if kind is Like else object()


def _check_out(item: Any, result: Like, in_place: bool) -> Like:
    name = "the argument that is updated in place" if in_place else "`out`"
    if not isinstance(item, np.ndarray) and not is_tensor(item):
        raise ArgumentError(f"{name} must be an array or a tensor, not a {type(item).__name__}")
    usable = normalized("out", item)
    if usable is not item and not (isinstance(item, np.ndarray) and usable.base is item):
        raise ArgumentError(f"{name} is misaligned, byte-swapped or a conjugated view. Pass a plain array")
    found = describe(usable)
    if (found.shape, found.device) != (result.shape, result.device) or (found.dtype != result.dtype and not in_place):
        has, needs = (f"{side.dtype} of shape {side.shape} on {side.device}" for side in (found, result))
        raise ArgumentError(f"{name} is {has}, but the result is {needs}")
    reach = 1
    for stride, size in sorted((abs(stride), size) for stride, size in zip(found.strides, found.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in found.shape:
            raise ArgumentError(f"{name} overlaps itself, as a broadcast view does. Pass a copy")
        reach += (size - 1) * stride
    return replace(found, dtype=result.dtype) if in_place else found


def _touch(item: Any) -> None:
    """Refuses a read-only array, and lets autograd know that a tensor is written."""
    if not isinstance(item, np.ndarray):
        sys.modules["torch"].autograd.graph.increment_version(item)
    elif not item.flags.writeable:
        raise ArgumentError("the array that the result is written to is read-only")


def _copy(destination: Any, source: Any) -> None:
    if is_tensor(destination):
        destination.detach().copy_(source if is_tensor(source) else sys.modules["torch"].from_numpy(source))
    else:
        destination[...] = source.numpy() if is_tensor(source) else source
