"""Traces `scan` and `reduce` into folds, with their options turned into plain IR."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from scanfold.dsl import dtypes, merges
from scanfold.dsl.claims import Claim
from scanfold.dsl.declarations import Declaration, FieldType, convert, flatten, number_of, regroup, variables
from scanfold.dsl.errors import ArgumentError, spec_error
from scanfold.dsl.functions import Axes, cast, resolve_axes, resolve_axis
from scanfold.dsl.ir import Fold, Leader, Merge, Node, const, is_map, walk, where
from scanfold.dsl.values import Value, as_value, current_scope, is_tracing


class Facts(Protocol):
    """What a proof tells the compiler."""

    @property
    def status(self) -> str: ...

    @property
    def commutative(self) -> bool | None: ...

    @property
    def leader(self) -> Leader | None: ...


Establish = Callable[[Claim], Facts]  # Raises unless the operator may be compiled.


@dataclass(frozen=True)
class _Setup:
    merge: Merge
    types: tuple[FieldType, ...]
    elements: tuple[Node, ...]
    initial: tuple[Node, ...]
    anchored: bool  # Whether there is a state before the first element.


def _set_up(operator: Declaration, establish: Establish, elements: object, initial: object) -> _Setup:
    current_scope().count(folds=1)
    states = [operator.unpack(elements, "the elements have")]
    if initial is not None:
        states.append(operator.unpack(initial, "`initial` has"))
    types = operator.types_for(*states)
    claim = operator.claim(types)
    facts = establish(claim)
    current_scope().proofs.append((operator.name, facts.status, bool(facts.commutative)))
    real_types = [node.dtype for node in flatten(variables("left", types))]
    numbers = operator.identity_for(types) or (0,) * len(real_types)
    identity = tuple(const(number, dtype) for number, dtype in zip(numbers, real_types, strict=True))
    results = merges.guarded(operator.results(types))
    merge = Merge(operator.name, results, identity, bool(facts.commutative), facts.leader, claim.wrapping)
    nodes = [convert(state, types) for state in states]
    for state in nodes:
        if state != identity and (condition := operator.holds(regroup(state, types))) is not None:
            current_scope().conditions.append((operator.name, condition))
    # A type's limit stands in for an infinite identity only where it is the whole state and meets no arithmetic.
    clipped = any(
        math.isinf(number) and not dtype.startswith("float") for number, dtype in zip(numbers, real_types, strict=True)
    )
    selects = len(results) == 1 and not any(is_map(node, "add", "sub", "mul", "neg", "abs") for node in walk(results))
    if operator.identity is None or (clipped and not selects) or not merges.keeps_identity(merge):
        merge = merges.with_presence(merge)
        nodes = [(*state, const(operator.identity is None or state != identity, "bool")) for state in nodes]
    start = nodes[1] if initial is not None else merge.identity
    return _Setup(merge, types, nodes[0], start, operator.identity is not None or initial is not None)


def _state(operator: Declaration, setup: _Setup, nodes: Sequence[Node]) -> Any:
    """A count grows along the axis, so unlike the Python integers that it came from, it keeps its own type."""
    types = [(dtype, weak and dtypes.kind(dtype) != "int") for dtype, weak in setup.types]
    return operator.pack(regroup(nodes, types))


def _check_ends(operator: Declaration, setup: _Setup, axes: Sequence[str]) -> None:
    scope = current_scope()
    for axis in axes:
        name = "..." if axis in scope.batch else axis
        if any(axis in node.axes for node in setup.initial):
            raise spec_error(f"`initial` varies along `{name}`", "It is the one state before that axis starts.")
        if axis in scope.empty and not setup.anchored:
            raise ArgumentError(f"the axis `{name}` is empty, and `{operator.name}` has no identity to give for it")


def reduce(operator: Declaration, establish: Establish, elements: object, over: Axes, initial: object) -> Any:
    """Several axes are taken in row-major order."""
    axes = resolve_axes(over)
    setup = _set_up(operator, establish, elements, initial)
    _check_ends(operator, setup, axes)
    state, scope = setup.elements, current_scope()
    scope.orders_batch |= not setup.merge.commutative and any(axis in scope.batch for axis in axes)
    for axis in reversed(axes):
        start = setup.initial if axis == axes[0] else setup.merge.identity
        state = Fold(setup.merge, axis, state, start).states("final")
    return _state(operator, setup, state)


def scan(
    operator: Declaration,
    establish: Establish,
    elements: object,
    over: Axes,
    initial: object,
    reverse: bool,
    exclusive: bool,
    reset: object,
    return_final: bool,
) -> Any:
    axis = resolve_axis(over)
    setup = _set_up(operator, establish, elements, initial)
    _check_ends(operator, replace(setup, anchored=setup.anchored or not return_final), [axis])
    if exclusive and (not setup.anchored or (reset is not None and operator.identity is None)):
        fix = "Give the operator an identity." if reset is not None else "Give it an identity, or pass `initial`."
        raise spec_error(f"an exclusive scan needs a state to start from, and `{operator.name}` has none", fix)
    fold = Fold(setup.merge, axis, setup.elements, setup.initial, bool(reverse))
    states = fold.states("before" if exclusive else "after")
    if reset is not None:
        (flag,) = cast(as_value(reset), bool).nodes
        start = (*setup.initial, const(False, "bool"))
        fold = Fold(merges.with_resets(setup.merge), axis, (*setup.elements, flag), start, bool(reverse))
        states = fold.states("after")
        if exclusive:
            pairs = zip(fold.merge.identity, fold.states("before"), strict=True)
            states = tuple(where(flag, fresh, before) for fresh, before in pairs)
    scanned, final = (_state(operator, setup, nodes) for nodes in (states, fold.states("final")))
    return (scanned, final) if return_final else scanned


def merge_once(operator: Declaration, establish: Establish, left: object, right: object) -> Any:
    """Outside a kernel, the states and the result are Python numbers."""
    setup = _set_up(operator, establish, right, left)
    merged = regroup(setup.merge(setup.initial, setup.elements), setup.types)
    return operator.pack(merged if is_tracing() else [_number(value) for value in merged])


def _number(value: Value) -> Any:
    parts = [number_of(node) for node in value.nodes]
    return complex(*parts) if value.kind == "complex" else parts[0]
