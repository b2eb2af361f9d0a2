"""Chooses what a forward call keeps for its backward. Nothing as large as a scan's states is ever among it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from scanfold.dsl import dtypes
from scanfold.dsl.cotangents import varying
from scanfold.dsl.gradients import Seed, gradients
from scanfold.dsl.ir import Array, Const, Fold, Input, Map, Node, Program, State, is_map, substitute, walk
from scanfold.dsl.merges import is_float
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.dsl.programs import parts
from scanfold.dsl.terms import is_batch, rank
from scanfold.dsl.ties import may_round_otherwise

_READ_COST = 12  # Of one more array to stream, in the units of `Primitive.cost`.
_LEAST_GAIN = 8  # A result that is kept may not be changed in place, which a small gain is not worth.
_TYPICAL_LENGTH = 64


@dataclass(frozen=True)
class Savings:
    """
    states:   places among `final_states`.
    sloped:   those of them that the gradients have a slope by, and so a second derivative passes through.
    results:  the names of results.
    reads:    the names of the arguments that the backward still needs.
    """

    states: tuple[int, ...]
    sloped: tuple[int, ...]
    results: tuple[str, ...]
    reads: frozenset[str]


def final_states(roots: Iterable[Node]) -> list[Node]:
    """The same list for any layout of the arguments, since it leaves out the folds along batch axes."""
    states = (node for node in walk(roots) if isinstance(node, State))
    return [state for state in states if state.view == "final" and not is_batch(state.fold.axis)]


def nothing(program: Program) -> Savings:
    return Savings((), (), (), frozenset(array.name for array in program.arrays))


def choose(program: Program, wanted: Collection[str]) -> Savings:
    """For the gradients of the `wanted` arguments: small reductions, and results that spare the backward real work."""
    finals = final_states(store.value for store in program.stores)
    small = [state for state in finals if isinstance(state, State) and _is_small(state, program.arrays)]
    fragile = _compared_with_rounded([store.value for store in program.stores])
    small = [state for state in small if state not in fragile]
    inputs = [Input(array, part) for array in program.arrays if array.name in wanted for part in parts(array.dtype)]
    seeds = [
        Seed(store.value, _stand_in(f"cotangent.{at}", store.value, store.array.axes), frozenset(store.array.axes))
        for at, store in enumerate(program.stores)
        if is_float(store.value)
    ]

    def backward(results: Sequence[str]) -> tuple[Node, ...]:
        known = [*small, *(store.value for store in program.stores if store.array.name in results)]
        return substitute(gradients(seeds, inputs, known=known), {node: _kept(node) for node in known})

    results: list[str] = []
    best = backward(results)
    for store in program.stores:
        exact = store.array.dtype == store.value.dtype and store.value.axes == set(store.array.axes)
        if exact and is_float(store.value) and store.value not in (*small, *fragile) and store.value.args:
            roots = backward([*results, store.array.name])
            if _cost(roots) + _LEAST_GAIN * _TYPICAL_LENGTH ** rank(store.value.axes) <= _cost(best):
                best, results = roots, [*results, store.array.name]
    kept: dict[Node, Node] = {state: _kept(state) for state in small if _kept(state) in set(walk(best))}
    sloped = [state for state, node in kept.items() if is_float(node) and varying(best, {node}).intersection(best)]
    further = [Seed(state, _kept(state), state.axes) for state in sloped]
    second = substitute(gradients(further, inputs), kept)
    reads = {
        node.array.name for node in walk((*best, *second)) if isinstance(node, Input) and node.array in program.arrays
    }
    return Savings(tuple(map(finals.index, kept)), tuple(map(finals.index, sloped)), tuple(results), frozenset(reads))


def _compared_with_rounded(roots: Sequence[Node]) -> set[Node]:
    """A kept maximum need not equal any of its elements as the backward rounds them, so it is found again."""
    comparisons = (node for node in walk(roots) if is_map(node, "eq", "ne", "lt", "le"))
    pairs = (node.args for node in comparisons if not any(isinstance(arg, Const) for arg in node.args))
    return {arg for pair in pairs if any(map(may_round_otherwise, walk(pair))) for arg in pair}


def _kept(node: Node) -> Node:
    return _stand_in(f"kept.{node.digest}", node, sorted(node.axes))


def _stand_in(name: str, node: Node, axes: Iterable[str]) -> Node:
    return Input(Array(name, node.dtype, tuple(axes), None, "argument"))


def _is_small(state: State, arrays: Sequence[Array]) -> bool:
    """Whether it lacks an axis of some array. Beside such a field, one as large as a result is worth keeping too."""
    batch = {axis for array in arrays for axis in array.axes if is_batch(axis)}
    if state.axes & batch not in (set(), batch) or state.dtype not in ("bool", "int32", "int64", "float32", "float64"):
        return False
    least = min((other.axes for other in state.fold.states("final")), key=rank)
    return any(state.axes <= set(array.axes) and rank(least) < rank(array.axes) for array in arrays)


def _cost(roots: Iterable[Node]) -> int:
    def each(node: Node) -> int:
        if isinstance(node, Map):
            return PRIMITIVES[node.primitive].cost
        if isinstance(node, Fold):
            return sum(each(part) for part in walk(node.merge.results))
        return _READ_COST * dtypes.itemsize(node.array.dtype) // 4 if isinstance(node, Input) else 0

    return sum(each(node) * int(_TYPICAL_LENGTH ** rank(node.axes)) for node in walk(roots))
