"""Keeps a chained tile in shared memory while its block looks back (see `schedules.cuda_parking`)."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block, stored_as
from scanfold.codegen.cuda.memory import Spot, Transfer, is_aligned
from scanfold.codegen.cuda.places import Place, Window
from scanfold.codegen.cuda.tiles import Tile, outlet
from scanfold.dsl.ir import Array, Input, Part, Store
from scanfold.dsl.programs import parts
from scanfold.schedules.cuda_parking import berth, hosts
from scanfold.schedules.cuda_staging import coalesced
from scanfold.schedules.cuda_tilings import Point, Tiling
from scanfold.schedules.launches import Launch


class Parking:
    """`inputs` are arrays along the sweep, and `outputs` the stores of each such array."""

    def __init__(
        self, block: Block, launch: Launch, tiling: Tiling, inputs: Sequence[Array], outputs: Sequence[Sequence[Store]]
    ) -> None:
        self.block, self.launch, self.tiling, self.inputs, self.outputs = block, launch, tiling, inputs, outputs
        written = [stores[0].array for stores in outputs]
        self.hosts = hosts(inputs, written, tiling)
        self.berths = {array: berth(array, launch, tiling) for array in (*inputs, *written)}
        self.pointers = {
            array: block.shared(stored_as(array.dtype), found.size * len(parts(array.dtype)))
            for array, found in self.berths.items()
            if array not in self.hosts
        }

    def spot(self, array: Array, place: Place) -> Spot:
        found, scale = self.berths[array], len(parts(array.dtype))
        starts = (found.offset(axis, place.start(axis)) for axis in found.strides)
        base = (sum(starts, self.block.builder.int(0)) * scale).held("berth")
        pointer = self.pointers[self.hosts.get(array, array)]
        return lambda run: (pointer, base + scale * sum(found.offset(a, place.offset(a, run)) for a in found.strides))

    def _places(self, array: Array, windows: Mapping[str, Window]) -> Iterator[Place]:
        """Each in a branch of its own. Where vectors would be misaligned, neighbouring threads take single elements."""
        wide, narrow = (coalesced(array, self.launch, self.tiling, vectors) for vectors in (True, False))
        with self.block.builder.when(is_aligned(self.block, array, wide.width(array))):
            yield Place(self.block, wide, windows)
        with self.block.builder.otherwise():
            yield Place(self.block, narrow, windows)

    def fetch(self, windows: Mapping[str, Window]) -> None:
        """Starts copying the inputs. They may be read after `sf_await_fetches` and a barrier."""
        for array in self.inputs:
            for place in self._places(array, windows):
                Transfer(self.block, place.layout, array).fetch(place, self.spot(array, place))

    def drain(self, windows: Mapping[str, Window], writes: Mapping[Array, Value]) -> None:
        """Stores the results, after a barrier."""
        for stores in self.outputs:
            array = stores[0].array
            for place in self._places(array, windows):
                transfer, spot = outlet(self.block, place.layout, stores), self.spot(array, place)
                wanted = writes[array] & self.block.is_first_of(~place.layout.bits(array.axes))
                transfer.store(place, wanted.held("writes"), [store.part for store in stores], spot)


class Visit:
    """A thread's way through a parked tile. It reads each run when that is first wanted."""

    def __init__(self, parking: Parking, tile: Tile, reverse: bool) -> None:
        self.parking, self.tile, self.reverse, block = parking, tile, reverse, tile.block
        self.spots = {array: parking.spot(array, tile.place) for array in parking.berths}
        self.transfers = {array: Transfer(block, tile.layout, array) for array in parking.inputs}
        self.transfers |= {stores[0].array: outlet(block, tile.layout, stores) for stores in parking.outputs}
        self.taken: set[tuple[Array, Point]] = set()
        tile.forgetful.append(self.taken.clear)
        for array in parking.inputs:
            tile.sources |= {Input(array, part): partial(self._value, array, part) for part in parts(array.dtype)}

    def _take(self, array: Array, point: Point) -> None:
        if (array, run := self.transfers[array].run_of(point)) not in self.taken:
            self.transfers[array].take(run, self.spots[array])
            self.taken.add((array, run))

    def _value(self, array: Array, part: Part, point: Point) -> Value:
        self._take(array, point)
        return self.transfers[array].value(point, part)

    def leave(self, item: int) -> None:
        """Writes the runs of results that end at this item."""
        tile, layout, sweep = self.tile, self.tile.layout, self.tile.launch.sweep
        for stores in self.parking.outputs:
            array = stores[0].array
            transfer = self.transfers[array]
            batch = transfer.width if array.unit == sweep else 1
            if item % batch != (0 if self.reverse else batch - 1):
                continue
            points = [
                point for point in layout.points(array.axes) if layout.index(point, sweep) // batch == item // batch
            ]
            transfer.put({(point, store.part): tile.value(store.value, point) for point in points for store in stores})
            for point in points if array in self.parking.hosts else ():  # A fold may yet want what is overwritten.
                self._take(self.parking.hosts[array], point)
            for run in dict.fromkeys(map(transfer.run_of, points)):
                transfer.share(run, self.spots[array], tile.block.is_first_of(~layout.bits(array.axes)))
