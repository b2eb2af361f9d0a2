"""The tuner's bench: workers that compile side by side, and one that runs candidates while all others rest.

Tuning bundles carry this module, so it imports only NumPy.
"""

from collections.abc import Iterator, Sequence
from math import inf
from multiprocessing.connection import wait
from statistics import median
from time import monotonic
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl.errors import ToolchainError
from scanfold.runtime.stands import Buildable, Builder, Bytes, Readings, Result, Runnable, Stand, Workload
from scanfold.runtime.workers import Failed, Worker
from scanfold.schedules.search import OutOfTime, Rejected

MAX_BUILDERS = 12


class Patience:
    """How long a step may take before it counts as hung: `first`, until a like step has shown what is usual."""

    def __init__(self, first: float, least: float) -> None:
        self.seconds, self._least, self._longest = first, least, 0.0

    def saw(self, seconds: float) -> None:
        self._longest = max(self._longest, seconds)
        self.seconds = max(self._least, 5 * self._longest)


class Builders:
    """Compiles candidates in parallel."""

    def __init__(self, candidates: Sequence[Buildable], threads: int) -> None:
        self.candidates, self.width = candidates, min(threads, MAX_BUILDERS)
        self.built: dict[int, Any] = {}  # What each candidate's `build` returned.
        self.building = Patience(first=120, least=20)
        self._builders = [Worker(Builder) for _ in range(self.width)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._builders:
            worker.stop()

    def build(self, ends: dict[int, float]) -> dict[int, str]:
        """See `Bench.build`."""
        problems = {number: "" for number in ends if number in self.built}
        waiting = (number for number in ends if number not in self.built and monotonic() < ends[number])
        busy: dict[Worker, tuple[int, float]] = {}
        while True:
            for worker, number in zip([idle for idle in self._builders if idle not in busy], waiting, strict=False):
                worker.send("build", self.candidates[number])
                busy[worker] = number, monotonic()
            if not busy:
                return problems
            problems |= self._collect(busy, ends)

    def _collect(self, busy: dict[Worker, tuple[int, float]], ends: dict[int, float]) -> Iterator[tuple[int, str]]:
        """Waits until some build ends or is overdue, and frees the workers of all such."""
        limits = {worker: min(ends[number], since + self.building.seconds) for worker, (number, since) in busy.items()}
        ready = wait([worker.connection for worker in busy], max(min(limits.values()) - monotonic(), 0))
        for worker, (number, since) in list(busy.items()):
            if worker.connection in ready:
                del busy[worker]
                try:
                    self.built[number] = worker.receive()
                    self.building.saw(monotonic() - since)
                    yield number, ""
                except Failed as failure:
                    yield number, f"did not compile: {failure}"
            elif monotonic() >= limits[worker]:
                del busy[worker]
                worker.stop()
                if limits[worker] < ends[number]:
                    yield number, f"did not compile within {limits[worker] - since:.0f} s"


class Rig(Builders):
    """A `Bench` for candidates that all compute one workload on `device`."""

    def __init__(self, candidates: Sequence[Runnable], workload: Workload, device: str, threads: int) -> None:
        super().__init__(candidates, threads)
        self.workload, self.threads = workload, threads
        self.running = Patience(first=30 + workload.traffic / 1e7, least=3)
        self._copies: list[float] = []
        self._stand = Worker(Stand, workload, device)
        self._is_set_up = False
        self._agreed: list[Bytes] | None = None  # The samples of the first candidate that passed.

    def __enter__(self) -> Self:
        self._stand.start()  # It sets up, which on a GPU takes seconds, while the first candidates compile.
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._stand.stop()

    @property
    def copy_seconds(self) -> float | None:
        """What a plain copy takes to move as many bytes as the arguments and results hold."""
        return median(self._copies) if self._copies else None

    def check(self, candidate: int, end: float) -> None:
        self._prepare(end)
        started = monotonic()
        readings: Readings = self._call(end, self.running.seconds, "read", candidate, self.candidates[candidate])
        if problem := self._fault(readings):
            self._stand.stop()  # It may have written anywhere, the arguments too.
            raise Rejected(problem)
        self._agreed = self._agreed or readings.samples
        self.running.saw(monotonic() - started)

    def time(self, candidate: int, end: float) -> float:
        self._prepare(end)
        if candidate == 0 or not self._copies:  # So the copy is timed in each round of the final too.
            self._copies.append(self._call(end, self.running.seconds, "time_copy", self.threads))
        return float(self._call(end, self.running.seconds, "time", candidate, self.candidates[candidate]))

    def _prepare(self, end: float) -> None:
        if not (self._is_set_up and self._stand.is_running):
            try:
                self._call(end, 600, "ready")
            except Rejected as reason:
                raise ToolchainError(f"cannot set up the data to tune on: {reason}") from None
            self._is_set_up = True

    def _call(self, end: float, patience: float, method: str, *args: object) -> Any:
        left = end - monotonic()
        if left <= 0:
            raise OutOfTime
        self._stand.send(method, *args)
        if not self._stand.connection.poll(max(min(end - monotonic(), patience), 0)):
            self._stand.stop()
            raise OutOfTime if left <= patience else Rejected(f"hung: no result within {patience:.0f} s")
        try:
            return self._stand.receive()
        except Failed as failure:
            self._stand.stop()  # An error on a CUDA device spoils the whole process.
            raise Rejected(str(failure)) from None

    def _fault(self, readings: Readings) -> str:
        if not readings.repeatable:
            return "wrong: it leaves results unwritten, or two runs differ"
        for at, result in enumerate(self.workload.results):
            if (error := distance(result, readings.corners[at], result.expected)) > result.tolerance:
                return f"wrong: result {at + 1} is off the reference by {error:.2g}"
            agreed = (self._agreed or readings.samples)[at]
            if (error := distance(result, readings.samples[at], agreed)) > 2 * result.tolerance:
                return f"wrong: at full size, result {at + 1} is off the first schedule's by {error:.2g}"
        return ""


def distance(result: Result, found: Bytes, expected: Bytes) -> float:
    """For floats, the largest error as a share of the largest finite value. For others, the share that differs."""
    ours, theirs = _decoded(result, found), _decoded(result, expected)
    if ours.dtype.kind not in "fc":
        return float(np.count_nonzero(ours != theirs) / max(ours.size, 1))
    if (np.isnan(ours) != np.isnan(theirs)).any():
        return inf
    scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0)) or 1.0
    with np.errstate(over="ignore"):  # An infinity counts as the largest number, since rounding may part the two.
        return float(np.abs(np.nan_to_num(ours) - np.nan_to_num(theirs)).max(initial=0)) / scale


def _decoded(result: Result, data: Bytes) -> NDArray[Any]:
    if result.dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(result.dtype)
