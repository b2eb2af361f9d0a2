"""Emits a stage for rows that are shorter than a vector, which then holds several of them side by side."""

from __future__ import annotations

import operator
from contextlib import nullcontext
from functools import partial, reduce
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.machine import Machine, VectorLanes
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import scan_lanes, shift_lanes
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Const, Fold, Input, Node, Part, View
from scanfold.schedules.cpu_alarms import alarms
from scanfold.schedules.stages import Buffer, Reduce, Scan, Stage

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests

_PERMUTED = 16  # The lanes of `Machine.permute`.


def in_packs(nests: Nests, stage: Stage) -> None:
    """Whole packs run first. Slower code does the last rows, and all again if the checks have found something."""
    machine, pack = nests.arithmetic.builder, nests.tiling.pack(stage)
    rows = nests.extent[nests.tiling.schedule.rows or ""]
    whole, watch = (rows & -pack).held("whole"), whole_packs(nests, stage)
    first = machine.variable(machine.select(watch.has_found(), 0, whole), "first")
    with machine.repeat_while(first.value < rows):
        present, repeated = (rows - first.value).held("rest"), (first.value < whole).held()
        Pack(nests, stage, watch, _row(nests, stage, first.get()), pack, present=present, repeated=repeated).run()
        first.set(first.value + pack)


