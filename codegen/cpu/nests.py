"""Emits one stage as a loop nest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.chunks import Chunked
from scanfold.codegen.cpu.functions import CpuArithmetic
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.packs import in_packs
from scanfold.codegen.cpu.places import Arrays, Point, Scratch
from scanfold.codegen.cpu.turns import in_turns
from scanfold.codegen.cpu.weaves import weave
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import doublings
from scanfold.dsl.ir import Merge
from scanfold.schedules.cpu_prefetches import Prefetch, prefetches
from scanfold.schedules.cpu_tiling import RUN, Partials, Tiling
from scanfold.schedules.stages import Buffer, Reduce, Stage


@dataclass
class Nests:
    """`extent` holds how much of each axis is on chip now. `adding` says that a group's sums have begun.

    `behind` is the block before, until its late stage has been placed, if the tiling has an `overlap`.
    """

    arithmetic: CpuArithmetic
    arrays: Arrays
    scratch: Scratch
    tiling: Tiling
    extent: dict[str, Value]
    adding: Value
    start: dict[str, Value]  # Where the current strip starts in the tile.
    behind: "Nests | None" = None

    @cached_property
    def prefetches(self) -> list[Prefetch]:
        return prefetches(self.tiling)

    @contextmanager
    def loops(self, axes: Sequence[str]) -> Iterator[dict[str, Value]]:
        with ExitStack() as stack:
            counters = (stack.enter_context(self.arithmetic.builder.loop(self.extent[axis])) for axis in axes)
            yield {axis: counter + self.start.get(axis, 0) for axis, counter in zip(axes, counters, strict=True)}

    def stage(self, stage: Stage) -> None:
        machine, sweep, strip = self.arithmetic.builder, self.tiling.launch.sweep, self.tiling.strip(stage)
        if self.tiling.only_counts(stage):
            for job in (job for job in stage.jobs if isinstance(job, Reduce)):
                self.add_to_total(job, {0: self.extent[sweep].to("float64")}, Point())
            return
        if self.tiling.pack(stage) > 1:
            in_packs(self, stage)
            return
        if self.tiling.turns(stage):
            in_turns(self, stage)
            return
        if self.tiling.weaves(stage):
            weave(self, stage, partial(self._walk, stage))
            return
        if strip is None:
            self._walk(stage)
            return
        whole = self.extent[sweep]

        def walk_strip(number: Value) -> None:
            self.start[sweep] = (number * strip).held("strip")
            self.extent[sweep] = (whole - self.start[sweep]).min(strip).held()
            self._walk(stage)

        with self._subtotals(stage):
            self.count(self._divide(whole + (strip - 1), strip), bool(stage.reverse), walk_strip, None)
        self.start[sweep], self.extent[sweep] = machine.const(0, "int64"), whole

    @contextmanager
    def _subtotals(self, stage: Stage) -> Iterator[None]:
        """Clears those of a stage before the body, and adds them to their totals after it."""
        subtotals = self.tiling.subtotals
        jobs = [job for job in stage.jobs if isinstance(job, Reduce) and job.carry.get(0) in subtotals]

        def clear(job: Reduce, point: Point) -> None:
            self.scratch.store(subtotals[job.carry[0]], point, self.arithmetic.identity(job.fold.merge, [0])[0])

        def settle(job: Reduce, point: Point) -> None:
            self._merge_into(job.carry, job.fold.merge, {0: self.scratch.load(subtotals[job.carry[0]], point)}, point)

        def each_vector(work: Callable[[Reduce, Point], None]) -> None:
            for job in jobs:
                with self.loops(self.tiling.outer(stage)) as at:
                    self.vectors(stage, Point(at), partial(work, job))

        each_vector(clear)
        yield
        each_vector(settle)

    def _walk(self, stage: Stage) -> None:
        outer, partials = self.tiling.outer(stage), self.tiling.partials.get(stage)
        inside = [axis for axis in outer if partials and axis == partials.axis]
        with self.loops([axis for axis in outer if axis not in inside]) as at:
            if stage.lane is None or stage.lane == stage.serial:
                with self.loops(inside) as rest:
                    self.line(stage, Point(at | rest))
            else:
                self.vectors(stage, Point(at), partial(self.line, stage))
            if partials:
                self._collapse(partials, at)

    def line(self, stage: Stage, point: Point) -> None:
        (Chunked if self.tiling.in_chunks(stage) else Line)(self, stage, point).run()

    def _collapse(self, partials: Partials, at: dict[str, Value]) -> None:
        machine, axis, side = self.arithmetic.builder, partials.axis, partials.side
        with machine.loop(self._divide(self.extent[axis] + (side - 1), side)) as square:
            for job, buffers in partials.buffers:
                points = (Point({axis: square * side + k}, partials.lane, side) for k in range(side))
                rows = [{f: self.scratch.load(buffer, point) for f, buffer in buffers.items()} for point in points]
                for half in doublings(side):
                    pairs = (
                        {field: machine.exchange(first[field], second[field], half) for field in buffers}
                        for first, second in zip(rows[::2], rows[1::2], strict=True)
                    )
                    sides = (({f: pair[f][0] for f in pair}, {f: pair[f][1] for f in pair}) for pair in pairs)
                    rows = [self.arithmetic.merge(job.fold.merge, low, high) for low, high in sides]
                self.add_to_total(job, rows[0], Point(at | {axis: square * side}, axis, side))

    def add_to_total(self, job: Reduce, state: Fields, point: Point) -> None:
        buffers = {field: self.tiling.subtotals.get(buffer, buffer) for field, buffer in job.carry.items()}
        self._merge_into(buffers, job.fold.merge, state, point)

    def _merge_into(self, buffers: Mapping[int, Buffer], merge: Merge, state: Fields, point: Point) -> None:
        total = {field: self.scratch.load(buffer, point) for field, buffer in buffers.items()}
        for field, value in self.arithmetic.merge(merge, total, state).items():
            # LLVM would store a maximum with a mask, which AVX2 can take tens of cycles for.
            self.scratch.store(buffers[field], point, self.arithmetic.builder.opaque(value))

    def vectors(
        self, stage: Stage, point: Point, body: Callable[[Point], None], wide: Callable[[Value], None] | None = None
    ) -> None:
        """Runs `body` on each vector along the stage's lane axis. `wide` does the whole ones, given their number."""
        assert stage.lane is not None
        machine, lane, width = self.arithmetic.builder, stage.lane, self.tiling.width(stage)
        extent, backward = self.extent[lane], bool(stage.reverse) and stage.serial == lane

        masked, narrow = self.tiling.needs_masks(stage), self.tiling.last_width(stage)

        def run(start: Value | int, size: int, count: Value | None = None) -> None:
            body(Point({**point.at, lane: machine.operand(start).held()}, lane, size, count))

        at_once = machine.target.masks_are_free and not self.tiling.schedule.streaming  # No masked store is streamed.
        if masked and extent.known is None and self.tiling.capacity[lane] == width and at_once:
            run(0, width, extent)
            return
        end = extent if masked else (extent + (narrow - 1)).held("end")
        whole, parts = self._divide(end, width), self._divide(end, narrow)
        rest = (end - parts * narrow).held("rest")

        def wide_vectors() -> None:
            if whole.known != 0:
                wide(whole) if wide else self.count(whole, backward, lambda number: run(number * width, width), None)

        def narrow_vectors() -> None:
            if narrow < width:
                count = (parts - whole * (width // narrow)).held()
                self.count(count, backward, lambda number: run(whole * width + number * narrow, narrow), None)

        def ragged_end() -> None:
            if masked and rest.known != 0:
                with machine.unless_known(rest > 0):
                    run(parts * narrow, narrow, rest)

        for walk in (wide_vectors, narrow_vectors, ragged_end)[:: -1 if backward else 1]:
            walk()

    def _divide(self, value: Value, by: int) -> Value:
        """For a value that is not negative, and a power of two."""
        if value.known is not None:
            return value.builder.const(int(value.known) // by, "int64")
        return (value >> by.bit_length() - 1).held()

    def count(
        self, count: Value, backward: bool, body: Callable[[Value], None], between: Callable[[], None] | None
    ) -> None:
        machine = self.arithmetic.builder
        if between is None:
            with machine.loop(count) as step:
                body((count - 1 - step).held() if backward else step)
            return
        with machine.loop(self._divide(count + (RUN - 1), RUN), "run") as run:
            start = (run * RUN).held()
            with machine.loop((count - start).min(RUN).held()) as step:
                body((count - 1 - start - step if backward else start + step).held())
            with machine.when(start + RUN < count):
                between()
