"""The table that tells the pool's native `run` what one call has to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from scanfold.codegen.cpu.artifacts import COPY_UNIT, Row, Table, in_order
from scanfold.runtime import pages
from scanfold.runtime.arrays import numpy_address
from scanfold.runtime.threads import native, pool
from scanfold.schedules.cpu_costs import THREAD_SECONDS

_WAKING_SECONDS = 40e-6  # The least work that pays for waking the workers, which takes the caller about 10 us.
_COPIED_A_SECOND = 15e9


@dataclass(frozen=True)
class Job:
    """A native routine, and about how long its `units` take on one thread."""

    function: Any
    units: int
    seconds: float
    scratch_bytes: int
    parameters: Sequence[int]

    @property
    def _worth(self) -> int:
        return max(int(self.seconds / THREAD_SECONDS), 1)

    @property
    def threads(self) -> int:
        return min(self._worth, self.units)

    @property
    def words(self) -> list[int]:
        row = {
            Row.FUNCTION: self.function.__chandle__(),
            Row.UNITS: self.units,
            Row.THREADS: self.threads,
            Row.WAKES: self.seconds >= _WAKING_SECONDS,
            Row.GRAIN: -(-self.units // self._worth),
            Row.SCRATCH_BYTES: self.scratch_bytes,
            Row.LENGTH: Row.PARAMETERS + len(self.parameters),
        }
        return [*in_order(row, Row.PARAMETERS), *self.parameters]


@cache
def entry(name: str) -> Any:
    """One that holds Python's lock, and gives it up by itself where that pays."""
    function = native().get_function(name)
    function.release_gil = False
    return function


@cache
def _routine(name: str) -> Any:
    return native()[name]


def copy_job(array: int, offset: int, size: int) -> Job:
    """Copies `size` bytes from that place in the workspace to the array with that number."""
    return Job(_routine("copy"), -(-size // COPY_UNIT), size / _COPIED_A_SECOND, 0, [array, offset, size])


def chain_job(links: Sequence[Job], parts: int, backward: bool) -> Job:
    """Takes each unit through three jobs at once. A row has that many `parts`, each a unit."""
    seconds, scratch = sum(job.seconds for job in links), max(job.scratch_bytes for job in links)
    parameters = [parts, backward, *(word for job in links for word in job.words)]
    return Job(_routine("chain"), links[0].units, seconds, scratch, parameters)


class Runner:
    """Runs jobs in turn, given the address of each array.

    `shared` is whether any is worth two threads. Where it `borrows`, the workspace is large, and comes from Python.
    """

    def __init__(self, jobs: Sequence[Job], workspace_bytes: int) -> None:
        self.borrows, self.shared = workspace_bytes >= pages.LARGE_BYTES, any(job.threads > 1 for job in jobs)
        head = {
            Table.POOL: pool.address,
            Table.COUNT: len(jobs),
            Table.WORKSPACE_BYTES: 0 if self.borrows else workspace_bytes,
            Table.RELEASES: sum(job.seconds for job in jobs) >= THREAD_SECONDS,  # Less would not pay for the lock.
        }
        self._table = np.array([*in_order(head, Table.ROWS), *(word for job in jobs for word in job.words)], np.int64)
        self.address, self._workspace_bytes, self._run = numpy_address(self._table), workspace_bytes, entry("run")

    def __call__(self, *addresses: int | float) -> None:
        if self.shared and not pool.running:
            pool.start()
        workspace = pages.borrow(self._workspace_bytes) if self.borrows else None
        self._run(self.address, 0 if workspace is None else numpy_address(workspace), *addresses)
