"""The CPU's cost model. It counts the instructions of each stage and the bytes of each pass.

Its constants are fitted to timings of AVX2 and AVX-512 code. They order schedules, and do not predict a machine's
times.
"""

import math
import os
from collections.abc import Sequence

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Map
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.cpu_alarms import lone_stage
from scanfold.schedules.cpu_cycles import CACHE_BYTES, ISSUE, held, nest_cycles, tile_cycles
from scanfold.schedules.cpu_joins import join
from scanfold.schedules.cpu_loans import is_costly
from scanfold.schedules.cpu_tiling import BAND, CACHE_LINE, Tiling, operations
from scanfold.schedules.launches import Launch, Sizes, volume
from scanfold.schedules.passes import passes
from scanfold.schedules.plan import bucket
from scanfold.schedules.stages import Stage, Sweep, Write
from scanfold.schedules.steps import Estimate

# The machine's cores, not the threads in use: the schedule, and with it the bits of a result, must not depend on those.
CORES = os.cpu_count() or 1
THREAD_SECONDS = 3e-6  # The least work that is worth handing to a thread that is awake.
_HERTZ = 3.5e9
_ROOM = 0.75  # The share of the last cache that arrays can count on.
_LAUNCH_CYCLES = 1000
_BYTES_A_CYCLE = (64.0, 25.0, 15.0, 12.0)
_BUFFER_CYCLES = (0.0, 0.04, 0.22, 0.35)  # For each byte of a pipeline's buffers, by the level that holds them all.
_MEMORY = 3
_MISS_BYTES = 5 * CACHE_LINE  # What starting a new run of memory costs.
# A result that is updated in place must stay in cache. In shared rows, each core's prefetcher takes the other's lines.
_BAD_LOAN = 5
_FAR_LOAN = 1.6  # For parts of a row that fills the last cache: a second float32 exp costs less than their second trip.
_SHORT_COLUMN = 512
_CROWDED_BLOCK = 4096
_FEW_STEPS = 4
_SLOW_OPERATIONS = 20
_OVERLAP = 0.65  # The share of the shorter of arithmetic and traffic that the longer does not hide.


def bytes_of(array: Array, sizes: Sizes) -> int:
    return volume(array.axes, sizes) * dtypes.itemsize(array.dtype)


def streamed_eighths(arrays: Sequence[Array], sizes: Sizes) -> int:
    """How much of its results a streaming schedule writes past the cache. From 8 up, that is all of them.

    Where the rounded sizes that it is for fill the last cache, that is as much as the real ones have no room for.
    Other sizes get the most, 16: only a schedule that was chosen for them streams.
    """
    rounded, cache = {axis: bucket(size) for axis, size in sizes.items()}, CACHE_BYTES[_MEMORY - 1]
    exact, assumed = (sum(bytes_of(array, known) for array in arrays) for known in (sizes, rounded))
    results = sum(bytes_of(array, sizes) for array in arrays if array.role == "result")
    return min(max(math.ceil(8 * (exact - _ROOM * cache) / (results or 1)), 0), 16) if assumed >= cache else 16


def _level(footprint: float) -> int:
    return next(level for level, size in enumerate(CACHE_BYTES) if footprint <= size)


def _home(tiling: Tiling, sizes: Sizes) -> int:
    """The level that holds a launch's arrays. Each core keeps its share in a second cache of its own."""
    total = sum(bytes_of(array, sizes) for array in (*tiling.launch.reads, *tiling.launch.writes))
    shared = total <= CACHE_BYTES[1] * min(unit_count(tiling, sizes), CORES)
    return min(_level(total), 1) if shared else _level(total)


def _touched(sweep: Sweep) -> tuple[set[Array], set[Array]]:
    stages = [nest for nest in sweep.body if isinstance(nest, Stage)]
    read = {node.array for stage in stages for node in stage.nodes if isinstance(node, Input)}
    return read, {job.store.array for stage in stages for job in stage.jobs if isinstance(job, Write)}


