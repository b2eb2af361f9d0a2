"""Where values are: in the caller's arrays, and in a thread's scratch memory."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.artifacts import Frame, Parameter, Row
from scanfold.codegen.cpu.functions import CpuArithmetic
from scanfold.codegen.cpu.machine import STREAM_BYTES, Machine, Memory
from scanfold.codegen.cpu.pool import array_word
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Part, Program, Size, walk
from scanfold.schedules.cpu_tiling import CACHE_LINE
from scanfold.schedules.launches import Launch
from scanfold.schedules.stages import Buffer

_LONG_ROW = 16384  # Bytes.
_EIGHTH = 16384  # Where a share is streamed, it is so many runs of these bytes in every eight.
_EIGHTHS_FOR_RUNS = 10  # Runs of rows are streamed through a buffer, which pays only well beyond the cache.


@dataclass(frozen=True)
class Point:
    """A vector's place in the block and the tile: `width` positions along `lane`, of which `count` exist."""

    at: Mapping[str, Value] = field(default_factory=dict)
    lane: str | None = None
    width: int = 1
    count: Value | None = None  # None if all do.

    def moved(self, axis: str, position: Value) -> "Point":
        return Point({**self.at, axis: position}, self.lane, self.width, self.count)

    def scalar(self) -> "Point":
        return Point(self.at)


class Arrays:
    """The arrays of one launch. `origin` holds where the current block and tile start along each axis."""

    def __init__(self, arithmetic: CpuArithmetic, program: Program, launch: Launch) -> None:
        self.arithmetic, self.machine = arithmetic, arithmetic.builder
        machine = self.machine
        self.origin: dict[str, Value] = {}
        self.parameters: list[Parameter] = []
        self._row = machine.memory(machine.words.load(Frame.ROW), "int64", "row")
        self._arguments = machine.memory(machine.words.load(Frame.ARGUMENTS), "int64", "arguments")
        again = walk(store.value for store in launch.redo.stores) if launch.redo else ()
        asked = sorted({node.axis for node in (*launch.nodes, *again) if isinstance(node, Size)})
        self.sizes = {axis: machine.const(size, "int64") for axis, size in launch.inner}
        for axis in (launch.sweep, *launch.parallel, *asked):
            if axis not in self.sizes:
                self.sizes[axis] = self._parameter("size", axis)
        self._streamed_eighths = self._parameter("eighths", "")
        self.streams_all, self._has_ends = self._streamed_eighths >= 8, True
        self.streams_runs = self._streamed_eighths >= _EIGHTHS_FOR_RUNS
        self._scalars: dict[Array, Value] = {}
        self._memories: dict[Array, Memory] = {}
        self._strides: dict[tuple[Array, str], Value] = {}
        for array in dict.fromkeys((*launch.reads, *launch.writes)):
            self._open(array, program)

    def _parameter(self, *parameter: str) -> Value:
        self.parameters.append((*parameter, "")[:3])  # type: ignore[arg-type]
        return self._row.load(Row.PARAMETERS + len(self.parameters) - 1)

    def _open(self, array: Array, program: Program) -> None:
        machine, in_workspace = self.machine, array.role == "workspace"
        word = array_word(self._arguments, -1 if in_workspace else program.arrays.index(array))
        if array.role == "scalar":
            self._scalars[array] = word.bits_as("float64") if array.dtype == "float64" else word.to(array.dtype)
            return
        address = word
        if in_workspace or array.role == "result":  # A result that is set aside has a place there too.
            offset = self._parameter("offset", array.name)
            address = machine.select(offset < 0, word, array_word(self._arguments, -1) + offset).held()
        self._memories[array] = machine.memory(address, dtypes.component(array.dtype), "array")
        parts = 2 if dtypes.kind(array.dtype) == "complex" else 1
        for axis in array.axes:
            stride = machine.const(1, "int64") if axis == array.unit else self._parameter("stride", array.name, axis)
            self._strides[array, axis] = stride * parts

    def at(self, origin: dict[str, Value]) -> "Arrays":
        """The same arrays, seen from another block."""
        moved = copy.copy(self)
        moved.origin = origin
        return moved

    def from_address(self, array: Array, address: Value) -> "Arrays":
        """As if one array began there. That is a second memory for its region: see `Machine.keep_order`."""
        moved = copy.copy(self)
        moved._memories = self._memories | {array: self.machine.memory(address, dtypes.component(array.dtype), "array")}
        return moved

    def joined(self) -> "Arrays":
        """The same arrays, for code that writes each row straight after the last."""
        dense = copy.copy(self)
        dense._has_ends = False
        return dense

    def cached(self) -> "Arrays":
        """The same arrays, with nothing written past the cache."""
        plain = copy.copy(self)
        plain._streamed_eighths = self.machine.const(0, "int64")
        return plain

    def stride(self, array: Array, axis: str) -> Value:
        return self._strides[array, axis]

    def is_dense(self, array: Array, rows: str, sweep: str) -> Value:
        return self._strides[array, rows].equals(self._strides[array, sweep] * self.sizes[sweep])

    def position(self, axis: str, point: Point) -> Value:
        return self.machine.operand(self.origin.get(axis, 0)) + point.at.get(axis, 0)

    def _offset(self, array: Array, part: Part, point: Point) -> Value:
        offset = self.machine.const(part == "imag", "int64")
        for axis in array.axes:
            offset += self.position(axis, point) * self._strides[array, axis]
        return offset

    def address(self, array: Array, point: Point) -> Value:
        return self._memories[array].address(self._offset(array, None, point))

    def start(self, array: Array) -> Value:
        return self._memories[array].address(0)

    def can_stream(self, array: Array, address: Value) -> Value:
        """A line that both kinds of store write is slow, so rows with ragged ends must be long."""
        row = self.sizes.get(array.unit or "", self.machine.const(0, "int64")) * dtypes.itemsize(array.dtype)
        whole_lines = (row & 4 * CACHE_LINE - 1).equals(0) | (row > _LONG_ROW) | (not self._has_ends)
        share = self.machine.select(whole_lines, self._streamed_eighths * _EIGHTH, 0)
        return (address & STREAM_BYTES - 1).equals(0) & ((address & 7 * _EIGHTH) < share)

    def load(self, array: Array, part: Part, point: Point) -> Value:
        if array.role == "scalar":
            return self._scalars[array]
        memory, offset = self._memories[array], self._offset(array, part, point)
        if point.lane is None or point.lane not in array.axes or point.width == 1:
            loaded = memory.load(offset)
        elif (stride := self._strides[array, point.lane]).known == 1:
            loaded = memory.load(offset, point.width, point.count)
        elif stride.known == 2:
            start = self._offset(array, None, point)
            pairs = memory.load(start, 2 * point.width, None if point.count is None else point.count * 2)
            loaded = self.machine.shuffle([pairs], range(part == "imag", 2 * point.width, 2))
        else:
            loaded = memory.gather(offset.held(), stride, point.width, point.count)
        return self.arithmetic.from_memory(loaded, array.dtype).held()

    def store(
        self, array: Array, parts: Mapping[Part, Value], point: Point, streaming: bool = False, in_place: bool = False
    ) -> None:
        """With `streaming`, whole aligned vectors go past the cache. For `in_place`, see `Memory.store`."""
        machine, memory, width = self.machine, self._memories[array], point.width
        values = {
            part: self.arithmetic.to_memory(value, array.dtype).to(memory.dtype).spread(width).held()
            for part, value in parts.items()
        }
        stride = self._strides[array, point.lane] if point.lane else machine.const(1, "int64")
        if width > 1 and stride.known != len(values):
            for part, value in values.items():
                memory.scatter(self._offset(array, part, point).held(), stride, value, point.count)
            return
        (part, value), count = next(iter(values.items())), point.count
        if len(values) == 2:
            picks = [lane + width * side for lane in range(width) for side in (0, 1)]
            part, value = None, machine.shuffle([values["real"], values["imag"]], picks)
            count = None if count is None else count * 2
        offset = self._offset(array, part, point).held()
        if not streaming or count is not None or value.lanes * dtypes.itemsize(value.dtype) % STREAM_BYTES:
            memory.store(offset, value, count, in_place)
            return
        with machine.when(self.can_stream(array, memory.address(offset))):
            memory.stream(offset, value)
        with machine.otherwise():
            memory.store(offset, value)


