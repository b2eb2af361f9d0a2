"""The CPU's cost model. It counts the instructions of each stage and the bytes of each pass.

Its constants are fitted to timings of AVX2 and AVX-512 code. They order schedules, and do not predict a machine's
times.
"""

import math
import os
from collections.abc import Sequence
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Map, Merge, is_map, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.cpu_alarms import alarms
from scanfold.schedules.cpu_joins import Join, join
from scanfold.schedules.cpu_tiling import CACHE_LINE, Tiling, operations
from scanfold.schedules.launches import Launch, Sizes, volume
from scanfold.schedules.plan import bucket
from scanfold.schedules.stages import Buffer, Keep, Reduce, Scan, Stage, Sweep, Transpose, Write
from scanfold.schedules.steps import Estimate

# The machine's cores, not the threads in use: the schedule, and with it the bits of a result, must not depend on those.
CORES = os.cpu_count() or 1
THREAD_SECONDS = 3e-6  # The least work that is worth handing to a thread that is awake.
_HERTZ = 3.5e9
_CACHE_BYTES = (36 << 10, 520 << 10, 32 << 20, math.inf)  # What each level can give a kernel, and memory.
_ROOM = 0.75  # The share of the last cache that arrays can count on.
_LAUNCH_CYCLES = 1000
_BYTES_A_CYCLE = (64.0, 25.0, 15.0, 12.0)
_BUFFER_CYCLES = (0.0, 0.04, 0.22, 0.35)  # For each byte of a pipeline's buffers, by the level that holds them all.
_MEMORY = 3
_ISSUE = 3.0  # Vector instructions a cycle.
_LATENCY = 4  # Cycles from one arithmetic instruction to the next that needs it.
_LOAD, _STORE, _STEP = 0.3, 1.2, 2.7  # In instructions, as is the rest of a stage's work.
_SCAN_CARRY = 16  # Taking the carry from one vector of a scan to the next.
_JOINING = 4  # Masks and the carry, for each register of joined rows.
_MISS_BYTES = 5 * CACHE_LINE  # What starting a new run of memory costs.
_OVERLAP = 0.65  # The share of the shorter of arithmetic and traffic that the longer does not hide.


def bytes_of(array: Array, sizes: Sizes) -> int:
    return volume(array.axes, sizes) * dtypes.itemsize(array.dtype)


def streamed_eighths(arrays: Sequence[Array], sizes: Sizes) -> int:
    """How much of its results a streaming schedule writes past the cache.

    Where the rounded sizes that it is for fill the last cache, that is as much as the real ones have no room for.
    """
    rounded, cache = {axis: bucket(size) for axis, size in sizes.items()}, _CACHE_BYTES[_MEMORY - 1]
    exact, assumed = (sum(bytes_of(array, known) for array in arrays) for known in (sizes, rounded))
    results = sum(bytes_of(array, sizes) for array in arrays if array.role == "result")
    return min(max(math.ceil(8 * (exact - _ROOM * cache) / (results or 1)), 0), 8) if assumed >= cache else 8


def _held(data: Buffer | Array, extents: Sizes) -> int:
    """The bytes of it that are on chip."""
    return volume(extents.keys() & data.axes, extents) * dtypes.itemsize(data.dtype)


def _level(footprint: float) -> int:
    return next(level for level, size in enumerate(_CACHE_BYTES) if footprint <= size)


@lru_cache(maxsize=1024)
def _merge_cost(merge: Merge, fields: tuple[int, ...]) -> int:
    nodes = walk(merge.results[field] for field in fields)
    return sum(PRIMITIVES[node.primitive].cost for node in nodes if isinstance(node, Map))


def _lane_by_lane(stage: Stage, array: Array) -> float:
    """What each lane costs where an array is not contiguous along the lanes. Its last axis has the shortest stride."""
    if stage.lane not in array.axes or stage.lane == array.unit:
        return 0
    return 2 if stage.lane == array.axes[-1] else 6