def _reuse_distance(tiling: Tiling, array: Array, sizes: Sizes) -> float | None:
    """If other units read the same part of an array: how many units run from one of them to the next."""
    part, distance = tiling.launch.split and tiling.launch.split.part, 1.0
    for axis, span in reversed(tiling.units):
        if axis not in array.axes and axis != part and sizes[axis] > tiling.extents.get(axis, 1):
            return distance
        distance *= math.ceil(sizes[axis] / span)
    return None


def _cycles_a_byte(tiling: Tiling, array: Array, level: int, extents: Sizes, sizes: Sizes) -> float:
    unit, cycles = array.unit or "", 1 / _BYTES_A_CYCLE[level]
    run = dtypes.itemsize(array.dtype) * extents.get(unit, 1)
    in_runs = extents.get(unit) != sizes.get(unit) and (unit != tiling.launch.sweep or tiling.schedule.block > 1)
    if tiling.streams(array):  # It is slow in part lines, and costs the next reader what a cache would have held.
        whole_lines = run >= 4 * CACHE_LINE or join(tiling)
        cycles = (1 if whole_lines else 2) * (1 if level == _MEMORY else 1.4) / _BYTES_A_CYCLE[_MEMORY]
        cached = tiling.schedule.resident and level < _MEMORY
        if unit != tiling.launch.sweep and (cached or _is_written_slowly(tiling, array)):
            cycles *= 2
        if tiling.overlap and whole_lines and 2 * bytes_of(array, sizes) >= CACHE_BYTES[level]:
            cycles = 0.9 / _BYTES_A_CYCLE[level]  # Arithmetic hides it, and the last cache is left to the inputs.
    elif array in tiling.launch.writes:  # Each line is read before it is written, and short runs are not read ahead.
        broken = in_runs and (run <= 16 * CACHE_LINE or unit != tiling.launch.sweep)
        cycles *= 2.2 if broken and level >= _MEMORY - 1 else 1.5 if level == _MEMORY else 1
    if level == _MEMORY and _goes_by_columns(tiling, array):
        cycles *= 1.4
    fetched = unit == tiling.schedule.lanes and _is_small_block(tiling, run, sizes)
    miss = _MISS_BYTES * (1 if unit == tiling.launch.sweep else 2 if level == _MEMORY else 0.1 if fetched else 1)
    return cycles * (max(run, CACHE_LINE) + miss) / run if in_runs else cycles


def _goes_by_columns(tiling: Tiling, array: Array) -> bool:
    """Whether a stage that writes takes many steps in one vector's columns before the next, far from memory order."""
    for stage in (nest for nest in tiling.pipeline.nests if isinstance(nest, Stage) and array in nest.arrays):
        if stage.lane and stage.lane == array.unit != stage.serial == tiling.launch.sweep:
            steps, vectors = (
                tiling.strip(stage) or tiling.schedule.tile,
                tiling.extents[stage.lane] / tiling.width(stage),
            )
            if steps > _FEW_STEPS and vectors > 1 and any(isinstance(job, Write) for job in stage.jobs):
                return True
    return False


def _is_small_block(tiling: Tiling, run: int, sizes: Sizes) -> bool:
    """Short columns, a few lines wide. What a block asks for ahead is then still in cache at its turn."""
    return 2 <= run / CACHE_LINE <= 4 and tiling.launch.length(sizes) <= _SHORT_COLUMN and not tiling.schedule.streaming


def _is_written_slowly(tiling: Tiling, array: Array) -> bool:
    """Unless an array is aligned, each vector leaves part of a line waiting for the next."""
    stages = (nest for nest in tiling.pipeline.nests if isinstance(nest, Stage) and array in nest.arrays)
    return any(operations(stage) >= _SLOW_OPERATIONS for stage in stages)


