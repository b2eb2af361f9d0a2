"""Turns sums that wait for an earlier reduction into folds that run alongside it, as online softmax does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from scanfold.dsl.cancellation import is_total
from scanfold.dsl.ir import (
    Const,
    Fold,
    Map,
    Node,
    Operand,
    State,
    cast,
    const,
    is_const,
    is_map,
    substitute,
    total,
    walk,
)
from scanfold.dsl.lemmas import Lemma
from scanfold.dsl.linear_forms import EXTREMES
from scanfold.dsl.one_pass_merges import Moment, Moments, Pivot
from scanfold.dsl.one_pass_terms import Expansion, expand


@dataclass(frozen=True)
class Derivation:
    """`roots` equal the original ones over the reals, given `lemmas` and that the merges of `states` are associative.

    In floats that is so within rounding where no doubt holds, each pivot is finite and so are its sums.
    """

    roots: tuple[Node, ...]
    states: tuple[Moments, ...]
    lemmas: tuple[Lemma, ...]
    doubts: tuple[Node, ...]


@dataclass(frozen=True)
class _Sum:
    """A sum, expanded over operands that stand for `meanings`. `extreme` is the user's own, if there is one."""

    state: State
    expansion: Expansion
    meanings: dict[Operand, Node]
    extreme: State | None

    def concrete(self, node: Node) -> Node:
        return substitute([node], dict(self.meanings.items()))[0]


def derive(roots: Sequence[Node], axis: str) -> Derivation | None:
    """None where no sum along `axis` can move to an earlier pass."""
    levels: dict[Node, int] = {}  # How many passes must end before a node is known.
    groups: dict[int, dict[Pivot, list[_Sum]]] = defaultdict(lambda: defaultdict(list))
    for node in walk(roots):
        levels[node] = max((levels[arg] for arg in node.args), default=0)
        if isinstance(node, State) and node.view == "final" and node.fold.axis == axis:
            found = _expanded(node, levels) if levels[node] and is_total(node, "add") else None
            if found is None:
                levels[node] += 1
            else:
                pivot = replace(found.expansion.pivot, key=found.concrete(found.expansion.pivot.key))
                groups[levels[node]][pivot].append(found)
    if not groups:
        return None
    order = {node: at for at, node in enumerate(levels)}
    given: dict[Node, Node] = {}
    states, lemmas, doubts = [], [], []
    for level in sorted(groups):
        folds: list[tuple[_Sum, tuple[Node, ...]]] = []
        for pivot, sums in groups[level].items():
            state, fields = _fold(pivot, sums, axis, given)
            states.append(state)
            folds += zip(sums, fields, strict=True)
        for found, (top, *values) in sorted(folds, key=lambda pair: order[pair[0].state]):
            expansion = found.expansion
            meanings: dict[Node, Node] = dict(
                zip(found.meanings, substitute(found.meanings.values(), given), strict=True)
            )
            meanings.setdefault(expansion.extreme, top)
            coefficients = substitute((term.coefficient for term in expansion.terms), meanings)
            given[found.state], about_total = expansion.total(coefficients, values)
            doubts += [*substitute(expansion.doubts, meanings), *about_total]
            lemmas.append(expansion.lemma)
    return Derivation(substitute(roots, given), tuple(states), tuple(lemmas), tuple(dict.fromkeys(doubts)))


def _fold(
    pivot: Pivot, sums: Sequence[_Sum], axis: str, given: dict[Node, Node]
) -> tuple[Moments, list[tuple[Node, ...]]]:
    """One state for all the sums about a pivot; and for each sum, the pivot and the moments of its terms."""

    def moments(found: _Sum) -> list[Moment]:
        terms = found.expansion.terms
        return [replace(t.moment, data=substitute([found.concrete(t.moment.data)], given)[0]) for t in terms]

    wanted = [moments(found) for found in sums]
    state = Moments.closing(replace(pivot, key=substitute([pivot.key], given)[0]), sum(wanted, []))
    fields = Fold(state.merge, axis, state.elements, state.merge.identity).states("final")
    for found in sums:
        if found.extreme is not None and is_const(found.expansion.scale, 1):
            given.setdefault(found.extreme, fields[0])
    mean, (count, offsets) = total("add", pivot.key, [axis]), (Moment(const(1, "float64"), k) for k in (0, 1))
    awaited = any(
        node is mean and operand.side == "total" for found in sums for operand, node in found.meanings.items()
    )
    if awaited and mean.dtype == "float32" and offsets in state.sums:  # The state has the keys' sum already.
        given[mean] = cast(fields[state.field(offsets)] + fields[state.field(count)] * fields[0], "float32")
    return state, [(fields[0], *(fields[state.field(moment)] for moment in own)) for own in wanted]


