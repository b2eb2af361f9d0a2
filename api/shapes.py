"""Turns the command line's `--shape`, `--dtype`, `--set` and `--with` into the arguments of a call."""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from scanfold.dsl import dtypes
from scanfold.dsl.errors import ArgumentError, SpecError
from scanfold.dsl.signatures import BATCH, Pattern, Signature
from scanfold.runtime.arrays import Like, like
from scanfold.runtime.binding import bind
from scanfold.runtime.specs import Spec

Shape = tuple[int, ...]
MAX_ELEMENTS = 1 << 48
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64", "float": "float32"}
_NUMBERS = {"bool": True, "int": 1, "float": 0.5}  # For an argument without axes that has no value.


def arguments(spec: Spec, shape: str, dtype: str = "", settings: str = "", optional: str = "") -> dict[str, Any]:
    """Every parameter's value, as `Spec.gather` gives them, with `sf.like` for each array."""
    default, named = _dtypes(spec, dtype)
    values = {name: found.default for name, found in spec.parameters.parameters.items()}
    given = {_known(spec, name, list(values), "--set"): _literal(text) for name, text in _pairs(settings, "--set")}
    wanted = [_known(spec, name, spec.array_names, "--with") for name in re.findall(r"[^,;\s]+", optional)]
    required = [name for name in values if values[name] is spec.parameters.empty]
    absent = [name for name in (*required, *wanted, *named) if name in spec.array_names and name not in given]
    values |= dict.fromkeys([*required, *absent]) | given
    shapes = _shapes(spec, values, absent, dict(_pairs(shape, "--shape")), default, named)
    if unset := [name for name in required if name not in (*given, *shapes) and values[name] is None]:
        raise ArgumentError(f"`{spec.name}` needs a value for `{unset[0]}`. Add --set {unset[0]}=VALUE")

    def typed(types: Mapping[str, str]) -> dict[str, Any]:
        made = {name: _stand_in(found, types.get(name, default)) for name, found in shapes.items()}
        gathered: dict[str, Any] = spec.call_function(lambda *args, **kwargs: spec.gather(args, kwargs), values | made)
        spec.problem(gathered)
        return gathered

    try:
        return typed(named)
    except (ArgumentError, SpecError):
        # Labels and flags refuse to be floats, and need not be spelled out.
        for name in reversed([name for name in shapes if name not in named]):
            for other in ("int64", "bool"):
                with suppress(ArgumentError, SpecError):
                    return typed(named | {name: other})
        raise


