"""Emits a launch as a routine over a range of units: blocks of rows, passes over tiles, and the redo."""

from typing import Any

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.artifacts import Artifact, Frame, Routine
from scanfold.codegen.cpu.functions import CpuArithmetic
from scanfold.codegen.cpu.machine import Machine, assemble
from scanfold.codegen.cpu.nests import Nests
from scanfold.codegen.cpu.places import Arrays, Point, Scratch
from scanfold.codegen.cpu.pool import Claims
from scanfold.schedules.cpu_tiling import CpuSchedule, Tiling
from scanfold.schedules.stages import Buffer, Stage, Sweep, Transpose
from scanfold.schedules.steps import Solution, Step


def build(solution: Solution) -> Artifact:
    emitted = [_Emitter(solution, step).emit(f"launch_{number}") for number, step in enumerate(solution.steps)]
    code, source = assemble([function for function, _ in emitted], solution.target)
    return Artifact(code, source, tuple(routine for _, routine in emitted))


class _Emitter:
    def __init__(self, solution: Solution, step: Step) -> None:
        assert isinstance(step.schedule, CpuSchedule)
        self.launch, self.machine = step.launch, Machine(solution.target)
        self.arithmetic = CpuArithmetic(self.machine)
        self.arrays = Arrays(self.arithmetic, solution.program, step.launch)
        self.fast = Tiling(step.launch, step.schedule, solution.target)
        self.careful = self.fast.careful() if step.launch.redo else None
        self.base = self.machine.words.load(Frame.SCRATCH)
        self.scratches: dict[Tiling, Scratch] = {}
        self.checkpoints: dict[Buffer, int] = {}
        self.fixed_bytes = self.tile_bytes = 0
        for tiling in filter(None, (self.fast, self.careful)):
            scratch = self.scratches[tiling] = Scratch(self.machine, self.base, tiling.capacity, self.fixed_bytes)
            for buffer in tiling.buffers:
                scratch.allocate(buffer)
            self.fixed_bytes = scratch.used
            for buffer in (saved for item in tiling.pipeline.items if isinstance(item, Sweep) for saved in item.saved):
                self.checkpoints[buffer] = self.tile_bytes
                self.tile_bytes += scratch.size(buffer)

    def emit(self, name: str) -> tuple[Any, Routine]:
        machine, arrays, launch = self.machine, self.arrays, self.launch
        claims = Claims(machine)
        unit = machine.variable(claims.next(), "unit")
        with machine.repeat_while(unit.value >= 0):
            rest = unit.get()
            for axis, span in reversed(self.fast.units[1:]):
                count = ((arrays.sizes[axis] + (span - 1)) // span).held()
                arrays.origin[axis], rest = (rest % count * span).held(), (rest // count).held()
            for axis, span in self.fast.units[:1]:
                arrays.origin[axis] = (rest * span).held()
            self._group() if launch.group else self._block()
            unit.set(claims.next())
        if machine.streams:
            machine.run(machine.call("drain", "void"))
        scratch = self.fixed_bytes, self.tile_bytes
        tile = min(tiling.schedule.tile for tiling in self.scratches)
        return machine.function(name), Routine(name, tuple(arrays.parameters), self.fast.units, scratch, tile)

    def _rows(self, most: int) -> Value:
        """How many rows, up to `most`, there are from the current one on."""
        axis = self.fast.schedule.rows
        if axis is None or most == 1:
            return self.machine.const(1, "int64")
        return (self.arrays.sizes[axis] - self.arrays.origin[axis]).min(most).held("rows")

    def _move(self, start: Value | None, by: Value) -> None:
        if (axis := self.fast.schedule.rows) and start is not None:
            self.arrays.origin[axis] = (start + by).held("row")

    def _is_suspect(self, row: Value) -> Value:
        axis, suspect = self.fast.schedule.rows, self.fast.pipeline.suspect
        assert suspect is not None
        return self.scratches[self.fast].load(suspect, Point({axis: row} if axis else {}))

    def _block(self) -> None:
        machine, schedule = self.machine, self.fast.schedule
        start, rows, never = (
            self.arrays.origin.get(schedule.rows or ""),
            self._rows(schedule.block),
            machine.const(False, "bool"),
        )
        self._pipeline(self.fast, rows, never)
        if self.careful:
            with machine.loop(rows, "row") as row, machine.rarely(self._is_suspect(row)):
                self._move(start, row)
                self._pipeline(self.careful, self._rows(1), never)

    def _group(self) -> None:
        machine, block, group = self.machine, self.fast.schedule.block, self.launch.group
        assert group is not None
        start, rows = self.arrays.origin[group.axis], self._rows(group.span)
        self.arrays.origin[group.part] = (start // group.span).held("part")
        suspect = machine.variable(machine.const(False, "bool"), "suspect")
        with machine.loop((rows + (block - 1)) // block, "block") as number:
            self._move(start, number * block)
            present = self._rows(block)
            self._pipeline(self.fast, present, number > 0)
            if self.careful:
                with machine.loop(present, "row") as row:
                    suspect.set(suspect.value | self._is_suspect(row))
        if self.careful:
            with machine.rarely(suspect.value), machine.loop(rows, "row") as row:
                self._move(start, row)
                self._pipeline(self.careful, self._rows(1), row > 0)

    def _pipeline(self, tiling: Tiling, rows: Value, adding: Value) -> None:
        machine, launch = self.machine, self.launch
        if tiling is self.careful and machine.streams:  # What is redone must land after what it replaces.
            machine.run(machine.call("drain", "void"))
        extent = {axis: machine.const(size, "int64") for axis, size in launch.inner}
        if tiling.schedule.rows:
            extent[tiling.schedule.rows] = rows
        nests = Nests(self.arithmetic, self.arrays, self.scratches[tiling], tiling, extent, adding, {})
        for item in tiling.pipeline.items:
            self._sweep(nests, item) if isinstance(item, Sweep) else _nest(nests, item)

    def _sweep(self, nests: Nests, sweep: Sweep) -> None:
        machine, arrays, launch, schedule = self.machine, self.arrays, self.launch, nests.tiling.schedule
        start, length = machine.const(0, "int64"), arrays.sizes[launch.sweep]
        if launch.split:
            start = (arrays.origin[launch.split.part] * launch.split.span).held("start")
            length = (length - start).min(launch.split.span).held("length")
        tiles = machine.operand(1 if schedule.resident else ((length + (schedule.tile - 1)) // schedule.tile).held())
        with machine.loop(tiles, "tile") as step:
            tile = (tiles - 1 - step).held() if sweep.reverse else step
            arrays.origin[launch.sweep] = (start + tile * schedule.tile).held("position")
            nests.extent[launch.sweep] = (length - tile * schedule.tile).min(schedule.tile).held("extent")
            checkpoint = self.base + self.fixed_bytes + tile * self.tile_bytes
            for carry in sweep.saved:
                machine.copy(
                    checkpoint + self.checkpoints[carry], nests.scratch.address(carry), nests.scratch.size(carry)
                )
            for carry, saved in sweep.restored:
                machine.copy(
                    nests.scratch.address(carry), checkpoint + self.checkpoints[saved], nests.scratch.size(carry)
                )
            for item in sweep.body:
                _nest(nests, item)


def _nest(nests: Nests, item: Stage | Transpose) -> None:
    nests.stage(item) if isinstance(item, Stage) else nests.transpose(item)
