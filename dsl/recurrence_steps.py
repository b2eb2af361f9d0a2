"""A loop's body as the user declared it, and its tracing: the shape and the types of its state."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from scanfold.dsl import dtypes
from scanfold.dsl.declarations import Declaration, FieldType, convert, declare, flatten, variables
from scanfold.dsl.errors import Line, SpecError, blaming, definition_line, spec_error
from scanfold.dsl.ir import Node, Operand, is_const
from scanfold.dsl.values import Value, as_value, common_type, current_scope, default_dtype

_LONGEST_GUESS = 16
_SHAPE_FIX = (
    "A step takes the state and returns the next one, of the same shape. To state that shape, pass `initial`, or "
    "declare it: @sf.recurrence(fields=(float, float)), or fields=YourNamedTuple."
)
_LENGTH_FAULTS = ("unpack", "has length", "has no len()", "zip() argument")
_depth = ContextVar("depth", default=0)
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
        except (TypeError, ValueError) as error:
            fix = "Pass `scan` one value for each parameter of the step after the state."
            raise spec_error(f"`{self.name}` cannot take a state and {len(inputs)} inputs: {error}", fix) from None
        if (stated := self._stated_shape(initial)) is not None:
            return self._traced(stated, inputs, initial)
        kind = _ANY_KIND if self.fields is None else self.fields
        fits: list[Traced] = []
        for guess in (kind, *([kind] * count for count in range(1, _LONGEST_GUESS + 1))):
            try:
                fits.append(self._traced(guess, inputs, initial))
            except SpecError as error:
                if not _is_about_length(error):
                    raise
                if fits:
                    break
            if fits and (guess is kind or len(fits) > 1):
                break
        if len(fits) != 1:
            problem = (
                "takes a state of more than one length" if fits else "does not return a state like the one it takes"
            )
            raise spec_error(f"`{self.name}` {problem}", _SHAPE_FIX, self.line)
        return fits[0]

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

    def _stated_shape(self, initial: object) -> object:
        """As `fields` is given for an operator."""
        if isinstance(self.fields, type) and hasattr(self.fields, "_fields"):
            return self.fields(*[_ANY_KIND] * len(self.fields._fields))
        if isinstance(self.fields, tuple | list):
            return self.fields
        if not isinstance(initial, tuple | list):
            return None
        kinds = [_ANY_KIND if self.fields is None else self.fields] * len(initial)
        return initial._make(kinds) if hasattr(initial, "_make") else kinds

    def _traced(self, fields: object, inputs: Sequence[object], initial: object) -> Traced:
        shape = declare(self.function, None, fields, None)
        count = len(shape.declared)
        start = initial if isinstance(initial, tuple | list) else [False if initial is None else initial] * count
        values = self._fields_of(start, count, "`initial` has", None)
        types = [_holding(declared, [value]) for declared, value in zip(shape.declared, values, strict=True)]
        scope = current_scope()
        operations = scope.operations
        while True:
            scope.operations = operations  # Only the last trace counts towards the kernel's limit.
            with _own_side() as side, blaming(self.name, self.line, _SHAPE_FIX):
                state = variables(side, types)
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


@contextmanager
def _own_side() -> Iterator[str]:
    """A step may scan with another recurrence, whose state must not be taken for its own."""
    token = _depth.set(_depth.get() + 1)
    try:
        yield f"state{_depth.get()}"
    finally:
        _depth.reset(token)


def _is_about_length(error: SpecError) -> bool:
    """Whether a step may have failed only because its state had the wrong length."""
    headline = str(error).partition("\n")[0]
    return isinstance(error.__cause__, IndexError) or any(words in headline for words in _LENGTH_FAULTS)


def declare_step(function: Callable[..., Any], fields: object) -> Step:
    if not callable(function):
        raise spec_error(f"a recurrence is a function of a state and inputs, not a {type(function).__name__}")
    name = getattr(function, "__name__", "step").replace("<lambda>", "step")
    return Step(name, function, definition_line(function), fields)


def _holding(declared: str, values: Sequence[Value]) -> FieldType:
    """The narrowest type of a field that takes these values. Integers are int64, unless they are declared to wrap."""
    if declared in dtypes.DTYPES and declared != "bool":
        values = [*values, as_value(0).to(declared)]
    if dtypes.kind(declared) == "int":  # An infinity stands for the type's limit, as in an operator's identity.
        values = [as_value(0) if _is_infinity(value) else value for value in values]
    dtype, weak = common_type(values, "bool" if declared in dtypes.DTYPES else dtypes.kind(declared))
    if dtypes.kind(dtype) == "int":
        return dtype if declared in dtypes.INTEGERS or dtype == "uint64" else "int64", False
    return (default_dtype(dtypes.kind(dtype)) if weak else dtype), weak


def _is_infinity(value: Value) -> bool:
    return any(is_const(value.nodes[0], sign * math.inf) for sign in (1, -1))


def _input_kinds(count: int) -> Iterator[list[str]]:
    for changed in sorted({*range(min(count, 2) + 1), count}):
        for places in combinations(range(count), changed):
            for kinds in product(("bool", "int64"), repeat=changed if changed < 3 else 1):
                chosen = dict(zip(places, kinds * changed, strict=False))
                yield [chosen.get(at, "float64") for at in range(count)]
