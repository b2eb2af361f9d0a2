"""Matches arguments to a signature: the size of each axis, and each array's stride along it.

Under `torch.compile` sizes and strides are symbols: they may be compared, but not hashed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.ir import Array
from scanfold.dsl.programs import Layout, Structure, result_name
from scanfold.dsl.signatures import BATCH, Pattern, Signature, spell
from scanfold.runtime.arrays import Like, dense_strides

Strides = dict[str, int]


@dataclass(frozen=True)
class Binding:
    """
    dimensions:  for each argument and result, by name, the axes of each of its dimensions. Batch dimensions have
                 names of their own here ("_0", "_1", ...), while the program may have fused neighbouring ones.
    results:     the shape and strides of each result, with no dtype yet; None where an axis has no size.
    """

    structure: Structure
    sizes: dict[str, int]
    strides: dict[str, Strides]
    dimensions: dict[str, Pattern]
    results: tuple[Like | None, ...]


def bind(
    signature: Signature,
    arguments: Mapping[str, Like | None],
    known: Mapping[str, int],
    moved: tuple[str, int] | None,
    outs: Mapping[int, Like],
    mirrors: Sequence[str] = (),
    in_order: bool = False,
) -> Binding:
    """
    known:    sizes that the caller gave, by axis.
    moved:    an axis, and its place among the batch.
    outs:     the results that the caller provides, by position.
    mirrors:  if given, for each result an argument whose shape it has.
    in_order: whether the batch axes keep their order, and do not take that of their strides.
    """
    given = {name: item for name, item in arguments.items() if item is not None}
    patterns = {name: pattern for name, pattern in zip(arguments, signature.arguments, strict=True) if name in given}
    batch, place = _batch(patterns, given, moved)
    dimensions = {name: _expand(name, patterns[name], given[name], batch, place) for name in given}
    sizes = _sizes(dimensions, patterns, given, known)
    strides = {name: _strides(dimensions[name], given[name], sizes) for name in given}
    results: list[Like | None] = []
    for position, pattern in enumerate(signature.results):
        name = result_name(position)
        twin = mirrors[position] if mirrors else None
        dimensions[name] = dimensions[twin] if twin else _expand(name, pattern, None, batch, place)
        results.append(_result(dimensions[name], sizes, outs.get(position), dimensions, given, twin))
        strides[name] = _strides(dimensions[name], result, sizes) if (result := results[-1]) else {}
    batch = _fuse(batch, sizes, strides, in_order)
    if not batch and "..." in signature.axes:
        batch = ["_0"]
        sizes["_0"] = 1
        everyone = zip(
            (*arguments, *map(result_name, range(len(results)))),
            (*signature.arguments, *signature.results),
            strict=True,
        )
        for name, pattern in everyone:
            if BATCH in pattern and name in strides and (name not in given or given[name].holder != "number"):
                strides[name] = {"_0": 0} | strides[name]
    layouts = {name: _layout(array_strides, sizes) for name, array_strides in strides.items()}
    arrays = tuple(
        Array(
            name,
            item.dtype,
            layouts[name].axes,
            layouts[name].unit,
            "scalar" if item.holder == "number" else "argument",
        )
        for name, item in given.items()
    )
    structure = Structure(
        arrays,
        tuple(layouts[result_name(position)] for position in range(len(results))),
        tuple(axis for axis in signature.axes if axis in sizes or axis == "..."),
        tuple(batch),
        tuple(sorted(axis for axis, size in sizes.items() if size == 0)),
    )
    return Binding(structure, sizes, strides, dimensions, tuple(results))


def _batch(
    patterns: Mapping[str, Pattern], given: Mapping[str, Like], moved: tuple[str, int] | None
) -> tuple[list[str], tuple[str, int] | None]:
    """The batch axes, and the moved axis with its place among them."""
    rank = max([given[name].ndim - len(pattern) + 1 for name, pattern in patterns.items() if BATCH in pattern] + [0])
    if moved and not -rank - 1 <= moved[1] <= rank:
        raise ArgumentError(f"axis={moved[1]} is out of range for {rank + 1} dimensions")
    return [f"_{at}" for at in range(rank)], moved and (moved[0], moved[1] % (rank + 1))


def _expand(
    name: str, pattern: Pattern, item: Like | None, batch: Sequence[str], place: tuple[str, int] | None
) -> Pattern:
    """The axes of each dimension. As in NumPy, an argument may leave out leading batch dimensions."""
    full, least = list(pattern), len(pattern)
    if BATCH in pattern:
        start, group, least = pattern.index(BATCH), [(axis,) for axis in batch], len(pattern) - 1
        if place and pattern[start + 1 : start + 2] == ((place[0],),):
            group.insert(place[1], (place[0],))
            del full[start + 1]
        full[start : start + 1] = group
        if item is not None:
            del full[start : start + max(len(full) - max(item.ndim, least), 0)]
    if item is not None and item.ndim == 0:
        return ()
    if item is not None and item.ndim != len(full):
        needed = f"{'at least ' if BATCH in pattern else ''}{least}"
        raise ArgumentError(
            f'`{name}` has shape {item.shape}, but its axes are "{spell(pattern)}": {needed} dimensions'
        )
    return tuple(full)


def _sizes(
    dimensions: Mapping[str, Pattern],
    patterns: Mapping[str, Pattern],
    given: Mapping[str, Like],
    known: Mapping[str, int],
) -> dict[str, int]:
    """A dimension of length 1 broadcasts against any size."""
    sizes, sources = dict(known), {axis: f"{axis}={size}" for axis, size in known.items()}
    pending = [
        (name, axes, size) for name in given for axes, size in zip(dimensions[name], given[name].shape, strict=True)
    ]
    pending.sort(key=lambda entry: bool(entry[2] == 1))

    def source(name: str) -> str:
        if name not in given:
            return name
        return f'`{name}` has shape {given[name].shape} for "{spell(patterns[name])}"'

    while pending:
        ready = (at for at, (_, axes, _) in enumerate(pending) if len(axes) < 2 or len({*axes} - sizes.keys()) < 2)
        name, axes, size = pending.pop(next(ready, 0))
        unknown = [axis for axis in axes if axis not in sizes]
        product = math.prod([sizes.get(axis, 1) for axis in axes])
        if len(unknown) > 1 and size > 1:
            fix = f"Add a keyword-only parameter named `{unknown[0]}` to the kernel, and pass its size."
            raise ArgumentError(f"{source(name)}, and no other argument tells how to split ({' '.join(axes)}). {fix}")
        for axis in unknown:
            sizes[axis], sources[axis] = size // (product or 1), name
        if math.prod([sizes[axis] for axis in axes]) != size and (size != 1 or unknown):
            other = next((sources[axis] for axis in axes if axis not in unknown), "its signature")
            what = "a batch dimension" if axes and axes[0].startswith("_") else f"`{spell((axes,))}`"
            expected = f"{'a multiple of ' if unknown else ''}{product}"
            raise ArgumentError(
                f"{source(name)}, so {what} is {size}; but it must be {expected}, since {source(other)}"
            )
    return sizes


def _strides(dimensions: Pattern, item: Like, sizes: Mapping[str, int]) -> Strides:
    """An axis along which the array is broadcast from length 1 is left out."""
    strides: Strides = {}
    for axes, size, stride in zip(dimensions, item.shape, item.strides, strict=True):
        if len(axes) == 1 and size == sizes[axes[0]]:
            strides[axes[0]] = stride
        elif size == math.prod(sizes[axis] for axis in axes):
            for at, axis in enumerate(axes):
                strides[axis] = stride * math.prod(sizes[faster] for faster in axes[at + 1 :])
    return strides


def _result(
    wanted: Pattern,
    sizes: Mapping[str, int],
    out: Like | None,
    dimensions: Mapping[str, Pattern],
    given: Mapping[str, Like],
    twin: str | None,
) -> Like | None:
    """A fresh result is laid out as the first argument that has the same axes."""
    if not all(axis in sizes for axes in wanted for axis in axes):
        return None
    shape = given[twin].shape if twin else tuple(math.prod(sizes[axis] for axis in axes) for axes in wanted)
    if out is not None:
        if out.shape != shape:
            raise ArgumentError(f"`out` has shape {out.shape}, but the result has shape {shape}")
        return out
    for name, item in sorted(given.items(), key=lambda pair: pair[0] != twin):
        moving = [abs(stride) for size, stride in zip(item.shape, item.strides, strict=True) if size > 1]
        if dimensions[name] == wanted and item.shape == shape and all(moving):
            if moving != sorted(moving, reverse=True):
                order = sorted(range(len(shape)), key=lambda at: (bool(shape[at] > 1), -abs(item.strides[at])))
                return Like(shape, "", dense_strides(shape, order))
            break
    return Like(shape, "", dense_strides(shape))


def _fuse(batch: Sequence[str], sizes: dict[str, int], strides: dict[str, Strides], in_order: bool) -> list[str]:
    """Drops batch axes of length 1, and makes one of any two that every array steps through as one."""
    widest = max(strides.values(), key=lambda found: sum(axis in found for axis in batch))
    kept = [axis for axis in batch if sizes[axis] != 1]
    if not in_order:
        kept.sort(key=lambda axis: -abs(widest.get(axis, 0)))
    for slow, fast in list(pairwise(kept)):
        if all(found.get(slow) == (found[fast] * sizes[fast] if fast in found else None) for found in strides.values()):
            sizes[fast] *= sizes[slow]
            kept.remove(slow)
    names = {axis: f"_{at}" for at, axis in enumerate(kept)}
    for table in (sizes, *strides.values()):
        renamed = {names.get(axis, axis): value for axis, value in table.items() if axis in names or axis not in batch}
        table.clear()
        table.update(renamed)
    return list(names.values())


def _layout(strides: Strides, sizes: Mapping[str, int]) -> Layout:
    """Strides along axes of length 1 mean nothing, so those keep the places that they have in a contiguous array."""
    moving = [axis for axis in strides if sizes[axis] > 1]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis]) or -math.inf))
    axes = tuple(next(by_stride) if axis in moving else axis for axis in strides)
    unit = next((axis for axis in reversed(moving) if strides[axis] == 1), None)
    if unit is None and axes and axes[-1] not in moving:
        unit = axes[-1]
    return Layout(axes, unit)
