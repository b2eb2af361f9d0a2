"""Runs a solution on the CPU."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from scanfold.codegen.cpu.artifacts import Artifact
from scanfold.runtime.arrays import dense_strides
from scanfold.runtime.cache import cached
from scanfold.runtime.dispatch import Run
from scanfold.runtime.jobs import Job, Runner, chain_job, copy_job
from scanfold.runtime.native import load_object
from scanfold.schedules import cpu_costs
from scanfold.schedules.cpu_tiling import CpuSchedule, Tiling
from scanfold.schedules.launches import Sizes, volume
from scanfold.schedules.steps import WORKSPACE_ALIGNMENT, Solution

_loaded: dict[str, "CpuExecutable"] = {}


def load(solution: Solution) -> "CpuExecutable":
    def build() -> Artifact:
        from scanfold.codegen.cpu import routines

        return routines.build(solution)

    if solution.digest not in _loaded:
        _loaded[solution.digest] = CpuExecutable(solution, cached("cpu", solution.digest, build))
    return _loaded[solution.digest]


class CpuExecutable:
    def __init__(self, solution: Solution, artifact: Artifact) -> None:
        self.solution, self.artifact = solution, artifact
        self._densities: dict[int, float] = {}

    @property
    def source(self) -> str:
        """LLVM IR."""
        return self.artifact.source

    @cached_property
    def _functions(self) -> list[Any]:
        module = load_object(self.artifact.code)
        return [module[routine.name] for routine in self.artifact.routines]

    def _seconds(self, number: int, sizes: Sizes) -> float:
        """Roughly how long a step takes on one thread. The model is asked once, and scaled for other sizes."""
        step = self.solution.steps[number]
        assert isinstance(step.schedule, CpuSchedule)
        positions = volume(step.launch.parallel, sizes) * step.launch.length(sizes)
        if positions and number not in self._densities:
            tiling = Tiling(step.launch, step.schedule, self.solution.target)
            self._densities[number] = (
                cpu_costs.unit_seconds(tiling, sizes) * cpu_costs.unit_count(tiling, sizes) / positions
            )
        return self._densities.get(number, 0) * positions

    def bind(
        self, sizes: Sizes, strides: Mapping[str, Mapping[str, int]], device: str, aside: Sequence[str] = ()
    ) -> Run:
        solution = self.solution
        sizes, offsets = solution.all_sizes(sizes), solution.workspace_offsets(sizes)
        values = {("size", axis, ""): size for axis, size in sizes.items()}
        values |= {("stride", name, axis): stride for name in strides for axis, stride in strides[name].items()}
        values["eighths", "", ""] = cpu_costs.streamed_eighths(solution.program.arrays, sizes)
        for array, offset in zip(solution.workspaces, offsets, strict=False):
            dense = zip(array.axes, dense_strides([sizes[axis] for axis in array.axes]), strict=True)
            values |= {("offset", array.name, ""): offset} | {("stride", array.name, a): stride for a, stride in dense}
        jobs, copies, used = [], [], offsets[-1]
        for number, array in enumerate(solution.program.arrays):
            values["offset", array.name, ""] = used if array.name in aside else -1
            if array.name in aside:
                size = cpu_costs.bytes_of(array, sizes)
                copies.append(copy_job(number, used, size))
                used += -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        for number, (step, routine) in enumerate(zip(solution.steps, self.artifact.routines, strict=True)):
            units = math.prod(-(-sizes[axis] // span) for axis, span in routine.units)
            scratch = routine.scratch[0] + routine.scratch[1] * -(-step.launch.length(sizes) // routine.tile)
            parameters = [values[parameter] for parameter in routine.parameters]
            jobs.append(Job(self._functions[number], units, self._seconds(number, sizes), scratch, parameters))
            # A chain is three steps, of which the last two are linked.
            if step.launch.linked and (link := solution.steps[number - 1].launch).linked:
                jobs[-3:] = [chain_job(jobs[-3:], sizes[link.sweep], link.folds[0].reverse)]
        return Runner(jobs + copies, used)
