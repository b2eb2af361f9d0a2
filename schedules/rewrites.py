"""Rewrites folds into cheaper ones that are equal for finite data. `hazards` finds the rows where they are not."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from scanfold.dsl import merges
from scanfold.dsl.ir import (
    Fold,
    Merge,
    Node,
    State,
    apply,
    cast,
    const,
    is_map,
    operands,
    plain_merge,
    rewrite,
    substitute,
    walk,
)
from scanfold.schedules import algebra
from scanfold.schedules.launches import Launch


def floor_of_leader(merge: Merge) -> Node:
    """The finite value that a leader starts from, so that masked elements alone make no NaN."""
    assert merge.leader is not None
    dtype = merge.identity[merge.leader.field].dtype
    return const(float(np.finfo(dtype).max) * (-1 if merge.leader.primitive == "maximum" else 1), dtype)


def _rewrite_states(launch: Launch, rule: Callable[[State, Fold], Node | None]) -> Launch:
    """`rule` gets each state along the sweep, its arguments already rewritten, and its fold as it was."""
    done: dict[Node, Node] = {}
    for node in launch.nodes:
        done[node] = rebuilt = node.rebuild([done[arg] for arg in node.args]) if node.args else node
        if isinstance(node, State) and isinstance(rebuilt, State) and node.fold.axis == launch.sweep:
            done[node] = rule(rebuilt, node.fold) or rebuilt
    return launch.with_roots(done[root] for root in launch.roots)


def leader_first(launch: Launch) -> Launch:
    """A reduction with a leader becomes a maximum and then plain sums, with one exp an element."""

    def rule(state: State, original: Fold) -> Node | None:
        fold, leader = state.fold, state.fold.merge.leader
        if original in launch.scans or leader is None:
            return None
        dtype, element = fold.merge.identity[leader.field].dtype, fold.elements[leader.field]
        probe = algebra.lifted(fold.merge, fold.elements, fold.merge.left[leader.field])
        # The quick maximum may drop a NaN, which is safe if a sum that is checked afterwards keeps it.
        shows_nan = any(_keeps_nan(term, element) for field, term in enumerate(probe) if field != leader.field)
        primitive = {"maximum": "fmax", "minimum": "fmin"}[leader.primitive] if shows_nan else leader.primitive
        floor = floor_of_leader(fold.merge)
        result = apply(primitive, *operands("left", [dtype]), *operands("right", [dtype]))
        start = apply(leader.primitive, fold.initial[leader.field], floor)
        start = floor if fold.initial == fold.merge.identity else start
        top = State(Fold(Merge(primitive, (result,), (floor,), True), fold.axis, (element,), (start,)), 0, "final")
        if state.field == leader.field:
            return top
        add = plain_merge("add", state.dtype)
        term = algebra.lifted(fold.merge, fold.elements, top)[state.field]
        initial = add.identity[0]
        if fold.initial != fold.merge.identity:
            initial = algebra.lifted(fold.merge, fold.initial, top)[state.field]
        return State(Fold(add, fold.axis, (term,), (initial,)), 0, "final")

    return _rewrite_states(launch, rule)


def without_scan_leaders(launch: Launch) -> Launch:
    """Taking the leader first is checked only for reductions, and the parts of a split scan are reduced."""
    scans = {(fold.merge, fold.elements) for fold in launch.scans if fold.merge.leader}

    def rule(node: Node) -> Node:
        if isinstance(node, Fold) and (node.merge, node.elements) in scans:
            return replace(node, merge=replace(node.merge, leader=None))
        return node

    return launch.with_roots(rewrite(launch.roots, rule))


def _keeps_nan(term: Node, element: Node) -> bool:
    if term is element:
        return True
    strict = is_map(term, "add", "sub", "mul", "div", "neg", "exp", "exp2", "cast") and merges.is_float(term)
    return strict and any(_keeps_nan(arg, element) for arg in term.args)


def field_by_field(launch: Launch) -> Launch:
    """A scan whose merge has an exp becomes a chain of cheap scans, where its fields allow.

    A field that is affine in its own last value is an affine scan, whose coefficients come from the element and
    from the fields before it. Each exp is then taken once an element, and not at each level of the merge tree.
    """

    def rule(state: State, original: Fold) -> Node | None:
        results = original.merge.results
        if original not in launch.scans or not any(is_map(node, "exp", "exp2") for node in walk(results)):
            return None
        checked = merges.unguarded([results[field] for field in launch.used_fields(original)])
        return _alone(state.fold, state.field, state, checked)

    rewritten = _rewrite_states(launch, rule)
    return rewritten.with_roots(algebra.with_one_exp(rewritten.roots))


def _alone(fold: Fold, field: int, state: State, checked: Sequence[Node]) -> Node | None:
    """One field as a scan by itself, in the view of `state`. A NaN in the `checked` results has its row redone."""
    merge, dtype = fold.merge, fold.merge.identity[field].dtype
    others = [other for other in merge.closure([field], ("left",)) if other != field]
    if any(field in merge.closure([other], ("left",)) for other in others):
        return None
    if merge.closure([field]) == (field,):
        own = {merge.left[field]: operands("left", [dtype])[0], merge.right[field]: operands("right", [dtype])[0]}
        (result,) = substitute([merge.results[field]], own)
        if is_map(result, "maximum") and any(_keeps_nan(node, merge.right[field]) for node in checked):
            result = apply("fmax", *result.args)
        single = Merge(merge.name, (result,), (merge.identity[field],))
        chain = Fold(single, fold.axis, (fold.elements[field],), (fold.initial[field],), fold.reverse)
        return State(chain, 0, state.view)
    earlier = [_alone(fold, other, State(fold, other, "before"), checked) for other in others]
    form = algebra.affine_form(_undamped(merge.results[field]), merge.left[field])
    if form is None or None in earlier or not merges.is_float(merge.left[field]):
        return None
    given = dict(zip(merge.right, fold.elements, strict=True))
    given |= {merge.left[other]: node for other, node in zip(others, earlier, strict=True) if node is not None}
    affine = merges.affine_merge(dtype)
    chain = Fold(affine, fold.axis, substitute(form, given), (const(1, dtype), fold.initial[field]), fold.reverse)
    return State(chain, 1, state.view)


def _undamped(result: Node) -> Node:
    """Without the guard on `t * exp(u)`, but with the one on differences, which masked data needs."""
    gaps = {merges.unguarded([node])[0]: node for node in walk([result]) if is_map(node, "gap")}
    return rewrite(merges.unguarded([result]), lambda node: gaps.get(node, node))[0]


@lru_cache(maxsize=256)
def with_serial_adjoints(launch: Launch) -> Launch:
    """A cotangent's scan of (a, a c) steps as a (h + c), which only a serial sweep can: it is no longer associative.

    That is how a loop's cotangent steps, so it stays finite wherever that does. The gradients need h + c anyway.
    """

    def rule(node: Node) -> Node:
        if not (isinstance(node, Fold) and node.merge.name == "adjoint" and len(node.elements) == 2):
            return node
        (gain, offset), left, right = node.elements, node.merge.left, node.merge.right
        if not (
            node.merge.results[1] is right[0] * left[1] + right[1] and is_map(offset, "mul") and gain in offset.args
        ):
            return node
        merge = replace(node.merge, results=(node.merge.results[0], right[0] * (right[1] + left[1])))
        return replace(node, merge=merge, elements=(gain, offset.args[1 - offset.args.index(gain)]))

    return launch.with_roots(rewrite(launch.roots, rule))


def widen_where(launch: Launch, wanted: Callable[[Fold], bool]) -> Launch:
    """Computes the chosen folds in float64."""

    def rule(state: State, original: Fold) -> Node | None:
        if not wanted(state.fold):
            return None
        return cast(State(algebra.widened(state.fold), state.field, state.view), state.dtype)

    return _rewrite_states(launch, rule)


def with_quick_merges(launch: Launch, polish: Callable[[Node], Node] = lambda node: node) -> Launch:
    """Merges that are left with two exps get one. Each of their nodes then goes through `polish`."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Fold):
            return node
        quick = replace(node.merge, results=rewrite(algebra.with_one_exp(node.merge.results), polish))
        return Fold(quick, node.axis, node.elements, node.initial, node.reverse)

    return launch.with_roots(rewrite(launch.roots, rule))