def usual_axes(spec: Spec, values: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the signature before any shape is known. A signature that is a function may not have them."""
    with suppress(SpecError):
        return spec.signature_for({**values, **dict.fromkeys(spec.array_names)}).axes
    return ()


def _stand_in(shape: Shape | None, dtype: str) -> Like | float:
    if shape is None:
        return _NUMBERS.get(dtypes.kind(dtype)) or like((), dtype)
    if math.prod(shape) > MAX_ELEMENTS:
        raise ArgumentError(f"--shape gives an array of shape {shape}, but the limit is 2^48 elements")
    return like(shape, dtype)


def _shapes(
    spec: Spec,
    values: dict[str, Any],
    absent: Sequence[str],
    entries: Mapping[str, str],
    default: str,
    named: Mapping[str, str],
) -> dict[str, Shape | None]:
    """Of each array that is passed; None for a number. Constants that are axes' sizes are set in `values`."""
    numbers = {name: _numbers(name, text) for name, text in entries.items()}
    usual = usual_axes(spec, values)
    whole = {
        _known(spec, name, spec.array_names, "--shape"): found
        for name, found in numbers.items()
        if len(found) != 1 or (name in spec.array_names and name not in usual)
    }
    likes = {name: like(found, named.get(name, default)) for name, found in whole.items()}
    signature = spec.signature_for(values | likes, "Give each array's shape, as in --shape x=4096x1024.")
    sizes = {name: found[0] for name, found in numbers.items() if name not in whole}
    batch = [sizes.pop(name) for name in list(sizes) if name not in signature.axes and "..." in signature.axes]
    if unknown := [name for name in sizes if name not in signature.axes]:
        raise ArgumentError(f'--shape names `{unknown[0]}`, but the axes of `{spec.name}` are "{signature.text}"')
    constants = [axis for axis in signature.axes if axis in values and axis not in spec.array_names]
    values |= {axis: sizes[axis] for axis in constants if axis in sizes}
    sizes |= {axis: values[axis] for axis in constants if isinstance(values[axis], int)}
    if spec.axis and not isinstance(values["axis"], int):
        raise ArgumentError(f"`axis` must be an integer, not {values['axis']!r}")
    moved = (spec.axis, values["axis"]) if spec.axis else None
    if likes:
        sizes, implied = _implied(spec, signature, likes, sizes, moved)
        if batch and implied:
            raise ArgumentError("--shape gives the batch twice: by an argument's shape, and by names that are no axes")
        batch = batch or implied
    patterns = {name: pattern for name, pattern in zip(spec.array_names, signature.arguments, strict=True)}
    rest = {name: patterns[name] for name in absent if name not in whole}
    needed = dict.fromkeys(axis for pattern in rest.values() for axes in pattern if axes != BATCH for axis in axes)
    if missing := [axis for axis in needed if axis not in sizes]:
        example = ",".join(["rows=4096"] * ("..." in signature.axes) + [f"{a}={sizes.get(a, 64)}" for a in needed])
        problem = f'`{spec.name}` has the axes "{signature.text}", and needs a size for {", ".join(missing)}'
        raise ArgumentError(f"{problem}. For example: --shape {example}")
    return whole | {name: _shape(pattern, sizes, batch, moved) for name, pattern in rest.items()}


def _implied(
    spec: Spec, signature: Signature, likes: Mapping[str, Like], sizes: Mapping[str, int], moved: tuple[str, int] | None
) -> tuple[dict[str, int], list[int]]:
    """The sizes of the axes, and the batch, that follow from whole shapes."""
    binding = bind(signature, {name: likes.get(name) for name in spec.array_names}, sizes, moved, {})
    batch: dict[int, int] = {}
    for name, item in likes.items():
        for axes, size in zip(binding.dimensions[name], item.shape, strict=True):
            if axes and axes[0].startswith("_") and batch.get(int(axes[0][1:]), 1) == 1:
                batch[int(axes[0][1:])] = size
    return binding.sizes, [batch[place] for place in sorted(batch)]


def _shape(
    pattern: Pattern, sizes: Mapping[str, int], batch: Sequence[int], moved: tuple[str, int] | None
) -> Shape | None:
    shape: list[int] = []
    for before, axes in zip(((), *pattern), pattern, strict=False):
        if axes == BATCH:
            shape += batch
        elif moved and before == BATCH and axes == (moved[0],):
            shape.insert(len(shape) - len(batch) + moved[1] % (len(batch) + 1), sizes[moved[0]])
        else:
            shape.append(math.prod(sizes[axis] for axis in axes))
    return tuple(shape) if pattern else None


def _pairs(text: str, option: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for entry in filter(None, re.split(r"[,;\s]+(?=\w+\s*=)", text.strip(",; \t\r\n"))):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not equals or not name.isidentifier():
            raise ArgumentError(f"{option} has {entry!r} where NAME=VALUE should be")
        if name in seen:
            raise ArgumentError(f"{option} names `{name}` twice")
        seen.add(name)
        yield name, value


def _numbers(name: str, text: str) -> Shape:
    """Reads 4096, 2^20, 4096x1024 or (4096, 1024)."""
    bracketed = re.fullmatch(r"[(\[](.*?),?\s*[)\]]", text)
    words = bracketed[1].split(",") if bracketed else re.split(r"[xX×]", text)
    sizes = []
    for word in words if bracketed is None or bracketed[1].strip() else []:
        found = re.fullmatch(r"\s*(\d{1,15})(?:\s*(?:\^|\*\*)\s*(\d{1,2}))?\s*", word.replace("_", ""))
        if found is None:
            fix = "Write a size as 4096 or 2^12, with no comma, and an argument's shape as 4096x1024"
            raise ArgumentError(f"--shape has {name}={text}. {fix}")
        sizes.append(int(found[1]) ** int(found[2] or 1))
    return tuple(sizes)


def _dtypes(spec: Spec, text: str) -> tuple[str, dict[str, str]]:
    """The default dtype, and those given by argument."""

    def dtype(word: str) -> str:
        return dtypes.name_of(_DTYPE_NAMES.get(word.lower(), word.lower()))

    words = re.findall(r"[^,;\s]+", re.sub(r"\s*=\s*", "=", text))
    bare = [dtype(word) for word in words if "=" not in word]
    if len(bare) > 1:
        raise ArgumentError(f"--dtype has {len(bare)} defaults. Give one, and others by argument, as in labels=int64")
    pairs = _pairs(",".join(word for word in words if "=" in word), "--dtype")
    named = {_known(spec, name, spec.array_names, "--dtype"): dtype(word) for name, word in pairs}
    return bare[0] if bare else "float32", named


def _known(spec: Spec, name: str, names: Sequence[str], option: str) -> str:
    if name not in names:
        raise ArgumentError(f"{option} names `{name}`, but for `{spec.name}` it takes: {', '.join(names)}")
    return name


def _literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    words = {"true": True, "false": False, "none": None, "inf": math.inf, "-inf": -math.inf}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        return text
