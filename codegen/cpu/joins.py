"""Emits the scans of short rows that follow each other in memory, as if they were one long row. No lane stays empty.

Each lane knows how far into its row it is, and takes in no state from before that. A register's worth of rows fills a
whole number of registers, so several such runs go side by side with the same masks.
"""

import operator
from dataclasses import dataclass, replace
from functools import partial, reduce

from scanfold.codegen.builder import Value, Variable
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.machine import VectorLanes
from scanfold.codegen.cpu.nests import Nests
from scanfold.codegen.cpu.packs import Pack, Watch, constant_start, needs_start
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import LaneFunction, doublings, scan_lanes, shift_lanes, take_state
from scanfold.dsl.ir import Array, Fold, View
from scanfold.schedules.cpu_joins import EVEN_ROW, Join
from scanfold.schedules.stages import Scan, Stage

_NEVER = 1 << 30
_LONG_ROW = 64


def can_join(nests: Nests, join: Join) -> Value:
    axis, sweep = nests.tiling.schedule.rows or "", nests.tiling.launch.sweep
    pays = (nests.extent[sweep] <= join.longest) | (_streams(nests) & join.streams)
    dense = (nests.arrays.is_dense(array, axis, sweep) for array in join.arrays)
    return reduce(operator.and_, dense, pays & (nests.extent[sweep] % EVEN_ROW > 0)).held()


def _streams(nests: Nests) -> Value:
    """All or nothing. A run ends in part of a line, which is slow to stream, so short rows begin later."""
    arrays = nests.arrays
    return arrays.streams_runs | (arrays.streams_all & (nests.extent[nests.tiling.launch.sweep] >= _LONG_ROW))


def joined_rows(nests: Nests, join: Join) -> Value:
    """Gives how many rows of the block are done: those of whole runs, or none if the checks have found something."""
    machine, arrays = nests.arithmetic.builder, nests.arrays
    cached = replace(nests, arrays=arrays.cached())
    if not join.streams:
        return _run(cached, join)
    done = machine.variable(machine.const(0, "int64"), "done")
    with machine.when(_streams(nests)):
        done.set(_run(replace(nests, arrays=arrays.joined()), join))
    with machine.otherwise():
        done.set(_run(cached, join))
    return done.get()


def _run(nests: Nests, join: Join) -> Value:
    machine, tiling, stage = nests.arithmetic.builder, nests.tiling, join.stage
    axis, sweep, width = tiling.schedule.rows or "", tiling.launch.sweep, tiling.register_lanes
    lanes = VectorLanes(machine, width, join.runs)
    watch, reverse = Watch(nests, stage, lanes, machine.const(width, "int64")), bool(stage.reverse)
    carries = {
        job.fold: {
            f: machine.variable(value.spread(lanes.total), "carry") for f, value in constant_start(machine, job).items()
        }
        for job in stage.jobs
        if isinstance(job, Scan)
    }
    length, first = nests.extent[sweep].to("uint32").held("length"), _numbers(lanes, lambda lane: lane, reverse)
    for multiple in reversed([*doublings(width)]):  # A remainder: below 0, an unsigned difference is the greater.
        first = first.min(first - length * multiple).held()
    depth, advance = machine.variable(first, "depth"), (machine.const(width, "uint32") % length).held()
    steps = nests.extent[sweep]
    with machine.loop(nests.extent[axis] // lanes.total, "group") as group, machine.loop(steps, "step") as step:
        at = {axis: group * lanes.total, sweep: ((steps - 1 - step if reverse else step) * width).held()}
        segments = _Segments(machine, width, join.runs, depth=depth.get(), reverse=reverse)
        _Joined(nests, stage, watch, Point(at, sweep, width), segments, carries).run()
        further = (depth.value + advance).held()
        depth.set(further.min(further - length))
    return machine.select(watch.has_found(), 0, nests.extent[axis] & -lanes.total)


def _numbers(lanes: VectorLanes, function: LaneFunction, reverse: bool) -> Value:
    """A function of each lane's number in the order of the scan."""
    numbers = [lanes.machine.const(function(lane), "uint32") for lane in range(lanes.width)]
    return lanes.machine.shuffle(numbers[:: -1 if reverse else 1], range(lanes.width))


@dataclass(frozen=True, kw_only=True)
class _Segments(VectorLanes):
    """Lanes for `scan_lanes`. `depth` is how many elements of its row come before each."""

    depth: Value
    reverse: bool

    def deeper(self, than: LaneFunction, value: Value, otherwise: Value) -> Value:
        flags = self.depth.to("int32") > _numbers(self, than, self.reverse).to("int32")
        return self._select(flags, self.machine.alike(value, otherwise, lanes=self.total))

    def choose(self, test: LaneFunction, if_set: Value, if_zero: Value) -> Value:
        """`test` keeps the bit `half` of a lane's number. Such a lane takes in the lane before its half of the run."""
        half = max(map(test, range(self.width)))
        return self.deeper(lambda lane: lane % half if lane & half else _NEVER, if_set, if_zero)


class _Joined(Pack):
    def __init__(
        self,
        nests: Nests,
        stage: Stage,
        watch: Watch,
        point: Point,
        segments: _Segments,
        carries: dict[Fold, dict[int, Variable]],
    ) -> None:
        super().__init__(nests, stage, watch, point, segments.rows, point.width)
        self.segments, self.carries = segments, carries

    def _may_be_dense(self, array: Array) -> bool:
        return False

    def _prefetch(self, point: Point, offset: int = 0) -> None:
        """For each run, the same place in the next group."""
        for own in self.points:
            Line._prefetch(self, own.moved(self.axis, own.at[self.axis] + self.total))

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        fold, segments, lanes, start = job.fold, self.segments, self._lanes(point), constant_start(self.machine, job)
        merge, last = partial(self.arithmetic.merge, fold.merge), 0 if fold.reverse else self.width - 1
        local = scan_lanes(
            segments, merge, {f: value.spread(self.total) for f, value in elements.items()}, fold.reverse
        )
        carry = {field: variable.get() for field, variable in self.carries[fold].items()}
        continuing = partial(segments.deeper, lambda lane: lane)
        if needs_start(fold):
            after = merge({f: continuing(carry[f], start[f]) for f in carry}, local)
        else:
            after = {f: continuing(value, local[f]) for f, value in merge(carry, local).items()}
        for field, value in take_state(lanes, after, lambda lane: last).items():
            self.carries[fold][field].set(value)
        shifted = shift_lanes(lanes, after, carry, fold.reverse)
        return {"after": after, "before": {f: segments.deeper(lambda lane: 0, shifted[f], start[f]) for f in carry}}
