"""The C interface of a module: what its parameters are called, their order, and their declarations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from scanfold.codegen.shipping.names import comment, identifiers
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array
from scanfold.schedules.launches import Sizes

ERRORS = {
    "BAD_SHAPE": (-1, "a size is negative, or an axis is empty that the kernel has no result for"),
    "BAD_POINTER": (-2, "a pointer is null, or is not aligned to its element"),
    "BAD_WORKSPACE": (-3, "the workspace is too small, or is not aligned to 256 bytes"),
    "TOO_LARGE": (-4, "the shape is too large"),
}
_OWN_PARAMETERS = ("shape", "strides", "workspace", "workspace_bytes", "stream", "arrays")
_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double", **{name: f"{name}_t" for name in dtypes.INTEGERS}}


@dataclass(frozen=True)
class Interface:
    """`arrays` are the arguments and then the results. `sizes` are those compiled with; `fixed` ones cannot change.

    `titles` says what to call some results, by their array's name.
    """

    name: str
    arrays: tuple[Array, ...]
    sizes: dict[str, int]
    fixed: frozenset[str]
    titles: dict[str, str] = field(default_factory=dict)

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The fields of the shape."""
        return tuple(axis for axis in self.sizes if axis not in self.fixed)

    @cached_property
    def strided(self) -> tuple[tuple[Array, str], ...]:
        """The fields of the strides."""
        return tuple((array, axis) for array in self.arrays for axis in array.axes if axis != array.unit)

    @cached_property
    def axis_names(self) -> dict[str, str]:
        batch = [axis for axis in self.sizes if axis.startswith("_")]
        spoken = {axis: "batch" if len(batch) == 1 else f"batch{axis}" for axis in batch}
        return dict(zip(self.sizes, identifiers(spoken.get(axis, axis) for axis in self.sizes), strict=True))

    @cached_property
    def array_names(self) -> dict[str, str]:
        results = [array.name for array in self.arrays if array.role == "result" and array.name not in self.titles]
        spoken = {name: "out" if len(results) == 1 else f"out{at}" for at, name in enumerate(results)} | self.titles
        taken = (*_OWN_PARAMETERS, *(f"{self.name}_{word}" for word in ("shape", "strides", "call")))
        names = identifiers((spoken.get(array.name, array.name) for array in self.arrays), taken)
        return {array.name: name for array, name in zip(self.arrays, names, strict=True)}

    @cached_property
    def stride_names(self) -> dict[tuple[str, str], str]:
        names = identifiers(f"{self.array_names[array.name]}_{self.axis_names[axis]}" for array, axis in self.strided)
        return {(array.name, axis): name for (array, axis), name in zip(self.strided, names, strict=True)}

    def accepts(self, sizes: Sizes) -> bool:
        return all(sizes[axis] == self.sizes[axis] for axis in self.fixed)

    def numbers(self, sizes: Sizes, strides: Mapping[str, Mapping[str, int]]) -> tuple[list[int], list[int]]:
        """The shape and the strides of a call, as the 64-bit integers that their structures hold."""
        return [sizes[axis] for axis in self.axes], [strides[array.name][axis] for array, axis in self.strided]

    def constant(self, word: str) -> str:
        return f"{self.name}_{word}"

    def size_of(self, axis: str) -> str:
        """A C expression, where `shape` is in scope."""
        return f"int64_t({self.sizes[axis]})" if axis in self.fixed else f"shape.{self.axis_names[axis]}"

    def layout(self, array: Array) -> str:
        extents = (self.sizes[axis] if axis in self.fixed else self.axis_names[axis] for axis in dense_order(array))
        return array.dtype + "".join(f"[{extent}]" for extent in extents)

    def launch_signature(self) -> str:
        parameters = [f"{c_type(array)} {self.array_names[array.name]}" for array in self.arrays]
        return self._signature("launch", ", ".join(parameters))

    def call_signature(self) -> str:
        return self._signature("call", "void* const* arrays")

    def _signature(self, word: str, arrays: str) -> str:
        lines = (
            arrays,
            f"const {self.name}_shape* shape, const {self.name}_strides* strides",
            "void* workspace, size_t workspace_bytes, struct CUstream_st* stream",
        )
        return f"int {self.name}_{word}(\n    " + ",\n    ".join(lines) + ")"

    def declarations(self) -> str:
        """All of the header but its opening comment. It is C99 and C++, and needs no CUDA header."""
        name, width = self.name, max(map(len, self.array_names.values()))
        roles = {"argument": "read", "scalar": "by value", "result": "written"}
        table = (f"  {self.array_names[a.name]:{width}}  {self.layout(a)}, {roles[a.role]}" for a in self.arrays)
        fixed = ", ".join(
            f"{self.axis_names[axis]} = {size}" for axis, size in self.sizes.items() if axis in self.fixed
        )
        errors = "".join(f"  {self.constant(word)} = {code},  // {text}\n" for word, (code, text) in ERRORS.items())
        return f"""\
#ifndef SCANFOLD_{name}_H
#define SCANFOLD_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

struct CUstream_st;  // A cudaStream_t points to one.

// The size of each axis.{f" These are compiled in: {fixed}." if fixed else ""}
{_structure(f"{name}_shape", [self.axis_names[axis] for axis in self.axes])}

// Strides in elements, by array and axis. One that is not listed is 1.
{_structure(f"{name}_strides", list(self.stride_names.values()))}

// A positive code is a cudaError_t.
enum {{
  {self.constant("OK")} = 0,
{errors}}};

// The device memory that a launch needs; it may be 0. Its contents do not matter, before or after.
size_t {name}_workspace_bytes(const {name}_shape* shape);

// Queues the work on `stream` of the current device. It neither allocates nor synchronises, so a CUDA graph can capture
// it. Results must overlap nothing else. With null `strides` the arrays are dense:
{comment(chr(10).join(table))}
{self.launch_signature()};

// The same for foreign-function interfaces: `arrays` lists those parameters, a number by its address on the host.
{self.call_signature()};

const char* {name}_error_string(int code);

#ifdef __cplusplus
}}
#endif
#endif
"""


def dense_order(array: Array) -> list[str]:
    """The axes of a dense array, from the slowest to the fastest."""
    return sorted(array.axes, key=lambda axis: axis == array.unit)


def c_type(array: Array) -> str:
    """Half-precision and complex arrays are `void*`, which takes any library's type for them."""
    if array.role == "scalar":
        return _C_TYPES[dtypes.computed_in(array.dtype)]
    return f"{'' if array.role == 'result' else 'const '}{_C_TYPES.get(array.dtype, 'void')}*"


def _structure(name: str, members: list[str]) -> str:
    body = "".join(f"  int64_t {member};\n" for member in members or ["unused"])
    return f"typedef struct {name} {{\n{body}}} {name};"
