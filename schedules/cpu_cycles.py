"""The cycles that the instructions of each loop nest take, for `cpu_costs`. The constants are fitted likewise."""

import math
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Map, Merge, is_map, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.cpu_alarms import alarms, lone_stage
from scanfold.schedules.cpu_joins import EVEN_ROW, Join, join
from scanfold.schedules.cpu_tiling import Tiling, operations
from scanfold.schedules.launches import Sizes, volume
from scanfold.schedules.plan import GRADED, bucket
from scanfold.schedules.stages import Buffer, Keep, Reduce, Scan, Stage, Sweep, Transpose, Write

CACHE_BYTES = (36 << 10, 520 << 10, 32 << 20, math.inf)  # What each level can give a kernel, and memory.
ISSUE = 3.0  # Vector instructions a cycle.
_LATENCY = 4  # Cycles from one arithmetic instruction to the next that needs it.
_LOAD, _STORE, _STEP = 0.3, 1.2, 2.7  # In instructions, as is the rest of a stage's work.
_SCAN_CARRY = 16  # Taking the carry from one vector of a scan to the next.
_OVERLAPPING_STEPS = 32  # The processor starts the next chain of steps before one this short has ended.
_KNOWN_LANES = 0.55  # What is left of the work across channels whose number is compiled in, unless it rounds.
_JOINING = 8  # Masks and the carry, for each register of joined rows.


def held(data: Buffer | Array, extents: Sizes) -> int:
    """The bytes of it that are on chip."""
    return volume(extents.keys() & data.axes, extents) * dtypes.itemsize(data.dtype)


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
    return len(reused) * min(1, sum(held(buffer, extents) for buffer in reused) / (4 * CACHE_BYTES[0]))


def _stage_cycles(tiling: Tiling, stage: Stage, extents: Sizes, sizes: Sizes) -> float:
    width, arithmetic, sweep = tiling.width(stage), operations(stage), tiling.launch.sweep
    registers, along = max(1.0, width / tiling.register_lanes), stage.lane == stage.serial
    narrowest = tiling.target.vector_bytes / tiling.register_lanes  # Wider values take more registers.
    counts: dict[str, float] = {a: math.ceil(extents[a] / (width if a == stage.lane else 1)) for a in stage.domain}
    if stage.lane == sweep and sizes[sweep] <= GRADED and not tiling.launch.inner:
        counts[sweep] += 0.7 * (extents[sweep] != bucket(extents[sweep]) > width)
    elif stage.lane and stage.lane not in dict(tiling.launch.inner) and extents[stage.lane] > width / registers:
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
        elif isinstance(job, Scan) and tiling.in_chunks(stage):
            each = _merge_cost(merge, tuple(job.elements)) + len(job.elements)
            work += each + cost + 2 * len(job.elements) + (4 * each + _SCAN_CARRY) / registers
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
    spilled *= not tiling.in_chunks(stage)  # It works on a few registers at a time.
    if stage.lane == tiling.schedule.rows and not (tiling.launch.inner or tiling.launch.scans):
        spilled *= 3  # What a column has of its own, such as its maximum, takes a whole vector too.
    # One register's worth of a long formula leaves too little independent work in flight.
    waiting = 1 + min(0.6, arithmetic / 36) / registers
    # The next stage waits for the last results of this one.
    drain = 5 + 2.5 * math.sqrt(arithmetic)
    issued = (work * registers * waiting + 1.5 * spilled + _STEP) / ISSUE
    if stage.lane and stage.lane == tiling.schedule.channels and all(a.dtype != "bfloat16" for a in stage.arrays):
        issued *= _KNOWN_LANES / waiting
    step = max(chain, issued) + across
    return steps * step + lines * around + drain


def _pack_cycles(tiling: Tiling, stage: Stage, extents: Sizes, joined: Join | None = None) -> float:
    """For a stage whose vectors hold several rows. `work` is for each register, and `once` for the whole vector."""
    lanes, length = tiling.register_lanes, extents[tiling.launch.sweep]
    width, rows = (lanes, joined.runs) if joined else (tiling.width(stage), tiling.pack(stage))
    arrays = [array for array in stage.arrays if array.axes]
    stalls = sum(not tiling.target.masks_loads_of(dtypes.itemsize(a.dtype)) for a in arrays if a in tiling.launch.reads)
    access = (3 if width < lanes else 0.6) + (0 if tiling.target.masks_are_free else 4.5)
    access, stalls = (1.8, 0) if joined or length == width else (access, stalls)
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
            levels = 1.15 * math.log2(width) ** 0.85
            work += levels * (_merge_cost(job.fold.merge, tuple(job.elements)) + len(job.elements))
            live += 2 * len(job.elements)
            if any(is_map(node, "where") for node in walk(job.fold.merge.results)):  # Its masks meet the lanes' own.
                work += 10 * math.log2(width)
        elif isinstance(job, Reduce):
            cost, check = _merge_cost(job.fold.merge, tuple(job.carry)), job.fold in checks
            work += cost + (0 if check else 3 * len(job.carry))
            once += 0 if check else 3 * math.log2(min(width, lanes)) * (cost + 2 * len(job.carry))
    registers = max(1.0, width * rows / lanes)
    step = work * (registers + 0.55) + once + 6.6 * max(0.0, live * registers - tiling.target.vector_registers)
    steps = math.ceil(extents[tiling.schedule.rows or ""] / rows)
    if joined:  # Nothing is padded. A length that is not graded is somewhere in the upper half of its bucket.
        return steps * (0.75 if length > GRADED else 1) * length / lanes * (step + _JOINING * rows) / ISSUE + 60
    return 0.85 * steps * step / ISSUE + 10


