"""Emits a launch as a routine over the units that it claims: blocks of rows, passes over tiles, and the redo."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.artifacts import Artifact, Frame, Routine
from scanfold.codegen.cpu.functions import CpuArithmetic
from scanfold.codegen.cpu.joins import can_join, joined_rows
from scanfold.codegen.cpu.machine import Machine, assemble
from scanfold.codegen.cpu.nests import Nests
from scanfold.codegen.cpu.packs import whole_packs
from scanfold.codegen.cpu.places import Arrays, Point, Scratch
from scanfold.codegen.cpu.pool import Claims
from scanfold.codegen.cpu.runs import in_runs
from scanfold.codegen.cpu.transposes import transpose
from scanfold.schedules.cpu_alarms import lone_stage
from scanfold.schedules.cpu_joins import join
from scanfold.schedules.cpu_tiling import CACHE_LINE, CpuSchedule, Overlap, Tiling
from scanfold.schedules.stages import Buffer, Stage, Sweep, Transpose
from scanfold.schedules.steps import Solution, Step

# A vector that is shifted to its result's alignment reads past a buffer: less than a line's elements, of 8 bytes each.
_SPARE_BYTES = CACHE_LINE * 8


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
        self.calm = self.machine.variable(self.machine.const(True, "bool"), "calm")  # No block has raised an alarm.
        self.scratches: dict[Tiling, Scratch] = {}
        self.checkpoints: dict[Buffer, int] = {}
        self.fixed_bytes = self.tile_bytes = 0
        for tiling in filter(None, (self.careful, self.fast)):
            scratch = self.scratches[tiling] = Scratch(self.machine, self.base, tiling.capacity, self.fixed_bytes)
            for buffer in tiling.buffers:
                scratch.allocate(buffer)
            self.fixed_bytes = scratch.used
            for buffer in (saved for item in tiling.pipeline.items if isinstance(item, Sweep) for saved in item.saved):
                self.checkpoints[buffer] = self.tile_bytes
                self.tile_bytes += scratch.size(buffer)
        self.late_scratch = scratch.with_copies(self.fast.overlap.saved if self.fast.overlap else ())
        self.fixed_bytes = self.late_scratch.used + _SPARE_BYTES

    def emit(self, name: str) -> tuple[Any, Routine]:
        machine, arrays, overlap = self.machine, self.arrays, self.fast.overlap
        claims, going = Claims(machine), machine.variable(machine.const(True, "bool"), "going")
        work = self._overlapped(overlap) if overlap else self._in_turn
        with machine.repeat_while(going.value):
            rest = claims.next()
            going.set(rest >= 0)
            for axis, span in reversed(self.fast.units[1:]):
                count = ((arrays.sizes[axis] + (span - 1)) // span).max(1).held()
                arrays.origin[axis], rest = (rest % count * span).held(), (rest // count).held()
            for axis, span in self.fast.units[:1]:
                arrays.origin[axis] = (rest * span).held()
            work(going.get())
        if self.fast.schedule.streaming:
            machine.drain()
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

    def _any_suspect(self, rows: Value) -> Value:
        found = self.machine.variable(self.machine.const(0, "int32"), "suspect")
        if self.careful:
            with self.machine.loop(rows, "row") as row:
                found.set(found.value | self._is_suspect(row).to("int32"))
        return found.get() > 0

    def _redo(self, rows: Value) -> None:
        machine, start = self.machine, self.arrays.origin.get(self.fast.schedule.rows or "")
        if self.careful:
            with machine.loop(rows, "row") as row, machine.rarely(self._is_suspect(row)):
                self._move(start, row)
                self._pipeline(self._nests(self.careful, self._rows(1)))

    def _in_turn(self, claimed: Value) -> None:
        with self.machine.when(claimed):
            self._group() if self.launch.group else self._block()

    def _block(self) -> None:
        rows = self._rows(self.fast.schedule.block)
        if stage := lone_stage(self.fast):
            done = self._alone(stage, rows)
            self._move(self.arrays.origin[self.fast.schedule.rows or ""], done)
            rows = (rows - done).held("rows")
        with self.machine.unless_known(rows > 0):
            self._pipeline(self._nests(self.fast, rows))
            with self.machine.rarely(self._any_suspect(rows)):
                self._redo(rows)

    def _alone(self, stage: Stage, rows: Value) -> Value:
        """Tries a block with no checks by row. Gives how many of its rows are done."""
        machine, sweep, nests = self.machine, self.launch.sweep, self._nests(self.fast, rows)
        done, order = machine.variable(machine.const(0, "int64"), "done"), self.fast.pipeline.nests
        self.arrays.origin[sweep], nests.extent[sweep] = machine.const(0, "int64"), self.arrays.sizes[sweep]
        for shared in order[: order.index(stage)]:
            if isinstance(shared, Stage) and self.fast.schedule.rows not in shared.domain:
                nests.stage(shared)
        if self.fast.turns(stage):
            return in_runs(nests, stage, self.calm).held("done")
        joins = machine.const(False, "bool")
        if found := join(self.fast):
            with machine.when(joins := can_join(nests, found)):
                done.set(joined_rows(nests, found))
        if self.fast.pack(stage) > 1:
            with machine.when(~joins & rows.equals(self.fast.schedule.block) & self.calm.value):
                self.calm.set(~whole_packs(nests, stage, jumpy=True).has_found())
                done.set(machine.select(self.calm.value, rows, 0))
        return done.get()

    def _overlapped(self, overlap: Overlap) -> Callable[[Value], None]:
        """Like `_in_turn`. A late stage runs by itself where the next block is smaller or absent, or a redo waits."""
        machine, arrays, zero = self.machine, self.arrays, self.machine.const(0, "int64")
        origin = {axis: machine.variable(zero, "behind") for axis in self.launch.parallel}
        waiting, suspect = machine.variable(zero, "waiting"), machine.variable(machine.const(False, "bool"), "suspect")

        def behind() -> Nests:
            nests = self._nests(self.fast, waiting.get())
            nests.extent[self.launch.sweep] = arrays.sizes[self.launch.sweep]
            return replace(nests, arrays=arrays.at({a: v.get() for a, v in origin.items()}), scratch=self.late_scratch)

        def work(claimed: Value) -> None:
            here, rows = arrays.origin, machine.select(claimed, self._rows(self.fast.schedule.block), 0).held("rows")
            with machine.when((waiting.value > rows) | suspect.value):
                last = behind()
                last.stage(overlap.late)
                with machine.rarely(suspect.value):
                    arrays.origin = last.arrays.origin
                    self._redo(waiting.get())
                    arrays.origin = here
                waiting.set(0)
            with machine.when(claimed):
                nests = replace(self._nests(self.fast, self._rows(self.fast.schedule.block)), behind=behind())
                self._pipeline(nests)
                assert nests.behind is None
                for buffer in overlap.saved:
                    size = nests.scratch.size(buffer)
                    machine.copy(self.late_scratch.address(buffer), nests.scratch.address(buffer), size)
                for axis, variable in origin.items():
                    variable.set(here[axis])
                waiting.set(rows)
                suspect.set(self._any_suspect(rows))

        return work

    def _group(self) -> None:
        machine, block, group = self.machine, self.fast.schedule.block, self.launch.group
        assert group is not None
        start, rows = self.arrays.origin[group.axis], self._rows(group.span)
        self.arrays.origin[group.part] = (start // group.span).held("part")
        suspect = machine.variable(machine.const(False, "bool"), "suspect")
        with machine.loop((rows + (block - 1)) // block, "block") as number:
            self._move(start, number * block)
            present = self._rows(block)
            self._pipeline(self._nests(self.fast, present, number > 0))
            suspect.set(suspect.value | self._any_suspect(present))
        if self.careful:
            with machine.rarely(suspect.value), machine.loop(rows, "row") as row:
                self._move(start, row)
                self._pipeline(self._nests(self.careful, self._rows(1), row > 0))

    def _nests(self, tiling: Tiling, rows: Value, adding: Value | bool = False) -> Nests:
        extent = {axis: self.machine.const(size, "int64") for axis, size in self.launch.inner}
        extent[tiling.schedule.rows or ""] = rows
        begun = self.machine.operand(adding, "bool")
        return Nests(self.arithmetic, self.arrays, self.scratches[tiling], tiling, extent, begun, {})

    def _pipeline(self, nests: Nests) -> None:
        if nests.tiling is self.careful and self.fast.schedule.streaming:  # It must land after what it replaces.
            self.machine.drain()
        for item in nests.tiling.pipeline.items:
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
    if isinstance(item, Transpose):
        transpose(nests, item)
    elif nests.tiling.runs_alone(item):
        nests.stage(item)
