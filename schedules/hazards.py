"""Finds the rows where a fast schedule may differ from the sequential loop by more than rounding.

The test is itself IR, computed beside the results. A row that fails it is redone in order (`launches.Redo`).
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from scanfold.dsl.ir import (
    Const,
    Fold,
    Merge,
    Node,
    Operand,
    State,
    apply,
    const,
    is_map,
    substitute,
    total,
    walk,
)
from scanfold.dsl.merges import is_float, unguarded
from scanfold.schedules import algebra
from scanfold.schedules.launches import Launch, Redo
from scanfold.schedules.rewrites import floor_of_leader, with_serial_adjoints

_KEEP_INFINITY = ("add", "sub", "mul", "neg")  # With an operand that is not finite, their result is not.
_HARMLESS_GROWTH = 2**16  # What all steps lose to underflow, times this, is still less than the least normal number.


def checked(
    fast: Launch, original: Launch, span: int | None, wide: bool = False, narrow: int = 0, split: bool = False
) -> Launch:
    """`fast`, which redoes as `original` each row that is suspect.

    span:    the most elements whose product is formed apart from the carry: 1 for a serial sweep, None for any number.
    wide:    whether the partial states of float32 folds are merged in float64, whose range then covers underflow.
    narrow:  if not 0, a serial sweep of up to so many steps keeps float32 carries, where the loop has wider ones.
    split:   whether parts are reduced apart, though `span` does not say so.

    Call it before `rewrites.leader_first` and `rewrites.field_by_field`, whose safety it provides.
    """
    doubts = [doubt for fold in fast.folds for doubt in _doubts(fast, fold, span, wide)]
    doubts += [doubt for fold in fast.folds if narrow for doubt in _out_of_range(fast, fold, narrow)]
    doubts += [doubt for fold in fast.folds if split for doubt in _vanished(fast, fold)]
    return _doubted(fast, original, doubts)


def with_checked_sums(fast: Launch, original: Launch) -> Launch:
    """For a serial sweep whose float32 sums add runs of steps apart from their wide total, and so can overflow."""
    sums = (State(f, 0, "final") for f in fast.folds if algebra.is_plain(f.merge, "add") and f not in fast.scans)
    return _doubted(fast, original, [_not_finite(state) for state in sums if state.dtype == "float32"])


def _doubted(fast: Launch, original: Launch, doubts: list[Node]) -> Launch:
    inner = [axis for axis, _ in fast.inner]
    flags = [total("or", doubt, [axis for axis in inner if axis in doubt.axes]) for doubt in doubts]
    return redone(fast, original, flags) if flags else fast


def redone(fast: Launch, original: Launch, flags: Iterable[Node]) -> Launch:
    """`fast`, which also redoes as `original` each row where one of the flags is set."""
    earlier = [fast.redo.condition] if fast.redo else []
    return replace(fast, redo=Redo(reduce(Node.__or__, [*earlier, *flags]), with_serial_adjoints(original).stores))


def _doubts(launch: Launch, fold: Fold, span: int | None, wide: bool) -> Iterator[Node]:
    merge, scanned = fold.merge, fold in launch.scans
    if merge.leader and not scanned:
        top, floor = State(fold, merge.leader.field, "final"), floor_of_leader(merge)
        yield ~(apply("abs", top) < apply("abs", floor))
        yield from (_not_finite(state) for state in fold.states("final") if is_float(state) and state is not top)
        return
    if span == 1 or is_map(merge.results[0], "fmax", "fmin"):
        return
    used = launch.used_fields(fold)
    plain = unguarded([merge.results[field] for field in merge.closure(used)])
    compared = _compared_fields(plain)
    for field in compared:  # With a NaN, or a tie with an infinite identity, a comparison is not associative.
        yield total("or", apply("isnan", fold.elements[field]), [fold.axis])
        yield _not_finite(State(fold, field, "final"))
    if not any(is_map(node, "add", "sub", "mul", "div") and is_float(node) for node in walk(plain)):
        return
    for state in launch.nodes:
        if isinstance(state, State) and state.fold is fold and is_float(state):
            yield from _overflow(state, merge.identity[state.field])
    widened = all(
        isinstance(node, Const) or (is_map(node, "cast") and node.args[0].dtype == "float32") or node.dtype != "float64"
        for node in fold.elements
    )
    for gain in _varying_gains(fold, used):
        if not (wide if gain.dtype == "float32" else widened):
            yield _underflow(gain, fold.axis, span)


def _out_of_range(launch: Launch, fold: Fold, steps: int) -> Iterator[Node]:
    """A state that leaves the range of float32 might have come back. One that underflows needs gains above 1."""
    merge, harmless = fold.merge, _HARMLESS_GROWTH ** (1 / steps)
    if merge.leader and fold not in launch.scans:  # `_doubts` has it.
        return
    for field in sorted(algebra.accumulating(merge).intersection(merge.closure(launch.used_fields(fold), ("left",)))):
        state, only_counts = State(fold, field, "after"), merge.leader and isinstance(fold.elements[field], Const)
        if state.dtype != "float32" or only_counts:
            continue
        lasts = merge.left[field] in walk([merge.results[field]], lambda node: not is_map(node, *_KEEP_INFINITY))
        yield from _overflow(replace(state, view="final") if lasts else state, merge.identity[field])
        tiny = float(np.finfo(state.dtype).tiny)
        underflows = extreme("fmin", apply("abs", state), fold.axis, tiny) < tiny
        for gain in _gains(fold, (field,)):
            if not isinstance(gain, Const):
                yield (extreme("fmax", apply("abs", gain), fold.axis, harmless) > harmless) & underflows
            elif abs(gain.value) > harmless:
                yield underflows


def _vanished(launch: Launch, fold: Fold) -> Iterator[Node]:
    """The product of one part can underflow even in float64, where the others would have made up for it."""
    for field in launch.used_fields(fold) if fold.merge.commutative and fold not in launch.scans else ():
        for gain in _varying_gains(fold, (field,)):
            yield (extreme("fmax", gain, fold.axis) > 1) & apply("eq", State(fold, field, "final"), 0)


def _compared_fields(results: tuple[Node, ...]) -> list[int]:
    comparisons = (node for node in walk(results) if is_map(node, "lt", "le", "eq", "ne"))
    return sorted({node.field for node in walk(comparisons) if isinstance(node, Operand) and is_float(node)})


def _not_finite(value: Node) -> Node:
    return ~(apply("abs", value) < math.inf)


def _overflow(state: State, identity: Node) -> Iterator[Node]:
    if state.view == "final":
        yield _not_finite(state)
        return
    merge, result = state.fold.merge, state.fold.merge.results[state.field]
    if is_map(result, "maximum", "minimum") and set(result.args) == {merge.left[state.field], merge.right[state.field]}:
        return
    value: Node = state
    if isinstance(identity, Const) and math.isinf(identity.value):
        value = apply("maximum" if identity.value < 0 else "minimum", state, 0)
    yield apply("isnan", total("add", value * 0, [state.fold.axis]))


def _gains(fold: Fold, used: tuple[int, ...]) -> list[Node]:
    elements = dict(zip(fold.merge.right, fold.elements, strict=True))
    return [*dict.fromkeys(substitute(algebra.gains(fold.merge, used), elements))]


def _varying_gains(fold: Fold, used: tuple[int, ...]) -> list[Node]:
    varying = [apply("abs", gain) for gain in _gains(fold, used) if not isinstance(gain, Const)]
    if len(varying) < 2 or not algebra.is_coupled(fold.merge):
        return varying
    # A matrix often has zeros, so only its largest entry counts.
    return [reduce(lambda a, b: apply("fmax", a, b), varying)]


def extreme(primitive: str, value: Node, axis: str, start: float = 1) -> Node:
    """The "fmax" or "fmin" of `start` and all of `value` along an axis."""
    left, right, first = Operand("left", 0, value.dtype), Operand("right", 0, value.dtype), const(start, value.dtype)
    merge = Merge(primitive, (apply(primitive, left, right),), (first,), commutative=True)
    return State(Fold(merge, axis, (value,), (first,)), 0, "final")


def _underflow(gain: Node, axis: str, span: int | None) -> Node:
    """What a product loses to underflow matters only if the row also grows somewhere. Plain decay stays fast."""
    small = float(np.finfo(gain.dtype).tiny) ** (1 / span) if span else 1.0
    return (extreme("fmax", gain, axis) > 1) & (extreme("fmin", gain, axis, small) < small)
