"""A kernel as the user declared it, and the problem that one call of it poses."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl import dtypes
from scanfold.dsl.errors import ArgumentError, Line, ScanfoldError, SpecError, blaming, spec_error
from scanfold.dsl.ir import Array, Program
from scanfold.dsl.programs import Structure, result_name, trace
from scanfold.dsl.reference import Reference, reference_dtype
from scanfold.dsl.signatures import BATCH, Signature, parse
from scanfold.dsl.values import Value
from scanfold.runtime.arrays import Like, describe, normalized, to_numpy
from scanfold.runtime.binding import Binding, bind

MAX_PROGRAMS = 256  # How many traces of one kernel are remembered.


@dataclass(frozen=True)
class Problem:
    """One call, without its data.

    arguments:  those of the program, by name and in order.
    results:    each result that the program has, by its position in the signature.
    aside:      dense results on the CPU that may overlap arguments. They are computed apart, and then copied.
    """

    program: Program
    binding: Binding
    arguments: dict[str, Like]
    results: dict[int, Like]
    device: str
    aside: tuple[str, ...] = ()

    @property
    def sizes(self) -> dict[str, int]:
        return self.binding.sizes

    @property
    def strides(self) -> dict[str, dict[str, int]]:
        """By array name and axis, in elements."""
        return self.binding.strides

    def by_axes(self, array: Array, data: NDArray[Any]) -> NDArray[Any]:
        """A view of an argument or a result, laid out as described, with one dimension for each of the array's axes."""
        shape = [self.sizes[axis] for axis in array.axes]
        strides = [self.strides[array.name][axis] * data.itemsize for axis in array.axes]
        return np.lib.stride_tricks.as_strided(data.view(f"V{data.itemsize}"), shape, strides).view(data.dtype)

    def evaluator(self, data: Mapping[str, Any]) -> Reference:
        """The reference loop on these normalized arguments."""
        views = {}
        for array in self.binding.structure.arguments:
            values, described = to_numpy(data[array.name]), self.arguments[array.name]
            if described.device != "cpu":  # The copy from the device need not have kept the strides.
                values = _laid_out(values, described)
            views[array.name] = self.by_axes(array, values)
        return Reference(self.sizes, views)

    def reference(self, data: Mapping[str, Any]) -> list[NDArray[Any]]:
        """Each result as the sequential loop gives it, in float64."""
        evaluate, results = self.evaluator(data), {}
        for position, described in self.results.items():
            zeros = np.zeros(described.shape, reference_dtype(described.dtype))
            results[result_name(position)] = _laid_out(zeros, described)
        for store in self.program.stores:
            view = self.by_axes(store.array, results[store.array.name])
            (getattr(view, store.part) if store.part else view)[...] = evaluate(store.value, store.array.axes)
        return list(results.values())


