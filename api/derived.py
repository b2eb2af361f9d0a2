"""Makes a spec from another, by tracing that one's function and working on its nodes."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from scanfold.dsl.ir import Node
from scanfold.dsl.signatures import BATCH, Pattern, spell
from scanfold.dsl.terms import is_batch
from scanfold.dsl.values import Value, as_value, current_scope
from scanfold.runtime.specs import Spec

# Takes the new arguments, the original's arguments by name, and its results; gives the new results.
Body = Callable[[Sequence[Any], Mapping[str, Any], list[Value | None]], Sequence[Value | None]]


def derived_spec(
    spec: Spec,
    name: str,
    leading: Mapping[str, Pattern],
    arguments: Sequence[Pattern],
    results: Sequence[Pattern],
    body: Body,
    mirrors: Sequence[str] = (),
    sliced: str = "",
) -> Spec:
    """Its parameters are the `leading` arrays, and then those of `spec`, whose axes are `arguments`.

    The arrays hold only a slice of the axis `sliced`, so it is not taken as empty where they have none of it.
    """
    own = spec.parameters.parameters
    first = next(iter(own.values())).kind
    kind = min(first, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    added = [inspect.Parameter(_unused(parameter, own), kind) for parameter in leading]

    def function(*args: Any, **kwargs: Any) -> Sequence[Value | None]:
        scope = current_scope()
        values = spec.parameters.bind(*args[len(added) :], **kwargs).arguments
        arrays = [value for value in values.values() if isinstance(value, Value) and not value.weak]
        if all(value.nodes[0].dtype != "float64" for value in arrays):
            scope.default_float = "float32"  # The new arguments have no say in it.
        empty, scope.empty = scope.empty, scope.empty - {sliced}
        returned = spec.call_function(spec.function, values)
        scope.empty = empty
        items = returned if isinstance(returned, tuple | list) else [returned]
        return body(args[: len(added)], values, [None if item is None else as_value(item).settled() for item in items])

    function.__signature__ = inspect.Signature([*added, *own.values()])  # type: ignore[attr-defined]
    sides = (", ".join(map(spell, side)) for side in ((*leading.values(), *arguments), results))
    twins = (*mirrors, *[""] * (len(results) - len(mirrors))) if mirrors else ()
    return Spec(name, function, " -> ".join(sides), spec.line, spec.constants, spec.axis, mirrors=twins)


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def pattern_of(axes: Iterable[str]) -> Pattern:
    """For a value with these axes, which has the whole batch or none of it."""
    return tuple(
        dict.fromkeys(BATCH if is_batch(a) else (a,) for a in sorted(axes, key=lambda a: (not is_batch(a), a)))
    )


def axes_of_pattern(pattern: Pattern) -> frozenset[str]:
    """In the kernel that is being traced."""
    return frozenset(axis for axes in pattern for axis in (current_scope().batch if axes == BATCH else axes))


def value_of(node: Node) -> Value:
    return Value([node], node.dtype)


def result_nodes(results: Iterable[Value | None]) -> list[Node]:
    return [node for result in results if result is not None for node in result.nodes]
