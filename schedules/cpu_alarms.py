"""When a block of short rows needs its checks row by row. Most blocks do not: their checks stay at the identity."""

from collections import Counter
from functools import lru_cache

from scanfold.dsl.ir import Const, Fold, Index, Map, Node, State, is_map, substitute, walk
from scanfold.dsl.reference import Reference
from scanfold.schedules.cpu_tiling import Tiling
from scanfold.schedules.launches import Launch
from scanfold.schedules.stages import Reduce, Scan, Stage, Write


@lru_cache(maxsize=1024)
def alarms(launch: Launch, stage: Stage) -> tuple[tuple[Fold, ...], ...]:
    """Groups of the stage's reductions that serve only to find suspect rows.

    A group cannot make a row suspect unless each of its folds leaves its identity somewhere in the block.
    """
    scans = (job.fold for job in stage.jobs if isinstance(job, Scan))
    if any(_replaces_its_start(launch, fold) for fold in scans):
        return ()
    useful = set(walk(store.value for store in launch.stores))
    checks = [job.fold for job in stage.jobs if isinstance(job, Reduce) and job.fold not in useful]
    users = Counter(arg for node in launch.nodes for arg in node.args)

    def tested(node: Node) -> Fold | None:
        """The check whose only use is this strict comparison with its own start."""
        states = [arg for arg in node.args if isinstance(arg, State) and arg.fold in checks and users[arg] == 1]
        if not (is_map(node, "lt") and users[node] == 1 and states and users[states[0].fold] == 1):
            return None
        return states[0].fold if states[0].fold.initial[states[0].field] in node.args else None

    pairs = ([*map(tested, node.args)] for node in launch.nodes if is_map(node, "and"))
    together = [(first, second) for first, second in pairs if first is not None and second is not None]
    return (*together, *((fold,) for fold in checks if not any(fold in pair for pair in together)))


def _replaces_its_start(launch: Launch, fold: Fold) -> bool:
    """Such a scan cannot be run twice, as a row's checks would need."""
    finishes = any(state in launch.nodes for state in fold.states("final"))
    return finishes and not all(isinstance(node, Const) for node in fold.initial)


def _runs(tiling: Tiling, stage: Stage) -> bool:
    """Whether a stage would not notice if each lane took several rows."""
    arrays = [array for array in stage.arrays if stage.lane in array.axes]
    counts = any(isinstance(node, Index) and node.axis == stage.lane for node in stage.nodes)
    return tiling.turns(stage) and tiling.turned.issuperset(arrays) and not counts


def lone_stage(tiling: Tiling) -> Stage | None:
    """The stage that is all the work of a block of whole rows with no alarm, but for what all rows share."""
    launch, nests = tiling.launch, tiling.pipeline.nests
    busy = [n for n in nests if not isinstance(n, Stage) or any(isinstance(job, Write) for job in n.jobs)]
    if (
        len(busy) != 1
        or not isinstance(stage := busy[0], Stage)
        or not (tiling.has_whole_rows(stage) or _runs(tiling, stage))
    ):
        return None
    mixed = {stage.lane} if tiling.turned else stage.domain  # The axes along which a vector's place is not known.
    if any(mixed & node.axes or isinstance(node, State) for node in stage.sources):
        return None
    watched = {fold for alarm in alarms(launch, stage) for fold in alarm}
    scans = {job.fold for job in stage.jobs if isinstance(job, Scan)}
    if set(launch.folds) != watched | scans or not all(isinstance(n, Const) for f in launch.folds for n in f.initial):
        return None
    if launch.redo is None or tiling.turned:
        return stage
    starts = {state: start for fold in watched for state, start in zip(fold.states("final"), fold.initial, strict=True)}
    (at_rest,) = substitute([launch.redo.condition], {**starts})
    known = all(isinstance(node, Const | Map) for node in walk([at_rest]))
    return stage if known and not Reference({}, {})(at_rest, ()) else None
