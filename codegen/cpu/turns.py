"""Emits a stage that has short rows across its lanes, and turns pieces of them in registers as it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.lines import Line
from scanfold.codegen.cpu.places import Arrays, Point
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Node, Part
from scanfold.schedules.cpu_prefetches import bytes_ahead
from scanfold.schedules.cpu_tiling import CACHE_LINE
from scanfold.schedules.stages import Stage, Write

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests


def in_turns(nests: Nests, stage: Stage) -> None:
    machine, axis, width = nests.arithmetic.builder, stage.lane or "", nests.tiling.width(stage)
    whole = (nests.extent[axis] & -width).held("whole")
    with machine.loop(whole // width, "strip") as strip:
        Turned(nests, stage, Point({axis: (strip * width).held()}, axis, width)).run()
    with machine.when(whole < nests.extent[axis]):
        Turned(nests, stage, Point({axis: whole}, axis, width, (nests.extent[axis] - whole).held("rest"))).run()


class Turned(Line):
    """Each lane takes a row. The vectors of the current step are in `read` and `written`."""

    def __init__(self, nests: Nests, stage: Stage, point: Point) -> None:
        super().__init__(nests, stage, point)
        tiling, self.axis, self.sweep = nests.tiling, stage.lane or "", nests.tiling.launch.sweep
        self.length, self.side, self.backward = nests.extent[self.sweep], tiling.piece(stage), bool(stage.reverse)
        self.inputs = [node for node in stage.nodes if isinstance(node, Input) and node.array in tiling.turned]
        self.results = [j.store.array for j in stage.jobs if isinstance(j, Write) and j.store.array in tiling.turned]
        self.groups = self.machine.const(1, "int64")  # Of a row for each lane. If more, they have only whole pieces.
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

    def _after_steps(self) -> None:
        """Ends a stretch of steps that has no loop."""

    def _each_piece(self, array: Array, address: Value) -> Iterator[Arrays]:
        """From few addresses and two distances. LLVM would keep an address for each, more than the registers hold."""
        machine, gap = self.machine, self._gap(array) * dtypes.itemsize(array.dtype)
        one, three = machine.opaque(gap), machine.opaque(gap * 3)
        for _ in range(self.width // 4):
            for start in (address, address + one, address + one * 2, address + three):
                yield self.nests.arrays.at({}).from_address(array, start)
            address = machine.opaque(address + one * 4)

    def _addresses(self, column: Value) -> dict[Array, Value]:
        """In the first lane."""
        arrays = (*(node.array for node in self.inputs), *self.results, *(wanted.array for wanted in self.prefetches))
        return {array: self.nests.arrays.address(array, self.point.moved(self.sweep, column)) for array in arrays}

    def _leads(self, column: Value) -> dict[int, Value]:
        """For each distance in lanes, the elements from the first lane's piece to those that are fetched beside it.

        They are fetched in memory order, supposing that the rows follow each other.
        """
        return {
            wanted.distance: self.length * wanted.distance + column * (self.width - 1) for wanted in self.prefetches
        }

    def _fetch(self, addresses: Mapping[Array, Value], leads: Mapping[int, Value]) -> None:
        for wanted in self.prefetches:
            size = dtypes.itemsize(wanted.array.dtype)
            # The last lane needs its first piece at once, so that must be fetched with time to spare.
            early = bytes_ahead(self.machine.target) if wanted.distance else 0
            start = addresses[wanted.array] + leads[wanted.distance] * size + early
            self._move(wanted.array, start, self.side * self.width * size)

    def _move(self, array: Array, start: Value, size: int) -> None:
        """Keeps memory busy with so many bytes of an array."""
        for line in range(0, size, CACHE_LINE):
            self.machine.prefetch(start + line)

    def _prefetch(self, point: Point, offset: int = 0) -> None:
        """`_fetch` does that for a whole piece."""

    def _whole_pieces(self, end: Value) -> None:
        """A piece is written once the next one has been read, so its stores need not wait for a scan.

        The first turn has nothing to write yet. To spare a branch, it writes zeros to its own piece.
        """
        machine, side, piece = self.machine, self.side, Point({}, self.sweep, self.side)
        zeros = {array: machine.const(0, dtypes.computed_in(array.dtype), self.width) for array in self.results}
        late = {array: [machine.variable(zero, "late") for _ in range(side)] for array, zero in zeros.items()}
        first, step = (end - side, -side) if self.backward else (end * 0, side)
        places = {array: machine.variable(address, "place") for array, address in self._addresses(first).items()}
        behind = {array: machine.variable(places[array].value, "behind") for array in self.results}
        leads = {distance: machine.variable(lead, "lead") for distance, lead in self._leads(first).items()}

        def write() -> None:
            for array, variables in late.items():
                values = machine.pieces([variable.get() for variable in variables], self.width)
                for own, value in zip(self._each_piece(array, behind[array].get()), values, strict=True):
                    own.store(array, {None: value}, piece)

        def turn(number: Value) -> None:
            here, columns = {array: place.get() for array, place in places.items()}, {}
            for node in self.inputs:
                lanes = self._each_piece(node.array, here[node.array])
                columns[node] = machine.columns([own.load(node.array, None, piece) for own in lanes])
                machine.pin(*columns[node])
            write()
            position = self._positions(number * side)
            for k in range(side)[:: -1 if self.backward else 1]:
                for array, value in self._advance(position(k), {n: found[k] for n, found in columns.items()}).items():
                    late[array][k].set(value)
            self._after_steps()
            self._fetch(here, {distance: lead.get() for distance, lead in leads.items()})
            for lead in leads.values():
                lead.set(machine.opaque(lead.value + step * (self.width - 1)))
            for array, place in places.items():
                place.set(machine.opaque(here[array] + step * dtypes.itemsize(array.dtype)))
            for array, place in behind.items():
                place.set(here[array])

        with machine.when(end > 0):
            with machine.loop(self.groups, "group"):
                self.nests.count(end // side, self.backward, turn, None)
                moved = (-end if self.backward else end).held()
                for lead in leads.values():
                    lead.set(lead.value - moved * (self.width - 1))
                for array, place in places.items():
                    place.set(place.value + (self._gap(array) * self.width - moved) * dtypes.itemsize(array.dtype))
            machine.keep_order()
            write()
            machine.keep_order()

    def _ragged(self, column: Value) -> None:
        """Through memory, in loops."""
        machine, arrays, side, width = self.machine, self.nests.arrays, self.side, self.width
        count = (self.length - column).min(side).held("count")
        lanes = width if self.point.count is None else self.point.count
        spares, position = {}, self._positions(column)
        self._fetch(self._addresses(column), self._leads(column))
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
            self._after_steps()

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
