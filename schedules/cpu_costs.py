"""The CPU's cost model. It counts the instructions of each stage and the bytes of each pass.

Its constants are those of a typical server core. They order schedules, and do not predict a machine's times.
"""

import math
import os
from collections.abc import Sequence

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Map, Merge, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.cpu_tiling import CACHE_LINE, Tiling, operations
from scanfold.schedules.launches import Launch, Sizes, volume
from scanfold.schedules.stages import Keep, Reduce, Scan, Stage, Sweep, Transpose, Write
from scanfold.schedules.steps import Estimate

# The machine's cores, not the threads in use: the schedule, and with it the bits of a result, must not depend on those.
CORES = os.cpu_count() or 1
_HERTZ = 3e9
_ISSUE = 3.0  # Vector instructions a cycle.
_LATENCY = 4  # Cycles from one arithmetic instruction to the next that needs it.
_BYTES_A_CYCLE = {"L1": 48.0, "L2": 24.0, "L3": 12.0, "memory": 5.0}
_CACHE_BYTES = {"L1": 32 << 10, "L2": 512 << 10, "L3": 16 << 20, "memory": math.inf}
_LAUNCH_CYCLES = 1000
THREAD_SECONDS = 12e-6  # The least work that is worth handing to another thread.


def bytes_of(array: Array, sizes: Sizes) -> int:
    return volume(array.axes, sizes) * dtypes.itemsize(array.dtype)


def _rate(footprint: float) -> float:
    return next(_BYTES_A_CYCLE[level] for level, size in _CACHE_BYTES.items() if footprint <= size)


def _merge_cost(merge: Merge, fields: Sequence[int]) -> int:
    nodes = walk(merge.results[field] for field in fields)
    return sum(PRIMITIVES[node.primitive].cost for node in nodes if isinstance(node, Map))


def _stage_cycles(tiling: Tiling, stage: Stage, extents: Sizes) -> float:
    width = tiling.width(stage)
    registers, along = max(1.0, width / tiling.register_lanes), stage.lane == stage.serial
    counts = {axis: extents[axis] / (width if axis == stage.lane else 1) for axis in stage.domain}
    steps = math.prod(math.ceil(count) for count in counts.values())
    lines = steps / math.ceil(counts[stage.serial]) if stage.serial else 1
    if stage.serial == tiling.launch.sweep and (strip := tiling.strip(stage)):
        lines *= math.ceil(counts[stage.serial] / strip)
    work, chain, around, live = float(operations(stage)), 0.0, 6.0, 0.0
    for node in (*stage.nodes, *stage.sources):
        gathered = isinstance(node, Input) and node not in stage.sources and stage.lane in node.axes - {node.array.unit}
        work += 3 * width / registers if gathered else 0.4 * (isinstance(node, Input) or node in stage.sources)
    for job in stage.jobs:
        if isinstance(job, Keep | Write):
            scattered = isinstance(job, Write) and stage.lane != job.store.array.unit
            work += 3 * width / registers if scattered else 1
            continue
        merge = job.fold.merge
        cost, wide = (
            _merge_cost(merge, list(job.carry)),
            sum(b.dtype != merge.identity[f].dtype for f, b in job.carry.items()),
        )
        sideways = math.log2(width) * (cost + len(job.carry)) * _LATENCY / 2 if job.fold.axis == stage.lane else 0
        if job.fold.axis != stage.serial:
            work += cost + 1.5 + sideways / registers
        elif isinstance(job, Scan) and along:
            levels = math.log2(min(width, tiling.register_lanes)) + math.log2(registers) / 2
            work += levels * (_merge_cost(merge, list(job.elements)) + 2 * len(job.elements)) + cost + 8 / registers
            live += len(job.elements)
        else:
            work += cost + (4 * wide if isinstance(job, Scan) else 0)
            chain = max(chain, _LATENCY * max(1, cost / 2))
            around += sideways + (3 + 6 * wide * isinstance(job, Reduce)) * registers
            live += len(job.carry)
    spilled = max(0.0, (live + 2 + operations(stage) / 16) * registers - 16)
    # One register's worth of a long formula leaves too little independent work in flight.
    waiting = 1 + min(0.5, operations(stage) / 60) / registers
    return steps * max(chain, (work * registers * waiting + spilled + 3) / _ISSUE) + lines * around


def _nest_cycles(tiling: Tiling, nest: Stage | Transpose, extents: Sizes) -> float:
    if isinstance(nest, Stage):
        return _stage_cycles(tiling, nest, extents)
    turned = (nest.source.axes[-1], nest.target.axes[-1])
    squares = math.prod(math.ceil(extents[a] / (tiling.side(nest) if a in turned else 1)) for a in nest.source.axes)
    return squares * 5.0 * dtypes.itemsize(nest.source.dtype)


def _touched(sweep: Sweep) -> tuple[set[Array], set[Array]]:
    stages = [nest for nest in sweep.body if isinstance(nest, Stage)]
    read = {node.array for stage in stages for node in stage.nodes if isinstance(node, Input)}
    return read, {job.store.array for stage in stages for job in stage.jobs if isinstance(job, Write)}


