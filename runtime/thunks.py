"""Writes a straight-line Python function for one shape of call, since a loop over arguments costs microseconds.

A thunk takes `(args, kwargs, out, watched)`. It checks that they are like those it was made for, else gives `MISS`;
then it allocates and launches. Its source holds only names made here: every value, and every keyword, is looked up.
On the CPU it first offers the arrays to a gate, which does the same in native code.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import combinations, product, starmap
from types import CodeType
from typing import Any

import numpy as np

from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.programs import result_name
from scanfold.runtime import gates, outputs
from scanfold.runtime.arrays import ADDRESS_OF, MEMORY, Like, allocator, is_tensor
from scanfold.runtime.jobs import Runner, entry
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


@dataclass(frozen=True, eq=False)
class _Array:
    """One of the program's arrays: the expressions for the object and for its address, and the first call's object."""

    name: str
    address: str
    item: Any
    like: Like

    @property
    def is_fresh(self) -> bool:
        return self.item is self.like


class _Source:
    """`head` checks all but the arrays, and `lines` follow it. `native` is for the CPU's own code."""

    def __init__(self, native: bool) -> None:
        self.native, self._allocators = native, dict[str, str]()
        self.head: list[str] = []
        self.lines = self.head
        self.namespace: dict[str, Any] = {"MISS": MISS, "MEMORY": MEMORY, "constant_key": constant_key, "gate": None}

    def end_head(self) -> None:
        self.lines = []

    def value(self, value: object) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def local(self, expression: str) -> str:
        name = f"v{len(self.head)}_{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def miss_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return MISS")

    def function(self) -> Thunk:
        exec(_compiled("\n ".join(["def call(args, kwargs, out, watched):", *self.head, *self.lines])), self.namespace)
        function: Thunk = self.namespace["call"]
        return function

    def address(self, name: str, tensor: bool) -> str:
        return f"{name}.data_ptr()" if tensor else ADDRESS_OF.format(name)

    def constant(self, name: str, item: Any) -> None:
        differs = f"constant_key({name}) != {self.value(constant_key(item))}"
        self.miss_if(f"{name} is not {self.value(item)} and {differs}" if type(item) in (bool, int, str) else differs)

    def number(self, name: str, item: float | None) -> None:
        kind = f"type({name}) is not {self.value(type(item))}"
        self.miss_if(kind, *([f"not -2**63 <= {name} < 2**63"] if type(item) is int else []))

    def watch(self, tensors: Collection[Any]) -> None:
        torch, requires_grad = sys.modules["torch"], any(item.requires_grad for item in tensors)
        ordinary = all(type(item) in (torch.Tensor, torch.nn.Parameter) for item in tensors)
        self.miss_if(f"watched and watched({requires_grad})" if ordinary else "watched")

    def tensors(self, named: Mapping[str, Any]) -> None:
        """One call checks the type, dtype, device, layout, flags, shape and strides of all, as for torch.compile."""
        torch, distinct = sys.modules["torch"], dict[int, str]()
        for name, item in named.items():
            if (first := distinct.setdefault(id(item), name)) != name:  # The guard refuses a tensor that comes twice.
                self.miss_if(f"{name} is not {first}")
        items = [named[name] for name in distinct.values()]
        guard = torch._C._dynamo.guards.TensorGuards(*items, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # On a nested tensor, the guard would abort the process.
        nested = " or ".join(f"{name}.is_nested" for name in distinct.values())
        self.lines += ["try:", f" if {nested}: return MISS", "except AttributeError: return MISS"]
        self.miss_if(f"not {self.value(guard.check)}({', '.join(distinct.values())})")

    def array(self, name: str, item: Any) -> str:
        """Gives what the kernel is passed for an argument. It checks a NumPy array."""
        if isinstance(item, int | float):
            return f"int({name})" if isinstance(item, bool) else name
        if not isinstance(item, np.ndarray):
            if item.numel() and not item.untyped_storage().nbytes():
                raise ArgumentError(f"the memory of a tensor of shape {tuple(item.shape)} has been freed")
            address = self.local(self.address(name, tensor=True))
            if item.data_ptr():
                self.miss_if(f"not {address}")
            return address
        dtype, shape, strides = (self.value(fact) for fact in (item.dtype, item.shape, item.strides))
        kind = f"type({name}) is not {self.value(type(item))}"
        other_dtype = f"{name}.dtype is not {dtype} and {name}.dtype != {dtype}"
        self.miss_if(kind, other_dtype, f"{name}.shape != {shape}", f"{name}.strides != {strides}")
        address = self.local(self.address(name, tensor=False))
        if item.size:
            self.miss_if(f"{address} % {item.dtype.alignment}")
        return address

    def overlap(self, first: _Array, second: _Array) -> str:
        """The test of whether two arrays that have a `_reach` may share memory."""
        low, high = map(self.value, _reach(first, second))
        return f"{low} < {second.address} - {first.address} < {high}"

    def fresh(self, result: Like) -> _Array:
        allocate = self.value(allocator(result))
        name = self.local(f"{allocate}()")
        self._allocators[name] = allocate
        return _Array(name, self.local(self.address(name, result.holder == "torch")), result, result)

    def call(self, function: Callable[..., object], *arguments: str) -> str:
        return f"{self.value(function)}({', '.join(arguments)})"

    def finish(self, results: Sequence[_Array], out: Any) -> list[str]:
        """What follows the launch that wrote these. Autograd must learn of the tensors among them."""
        written = [own.name for own in results if is_tensor(own.item)]
        changed = [self.call(sys.modules["torch"]._C._increment_version, f"({name},)") for name in written]
        return [*changed, _returning([own.name for own in results if own.is_fresh], out)]

    def gate(
        self, inputs: Sequence[_Array], results: Sequence[_Array], apart: Sequence[tuple[_Array, _Array]], out: Any
    ) -> gates.Expected | None:
        """Offers a gate the calls in which these pairs are `apart`. `launch` opens it, given what this returns."""
        if not self.native:
            return None
        arrays = [*inputs, *results]
        items = ", ".join(self._allocators.get(own.name, own.name) for own in arrays)
        returning = _returning([f"items[{at}]" for at, own in enumerate(arrays) if own.is_fresh], out)
        self.head.append(f"if gate and enter(id(items := [{items}, gate])): {returning}")
        pairs = [(*map(arrays.index, pair), *_reach(*pair)) for pair in apart]
        return gates.expect([own.item for own in arrays], len(inputs), pairs)

    def launch(self, make: Callable[[], Run], arrays: Sequence[_Array], expected: gates.Expected | None) -> str:
        """Only the way that a call takes is compiled."""
        namespace = self.namespace

        def first(*addresses: int | float) -> None:
            run = namespace[name] = make()
            if expected and isinstance(run, Runner) and not run.borrows:
                namespace.update(enter=entry("enter"), gate=gates.gate(expected, run))
            run(*addresses)

        name = self.value(first)
        return f"{name}({', '.join(own.address for own in arrays)})"


def _returning(fresh: Sequence[str], out: Any) -> str:
    return f"return {', '.join(fresh) or '()' if out is None else 'out'}"


def _reach(first: _Array, second: _Array) -> tuple[int, ...]:
    """The distances from one address to the other between which the arrays meet; nothing if they cannot."""
    (low, high), (other_low, other_high) = first.like.byte_range(), second.like.byte_range()
    apart = low == high or other_low == other_high or first.like.holder == "number"
    return () if apart else (low - other_high, high - other_low)


def _read(
    source: _Source, spec: Spec, values: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any], out: Any
) -> tuple[dict[str, tuple[str, str]], list[tuple[str, Any]]]:
    """Checks a call. Gives the expressions for each argument and for its address, and each array of `out` by name."""
    several = isinstance(out, tuple | list)
    wrong_out = "out is not None" if out is None else f"type(out) is not {source.value(type(out))}"
    wrong_out += f" or len(out) != {len(out)}" if several else ""
    source.miss_if(f"len(args) != {len(args)}", f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs", wrong_out)
    names = {name: f"a{at}" for at, name in zip(range(len(args)), values, strict=False)}
    source.lines.append(f"[{', '.join(names.values())}] = args")
    names |= {name: source.local(f"kwargs.get({source.value(name)}, MISS)") for name in kwargs}
    given = [(source.local(f"out[{at}]" if several else "out"), item) for at, item in enumerate(outputs.listed(out))]
    for _, item in given:
        outputs.usable(item, "`out`")  # Before torch's guard sees it.
    arrays = [(names[name], values[name]) for name in spec.array_names if name in names] + given
    if tensors := {name: item for name, item in arrays if is_tensor(item)}:
        source.watch(tensors.values())
    for name, own in names.items():
        if name not in spec.array_names:
            source.constant(own, values[name])
        elif values[name] is None or isinstance(values[name], int | float):
            source.number(own, values[name])
    source.end_head()
    if tensors:
        source.tensors(tensors)
    # Only a default is kept: an argument must be freed.
    named = {
        name: names.get(name) or source.value(values[name]) for name in spec.array_names if values[name] is not None
    }
    return {name: (own, source.array(own, values[name])) for name, own in named.items()}, given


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
    problem = spec.problem(values)
    source = _Source(native=sets_aside and problem.device == "cpu")
    passed, given = _read(source, spec, values, args, kwargs, out)
    inputs = [_Array(*passed[name], values[name], like) for name, like in problem.arguments.items()]
    if out is None and not spec.updates:
        results = [*map(source.fresh, problem.results.values())]
        launch = source.launch(partial(bind, problem), inputs + results, source.gate(inputs, results, [], out))
        source.lines += [launch, *source.finish(results, out)]
        return source.function()

    # Results that the caller provides are written directly, or computed apart if they overlap an input.
    updated = [(passed[spec.updates][0], values[spec.updates])] if spec.updates else []
    if out is not None and len(updated) + len(given) != len(problem.results):
        raise outputs.wrong_count(spec.name, len(given), len(problem.results) - len(updated))
    written = dict[int, _Array]()
    for (name, item), (position, result) in zip(updated + given, problem.results.items(), strict=False):
        in_place = len(written) < len(updated)
        like = outputs.checked(item, result, in_place)
        address = passed[spec.updates or ""][1] if in_place else source.array(name, item)
        written[position] = _Array(name, address, item, like)
        if isinstance(item, np.ndarray):
            source.miss_if(f"not {name}.flags.writeable")
    apart = [pair for pair in combinations(written.values(), 2) if _reach(*pair)]
    for first, second in apart:
        refusal = source.call(outputs.refuse_shared, first.name, second.name)
        source.lines.append(f"if {source.overlap(first, second)}: {refusal}")
    if not updated:
        results, described = [*written.values()], {**values, **problem.arguments}
        outs, pairs = {at: own.like for at, own in written.items()}, [p for p in product(inputs, results) if _reach(*p)]
        expected = source.gate(inputs, results, apart + pairs, out)
        direct = source.launch(lambda: bind(spec.problem(described, outs)), inputs + results, expected)
        overlaps = " or ".join(starmap(source.overlap, pairs)) or "False"
        source.lines.append(f"if not ({overlaps}): {'; '.join([direct, *source.finish(results, out)])}")
    # The CPU's code copies a result of the usual layout by itself. torch's copy would wake threads that compete.
    aside = [at for at, own in written.items() if source.native and own.like == problem.results[at]]
    found = {at: written[at] if at in aside else source.fresh(result) for at, result in problem.results.items()}
    fills = [source.call(outputs.fill, own.name, found[at].name) for at, own in written.items() if at not in aside]
    expected = source.gate(inputs, [*found.values()], apart, out) if updated and not fills else None
    through = partial(bind, replace(problem, aside=tuple(map(result_name, aside))))
    source.lines += [source.launch(through, [*inputs, *found.values()], expected), *fills]
    source.lines += source.finish([own for at, own in found.items() if at in aside or at not in written], out)
    return source.function()
