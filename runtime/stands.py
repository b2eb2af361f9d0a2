"""A test stand: runs and times candidates on its own copy of the data, in a worker process.

Tuning bundles carry this module, so it imports only NumPy, and torch for a CUDA device.
"""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from statistics import median
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Run = Callable[..., None]
_POISONS = (0xFF, 0x5A)  # All bits set is NaN in every float type.
_SAMPLE = 1 << 16
_TIMING_SECONDS = 0.02
_LARGEST_COPY = 1 << 28


class Buildable(Protocol):
    def build(self) -> object: ...


class Runnable(Buildable, Protocol):
    """A candidate. It is pickled, to be built in one process and run in another."""

    def bind(self, corner: bool) -> Run:
        """For the whole problem or its corner. The result takes each array's address, or a scalar's value."""


@dataclass(frozen=True)
class Argument:
    """`size` bytes, filled with copies of `pattern`. The first element is at `offset`."""

    size: int
    offset: int
    pattern: Bytes


@dataclass(frozen=True)
class Result:
    """A dense array. Its corner has `shape` and `strides`, in elements, and should hold the bytes `expected`."""

    dtype: str
    itemsize: int
    count: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    expected: Bytes
    tolerance: float


@dataclass(frozen=True)
class Workload:
    """The data of one call. `traffic` counts the bytes of its arguments and results.

    The reference loop is too slow for a large problem, so it covers a *corner*: the same arrays and strides,
    with smaller sizes.
    """

    arguments: tuple[Argument | int | float, ...]
    results: tuple[Result, ...]
    traffic: int


@dataclass(frozen=True)
class Readings:
    """For each result, the bytes of its corner, and of a fixed sample of the whole. `repeatable` says that two
    whole runs, on differently poisoned results, gave the same bits: so every element was written."""

    corners: list[Bytes]
    samples: list[Bytes]
    repeatable: bool


