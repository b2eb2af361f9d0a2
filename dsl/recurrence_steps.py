"""A loop's body as the user declared it, and its tracing: the shape and the types of its state."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from scanfold.dsl import dtypes
from scanfold.dsl.declarations import Declaration, FieldType, convert, declare, flatten, variables
from scanfold.dsl.errors import Line, SpecError, blaming, definition_line, spec_error
from scanfold.dsl.ir import Node, Operand
from scanfold.dsl.values import Value, as_value, common_type, current_scope, default_dtype

_LONGEST_GUESS = 16
_SHAPE_FIX = (
    "A step takes the state and returns the next one, of the same shape. To state that shape, pass `initial`, or "
    "declare it: @sf.recurrence(fields=(float, float)), or fields=YourNamedTuple."
)
_ANY_KIND = bool  # Whatever the data is, it is at least this.


@dataclass(frozen=True)
class Traced:
    """One step, from `variables` to `results`: one node for each real field."""

    shape: Declaration
    types: tuple[FieldType, ...]
    variables: tuple[Node, ...]
    results: tuple[Node, ...]
    initial: tuple[Node, ...]

    @property
    def names(self) -> list[str]:
        """For each real field, the user's."""
        pairs = zip(self.shape.names, variables("state", self.types), strict=True)
        return [name for name, value in pairs for _ in value.nodes]


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable[..., Any]
    line: Line | None
    fields: object

    def trace(self, inputs: Sequence[object], initial: object) -> Traced:
        """Where nothing states the shape of the state, it is the first that the step takes and gives back."""
        try:
            inspect.signature(self.function).bind(None, *inputs)
        except TypeError as error:
            fix = "Pass `scan` one value for each parameter of the step after the state."
            raise spec_error(f"`{self.name}` cannot take a state and {len(inputs)} inputs: {error}", fix) from None
        errors: list[SpecError] = []
        for shape in self._shapes(initial):
            try:
                return self._traced(shape, inputs, initial)
            except SpecError as error:
                errors.append(error)
        # The error of a wrong guess says nothing. One that came of no guess, or of the right one, does.
        telling = (error for error in errors if not any(words in str(error) for words in (_SHAPE_FIX, "unpacked")))
        raise next(telling, errors[len(errors) > 1])

    def trace_alone(self) -> Traced:
        """With no data: the inputs are reals, but for the fewest that must be flags or integers."""
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) and p.default is p.empty]
        first: SpecError | None = None
        for kinds in _input_kinds(len(positional)):
            try:
                return self.trace([Value([Operand("given", at, kind)], kind) for at, kind in enumerate(kinds)], None)
            except SpecError as error:
                first = first or error
                if "needs integers or flags" not in str(error):
                    raise
        assert first is not None
        raise first

    def _shapes(self, initial: object) -> Iterator[Declaration]:
        fields = self.fields
        if isinstance(fields, type) and hasattr(fields, "_fields"):
            fields = fields(*[_ANY_KIND] * len(fields._fields))
        kind = _ANY_KIND if fields is None else fields
        guesses: list[object]
        if isinstance(fields, tuple | list):
            guesses = [fields]
        elif isinstance(initial, tuple | list):
            kinds = [kind] * len(initial)
            guesses = [type(initial)(*kinds) if hasattr(initial, "_fields") else kinds]
        else:
            guesses = [kind, *([kind] * count for count in (*range(2, _LONGEST_GUESS + 1), 1))]
        return (declare(self.function, None, guess, None) for guess in guesses)

    def _traced(self, shape: Declaration, inputs: Sequence[object], initial: object) -> Traced:
        count = len(shape.declared)
        start = initial if isinstance(initial, tuple | list) else [False if initial is None else initial] * count
        values = self._fields_of(start, count, "`initial` has", None)
        types = [_holding(declared, [value]) for declared, value in zip(shape.declared, values, strict=True)]
        scope = current_scope()
        operations = scope.operations
        while True:
            scope.operations = operations  # Only the last trace counts towards the kernel's limit.
            state = variables("state", types)
            with blaming(self.name, self.line, _SHAPE_FIX):
                returned = self.function(shape.pack(state), *inputs)
            if returned is None:
                raise spec_error(f"`{self.name}` returns nothing", "Return the next state.", self.line)
            results = self._fields_of(returned, count, "it returns", self.line)
            wider = [_holding(*parts) for parts in zip(shape.declared, zip(state, results, strict=True), strict=True)]
            if wider == types:
                return Traced(shape, tuple(types), flatten(state), convert(results, types), convert(values, types))
            types = wider

    def _fields_of(self, state: object, count: int, what: str, line: Line | None) -> list[Value]:
        items = list(state) if isinstance(state, tuple | list) else [state]
        if len(items) != count:
            raise spec_error(
                f"the state of `{self.name}` has length {count}, but {what} {len(items)}", _SHAPE_FIX, line
            )
        return [as_value(item) for item in items]


def declare_step(function: Callable[..., Any], fields: object) -> Step:
    if not callable(function):
        raise spec_error(f"a recurrence is a function of a state and inputs, not a {type(function).__name__}")
    name = getattr(function, "__name__", "step").replace("<lambda>", "step")
    return Step(name, function, definition_line(function), fields)


def _holding(declared: str, values: Sequence[Value]) -> FieldType:
    """The narrowest type of a field that takes these values. Integers are int64, unless they are declared to wrap."""
    if declared in dtypes.DTYPES and declared != "bool":
        values = [*values, as_value(0).to(declared)]
    dtype, weak = common_type(values, "bool" if declared in dtypes.DTYPES else dtypes.kind(declared))
    if declared in dtypes.INTEGERS and dtypes.kind(dtype) == "int":
        return declared, False
    if dtypes.kind(dtype) == "int" and dtype != "uint64":
        return "int64", False
    return (default_dtype(dtypes.kind(dtype)) if weak else dtype), weak


def _input_kinds(count: int) -> Iterator[list[str]]:
    for changed in sorted({*range(min(count, 2) + 1), count}):
        for places in combinations(range(count), changed):
            for kinds in product(("bool", "int64"), repeat=changed if changed < 3 else 1):
                chosen = dict(zip(places, kinds * changed, strict=False))
                yield [chosen.get(at, "float64") for at in range(count)]
