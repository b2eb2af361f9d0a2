"""What the families of steps have in common: a step split into cases, and the operator that is derived from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from scanfold.dsl.ir import Merge, Node, Operand, apply, const, is_map, substitute, walk, where
from scanfold.dsl.lemmas import Lemma
from scanfold.dsl.linear_forms import Extreme, OutsideFamily, dependents

Nodes = tuple[Node, ...]
OnNan = Literal["nan", "state", "input"]  # What a step's one selection gives when it compares with a NaN.
_MOST_CASES = 64


@dataclass(frozen=True)
class Composition:
    """An operator whose elements are steps, and whose merge does one after the other.

    start:      the fold's state for a state of the loop: the step that always gives that.
    read:       the loop's state, from the fold's.
    invariant:  what the fields of every element and of every merged state meet.
    laws:       lemmas from which it follows that merges compose, where that is too much to prove at once.
    positive:   fields that only shrink, stay above 0 over the reals, and must not underflow to it.
    """

    family: str
    merge: Merge
    elements: Nodes
    start: Callable[[Sequence[Node]], Nodes]
    read: Callable[[Sequence[Node]], Nodes]
    invariant: Callable[[Sequence[Node]], Nodes] = lambda fields: ()
    laws: tuple[Lemma, ...] = ()
    positive: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cases:
    """A step with no `where` left on the way from the state to the result: one of `leaves` applies.

    `tree` selects among the operands "case". Its conditions do not depend on the state.
    """

    leaves: tuple[Nodes, ...]
    tree: Node

    def select(self, values: Sequence[Node]) -> Node:
        """Of one value for each leaf, that of the one that applies."""
        return substitute([self.tree], {_case(at): value for at, value in enumerate(values)})[0]

    def among(self, wanted: Sequence[bool]) -> "Cases":
        """The cases where it is known that one of the wanted leaves applies."""
        kept = [at for at, flag in enumerate(wanted) if flag]
        pruned: dict[Node, Node | None] = {_case(at): None for at in range(len(wanted))}
        pruned |= {_case(old): _case(new) for new, old in enumerate(kept)}
        for node in walk([self.tree], lambda node: node.dtype == "bool"):
            if node not in pruned and node.dtype != "bool":
                yes, no = pruned[node.args[1]], pruned[node.args[2]]
                pruned[node] = where(node.args[0], yes, no) if yes and no else yes or no
        return Cases(tuple(self.leaves[at] for at in kept), pruned[self.tree] or _case(0))

    def applies(self, wanted: Sequence[bool]) -> Node:
        """Whether one of the wanted leaves applies."""
        flags: dict[Node, Node] = {_case(at): const(flag, "bool") for at, flag in enumerate(wanted)}
        for node in walk([self.tree], lambda node: node.dtype == "bool"):
            if node not in flags and node.dtype != "bool":
                flag, yes, no = node.args[0], flags[node.args[1]], flags[node.args[2]]
                flags[node] = yes if yes is no else (flag & yes) | (~flag & no)
        return flags[self.tree]


def _case(number: int) -> Node:
    return Operand("case", number, "int64")


def split(results: Nodes, variables: Nodes) -> Cases:
    leaves: list[Nodes] = []

    def branch(nodes: Nodes) -> Node:
        inside = dependents(nodes, variables)
        gates = [node for node in inside if is_map(node, "where") and node.args[0] not in inside]
        if not gates:
            if len(leaves) == _MOST_CASES:
                raise OutsideFamily(results[0])
            leaves.append(nodes)
            return _case(len(leaves) - 1)
        flag = gates[-1].args[0]
        flag = flag.args[0] if is_map(flag, "not") else flag
        outcomes = ({flag: const(truth, "bool"), ~flag: const(not truth, "bool")} for truth in (True, False))
        return where(flag, *(branch(substitute(nodes, outcome)) for outcome in outcomes))

    tree = branch(results)
    return Cases(tuple(leaves), tree)


@dataclass(frozen=True)
class Block:
    """Fields of one dtype that are solved together. Each family is a function from this to a `Composition`."""

    variables: Nodes
    cases: Cases
    on_nan: OnNan
    is_true: Callable[[Node], bool]  # Whether a condition on the inputs is proved for all data.

    @property
    def dtype(self) -> str:
        return self.variables[0].dtype

    def extreme(self, primitive: Extreme, state: Node, other: Node) -> Node:
        """The greater or the less of a value that came from the state and one that did not, as the step takes it."""
        if self.on_nan == "nan":
            return apply(primitive, state, other)
        fallback, rival = (state, other) if self.on_nan == "state" else (other, state)
        return where(fallback < rival if primitive == "maximum" else rival < fallback, rival, fallback)