def _reloads(stage: Stage, extents: Sizes) -> float:
    """The cost a step of buffers that an outer loop goes over again and again, as they outgrow the first cache."""
    totals = (buffer for job in stage.jobs if isinstance(job, Reduce) for buffer in job.carry.values())
    reused = [b for b in (*stage.sources.values(), *totals) if {stage.serial, stage.lane} <= {*b.axes} < stage.domain]
    return len(reused) * min(1, sum(_held(buffer, extents) for buffer in reused) / (4 * _CACHE_BYTES[0]))


def _stage_cycles(tiling: Tiling, stage: Stage, extents: Sizes, sizes: Sizes) -> float:
    width, arithmetic, sweep = tiling.width(stage), operations(stage), tiling.launch.sweep
    registers, along = max(1.0, width / tiling.register_lanes), stage.lane == stage.serial
    narrowest = tiling.target.vector_bytes / tiling.register_lanes  # Wider values take more registers.
    counts: dict[str, float] = {a: math.ceil(extents[a] / (width if a == stage.lane else 1)) for a in stage.domain}
    if stage.lane and stage.lane not in dict(tiling.launch.inner) and extents[stage.lane] > width / registers:
        counts[stage.lane] += extents[stage.lane] / sizes[stage.lane]  # A length is seldom a whole number of vectors.
    steps = math.prod(counts.values())
    lines = steps / counts[stage.serial] if stage.serial else 1
    if stage.serial == sweep and (strip := tiling.strip(stage)):
        lines *= math.ceil(counts[sweep] / strip) / 2
    work, chain, across, around, live = float(arithmetic), 0.0, 0.0, 1.5, 0.0
    for node in (*stage.nodes, *stage.sources):
        if node in stage.sources:
            work += _LOAD
        elif isinstance(node, Input):
            work += _lane_by_lane(stage, node.array) * width / registers or _LOAD
    for job in stage.jobs:
        if isinstance(job, Keep | Write):
            work += (isinstance(job, Write) and _lane_by_lane(stage, job.store.array) * width / registers) or _STORE
            continue
        merge, sideways = job.fold.merge, 0.0
        cost = _merge_cost(merge, tuple(job.carry))
        wide = sum(buffer.dtype != merge.identity[field].dtype for field, buffer in job.carry.items())
        if job.fold.axis == stage.lane and isinstance(job, Reduce):
            together = tiling.partials.get(stage)
            levels = math.log2(width / (together.side if together else 1)) + bool(together)
            sideways = levels * (cost + len(job.carry)) / 2
        if job.fold.axis != stage.serial:
            work, across = work + cost + 1.2, across + 2 * sideways
        elif isinstance(job, Scan) and along:
            levels = math.log2(min(width, tiling.register_lanes)) + math.log2(registers) / 2
            if job.fold not in tiling.launch.scans:  # Each level of its tree has half the lanes of the last.
                levels = (1.5 * (registers - 1) + math.log2(min(width, tiling.register_lanes))) / registers
            work += levels * (_merge_cost(merge, tuple(job.elements)) + len(job.elements)) + cost
            work += _SCAN_CARRY / registers
            live += len(job.elements)
        else:
            work += cost + (4 * wide if isinstance(job, Scan) else 0)
            chain = max(chain, _LATENCY * max(1, cost / 2))
            around += sideways + (0 if along else 1 + 2 * wide) * registers
            live += (len(job.carry) + cost // 8) * dtypes.itemsize(merge.identity[0].dtype) / narrowest
    work += _reloads(stage, extents)
    spilled = max(0.0, (live + 4 + arithmetic / 16) * registers - tiling.target.vector_registers)
    # One register's worth of a long formula leaves too little independent work in flight.
    waiting = 1 + min(0.6, arithmetic / 36) / registers
    # The next stage waits for the last results of this one.
    drain = 5 + 2.5 * math.sqrt(arithmetic)
    step = max(chain, (work * registers * waiting + 1.5 * spilled + _STEP) / _ISSUE) + across
    return steps * step + lines * around + drain


def _pack_cycles(tiling: Tiling, stage: Stage, extents: Sizes, joined: Join | None = None) -> float:
    """For a stage whose vectors hold several rows. `work` is for each register, and `once` for the whole vector."""
    lanes = tiling.register_lanes
    width, rows = (lanes, joined.runs) if joined else (tiling.width(stage), tiling.pack(stage))
    arrays = [node.array for node in stage.nodes if isinstance(node, Input) and node.axes]
    stalls = sum(not tiling.target.masks_loads_of(dtypes.itemsize(array.dtype)) for array in arrays)
    arrays += [job.store.array for job in stage.jobs if isinstance(job, Write)]
    access = (3 if width < lanes else 0.6) + (0 if tiling.target.masks_are_free else 4.5)
    access, stalls = (0.6, 0) if joined else (access, stalls)
    work = operations(stage) + (1.5 if width < lanes else 0.7) * len(stage.sources)
    work += sum(_lane_by_lane(stage, array) * lanes + access for array in arrays)
    work += 12 * stalls * max(lanes / width, 1)
    checks = {fold for alarm in alarms(tiling.launch, stage) for fold in alarm}
    once = _STEP + 2 * max(0, len(arrays) * rows - 8)  # Each row of each array takes a register for its address.
    live = 2 + operations(stage) / 16
    for job in stage.jobs:
        if isinstance(job, Keep):
            work += _STORE
        elif isinstance(job, Scan):
            work += 1.3 * math.log2(width) * (_merge_cost(job.fold.merge, tuple(job.elements)) + len(job.elements))
            live += 2 * len(job.elements)
            if any(is_map(node, "where") for node in walk(job.fold.merge.results)):  # Its masks meet the lanes' own.
                work += 10 * math.log2(width)
        elif isinstance(job, Reduce):
            cost, check = _merge_cost(job.fold.merge, tuple(job.carry)), job.fold in checks
            work += cost + (0 if check else 3 * len(job.carry))
            once += 0 if check else 3 * math.log2(min(width, lanes)) * (cost + 2 * len(job.carry))
    registers = max(1.0, width * rows / lanes)
    step = work * (registers + 0.4) + once + 3 * max(0.0, live * registers - tiling.target.vector_registers)
    steps = math.ceil(extents[tiling.schedule.rows or ""] / rows)
    if joined:  # The real length is somewhere in the upper half of this one, and nothing is padded.
        return steps * 0.75 * extents[tiling.launch.sweep] / lanes * (step + _JOINING * rows) / _ISSUE + 60
    return steps * step / _ISSUE + 10


def _nest_cycles(tiling: Tiling, nest: Stage | Transpose, extents: Sizes, sizes: Sizes) -> float:
    if nest in tiling.direct.values():
        return 0
    if isinstance(nest, Transpose) and nest in tiling.direct:
        lanes, side = tiling.strips(nest)
        strips = math.ceil(extents[tiling.schedule.rows or ""] / lanes) * math.ceil(extents[tiling.launch.sweep] / side)
        return strips * (side * (math.log2(side) + 0.7) + 0.6 * lanes)
    if isinstance(nest, Stage) and tiling.pack(nest) > 1:
        return _pack_cycles(tiling, nest, extents)
    if isinstance(nest, Stage):
        return _stage_cycles(tiling, nest, extents, sizes)
    turned, side = (nest.source.axes[-1], nest.target.axes[-1]), tiling.side(nest)
    squares = math.prod(math.ceil(extents[a] / (side if a in turned else 1)) for a in nest.source.axes)
    return squares * side * (math.log2(side) + 0.7)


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
        if tiling.overlap and whole_lines and 2 * bytes_of(array, sizes) >= _CACHE_BYTES[level]:
            cycles = 0.9 / _BYTES_A_CYCLE[level]  # Arithmetic hides it, and the last cache is left to the inputs.
    elif array in tiling.launch.writes:  # Each line is read before it is written, and short runs are not read ahead.
        cycles *= 2.2 if in_runs and run <= 16 * CACHE_LINE and level >= _MEMORY - 1 else 1.5 if level == _MEMORY else 1
    return cycles * (max(run, CACHE_LINE) + _MISS_BYTES) / run if in_runs else cycles


def _unit_cost(tiling: Tiling, sizes: Sizes) -> tuple[float, float, float]:
    """For one block of rows: the cycles of its instructions, the cycles of its memory traffic, and its bytes."""
    launch, schedule = tiling.launch, tiling.schedule
    length = launch.length(sizes)
    extents = {
        axis: min(extent, length if axis == launch.sweep else sizes[axis]) for axis, extent in tiling.extents.items()
    }
    tiles, whole = math.ceil(length / extents[launch.sweep]), extents | {launch.sweep: length}
    home = _level(sum(bytes_of(array, sizes) for array in (*launch.reads, *launch.writes)))
    on_chip = sum(_held(buffer, extents) for buffer in tiling.pipeline.buffers)
    compute = (150 if launch.split else 30) + tiles * on_chip * _BUFFER_CYCLES[_level(on_chip)]
    # Where there are several stages, what is fetched ahead must stay in cache until its turn.
    tile = {array: _held(array, extents) for array in (*launch.reads, *launch.writes)}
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
            compute += _nest_cycles(tiling, item, extents, sizes)
            continue
        cycles = sum(_nest_cycles(tiling, nest, extents, sizes) for nest in item.body)
        if joined := join(tiling):  # Some lengths and layouts are not joined.
            cycles = (cycles + _pack_cycles(tiling, joined.stage, extents, joined)) / 2
        compute += tiles * (8 + cycles)
        read, written = _touched(item)
        block = {array: _held(array, whole) for array in read | written}
        if tiling.pivots and tiling.pivots.summing in item.body:  # It finds the lead's strip in the first cache.
            block = {array: size for array, size in block.items() if array not in seen}
        floods = staged and not (tiling.overlap or tiling.pivots) and _level(2 * sum(tile[array] for array in read)) > 1
        for array, size in block.items():
            distance = 1 if array in seen else _reuse_distance(tiling, array, sizes)
            level = home if distance is None else min(home, _level(distance * sum(block.values()) + on_chip))
            traffic += size * _cycles_a_byte(tiling, array, level, extents, sizes) * (1.5 if floods else 1)
            again = array in seen and not (schedule.resident or launch.linked)
            moved += size if distance is None or again else 0
        seen |= read
    if along and not schedule.resident and sum(isinstance(item, Sweep) for item in tiling.pipeline.items) > 1:
        compute += (1 - _OVERLAP) * min(compute, traffic)  # One pass waits for memory, and the next leaves it idle.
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


def estimate(launch: Launch, tilings: Sequence[Tiling], sizes: Sizes) -> Estimate:
    seconds = computing = waiting = moved = 0.0
    for tiling in tilings:
        compute, traffic, size = _unit_cost(tiling, sizes)
        units, each = unit_count(tiling, sizes), _blocks_a_unit(tiling, sizes) * _seconds(compute, traffic)
        uneven = 1 / 4 if units > CORES else 1 / 16  # The real count may be anywhere down to half of this one.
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
    seconds *= 1.06 if tilings[0].launch.split else 1  # Parts time a little worse than their counts say.
    arithmetic = sum(PRIMITIVES[n.primitive].cost * volume(n.axes, sizes) for n in launch.nodes if isinstance(n, Map))
    limit = max(least / _BYTES_A_CYCLE[_level(least)], arithmetic / tilings[0].register_lanes / _ISSUE) / _HERTZ / CORES
    first, length = tilings[0], tilings[0].launch.length(sizes)
    lanes = max(
        (first.width(n) for n in first.pipeline.nests if isinstance(n, Stage) and n.lane == launch.sweep), default=1
    )
    lanes = lanes if first.schedule.lanes == launch.sweep else 1
    depth = math.ceil(length / lanes) + int(math.log2(lanes)) + math.ceil(sizes[launch.sweep] / length) - 1
    bound = "memory" if waiting > computing else "arithmetic"
    return Estimate(seconds, min(limit, seconds), bound, int(max(moved, least)), depth if launch.folds else 0)
