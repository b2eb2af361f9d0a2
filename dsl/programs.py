"""Traces a kernel's function into a program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from scanfold.dsl import dtypes
from scanfold.dsl.errors import Line, blaming, spec_error
from scanfold.dsl.ir import Array, Fold, Input, Node, Part, Program, State, Store, const, rewrite, walk
from scanfold.dsl.values import Scope, Value, as_value, tracing


@dataclass(frozen=True)
class Layout:
    """The axes of an array, from the largest stride to the smallest, and the one whose stride is 1."""

    axes: tuple[str, ...]
    unit: str | None


@dataclass(frozen=True)
class Structure:
    """All that a trace depends on, besides the function and its constants. No length is here, but for 0."""

    arguments: tuple[Array, ...]
    results: tuple[Layout, ...]
    axes: tuple[str, ...]
    batch: tuple[str, ...]
    empty: tuple[str, ...]


def result_name(position: int) -> str:
    """No Python parameter can have this name."""
    return f"result.{position}"


def parts(dtype: str) -> tuple[Part, ...]:
    return ("real", "imag") if dtypes.kind(dtype) == "complex" else (None,)


def trace(name: str, line: Line | None, body: Callable[[Mapping[str, Value]], object], structure: Structure) -> Program:
    """Runs `body` on a value for each argument. A result that is None is left out of the program."""
    values = {
        array.name: Value([Input(array, part) for part in parts(array.dtype)], array.dtype, array.role == "scalar")
        for array in structure.arguments
    }
    wide = any(dtypes.component(array.dtype) == "float64" and array.role != "scalar" for array in structure.arguments)
    scope = Scope("float64" if wide else "float32", structure.axes, structure.batch, frozenset(structure.empty))
    arrays, stores = list(structure.arguments), []
    with tracing(scope), blaming(name, line):
        for position, item in enumerate(_results(name, line, body(values), len(structure.results))):
            if item is None:
                continue
            value, layout = as_value(item).settled(), structure.results[position]
            if extra := sorted(value.axes - set(layout.axes)):
                named = ", ".join(dict.fromkeys("..." if axis in structure.batch else axis for axis in extra))
                problem = f"result {position + 1} of `{name}` varies along `{named}`, which its signature lacks"
                raise spec_error(problem, "Reduce over that axis, or add it to the result in the signature.", line)
            arrays.append(Array(result_name(position), value.dtype, layout.axes, layout.unit, "result"))
            stores += [Store(arrays[-1], *pair) for pair in zip(value.nodes, parts(value.dtype), strict=True)]
    if any(isinstance(node, Input) and node.array not in arrays for node in walk(store.value for store in stores)):
        fix = "Do not keep traced values in a global or a cache; pass the array as an argument."
        raise spec_error(f"`{name}` uses a traced value from another kernel or call", fix, line)
    proofs = tuple(dict.fromkeys(scope.proofs))
    program = Program(name, tuple(arrays), tuple(stores), tuple(scope.conditions), proofs, scope.orders_batch)
    return _without_empty_axes(program, scope.empty)


def _results(name: str, line: Line | None, returned: object, expected: int) -> Sequence[object]:
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    if all(item is None for item in items):
        raise spec_error(f"`{name}` returns nothing", "Return a value for each result in the signature.", line)
    if len(items) != expected:
        problem = f"`{name}` returns {len(items)} values, but its signature has {expected} after `->`"
        raise spec_error(problem, "Return one value for each, unpacking a state into its fields.", line)
    return items


def _without_empty_axes(program: Program, empty: frozenset[str]) -> Program:
    """A fold over an empty axis gives its initial state, and an empty result needs no store."""

    def rule(node: Node) -> Node:
        if isinstance(node, State) and node.view == "final" and node.fold.axis in empty:
            return node.fold.initial[node.field]
        if isinstance(node, Fold):  # A field with an empty axis feeds only others that have it.
            return node.rebuild([const(0, arg.dtype) if arg.axes & empty - {node.axis} else arg for arg in node.args])
        return node

    kept = [store for store in program.stores if not empty.intersection(store.array.axes)]
    values = rewrite([store.value for store in kept], rule)
    return replace(program, stores=tuple(replace(s, value=value) for s, value in zip(kept, values, strict=True)))