def _unit_cost(tiling: Tiling, sizes: Sizes) -> tuple[float, float, float]:
    """For one block of rows: the cycles of its instructions, the cycles of its memory traffic, and its bytes."""
    launch, schedule = tiling.launch, tiling.schedule
    length = launch.length(sizes)
    extents = {
        axis: min(extent, length if axis == launch.sweep else sizes[axis]) for axis, extent in tiling.extents.items()
    }
    tiles, whole = math.ceil(length / extents[launch.sweep]), extents | {launch.sweep: length}
    footprint = sum(bytes_of(array, sizes) for array in (*launch.reads, *launch.writes))
    buffers = [
        (volume(b.axes, extents) * dtypes.itemsize(b.dtype), launch.sweep in b.axes) for b in tiling.pipeline.buffers
    ]
    on_chip = sum(size for size, _ in buffers)
    compute = 40 + 2 * tiles * sum(size for size, _ in buffers) * (1 / _rate(on_chip) - 1 / _rate(0))
    rows = [axis for axis in launch.parallel if not (launch.split and axis == launch.split.part)]
    traffic = moved = 0.0
    seen: set[Array] = set()
    for item in tiling.pipeline.items:
        if not isinstance(item, Sweep):
            compute += _nest_cycles(tiling, item, extents)
            continue
        compute += tiles * (10 + sum(_nest_cycles(tiling, nest, extents) for nest in item.body))
        read, written = _touched(item)
        block = {
            array: volume(set(array.axes) & set(whole), whole) * dtypes.itemsize(array.dtype)
            for array in read | written
        }
        for array, size in block.items():
            shared = any(axis not in array.axes and sizes[axis] > whole.get(axis, 1) for axis in rows)
            rate = _rate(2 * sum(block.values()) + on_chip if array in seen or shared else footprint)
            run = dtypes.itemsize(array.dtype) * extents.get(array.unit or "", 1)
            if extents.get(array.unit or "") != sizes.get(array.unit or "") and (
                array.unit != launch.sweep or schedule.block > 1
            ):
                size = int(size * (max(run, CACHE_LINE) + 4 * CACHE_LINE) / run)  # Each new run starts with a miss.
            if array in written and rate <= _BYTES_A_CYCLE["memory"]:
                rate /= 1 if tiling.streams(array) and run >= 4 * CACHE_LINE else 1.6
            elif tiling.streams(array):
                rate = _BYTES_A_CYCLE["memory"]
            traffic += size / rate
            moved += 0 if array in seen and schedule.resident or shared else block[array]
        seen |= read
    return compute, traffic, moved


def unit_seconds(tiling: Tiling, sizes: Sizes) -> float:
    compute, traffic, _ = _unit_cost(tiling, sizes)
    return _blocks_a_unit(tiling, sizes) * (max(compute, traffic) + 0.5 * min(compute, traffic)) / _HERTZ


def _blocks_a_unit(tiling: Tiling, sizes: Sizes) -> int:
    group = tiling.launch.group
    return math.ceil(min(group.span, sizes[group.axis]) / tiling.schedule.block) if group else 1


def unit_count(tiling: Tiling, sizes: Sizes) -> int:
    return math.prod(-(-sizes[axis] // span) for axis, span in tiling.units)


def estimate(launch: Launch, tilings: Sequence[Tiling], sizes: Sizes) -> Estimate:
    seconds = computing = waiting = moved = 0.0
    for tiling in tilings:
        units, each = unit_count(tiling, sizes), unit_seconds(tiling, sizes)
        alone = units * each
        seconds += min(alone, math.ceil(units / CORES) * each + each / 4 + THREAD_SECONDS) + _LAUNCH_CYCLES / _HERTZ
        blocks = units * _blocks_a_unit(tiling, sizes)
        compute, traffic, size = _unit_cost(tiling, sizes)
        computing, waiting, moved = computing + blocks * compute, waiting + blocks * traffic, moved + blocks * size
    least = sum(bytes_of(array, sizes) for array in (*launch.reads, *launch.writes))
    parts = sum(
        bytes_of(a, sizes) for t in tilings for a in t.launch.writes if a.role == "workspace" and a not in launch.writes
    )
    if parts > max(least / 8, 1 << 20):  # Memory must grow no faster than the job.
        seconds *= 4
    arithmetic = sum(PRIMITIVES[n.primitive].cost * volume(n.axes, sizes) for n in launch.nodes if isinstance(n, Map))
    limit = max(least / _rate(least), arithmetic / tilings[0].register_lanes / _ISSUE) / _HERTZ / CORES
    first, length = tilings[0], tilings[0].launch.length(sizes)
    lanes = max(
        (first.width(n) for n in first.pipeline.nests if isinstance(n, Stage) and n.lane == launch.sweep), default=1
    )
    lanes = lanes if first.schedule.lanes == launch.sweep else 1
    depth = math.ceil(length / lanes) + int(math.log2(lanes)) + math.ceil(sizes[launch.sweep] / length) - 1
    bound = "memory" if waiting > computing else "arithmetic"
    return Estimate(seconds, min(limit, seconds), bound, int(max(moved, least)), depth if launch.folds else 0)