def positions(shape: Sequence[int], strides: Sequence[int]) -> NDArray[np.int64]:
    """The offset of each element of a strided array."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return offsets


class Host:
    """Memory and timing on the CPU. Calls run back to back, so data that fits the caches is timed from them."""

    arrays: Any = np
    device = "cpu"

    def empty(self, size: int) -> Any:
        return self.arrays.empty(size, dtype=self.arrays.uint8, device=self.device)

    def address(self, buffer: Any) -> int:
        return int(buffer.ctypes.data)

    def download(self, buffer: Any) -> Bytes:
        return np.asarray(buffer)

    def time(self, call: Callable[[], object]) -> float:
        def mean(repeats: int) -> float:
            start = perf_counter()
            for _ in range(repeats):
                call()
            return (perf_counter() - start) / repeats

        first = mean(1)
        if first > 10 * _TIMING_SECONDS:
            return first
        repeats, samples, end = max(1, int(2e-4 / mean(1))), list[float](), perf_counter() + _TIMING_SECONDS
        while not samples or perf_counter() < end:
            samples.append(mean(repeats))
        return median(samples)

    def time_copy(self, source: Any, destination: Any, threads: int) -> float:
        """With one thread or with all, whichever is quicker."""
        parts = np.array_split(destination, threads), np.array_split(source, threads)
        with ThreadPoolExecutor(threads) as pool:
            return min(
                self.time(partial(np.copyto, destination, source)),
                self.time(lambda: list(pool.map(np.copyto, *parts))),
            )


class Cuda(Host):
    """Memory and timing on a CUDA device, through torch: with events, and from a cold cache."""

    def __init__(self, device: str) -> None:
        import torch

        self.arrays, self.device = torch, device
        torch.cuda.set_device(torch.device(device).index or 0)
        # Clearing this also keeps the device busy while the next call is launched, so the launch is not timed.
        self._eraser = self.empty(1 << 28)

    def address(self, buffer: Any) -> int:
        return int(buffer.data_ptr())

    def download(self, buffer: Any) -> Bytes:
        return np.asarray(buffer.cpu())

    def time(self, call: Callable[[], object]) -> float:
        call()
        once = self._time(call, 1)
        if once > _TIMING_SECONDS:
            return once
        return self._time(call, int(min(max(_TIMING_SECONDS / (once + 1e-4), 3), 100)))

    def _time(self, call: Callable[[], object], repeats: int) -> float:
        cuda = self.arrays.cuda
        pairs = [(cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(repeats)]
        for start, end in pairs:
            self._eraser.zero_()
            start.record()
            call()
            end.record()
        cuda.synchronize()
        return median(float(start.elapsed_time(end)) for start, end in pairs) / 1000

    def time_copy(self, source: Any, destination: Any, threads: int) -> float:
        return self.time(partial(destination.copy_, source))


@cache
def machine(device: str) -> Host:
    return Host() if device == "cpu" else Cuda(device)


class Builder:
    """What a worker that compiles holds."""

    def __init__(self) -> None:
        _without_torch()

    def build(self, candidate: Buildable) -> object:
        return candidate.build()


class Stand:
    """What the worker that runs candidates holds."""

    def __init__(self, workload: Workload, device: str) -> None:
        if device == "cpu":
            _without_torch()
        self.workload, self.machine = workload, machine(device)
        self._held: list[Any] = []
        self._arguments = [self._upload(item) if isinstance(item, Argument) else item for item in workload.arguments]
        self._results = [
            [self.machine.empty(item.count * item.itemsize) for item in workload.results] for _ in _POISONS
        ]
        self._runs: dict[int, Run] = {}
        self._copied = [self.machine.empty(min(workload.traffic // 2 + 1, _LARGEST_COPY)) for _ in _POISONS]
        self._copied[0][:], self._copied[1][:] = _POISONS

    def ready(self) -> None:
        """Returns once the data is in place."""

    def read(self, number: int, candidate: Runnable) -> Readings:
        results, rng = self.workload.results, np.random.default_rng(0)
        self._poisoned(candidate.bind(corner=True), 0)
        corners = [self._gather(at, positions(item.shape, item.strides).ravel()) for at, item in enumerate(results)]
        run = self._runs[number] = candidate.bind(corner=False)
        self._poisoned(run, 0)
        self._poisoned(run, 1)
        repeatable = all(bool((first == second).all()) for first, second in zip(*self._results, strict=True))
        picks = [
            np.sort(rng.integers(item.count, size=_SAMPLE)) if item.count > _SAMPLE else np.arange(item.count)
            for item in results
        ]
        return Readings(corners, [self._gather(at, places) for at, places in enumerate(picks)], repeatable)

    def time(self, number: int, candidate: Runnable) -> float:
        if number not in self._runs:
            self._runs[number] = candidate.bind(corner=False)
        return self.machine.time(partial(self._runs[number], *self._addresses(0)))

    def time_copy(self, threads: int) -> float:
        """What a plain copy takes to move as many bytes as the arguments and results hold."""
        source, destination = self._copied
        return self.machine.time_copy(source, destination, threads) * self.workload.traffic / (2 * len(source))

    def _upload(self, argument: Argument) -> int:
        buffer, filled = self.machine.empty(argument.size), min(argument.size, len(argument.pattern))
        buffer[:filled] = self.machine.arrays.asarray(argument.pattern[:filled], device=self.machine.device)
        while more := min(filled, argument.size - filled):
            buffer[filled : filled + more] = buffer[:more]
            filled += more
        self._held.append(buffer)
        return self.machine.address(buffer) + argument.offset

    def _addresses(self, twin: int) -> list[int | float]:
        return [*self._arguments, *map(self.machine.address, self._results[twin])]

    def _poisoned(self, run: Run, twin: int) -> None:
        for buffer in self._results[twin]:
            buffer[:] = _POISONS[twin]
        run(*self._addresses(twin))

    def _gather(self, at: int, places: NDArray[np.int64]) -> Bytes:
        result = self.workload.results[at]
        elements = self._results[0][at].reshape(result.count, result.itemsize)
        return self.machine.download(elements[self.machine.arrays.asarray(places, device=self.machine.device)]).ravel()


def _without_torch() -> None:
    """TVM imports torch wherever it is installed, which would cost each worker seconds of the budget."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
