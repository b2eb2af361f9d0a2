"""Emits scans along a long row. A tree over each vector gives the totals of its chunks, and only those are scanned.

A strip of the row goes through short loops, since one long chain of dependent instructions would leave the processor
waiting: for each scan one up the trees and one over the totals, and a last down the trees, to write. To keep memory
busy, the first loop asks for the lines of results, and the second for inputs. Asking in the last can halve the speed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.cpu.trees import VIEWS, Tree, Views, picked
from scanfold.codegen.expressions import State as Fields
from scanfold.dsl.ir import Fold, Node, State, View
from scanfold.schedules import algebra
from scanfold.schedules.cpu_chunks import CHUNKED_STRIP, CHUNKS
from scanfold.schedules.cpu_prefetches import Prefetch
from scanfold.schedules.stages import Buffer, Scan, Stage

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests

_AT_ONCE = 2  # How many registers of a vector are written together. More would not stay in registers.


class Chunked(Line):
    """A whole vector has a chunk for each lane of a register. The current one is `_number` in its strip."""

    def __init__(self, nests: Nests, stage: Stage, point: Point) -> None:
        super().__init__(nests, stage, point)
        self.lanes, self.backward = nests.tiling.register_lanes, bool(stage.reverse)
        self.registers_a_vector, self.buffers = self.width // self.lanes, nests.tiling.chunks
        self.scans = {job.fold: job for job in self.running if isinstance(job, Scan)}
        self._start = self._number = self.machine.const(0, "int64")
        self._views: dict[Fold, Views] = {}  # Of the registers that are being written.

    def _whole_vectors(self, vectors: Value, step: Callable[[Point], None], between: Callable[[], None] | None) -> None:
        nests, most = self.nests, CHUNKED_STRIP // self.width
        inputs = [ask for ask in self.prefetches if ask.array in nests.tiling.launch.reads]
        results = [ask for ask in self.prefetches if ask not in inputs]

        def walk(strip: Value) -> None:
            self._start, count = (strip * CHUNKED_STRIP).held("start"), (vectors - strip * most).min(most).held("count")
            for at, job in enumerate(self.scans.values()):
                nests.count(count, self.backward, partial(self._ascend, job, () if at else results), None)
                self._link(job, () if at else inputs, count)
            nests.count(count, self.backward, lambda number: step(self._enter(number, ())), None)
            if between:
                between()

        nests.count(((vectors + (most - 1)) // most).held("strips"), self.backward, walk, None)

    def _enter(self, number: Value, prefetches: Sequence[Prefetch]) -> Point:
        self._number, point = number, self._vector_at(self._start + number * self.width)
        self._ask_for(prefetches, point)
        return point

    def _prefetch(self, point: Point, offset: int = 0) -> None:
        if not self._views:
            super()._prefetch(point, offset)

    def _tree(self, job: Scan, count: int, lanes: int) -> Tree:
        return Tree(self.machine, partial(self.arithmetic.merge, job.fold.merge), count, lanes, self.backward)

    def _part(self, point: Point, first: int, count: int = 1) -> Point:
        """Some registers of a whole vector."""
        lane = point.lane or ""
        return Point({**point.at, lane: point.at[lane] + first * self.lanes}, lane, count * self.lanes)

    def _ascend(self, job: Scan, prefetches: Sequence[Prefetch], number: Value) -> None:
        point, buffers, descend = self._enter(number, prefetches), self.buffers[job.fold], cache(self._descend)

        def leaf(k: int, node: Node) -> Value | None:
            if isinstance(node, State) and node.fold in self.scans:
                return descend(node.fold)[k][node.view][node.field]
            return self._leaf(self._part(point, k), node)

        def register(k: int) -> Fields:
            found = self.arithmetic.evaluate(job.elements.values(), {}, partial(leaf, k))
            return dict(zip(job.elements, found, strict=True))

        def keep(k: int, early: Fields) -> None:
            if job.fold in self.nests.tiling.launch.scans:
                self._store(buffers.halves, number * self.width + k * self.lanes, self.lanes, early)

        totals = self._tree(job, self.registers_a_vector, self.lanes).ascend(register, keep)
        self._store(buffers.totals, number * self.lanes, self.lanes, totals)

    def _link(self, job: Scan, prefetches: Sequence[Prefetch], vectors: Value) -> None:
        """Scans the totals. Gains are multiplied in float64 here, so that only those of one chunk can underflow.

        That is slower, and takes a tree of its own over the totals of two vectors.
        """
        buffers, identity = self.buffers[job.fold], self.arithmetic.identity(job.fold.merge, job.elements)
        wide = algebra.gains(job.fold.merge, job.carry) and any(value.dtype == "float32" for value in identity.values())
        lanes, together = (max(self.lanes // 2, 2), 2) if wide else (self.lanes, 1)
        tree, end = self._tree(job, together * self.lanes // lanes, lanes), (vectors * self.lanes).held("end")
        if together > 1:
            self._store(buffers.totals, end, self.lanes, identity)
        self._store(buffers.ends, end + self.lanes if self.backward else self.lanes - 1, 1, self._state(job))

        def group(number: Value) -> None:
            start, kept = (number * (together * self.lanes)).held("start"), dict[int, Fields]()
            for k in range(together):
                self._enter(number * together + k, prefetches)

            def register(k: int) -> Fields:
                totals = self._load(buffers.totals, start + k * lanes, lanes)
                return {f: value.to("float64") if wide and value.is_float else value for f, value in totals.items()}

            ends = self._scan_lanes(job, tree.ascend(register, kept.__setitem__), Point(width=lanes), shifted=True)
            for k, views in enumerate(tree.descend(ends, kept.__getitem__) if ends else ()):
                self._store(buffers.ends, start + (self.lanes + k * lanes), lanes, views["after"])

        self.nests.count(((vectors + (together - 1)) // together).held("groups"), self.backward, group, None)

    def _descend(self, fold: Fold) -> list[Views]:
        buffers, after = self.buffers[fold], ((self._number + 1) * self.lanes).held("after")
        places: dict[View, Value] = {"before": after + (1 if self.backward else -1), "after": after}
        return self._tree(self.scans[fold], self.registers_a_vector, self.lanes).descend(
            {view: self._load(buffers.ends, place, self.lanes) for view, place in places.items()},
            lambda k: self._load(buffers.halves, self._number * self.width + k * self.lanes, self.lanes),
        )

    def _step(self, point: Point, loaded: Mapping[Node, Value] = {}) -> None:
        """A whole vector's inputs were read on the way up, so it has no use for those `loaded` early."""
        if point.width < self.width:
            super()._step(point, loaded)
            return
        registers = {fold: self._descend(fold) for fold in self.scans if fold in self.nests.tiling.launch.scans}
        for k in range(0, self.registers_a_vector, _AT_ONCE)[:: -1 if self.backward else 1]:
            part = self._part(point, k, _AT_ONCE)
            for fold, job in self.scans.items():
                self._views[fold] = {
                    view: picked(
                        self.machine, [own[view] for own in registers[fold][k : k + _AT_ONCE]], range(part.width)
                    )
                    for view in VIEWS
                    if self._is_read(job, view)
                }
            super()._step(part)
        self._views = {}

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> Views:
        return self._views[job.fold] if self._views else super()._scan_along(job, elements, point)

    def _store(self, buffers: dict[int, Buffer], at: Value | int, lanes: int, state: Fields) -> None:
        for field, buffer in buffers.items():
            self.scratch.store(buffer, Point({CHUNKS: self.machine.operand(at)}, CHUNKS, lanes), state[field])

    def _load(self, buffers: dict[int, Buffer], at: Value, lanes: int) -> Fields:
        return {f: self.scratch.load(buffer, Point({CHUNKS: at}, CHUNKS, lanes)) for f, buffer in buffers.items()}
