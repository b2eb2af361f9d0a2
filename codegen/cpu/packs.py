"""Emits a stage for rows that are shorter than a vector, which then holds several of them side by side."""

from __future__ import annotations

import operator
from contextlib import nullcontext
from functools import partial, reduce
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.machine import VectorLanes
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.expressions import State as Fields
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Const, Input, Node, Part, View
from scanfold.schedules.stages import Buffer, Reduce, Scan, Stage

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests

_PERMUTED = 16  # The lanes of `Machine.permute`.


class Pack(Line):
    """One step does the rows from `first` on, of which `present` exist, or all with None."""

    def __init__(self, nests: Nests, stage: Stage, first: Value, present: Value | None) -> None:
        tiling = nests.tiling
        self.axis, self.sweep, self.rows = tiling.schedule.rows or "", tiling.launch.sweep, tiling.pack(stage)
        point = Point({self.axis: first}, self.sweep, tiling.width(stage), nests.extent[self.sweep])
        super().__init__(nests, stage, point)
        self.present, self.total = present, self.rows * self.width
        self.whole = Point(point.at, self.sweep, self.total)
        self.across = Point(point.at, self.axis, self.rows)  # Where a buffer has one value for each row.
        rows = (row if present is None else (present - 1).min(row) for row in range(self.rows))
        self.points = [point.moved(self.axis, (first + row).held()) for row in rows]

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
        arrays, length = self.nests.arrays, self.nests.extent[self.sweep]
        adjacent = arrays.stride(array, self.axis).equals(arrays.stride(array, self.sweep) * length)
        return adjacent if self._can_pad(array) else adjacent & length.equals(self.width)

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
        """A check that finds nothing in any of the rows is not reduced by rows."""
        machine, check = self.machine, job.fold in self.nests.tiling.checks
        with machine.when(self._finds(job, elements)) if check else nullcontext():
            state = self._halved(job.fold.merge, self._padded(job, elements, point), 1, self.rows)
            self.nests.add_to_total(job, state, self.across)

    def _finds(self, job: Reduce, elements: Fields) -> Value:
        """Whether any element of any row moves the state from the identity."""
        machine, merge, total = self.machine, job.fold.merge, self.total
        lanes = VectorLanes(machine, self.width, max(min(total, self.nests.tiling.register_lanes) // self.width, 1))
        runs = (range(at, at + lanes.total) for at in range(0, total, lanes.total))
        pieces: list[Fields] = [{f: machine.shuffle([value], run) for f, value in elements.items()} for run in runs]
        state, identity = (
            reduce(partial(self.arithmetic.merge, merge), pieces),
            self.arithmetic.identity(merge, elements),
        )
        present = {f: lanes.first(self.nests.extent[self.sweep], state[f], identity[f]) for f in identity}
        moved = self.arithmetic.merge(merge, identity, present)
        return machine.any(reduce(operator.or_, (~moved[field].equals(identity[field]) for field in identity)))

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        fold, finishes, carry = job.fold, self._is_read(job, "final"), {}
        for field, buffer in job.carry.items():
            if isinstance(start := fold.initial[field], Const):
                carry[field] = self.machine.const(start.value, start.dtype)
            else:
                carry[field] = self._kept(buffer, point, frozenset(buffer.axes))
        elements = self._padded(job, elements, point) if fold.reverse or finishes else elements
        local, views = self._scan_lanes(job, elements, carry, point)
        if len(fold.elements) == 1 and fold.initial == fold.merge.identity:
            views["after"] = local
        for field, buffer in job.carry.items() if finishes else ():
            ends = range(0 if fold.reverse else self.width - 1, self.total, self.width)
            self.scratch.store(buffer, self.across, self.machine.shuffle([views["after"][field]], ends))
        return views
