"""Gathers a kernel's whole module: the schedule compiled, the tuned ones, empty axes, and its description."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from scanfold.codegen.shipping.interface import Interface
from scanfold.codegen.shipping.launcher import Variant
from scanfold.codegen.shipping.modules import Module, interface_of, lowered
from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.programs import result_name, trace
from scanfold.runtime.specs import Problem, Spec
from scanfold.schedules import records
from scanfold.schedules.choice import Choices
from scanfold.schedules.steps import Solution

_LONG = 1 << 16  # A size that no plan compiles in.


def assemble(
    spec: Spec, values: Mapping[str, Any], problem: Problem, solution: Solution, tuned: bool, name: str | None = None
) -> Module:
    """A module that is right at every size. Unless `tuned`, the solution's schedule was given and is the only one."""
    titles = [f"new_{spec.updates}"] if spec.updates else [twin and f"grad_{twin}" for twin in spec.mirrors]
    # C callers list the sizes by position, so their order is the signature's, whichever sizes were compiled with.
    declared = {axis: problem.sizes[axis] for axis in problem.binding.structure.axes if axis in problem.sizes}
    interface = replace(
        interface_of(solution, {**declared, **problem.sizes}, name, _constants(spec, values)),
        titles={result_name(position): title for position, title in enumerate(titles) if title},
    )
    found = records.lookup(Choices(solution.program, problem.sizes, solution.target)) if tuned else None
    origin = _origin(found[0]) if found else "the cost model's choice" if tuned else "given"
    variants = [Variant(solution, lowered(solution, any_size=True), problem.sizes, origin)]
    variants += _tuned_variants(interface, solution) if tuned else []
    variants += _empty_variants(spec, values, problem, interface, solution)
    return Module(interface, tuple(variants), _description(spec, values, solution))


def _constants(spec: Spec, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in spec.array_names and value is not None}


def _origin(record: records.Record) -> str:
    return f"timed on {record.device}" if record.measured else "ranked by the cost model, not timed"


def _tuned_variants(interface: Interface, solution: Solution) -> Iterator[Variant]:
    """One for each stored bucket that the interface can express, besides the solution's own."""
    own = records.bucket_of(Choices(solution.program, interface.sizes, solution.target))
    for bucket in records.buckets(solution.program, solution.target):
        if (
            bucket != own
            and bucket.keys() == own.keys()
            and all(own[a] == bucket[a] for a in interface.fixed & set(own))
        ):
            sizes = interface.sizes | {axis: bucket[axis] for axis in interface.axes}
            choices = Choices(solution.program, sizes, solution.target)
            if found := records.lookup(choices):
                other = choices.solve(found[1])
                yield Variant(other, lowered(other), sizes, _origin(found[0]))


def _empty_variants(
    spec: Spec, values: Mapping[str, Any], problem: Problem, interface: Interface, solution: Solution
) -> Iterator[Variant]:
    """A result that lacks an empty axis, such as a sum over it, still has values, and another program gives them."""
    structure, results = problem.binding.structure, [array for array in interface.arrays if array.role == "result"]
    for count in range(1, len(interface.axes) + 1):
        for empty in map(frozenset, combinations(interface.axes, count)):
            if all(empty.intersection(array.axes) or set(structure.empty) & set(array.axes) for array in results):
                continue
            emptied = replace(structure, empty=tuple(sorted({*structure.empty, *empty})))
            with suppress(ArgumentError):  # An operator with no identity has no result, and the launcher says so.
                program = trace(
                    spec.name,
                    spec.line,
                    lambda traced: spec.call_function(spec.function, {**values, **traced}),
                    emptied,
                )
                sizes = interface.sizes | {axis: 0 if axis in empty else _LONG for axis in interface.axes}
                other = Choices(program, sizes, solution.target).solve()
                yield Variant(other, lowered(other, any_size=True), sizes, "empty axes", empty)


def _description(spec: Spec, values: Mapping[str, Any], solution: Solution) -> str:
    text = "\n".join(
        filter(None, (f"{spec.name}({', '.join(spec.parameters.parameters)})", inspect.getdoc(spec.function)))
    )
    if not hasattr(spec.function, "__signature__"):  # A derived spec, such as a backward, has no text of its own.
        with suppress(OSError, TypeError):
            text = textwrap.dedent(inspect.getsource(spec.function)).rstrip()
    signature = f': "{spec.signature}"' if isinstance(spec.signature, str) else ""
    plain = {name: value for name, value in _constants(spec, values).items() if isinstance(value, int | float | str)}
    proofs = (f"  {line}" for line in _proof_lines(solution))
    paragraphs = (
        f"Spec{f' ({spec.line})' if spec.line else ''}{signature}\n\n{textwrap.indent(text, '    ')}",
        f"Constants: {', '.join(f'{name}={value!r}' for name, value in plain.items())}" if plain else "",
        "\n".join(("Proofs:", *proofs)),
    )
    return "\n\n".join(filter(None, paragraphs))


def _proof_lines(solution: Solution) -> list[str]:
    lines = [
        f"`{name}` is {'proved' if status == 'proved' else 'ASSUMED, not proved, to be'} associative"
        + (", and commutative." if commutative else "; its order is kept.")
        for name, status, commutative in solution.program.proofs
    ]
    return lines or ["It uses only built-in reductions."]
