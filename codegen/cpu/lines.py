"""Emits the innermost loop of a stage: its maps, scans, reductions and writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value, Variable
from scanfold.codegen.cpu.artifacts import Frame
from scanfold.codegen.cpu.machine import STREAM_BYTES, VectorLanes
from scanfold.codegen.cpu.pivots import in_strips, scales_at
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import doublings, reduce_lanes, scan_lanes, shift_lanes
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Index, Input, Map, Merge, Node, Part, Size, State, View
from scanfold.schedules import algebra
from scanfold.schedules.cpu_prefetches import Prefetch
from scanfold.schedules.cpu_tiling import CACHE_LINE, RUN
from scanfold.schedules.stages import Buffer, Keep, Reduce, Scan, Stage, Write

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests


class Line:
    """The innermost loop of a stage, with the states that stay in registers along it."""

    def __init__(self, nests: Nests, stage: Stage, point: Point) -> None:
        self.nests, self.stage, self.point = nests, stage, point
        self.arithmetic, self.machine, self.scratch = nests.arithmetic, nests.arithmetic.builder, nests.scratch
        self.along = stage.lane is not None and stage.lane == stage.serial
        self.width, self.kept_width = nests.tiling.width(stage), nests.tiling.kept_width(stage)
        if point.lane and not self.along:
            self.width = self.kept_width = point.width
        self.running = [job for job in stage.jobs if isinstance(job, Scan | Reduce) and job.fold.axis == stage.serial]
        self.prefetches = [wanted for wanted in nests.prefetches if wanted.stage is stage]
        self.registers: dict[int, dict[int, Variable]] = {}

    def run(self) -> None:
        for job in self.running:
            if isinstance(job, Scan):
                state = {field: self.scratch.load(buffer, self.point) for field, buffer in job.carry.items()}
            else:
                state = self._identity(job)
            self.registers[id(job)] = {field: self.machine.variable(value, "state") for field, value in state.items()}
        self._loop()
        self._flush([job for job in self.running if isinstance(job, Reduce)])
        for job in self.running:
            if isinstance(job, Scan) and (not self._is_whole() or self._is_read(job, "final")):
                for field, buffer in job.carry.items():
                    self.scratch.store(buffer, self.point, self.registers[id(job)][field].value)

    def _loop(self) -> None:
        stage, nests, point = self.stage, self.nests, self.point
        sums = [job for job in self.running if isinstance(job, Reduce) and algebra.accumulating(job.fold.merge)]
        steps = nests.tiling.capacity[stage.serial] // (self.width if self.along else 1) if stage.serial else 1
        if stage.serial == nests.tiling.launch.sweep:
            steps = nests.tiling.strip(stage) or steps
        between = partial(self._flush, sums) if sums and steps > RUN else None
        if (serial := stage.serial) is None:
            self._step(point)
        elif nests.tiling.aligns(stage):
            span, write = self._write_ends(nests.extent[serial])
            with self.machine.loop(span // self.width) as number:
                write(number * self.width)
        elif array := nests.tiling.aligned_input(stage):
            self._read_aligned(array, serial)
        elif (pivots := nests.tiling.pivots) and stage is pivots.summing:
            in_strips(nests, pivots, point, partial(self._strip, self._with_late_stage(serial), serial, sums))
        elif self.along:
            step = self._with_late_stage(serial)
            nests.vectors(stage, point, step, partial(self._whole_vectors, step=step, between=between))
        else:
            nests.count(
                nests.extent[serial],
                bool(stage.reverse),
                lambda at: self._step(point.moved(serial, at + nests.start.get(serial, 0))),
                between,
            )

    def _whole_vectors(self, vectors: Value, step: Callable[[Point], None], between: Callable[[], None] | None) -> None:
        """Runs `between` after each run of them."""
        self.nests.count(vectors, bool(self.stage.reverse), lambda at: step(self._vector_at(at * self.width)), between)

    def _vector_at(self, position: Value) -> Point:
        return Point({**self.point.at, self.stage.lane or "": position.held()}, self.stage.lane, self.width)

    def _strip(self, step: Callable[[Point], None], lane: str, sums: list[Reduce], part: Nests, start: Value) -> None:
        part.vectors(self.stage, self.point, lambda point: step(point.moved(lane, (point.at[lane] + start).held())))
        self._flush(sums)

    def _head(self, array: Array, boundary: int, width: int, extent: Value) -> Value:
        """How many elements, fewer than `width`, come before the array's next boundary of that many bytes."""
        size = dtypes.itemsize(array.dtype)
        gap = -self.nests.arrays.address(array, self.point) & min(boundary, width * size) - 1
        return (gap // size).min(extent).held("head")

    def _read_aligned(self, array: Array, lane: str) -> None:
        nests, narrow = self.nests, self.nests.tiling.last_width(self.stage)
        head = self._head(array, CACHE_LINE, narrow, nests.extent[lane])
        with self.machine.when(head > 0):
            self._step(Point(self.point.at, lane, narrow, head))
        rest = replace(nests, extent={**nests.extent, lane: (nests.extent[lane] - head).held()})
        rest.vectors(self.stage, self.point, lambda point: self._step(point.moved(lane, point.at[lane] + head)))
        for job in self.running:  # Which of two zeros wins must not depend on the address.
            self._assign(job, {field: value + 0.0 for field, value in self._state(job).items()})

    def _write_ends(self, extent: Value) -> tuple[Value, Callable[[Value], None]]:
        """Writes the ragged ends of the line. Gives the length between them, and what writes a vector of that."""
        machine, tiling, lane = self.machine, self.nests.tiling, self.nests.tiling.launch.sweep
        array = tiling.aligns(self.stage)
        assert array is not None
        head = self._head(array, STREAM_BYTES if tiling.streams(array) else CACHE_LINE, self.width, extent)
        span = ((extent - head) & -self.width).held("span")

        def write(position: Value, count: Value | None = None) -> None:
            self._step(Point({**self.point.at, lane: (head + position).held()}, lane, self.width, count))

        for position, count in ((-head, head), (span, (extent - head - span).held("tail"))):
            with machine.when(count > 0):
                write(position, count)
        return span, write

    def _with_late_stage(self, lane: str) -> Callable[[Point], None]:
        """`_step`, which in the host also writes a vector of the block before."""
        behind, tiling = self.nests.behind, self.nests.tiling
        if behind is None or tiling.overlap is None or self.stage is not tiling.overlap.host:
            return self._step
        self.nests.behind, rows = None, tiling.schedule.rows or ""
        present = behind.extent[rows] > self.point.at.get(rows, 0)
        late = Line(behind, tiling.overlap.late, self.point)

        def in_step(point: Point) -> None:
            loaded = self._inputs(point)
            with self.machine.when(present):
                late._step(point)
            self._step(point, loaded)

        if not tiling.aligns(late.stage):
            return in_step
        span, write = late._write_ends(self.machine.select(present, self.nests.extent[lane], 0).held())

        def shifted(point: Point) -> None:
            loaded = self._inputs(point)
            if point.count is None and point.width == self.width:
                with self.machine.when(point.at[lane] < span):
                    write(point.at[lane])
            self._step(point, loaded)

        return shifted

    def _inputs(self, point: Point) -> dict[Node, Value]:
        """Loaded before the late stage stores. A load waits for an earlier store to the same place in another page."""
        inputs = (node for node in self.stage.nodes if isinstance(node, Input))
        return {node: self.nests.arrays.load(node.array, node.part, point) for node in inputs}

    def _is_whole(self) -> bool:
        """Whether no other tile or strip goes on from where this line ends."""
        return self.nests.tiling.schedule.resident and not self.nests.tiling.strip(self.stage)

    def _identity(self, job: Scan | Reduce) -> dict[int, Value]:
        identity = self.arithmetic.identity(job.fold.merge, job.carry)
        return {field: value.spread(self.kept_width) for field, value in identity.items()}

    def _state(self, job: Scan | Reduce) -> dict[int, Value]:
        return {field: variable.get() for field, variable in self.registers[id(job)].items()}

    def _assign(self, job: Scan | Reduce, state: Fields) -> None:
        for field, variable in self.registers[id(job)].items():
            variable.set(state[field])

    def _flush(self, jobs: Sequence[Reduce]) -> None:
        for job in jobs:
            self._add_to_total(job, self._state(job), self.point)
            self._assign(job, self._identity(job))

    def _add_to_total(self, job: Reduce, state: Fields, point: Point) -> None:
        merge, partials = job.fold.merge, self.nests.tiling.partials.get(self.stage)
        if job.fold.axis != self.stage.lane:
            self.nests.add_to_total(job, state, point)
        elif partials and (buffers := next((fields for own, fields in partials.buffers if own is job), None)):
            for field, value in self._halved(merge, state, partials.side, self.kept_width).items():
                self.scratch.store(buffers[field], Point(point.at, partials.lane, partials.side), value)
        else:
            lanes = VectorLanes(self.machine, min(self.kept_width, 4))
            state = self._halved(merge, state, lanes.width, self.kept_width)
            state = reduce_lanes(lanes, partial(self.arithmetic.merge, merge), state)
            self.nests.add_to_total(job, {f: self.machine.shuffle([v], [0]) for f, v in state.items()}, point.scalar())

    def _halved(self, merge: Merge, state: Fields, lanes: int, width: int, rows: int = 1) -> Fields:
        """Leaves each of the vector's `rows` with that many `lanes` of its `width`. For a commutative merge."""
        shuffle = self.machine.shuffle
        state = {field: value.spread(width * rows) for field, value in state.items()}
        while width > lanes:
            width //= 2
            halves = ([at for at in range(2 * width * rows) if at & width == half] for half in (0, width))
            low, high = ({f: shuffle([v], picks) for f, v in state.items()} for picks in halves)
            state = self.arithmetic.merge(merge, low, high)
        return state

    def _step(self, point: Point, loaded: Mapping[Node, Value] = {}) -> None:
        values = dict(loaded)
        written: dict[Array, dict[Part, Value]] = {}

        def compute(nodes: Mapping[int, Node]) -> dict[int, Value]:
            found = self.arithmetic.evaluate(nodes.values(), values, partial(self._leaf, point))
            return dict(zip(nodes, found, strict=True))

        self._prefetch(point)
        for job in self.stage.jobs:
            match job:
                case Keep(node, buffer):
                    self._keep(buffer, point, compute({0: node})[0])
                case Write(store, node):
                    written.setdefault(store.array, {})[store.part] = compute({0: node})[0]
                case Reduce():
                    self._reduce(job, compute(job.elements), point)
                case Scan():
                    scan = self._scan_along if self.along else self._scan_in_order
                    for view, state in scan(job, compute(job.elements), point).items():
                        for field, value in state.items():
                            node = State(job.fold, field, view)
                            values[node] = value.to(node.dtype).held()
        for array, parts in written.items():
            self._write(array, parts, point)

    def _prefetch(self, point: Point, offset: int = 0) -> None:
        """`offset` is how many elements of the vector come before the point."""
        self._ask_for(self.prefetches, point, offset)

    def _ask_for(self, prefetches: Sequence[Prefetch], point: Point, offset: int = 0) -> None:
        machine, nests = self.machine, self.nests
        for wanted in prefetches:
            if offset * dtypes.itemsize(wanted.array.dtype) % CACHE_LINE:
                continue
            ahead = self._ahead(wanted, point)
            address, needed = nests.arrays.address(wanted.array, ahead).held(), machine.const(True, "bool")
            if nests.tiling.streams(wanted.array) and point.count is None:
                needed = ~nests.arrays.can_stream(wanted.array, address)
            with machine.unless_known(needed):
                for line in range(0, point.width * dtypes.itemsize(wanted.array.dtype), CACHE_LINE):
                    machine.prefetch(address + line)

    def _ahead(self, wanted: Prefetch, point: Point) -> Point:
        tiling, sweep = self.nests.tiling, self.nests.tiling.launch.sweep
        if wanted.array in tiling.turned:  # In memory order, supposing that the rows follow each other.
            point = point.moved(sweep, point.at[sweep] * point.width)
        if wanted.covering:
            covers = self.nests.arrays.sizes[tiling.schedule.rows or ""] <= tiling.schedule.block
            for axis, distances in ((wanted.axis, (0, wanted.distance)), (sweep, (wanted.covering, 0))):
                distance = self.machine.select(covers, *map(self.machine.operand, distances))
                point = point.moved(axis, distance + point.at.get(axis, 0))
            return point
        times = self.machine.words.load(Frame.AHEAD) if wanted.in_chain else self.machine.const(1, "int64")
        return point.moved(wanted.axis, times * wanted.distance + point.at.get(wanted.axis, 0))

    def _keep(self, buffer: Buffer, point: Point, value: Value) -> None:
        self.scratch.store(buffer, point, value)

    def _kept(self, buffer: Buffer, point: Point, axes: frozenset[str]) -> Value:
        value, pivots = self.scratch.load(buffer, point, axes), self.nests.tiling.pivots
        return value * scales_at(self.nests, pivots, point) if pivots and buffer is pivots.weights else value

    def _leaf(self, point: Point, node: Node) -> Value | None:
        arrays = self.nests.arrays
        if node in self.stage.sources:
            return self._kept(self.stage.sources[node], point, node.axes).to(node.dtype).held()
        match node:
            case Map("cast", (State() as state,), "float64") if state in self.stage.sources:  # Its carry may be wide.
                return self._kept(self.stage.sources[state], point, state.axes).to("float64").held()
            case Map("cast", (Index(axis),), "int32"):
                start = arrays.position(axis, point).to("int32")
                return self.machine.ramp(start, point.width if axis == point.lane else 1).held()
            case Input(array, part):
                return arrays.load(array, part, point)
            case Index(axis):
                return self.machine.ramp(arrays.position(axis, point), point.width if axis == point.lane else 1).held()
            case Size(axis):
                return arrays.sizes[axis]
        return None

    def _write(self, array: Array, parts: dict[Part, Value], point: Point) -> None:
        machine, nests, launch = self.machine, self.nests, self.nests.tiling.launch
        if launch.sums(array):
            total = machine.variable(parts[None].spread(point.width), "sum")
            with machine.when(nests.adding):
                total.set(total.value + nests.arrays.load(array, None, point))
            parts = {None: total.value}
        first = machine.const(True, "bool")
        for axis in launch.repeats(array):
            first &= nests.arrays.position(axis, Point()).equals(0)
        with machine.unless_known(first):
            nests.arrays.store(array, parts, point, nests.tiling.streams(array), Input(array) in self.stage.nodes)

    def _padded(self, job: Scan | Reduce, elements: Fields, point: Point) -> Fields:
        """The lanes past the end of the folded axis hold the identity."""
        if point.count is None or job.fold.axis != point.lane:
            return elements
        lanes, identity = self._lanes(point), self.arithmetic.identity(job.fold.merge, elements)
        return {field: lanes.first(point.count, value, identity[field]) for field, value in elements.items()}

    def _lanes(self, point: Point) -> VectorLanes:
        return VectorLanes(self.machine, point.width)

    def _reduce(self, job: Reduce, elements: Fields, point: Point) -> None:
        elements, shuffle = self._padded(job, elements, point), self.machine.shuffle
        if job.fold.axis != self.stage.serial:
            self._add_to_total(job, elements, point)
        elif point.width >= self.kept_width:
            if self.kept_width < point.width:
                elements = self._halved(job.fold.merge, elements, self.kept_width, point.width)
            self._assign(job, self.arithmetic.merge(job.fold.merge, self._state(job), elements))
        else:  # A narrow vector goes to the first lanes.
            state, runs = (
                self._state(job),
                (range(at, at + point.width) for at in range(0, self.kept_width, point.width)),
            )
            pieces: list[Fields] = [{field: shuffle([value], run) for field, value in state.items()} for run in runs]
            pieces[0] = self.arithmetic.merge(job.fold.merge, pieces[0], elements)
            self._assign(
                job, {f: shuffle([p[f].spread(point.width) for p in pieces], range(self.kept_width)) for f in state}
            )

    def _scan_in_order(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        before = self._state(job)
        after = self.arithmetic.merge(job.fold.merge, before, elements)
        self._assign(job, after)
        return {"before": before, "after": after}

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        return self._scan_lanes(job, elements, point, self._is_read(job, "before"))

    def _scan_lanes(self, job: Scan, elements: Fields, point: Point, shifted: bool) -> dict[View, Fields]:
        """The lanes are scanned apart from the carry, so the only chain from vector to vector is one scalar merge."""
        fold, lanes = job.fold, self._lanes(point)
        merge = partial(self.arithmetic.merge, fold.merge)
        elements = {field: value.spread(point.width) for field, value in self._padded(job, elements, point).items()}
        if fold not in self.nests.tiling.launch.scans:
            for width in reversed([*doublings(point.width)]):
                picks = (range(side, 2 * width, 2) for side in ((1, 0) if fold.reverse else (0, 1)))
                elements = merge(*({f: self.machine.shuffle([v], own) for f, v in elements.items()} for own in picks))
            self._assign(job, merge(self._state(job), elements))
            return {}
        local = scan_lanes(lanes, merge, elements, fold.reverse)
        carry, last = self._state(job), 0 if fold.reverse else point.width - 1
        self._assign(job, merge(carry, {f: self.machine.shuffle([value], [last]) for f, value in local.items()}))
        start = {field: value.to(local[field].dtype).held() for field, value in carry.items()}
        views: dict[View, Fields] = {"after": merge(start, local)}
        if shifted:
            views["before"] = shift_lanes(lanes, views["after"], start, fold.reverse)
        return views

    def _is_read(self, job: Scan, view: View) -> bool:
        return any(State(job.fold, field, view) in self.nests.tiling.launch.nodes for field in job.carry)