def whole_packs(nests: Nests, stage: Stage, jumpy: bool = False) -> Watch:
    """A `jumpy` watch heeds only one check of each alarm. It costs less, and finds more than there is."""
    machine, tiling, pack = nests.arithmetic.builder, nests.tiling, nests.tiling.pack(stage)
    watch = Watch(
        nests, stage, VectorLanes(machine, tiling.width(stage), pack), nests.extent[tiling.launch.sweep], jumpy
    )
    with machine.loop(nests.extent[tiling.schedule.rows or ""] // pack, "pack") as number:
        Pack(nests, stage, watch, _row(nests, stage, (number * pack).held()), pack).run()
    return watch


def needs_start(fold: Fold) -> bool:
    """Even an identity counts where fields meet: an infinite gain times 0 is NaN."""
    return len(fold.elements) > 1 or fold.initial != fold.merge.identity


def constant_start(machine: Machine, job: Scan | Reduce) -> Fields:
    initial = ((field, job.fold.initial[field]) for field in job.carry)
    return {field: machine.const(node.value, node.dtype) for field, node in initial if isinstance(node, Const)}


def _row(nests: Nests, stage: Stage, number: Value) -> Point:
    tiling, sweep = nests.tiling, nests.tiling.launch.sweep
    return Point({tiling.schedule.rows or "": number}, sweep, tiling.width(stage), nests.extent[sweep])


class Watch:
    """The states of a stage's checks, merged over all the rows of a block, which is far cheaper than by rows."""

    def __init__(self, nests: Nests, stage: Stage, lanes: VectorLanes, length: Value, jumpy: bool = False) -> None:
        tiling, self.arithmetic, self.length = nests.tiling, nests.arithmetic, length
        machine, width = self.arithmetic.builder, lanes.width
        self.total, self.alarms = lanes.total, alarms(tiling.launch, stage)
        self.lanes = VectorLanes(machine, width, max(min(self.total, 2 * tiling.register_lanes) // width, 1))
        self.folds = {fold for alarm in self.alarms for fold in alarm}
        self.alarms = tuple(alarm[:1] for alarm in self.alarms) if jumpy else self.alarms
        self.states = {
            job.fold: {
                field: machine.variable(value.spread(self.lanes.total), "watch")
                for field, value in self.arithmetic.identity(job.fold.merge, job.carry).items()
            }
            for job in stage.jobs
            if isinstance(job, Reduce) and job.fold in self.folds
        }

    def take(self, job: Reduce, elements: Fields) -> None:
        variables, size = self.states[job.fold], self.lanes.total
        for at in range(0, self.total, size):
            piece = {f: self.arithmetic.builder.shuffle([value], range(at, at + size)) for f, value in elements.items()}
            state = {field: variable.get() for field, variable in variables.items()}
            for field, value in self.arithmetic.merge(job.fold.merge, state, piece).items():
                variables[field].set(value)

    def has_found(self) -> Value:
        found = (reduce(operator.and_, map(self._has_moved, alarm)) for alarm in self.alarms)
        return reduce(operator.or_, found, self.arithmetic.builder.const(False, "bool"))

    def _has_moved(self, fold: Fold) -> Value:
        variables = self.states[fold]
        identity = self.arithmetic.identity(fold.merge, variables)
        moved = (
            ~self.lanes.first(self.length, variables[f].get(), start).equals(start) for f, start in identity.items()
        )
        return self.arithmetic.builder.any(reduce(operator.or_, moved))


class Pack(Line):
    """One step does `rows` that are `gap` apart, from that of `point` on. Of them `present` exist, or all with None.

    If they are `repeated`, only the checks are new.
    """

    def __init__(
        self,
        nests: Nests,
        stage: Stage,
        watch: Watch,
        point: Point,
        rows: int,
        gap: int = 1,
        present: Value | None = None,
        repeated: Value | bool = False,
    ) -> None:
        super().__init__(nests, stage, point)
        self.axis, self.sweep = nests.tiling.schedule.rows or "", nests.tiling.launch.sweep
        self.rows, self.width, self.total = rows, point.width, rows * point.width
        self.watch, self.present, self.repeated = watch, present, self.machine.operand(repeated, "bool")
        self.whole = Point(point.at, self.sweep, self.total)
        self.across = Point(point.at, self.axis, self.rows)  # Where a buffer has one value for each row.
        offsets = (row * gap if present is None else (present - 1).min(row) for row in range(rows))
        self.points = [point.moved(self.axis, (point.at[self.axis] + offset).held()) for offset in offsets]

    def run(self) -> None:
        self._step(self.point)

    def _lanes(self, point: Point) -> VectorLanes:
        return VectorLanes(self.machine, self.width, self.rows)

    def _prefetch(self, point: Point, offset: int = 0) -> None:
        for number, own in enumerate(self.points):
            super()._prefetch(own, number * self.width)

    def _keep(self, buffer: Buffer, point: Point, value: Value) -> None:
        self.scratch.store(buffer, self.whole, value)

    def _kept(self, buffer: Buffer, point: Point, axes: frozenset[str]) -> Value:
        if self.axis not in axes or self.axis not in buffer.axes:
            return self._repeated(super()._kept(buffer, point, axes))
        if self.sweep in axes:
            return self.scratch.load(buffer, self.whole)
        return self.machine.shuffle(
            [self.scratch.load(buffer, self.across)], [k // self.width for k in range(self.total)]
        )

    def _repeated(self, value: Value) -> Value:
        return self.machine.shuffle([value], [*range(self.width)] * self.rows) if value.lanes > 1 else value

    def _leaf(self, point: Point, node: Node) -> Value | None:
        if node in self.stage.sources or not (isinstance(node, Input) and self._may_be_dense(node.array)):
            return self._row_by_row(node)
        loaded = self.machine.variable(self.machine.const(0, node.dtype, self.total), "rows")
        with self.machine.when(self._is_dense(node.array)):
            loaded.set(self._load_dense(node))
        with self.machine.otherwise():
            apart = self._row_by_row(node)
            assert apart is not None
            loaded.set(apart)
        return loaded.get()

    def _row_by_row(self, node: Node) -> Value | None:
        leaf = partial(super()._leaf, node=node)
        first = leaf(self.points[0])
        if first is None or first.lanes == self.total:
            return first
        if self.axis not in node.axes or node in self.stage.sources:
            return self._repeated(first)
        values = (value for value in (first, *map(leaf, self.points[1:])) if value is not None)
        return self.machine.shuffle([value.spread(self.width) for value in values], range(self.total))

    def _may_be_dense(self, array: Array) -> bool:
        """Whether it pays to test for rows that follow each other in memory, and can be moved together."""
        cheap_apart = self.machine.target.masks_are_free and self.width >= self.nests.tiling.register_lanes
        return self.present is None and array.unit == self.sweep and self.axis in array.axes and not cheap_apart

    def _can_pad(self, array: Array) -> bool:
        """Whether dense rows may be shorter than their lanes. Otherwise they make one plain vector."""
        return self.machine.has_tables and array.dtype in ("float32", *dtypes.HALVES) and self.total >= _PERMUTED

    def _is_dense(self, array: Array) -> Value:
        adjacent = self.nests.arrays.is_dense(array, self.axis, self.sweep)
        return adjacent if self._can_pad(array) else adjacent & self.nests.extent[self.sweep].equals(self.width)

    def _registers(self) -> list[Point]:
        """The dense rows of each register."""
        rows = _PERMUTED // self.width
        return [
            Point(own.at, self.sweep, _PERMUTED, self.nests.extent[self.sweep] * rows) for own in self.points[::rows]
        ]

    def _load_dense(self, node: Input) -> Value:
        machine, load = self.machine, partial(self.nests.arrays.load, node.array, node.part)
        if not self._can_pad(node.array):
            return load(self.whole)
        lane, length = machine.ramp(machine.const(0, "int32"), _PERMUTED), self.nests.extent[self.sweep].to("int32")
        source = lane // self.width * length + lane % self.width
        return machine.shuffle([machine.permute(load(own), source) for own in self._registers()], range(self.total))

    def _write_dense(self, array: Array, parts: dict[Part, Value]) -> None:
        machine = self.machine
        if not self._can_pad(array):
            super()._write(array, parts, self.whole)
            return
        lane, length = machine.ramp(machine.const(0, "int32"), _PERMUTED), self.nests.extent[self.sweep].to("int32")
        row = reduce(operator.add, ((lane >= length * k).to("int32") for k in range(1, _PERMUTED // self.width)))
        for at, own in zip(range(0, self.total, _PERMUTED), self._registers(), strict=True):
            value = machine.shuffle([parts[None].to("float32")], range(at, at + _PERMUTED))
            super()._write(array, {None: machine.permute(value, lane + row * (self.width - length))}, own)

    def _write(self, array: Array, parts: dict[Part, Value], point: Point) -> None:
        machine, dense = self.machine, self._may_be_dense(array)
        if dense:
            with machine.when(self._is_dense(array)):
                self._write_dense(array, parts)
        with machine.otherwise() if dense else nullcontext():
            for row, own in enumerate(self.points):
                lanes = range(row * self.width, (row + 1) * self.width)
                with nullcontext() if self.present is None else machine.when(self.present > row):
                    super()._write(array, {part: machine.shuffle([v], lanes) for part, v in parts.items()}, own)

    def _reduce(self, job: Reduce, elements: Fields, point: Point) -> None:
        if self.present is None and job.fold in self.watch.folds:
            self.watch.take(job, elements)
            return
        with nullcontext() if job.fold in self.watch.folds else self.machine.unless_known(~self.repeated):
            state = self._halved(job.fold.merge, self._padded(job, elements, point), 1, self.width, self.rows)
            self.nests.add_to_total(job, state, self.across)

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        """Going forward, the first element takes in the initial state, which spares the last products of gains."""
        fold, lanes, start, finishes = job.fold, self._lanes(point), {}, self._is_read(job, "final")
        merge = partial(self.arithmetic.merge, fold.merge)
        for field, buffer in job.carry.items():
            if isinstance(initial := fold.initial[field], Const):
                start[field] = self.machine.const(initial.value, initial.dtype)
            else:
                start[field] = self._kept(buffer, point, frozenset(buffer.axes))
        state = {field: value.spread(self.total) for field, value in elements.items()}
        if not fold.reverse and needs_start(fold):
            for field, begun in merge(start, state).items():
                state[field] = lanes.choose(lambda lane: (lane - 1) & self.width, begun, state[field])
        padded = self._padded(job, state, point) if fold.reverse or finishes else state
        local = scan_lanes(lanes, merge, padded, fold.reverse)
        after = merge(start, local) if fold.reverse else {field: local[field] for field in start}
        for field, buffer in job.carry.items() if finishes else ():
            ends = range(0 if fold.reverse else self.width - 1, self.total, self.width)
            self.scratch.store(buffer, self.across, self.machine.shuffle([after[field]], ends))
        return {"after": after, "before": shift_lanes(lanes, after, start, fold.reverse)}
