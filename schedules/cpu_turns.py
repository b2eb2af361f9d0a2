"""When short rows go straight from their arrays across the lanes and back, with no copy on chip."""

from functools import lru_cache
from itertools import starmap

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Map, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.algebra import is_well_conditioned
from scanfold.schedules.cpu_tiling import LEAST_SIDE, CpuSchedule
from scanfold.schedules.launches import Launch

_LONGEST_SCAN = 256  # Longer rows would drift, as their carries are no wider than their elements.
_LONGEST_REDUCTION = 128  # Longer ones are faster along the lanes.
_MOST_OPERATIONS = 128  # Their code is repeated for each position of a piece, and more would be slow to compile.


def turned_arrays(launch: Launch, schedule: CpuSchedule) -> tuple[Array, ...]:
    longest = _LONGEST_SCAN if launch.scans else _LONGEST_REDUCTION
    short = schedule.resident and schedule.tile <= longest and schedule.block >= LEAST_SIDE
    if not short or schedule.lanes != schedule.rows or schedule.split or not _can_turn(launch):
        return ()
    arrays = tuple(a for a in (*launch.reads, *launch.writes) if a.unit == launch.sweep and schedule.rows in a.axes)
    flags = any(array.dtype == "bool" for array in launch.writes if array in arrays)
    return () if flags or any(dtypes.kind(array.dtype) == "complex" for array in arrays) else arrays


@lru_cache(maxsize=256)
def _can_turn(launch: Launch) -> bool:
    if launch.inner or launch.group or launch.split or any(map(launch.repeats, launch.writes)):
        return False
    merges = [(fold.merge, launch.used_fields(fold)) for fold in launch.folds]
    nodes = [node for node in launch.nodes if launch.sweep in node.axes]
    nodes += [node for merge, used in merges for node in walk(merge.results[f] for f in merge.closure(used, ("left",)))]
    operations = sum(PRIMITIVES[node.primitive].cost for node in nodes if isinstance(node, Map))
    return operations <= _MOST_OPERATIONS and all(starmap(is_well_conditioned, merges))
