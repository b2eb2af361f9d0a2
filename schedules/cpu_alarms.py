"""When a block of short rows needs its checks row by row. Most blocks do not: their checks stay at the identity."""

from collections import Counter
from functools import lru_cache

from scanfold.dsl.ir import Const, Fold, Node, State, is_map, walk
from scanfold.schedules.launches import Launch
from scanfold.schedules.stages import Reduce, Scan, Stage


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
