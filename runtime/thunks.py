"""Writes a straight-line Python function for one shape of call, since a loop over arguments costs microseconds.

A thunk takes `(args, kwargs, out, watched)`. It checks that they are like those it was made for, else gives `MISS`;
then it allocates and launches. Its source holds only names made here: every value, and every keyword, is looked up.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import combinations, product
from types import CodeType
from typing import Any

import numpy as np

from scanfold.dsl.programs import result_name
from scanfold.runtime import outputs
from scanfold.runtime.arrays import ADDRESS_OF, MEMORY, Like, allocator, is_tensor
from scanfold.runtime.specs import Problem, Spec, constant_key

MISS = object()
Run = Callable[..., None]  # Takes the address, or for a scalar the value, of each of the program's arrays.
# Whether torch has to see a call on ordinary tensors now, given whether any of them requires grad. A thunk then misses.
Watched = Callable[[bool], bool]
Thunk = Callable[[Sequence[Any], Mapping[str, Any], Any, Watched | None], Any]


def always_miss(*call: object) -> object:
    return MISS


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

    def function(self) -> Thunk:
        exec(_compiled("\n ".join(["def call(args, kwargs, out, watched):", *self.lines])), self.namespace)
        function: Thunk = self.namespace["call"]
        return function

    def address(self, name: str, tensor: bool) -> str:
        return f"{name}.data_ptr()" if tensor else ADDRESS_OF.format(name)

    def constant(self, name: str, item: Any) -> None:
        differs = f"constant_key({name}) != {self.value(constant_key(item))}"
        self.miss_if(f"{name} is not {self.value(item)} and {differs}" if type(item) in (bool, int, str) else differs)

    def tensors(self, named: Mapping[str, Any]) -> None:
        """One call checks the type, dtype, device, layout, flags, shape and strides of all, as for torch.compile."""
        torch, distinct = sys.modules["torch"], dict[int, str]()
        for name, item in named.items():
            if (first := distinct.setdefault(id(item), name)) != name:  # The guard refuses a tensor that comes twice.
                self.miss_if(f"{name} is not {first}")
        items = [named[name] for name in distinct.values()]
        guard = torch._C._dynamo.guards.TensorGuards(*items, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        ordinary = all(type(item) in (torch.Tensor, torch.nn.Parameter) for item in items)
        seen = f"watched and watched({any(item.requires_grad for item in items)})" if ordinary else "watched"
        # On a nested tensor, the guard would abort the process.
        nested = " or ".join(f"{name}.is_nested" for name in distinct.values())
        self.lines += ["try:", f" if {seen} or {nested}: return MISS", "except AttributeError: return MISS"]
        self.miss_if(f"not {self.value(guard.check)}({', '.join(distinct.values())})")

    def array(self, name: str, item: Any) -> str:
        """Gives what the kernel is passed for an argument. It checks all but a tensor, which is for `tensors`."""
        kind = f"type({name}) is not {self.value(type(item))}"
        if item is None or isinstance(item, bool | int | float):
            self.miss_if(kind, *([f"not -2**63 <= {name} < 2**63"] if type(item) is int else []))
            return f"int({name})" if isinstance(item, bool) else name
        if not isinstance(item, np.ndarray):
            return self.local(self.address(name, tensor=True))
        dtype, shape, strides = (self.value(fact) for fact in (item.dtype, item.shape, item.strides))
        other_dtype = f"{name}.dtype is not {dtype} and {name}.dtype != {dtype}"
        self.miss_if(kind, other_dtype, f"{name}.shape != {shape}", f"{name}.strides != {strides}")
        address = self.local(self.address(name, tensor=False))
        if item.size:
            self.miss_if(f"{address} % {item.dtype.alignment}")
        return address

    def overlap(self, first: str, first_is: Like, second: str, second_is: Like) -> str:
        """The test of whether arrays at two addresses may share memory; nothing if they cannot."""
        (low, high), (other_low, other_high) = first_is.byte_range(), second_is.byte_range()
        if low == high or other_low == other_high or first_is.holder == "number":
            return ""
        return f"{self.value(low - other_high)} < {second} - {first} < {self.value(high - other_low)}"

    def changed(self, name: str) -> str:
        """Tells autograd that a tensor has been written."""
        return f"{self.value(sys.modules['torch']._C._increment_version)}(({name},))"

    def fresh(self, result: Like) -> tuple[str, str]:
        """A new array, and its address."""
        name = self.local(f"{self.value(allocator(result))}()")
        return name, self.local(self.address(name, result.holder == "torch"))

    def call(self, function: Callable[..., object], *arguments: str) -> str:
        return f"{self.value(function)}({', '.join(arguments)})"

    def lazy_call(self, make: Callable[[], Run], *arguments: str) -> str:
        """Only the way that a call takes is compiled."""
        namespace = self.namespace

        def first(*addresses: int | float) -> None:
            namespace[name] = make()
            namespace[name](*addresses)

        name = self.value(first)
        return f"{name}({', '.join(arguments)})"


def thunk(
    spec: Spec,
    values: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    out: Any,
    bind: Callable[[Problem], Run],
    sets_aside: bool,
) -> Thunk:
    """`values` are the gathered arguments, none of which needed normalizing."""
    problem, source = spec.problem(values), _Source()
    several = isinstance(out, tuple | list)
    wrong_out = f"type(out) is not {source.value(type(out))}" + (f" or len(out) != {len(out)}" if several else "")
    source.miss_if(f"len(args) != {len(args)}", f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs", wrong_out)
    names = {name: f"a{at}" for at, name in zip(range(len(args)), values, strict=False)}
    source.lines.append(f"[{', '.join(names.values())}] = args")
    names |= {name: source.local(f"kwargs.get({source.value(name)}, MISS)") for name in kwargs}
    given = [(source.local(f"out[{at}]" if several else "out"), item) for at, item in enumerate(outputs.listed(out))]
    arrays = [(names[name], values[name]) for name in spec.array_names if name in names] + given
    if tensors := {name: item for name, item in arrays if is_tensor(item)}:
        source.tensors(tensors)
    passed = {}
    for name, value in values.items():
        if name in spec.array_names and name not in names and isinstance(value, bool | int | float):
            passed[name] = source.value(int(value) if isinstance(value, bool) else value)
        elif name in spec.array_names and (name in names or value is not None):
            names[name] = names.get(name) or source.value(value)  # Only a default is kept: an argument must be freed.
            passed[name] = source.array(names[name], value)
        elif name in names:
            source.constant(names[name], value)
    addresses = [passed[name] for name in problem.arguments]
    if out is None and not spec.updates:
        results, spots = zip(*map(source.fresh, problem.results.values()), strict=True)
        source.lines += [source.call(bind(problem), *addresses, *spots), f"return {', '.join(results)}"]
        return source.function()

    # Results that the caller provides are written directly, or computed apart if they overlap an input.
    updated = [(names[spec.updates], values[spec.updates])] if spec.updates else []
    if out is not None and len(updated) + len(given) != len(problem.results):
        raise outputs.wrong_count(spec.name, len(given), len(problem.results) - len(updated))
    written, outs, places = updated + given, dict[int, Like](), []
    for (name, item), (position, result) in zip(written, problem.results.items(), strict=False):
        in_place = len(outs) < len(updated)
        outs[position] = outputs.checked(item, result, in_place)
        places.append(passed[spec.updates or ""] if in_place else source.array(name, item))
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
        direct = source.lazy_call(lambda: bind(spec.problem(described, outs)), *addresses, *places)
        source.lines.append(f"if not ({' or '.join(tests) or 'False'}): {'; '.join([direct, *bump, 'return out'])}")
    # The CPU's code copies a result of the usual layout by itself. torch's copy would wake threads that compete.
    aside = [at for at in outs if sets_aside and outs[at] == problem.results[at] and problem.device == "cpu"]
    fresh = {at: source.fresh(result) for at, result in problem.results.items() if at not in aside}
    addresses += [fresh[at][1] if at in fresh else places[number] for number, at in enumerate(problem.results)]
    through = partial(bind, replace(problem, aside=tuple(map(result_name, aside))))
    source.lines.append(source.call(through(), *addresses) if updated else source.lazy_call(through, *addresses))
    for (name, item), at in zip(written, outs, strict=True):
        if at in fresh:
            source.lines.append(source.call(outputs.fill, name, fresh.pop(at)[0]))
        elif is_tensor(item):
            source.lines.append(source.changed(name))
    source.lines.append(f"return {'out' if out is not None else ', '.join(name for name, _ in fresh.values()) or '()'}")
    return source.function()