def _unit_cost(tiling: Tiling, sizes: Sizes) -> tuple[float, float, float]:
    """For one block of rows: the cycles of its instructions, the cycles of its memory traffic, and its bytes."""
    launch, schedule = tiling.launch, tiling.schedule
    length = launch.length(sizes)
    extents = {
        axis: min(extent, length if axis == launch.sweep else sizes[axis]) for axis, extent in tiling.extents.items()
    }
    tiles, whole = math.ceil(length / extents[launch.sweep]), extents | {launch.sweep: length}
    home = _home(tiling, sizes)
    on_chip = sum(held(buffer, extents) for buffer in tiling.pipeline.buffers)
    compute = (150 if launch.split else 30) + tiles * on_chip * _BUFFER_CYCLES[_level(on_chip)]
    # Where there are several stages, what is fetched ahead must stay in cache until its turn.
    tile = {array: held(array, extents) for array in (*launch.reads, *launch.writes)}
    staged, along = len(tiling.pipeline.nests) > 3, schedule.lanes == launch.sweep
    if (
        staged
        and along
        and not tiling.pivots
        and _level(sum(tile[array] for array in launch.reads) + sum(tile.values()) + on_chip)
    ):
        compute += 0.008 * tiles * sum(tile.values())
    traffic = moved = 0.0
    seen = set(launch.reads if launch.linked else ())
    for item in tiling.pipeline.items:
        if not isinstance(item, Sweep):
            compute += nest_cycles(tiling, item, extents, sizes)
            continue
        compute += tiles * (8 + tile_cycles(tiling, item, extents, sizes))
        read, written = _touched(item)
        block = {array: held(array, whole) for array in read | written}
        if tiling.pivots and tiling.pivots.summing in item.body:  # It finds the lead's strip in the first cache.
            block = {array: size for array, size in block.items() if array not in seen}
        floods = staged and not (tiling.overlap or tiling.pivots) and _level(2 * sum(tile[array] for array in read)) > 1
        for array, size in block.items():
            distance = 1 if array in seen else _reuse_distance(tiling, array, sizes)
            level = home if distance is None else min(home, _level(distance * sum(block.values()) + on_chip))
            shared = whole.get(unit := array.unit or "") != sizes.get(unit) and unit != launch.sweep
            evicted = _level(CORES * 2 * size / _ROOM) == _MEMORY
            slowdown = _BAD_LOAN if array in read & written and (shared or evicted) else 1.5 if floods else 1
            if array in read & written and along and launch.split and array.dtype == "float32":
                slowdown = _FAR_LOAN if bytes_of(array, sizes) >= CACHE_BYTES[_MEMORY - 1] else slowdown
            traffic += size * _cycles_a_byte(tiling, array, level, extents, sizes) * slowdown
            again = array in seen and not (schedule.resident or launch.linked)
            moved += size if distance is None or again else 0
        seen |= read | written
    if along and not schedule.resident and sum(isinstance(item, Sweep) for item in tiling.pipeline.items) > 1:
        compute += (1 - _OVERLAP) * min(compute, traffic)  # One pass waits for memory, and the next leaves it idle.
    if tiling.woven and home == _MEMORY:  # They are fetched in bursts, between the stages that compute.
        traffic *= 2
    if tiling.turned:
        crowded = staged and on_chip and _level(on_chip + sum(tile.values()))
        compute += 40 + (0.035 * sum(tile.values()) if crowded else 0)
        in_order = 0.45 if tiling.outlets and lone_stage(tiling) else 0  # Otherwise many rows are begun at once.
        traffic *= 1.2 - in_order + tiling.target.vector_bytes / 160 if home == _MEMORY else 1.17
    if tiling.overlap:
        hidden = 0.15 * min(compute, traffic)
        compute, traffic = compute - hidden, traffic - hidden
    bulk = 1 + schedule.unroll / 160  # Other things equal, less code is faster.
    return compute * bulk, traffic * bulk, moved


def unit_seconds(tiling: Tiling, sizes: Sizes) -> float:
    return _seconds(*_unit_cost(tiling, sizes)[:2]) * _blocks_a_unit(tiling, sizes)


def _seconds(compute: float, traffic: float) -> float:
    return (max(compute, traffic) + _OVERLAP * min(compute, traffic)) / _HERTZ