def _elementwise(root: Node, *stops: Node) -> list[Node]:
    return list(walk([root], lambda node: not isinstance(node, Map) or node in stops))


def _expanded(state: State, levels: dict[Node, int]) -> _Sum | None:
    (summand,), axis, level = state.fold.elements, state.fold.axis, levels[state]
    late = {node for node in _elementwise(summand) if levels[node] == level}
    if axis not in summand.axes or any(axis in node.axes and not isinstance(node, Map) for node in late):
        return None
    for pivot, extreme in _pivots(summand, late, axis):
        base = pivot.key.args[0] if pivot.divides else pivot.key
        written, meanings = _over_operands(summand, base, extreme, late, axis)
        key = Operand("key", 0, base.dtype)
        abstract = replace(pivot, key=pivot.key.rebuild([key]) if pivot.divides else key)
        if expansion := expand(written, abstract, Operand("pivot", 0, base.dtype)):
            return _Sum(state, expansion, meanings, extreme)
    return None


def _pivots(summand: Node, late: set[Node], axis: str) -> Iterator[tuple[Pivot, State | None]]:
    """The user's own extremes first. Any key that a total is taken from will do for a polynomial."""
    nodes = [node for node in _elementwise(summand) if node in late]
    for node in nodes:
        for primitive in EXTREMES:
            if isinstance(node, State) and node.fold.axis == axis and is_total(node, primitive):
                (key,) = node.fold.elements
                yield Pivot(key, primitive), node
                if primitive == "maximum" and is_map(key, "abs"):
                    yield Pivot(key, primitive, divides=True), node
    differences = (node for node in nodes if is_map(node, "add", "sub"))
    for key in dict.fromkeys(arg for node in differences for arg in node.args if arg not in late):
        if axis in key.axes and key.dtype.startswith("float"):
            yield Pivot(key, "maximum"), None


def _over_operands(
    summand: Node, base: Node, extreme: State | None, late: set[Node], axis: str
) -> tuple[Node, dict[Operand, Node]]:
    """The summand with an operand for each part that the derivation need not see into, and what each stands for."""
    key = Operand("key", 0, base.dtype)
    names: dict[Node, Operand] = {base: key, **({extreme: Operand("pivot", 0, base.dtype)} if extreme else {})}
    flag, masked = _mask_of(base)
    nodes = _elementwise(summand, base)
    opened, constant = {base, masked} | late, set[Node]()
    for node in nodes:
        if isinstance(node, Const) or (isinstance(node, Map) and constant.issuperset(node.args)):
            constant.add(node)
        elif isinstance(node, Map) and not opened.isdisjoint(node.args) and node is not flag:
            opened.add(node)
    done: dict[Node, Node] = dict(names)
    for node in walk([summand], lambda node: node in names or node not in opened or not isinstance(node, Map)):
        if node in done or node in constant:
            done.setdefault(node, node)
        elif node in opened and isinstance(node, Map) and node is not masked:
            args = [done[arg] for arg in node.args]
            if is_map(node, "where") and node.args[0] is flag and masked in done:  # There the key is what it masks.
                side = base.args.index(masked)
                (args[side],) = substitute([args[side]], {done[masked]: key})
            done[node] = node.rebuild(args)
        else:
            role = "total" if node in late else "data" if axis in node.axes else "fixed"
            done[node] = names[node] = Operand(role, len(names), node.dtype)
    return done[summand], {operand: node for node, operand in names.items()}


def _mask_of(key: Node) -> tuple[Node | None, Node]:
    """For a key such as where(keep, x, -inf), `keep` and `x`."""
    if is_map(key, "where") and isinstance(key.args[1], Const) != isinstance(key.args[2], Const):
        return key.args[0], key.args[2 if isinstance(key.args[1], Const) else 1]
    return None, key
