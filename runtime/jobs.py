"""The table that tells the pool's native `run` what one call has to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.codegen.cpu.artifacts import COPY_UNIT, Row, Table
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
        return [*map(row.__getitem__, sorted(row)), *self.parameters]


@cache
def entry(name: str, release_gil: bool) -> Any:
    """A short call keeps the lock, which costs less than taking it again."""
    function = native().get_function(name)
    function.release_gil = release_gil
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


@dataclass(frozen=True)
class Steps:
    """What the native `run` needs for a call. `shared` is whether any job is worth two threads.

    Where it `borrows`, the workspace is large, and its caller brings it.
    """

    table: NDArray[np.int64]
    shared: bool
    releases_gil: bool
    borrows: bool


def runner(jobs: Sequence[Job], workspace_bytes: int) -> Callable[..., None]:
    """Runs the jobs in turn, given the address of each array. It has `steps`, which must live as long as it does."""
    borrows, shared = workspace_bytes >= pages.LARGE_BYTES, any(job.threads > 1 for job in jobs)
    head = {Table.POOL: pool.address, Table.COUNT: len(jobs), Table.WORKSPACE_BYTES: 0 if borrows else workspace_bytes}
    table = np.array([*map(head.__getitem__, sorted(head)), *(word for job in jobs for word in job.words)], np.int64)
    steps = Steps(table, shared, sum(job.seconds for job in jobs) >= THREAD_SECONDS, borrows)
    run = partial(entry("run", steps.releases_gil), numpy_address(table))

    def call(*addresses: int | float) -> None:
        if shared and not pool.running:
            pool.start()
        workspace = pages.borrow(workspace_bytes) if borrows else None
        run(0 if workspace is None else numpy_address(workspace), *addresses)

    chosen: Callable[..., None] = call if shared or borrows else partial(run, 0)
    vars(chosen)["steps"] = steps
    return chosen