def _blocks_a_unit(tiling: Tiling, sizes: Sizes) -> int:
    group = tiling.launch.group
    return math.ceil(min(group.span, sizes[group.axis]) / tiling.schedule.block) if group else 1


def unit_count(tiling: Tiling, sizes: Sizes) -> int:
    return math.prod(-(-sizes[axis] // span) for axis, span in tiling.units)


def _error_of_parts(tiling: Tiling) -> float:
    """Parts time worse than their counts say. Bands time better, if their arithmetic hides fetching the next one."""
    launch, schedule = tiling.launch, tiling.schedule
    if not schedule.resident or schedule.lanes != schedule.rows:
        return 1.06
    busy = any(is_costly(node) and launch.sweep in node.axes for node in launch.nodes)
    return 1.25 if not busy else 1.06 if schedule.streaming or schedule.tile < BAND else 0.95


def _error_of_avx512(tiling: Tiling, sizes: Sizes, size: int) -> float:
    """Its arithmetic leaves less time to hide what is out of memory order. `size` is that of all arrays."""
    launch, schedule = tiling.launch, tiling.schedule
    if tiling.turned:
        room = CACHE_BYTES[_MEMORY - 1] * (0.6 if schedule.tile >= tiling.register_lanes else 1)
        return 1.2 if launch.scans and size > room else 1
    if schedule.lanes != schedule.rows:
        return 0.92 if launch.scans and tiling.rows_a_vector > 1 else 1
    crowds = schedule.block >= _CROWDED_BLOCK and len(passes(launch)) > 1
    return (1.25 if crowds else 1) * (1.2 if not schedule.resident and launch.length(sizes) <= BAND else 1)


def estimate(launch: Launch, tilings: Sequence[Tiling], sizes: Sizes) -> Estimate:
    seconds = computing = waiting = moved = 0.0
    for tiling in tilings:
        compute, traffic, size = _unit_cost(tiling, sizes)
        units, each = unit_count(tiling, sizes), _blocks_a_unit(tiling, sizes) * _seconds(compute, traffic)
        # The real count of rows may be anywhere down to half of this one.
        uneven = (
            1 / 4 if units > CORES or (tiling.schedule.block > 1 and tiling.schedule.lanes == launch.sweep) else 1 / 16
        )
        together = (math.ceil(units / CORES) + uneven) * each + THREAD_SECONDS
        seconds += min(units * each, together) + _LAUNCH_CYCLES / _HERTZ
        blocks = units * _blocks_a_unit(tiling, sizes)
        computing, waiting, moved = computing + blocks * compute, waiting + blocks * traffic, moved + blocks * size
    least = sum(bytes_of(array, sizes) for array in (*launch.reads, *launch.writes))
    parts = sum(
        bytes_of(a, sizes) for t in tilings for a in t.launch.writes if a.role == "workspace" and a not in launch.writes
    )
    if parts > max(least / 8, 1 << 20):  # Memory must grow no faster than the job.
        seconds *= 4
    seconds *= _error_of_parts(tilings[0]) if tilings[0].launch.split else 1
    seconds *= _error_of_avx512(tilings[0], sizes, least) if tilings[0].target.masks_are_free else 1
    arithmetic = sum(PRIMITIVES[n.primitive].cost * volume(n.axes, sizes) for n in launch.nodes if isinstance(n, Map))
    limit = max(least / _BYTES_A_CYCLE[_level(least)], arithmetic / tilings[0].register_lanes / ISSUE) / _HERTZ / CORES
    first, length = tilings[0], tilings[0].launch.length(sizes)
    lanes = max(
        (first.width(n) for n in first.pipeline.nests if isinstance(n, Stage) and n.lane == launch.sweep), default=1
    )
    lanes = lanes if first.schedule.lanes == launch.sweep else 1
    depth = math.ceil(length / lanes) + int(math.log2(lanes)) + math.ceil(sizes[launch.sweep] / length) - 1
    bound = "memory" if waiting > computing else "arithmetic"
    return Estimate(seconds, min(limit, seconds), bound, int(max(moved, least)), depth if launch.folds else 0)
