"""A program as it will run: launches, each with its schedule."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Program, digest
from scanfold.schedules.launches import Launch, Sizes, volume, with_parts
from scanfold.schedules.plan import NO_AXIS
from scanfold.schedules.targets import Target

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Schedule:
    """The base of each back end's schedule: a frozen value whose `repr` can be pasted back into code."""

    @property
    def keeps_rows(self) -> bool:
        """Whether a row, or each part of a split one, stays on chip from pass to pass."""
        return False

    def describe(self) -> str:
        """In words, where the `repr` does not speak for itself."""
        return ""


@dataclass(frozen=True)
class Step:
    launch: Launch
    schedule: Schedule


@dataclass(frozen=True)
class Estimate:
    """What the cost model expects. `limit` is the time that the hardware allows any schedule, and `bound` says
    what takes the most of `seconds`, such as "memory"."""

    seconds: float
    limit: float
    bound: str
    bytes_moved: int
    merge_depth: int


class Backend(Protocol):
    """What `schedules.cpu` and `schedules.cuda` each provide. None of it imports TVM or sympy."""

    def space(self, launch: Launch, sizes: Sizes, target: Target) -> list[Schedule]:
        """Schedules worth trying: all legal, and at least one."""

    def adapt(self, launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> Schedule:
        """`schedule` if it is legal here, or its nearest form for this length. Raises `ArgumentError` if none."""

    def estimate(self, launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> Estimate:
        """The cost of all the steps that `expand` gives."""

    def expand(self, launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> list[Step]:
        """The launch rewritten, checked and split as the schedule needs."""


@dataclass(frozen=True)
class Solution:
    """`schedule` is that of the heaviest launch, which is the one that users choose and tune."""

    program: Program
    target: Target
    schedule: Schedule
    steps: tuple[Step, ...]

    @cached_property
    def digest(self) -> str:
        """Covers all that the code depends on."""
        return digest(self.program.arrays, self.steps, self.target.arch)

    @cached_property
    def workspaces(self) -> tuple[Array, ...]:
        written = (array for step in self.steps for array in step.launch.writes)
        return tuple(dict.fromkeys(array for array in written if array.role == "workspace"))

    @cached_property
    def fixed_sizes(self) -> dict[str, int]:
        """The sizes that are compiled in."""
        return {axis: size for step in self.steps for axis, size in step.launch.inner}

    def all_sizes(self, sizes: Sizes) -> dict[str, int]:
        """`sizes`, and those of the axes that the compiler added."""
        return with_parts({NO_AXIS: 1, **sizes}, (step.launch for step in self.steps))

    def workspace_offsets(self, sizes: Sizes) -> list[int]:
        """Where each workspace array starts in one allocation, in bytes, and last its whole size."""
        known, offsets = self.all_sizes(sizes), [0]
        for array in self.workspaces:
            size = volume(array.axes, known) * dtypes.itemsize(array.dtype)
            offsets.append(offsets[-1] + -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT)
        return offsets
