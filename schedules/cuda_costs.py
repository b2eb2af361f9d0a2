"""The CUDA cost model: how long a kernel's demands take. Its constants are fitted to times measured on an H100."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from scanfold.dsl.ir import is_map
from scanfold.schedules.cuda_demands import Demand, array_bytes, demand_of
from scanfold.schedules.cuda_devices import REGISTERS, Device, most_registers
from scanfold.schedules.cuda_tilings import WARP, Tiling
from scanfold.schedules.launches import Launch, Sizes, volume, with_parts
from scanfold.schedules.steps import Estimate

_LAUNCH = 2.5e-6  # Seconds that a kernel or a memset adds on a stream.
_LATENCY = 0.8e-6  # From a load to its use.
_CACHE_LATENCY = 0.1e-6  # Likewise, where an earlier block has prefetched the tile.
_BLOCK_START = 0.15e-6
_BLOCK_RATE = 1.5e9  # Blocks that the chip starts in a second.
_BLOCK_BANDWIDTH = 100e9  # Bytes a second that one block can move.
_CLUSTER = 1e-6  # For a block to exchange states with its cluster.
_POLL = 3e-6
_CYCLES_ALONE = 2.2  # Between the instructions of a warp that has its scheduler to itself.
_SPECIAL_CYCLES = 4.5  # What a special function adds to that.
_MOVE_CYCLES = 1.3  # For 128 bytes through the load-store unit.
_TRANSFER = 20  # Instructions to place and test a tile of an array.
_PER_REGISTER = 5e-5  # Breaks ties in favour of the kernel that leaves room for more warps.
_CACHE_SPEEDUP = 5
_OVERLAP = 3.5  # The norm in which the units' times add up: all but the longest are partly hidden.
_FEW_SPARE, _MANY_SPARE = 2, 16  # The registers that the compiler takes beyond a thread's needs.
_REFETCHED = 0.05  # The share of the bytes that prefetching wastes when the resident tiles crowd the cache.
_MOST_ASKED = 16  # Blocks that a multiprocessor of even the smallest architecture can hold.
# The share of the cache between a tile and the one that its block prefetches. Further on, lines leave it unused.
_HELD_REACH, _PARKED_REACH = 1 / 25, 1 / 10


@dataclass(frozen=True)
class KernelCost:
    """`times` says how long each limit would take by itself."""

    demand: Demand
    times: dict[str, float]
    overhead: float
    seconds: float


def fitted(tiling: Tiling, demand: Demand, device: Device) -> Tiling:
    """With the blocks to ask of the compiler, and how far to prefetch."""
    reach = device.cache_bytes * (_PARKED_REACH if tiling.parked else _HELD_REACH)
    ahead = max(1, round(reach / max(demand.tile_bytes * tiling.cluster, 1))) if tiling.prefetches_others else 0
    return replace(tiling, resident=_asked(tiling, demand, device), ahead=ahead)


def _with_room(registers: float) -> float:
    return registers * 1.1 + 12


def _asked(tiling: Tiling, demand: Demand, device: Device) -> int:
    """A small kernel is best left to the compiler."""
    if demand.registers <= 60 and not tiling.parked:
        return 0
    registers = max(demand.registers, 64) if tiling.parked else _with_room(demand.registers)
    fitting = int(REGISTERS / (tiling.threads * registers)), device.resident(tiling.threads, 1, demand.shared_bytes)
    return max(1, min(*fitting, -(-demand.blocks // device.multiprocessors), _MOST_ASKED))


def _lifetime(tiling: Tiling, demand: Demand, device: Device) -> float:
    """Of a block that has the chip to itself. Its warps wait for each other, so that its phases hardly overlap."""
    crowd, issued = tiling.threads / WARP / 4, demand.work.issued + demand.transfers * _TRANSFER
    cycles = issued * max(_CYCLES_ALONE, crowd) + demand.work.special * _SPECIAL_CYCLES * max(1, crowd)
    busy = (cycles + demand.waits) / device.hertz
    waiting = demand.loads * (_CACHE_LATENCY if tiling.prefetches_others else _LATENCY)
    waiting += demand.moved / demand.blocks / _BLOCK_BANDWIDTH
    overlaps = tiling.prefetch and not tiling.prefetches_others
    own = max(busy, waiting) + _LATENCY * demand.passes if overlaps else busy + waiting
    return own + _BLOCK_START + _CLUSTER * (tiling.cluster > 1) + _POLL * demand.polls


def _residents(tiling: Tiling, demand: Demand, device: Device) -> set[int]:
    """The blocks that a multiprocessor may turn out to hold. It is a guess where the compiler is left to choose."""
    asked, most = _asked(tiling, demand, device), most_registers(tiling.threads)
    if demand.counted:
        return {device.resident(tiling.threads, demand.used, demand.shared_bytes)}
    guesses = [_with_room(demand.used)] if asked else [demand.used + _FEW_SPARE, demand.used + _MANY_SPARE]
    return {max(asked, device.resident(tiling.threads, min(guess, most), demand.shared_bytes)) for guess in guesses}


def kernel_cost(tiling: Tiling, demand: Demand, device: Device) -> KernelCost:
    costs = [_cost(tiling, demand, device, resident) for resident in sorted(_residents(tiling, demand, device))]
    return replace(costs[0], seconds=(costs[0].seconds + costs[-1].seconds) / 2) if costs[1:] else costs[0]


def _cost(tiling: Tiling, demand: Demand, device: Device, resident: int) -> KernelCost:
    """Blocks run in waves, and the last may leave most of the chip idle."""
    at_once, lifetime, work = resident * device.multiprocessors, _lifetime(tiling, demand, device), demand.work
    crowded = tiling.prefetches_others and at_once * demand.tile_bytes > device.cache_bytes / 4
    memory = demand.memory * (1 + _REFETCHED * crowded)

    def wave(blocks: int) -> dict[str, float]:
        warps = -(-blocks // device.multiprocessors) * tiling.threads // WARP
        cycles, share = max(warps, 4) / device.hertz, blocks / demand.blocks
        return {
            "memory": share * memory / device.bandwidth,
            "cache": share * demand.cache / (device.bandwidth * _CACHE_SPEEDUP),
            "instruction issue": (work.issued + demand.transfers * _TRANSFER) / 4 * cycles,
            "special functions": work.special * 2 * cycles,
            "float64": work.doubles * WARP / device.doubles * cycles,
            "loads, stores and shuffles": work.moves * _MOVE_CYCLES * warps / device.hertz,
            "latency": max(lifetime, blocks / _BLOCK_RATE),
        }

    whole, rest = divmod(demand.blocks, at_once)
    waves = [(whole, wave(at_once)), (bool(rest), wave(rest))]
    seconds = sum(count * sum(time**_OVERLAP for time in times.values()) ** (1 / _OVERLAP) for count, times in waves)
    times = {unit: sum(count * times[unit] for count, times in waves) for unit in waves[0][1]}
    overhead = _LAUNCH * (2 if tiling.levels else 1)
    return KernelCost(demand, times, overhead, overhead + seconds * (1 + demand.registers * _PER_REGISTER))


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
    return kernel_cost(tiling, demand_of(launch, tiling, dict(sizes), device, real), device)


def estimate_of(
    launch: Launch, steps: Sequence[tuple[Launch, Tiling]], costs: Sequence[KernelCost], sizes: Sizes, device: Device
) -> Estimate:
    known = with_parts(sizes, (part for part, _ in steps))
    seconds, moved = sum(cost.seconds for cost in costs), sum(cost.demand.moved for cost in costs)
    # A later launch reads a group's partial sums.
    partial = sum(array_bytes(array, known) for array in launch.writes if launch.sums(array))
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
    memory = sum(array_bytes(array, sizes) for array in arrays) / device.bandwidth
    return max(memory, exponentials / (16 * device.multiprocessors * device.hertz))
