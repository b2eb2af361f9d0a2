"""Reads a schedule back from its `repr`. The text is parsed, and never run."""

import ast
import re
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from scanfold.dsl.errors import ArgumentError
from scanfold.schedules.choice import backend
from scanfold.schedules.steps import Schedule
from scanfold.schedules.targets import Target

MAX_LENGTH = 1000
_ADVICE = "Paste one from `k.schedules(...)` or from the table of `scanfold tune`."
_PLAIN_QUOTES = str.maketrans("‘’“”\u00a0", "''\"\" ")
_TRAILER = re.compile(r"\)\s*(,|\([a-z, ]+\))$")  # What follows a schedule in a list, or in the tuner's table.


def as_schedule(schedule: Schedule | str | None, target: Target) -> Schedule | None:
    """What a user passed as `schedule=`, as a schedule of this target's back end."""
    if schedule is None:
        return None
    if not isinstance(schedule, Schedule | str):
        raise ArgumentError(f"`schedule` is a {type(schedule).__name__}, not a schedule or its text. {_ADVICE}")
    return parse(schedule if isinstance(schedule, str) else repr(schedule), target)


def parse(text: str, target: Target) -> Schedule:
    """Checks names and types. Whether the values suit a launch is for the back end's `adapt` to say."""
    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"a schedule has at most {MAX_LENGTH:,} characters, not {len(text):,}. {_ADVICE}")
    try:
        plain = _TRAILER.sub(")", text.translate(_PLAIN_QUOTES).strip())
        call = ast.parse(plain, mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError
        given = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ArgumentError(
            f"cannot read the schedule {text!r}: it should be Name(knob=value, ...). {_ADVICE}"
        ) from None
    kinds, name = _kinds(target), ast.unparse(call.func).rpartition(".")[2]
    if name not in kinds:
        raise ArgumentError(f"the schedules for {target} are {' and '.join(kinds)}, not {name}. {_ADVICE}")
    knobs, types = {knob.name: knob for knob in fields(kinds[name])}, get_type_hints(kinds[name])
    for knob, value in given.items():
        if knob not in knobs:
            raise ArgumentError(f"{name} has no knob `{knob}`. It has: {', '.join(knobs)}")
        if not _is_a(value, types[knob]):
            raise ArgumentError(f"`{knob}` of {name} must be {_spell(types[knob])}, not {value!r}")
    if missing := [knob for knob in knobs if knob not in given and knobs[knob].default is MISSING]:
        raise ArgumentError(f"the schedule {text!r} lacks a value for: {', '.join(missing)}")
    return kinds[name](**given)


def _kinds(target: Target) -> dict[str, type[Schedule]]:
    classes = (item for item in vars(backend(target)).values() if isinstance(item, type) and item is not Schedule)
    return {kind.__name__: kind for kind in classes if issubclass(kind, Schedule)}


def _is_a(value: object, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return any(type(value) is type(part) and value == part for part in parts)
    if origin in (Union, UnionType):
        return any(_is_a(value, part) for part in parts)
    return type(value) is (origin or kind)


def _spell(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return f"of type {kind.__name__ if isinstance(kind, type) else kind}"