class Scratch:
    """Lays buffers out in a thread's scratch memory, with room for `capacity` positions along each axis."""

    def __init__(self, machine: Machine, base: Value, capacity: Mapping[str, int], used: int) -> None:
        self.machine, self.base, self.capacity, self.used = machine, base, capacity, used
        self._memories: dict[Buffer, Memory] = {}

    def size(self, buffer: Buffer) -> int:
        """In bytes."""
        return math.prod(self.capacity[axis] for axis in buffer.axes) * dtypes.itemsize(self._stored(buffer))

    def _stored(self, buffer: Buffer) -> str:
        return "int32" if buffer.dtype == "bool" else buffer.dtype

    def allocate(self, buffer: Buffer) -> None:
        if buffer not in self._memories:
            self._memories[buffer] = self.machine.memory(self.base + self.used, self._stored(buffer), "tile")
            # The odd line keeps buffers of equal size from falling into the same cache sets.
            self.used += (-(-self.size(buffer) // CACHE_LINE) | 1) * CACHE_LINE

    def with_copies(self, buffers: Iterable[Buffer]) -> "Scratch":
        """The same buffers, but for these, which get a second place."""
        other = copy.copy(self)
        other._memories = dict(self._memories)
        for buffer in buffers:
            del other._memories[buffer]
            other.allocate(buffer)
        return other

    def address(self, buffer: Buffer) -> Value:
        return self._memories[buffer].address(0)

    def _offset(self, buffer: Buffer, point: Point, axes: frozenset[str] | None = None) -> Value:
        offset = self.machine.const(0, "int64")
        for axis in buffer.axes:
            offset = offset * self.capacity[axis] + (point.at.get(axis, 0) if axes is None or axis in axes else 0)
        return offset

    def load(self, buffer: Buffer, point: Point, axes: frozenset[str] | None = None) -> Value:
        """`axes` are those that the value really has, if the buffer repeats it along others."""
        along = point.lane in buffer.axes and (axes is None or point.lane in axes)
        assert not along or point.width == 1 or buffer.axes[-1] == point.lane
        value = self._memories[buffer].load(self._offset(buffer, point, axes), point.width if along else 1)
        if buffer.dtype == "bool" and axes is not None and value.lanes < point.width:
            # LLVM takes five instructions to make a mask of one flag, and two to make it of a word.
            value = self.machine.opaque(value.bits_as("float32").spread(point.width)).bits_as("int32")
        return value < 0 if buffer.dtype == "bool" else value

    def store(self, buffer: Buffer, point: Point, value: Value) -> None:
        if buffer.dtype == "bool":
            value = self.machine.select(value, self.machine.const(-1, "int32"), 0)
        width = point.width if point.lane in buffer.axes else 1
        self._memories[buffer].store(self._offset(buffer, point), value.spread(width))
