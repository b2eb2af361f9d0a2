"""Emits a stage that has short rows across its lanes, and turns pieces of them in registers as it reads and writes.

Where rows lie end to end, a lane can take a run of several, so that no piece is part empty.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.packs import constant_start
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.lanes import doublings
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Node, Part, State
from scanfold.schedules.cpu_prefetches import Prefetch
from scanfold.schedules.stages import Reduce, Scan, Stage, Write

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests

_LEAST_IN_RUNS = 512  # Positions, in all the lanes of a register.
_LONGEST_RUN = 176  # Those of all lanes and arrays, and the next ones, should stay in the first cache.
_FROM_ONE_ADDRESS = 4


def in_turns(nests: Nests, stage: Stage) -> None:
    machine, axis, width = nests.arithmetic.builder, stage.lane or "", nests.tiling.width(stage)
    whole = (nests.extent[axis] & -width).held("whole")
    with machine.loop(whole // width, "strip") as strip:
        _Turned(nests, stage, Point({axis: (strip * width).held()}, axis, width)).run()
    with machine.when(whole < nests.extent[axis]):
        _Turned(nests, stage, Point({axis: whole}, axis, width, (nests.extent[axis] - whole).held("rest"))).run()


def in_runs(nests: Nests, stage: Stage) -> Value:
    """For a lone stage. Gives how many rows are done: those of whole vectors, or none if the checks find something."""
    machine, tiling, axis = nests.arithmetic.builder, nests.tiling, stage.lane or ""
    width, sweep = tiling.width(stage), tiling.launch.sweep
    suspect = machine.variable(machine.const(False, "bool"), "suspect")
    dense = reduce(operator.and_, (nests.arrays.is_dense(array, axis, sweep) for array in tiling.turned))
    most = machine.const(1, "int64")
    for _ in doublings(tiling.schedule.block // width):
        run = (nests.extent[sweep] * most).held("run")
        poor = (run * tiling.register_lanes < _LEAST_IN_RUNS) | (run % tiling.piece(stage) > 0)
        most = machine.select(poor & (run * 2 <= _LONGEST_RUN), most * 2, most).held("most")
    done = machine.variable(machine.const(0, "int64"), "done")
    with machine.repeat_while(dense & (done.value + width <= nests.extent[axis])):
        rows = ((nests.extent[axis] - done.value) // width).min(most).held("rows")
        suspect.set(_Runs(nests, stage, Point({axis: done.get()}, axis, width), rows).is_suspect() | suspect.value)
        done.set(done.value + rows * width)
    return machine.select(suspect.value, 0, done.value)


class _Turned(Line):
    """Each lane takes a row. The vectors of the current step are in `read` and `written`."""

    def __init__(self, nests: Nests, stage: Stage, point: Point) -> None:
        super().__init__(nests, stage, point)
        tiling, self.axis, self.sweep = nests.tiling, stage.lane or "", nests.tiling.launch.sweep
        self.length, self.side, self.backward = nests.extent[self.sweep], tiling.piece(stage), bool(stage.reverse)
        self.inputs = [node for node in stage.nodes if isinstance(node, Input) and node.array in tiling.turned]
        self.results = [j.store.array for j in stage.jobs if isinstance(j, Write) and j.store.array in tiling.turned]
        self.read: dict[Node, Value] = {}
        self.written: dict[Array, Value] = {}

    def _loop(self) -> None:
        machine, side = self.machine, self.side
        if self.point.count is not None:
            pieces = ((self.length + (side - 1)) // side).held("pieces")
            self.nests.count(pieces, self.backward, lambda number: self._ragged((number * side).held()), None)
            return
        end = (self.length & -side).held("end")

        def ragged_end() -> None:
            with machine.when(end < self.length):
                self._ragged(end)

        for walk in (partial(self._whole_pieces, end), ragged_end)[:: -1 if self.backward else 1]:
            walk()

    def _piece(self, array: Array, lane: Value | int, column: Value, count: Value | None = None) -> Point:
        return Point({**self.point.at, self.sweep: column + self._gap(array) * lane}, self.sweep, self.side, count)

    def _gap(self, array: Array) -> Value:
        return self.nests.arrays.stride(array, self.axis)

    def _positions(self, column: Value) -> Callable[[Value | int], Value]:
        """Starts a piece. Gives what finds the place of each of its steps in the row."""
        return lambda k: column + k

    def _each_piece(self, array: Array, column: Value) -> Iterator[Point]:
        """A few at a time, from the last few. LLVM would keep an address for each, more than the registers hold."""
        start = self.machine.opaque(column)
        for _ in range(self.width // _FROM_ONE_ADDRESS):
            yield from (self._piece(array, lane, start) for lane in range(_FROM_ONE_ADDRESS))
            start = self.machine.opaque(start + self._gap(array) * _FROM_ONE_ADDRESS)

    def _whole_pieces(self, end: Value) -> None:
        """A piece is written once the next one has been read, so its stores need not wait for a scan."""
        machine, arrays, side = self.machine, self.nests.arrays, self.side
        zeros = {array: machine.const(0, dtypes.computed_in(array.dtype), self.width) for array in self.results}
        late = {array: [machine.variable(zero, "late") for _ in range(side)] for array, zero in zeros.items()}
        first, last, step = (end - side, end * 0, -side) if self.backward else (end * 0, end - side, side)

        def write(column: Value) -> None:
            for array, variables in late.items():
                pieces = machine.pieces([variable.get() for variable in variables], self.width)
                for own, piece in zip(self._each_piece(array, column), pieces, strict=True):
                    arrays.store(array, {None: piece}, own)

        def turn(number: Value) -> None:
            column, columns = machine.opaque(number * side), {}
            for node in self.inputs:
                pieces = [arrays.load(node.array, None, own) for own in self._each_piece(node.array, column)]
                columns[node] = machine.columns(pieces)
                machine.pin(*columns[node])
            with machine.when(~column.equals(first)):
                write(column - step)
            position = self._positions(column)
            for k in range(side)[:: -1 if self.backward else 1]:
                for array, value in self._advance(position(k), {n: found[k] for n, found in columns.items()}).items():
                    late[array][k].set(value)

        with machine.when(end > 0):
            self.nests.count(end // side, self.backward, turn, None)
            write(last)

    def _ragged(self, column: Value) -> None:
        """Through memory, in loops."""
        machine, arrays, side, width = self.machine, self.nests.arrays, self.side, self.width
        count = (self.length - column).min(side).held("count")
        lanes = width if self.point.count is None else self.point.count
        spares, position = {}, self._positions(column)
        for array in (*(node.array for node in self.inputs), *self.results):
            spares[array] = machine.stack(dtypes.computed_in(array.dtype), side * width)
        for node in self.inputs:
            spare = spares[node.array]
            if self.point.count is not None:
                spare.store(0, machine.const(0, spare.dtype, side * width))
            with machine.loop(lanes, "lane") as lane:
                spare.store(lane * side, arrays.load(node.array, None, self._piece(node.array, lane, column, count)))
            for k, vector in enumerate(machine.columns([spare.load(lane * side, side) for lane in range(width)])):
                spare.store(k * width, vector)

        def step(k: Value) -> None:
            read: dict[Node, Value] = {node: spares[node.array].load(k * width, width) for node in self.inputs}
            for array, value in self._advance(position(k), read).items():
                spares[array].store(k * width, value.spread(width))

        self.nests.count(count, self.backward, step, None)
        for array in self.results:
            spare = spares[array]
            for at, piece in enumerate(machine.pieces([spare.load(k * width, width) for k in range(side)], width)):
                spare.store(at * side, piece)
            with machine.loop(lanes, "lane") as lane:
                arrays.store(array, {None: spare.load(lane * side, side)}, self._piece(array, lane, column, count))

    def _advance(self, position: Value, read: dict[Node, Value]) -> dict[Array, Value]:
        self.read, self.written = read, {}
        self._step(self.point.moved(self.sweep, position.held()))
        return self.written

    def _leaf(self, point: Point, node: Node) -> Value | None:
        return self.read[node] if node in self.read else super()._leaf(point, node)

    def _write(self, array: Array, parts: dict[Part, Value], point: Point) -> None:
        if array in self.results:
            self.written[array] = parts[None]
        else:
            super()._write(array, parts, point)


class _Runs(_Turned):
    """Each lane takes `rows` dense rows, and its scans start again at each. Its checks go on from row to row."""

    def __init__(self, nests: Nests, stage: Stage, point: Point, rows: Value) -> None:
        super().__init__(nests, stage, point)
        machine, self.row = self.machine, nests.extent[self.sweep]
        self.rows, self.length, self.column = rows, (self.row * rows).held("length"), self.row * 0
        # The step of the current piece that enters another row. Before the first piece, it counts from the one outside.
        entry = (self.length - 1) % self.side - self.row - self.side if self.backward else self.row + self.side
        self.entry = machine.variable(entry, "entry")
        self.scans = [job for job in self.running if isinstance(job, Scan)]
        for job in self.running:
            start = constant_start(machine, job)
            self.registers[id(job)] = {f: machine.variable(value.spread(self.width)) for f, value in start.items()}
        ends = ((State(job.fold, f, "final"), value) for job in self.scans for f, value in self._state(job).items())
        self.ends = {end: machine.variable(value) for end, value in ends if end in nests.tiling.launch.nodes}

    def is_suspect(self) -> Value:
        """Runs it. All that the checks ask of a scan's end is whether it is finite."""
        self._loop()
        self._end_row()
        if (redo := self.nests.tiling.launch.redo) is None:
            return self.machine.const(False, "bool")
        finals: dict[Node, Value] = {}
        for job in self.running:
            finals |= {State(job.fold, field, "final"): value for field, value in self._state(job).items()}
        finals |= {end: variable.get() for end, variable in self.ends.items()}
        return self.machine.any(*self.arithmetic.evaluate([redo.condition], finals, partial(self._leaf, self.point)))

    def _end_row(self) -> None:
        for job in self.scans:
            for end, variable in self.ends.items():
                if end.fold is job.fold:
                    variable.set(self._state(job)[end.field] * 0 + variable.value)
            self._assign(job, constant_start(self.machine, job))

    def _gap(self, array: Array) -> Value:
        return self.length

    def _ahead(self, wanted: Prefetch, point: Point) -> Point:
        return Point({self.axis: point.at[self.axis] + self.rows * self.width, self.sweep: self.column * self.width})

    def _positions(self, column: Value) -> Callable[[Value | int], Value]:
        machine, entry, row = self.machine, self.entry, self.row
        entry.set(machine.opaque(entry.value + self.side if self.backward else entry.value - self.side))

        def position(k: Value | int) -> Value:
            self.column = column + k
            for job in (job for job in self.running if isinstance(job, Reduce)):
                machine.pin(*self._state(job).values())
            with machine.rarely(entry.value.equals(k)):
                entry.set(machine.opaque(entry.value - row if self.backward else entry.value + row))
                self._end_row()
            return k - entry.value + (-1 if self.backward else row)

        return position
