"""Emits one stage as a loop nest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from scanfold.codegen.builder import Value, Variable
from scanfold.codegen.cpu.functions import CpuArithmetic
from scanfold.codegen.cpu.machine import STREAM_BYTES, VectorLanes
from scanfold.codegen.cpu.places import Arrays, Point, Scratch
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import doublings, reduce_lanes, scan_lanes, shift_lanes
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Index, Input, Map, Merge, Node, Part, Size, State, View, const, plain_merge
from scanfold.schedules import algebra
from scanfold.schedules.cpu_prefetches import Prefetch, prefetches
from scanfold.schedules.cpu_tiling import CACHE_LINE, RUN, Partials, Tiling
from scanfold.schedules.stages import Job, Keep, Reduce, Scan, Stage, Transpose, Write


def _is_count(job: Job) -> bool:
    """A sum of ones needs no loop."""
    counting = plain_merge("add", "float64").results, (const(1, "float64"),)
    return isinstance(job, Reduce) and (job.fold.merge.results, job.fold.elements) == counting


@dataclass
class Nests:
    """`extent` holds how much of each axis is on chip now. `adding` says that a group's sums have begun.

    `behind` is the block before, whose late stage is still to run, if the tiling has an `overlap`.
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

    def transpose(self, copy: Transpose) -> None:
        machine, side = self.arithmetic.builder, self.tiling.side(copy)
        old, new = copy.source.axes[-1], copy.target.axes[-1]
        with (
            self.loops([axis for axis in copy.source.axes if axis not in (old, new)]) as at,
            machine.loop((self.extent[new] + (side - 1)) // side) as down,
            machine.loop((self.extent[old] + (side - 1)) // side) as across,
        ):
            corner = at | {new: down * side, old: across * side}
            source, target = Point(corner, old, side), Point(corner, new, side)
            rows = [self.scratch.load(copy.source, source.moved(new, corner[new] + k)) for k in range(side)]
            for half in doublings(side):
                for k in (k for k in range(side) if not k & half):
                    rows[k], rows[k + half] = machine.exchange(rows[k], rows[k + half], half)
            for k, row in enumerate(rows):
                self.scratch.store(copy.target, target.moved(old, corner[old] + k), row)

    def stage(self, stage: Stage) -> None:
        machine, sweep, strip = self.arithmetic.builder, self.tiling.launch.sweep, self.tiling.strip(stage)
        if stage.domain == {sweep} and all(map(_is_count, stage.jobs)):
            for job in (job for job in stage.jobs if isinstance(job, Reduce)):
                self.add_to_total(job, {0: self.extent[sweep].to("float64")}, Point())
            return
        if strip is None:
            self._walk(stage)
            return
        whole = self.extent[sweep]

        def walk_strip(number: Value) -> None:
            self.start[sweep] = (number * strip).held("strip")
            self.extent[sweep] = (whole - self.start[sweep]).min(strip).held()
            self._walk(stage)

        self.count(self._divide(whole + (strip - 1), strip), bool(stage.reverse), walk_strip, None)
        self.start[sweep], self.extent[sweep] = machine.const(0, "int64"), whole

    def _walk(self, stage: Stage) -> None:
        outer, partials = self.tiling.outer(stage), self.tiling.partials.get(stage)
        inside = [axis for axis in outer if partials and axis == partials.axis]
        with self.loops([axis for axis in outer if axis not in inside]) as at:
            if stage.lane is None or stage.lane == stage.serial:
                with self.loops(inside) as rest:
                    _Line(self, stage, Point(at | rest)).run()
            else:
                self.vectors(stage, Point(at), lambda point: _Line(self, stage, point).run())
            if partials:
                self._collapse(partials, at)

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
        total = {field: self.scratch.load(buffer, point) for field, buffer in job.carry.items()}
        for field, value in self.arithmetic.merge(job.fold.merge, total, state).items():
            self.scratch.store(job.carry[field], point, value)

    def vectors(
        self, stage: Stage, point: Point, body: Callable[[Point], None], between: Callable[[], None] | None = None
    ) -> None:
        """Runs `body` on each vector along the stage's lane axis, and `between` after each run of them."""
        assert stage.lane is not None
        machine, lane, width = self.arithmetic.builder, stage.lane, self.tiling.width(stage)
        extent, backward = self.extent[lane], bool(stage.reverse) and stage.serial == lane

        def place(number: Value, count: Value | None = None) -> Point:
            return Point({**point.at, lane: (number * width).held()}, lane, width, count)

        if not self.tiling.needs_masks(stage):
            self.count(self._divide(extent + (width - 1), width), backward, lambda n: body(place(n)), between)
            return
        if extent.known is None and self.tiling.capacity[lane] == width and machine.masks_are_free:
            body(place(machine.const(0, "int64"), extent))
            return
        whole = self._divide(extent, width)
        rest = (extent - whole * width).held("rest")

        def ragged() -> None:
            if rest.known != 0:
                with machine.unless_known(rest > 0):
                    body(place(whole, rest))

        if backward:
            ragged()
        if whole.known != 0:
            self.count(whole, backward, lambda number: body(place(number)), between)
        if not backward:
            ragged()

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


class _Line:
    """The innermost loop of a stage, with the states that stay in registers along it."""

    def __init__(self, nests: Nests, stage: Stage, point: Point) -> None:
        self.nests, self.stage, self.point = nests, stage, point
        self.arithmetic, self.machine, self.scratch = nests.arithmetic, nests.arithmetic.builder, nests.scratch
        self.along = stage.lane is not None and stage.lane == stage.serial
        self.width = nests.tiling.width(stage)
        self.running = [job for job in stage.jobs if isinstance(job, Scan | Reduce) and job.fold.axis == stage.serial]
        self.registers: dict[int, dict[int, Variable]] = {}

    def run(self) -> None:
        stage, nests, point = self.stage, self.nests, self.point
        for job in self.running:
            if isinstance(job, Scan):
                state = {field: self.scratch.load(buffer, point) for field, buffer in job.carry.items()}
            else:
                state = self._identity(job)
            self.registers[id(job)] = {field: self.machine.variable(value, "state") for field, value in state.items()}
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
        elif self.along:
            nests.vectors(stage, point, self._with_late_stage(serial), between)
        else:
            nests.count(
                nests.extent[serial],
                bool(stage.reverse),
                lambda at: self._step(point.moved(serial, at + nests.start.get(serial, 0))),
                between,
            )
        self._flush([job for job in self.running if isinstance(job, Reduce)])
        for job in self.running:
            for field, buffer in job.carry.items() if isinstance(job, Scan) else ():
                if not self._is_whole() or State(job.fold, field, "final") in nests.tiling.launch.nodes:
                    self.scratch.store(buffer, point, self.registers[id(job)][field].value)

    def _write_ends(self, extent: Value) -> tuple[Value, Callable[[Value], None]]:
        """Writes the ragged ends of the line. Gives the length between them, and what writes a vector of that."""
        machine, tiling, lane = self.machine, self.nests.tiling, self.nests.tiling.launch.sweep
        array = tiling.aligns(self.stage)
        assert array is not None
        size = dtypes.itemsize(array.dtype)
        boundary = min(STREAM_BYTES if tiling.streams(array) else CACHE_LINE, self.width * size)
        head = ((-self.nests.arrays.address(array, self.point) & boundary - 1) // size).min(extent).held("head")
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
        rows = tiling.schedule.rows or ""
        present = behind.extent[rows] > self.point.at.get(rows, 0)
        late = _Line(behind, tiling.overlap.late, self.point)
        span, write = late._write_ends(self.machine.select(present, self.nests.extent[lane], 0).held())

        def step(point: Point) -> None:
            if point.count is None:
                with self.machine.when(point.at[lane] < span):
                    write(point.at[lane])
            self._step(point)

        return step

    def _is_whole(self) -> bool:
        """Whether no other tile or strip goes on from where this line ends."""
        return self.nests.tiling.schedule.resident and not self.nests.tiling.strip(self.stage)

    def _identity(self, job: Scan | Reduce) -> dict[int, Value]:
        identity = self.arithmetic.identity(job.fold.merge, job.carry)
        return {field: value.spread(self.width) for field, value in identity.items()}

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
            for field, value in self._halved(merge, state, partials.side).items():
                self.scratch.store(buffers[field], Point(point.at, partials.lane, partials.side), value)
        else:
            lanes = VectorLanes(self.machine, min(self.width, 4))
            state = reduce_lanes(lanes, partial(self.arithmetic.merge, merge), self._halved(merge, state, lanes.width))
            self.nests.add_to_total(job, {f: self.machine.shuffle([v], [0]) for f, v in state.items()}, point.scalar())

    def _halved(self, merge: Merge, state: Fields, lanes: int) -> Fields:
        """For a commutative merge."""
        shuffle, width = self.machine.shuffle, self.width
        state = {field: value.spread(width) for field, value in state.items()}
        while width > lanes:
            width //= 2
            low, high = ({f: shuffle([v], range(at, at + width)) for f, v in state.items()} for at in (0, width))
            state = self.arithmetic.merge(merge, low, high)
        return state

    def _step(self, point: Point) -> None:
        values: dict[Node, Value] = {}
        written: dict[Array, dict[Part, Value]] = {}

        def compute(nodes: Mapping[int, Node]) -> dict[int, Value]:
            found = self.arithmetic.evaluate(nodes.values(), values, partial(self._leaf, point))
            return dict(zip(nodes, found, strict=True))

        self._prefetch(point)
        for job in self.stage.jobs:
            match job:
                case Keep(node, buffer):
                    self.scratch.store(buffer, point, compute({0: node})[0])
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

    def _prefetch(self, point: Point) -> None:
        machine, nests = self.machine, self.nests
        for wanted in (wanted for wanted in nests.prefetches if wanted.stage is self.stage):
            ahead = point.moved(wanted.axis, machine.operand(point.at.get(wanted.axis, 0)) + wanted.distance)
            address, needed = nests.arrays.address(wanted.array, ahead).held(), machine.const(True, "bool")
            if nests.tiling.streams(wanted.array):
                needed = ~nests.arrays.can_stream(wanted.array, address)
            with machine.unless_known(needed):
                for line in range(wanted.lines):
                    machine.prefetch(address + CACHE_LINE * line)

    def _leaf(self, point: Point, node: Node) -> Value | None:
        arrays = self.nests.arrays
        if node in self.stage.sources:
            return self.scratch.load(self.stage.sources[node], point, node.axes).to(node.dtype).held()
        match node:
            case Map("cast", (State() as state,), "float64") if state in self.stage.sources:  # Its carry may be wide.
                return self.scratch.load(self.stage.sources[state], point, state.axes).to("float64").held()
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
            nests.arrays.store(array, parts, point, nests.tiling.streams(array))

    def _padded(self, job: Scan | Reduce, elements: Fields, point: Point) -> Fields:
        """The lanes past the end of the folded axis hold the identity."""
        if point.count is None or job.fold.axis != point.lane:
            return elements
        mask, identity = (
            self.machine.first_lanes(point.count, point.width),
            self.arithmetic.identity(job.fold.merge, elements),
        )
        return {field: self.machine.select(mask, value, identity[field]).held() for field, value in elements.items()}

    def _reduce(self, job: Reduce, elements: Fields, point: Point) -> None:
        elements = self._padded(job, elements, point)
        if job.fold.axis == self.stage.serial:
            self._assign(job, self.arithmetic.merge(job.fold.merge, self._state(job), elements))
        else:
            self._add_to_total(job, elements, point)

    def _scan_in_order(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        before = self._state(job)
        after = self.arithmetic.merge(job.fold.merge, before, elements)
        self._assign(job, after)
        return {"before": before, "after": after}

    def _scan_along(self, job: Scan, elements: Fields, point: Point) -> dict[View, Fields]:
        """The lanes are scanned apart from the carry, so the only chain from vector to vector is one scalar merge."""
        fold, lanes = job.fold, VectorLanes(self.machine, point.width)
        merge = partial(self.arithmetic.merge, fold.merge)
        elements = {field: value.spread(point.width) for field, value in self._padded(job, elements, point).items()}
        local = scan_lanes(lanes, merge, elements, fold.reverse)
        carry = self._state(job)
        last = 0 if fold.reverse else point.width - 1
        self._assign(
            job, merge(carry, {field: self.machine.shuffle([value], [last]) for field, value in local.items()})
        )
        start = {field: value.to(fold.merge.identity[field].dtype).held() for field, value in carry.items()}
        views: dict[View, Fields] = {"after": merge(start, local)}
        if any(State(fold, field, "before") in self.nests.tiling.launch.nodes for field in carry):
            views["before"] = shift_lanes(lanes, views["after"], start, fold.reverse)
        return views
