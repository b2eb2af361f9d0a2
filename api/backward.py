"""A kernel's backward as a spec of its own, which is planned, tuned, simulated and emitted like any other."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from scanfold.derived import axes_of_pattern, derived_spec, pattern_of, result_nodes, value_of
from scanfold.dsl import dtypes, savings
from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.gradients import Seed, gradients
from scanfold.dsl.ir import Input, Node, substitute, walk
from scanfold.dsl.programs import result_name
from scanfold.dsl.signatures import Pattern, Signature
from scanfold.dsl.values import Value, current_scope
from scanfold.runtime.arrays import Like, describe
from scanfold.runtime.specs import Spec


@dataclass(frozen=True, eq=False)
class Derivative:
    """
    forward:   gives *outputs*: the kernel's `count` results, an updated argument's among them, and then some states.
    backward:  takes a cotangent or None for each of the `seeded` outputs, the `kept` outputs, and the kernel's own
               arguments. It gives the gradients of the arguments that its `mirrors` names.
    reads:     the arguments whose data it needs. Any array of the same shape and dtype serves for another.
    """

    forward: Spec
    backward: Spec
    count: int
    seeded: tuple[int, ...]
    kept: tuple[int, ...]
    reads: frozenset[str]


def is_differentiable(dtype: str) -> bool:
    return dtypes.kind(dtype) in ("float", "complex")


def differentiate(spec: Spec, values: Mapping[str, Any], wanted: Collection[str], saving: bool = True) -> Derivative:
    """For calls like the one with these gathered values. Without `saving`, the backward recomputes all it needs."""
    problem, signature = spec.problem(values), spec.signature_for(values)
    program, names = problem.program, tuple(name for name in spec.array_names if name in wanted)
    saved = _chosen(program, names) if saving and not problem.binding.structure.empty else savings.nothing(program)
    finals = savings.final_states(store.value for store in program.stores)
    outputs = [_Output(at, signature.results[at], result.dtype) for at, result in problem.results.items()]
    for position, place in enumerate(saved.states, len(signature.results)):
        outputs.append(_Output(position, pattern_of(finals[place].axes), finals[place].dtype))
    return _derivative(spec, signature, names, saved, tuple(outputs))


def backward_call(spec: Spec, values: Mapping[str, Any], saving: bool = True) -> tuple[Spec, dict[str, Any]]:
    """The backward of a call, and its gathered values with each array as a `Like`.

    It is for the tensors that require grad, or if there are none for all float arrays. With `saving` it is the
    program that autograd runs, and without it takes only cotangents and the kernel's arguments.
    """
    arrays = {name: item for name, item in spec.problem(values).arguments.items() if item.holder != "number"}
    wanted = [name for name in arrays if getattr(values[name], "requires_grad", False)]
    wanted = wanted or [name for name, item in arrays.items() if is_differentiable(item.dtype)]
    derivative = differentiate(spec, values, wanted, saving)
    if not wanted or not derivative.seeded:
        raise ArgumentError(f"`{spec.name}` has no backward here: it needs a float array and a float result")
    outputs = list(derivative.forward.problem(values).results.values())
    leading = [outputs[at] if at < derivative.count else None for at in derivative.seeded]
    leading += [outputs[at] for at in derivative.kept]
    given = {name: item if name in derivative.reads else _unread(item) for name, item in arrays.items()}
    backward = derivative.backward
    return backward, {**dict(zip(backward.array_names, leading, strict=False)), **values, **given}


def _unread(item: Like) -> Like:
    return replace(describe(item), strides=(0,) * item.ndim)


@dataclass(frozen=True)
class _Output:
    position: int
    pattern: Pattern
    dtype: str


_chosen = lru_cache(256)(savings.choose)


@lru_cache(256)
def _derivative(
    spec: Spec, signature: Signature, wanted: tuple[str, ...], saved: savings.Savings, outputs: tuple[_Output, ...]
) -> Derivative:
    count = len(outputs) - len(saved.states)
    seeded = [output for output in outputs[:count] if is_differentiable(output.dtype)]
    seeded += [outputs[count + saved.states.index(place)] for place in saved.sloped]
    kept = [output for at, output in enumerate(outputs) if at >= count or result_name(output.position) in saved.results]

    def with_states(leading: Sequence[Any], values: Mapping[str, Any], results: list[Value | None]) -> list[Any]:
        finals = savings.final_states(result_nodes(results))
        return [*results, *(value_of(finals[place]) for place in saved.states)]

    def pulled_back(leading: Sequence[Any], values: Mapping[str, Any], results: list[Value | None]) -> list[Value]:
        traced = with_states(leading, values, results)
        seeds = [
            Seed(node, part, _axes(spec, values, output))
            for output, cotangent in zip(seeded, leading, strict=False)
            if cotangent is not None
            for node, part in zip(traced[output.position].nodes, cotangent.to(output.dtype).nodes, strict=True)
        ]
        pairs = zip(kept, leading[len(seeded) :], strict=True)
        known = {traced[output.position].nodes[0]: value.nodes[0] for output, value in pairs}
        inputs = result_nodes(values[name] for name in wanted)
        found = substitute(gradients(seeds, inputs, current_scope().empty, known), known)
        _check_reads(spec, found, saved.reads)
        parts = iter(found)
        return [Value([next(parts) for _ in values[name].nodes], values[name].dtype) for name in wanted]

    forward = spec
    if saved.states or spec.updates:
        results = (*signature.results, *(output.pattern for output in outputs[count:]))
        forward = derived_spec(spec, spec.name, {}, signature.arguments, results, with_states, spec.mirrors)
    leading = {f"grad_result{output.position}": output.pattern for output in seeded}
    leading |= {f"result{output.position}": output.pattern for output in kept}
    patterns = [signature.arguments[spec.array_names.index(name)] for name in wanted]
    backward = derived_spec(spec, f"{spec.name}_backward", leading, signature.arguments, patterns, pulled_back, wanted)
    places = (tuple(map(outputs.index, some)) for some in (seeded, kept))
    return Derivative(forward, backward, count, next(places), next(places), saved.reads)


def _axes(spec: Spec, values: Mapping[str, Any], output: _Output) -> frozenset[str]:
    twin = spec.mirrors[output.position] if output.position < len(spec.mirrors) else ""
    return frozenset(values[twin].axes) if twin else axes_of_pattern(output.pattern)


def _check_reads(spec: Spec, roots: Sequence[Node], reads: Collection[str]) -> None:
    read = {node.array.name for node in walk(roots) if isinstance(node, Input) and node.array.role != "scalar"}
    for name in sorted(read.intersection(spec.array_names).difference(reads)):
        problem = f"this derivative of `{spec.name}` needs `{name}`, which its forward did not keep"
        raise ArgumentError(f"{problem}. Split the kernel in two")
