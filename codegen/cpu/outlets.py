"""Takes the results of runs of rows past the cache. Their pieces are scattered, and only whole lines stream well.

So a group of runs writes to a buffer, which goes out in memory order while the next group fills a second one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.machine import STREAM_BYTES
from scanfold.dsl.ir import Array

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests


class Outlet:
    """For one result. What waits to go out is from `source` to `end`, and belongs `shift` bytes further on."""

    def __init__(self, nests: Nests, array: Array) -> None:
        machine, buffer = nests.arithmetic.builder, nests.tiling.outlets[array]
        self.machine, self._streams = machine, nests.arrays.streams_runs
        first = nests.scratch.address(buffer).held()
        self._both = (first * 2 + nests.scratch.size(buffer) // 2).held()
        self._free = machine.variable(first, "free")
        self.source, self.end, self.shift = (machine.variable(machine.const(0, "int64"), "outlet") for _ in range(3))

    def place(self, address: Value, size: Value) -> Value:
        """Where a group writes the `size` bytes that belong at `address`: there, if they are not to be streamed."""
        streams = self._streams & ((address | size) & STREAM_BYTES - 1).equals(0)
        return self.machine.select(streams, self._free.value, address).held("place")

    def take(self, place: Value, address: Value, size: Value) -> None:
        """When the group is done."""
        self.empty()
        with self.machine.when(~place.equals(address)):
            for variable, value in ((self.source, place), (self.end, place + size), (self.shift, address - place)):
                variable.set(value)
            self._free.set(self._both - place)

    def has(self, size: int) -> Value:
        return self.source.value + size <= self.end.value

    def send(self, size: int) -> None:
        machine, start = self.machine, self.source.get()
        source, target = (machine.memory(at, "int32", "outlet") for at in (start, start + self.shift.value))
        for at in range(0, size // 4, STREAM_BYTES // 4):
            target.stream(machine.operand(at), source.load(at, STREAM_BYTES // 4))
        self.source.set(start + size)

    def empty(self) -> None:
        self.machine.keep_order()
        with self.machine.repeat_while(self.has(STREAM_BYTES)):
            self.send(STREAM_BYTES)
        self.machine.keep_order()
