"""Writes a straight-line Python function for one shape of call, since a loop over arguments costs microseconds.

A thunk takes `(args, kwargs, out)`. It checks that they are like those it was made for, else gives `MISS`; then it
allocates and launches. Its source holds only names made here: every value, and every keyword, is looked up.
"""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import combinations, product
from types import CodeType
from typing import Any

import numpy as np

from scanfold.runtime import outputs
from scanfold.runtime.arrays import ADDRESS_OF, MEMORY, Like, allocator, is_tensor
from scanfold.runtime.specs import Problem, Spec, constant_key

MISS = object()
Run = Callable[..., None]  # Takes the address, or for a scalar the value, of each of the program's arrays.
Thunk = Callable[[Sequence[Any], Mapping[str, Any], Any], Any]


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<scanfold call>", "exec")


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS, "MEMORY": MEMORY, "constant_key": constant_key}

    def value(self, value: object) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def local(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def miss_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return MISS")

    def function(self, *parameters: str) -> Callable[..., Any]:
        exec(_compiled("\n ".join([f"def call({', '.join(parameters)}):", *self.lines])), self.namespace)
        function: Callable[..., Any] = self.namespace["call"]
        return function

    def address(self, name: str, item: Any) -> str:
        return f"{name}.data_ptr()" if is_tensor(item) else ADDRESS_OF.format(name)

    def constant(self, name: str, item: Any) -> None:
        differs = f"constant_key({name}) != {self.value(constant_key(item))}"
        self.miss_if(f"{name} is not {self.value(item)} and {differs}" if type(item) in (bool, int, str) else differs)

    def array(self, name: str, item: Any) -> str:
        """Checks an array, a number or None, and gives what the kernel is passed for it."""
        kind = f"type({name}) is not {self.value(type(item))}"
        if item is None or isinstance(item, bool | int | float):
            self.miss_if(kind, *([f"not -2**63 <= {name} < 2**63"] if type(item) is int else []))
            return f"int({name})" if isinstance(item, bool) else name
        if isinstance(item, np.ndarray):
            fields = ("dtype", "shape", "strides")
            self.miss_if(kind, *(f"{name}.{field} != {self.value(getattr(item, field))}" for field in fields))
            address = self.local(self.address(name, item))
            if item.size:
                self.miss_if(f"{address} % {item.dtype.alignment}")
            return address
        # What torch.compile checks with: type, dtype, device, layout, flags, shape and strides in one call.
        guard = sys.modules["torch"]._C._dynamo.guards.TensorGuards(
            item, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self.miss_if(f"not {self.value(guard.check)}({name})")
        return self.local(self.address(name, item))

    def overlap(self, first: str, first_is: Like, second: str, second_is: Like) -> str:
        """The test of whether arrays at two addresses may share memory; nothing if they cannot."""
        (low, high), (other_low, other_high) = first_is.byte_range(), second_is.byte_range()
        if low == high or other_low == other_high or first_is.holder == "number":
            return ""
        return f"{self.value(low - other_high)} < {second} - {first} < {self.value(high - other_low)}"

    def changed(self, name: str) -> str:
        """Tells autograd that a tensor has been written."""
        return f"{self.value(sys.modules['torch']._C._increment_version)}(({name},))"

    def fill(self, name: str, place: str, destination: Like, result: str, source: Like) -> None:
        if destination == source and source.holder == "numpy":
            self.lines.append(f"{name}[...] = {result}")
        elif (
            destination == source and source.device == "cpu"
        ):  # torch's copy would wake threads that compete with ours.
            move = f"{self.value(ctypes.memmove)}({place}, {result}.data_ptr(), {source.byte_range()[1]})"
            self.lines += [move, self.changed(name)]
        else:
            self.lines.append(f"{self.value(outputs.fill)}({name}, {result})")

    def launch_fresh(self, problem: Problem, run: Run, addresses: Sequence[str]) -> list[str]:
        results = [self.local(f"{self.value(allocator(result))}()") for result in problem.results.values()]
        torch = next(iter(problem.results.values())).holder == "torch"
        places = [f"{name}.data_ptr()" if torch else ADDRESS_OF.format(name) for name in results]
        self.lines.append(f"{self.value(run)}({', '.join([*addresses, *places])})")
        return results


def thunk(
    spec: Spec,
    values: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    out: Any,
    bind: Callable[[Problem], Run],
) -> Thunk:
    """`values` are the gathered arguments, none of which needed normalizing."""
    problem, source = spec.problem(values), _Source()
    several = isinstance(out, tuple | list)
    wrong_out = f"type(out) is not {source.value(type(out))}" + (f" or len(out) != {len(out)}" if several else "")
    source.miss_if(f"len(args) != {len(args)}", f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs", wrong_out)
    names = {name: source.local(f"args[{at}]") for at, name in zip(range(len(args)), values, strict=False)}
    names |= {name: source.local(f"kwargs.get({source.value(name)}, MISS)") for name in kwargs}
    passed = {}
    for name, value in values.items():
        if name in spec.array_names and name not in names and isinstance(value, bool | int | float):
            passed[name] = source.value(int(value) if isinstance(value, bool) else value)
        elif name in spec.array_names and (name in names or value is not None):
            passed[name] = source.array(names.setdefault(name, source.value(value)), value)
        elif name in names:
            source.constant(names[name], value)
    addresses = [passed[name] for name in problem.arguments]
    if out is None and not spec.updates:
        source.lines.append(f"return {', '.join(source.launch_fresh(problem, bind(problem), addresses))}")
        return source.function("args", "kwargs", "out")

    # Results that the caller provides are written directly, or through fresh arrays if they overlap an input.
    updated = [(names[spec.updates], values[spec.updates])] if spec.updates else []
    given = [(source.local(f"out[{at}]" if several else "out"), item) for at, item in enumerate(outputs.listed(out))]
    if out is not None and len(updated) + len(given) != len(problem.results):
        raise outputs.wrong_count(spec.name, len(given), len(problem.results) - len(updated))
    written, outs, places = updated + given, dict[int, Like](), []
    for (name, item), (position, result) in zip(written, problem.results.items(), strict=False):
        outs[position] = outputs.checked(item, result, in_place=len(outs) < len(updated))
        places.append(source.array(name, item))
        if isinstance(item, np.ndarray):
            source.miss_if(f"not {name}.flags.writeable")
    for first, second in combinations(zip(places, outs.values(), written, strict=True), 2):
        if test := source.overlap(*first[:2], *second[:2]):
            source.lines.append(f"if {test}: {source.value(outputs.refuse_shared)}({first[2][0]}, {second[2][0]})")
    described = {**values, **problem.arguments}
    if not updated:
        pairs = product(
            zip(addresses, problem.arguments.values(), strict=True), zip(places, outs.values(), strict=True)
        )
        tests = [test for argument, result in pairs if (test := source.overlap(*argument, *result))]
        bump = [source.changed(name) for name, item in given if is_tensor(item)]
        direct = (
            f"{source.value(_lazily(lambda: bind(spec.problem(described, outs))))}({', '.join([*addresses, *places])})"
        )
        source.lines.append(f"if not ({' or '.join(tests) or 'False'}): {'; '.join([direct, *bump, 'return out'])}")
    results = source.launch_fresh(problem, bind(problem) if updated else _lazily(lambda: bind(problem)), addresses)
    for (name, _), place, position, fresh in zip(written, places, outs, results, strict=False):
        source.fill(name, place, outs[position], fresh, problem.results[position])
    source.lines.append(f"return {'out' if out is not None else ', '.join(results[len(written) :]) or '()'}")
    return source.function("args", "kwargs", "out")


def _lazily(make: Callable[[], Run]) -> Run:
    """Only the way that a call takes is compiled."""
    made = cache(make)
    return lambda *addresses: made()(*addresses)