def _turned_cycles(tiling: Tiling, stage: Stage, extents: Sizes) -> float:
    """For a stage that goes along short rows, which lie across its lanes. `work` is for each register."""
    length, lanes, side = extents[tiling.launch.sweep], tiling.register_lanes, tiling.piece(stage)
    width, in_runs = tiling.width(stage), lone_stage(tiling) is not None
    ragged = 0 if in_runs else length % side and (side + 7 - length % side) / length
    work, chain = 1.1 * operations(stage) + _LOAD * (len(stage.sources) + 1), 0.0
    for array in stage.arrays:
        if array in tiling.turned:
            size = dtypes.itemsize(dtypes.computed_in(array.dtype)) * lanes / tiling.target.vector_bytes
            work += (1.1 * math.log2(side) + 0.7 * lanes / side) * (1 + ragged) * max(size, 1)
        else:
            work += _lane_by_lane(stage, array) * lanes + _LOAD
    waits = not in_runs and length > _OVERLAPPING_STEPS
    for job in stage.jobs:
        if isinstance(job, Scan | Reduce):
            cost = _merge_cost(job.fold.merge, tuple(job.carry))
            work, chain = work + 2 * cost, max(chain, _LATENCY * max(cost / 2, waits))
        work += _STORE * isinstance(job, Keep)
    registers = max(1.0, width / lanes) ** 1.4  # The pieces of a wide vector do not fit them.
    step = max(chain, 0.85 * work * registers / ISSUE)
    return math.ceil(extents[stage.lane or ""] / width) * (length * step + 6 * in_runs)


def _weave_cycles(tiling: Tiling, stage: Stage, extents: Sizes) -> float:
    """More than its instructions, as no arithmetic hides its loads."""
    lane, channels = stage.lane or "", extents[tiling.schedule.channels or ""]
    vectors = math.ceil(extents[lane] / tiling.width(stage)) * volume(stage.domain - {lane}, extents)
    in_pieces = lane != tiling.launch.sweep and tiling.launch.sweep in stage.domain
    return vectors * (8 + tiling.register_lanes if in_pieces else 5 + channels) / ISSUE + 10


def nest_cycles(tiling: Tiling, nest: Stage | Transpose, extents: Sizes, sizes: Sizes) -> float:
    if isinstance(nest, Stage) and tiling.weaves(nest):
        return _weave_cycles(tiling, nest, extents)
    if isinstance(nest, Stage) and tiling.turned:
        if (nest.lane, nest.serial) == (tiling.schedule.rows, tiling.launch.sweep):
            return _turned_cycles(tiling, nest, extents)
        if lone_stage(tiling):
            return 0
    if isinstance(nest, Stage) and tiling.pack(nest) > 1:
        return _pack_cycles(tiling, nest, extents)
    if isinstance(nest, Stage):
        return _stage_cycles(tiling, nest, extents, sizes)
    turned, side = (nest.source.axes[-1], nest.target.axes[-1]), tiling.side(nest)
    squares = math.prod(math.ceil(extents[a] / (side if a in turned else 1)) for a in nest.source.axes)
    return squares * side * (math.log2(side) + 0.7)


def tile_cycles(tiling: Tiling, sweep: Sweep, extents: Sizes, sizes: Sizes) -> float:
    cycles, length = sum(nest_cycles(tiling, nest, extents, sizes) for nest in sweep.body), extents[tiling.launch.sweep]
    if (joined := join(tiling)) and length > GRADED:  # Some of these lengths are not joined.
        return (cycles + _pack_cycles(tiling, joined.stage, extents, joined)) / 2
    if joined and length % EVEN_ROW and (length <= joined.longest or joined.streams):
        return _pack_cycles(tiling, joined.stage, extents, joined)
    return cycles
