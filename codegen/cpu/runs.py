"""Emits a turned stage for rows that lie end to end. A lane takes a run of several, so that no piece is part empty."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from scanfold.codegen.builder import Value, Variable
from scanfold.codegen.cpu.nests import Nests
from scanfold.codegen.cpu.outlets import Outlet
from scanfold.codegen.cpu.packs import constant_start
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.cpu.turns import Turned
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import doublings
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Node, State
from scanfold.schedules.cpu_alarms import alarms
from scanfold.schedules.cpu_tiling import LONGEST_RUN
from scanfold.schedules.stages import Reduce, Scan, Stage

_LEAST_IN_RUNS = 256  # Positions, in all the lanes of a register.


def in_runs(nests: Nests, stage: Stage, calm: Variable) -> Value:
    """For a lone stage. Gives how many rows are done: those of whole vectors, or none if the checks find something.

    While it is `calm`, only the first check of each alarm runs. Where one goes off, the rows are run again with all.
    """
    machine, tiling, axis = nests.arithmetic.builder, nests.tiling, stage.lane or ""
    width, sweep = tiling.width(stage), tiling.launch.sweep
    dense = reduce(operator.and_, (nests.arrays.is_dense(array, axis, sweep) for array in tiling.turned))
    most = machine.const(1, "int64")
    for _ in doublings(tiling.schedule.block // width):
        run = (nests.extent[sweep] * most).held("run")
        poor = (run * tiling.register_lanes < _LEAST_IN_RUNS) | (run % tiling.piece(stage) > 0)
        most = machine.select(poor & (run * 2 <= LONGEST_RUN), most * 2, most).held("most")
    done, suspect = machine.variable(machine.const(0, "int64"), "done"), machine.variable(machine.const(False, "bool"))
    outlets = {array: Outlet(nests, array) for array in tiling.outlets}
    with machine.repeat_while(dense & (done.value + width <= nests.extent[axis]) & ~suspect.value):
        rows = ((nests.extent[axis] - done.value) // width).min(most).held("rows")
        seamless = (nests.extent[sweep] * rows % tiling.piece(stage)).equals(0)
        seamless = seamless & ~nests.arrays.streams_runs if outlets else seamless
        groups = machine.select(seamless, (nests.extent[axis] - done.value) // (rows * width), 1).held("groups")
        point = Point({axis: done.get()}, axis, width)
        with machine.rarely(_run(nests, stage, point, _Batch(rows, groups, outlets, calm.get()))):
            suspect.set(~calm.value)
            calm.set(False)
        with machine.otherwise():
            done.set(done.value + groups * rows * width)
    for outlet in outlets.values():
        outlet.empty()
    if outlets:
        with machine.rarely(suspect.value):
            machine.drain()
    return machine.select(suspect.value, 0, done.value)


@dataclass(frozen=True)
class _Batch:
    """So many `groups` follow each other, each with a run of `rows` for each lane."""

    rows: Value
    groups: Value
    outlets: Mapping[Array, Outlet]
    calm: Value


def _run(nests: Nests, stage: Stage, point: Point, batch: _Batch) -> Value:
    """Returns whether the checks have found something."""
    arrays, outlets = nests.arrays, batch.outlets
    count = nests.extent[nests.tiling.launch.sweep] * batch.rows * point.width
    spans = {a: (arrays.address(a, point).held(), (count * dtypes.itemsize(a.dtype)).held()) for a in outlets}
    places = {array: outlet.place(*spans[array]) for array, outlet in outlets.items()}
    for array, place in places.items():
        arrays = arrays.from_address(array, arrays.start(array) + place - spans[array][0])
    suspect = _Runs(replace(nests, arrays=arrays), stage, point, batch).is_suspect().held()
    with nests.arithmetic.builder.when(~suspect):
        for array, outlet in outlets.items():
            outlet.take(places[array], *spans[array])
    return suspect


class _Runs(Turned):
    """Each lane takes `rows` dense rows, and its scans start again at each. Its checks go on from row to row."""

    def __init__(self, nests: Nests, stage: Stage, point: Point, batch: _Batch) -> None:
        super().__init__(nests, stage, point)
        machine, self.row, self.outlets, self.calm = self.machine, nests.extent[self.sweep], batch.outlets, batch.calm
        self.length, self.groups = (self.row * batch.rows).held("length"), batch.groups
        # The step of the current piece that enters another row. Before the first piece, it counts from the one outside.
        entry = (self.length - 1) % self.side - self.row - self.side if self.backward else self.row + self.side
        self.entry = machine.variable(entry, "entry")
        self.scans = [job for job in self.running if isinstance(job, Scan)]
        for job in self.running:
            start = constant_start(machine, job)
            self.registers[id(job)] = {f: machine.variable(value.spread(self.width)) for f, value in start.items()}
        ends = ((State(job.fold, f, "final"), value) for job in self.scans for f, value in self._state(job).items())
        self.ends = {end: machine.variable(value) for end, value in ends if end in nests.tiling.launch.nodes}
        self.spared = {fold for alarm in alarms(nests.tiling.launch, stage) for fold in alarm[1:]}
        self.postponed: list[Callable[[], None]] = []

    def is_suspect(self) -> Value:
        """Runs it. All that the checks ask of a scan's end is whether it is finite."""
        self._loop()
        self._end_row()
        launch = self.nests.tiling.launch
        if launch.redo is None:
            return self.machine.const(False, "bool")
        known: dict[Node, Value] = {}
        for job in self.running:
            known |= {State(job.fold, field, "final"): value for field, value in self._state(job).items()}
        known |= {end: variable.get() for end, variable in self.ends.items()}
        evaluate = partial(self.arithmetic.evaluate, values=known, leaf=partial(self._leaf, self.point))
        tests = [n for n in launch.nodes if any(isinstance(arg, State) and arg.fold in self.spared for arg in n.args)]
        known |= {test: value | self.calm for test, value in zip(tests, evaluate(tests), strict=True)}
        return self.machine.any(*evaluate([launch.redo.condition]))

    def _end_row(self) -> None:
        for job in self.scans:
            for end, variable in self.ends.items():
                if end.fold is job.fold:
                    variable.set(self._state(job)[end.field] * 0 + variable.value)
            self._assign(job, constant_start(self.machine, job))

    def _gap(self, array: Array) -> Value:
        return self.length

    def _move(self, array: Array, start: Value, size: int) -> None:
        if (outlet := self.outlets.get(array)) is None:
            super()._move(array, start, size)
            return
        with self.machine.when(outlet.has(size)):
            outlet.send(size)
        with self.machine.otherwise():
            super()._move(array, start, size)

    def _reduce(self, job: Reduce, elements: Fields, point: Point) -> None:
        work = partial(super()._reduce, job, elements, point)
        if job.fold in self.spared:
            self.postponed.append(work)
        else:
            work()

    def _after_steps(self) -> None:
        with self.machine.rarely(~self.calm):
            while self.postponed:
                self.postponed.pop()()

    def _positions(self, column: Value) -> Callable[[Value | int], Value]:
        machine, entry, row = self.machine, self.entry, self.row
        entry.set(machine.opaque(entry.value + self.side if self.backward else entry.value - self.side))

        def position(k: Value | int) -> Value:
            for job in (job for job in self.running if isinstance(job, Reduce)):
                machine.pin(*self._state(job).values())
            with machine.rarely(entry.value.equals(k)):
                entry.set(machine.opaque(entry.value - row if self.backward else entry.value + row))
                self._end_row()
            return k - entry.value + (-1 if self.backward else row)

        return position
