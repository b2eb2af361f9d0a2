"""What a kernel asks of the chip: blocks, instructions, waits and bytes. `cuda_costs` puts times to them."""

import math
from dataclasses import dataclass

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array
from scanfold.schedules.cuda_devices import Device, most_registers
from scanfold.schedules.cuda_instructions import Work
from scanfold.schedules.cuda_staging import own_reads, with_group_sums
from scanfold.schedules.cuda_tilings import WARP, Layout, Tiling
from scanfold.schedules.cuda_work import Trip, work_of
from scanfold.schedules.launches import Launch, Sizes, volume

_BURST_EFFICIENCY = {32: 0.55, 64: 0.8, 128: 0.93, 256: 0.98}  # Of DRAM, by the bytes that are read side by side.
_ACCESS_EFFICIENCY = {1: 0.55, 2: 0.7, 4: 0.85, 8: 0.93}  # By the bytes of one thread's access.


@dataclass(frozen=True)
class Demand:
    """
    registers:      that a thread wants. `used` is what it gets, which is the compiler's count if `counted`.
    work:           of one thread, in all. It moves so many `transfers`, each a tile of one array.
    waits:          the cycles that its warp waits for shuffles and barriers.
    passes, loads:  how often it starts along a row, and how often it then needs a tile from memory.
    polls:          how often it waits for earlier blocks.
    tile_bytes:     what a block reads at once of its own arrays.
    moved:          the bytes to and from memory. `memory` adds what short bursts waste; `cache` is all that is asked.
    """

    blocks: int
    registers: float
    used: float
    counted: bool
    shared_bytes: int
    work: Work
    transfers: int
    waits: float
    passes: int
    loads: int
    polls: float
    tile_bytes: int
    moved: float
    memory: float
    cache: float


def demand_of(
    launch: Launch, tiling: Tiling, sizes: Sizes, device: Device, real: tuple[int, int] | None = None
) -> Demand:
    """`real` is the compiler's count of registers and of spilled bytes."""
    layout, sweep, trips = tiling.layout, launch.sweep, work_of(with_group_sums(launch), tiling)
    wanted, most = max((trip.registers for trip in trips), default=32), most_registers(tiling.threads)
    used, spilled = real or (min(wanted, most), 4 * max(0, wanted - most))
    shared = max((trip.shared_bytes for trip in trips), default=0)
    spans = {axis: layout[axis].extent for axis in launch.parallel}
    repeats = launch.group.span // spans[launch.group.axis] if launch.group else 1
    spans |= {launch.group.axis: launch.group.span} if launch.group else {}
    blocks = math.prod(-(-sizes[axis] // span) for axis, span in spans.items()) * tiling.cluster
    tiles, rounds = (
        repeats * (1 if tiling.held else -(-launch.length(sizes) // span))
        for span in (tiling.tile(sweep), layout[sweep].extent)
    )
    at_once = device.multiprocessors * device.resident(tiling.threads, used, shared)
    work, traffic = (
        Work(40),
        _Traffic(launch, tiling, sizes, device, blocks * tiles, min(1, at_once / blocks) / repeats),
    )
    for trip in trips:
        each_tile = trip.each_tile + traffic.add(trip) + Work(1, moves=1) * (spilled / 2)
        work += each_tile * tiles + trip.each_round * rounds + trip.once * repeats
        traffic.add_bytes(trip.saved_words * 4 * (tiling.threads // layout[sweep].threads) * rounds * blocks)
    polls = 0.0
    if tiling.levels:
        polls = len(launch.scans) * (1 + (tiling.levels << tiling.radix_bits(sweep)) / layout[sweep].threads / 4)
        traffic.add_bytes(blocks * 48 * layout.extent([*launch.parallel, *dict(launch.inner)]))
    traffic.add_rest()
    return Demand(
        blocks,
        wanted,
        used,
        real is not None,
        shared,
        work,
        tiles * sum(len(trip.reads) + len(trip.writes) for trip in trips),
        rounds * sum(trip.waits for trip in trips),
        repeats * len(trips),
        tiles * sum(bool(trip.reads) for trip in trips),
        polls,
        sum(layout.extent(array.axes) * dtypes.itemsize(array.dtype) for array in own_reads(launch))
        * max(tiling.rounds, 1),
        traffic.moved,
        traffic.memory,
        traffic.cache,
    )


def array_bytes(array: Array, sizes: Sizes) -> int:
    return 0 if array.role == "scalar" else volume(array.axes, sizes) * dtypes.itemsize(array.dtype)


class _Traffic:
    """Adds up bytes: `moved` to and from memory, the same in `memory` with what short bursts waste, and in `cache`
    all that blocks ask for. `share` is the part of all rows that is on the chip at one time."""

    def __init__(self, launch: Launch, tiling: Tiling, sizes: Sizes, device: Device, tiles: int, share: float) -> None:
        self.launch, self.tiling, self.sizes, self.tiles = launch, tiling, sizes, tiles
        self.moved = self.memory = self.cache = 0.0
        self._seen: set[Array] = set()
        self._stays = sum(array_bytes(array, sizes) for array in launch.reads) * share < device.cache_bytes / 3

    def add_bytes(self, count: float, efficiency: float = 1.0) -> None:
        self.moved, self.memory = self.moved + count, self.memory + count / efficiency

    def add_rest(self) -> None:
        """The arrays that lack the sweep."""
        for array in (*self.launch.reads, *self.launch.writes):
            self.add_bytes(0 if self.launch.sweep in array.axes else array_bytes(array, self.sizes))

    def add(self, trip: Trip) -> Work:
        """Gives a thread's work to move one tile."""
        work = Work()
        for array, layout in (*trip.reads.items(), *trip.writes.items()):
            size, width, written = dtypes.itemsize(array.dtype), layout.width(array), array in trip.writes
            burst, together = self._side_by_side(array, layout, False), self._side_by_side(array, layout, True)
            efficiency = _BURST_EFFICIENCY.get(max(32, 1 << burst.bit_length() - 1), 1.0) * min(1, burst / 32)
            efficiency *= _ACCESS_EFFICIENCY.get(width * size, 1.0)
            if written or array not in self._seen or not self._stays:
                self.add_bytes(array_bytes(array, self.sizes), efficiency)
            self._seen.add(array)
            distinct = 1 << (layout.bits(array.axes) & WARP - 1).bit_count()
            asked = distinct * width * size
            lines = max(1, distinct * layout[array.unit or ""].run * size / min(together, 128))
            partial = written and (together < 32 or layout[array.unit or ""].run > width)
            self.cache += self.tiles * layout.extent(array.axes) * size * (max(2, 32 / together) * 2 if partial else 1)
            work += Work(2 if array.unit == self.launch.sweep else 8, moves=max(min(lines, WARP), asked / 128)) * (
                layout.count(array.axes) / width
            )
        return work

    def _side_by_side(self, array: Array, layout: Layout, in_a_warp: bool) -> int:
        """The bytes of a tile, or of a warp's runs, that follow each other in memory, if the array is dense."""
        count = dtypes.itemsize(array.dtype)
        for axis in reversed(array.axes if array.unit else ()):
            spread = layout[axis]
            covered = spread.lanes * (spread.run if axis == array.unit else 1) if in_a_warp else spread.extent
            covered = covered if not in_a_warp or axis == array.unit or spread.run == 1 else 1
            count *= min(covered, self.sizes[axis])
            if covered < self.sizes[axis]:
                break
        return count
