"""Finds sums of exp(x - max(x)) that need not wait for the maximum of a whole row, which is then read only once.

They go a strip at a time, each with the maximum so far as its pivot. When that rises, the sums so far are scaled down.
"""

from dataclasses import dataclass

from scanfold.dsl.ir import Node, State, is_const, is_map, walk
from scanfold.schedules.algebra import affine_form, is_quick_top
from scanfold.schedules.plan import is_sum
from scanfold.schedules.stages import Buffer, Keep, Pipeline, Reduce, Stage

STRIP = 2048  # It stays in the first cache from the maximum to the sums, beside the next one.
STRIPS, SCALES = "pivots.strips", "pivots.scales"  # The axes of its buffers. No user's axis has a dot.


@dataclass(frozen=True)
class Pivots:
    """
    lead:     the stage that finds the maximum, in `top`.
    summing:  the stage that follows it strip by strip.
    sums:     the totals of that stage which scale with the pivot.
    weights:  where it keeps the exps, if it does. They are then read times their strip's entry in `scales`.
    tops:     the pivot of each strip.
    """

    lead: Stage
    summing: Stage
    top: Buffer
    sums: tuple[Buffer, ...]
    weights: Buffer | None
    tops: Buffer
    scales: Buffer


def running_pivots(pipeline: Pipeline, sweep: str) -> Pivots | None:
    """For a pipeline of resident rows."""
    stages = [nest for nest in pipeline.nests if isinstance(nest, Stage)]
    long = [stage for stage in stages if sweep in stage.domain]
    if len(stages) < len(pipeline.nests) or len(long) < 2 or not all(s.lane == s.serial == sweep for s in long):
        return None
    lead, summing = long[:2]
    between = stages[stages.index(lead) + 1 : stages.index(summing)]
    found = {
        State(job.fold, f, "final"): job.carry[f] for job in lead.jobs if isinstance(job, Reduce) for f in job.carry
    }
    tops = [state for state in found if state in summing.sources]
    if len(tops) != 1 or lead.domain != summing.domain or not all(isinstance(job, Reduce) for job in lead.jobs):
        return None
    weight = _weight(summing, top := tops[0])
    if weight is None or any(stage.sources for stage in between):
        return None
    sums, weights = [], None
    for job in summing.jobs:
        if isinstance(job, Keep) and job.node is weight:
            weights = job.buffer
        elif not isinstance(job, Reduce):
            return None
        elif top in walk([job.fold]):
            if not (is_sum(job.fold) and _is_multiple(job.elements[0], weight, top)):
                return None
            sums.append(job.carry[0])
    by_strip = (Buffer(top.dtype, (*found[top].axes, axis)) for axis in (STRIPS, SCALES))
    return Pivots(lead, summing, found[top], tuple(sums), weights, *by_strip)


def _weight(stage: Stage, top: State) -> Node | None:
    """The stage's exp(x - top), where `top` is the quick maximum of x from a finite start."""
    if not is_quick_top(top):
        return None
    return next((n for n in stage.nodes if is_map(n, "fexp") and n.args[0] is top.fold.elements[0] - top), None)


def _is_multiple(term: Node, weight: Node, top: Node) -> bool:
    form = affine_form(term, weight)
    return form is not None and is_const(form[1], 0) and top not in walk([term], lambda node: node is weight)
