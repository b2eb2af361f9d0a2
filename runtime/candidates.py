"""Schedules in a form that the tuner's workers can build and run."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from scanfold.dsl.ir import Node, walk
from scanfold.runtime import threads
from scanfold.runtime.dispatch import Run, load
from scanfold.schedules.choice import Choices
from scanfold.schedules.launches import Sizes
from scanfold.schedules.steps import Schedule, Solution


@dataclass(frozen=True)
class _Scheduled:
    choices: Choices
    schedule: Schedule

    @cached_property
    def solution(self) -> Solution:
        return self.choices.solve(self.schedule)

    def __getstate__(self) -> dict[str, Any]:
        """With the nodes first and in order, pickle need not recurse through a long chain of them."""
        roots: list[Node] = [store.value for store in self.choices.program.stores]
        roots += [node for _, node in self.choices.program.conditions]
        roots += [root for launch in self.choices.launches for root in launch.roots]
        return {"_nodes": list(walk(roots)), **vars(self)}


@dataclass(frozen=True)
class Candidate(_Scheduled):
    """Runs as an ordinary call would. Its code passes from one worker to the other through the disk cache."""

    sizes: Sizes
    corner: Sizes
    strides: Mapping[str, Mapping[str, int]]
    device: str
    thread_count: int

    def build(self) -> None:
        if self.device == "cpu":
            load(self.solution)
            threads.native()
        else:
            _compiled_for_cuda(self.solution)

    def bind(self, corner: bool) -> Run:
        threads.set_num_threads(self.thread_count)
        return load(self.solution).bind(self.corner if corner else self.sizes, self.strides, self.device)


@dataclass(frozen=True)
class CountedCandidate(_Scheduled):
    """CUDA code for a device that is not at hand: it is only compiled, for the compiler's report."""

    def build(self) -> list[tuple[int, int]]:
        """The registers and the spilled bytes of each step."""
        return _compiled_for_cuda(self.solution)


def _compiled_for_cuda(solution: Solution) -> list[tuple[int, int]]:
    from scanfold.runtime import cuda

    return [(kernel.registers, kernel.spill_bytes) for kernel in cuda.load(solution).resources]
