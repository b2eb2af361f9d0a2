"""An operator as the user declared it, and its tracing for the types of the data that it meets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scanfold.dsl import dtypes
from scanfold.dsl.claims import Claim, Field
from scanfold.dsl.errors import ArgumentError, Line, SpecError, blaming, definition_line, spec_error
from scanfold.dsl.ir import Const, Index, Input, Node, Number, Size, is_map, operands, walk
from scanfold.dsl.reference import function_of
from scanfold.dsl.values import Scope, Value, as_value, common_type, current_scope, default_dtype, holding, tracing

MAX_FIELDS = 64
FieldType = tuple[str, bool]  # A dtype, and whether it is weak.
_PYTHON_KINDS: dict[object, dtypes.Kind] = {bool: "bool", int: "int", float: "float", complex: "complex"}


@dataclass(frozen=True)
class Declaration:
    """`declared` holds a kind ("float") or a dtype ("int8") for each field; `pack` shapes values into a state."""

    name: str
    function: Callable[[Any, Any], Any]
    line: Line | None
    declared: tuple[str, ...]
    names: tuple[str, ...]
    identity: tuple[Value, ...] | None
    invariant: Callable[[Any], Any] | None
    pack: Callable[[Sequence[Value]], Any]

    def unpack(self, state: object, what: str, line: Line | None = None) -> list[Value]:
        """The fields of something that should be shaped like a state."""
        items = list(state) if isinstance(state, tuple | list) else [state]
        if len(items) != len(self.declared):
            fix = "The state is shaped like the identity, else like `fields`; with neither it is one value."
            problem = f"the state of `{self.name}` has {_count(len(self.declared))}, but {what} {_count(len(items))}"
            raise spec_error(problem, fix, line)
        return [as_value(item) for item in items]

    def types_for(self, *states: Sequence[Value]) -> tuple[FieldType, ...]:
        """The narrowest field types that hold these states and that the merge keeps."""
        types = [_first_type(declared, [state[at] for state in states]) for at, declared in enumerate(self.declared)]
        for at, (dtype, weak) in enumerate(types):
            if self.declared[at] not in dtypes.INTEGERS:
                types[at] = holding(dtype, [state[at] for state in (*states, self.identity) if state]), weak
        while True:
            results = self.trace(types)
            wider = [_settle(*common_type(pair)) for pair in zip(variables("left", types), results, strict=True)]
            for at in _counted_into_floats(types, results):
                if self.declared[at] == "float" and dtypes.kind(wider[at][0]) == "int":
                    wider[at] = "float64" if wider[at][0] == "uint64" else "int64", False
            if wider == types:
                return tuple(types)
            types = wider

    def trace(self, types: Sequence[FieldType]) -> list[Value]:
        """The merge as written, on operands of these types."""
        fix = f"The state of `{self.name}` has {_count(len(types))}: it is shaped like the identity, else `fields`."
        with tracing(Scope(current_scope().default_float)), blaming(self.name, self.line, fix):
            merged = self.function(self.pack(variables("left", types)), self.pack(variables("right", types)))
            if merged is None:
                raise spec_error(f"`{self.name}` returns nothing", "Return the merged state.", self.line)
            results = self.unpack(merged, "it returns", self.line)
        if any(isinstance(node, Input | Index | Size) for node in walk(flatten(results))):
            problem = f"`{self.name}` uses a value of the kernel that is not in its state"
            raise spec_error(problem, "Pass that value as a field of the elements.", self.line)
        return results

    def results(self, types: Sequence[FieldType]) -> tuple[Node, ...]:
        return convert(self.trace(types), types)

    def holds(self, state: Sequence[Value]) -> Node | None:
        """The invariant on a state."""
        if self.invariant is None:
            return None
        line = definition_line(self.invariant)
        with blaming(f"the invariant of {self.name}", line):
            condition = as_value(self.invariant(self.pack(state)))
        if condition.dtype != "bool":
            raise spec_error(f"the invariant of `{self.name}` is not a condition", "Compare, with & | ~.", line)
        return condition.nodes[0]

    def identity_for(self, types: Sequence[FieldType]) -> tuple[Number, ...] | None:
        """One number for each real field."""
        if self.identity is None:
            return None
        numbers: list[Number] = []
        for value, (dtype, _) in zip(self.identity, types, strict=True):
            parts = (value.real, value.imag) if dtypes.kind(dtype) == "complex" else (value.real,)
            numbers += map(number_of, flatten(parts))
        return tuple(numbers)

    def claim(self, types: Sequence[FieldType] | None = None) -> Claim:
        """What must be proved to use the operator on these types, by default the declared ones."""
        with tracing(Scope("float64")):
            start = [
                _proved_as(declared, dtypes.kind(types[at][0] if types else declared), types[at][0] if types else None)
                for at, declared in enumerate(self.declared)
            ]
            exact = self.types_for(variables("left", [(dtype, False) for dtype in start]))
            state = variables("left", exact)
            places = iter(range(2 * len(exact)))
            fields = tuple(
                Field(name, tuple(next(places) for _ in value.nodes))
                for name, value in zip(self.names, state, strict=True)
            )
            wrapping = tuple(
                field.parts[0]
                for field, declared, value in zip(fields, self.declared, state, strict=True)
                if declared in dtypes.INTEGERS and value.kind == "int"
            )
            real_types = tuple(node.dtype for node in flatten(state))
            results, identity = self.results(exact), self.identity_for(exact)
            return Claim(self.name, real_types, wrapping, fields, results, identity, self.holds(state), self.line)


def declare(
    function: Callable[[Any, Any], Any], identity: object, fields: object, invariant: Callable[[Any], Any] | None
) -> Declaration:
    if not callable(function):
        raise spec_error(f"an operator is a function of two states, not a {type(function).__name__}")
    line, name = definition_line(function), getattr(function, "__name__", "<lambda>")
    name = "operator" if name == "<lambda>" else name
    shape = identity if identity is not None else fields
    several = isinstance(shape, tuple | list)
    count = len(shape) if isinstance(shape, tuple | list) else 1
    if not 1 <= count <= MAX_FIELDS:
        raise spec_error(f"`{name}` has {count:,} fields; a state has from 1 to {MAX_FIELDS}", "", line)
    kinds = list(fields) if isinstance(fields, tuple | list) else [float if fields is None else fields] * count
    if len(kinds) != count:
        raise spec_error(f"the identity of `{name}` has {_count(count)}, but `fields` names {len(kinds)}", "", line)
    try:
        declared = tuple(_PYTHON_KINDS.get(kind) or dtypes.name_of(kind) for kind in kinds)
        numbers = None if identity is None else identity if isinstance(identity, tuple | list) else [identity]
        values = None if numbers is None else tuple(as_value(number) for number in numbers)
    except (ArgumentError, SpecError, TypeError):
        fix = "The identity is a number or a flat tuple of numbers; each field is float, int, bool, complex or a dtype."
        raise spec_error(f"`{name}` has identity={identity!r} and fields={fields!r}", fix, line) from None
    for value, kind in zip(values or (), declared, strict=False):
        number = number_of(value.nodes[0])
        if kind in ("bool", "int", *dtypes.INTEGERS) and math.isfinite(number) and number % 1:
            raise spec_error(
                f"the identity of `{name}` has {number} in a field of kind {kind}", "Declare it float.", line
            )
    named = next((type(item) for item in (identity, fields) if hasattr(item, "_fields")), None)
    names = tuple(getattr(named, "_fields", [str(at) for at in range(count)]))

    def pack(state: Sequence[Value]) -> Any:
        return named(*state) if named else tuple(state) if several else state[0]

    return Declaration(name, function, line, declared, names, values, invariant, pack)


def variables(side: str, types: Sequence[FieldType]) -> list[Value]:
    """A state of operands."""
    widths = [2 if dtypes.kind(dtype) == "complex" else 1 for dtype, _ in types]
    real = [dtypes.computed_in(dtype) for (dtype, _), width in zip(types, widths, strict=True) for _ in range(width)]
    return regroup(operands(side, real), types)


def regroup(nodes: Sequence[Node], types: Sequence[FieldType]) -> list[Value]:
    """Real fields as the user's fields. Any that the compiler added at the end are left out."""
    rest = iter(nodes)
    return [
        Value([next(rest) for _ in range(2 if dtypes.kind(dtype) == "complex" else 1)], dtype, is_weak)
        for dtype, is_weak in types
    ]