def _laid_out(values: NDArray[Any], described: Like) -> NDArray[Any]:
    """A copy with the described strides."""
    low, high = (offset // dtypes.itemsize(described.dtype) for offset in described.byte_range())
    strides = [stride * values.itemsize for stride in described.strides]
    copy = np.ndarray(
        values.shape, values.dtype, np.empty(high - low, values.dtype).view("u1"), -low * values.itemsize, strides
    )
    copy[...] = values
    return copy


@dataclass(frozen=True, eq=False)
class Spec:
    """See `sf.kernel` for the fields."""

    name: str
    function: Callable[..., object]
    signature: str | Callable[..., str]
    line: Line | None
    constants: tuple[str, ...] = ()
    axis: str | None = None
    updates: str | None = None
    mirrors: tuple[str, ...] = ()  # For each result, an argument whose shape it has, as a gradient does.
    vet: Callable[[Program], object] = lambda program: None  # Raises for a fresh trace that must not be compiled.
    _programs: dict[tuple[Structure, Hashable], Program] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def parameters(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def array_names(self) -> tuple[str, ...]:
        """The parameters that the signature describes; all others are compile-time constants."""
        fixed = (*self.constants, *(["axis"] if self.axis else []))
        named = self.parameters.parameters.items()
        return tuple(name for name, found in named if found.kind != found.KEYWORD_ONLY and name not in fixed)

    def validate(self) -> None:
        """Raises for the mistakes that show without arguments."""
        with blaming(self.name, self.line):
            found = self.parameters.parameters
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in found.values()):
            raise spec_error(f"`{self.name}` takes *args or **kwargs", "Name each parameter.", self.line)
        for reserved in sorted({"out", "target", "schedule", "budget", "backward"} & set(found)):
            raise spec_error(f"a kernel's methods take `{reserved}`, so its parameters cannot", "Rename it.", self.line)
        for name in (*self.constants, *(["axis"] if self.axis else []), *([self.updates] if self.updates else [])):
            if name not in found:
                raise spec_error(f"`{self.name}` has no parameter `{name}`", "", self.line)
        if self.updates and self.updates not in self.array_names:
            raise spec_error(f"`{self.updates}` is a compile-time constant, so it cannot be updated", "", self.line)
        if not callable(self.signature):
            self._parse(self.signature)

    def _parse(self, text: object) -> Signature:
        try:
            if not isinstance(text, str):
                raise SpecError(f"the signature of `{self.name}` is {text!r}, and not a string")
            signature = parse(text)
        except SpecError as error:
            raise spec_error(str(error), 'A signature looks like "b t, t, () -> b t".', self.line) from None
        if self.axis and not any((BATCH, (self.axis,)) in pairwise(pattern) for pattern in signature.arguments):
            problem = f"axis={self.axis!r} needs an argument with `... {self.axis}`, but the signature is {text!r}"
            raise spec_error(problem, "The parameter `axis` places that axis among the batch dimensions.", self.line)
        if len(signature.arguments) != len(self.array_names):
            problem = f"the signature {text!r} has {len(signature.arguments)} arguments, but `{self.name}` takes "
            fix = "Describe each one; make a compile-time constant keyword-only."
            raise spec_error(f"{problem}{len(self.array_names)}: {', '.join(self.array_names)}", fix, self.line)
        return signature

    def gather(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter's value by name, with the arrays normalized."""
        try:
            bound = self.parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}({', '.join(self.parameters.parameters)}): {error}") from None
        bound.apply_defaults()
        if any(isinstance(value, Value) for value in bound.arguments.values()):
            fix = "Put what they share in a plain Python function, and call that from both."
            raise spec_error(f"the kernel `{self.name}` cannot be called inside another", fix)
        if self.updates and bound.arguments[self.updates] is None:
            raise ArgumentError(f"`{self.updates}` is updated in place, so it cannot be None")
        given = {name: value for name in self.array_names if (value := bound.arguments[name]) is not None}
        return bound.arguments | _normalized(given)

    def call_function(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """Calls the kernel's function, or another with its parameters."""
        bound = inspect.BoundArguments(self.parameters, dict(values))
        return function(*bound.args, **bound.kwargs)

    def signature_for(self, values: Mapping[str, Any], fix: str = "") -> Signature:
        """`fix` is the advice for when a signature that is a function fails on these values."""
        if isinstance(self.signature, str):
            return self._parse(self.signature)
        with blaming(f"the signature of {self.name}", self.line, fix):
            return self._parse(self.call_function(self.signature, {**values, **self._described(values)}))

    def _described(self, values: Mapping[str, Any]) -> dict[str, Like | None]:
        return {name: None if values[name] is None else describe(values[name]) for name in self.array_names}

    def problem(self, values: Mapping[str, Any], outs: Mapping[int, Like] | None = None) -> Problem:
        """For gathered values. `outs` describes the results that the caller provides, by position."""
        described = self._described(values)
        arguments = {name: item for name, item in described.items() if item is not None}
        constants = {name: value for name, value in values.items() if name not in described}
        for name, value in constants.items():
            if getattr(value, "ndim", 0) or hasattr(value, "requires_grad"):
                fix = "Arrays must be positional parameters, described in the signature."
                raise ArgumentError(f"`{name}` is a compile-time constant of `{self.name}`, but got an array. {fix}")
        signature = self.signature_for(values)
        known = {axis: _whole(axis, constants[axis]) for axis in signature.axes if constants.get(axis) is not None}
        for axis, size in known.items():
            if size < 0:
                raise ArgumentError(f"`{axis}` is the size of an axis, so it cannot be {size}")
        moved = (self.axis, _whole("axis", constants["axis"])) if self.axis else None
        for in_order in (False, True):
            binding = bind(signature, described, known, moved, outs or {}, self.mirrors, in_order)
            _check_sized(self.name, signature, described, binding)
            program = self._trace(values, binding.structure, constants)
            if not program.orders_batch:
                break
        devices = {name: item.device for name, item in arguments.items() if item.holder in ("numpy", "torch")}
        if len(set(devices.values())) > 1:
            places = ", ".join(f"`{name}` is on {device}" for name, device in devices.items())
            raise ArgumentError(f"the arguments of `{self.name}` are on different devices: {places}. Move them to one")
        device, torch = next(iter(devices.values()), "cpu"), any(item.holder == "torch" for item in arguments.values())
        results, types = {}, {array.name: array.dtype for array in program.arrays}
        for position, result in enumerate(binding.results):
            if result_name(position) not in types:
                continue
            if result is None:
                raise ArgumentError(
                    f"no argument gives the size of every axis of result {position + 1} of `{self.name}`"
                )
            fresh = replace(
                result, dtype=types[result_name(position)], holder="torch" if torch else "numpy", device=device
            )
            results[position] = result if outs and position in outs else fresh
        if self.updates and 0 in results:
            held, new = arguments[self.updates].dtype, types[result_name(0)]
            if dtypes.KINDS.index(dtypes.kind(held)) < dtypes.KINDS.index(dtypes.kind(new)):
                raise ArgumentError(f"`{self.updates}` is {held}, which cannot hold its new value of type {new}")
        return Problem(program, binding, arguments, results, device)

    def _trace(self, values: Mapping[str, Any], structure: Structure, constants: Mapping[str, Any]) -> Program:
        def body(traced: Mapping[str, Value]) -> object:
            return self.call_function(self.function, {**values, **traced})

        key = structure, constant_key(tuple(constants.values()))
        program = self._programs.get(key)
        if program is None:
            if len(self._programs) >= MAX_PROGRAMS:
                self._programs.clear()
            try:
                program = trace(self.name, self.line, body, structure)
            except SpecError as error:
                raise self._blamed(error, values) from error.__cause__
            self.vet(program)
            self._programs[key] = program
        return program

    def _blamed(self, error: SpecError, values: Mapping[str, Any]) -> ScanfoldError:
        """A ready-made operation is not the user's to mend, so the fault is in its arguments."""
        if not (getattr(self.function, "__module__", None) or "").startswith("scanfold.ops."):
            return error
        described = self._described(values).items()
        passed = [(name, item) for name, item in described if item or self.parameters.parameters[name].default]
        kinds = ", ".join(f"`{name}` is {item and item.dtype}" for name, item in passed)
        return ArgumentError(f"`{self.name}` cannot take these arguments ({kinds}): {str(error).splitlines()[0]}")


def _normalized(given: Mapping[str, Any]) -> dict[str, Any]:
    """A complex number is passed as an array, so it is here that it takes the precision of the data."""
    numbers = {name: value for name, value in given.items() if isinstance(value, complex | np.complexfloating)}
    arrays = {name: normalized(name, value) for name, value in given.items() if name not in numbers}
    if not numbers:
        return arrays
    data = [item for item in map(describe, arrays.values()) if item.holder != "number"]
    wide = any(dtypes.component(item.dtype) == "float64" for item in data)
    return arrays | {name: np.array(value, "complex128" if wide else "complex64") for name, value in numbers.items()}


def _check_sized(name: str, signature: Signature, described: Mapping[str, Like | None], binding: Binding) -> None:
    """Only an argument that is left out may leave an axis without a size, and never one of the first result."""
    first = {axis for dimension in signature.results[0] for axis in dimension}
    for axis in (axis for axis in signature.axes if axis != "..." and axis not in binding.sizes):
        patterns = zip(described.items(), signature.arguments, strict=True)
        holders = {argument: item for (argument, item), pattern in patterns if any(axis in axes for axes in pattern)}
        for argument, item in holders.items():
            if item is not None or axis in first:
                what = "is None" if item is None else "is a number" if item.holder == "number" else "has shape ()"
                fix = "Pass an array of at least 1 dimension"
                raise ArgumentError(f"`{argument}` {what}, so nothing gives the size of `{axis}`. {fix}")
        if axis in first:
            raise ArgumentError(f"no argument gives the size of every axis of result 1 of `{name}`: `{axis}` has none")


def constant_key(value: Any) -> Any:
    """Tells compile-time constants apart, even 1 from 1.0 and True. What cannot be hashed is known by its `repr`."""
    if isinstance(value, tuple | list):
        return type(value), *map(constant_key, value)
    if isinstance(value, dict):
        return constant_key(list(value.items()))
    if isinstance(value, float):
        return value.hex()
    try:
        hash(value)
    except TypeError:
        return type(value), repr(value)
    return type(value), value


def _whole(name: str, value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise ArgumentError(f"`{name}` must be an integer, not {value!r}") from None
