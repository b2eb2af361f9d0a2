"""Which stage asks for which memory ahead of its use.

Each array is fetched by the busiest stage that walks it in memory order. Memory then works while that stage computes,
instead of idling until the stage that touches the array.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input
from scanfold.schedules.cpu_chunks import CHUNKED_STRIP
from scanfold.schedules.cpu_cycles import held
from scanfold.schedules.cpu_pivots import STRIP
from scanfold.schedules.cpu_tiling import Tiling, operations
from scanfold.schedules.stages import Stage, Sweep, Write
from scanfold.schedules.targets import Target

_STREAM_AHEAD = 2048  # Bytes.
_REGISTERS_AHEAD = 48
_WIDE_ROW = 8192  # Bytes. A scan's states take room too, so half of that is wide for one whose arrays are in cache.
_SHORT_SWEEP = 16384  # Bytes. Along the lanes half of that, or the next row floods the first cache.
_CROWDING = 1 << 20  # The bytes of a tile that leaves no room in cache for the next one.


@dataclass(frozen=True)
class Prefetch:
    """At each step of `stage`, asks for a vector of an array, `distance` positions ahead along `axis`."""

    stage: Stage
    array: Array
    axis: str
    distance: int
    in_chain: bool = False  # Whether that is a part, and counts as often as the thread's next part is ahead.
    covering: int = 0  # If not 0, the distance along the sweep instead, where the block turns out to have every column.


def bytes_ahead(target: Target) -> int:
    """How early a plain stream is fetched. Loops of wide registers go through memory faster."""
    return max(_STREAM_AHEAD, _REGISTERS_AHEAD * target.vector_bytes)


def prefetches(tiling: Tiling) -> list[Prefetch]:
    if tiling.turned:
        return [*_turned(tiling)]
    sweeps = [item for item in tiling.pipeline.items if isinstance(item, Sweep) and tiling.schedule.lanes]
    trips = [([nest for nest in sweep.body if isinstance(nest, Stage)], sweep.reverse) for sweep in sweeps]
    if tiling.schedule.resident and trips:
        trips = [([stage for stages, _ in trips for stage in stages], trips[0][1])]
    return [
        found for stages, reverse in trips for found in (*_inputs(tiling, stages, reverse), *_results(tiling, stages))
    ]


def _turned(tiling: Tiling) -> Iterator[Prefetch]:
    """The next rows. Where other stages touch an array, the next block's inputs and this one's results."""
    schedule, rows = tiling.schedule, tiling.schedule.rows or ""
    stages = [nest for nest in tiling.pipeline.nests if isinstance(nest, Stage) and tiling.launch.sweep in nest.domain]
    stages = [stage for stage in stages if stage.lane == rows]
    busiest = max(stages, key=operations)
    for array in (array for array in (*tiling.launch.reads, *tiling.launch.writes) if array in tiling.turned):
        if array in tiling.launch.reads:
            yield Prefetch(busiest, array, rows, schedule.block if len(stages) > 1 else tiling.width(busiest))
        elif len(stages) > 1 or schedule.streaming or not tiling.target.masks_are_free:  # Else it only costs time.
            yield Prefetch(busiest, array, rows, tiling.width(busiest) if array in busiest.arrays else 0)


def _inputs(tiling: Tiling, stages: Sequence[Stage], reverse: bool) -> Iterator[Prefetch]:
    """The next tile, or where a tile holds a whole row the next rows."""
    launch, schedule = tiling.launch, tiling.schedule
    axis, distance = launch.sweep, -schedule.tile if reverse else schedule.tile
    if schedule.resident:
        axis, distance = (launch.sweep, launch.split.span) if launch.split else (tiling.units or [("", 0)])[-1]
        distance = schedule.block if axis == schedule.rows else distance
        distance += distance // 2  # The end of the next block must have time to arrive too.
    # In a chain, every other input is left to the pass that reduces the next part. Memory would idle during that.
    left = [array for array in launch.reads if array.role == "argument" and launch.sweep in array.axes][1::2]
    for array in dict.fromkeys(node.array for stage in stages for node in stage.nodes if isinstance(node, Input)):
        if stage := _walker(tiling, stages, array):
            readers = (s for s in stages if any(isinstance(n, Input) and n.array == array for n in s.nodes))
            alone, in_strips = len(stages) == 1, axis == launch.sweep and tiling.strip(stage)
            in_order = stage.lane == launch.sweep or _is_wide(tiling, stage, array)
            if launch.linked and launch.split and array not in left:
                yield Prefetch(stage, array, launch.sweep, launch.split.span, in_chain=True)
            elif tiling.pivots and stage is tiling.pivots.summing:
                yield Prefetch(stage, array, launch.sweep, 2 * STRIP)
                yield from (_just_ahead(tiling, s, array) for s in readers if s not in (stage, tiling.pivots.lead))
            elif (alone and in_order) or (in_strips and (alone or stage.reverse is not None)):
                yield _just_ahead(tiling, stage, array)
            elif tiling.overlap and schedule.tile * dtypes.itemsize(array.dtype) >= _CROWDING:
                yield from (_just_ahead(tiling, reader, array) for reader in readers if reader.lane == launch.sweep)
            elif alone and axis == stage.lane:
                near = _just_ahead(tiling, stage, array)
                yield Prefetch(stage, array, axis, distance, covering=near.covering or near.distance)
            elif axis in array.axes:
                yield Prefetch(stage, array, axis, distance)


def _results(tiling: Tiling, stages: Sequence[Stage]) -> Iterator[Prefetch]:
    """The tile that is about to be written, or the strip of a stage that writes in a later loop."""
    for at, writer in enumerate(stages):
        for array in dict.fromkeys(job.store.array for job in writer.jobs if isinstance(job, Write)):
            first = at if tiling.overlap and writer is tiling.overlap.late else 0
            if (stage := _walker(tiling, stages[first : at + 1], array)) is writer and not tiling.in_chunks(writer):
                yield _just_ahead(tiling, writer, array)
            elif stage:
                yield Prefetch(stage, array, tiling.launch.sweep, 0)


def _walker(tiling: Tiling, stages: Sequence[Stage], array: Array) -> Stage | None:
    chip = tiling.extents.keys() & array.axes
    walkers = [stage for stage in stages if stage.lane == array.unit and chip <= stage.domain]
    if tiling.launch.sweep not in array.axes:
        return None
    return max(walkers, key=lambda stage: (len(stage.domain), operations(stage)), default=None)


def _is_wide(tiling: Tiling, stage: Stage, array: Array) -> bool:
    """Whether a stage goes in memory order through rows so long that the next ones would flood the first cache."""
    schedule, scans = tiling.schedule, stage.reverse is not None
    if stage.lane != schedule.rows or tiling.strip(stage) != 1 or (stage.reverse and schedule.streaming):
        return False
    least = _WIDE_ROW // 2 if scans and not schedule.streaming else _WIDE_ROW
    return schedule.block * dtypes.itemsize(array.dtype) >= least


def _just_ahead(tiling: Tiling, stage: Stage, array: Array) -> Prefetch:
    if _is_wide(tiling, stage, array):
        return Prefetch(stage, array, stage.lane or "", _STREAM_AHEAD // dtypes.itemsize(array.dtype))
    sweep, distance = tiling.launch.sweep, bytes_ahead(tiling.target) // dtypes.itemsize(array.dtype)
    if stage.lane != sweep:
        distance = max(tiling.strip(stage) or 2, 2, distance // tiling.extents[stage.lane or sweep])
    elif tiling.in_chunks(stage):  # The current strip has been read by then.
        distance = max(distance, CHUNKED_STRIP)
    along = Prefetch(stage, array, sweep, -distance if stage.reverse else distance)
    across = stage.lane == tiling.schedule.rows
    sweep_bytes = held(array, tiling.extents) // (1 if across else tiling.schedule.block)
    most = _SHORT_SWEEP // 2 if stage.lane == sweep else _SHORT_SWEEP
    if not (stage.reverse and tiling.schedule.resident and sweep_bytes <= most):
        return along
    # What lies before a short sweep is done already. The next one lies after it, unless other columns come first.
    onward = tiling.schedule.tile + distance
    return replace(along, covering=onward) if across else replace(along, distance=onward)