def flatten(values: Sequence[Value]) -> tuple[Node, ...]:
    return tuple(node for value in values for node in value.nodes)


def number_of(node: Node) -> Number:
    """The value of a node that is made of constants alone."""
    return node.value if isinstance(node, Const) else function_of([node], [])()[0].item()


def convert(values: Sequence[Value], types: Sequence[FieldType]) -> tuple[Node, ...]:
    return flatten([value.to(dtype) for value, (dtype, _) in zip(values, types, strict=True)])


def _count(fields: int) -> str:
    return "1 field" if fields == 1 else f"{fields} fields"


def _settle(dtype: str, weak: bool) -> FieldType:
    return (default_dtype(dtypes.kind(dtype)) if weak else dtype), weak


def _counted_into_floats(types: Sequence[FieldType], results: Sequence[Value]) -> list[int]:
    """The fields whose integer arithmetic feeds a float, as in exp(m1 - m). There a wrapped value is never meant."""
    floats = flatten([result for result in results if result.kind in ("float", "complex")])
    sums = (
        node for node in walk(floats) if is_map(node, "add", "sub", "mul", "neg") and dtypes.kind(node.dtype) == "int"
    )
    read = set(walk(sums))
    sides = zip(variables("left", types), variables("right", types), strict=True)
    return [at for at, both in enumerate(sides) if not read.isdisjoint(flatten(both))]


def _first_type(declared: str, values: Sequence[Value]) -> FieldType:
    """Data keeps its own kind. Python numbers, and integers that must not wrap, take the declared one."""
    if declared in dtypes.DTYPES and declared != "bool":
        return common_type([*values, as_value(0).to(declared)])[0], False
    dtype, weak = common_type(values)
    if all(value.weak and not value.axes for value in values):
        return _settle(common_type(values, dtypes.kind(declared))[0] if declared != "bool" else "bool", True)
    if declared == "int" and dtypes.kind(dtype) in ("bool", "int") and dtype != "uint64":
        return "int64", False
    return _settle(dtype, weak)


def _proved_as(declared: str, kind: dtypes.Kind, dtype: str | None) -> str:
    """Floats of any width share a proof, and so do integers that are not declared to wrap."""
    if kind == "int" and declared in dtypes.INTEGERS:
        return dtype or declared
    return default_dtype(kind)
