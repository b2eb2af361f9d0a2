"""The data that the tuner runs candidates on, and what the reference makes of it."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Fold, Program, walk
from scanfold.dsl.reference import Reference, reference_dtype
from scanfold.runtime.arrays import Like, to_numpy
from scanfold.runtime.specs import Problem
from scanfold.runtime.stands import Argument, Result, Workload, positions
from scanfold.schedules.costs import traffic
from scanfold.schedules.launches import Sizes, volume

Data = NDArray[Any]
PATTERN_LENGTH = 16381  # A prime, so that made-up data repeats at no stride that a schedule has.
_CORNER_SECONDS, _TRIAL_SECONDS = 0.4, 0.02
_STEP_SECONDS, _ELEMENT_SECONDS = 2e-6, 5e-9  # Roughly what the reference takes for one node of a merge, or element.
_CORNER_RESULTS = 1 << 18
_MODERATE = 10  # Times the results of the tamest choice of signs.
_NEAR_OVERFLOW = 1e30
_TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 1e-3, "float64": 1e-8}


def corner(program: Program, sizes: Sizes, fixed: Sizes, seconds: float = _CORNER_SECONDS) -> dict[str, int]:
    """Sizes that the reference manages in about `seconds`. Rows go first, and sizes that shrink become odd."""
    nodes, small = list(walk(store.value for store in program.stores)), dict(sizes)
    folds = [(node.axis, len(list(walk(node.merge.results)))) for node in nodes if isinstance(node, Fold)]
    swept = {axis for axis, _ in folds}
    while True:
        free = [axis for axis in small if axis not in fixed and small[axis] > 3]
        stepping = sum(small[axis] * count for axis, count in folds) * _STEP_SECONDS
        working = sum(volume(node.axes, small) for node in nodes) * _ELEMENT_SECONDS
        written = sum(volume(store.array.axes, small) for store in program.stores)
        if not free or (stepping + working <= seconds and written <= _CORNER_RESULTS):
            return small
        sweeps_first = stepping > seconds / 2
        axis = max(free, key=lambda axis: ((axis in swept) == sweeps_first, small[axis]))
        small[axis] = small[axis] // 2 | 1


def workload(problem: Problem, values: Mapping[str, Any], fixed: Sizes) -> tuple[Workload, dict[str, int]]:
    """On copies of the user's data, and on made-up data for each `sf.like`. It also gives the corner's sizes."""
    sizes, patterns = corner(problem.program, problem.sizes, fixed), _patterns(problem, values, fixed)
    expected = _results(problem.program, _reference(problem, patterns, sizes), sizes)
    real = {
        n: item for n, item in problem.arguments.items() if _is_float_array(item) and not isinstance(values[n], Like)
    }
    if real and any((np.abs(data[np.isfinite(data)]) > _NEAR_OVERFLOW).any() for data in expected.values()):
        warnings.warn(f"`{problem.program.name}` overflows on this data, so it is tuned on made-up data", stacklevel=2)
        return workload(problem, {**values, **real}, fixed)
    arguments: list[Argument | int | float] = []
    for name, item in problem.arguments.items():
        low, high = item.byte_range()
        if item.holder == "number":
            arguments.append(float(values[name]) if item.dtype == "float64" else int(values[name]))
        else:
            arguments.append(Argument(high - low, -low, patterns[name].view(np.uint8)))
    results = tuple(_result(problem, array, data) for array, data in expected.items())
    return Workload(tuple(arguments), results, traffic(problem.program, problem.sizes)), sizes


def _result(problem: Problem, array: Array, expected: Data) -> Result:
    floats = {node.dtype for node in walk(store.value for store in problem.program.stores)}
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in (dtypes.component(array.dtype), *floats))
    with np.errstate(over="ignore"):
        rounded = expected.astype(dtypes.to_numpy(array.dtype)).reshape(-1)
    strides = tuple(problem.strides[array.name][axis] for axis in array.axes)
    count = volume(array.axes, problem.sizes)
    return Result(array.dtype, rounded.itemsize, count, expected.shape, strides, rounded.view(np.uint8), tolerance)


def _patterns(problem: Problem, values: Mapping[str, Any], fixed: Sizes) -> dict[str, Data]:
    """Each argument's memory, or what it repeats.

    Data that overflows would time a kernel's careful path and check nothing, so the signs of made-up arguments
    are varied until the results stay moderate and the operators' invariants hold: Mamba's `A` must be negative.
    """
    rng = np.random.default_rng(0)
    invented = [name for name in problem.arguments if isinstance(values[name], Like)]
    patterns = {
        name: _made_up(item, rng) if name in invented else _copied(to_numpy(values[name]), item)
        for name, item in problem.arguments.items()
    }
    signed = [name for name in invented if _is_float_array(problem.arguments[name])]
    if not signed:
        return patterns
    sizes = corner(problem.program, problem.sizes, fixed, _TRIAL_SECONDS)
    variants = [patterns | {name: -patterns[name] for name in negated} for negated in _sign_choices(signed)]
    peaks = [_peak(problem, variant, sizes) for variant in variants]
    return next(
        variant for variant, peak in zip(variants, peaks, strict=True) if peak <= _MODERATE * max(min(peaks), 1)
    )


def _is_float_array(item: Like) -> bool:
    return item.holder != "number" and dtypes.kind(item.dtype) in ("float", "complex")


def _sign_choices(names: list[str]) -> Iterator[list[str]]:
    yield []
    yield from ([name] for name in names)
    yield names


def _made_up(item: Like, rng: np.random.Generator) -> Data:
    length, kind = min(max(math.prod(item.shape), 1), PATTERN_LENGTH), dtypes.kind(item.dtype)
    data: Data = rng.uniform(0.05, 0.95, length)
    if kind == "complex":
        data = data * np.exp(1j * rng.uniform(-1, 1, length))
    elif kind != "float":
        data = data < 0.2 if kind == "bool" else data * 3
    return data.astype(dtypes.to_numpy(item.dtype))


def _copied(data: Data, item: Like) -> Data:
    """All the memory that an argument spans, with zeros in its gaps."""
    low, high = item.byte_range()
    memory = np.zeros((high - low) // data.itemsize, data.dtype)
    if data.size:
        strides = [stride * data.itemsize for stride in item.strides]
        np.ndarray(item.shape, data.dtype, memory.view(np.uint8), -low, strides)[...] = data
    return memory


def _reference(problem: Problem, patterns: Mapping[str, Data], sizes: Sizes) -> Reference:
    data = {}
    for array in problem.binding.structure.arguments:
        pattern, strides = patterns[array.name], problem.strides[array.name]
        first = -problem.arguments[array.name].byte_range()[0] // pattern.itemsize
        places = first + positions([sizes[axis] for axis in array.axes], [strides[axis] for axis in array.axes])
        data[array.name] = pattern[places % max(len(pattern), 1)]
    return Reference(sizes, data)


def _results(program: Program, evaluate: Reference, sizes: Sizes) -> dict[Array, Data]:
    results = {
        array: np.zeros([sizes[axis] for axis in array.axes], reference_dtype(array.dtype))
        for array in program.arrays
        if array.role == "result"
    }
    for store in program.stores:
        whole = results[store.array]
        (getattr(whole, store.part) if store.part else whole)[...] = evaluate(store.value, store.array.axes)
    return results


def _peak(problem: Problem, patterns: Mapping[str, Data], sizes: Sizes) -> float:
    """The greatest magnitude among the results; infinite for NaN, or where an invariant is broken."""
    evaluate = _reference(problem, patterns, sizes)
    if not all(evaluate(node, sorted(node.axes)).all() for _, node in problem.program.conditions):
        return math.inf
    floats = (data for data in _results(problem.program, evaluate, sizes).values() if data.dtype.kind in "fc")
    return max((float(np.where(np.isnan(data), math.inf, np.abs(data)).max(initial=0)) for data in floats), default=0)
