"""What all the code of one kernel shares: its parameters, the thread's number, shared memory and barriers."""

import re
from collections.abc import Mapping

from scanfold.codegen import launching
from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.arithmetic import CudaArithmetic
from scanfold.codegen.cuda.source import C_TYPES, CudaBuilder
from scanfold.codegen.launching import Count, Extent, Parameter, Pointer, Scalar, Scratch, Stride
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Part
from scanfold.schedules.cuda_tilings import VECTOR_BYTES, WARP
from scanfold.schedules.launches import Launch

_ORDER = (Pointer, Scalar, Scratch, Count, Stride)


def stored_as(dtype: str) -> str:
    """The type of the units that memory is read in."""
    return "uint16" if dtype in dtypes.HALVES else "uint8" if dtype == "bool" else dtypes.component(dtype)


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_") or "x"


def axis_name(axis: str) -> str:
    return f"batch{identifier(axis)}" if axis.startswith("_") else identifier(axis.partition(".")[0])


def array_name(array: Array) -> str:
    return f"arg_{identifier(array.name)}" if array.role in ("argument", "scalar") else identifier(array.name)


class Block:
    """`extents` has the axes whose sizes are not the caller's to give."""

    def __init__(self, launch: Launch, threads: int, extents: Mapping[str, Extent]) -> None:
        self.builder = CudaBuilder()
        self.arithmetic = CudaArithmetic(self.builder)
        self.threads, self._extents, self._written = threads, extents, set(launch.writes)
        self._parameters: dict[object, tuple[Parameter, Value]] = {}
        self.shared_in_use = self.shared_bytes = 0
        self.slots = 0  # Numbers the parts of states, so that those of several folds can travel together.
        self.thread = self.builder.verbatim("(int)threadIdx.x", "int32").held("thread")
        self.lane = (self.thread & WARP - 1).held("lane")

    @property
    def parameters(self) -> list[tuple[Parameter, Value]]:
        return sorted(self._parameters.values(), key=lambda pair: _ORDER.index(type(pair[0].value)))

    def _parameter(
        self, stem: str, c_type: str, dtype: str, value: Pointer | Scalar | Stride | Count | Scratch
    ) -> Value:
        key = object() if isinstance(value, Scratch) else value
        if key not in self._parameters:
            name = stem = re.sub(r"_(ptr|scalar)$", r"\1", stem)
            while any(parameter.name == name for parameter, _ in self._parameters.values()):
                name = self.builder.name(stem)
            self._parameters[key] = Parameter(name, c_type, value), self.builder.parameter(name, dtype)
        return self._parameters[key][1]

    def pointer(self, array: Array) -> Value:
        c_type = f"{'' if array in self._written else 'const '}{C_TYPES[stored_as(array.dtype)]}*"
        return self._parameter(array_name(array), c_type, "handle", Pointer(array))

    def scalar(self, array: Array, part: Part) -> Value:
        dtype, name = dtypes.computed_in(array.dtype), array_name(array) + (f"_{part}" if part else "")
        return self._parameter(name, C_TYPES[dtype], dtype, Scalar(array, part))

    def scratch(self, name: str, dtype: str, count: Extent, zeroed: bool = False) -> Value:
        size = launching.product([count, dtypes.itemsize(dtype)])
        return self._parameter(f"scratch_{name}", f"{C_TYPES[dtype]}*", "handle", Scratch(size, zeroed))

    def extent(self, axis: str) -> Extent:
        return self._extents.get(axis, axis)

    def count(self, name: str, extent: Extent) -> Value:
        if isinstance(extent, int):
            return self.builder.const(extent, "int64")
        return self._parameter(name, "long long", "int64", Count(extent))

    def size(self, axis: str) -> Value:
        return self.count(f"size_{axis_name(axis)}", self.extent(axis))

    def stride(self, array: Array, axis: str) -> Value:
        name = f"{array_name(array)}_stride_{axis_name(axis)}"
        if axis == array.unit:
            return self.builder.const(1, "int64")
        if array.role == "workspace":
            return self.count(name, launching.product(map(self.extent, array.axes[array.axes.index(axis) + 1 :])))
        return self._parameter(name, "long long", "int64", Stride(array, axis))

    def shared(self, dtype: str, count: int) -> Value:
        """A pointer to shared memory that nothing else uses, until `shared_in_use` is set back."""
        start = self.shared_in_use
        self.shared_in_use += -(-count * dtypes.itemsize(dtype) // VECTOR_BYTES) * VECTOR_BYTES
        self.shared_bytes = max(self.shared_bytes, self.shared_in_use)
        # TVM would cast a handle to `void*`.
        return self.builder.verbatim(f"({C_TYPES[dtype]}*)(shared + {start})", "uint64")

    def load(self, pointer: Value, offset: Value, dtype: str, wanted: Value | None = None) -> Value:
        return self.builder.call("sf_load", dtype, pointer, offset, self._or_true(wanted))

    def store(self, pointer: Value, offset: Value, value: Value, wanted: Value | None = None) -> None:
        self.builder.do(f"sf_store<{C_TYPES[value.dtype]}>", pointer, offset, value, self._or_true(wanted))

    def _or_true(self, wanted: Value | None) -> Value:
        return self.builder.flag(True) if wanted is None else wanted

    def digit(self, stride: int, width: int) -> Value:
        """Which of `width` threads, `stride` apart, this is."""
        if width == 1:
            return self.builder.int(0)
        number = self.thread >> stride.bit_length() - 1 if stride > 1 else self.thread
        return number & width - 1 if stride * width < self.threads else number

    def is_first_of(self, bits: int) -> Value:
        """Whether these bits of the thread's number are 0. It picks one of the threads that have the same value."""
        bits &= self.threads - 1
        return (self.thread & bits).equals(0) if bits else self.builder.flag(True)

    def barrier(self) -> None:
        self.builder.do("__syncthreads")
