"""Writes a module's self-test: a program that launches it on made-up data and compares with the reference loop.

The program makes its own inputs, by the same hash as here, so only a sample of each result has to be written down.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.codegen.shipping.interface import dense_order
from scanfold.codegen.shipping.launcher import fill
from scanfold.codegen.shipping.modules import MARK, Module
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Program, walk
from scanfold.dsl.reference import Reference
from scanfold.schedules.launches import Sizes, volume

_PALETTE = 48  # How many different values an input takes.
_SAMPLES = 48
_WILD = 1e9
_LONGEST, _MOST_ELEMENTS = 20_000, 1 << 19  # They keep the reference loop quick.
_TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-3, "float64": 1e-9}


def self_test(module: Module) -> str:
    interface, program, shapes = module.interface, module.solution.program, _shapes(module)
    inputs = _tame_inputs(program, shapes[0])
    arrays = [
        f'{{"{interface.array_names[array.name]}", k{array.role.title()}, {dtypes.itemsize(_stored(array))}, '
        f"{_reader(array)}, {_TOLERANCES.get(_stored(array), 0)},\n     "
        f"{_braced(() if array.role == 'result' else map(str, inputs.palette(array).tobytes()))}}}"
        for array in interface.arrays
    ]
    return fill(
        "self_test.cu",
        name=module.name,
        mark=MARK,
        arch=module.arch,
        palette=_PALETTE,
        arrays=",\n    ".join(arrays),
        cases=",\n    ".join(dict.fromkeys(_case(module, inputs, sizes) for sizes in shapes)),
    )


def _shapes(module: Module) -> list[Sizes]:
    """A small ragged shape, and for each schedule its own length of sweep, as far as the reference is quick."""
    interface = module.interface
    small = interface.sizes | {axis: 2 + at % 2 for at, axis in enumerate(interface.axes)}
    shapes, nodes = [], list(walk(store.value for store in module.solution.program.stores))
    for variant in module.variants:
        for step in () if variant.empty else variant.solution.steps[:1]:
            if (sweep := step.launch.sweep) in interface.axes:
                across = max(volume(node.axes - {sweep}, small) for node in nodes)
                most = max(min(_LONGEST, _MOST_ELEMENTS // max(across, 1)), 1)
                shapes += [small | {sweep: min(length, most)} for length in (67, variant.sizes[sweep])]
    return list({tuple(shape.values()): shape for shape in shapes or [small]}.values())


@dataclass(frozen=True)
class _Inputs:
    program: Program
    negated: Array | None

    def palette(self, array: Array) -> NDArray[Any]:
        """Exact in every dtype. Floats lie in [1/4, 1), where logarithms are defined and products decay."""
        steps, kind = np.arange(_PALETTE), dtypes.kind(array.dtype)
        floats = (steps + 16) / 64 / _parts(array) * (-1 if array == self.negated else 1)
        return np.asarray({"bool": steps % 5 == 0, "int": steps % 2}.get(kind, floats), dtypes.to_numpy(_stored(array)))

    def data(self, array: Array, sizes: Sizes) -> NDArray[Any]:
        order, offset = dense_order(array), np.uint32(7919 * (self.program.arrays.index(array) + 1))
        mixed = (np.arange(volume(order, sizes) * _parts(array), dtype=np.uint32) + offset) * np.uint32(2654435761)
        mixed = (mixed ^ mixed >> 15) * np.uint32(2246822519)
        values: NDArray[Any] = self.palette(array)[(mixed >> 16) % _PALETTE]
        values = values.view(array.dtype) if _parts(array) == 2 else values
        return values.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in array.axes])

    def results(self, sizes: Sizes) -> list[NDArray[Any]]:
        """Of each store, flat and in the order of memory."""
        arrays = (array for array in self.program.arrays if array.role != "result")
        reference = Reference(sizes, {array.name: self.data(array, sizes) for array in arrays})
        return [reference(store.value, dense_order(store.array)).ravel() for store in self.program.stores]


def _is_tame(results: Iterable[NDArray[Any]]) -> bool:
    """Near overflow, float32 and the float64 reference may rightly differ."""
    return all(values.dtype.kind != "f" or bool((np.abs(values) < _WILD).all()) for values in results)


def _tame_inputs(program: Program, sizes: Sizes) -> _Inputs:
    """Positive floats, unless results blow up and negating one argument, such as a rate of decay, prevents it."""
    floats = (array for array in program.arrays if array.role != "result" and "float" in _stored(array))
    candidates = [_Inputs(program, negated) for negated in (None, *floats)]
    return next((inputs for inputs in candidates if _is_tame(inputs.results(sizes))), candidates[0])


def _stored(array: Array) -> str:
    return dtypes.computed_in(array.dtype) if array.role == "scalar" else dtypes.component(array.dtype)


def _parts(array: Array) -> int:
    return 2 if dtypes.kind(array.dtype) == "complex" else 1


def _reader(array: Array) -> str:
    names = {"bfloat16": "Brain", "float16": "Half", "float32": "float", "float64": "double", "bool": "uint8_t"}
    return f"element<{names.get(_stored(array), f'{_stored(array)}_t')}>"


def _braced(items: Iterable[str]) -> str:
    return "{" + "\n      ".join(textwrap.wrap(", ".join(items), 110, break_on_hyphens=False)) + "}"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}[repr(value)]


def _case(module: Module, inputs: _Inputs, sizes: Sizes) -> str:
    """Its longest axis is cut until the results are tame."""
    interface, results = module.interface, inputs.results(sizes)
    longest = max(interface.axes, key=sizes.__getitem__, default=None)
    if longest and sizes[longest] > 8 and not _is_tame(results):
        return _case(module, inputs, {**sizes, longest: sizes[longest] // 4})
    shape = ", ".join(str(sizes[axis]) for axis in interface.axes)
    label = ", ".join(f"{name} = {sizes[axis]}" for axis, name in interface.axis_names.items())
    counts = ", ".join(str(volume(array.axes, sizes) * _parts(array)) for array in interface.arrays)
    return f'{{"{label}", {{{shape}}}, {{{counts}}},\n     {_braced(_samples(inputs.program, results))}}}'


def _samples(program: Program, results: Iterable[NDArray[Any]]) -> Iterator[str]:
    for store, values in zip(program.stores, results, strict=True):
        with np.errstate(over="ignore"):
            rounded = values.astype(dtypes.to_numpy(_stored(store.array))).astype(float)
        for index in np.unique(np.linspace(0, len(values) - 1, _SAMPLES).astype(int)):
            place = index * _parts(store.array) + (store.part == "imag")
            yield f"{{{program.arrays.index(store.array)}, {place}, {_number(float(rounded[index]))}}}"
