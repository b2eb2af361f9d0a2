"""Emits scans along a long row, where each lane first scans a chunk of consecutive positions by itself.

Only the totals of the chunks then cross the lanes. A strip of the row goes through short loops, two for each scan and
one to write, since one long chain of dependent instructions would leave the processor waiting. To keep memory busy
meanwhile, the first loop asks for the lines of results, and the second for inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.expressions import State as Fields
from scanfold.dsl.ir import Node, State, View
from scanfold.schedules import algebra
from scanfold.schedules.cpu_chunks import CHUNKED_STRIP, CHUNKS
from scanfold.schedules.cpu_tiling import LEAST_SIDE
from scanfold.schedules.stages import Buffer, Scan, Stage

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests


class Chunked(Line):
    """A whole vector has a chunk for each lane of a register. Its states are at `_place` in the strip's buffers."""

    def __init__(self, nests: Nests, stage: Stage, point: Point) -> None:
        super().__init__(nests, stage, point)
        self.lanes, self.order = nests.tiling.register_lanes, -1 if stage.reverse else 1
        self.chunk, self.side = self.width // self.lanes, min(LEAST_SIDE, self.lanes)
        self.scans = {job.fold: job for job in self.running if isinstance(job, Scan)}
        self.buffers = nests.tiling.chunks
        self._place, self._last = self.machine.const(0, "int64"), 0 if stage.reverse else self.chunk - 1

    def _whole_vectors(self, vectors: Value, step: Callable[[Point], None], between: Callable[[], None] | None) -> None:
        nests, backward, most = self.nests, bool(self.stage.reverse), CHUNKED_STRIP // self.width
        early = (partial(work, job) for job in self.scans.values() for work in (self._scan_chunks, self._link))
        works: list[Callable[[Point], None]] = [*early, step]
        inputs = nests.tiling.launch.reads

        def visit(strip: Value, loop: int, number: Value) -> None:
            self._place = (number * self.width).held()
            point = self._vector_at(strip * CHUNKED_STRIP + self._place)
            self._ask_for([ask for ask in self.prefetches if loop == (1 if ask.array in inputs else 0)], point)
            works[loop](point)

        def walk(strip: Value) -> None:
            count = (vectors - strip * most).min(most).held("count")
            for loop in range(len(works)):
                nests.count(count, backward, partial(visit, strip, loop), None)
            if between:
                between()

        nests.count(((vectors + (most - 1)) // most).held("strips"), backward, walk, None)

    def _prefetch(self, point: Point, offset: int = 0) -> None:
        if point.width < self.width:
            super()._prefetch(point, offset)

    def _scan_chunks(self, job: Scan, point: Point) -> None:
        lane, state = point.lane or "", None

        @cache
        def square(node: Node, first: int) -> list[Value] | None:
            starts = (point.at[lane] + at for at in range(first, self.width, self.chunk))
            pieces = (self._leaf(Point({**point.at, lane: start}, lane, self.side), node) for start in starts)
            if (head := next(pieces)) is None or head.lanes == 1:
                return None if head is None else [head] * self.side
            return self.machine.columns([head, *(piece for piece in pieces if piece is not None)])

        def leaf(k: int, node: Node) -> Value | None:
            if isinstance(node, State) and node.fold in self.scans:
                return self._view(self.scans[node.fold], node.view, k)[node.field]
            columns = square(node, k & -self.side)
            return None if columns is None else columns[k % self.side]

        for k in range(self.chunk)[:: self.order]:
            found = self.arithmetic.evaluate(job.elements.values(), {}, partial(leaf, k))
            elements = dict(zip(job.elements, found, strict=True))
            state = self.arithmetic.merge(job.fold.merge, state, elements) if state else elements
            if job.fold in self.nests.tiling.launch.scans or k == self._last:
                self._store(self.buffers[job.fold].within, k, state)

    def _link(self, job: Scan, point: Point) -> None:
        """Gains are multiplied in float64 here, so that only those of one chunk can underflow."""
        totals = self._load(self.buffers[job.fold].within, self._last)
        if algebra.gains(job.fold.merge, job.carry):
            totals = {field: value.to("float64") if value.is_float else value for field, value in totals.items()}
        views = self._scan_lanes(job, totals, Point({}, point.lane, self.lanes), shifted=True)
        if views:
            self._store(self.buffers[job.fold].before, 0, views["before"])

    def _view(self, job: Scan, view: View, k: int) -> Fields:
        """At position `k` of each chunk."""
        k, before = k - self.order * (view == "before"), self._load(self.buffers[job.fold].before, 0)
        if k not in range(self.chunk):
            return before
        return self.arithmetic.merge(job.fold.merge, before, self._load(self.buffers[job.fold].within, k))

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        if point.width < self.width:
            return super()._scan_along(job, elements, point)
        views: dict[View, Fields] = {}
        for view in ("before", "after"):
            if self._is_read(job, view):
                states = [self._view(job, view, k) for k in range(self.chunk)]
                views[view] = {field: self._in_order([state[field] for state in states]) for field in job.carry}
        return views

    def _in_order(self, columns: list[Value]) -> Value:
        machine, side = self.machine, self.side
        squares = [machine.pieces(columns[at : at + side], self.lanes) for at in range(0, self.chunk, side)]
        return machine.shuffle([piece for row in zip(*squares, strict=True) for piece in row], range(self.width))

    def _column(self, k: int) -> Point:
        return Point({CHUNKS: self._place + k * self.lanes}, CHUNKS, self.lanes)

    def _store(self, buffers: dict[int, Buffer], k: int, state: Fields) -> None:
        for field, buffer in buffers.items():
            self.scratch.store(buffer, self._column(k), state[field])

    def _load(self, buffers: dict[int, Buffer], k: int) -> Fields:
        return {field: self.scratch.load(buffer, self._column(k)) for field, buffer in buffers.items()}
