"""The CUDA cost model: how long each unit of the chip would take, and how long blocks wait, if none overlapped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, is_map
from scanfold.schedules.cuda_devices import REGISTERS, Device
from scanfold.schedules.cuda_instructions import Work
from scanfold.schedules.cuda_staging import with_group_sums
from scanfold.schedules.cuda_tilings import WARP, Layout, Tiling
from scanfold.schedules.cuda_work import Trip, work_of
from scanfold.schedules.launches import Launch, Sizes, volume, with_parts
from scanfold.schedules.steps import Estimate

_LAUNCH = 2.5e-6  # Seconds that a kernel or a memset adds on a stream.
_LATENCY = 0.8e-6  # From a load to its use.
_BLOCK_START = 0.5e-6
_BLOCK_RATE = 1e9  # Blocks that the chip starts in a second.
_LOOK_BACK = 1.2e-6  # For the ticket, and for each wait that follows another.
_CYCLES_ALONE = 1.6  # Between the instructions of a warp that has its scheduler to itself.
_PER_REGISTER = 1e-4  # Breaks ties in favour of the kernel that leaves room for more warps.
_MOST_RESIDENT = 16  # Blocks that a multiprocessor of any architecture can hold.
_CACHE_SPEEDUP = 1.8
_OVERLAP = 3  # The norm in which the units' times add up: all but the longest are partly hidden.
_BURST_EFFICIENCY = {32: 0.55, 64: 0.8, 128: 0.93, 256: 0.98}  # Of DRAM, by the bytes that are read side by side.
_ACCESS_EFFICIENCY = {1: 0.55, 2: 0.7, 4: 0.85, 8: 0.93}  # By the bytes of one thread's access.


def most_registers(threads: int) -> int:
    return min(255, REGISTERS // threads)


@dataclass(frozen=True)
class KernelCost:
    """`times` says how long each limit would take by itself."""

    times: dict[str, float]
    overhead: float
    bytes_moved: float
    registers: float
    shared_bytes: int

    @property
    def seconds(self) -> float:
        overlapped = math.pow(sum(time**_OVERLAP for time in self.times.values()), 1 / _OVERLAP)
        return self.overhead + overlapped * (1 + self.registers * _PER_REGISTER)


def resident_blocks(tiling: Tiling, cost: KernelCost) -> int:
    """What to ask of the compiler, leaving it some registers to spare. A small kernel is best left to it."""
    fitting = int(REGISTERS / (tiling.threads * (cost.registers * 1.1 + 12)))
    return min(max(1, fitting), _MOST_RESIDENT) if cost.registers > 60 else 0


def kernel_cost(
    launch: Launch, tiling: Tiling, sizes: Sizes, device: Device, real: tuple[int, int] | None = None
) -> KernelCost:
    """`real` is the compiler's count of registers and of spilled bytes."""
    layout, trips = tiling.layout, work_of(with_group_sums(launch), tiling)
    wanted = max((trip.registers for trip in trips), default=32)
    registers, spilled = real or (
        min(wanted, most_registers(tiling.threads)),
        4 * max(0, wanted - most_registers(tiling.threads)),
    )
    shared = max((trip.shared_bytes for trip in trips), default=0)
    spans = {axis: layout[axis].extent for axis in launch.parallel}
    repeats = launch.group.span // spans[launch.group.axis] if launch.group else 1
    spans |= {launch.group.axis: launch.group.span} if launch.group else {}
    blocks = math.prod(-(-sizes[axis] // span) for axis, span in spans.items()) * tiling.cluster
    fitting = REGISTERS // (tiling.threads * -(-registers // 8) * 8), device.threads // tiling.threads, 32
    resident = max(1, min(*fitting, device.shared_bytes // (shared + 1024)))
    length = launch.length(sizes)
    tiles, rounds = (
        1 if tiling.held else -(-length // n) for n in (tiling.tile(launch.sweep), layout[launch.sweep].extent)
    )
    at_once = min(blocks, resident * device.multiprocessors)

    work, lifetime, traffic = (
        Work(40),
        0.0,
        _Traffic(launch, tiling, sizes, device, blocks * repeats * tiles, at_once / blocks / repeats),
    )
    for trip in trips:
        each_tile = trip.each_tile + traffic.add(trip) + Work(1, moves=1) * (spilled / 2)
        own = each_tile * tiles + trip.each_round * rounds + trip.once
        work += own * repeats
        # A block's warps wait for each other, so that its phases hardly overlap.
        crowd = tiling.threads / WARP / 4
        busy = own.issued * max(_CYCLES_ALONE, crowd) + own.special * 3 * max(1, crowd) + trip.waits * rounds
        busy /= device.hertz
        waiting = _LATENCY * tiles * bool(trip.reads)
        lifetime += (max(busy, waiting) + _LATENCY if tiling.prefetch else busy + waiting) * repeats
        owners = tiling.threads // layout[launch.sweep].threads
        traffic.add_bytes(trip.saved_words * 4 * owners * rounds * blocks * repeats)
        lifetime += _LATENCY / 2 * rounds * repeats * bool(trip.saved_words and trip.writes)
    lifetime += _BLOCK_START + (_LATENCY if tiling.cluster > 1 else 0)
    if tiling.levels:
        turns = -(-(tiling.levels << tiling.radix_bits(launch.sweep)) // layout[launch.sweep].threads)
        lifetime += _LOOK_BACK * (1 + len(launch.scans) * (1 + turns / 2))
        traffic.add_bytes(blocks * 96 * layout.extent([*launch.parallel, *dict(launch.inner)]))
    traffic.add_rest()

    warps = -(-blocks // device.multiprocessors) * tiling.threads // WARP
    cycles = max(warps, 4) / device.hertz
    waves = blocks / at_once if blocks > 4 * at_once else -(-blocks // at_once)
    times = {
        "memory": traffic.memory / device.bandwidth,
        "cache": traffic.cache / (device.bandwidth * _CACHE_SPEEDUP) / 2,
        "instruction issue": work.issued / 4 * cycles,
        "special functions": work.special * 2 * cycles,
        "float64": work.doubles * WARP / device.doubles * cycles,
        "loads, stores and shuffles": work.moves * warps / device.hertz,
        "latency": max(waves * lifetime, blocks / _BLOCK_RATE),
    }
    draining = lifetime / 2 if blocks > at_once else 0
    return KernelCost(times, _LAUNCH * (2 if tiling.levels else 1) + draining, traffic.moved, wanted, shared)


def _bytes(array: Array, sizes: Sizes) -> int:
    return 0 if array.role == "scalar" else volume(array.axes, sizes) * dtypes.itemsize(array.dtype)


class _Traffic:
    """Adds up bytes: `moved` to and from memory, the same in `memory` with what short bursts waste, and in `cache`
    all that blocks ask for. `share` is the part of all rows that is on the chip at one time."""

    def __init__(self, launch: Launch, tiling: Tiling, sizes: Sizes, device: Device, tiles: int, share: float) -> None:
        self.launch, self.tiling, self.sizes, self.tiles = launch, tiling, sizes, tiles
        self.moved = self.memory = self.cache = 0.0
        self._seen: set[Array] = set()
        self._stays = sum(_bytes(array, sizes) for array in launch.reads) * share < device.cache_bytes / 3

    def add_bytes(self, count: float, efficiency: float = 1.0) -> None:
        self.moved, self.memory = self.moved + count, self.memory + count / efficiency

    def add_rest(self) -> None:
        """The arrays that lack the sweep."""
        for array in (*self.launch.reads, *self.launch.writes):
            self.add_bytes(0 if self.launch.sweep in array.axes else _bytes(array, self.sizes))

    def add(self, trip: Trip) -> Work:
        """Gives a thread's work to move one tile."""
        work = Work()
        for array, layout in (*trip.reads.items(), *trip.writes.items()):
            size, width, written = dtypes.itemsize(array.dtype), layout.width(array), array in trip.writes
            burst, together = self._side_by_side(array, layout, False), self._side_by_side(array, layout, True)
            efficiency = _BURST_EFFICIENCY.get(max(32, 1 << burst.bit_length() - 1), 1.0) * min(1, burst / 32)
            efficiency *= _ACCESS_EFFICIENCY.get(width * size, 1.0)
            if written or array not in self._seen or not self._stays:
                self.add_bytes(_bytes(array, self.sizes), efficiency)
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


def costs_of(
    steps: Sequence[tuple[Launch, Tiling]], sizes: Sizes, device: Device, real: Sequence[tuple[int, int]] | None = None
) -> list[KernelCost]:
    known = tuple(with_parts(sizes, (part for part, _ in steps)).items())
    return [
        _remembered(*step, known, device, (real[at][0], real[at][1]) if real else None) for at, step in enumerate(steps)
    ]


@lru_cache(maxsize=4096)
def _remembered(
    launch: Launch, tiling: Tiling, sizes: tuple[tuple[str, int], ...], device: Device, real: tuple[int, int] | None
) -> KernelCost:
    return kernel_cost(launch, tiling, dict(sizes), device, real)


def estimate_of(
    launch: Launch, steps: Sequence[tuple[Launch, Tiling]], costs: Sequence[KernelCost], sizes: Sizes, device: Device
) -> Estimate:
    known = with_parts(sizes, (part for part, _ in steps))
    seconds, moved = sum(cost.seconds for cost in costs), sum(cost.bytes_moved for cost in costs)
    # A later launch reads a group's partial sums.
    partial = sum(_bytes(array, known) for array in launch.writes if launch.sums(array))
    heaviest = max(costs, key=lambda cost: cost.seconds)
    bound = max(heaviest.times, key=heaviest.times.__getitem__)
    bound = "launches" if sum(cost.overhead for cost in costs) > heaviest.times[bound] else bound
    depth = sum(_merge_depth(part, tiling, known) for part, tiling in steps if part.stores and part.folds)
    return Estimate(seconds + partial / device.bandwidth, _limit(launch, sizes, device), bound, int(moved), depth)


def _merge_depth(launch: Launch, tiling: Tiling, sizes: Sizes) -> int:
    """The longest chain of merges."""
    spread, length = tiling.layout[launch.sweep], launch.length(sizes)
    if spread.threads * tiling.cluster == 1:
        return length
    tree = (spread.threads * tiling.cluster - 1).bit_length() + tiling.levels * tiling.radix_bits(launch.sweep)
    return spread.run + spread.chunks + tree + -(-length // (spread.extent * tiling.cluster)) - 2


def _limit(launch: Launch, sizes: Sizes, device: Device) -> float:
    """The time to move each array once, or to take each exponential once."""
    arrays = (array for array in (*launch.reads, *launch.writes) if not launch.sums(array))
    exponentials = sum(volume(node.axes, sizes) for node in launch.nodes if is_map(node, "exp", "exp2"))
    memory = sum(_bytes(array, sizes) for array in arrays) / device.bandwidth
    return max(memory, exponentials / (16 * device.multiprocessors * device.hertz))
