"""Saves passes over a row, by merging a reduction with the sums that wait for it. Each merge is proved first."""

from dataclasses import replace
from functools import lru_cache, reduce

from scanfold.dsl.ir import Node, Operand, apply, const, total
from scanfold.dsl.one_pass import Derivation, derive
from scanfold.dsl.one_pass_merges import Moments
from scanfold.dsl.printing import formulas, merge_formulas
from scanfold.runtime.lemmas import is_settled, proved_leader
from scanfold.schedules.launches import Launch, Redo
from scanfold.schedules.passes import passes


def one_pass(launch: Launch) -> Launch:
    """A launch with fewer passes, or the launch itself. Use it as `hazards.checked(one_pass(launch), launch, ...)`."""
    derivation = _proved_derivation(launch)
    if derivation is None:
        return launch
    fast = launch.with_roots(derivation.roots)
    inner = [axis for axis, _ in launch.inner]
    flags = [total("or", doubt, [axis for axis in inner if axis in doubt.axes]) for doubt in derivation.doubts]
    if not flags:
        return fast
    redo = fast.redo or Redo(const(False, "bool"), launch.stores)
    return replace(fast, redo=replace(redo, condition=reduce(Node.__or__, flags, redo.condition)))


def describe(launch: Launch) -> str:
    """The merges that `one_pass` derives for a launch as it was planned, as formulas. Empty if there are none."""
    derivation = _proved_derivation(launch)
    return "\n".join(_described(state, launch.sweep) for state in derivation.states) if derivation else ""


@lru_cache(maxsize=256)
def _proved_derivation(launch: Launch) -> Derivation | None:
    derivation = derive(launch.roots, launch.sweep)
    if derivation is None or len(passes(launch.with_roots(derivation.roots))) >= len(passes(launch)):
        return None
    if any(proved_leader(state.claim) != state.merge.leader for state in derivation.states):
        return None
    return derivation if all(is_settled(lemma) for lemma in derivation.lemmas) else None


def _described(state: Moments, axis: str) -> str:
    fields = ["m", *(chr(ord("d") + at) if at < 8 else f"s{at}" for at in range(len(state.sums)))]
    key, top = state.pivot.key, Operand("pivot", 0, state.pivot.key.dtype)
    distance = key / top if state.pivot.divides else key - top
    meanings = [total(state.pivot.primitive, key, [axis])]
    for moment in state.sums:
        factors = [*[distance] * moment.power, *([apply("exp", distance * moment.rate)] if moment.rate else [])]
        meanings.append(total("add", reduce(Node.__mul__, factors, moment.data), [axis]))
    return "\n".join(
        [
            f"derived one-pass state ({', '.join(fields)}):",
            *(f"  {line}" for line in formulas(list(zip(fields, meanings, strict=True)), {top: "m"})),
            "its merge, proved associative and commutative, and equal to the passes as written:",
            *(f"  {line}" for line in merge_formulas(state.merge, fields)),
        ]
    )
