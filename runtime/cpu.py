"""Runs a solution on the CPU."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from scanfold.codegen.cpu.artifacts import Artifact, Row
from scanfold.runtime import threads
from scanfold.runtime.arrays import allocator, dense_strides, like, numpy_address
from scanfold.runtime.cache import cached
from scanfold.runtime.dispatch import Run
from scanfold.runtime.native import load_object
from scanfold.schedules import cpu_costs
from scanfold.schedules.cpu_tiling import CpuSchedule, Tiling
from scanfold.schedules.launches import Sizes, volume
from scanfold.schedules.steps import Solution

_WAKING_SECONDS = 40e-6  # The least work that pays for waking the workers, which takes the caller about 10 us.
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

    def bind(self, sizes: Sizes, strides: Mapping[str, Mapping[str, int]], device: str) -> Run:
        solution, pool = self.solution, threads.pool
        sizes, offsets = solution.all_sizes(sizes), solution.workspace_offsets(sizes)
        values = {("size", axis, ""): size for axis, size in sizes.items()}
        values |= {("stride", name, axis): stride for name in strides for axis, stride in strides[name].items()}
        for array, offset in zip(solution.workspaces, offsets, strict=False):
            dense = zip(array.axes, dense_strides([sizes[axis] for axis in array.axes]), strict=True)
            values |= {("offset", array.name, ""): offset} | {("stride", array.name, a): stride for a, stride in dense}
        words, shared = [pool.address, len(solution.steps)], False
        for number, (step, routine) in enumerate(zip(solution.steps, self.artifact.routines, strict=True)):
            units = math.prod(-(-sizes[axis] // span) for axis, span in routine.units)
            seconds = self._seconds(number, sizes)
            worth = max(int(seconds / cpu_costs.THREAD_SECONDS), 1)
            row = {
                Row.FUNCTION: self._functions[number].__chandle__(),
                Row.UNITS: units,
                Row.THREADS: min(worth, units),
                Row.WAKES: seconds >= _WAKING_SECONDS,
                Row.GRAIN: -(-units // worth),
                Row.SCRATCH_BYTES: routine.scratch[0]
                + routine.scratch[1] * -(-step.launch.length(sizes) // routine.tile),
                Row.LENGTH: Row.PARAMETERS + len(routine.parameters),
            }
            words += [*row.values(), *(values[parameter] for parameter in routine.parameters)]
            shared |= row[Row.THREADS] > 1
        table = np.array(words, np.int64)
        run, workspace_bytes = partial(threads.native()["run"], numpy_address(table)), offsets[-1]
        if not shared and not workspace_bytes:
            direct = partial(run, 0)
            direct.table = table  # type: ignore[attr-defined]  # The table must live as long as the call.
            return direct

        allocate = allocator(like(workspace_bytes, "uint8"))

        def call(*addresses: int | float, table: object = table) -> None:
            if shared and not pool.running:
                pool.start()
            workspace = allocate()
            run(numpy_address(workspace), *addresses)

        return call
