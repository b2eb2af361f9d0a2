"""When short rows that follow each other in memory are scanned as one long row."""

from dataclasses import dataclass

from scanfold.dsl.ir import Array, Index
from scanfold.schedules.cpu_alarms import lone_stage
from scanfold.schedules.cpu_tiling import CACHE_LINE, Tiling
from scanfold.schedules.stages import Scan, Stage

_LONGEST_TILE = 256  # Longer rows would drift, as the carry is no wider than the elements.
_LONGEST_IN_CACHE = 176
EVEN_ROW = 64  # Rows of a multiple of this fill their lanes anyway, and their runs would meet in the same cache sets.


@dataclass(frozen=True)
class Join:
    """`runs` of rows go through `stage` side by side, if each of `arrays` is dense and no row is over `longest`.

    Longer rows are joined only so that all their results can be written past the cache, if it `streams`.
    """

    stage: Stage
    runs: int
    arrays: tuple[Array, ...]
    longest: int
    streams: bool


def join(tiling: Tiling) -> Join | None:
    schedule, sweep = tiling.schedule, tiling.launch.sweep
    fitting = schedule.block // tiling.register_lanes
    if fitting < 2 or tiling.turned or schedule.tile > _LONGEST_TILE or (stage := lone_stage(tiling)) is None:
        return None
    arrays = [array for array in stage.arrays if not stage.domain.isdisjoint(array.axes)]
    counts = any(isinstance(node, Index) and node.axis in stage.domain for node in stage.nodes)
    if counts or not all(array.unit == sweep and schedule.rows in array.axes for array in arrays):
        return None
    longest = min(schedule.tile, _LONGEST_IN_CACHE)
    if tiling.pack(stage) > 1:  # Packs that are nearly full need fewer instructions.
        longest = (3 * longest - 1) // 4 if tiling.target.masks_are_free else longest - 1
    fields = sum(len(job.elements) for job in stage.jobs if isinstance(job, Scan))
    # Parts of a line are slow to stream with much arithmetic between them.
    slow = fields > 1 and schedule.tile == _LONGEST_TILE and tiling.target.vector_bytes < CACHE_LINE
    streams = schedule.streaming and not slow
    return Join(stage, min(4 if fields < 2 else 2, fitting), tuple(dict.fromkeys(arrays)), longest, streams)
