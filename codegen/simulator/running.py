"""Runs a module on the simulator, in a process of its own, on copies of arrays that are in this one's memory."""

import ctypes
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.codegen.shipping.interface import Interface
from scanfold.codegen.simulator.building import Sanitizer, build, runner
from scanfold.codegen.tools import run_tool
from scanfold.dsl import dtypes
from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.dsl.ir import Array
from scanfold.runtime.arrays import Like
from scanfold.schedules.launches import Sizes

POISON = 0xFF
_MARGIN = 16384  # Poisoned bytes round each array.
_VECTOR_BYTES = 16  # An array keeps its address modulo this, so that a misaligned one stays so.
_REPORT_LINES, _QUOTED_LINES = 14, 3
Strides = Mapping[str, Mapping[str, int]]


class SimulationError(ToolchainError):
    """A fault that the simulator found in a kernel or its launcher."""


@dataclass(frozen=True)
class Simulation:
    """`source` is the text of a `.cu` that implements `interface`."""

    interface: Interface
    source: str
    arch: str
    sanitize: Sanitizer = None
    seed: int = 0

    def __call__(self, sizes: Sizes, strides: Strides, addresses: Sequence[int | float]) -> None:
        """Takes the address, or for a scalar the value, of each array, and writes the results there."""
        try:
            self._run(sizes, strides, addresses)
        except SimulationError as error:
            lines = self.source.split("\n")
            numbers = dict.fromkeys(map(int, re.findall(rf"\b{self.interface.name}\.cu:(\d+)", str(error))))
            quoted = "".join(f"\n{number:6}  {lines[number - 1].strip()}" for number in list(numbers)[:_QUOTED_LINES])
            raise SimulationError(f"{error}{quoted}") from None
        except (OSError, MemoryError) as error:
            raise ToolchainError(f"cannot run the simulator: {error}") from None

    def _run(self, sizes: Sizes, strides: Strides, addresses: Sequence[int | float]) -> None:
        plugin = build({f"{self.interface.name}.cu": self.source}, self.arch, "plugin", self.sanitize)
        places, end = [], _MARGIN
        for array, address in zip(self.interface.arrays, addresses, strict=True):
            places.append(_Place.after(end, array, sizes, strides[array.name], address))
            end = places[-1].end + _MARGIN
        before = np.full(end, POISON, np.uint8)
        for place in places:
            if place.array.role != "result":
                before[place.start : place.end] = place.original
        shape, steps = self.interface.numbers(sizes, strides)
        table = [word for p in places for word in (p.first, p.start, p.end, p.array.role == "result")]
        words = np.array([len(shape), len(steps), len(places), *shape, *steps, *table], np.int64)
        with tempfile.NamedTemporaryFile(prefix="scanfold-") as file:
            before.tofile(file.name)
            execute([runner(self.sanitize), plugin, self.interface.name, file.name], self.seed, words.tobytes(), plugin)
            after = np.fromfile(file.name, np.uint8)
        results = [(p, p.elements(after[p.start : p.end])) for p in places if p.array.role == "result"]
        for place, values in results:
            place.elements(before[place.start : place.end])[...] = values
        self._check_unchanged(places, before, after)
        for place, values in results:
            place.elements(place.original)[...] = values

    def _check_unchanged(self, places: Sequence["_Place"], expected: NDArray[Any], found: NDArray[Any]) -> None:
        if not np.array_equal(expected, found):
            offset = int(np.argmax(expected != found))
            place = min(places, key=lambda place: max(place.start - offset, offset - place.end))
            element = (offset - place.first) // dtypes.itemsize(place.array.dtype)
            name = self.interface.array_names[place.array.name]
            raise SimulationError(f"a kernel wrote outside its results, at element {element} of `{name}`")


@dataclass(frozen=True)
class _Place:
    """Where an array lies in the device's memory: `first` is its first element. `original` is the caller's bytes."""

    array: Array
    layout: Like
    original: NDArray[np.uint8]
    start: int
    first: int

    @classmethod
    def after(
        cls, offset: int, array: Array, sizes: Sizes, strides: Mapping[str, int], address: int | float
    ) -> "_Place":
        dtype = dtypes.computed_in(array.dtype) if array.role == "scalar" else array.dtype
        layout = Like(tuple(sizes[axis] for axis in array.axes), dtype, tuple(strides[axis] for axis in array.axes))
        low, high = layout.byte_range()
        if array.role == "scalar":
            with np.errstate(over="ignore"):
                original, address = np.array([address]).astype(dtype).view(np.uint8), 0
        else:
            memory = (ctypes.c_char * (high - low)).from_address(int(address) + low or 1)  # An empty tensor's is null.
            original = np.frombuffer(memoryview(memory), np.uint8)
        start = -(-offset // 256) * 256 + (int(address) + low) % _VECTOR_BYTES
        return cls(array, layout, original, start, start - low)

    @property
    def end(self) -> int:
        return self.start + len(self.original)

    def elements(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """A view of the array's own elements among the bytes from its start to its end."""
        size = dtypes.itemsize(self.layout.dtype)
        strides = [stride * size for stride in self.layout.strides] if len(memory) else None
        return np.ndarray(self.layout.shape, f"V{size}", memory, self.first - self.start, strides)


def execute(command: Sequence[str | Path], seed: int = 0, given: bytes = b"", code: Path | None = None) -> str:
    """Runs a program built for the simulator, and gives its output. `code` has the kernels, if the program does not."""
    try:
        environment = {"SCANFOLD_SIMULATOR_SEED": str(index(seed) % 2**64)}
    except TypeError:
        raise ArgumentError(f"a seed is an integer, not {seed!r}") from None
    environment["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0:verify_asan_link_order=0:color=never"
    done = subprocess.run(command, input=given, capture_output=True, env={**os.environ, **environment}, check=False)
    output, report = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    if done.returncode < 0:
        cause = signal.strsignal(-done.returncode)
        raise SimulationError(f'the simulated code crashed: {cause}. sanitize="address" shows where')
    if done.returncode:
        report = re.sub(r"<(0x\w+)>", lambda found: _line(code or Path(command[0]), found[1]), output + report)
        lines = [line for line in report.splitlines() if line.strip("= ")]
        raise SimulationError("\n".join([*lines[:_REPORT_LINES], f"(seed {seed})"]))
    return output


def _line(code: Path, offset: str) -> str:
    """The outermost of the inlined calls at an offset."""
    location = run_tool(["addr2line", "--inlines", "--basenames", "--exe", code, offset]).splitlines()[-1]
    return location.split(" (")[0]
