"""Who gets the gradient of a maximum or a minimum.

A backward computes its elements anew, and another schedule may round them otherwise, so that none equals the extreme.
Equality is trusted only where rounding cannot differ. Elsewhere a fold finds the position of the extreme itself.
"""

from collections.abc import Sequence
from functools import reduce

from scanfold.dsl import dtypes
from scanfold.dsl.cotangents import Cotangents
from scanfold.dsl.ir import Fold, Index, Map, Merge, Node, State, apply, const, is_map, operands, total, walk, where
from scanfold.dsl.merges import is_float
from scanfold.dsl.terms import Term

_EXACT = ("where", "maximum", "minimum", "abs", "neg", "cast", "to_float16", "to_bfloat16")


def share_among_ties(cotangents: Cotangents, top: State, term: Term) -> None:
    """Evenly, as `torch.amax` does, even over several axes. Among sums or scans, the first gets all."""
    fold, field, axes = top.fold, top.field, [top.fold.axis]
    element, initial, identity = fold.elements[field], fold.initial[field], fold.merge.identity[field]
    while len(fold.elements) == 1 and isinstance(element, State) and element.view == "final":
        if element.fold.merge != fold.merge or element.fold.initial != (identity,) or element.fold.axis in axes:
            break
        axes.insert(0, element.fold.axis)
        element = element.fold.elements[0]
    chosen, starts = (apply("eq", node, top) for node in (element, initial))
    if rounded := [node for node in walk([element, initial]) if may_round_otherwise(node)]:
        greatest = is_map(fold.merge.results[field], "maximum")
        best, first = _first_extreme(element, axes, greatest)
        wins = const(True, "bool") if initial is identity else best > initial if greatest else best < initial
        first = first if initial is identity else first & wins
        reordered = any(isinstance(node, State) for node in rounded)
        chosen, starts = (first, ~wins) if reordered else (chosen | first, starts | ~wins)
    one = const(1, top.dtype)
    count = total("add", where(chosen, one, 0), axes)
    if initial is not identity:
        count += where(starts, one, 0)
    for node, mask, along in ((element, chosen, axes), (initial, starts, [])):
        cotangents.give(node, term * Term(top.dtype, 1, ((count, -1),), (mask,)), top.axes.union(along))


def may_round_otherwise(node: Node) -> bool:
    """A product may be fused into a sum, functions have quicker forms, and folds are reordered."""
    if isinstance(node, Fold) or not is_float(node):
        return False
    if isinstance(node, State):
        merge = node.fold.merge
        return any(_computes(part) for part in walk(merge.results[field] for field in merge.closure([node.field])))
    if is_map(node, "add", "sub"):
        return any(is_map(part, "mul") for part in walk(node.args))
    return _computes(node) and not is_map(node, "mul")


def _computes(node: Node) -> bool:
    return isinstance(node, Map) and is_float(node) and node.primitive not in _EXACT


def _first_extreme(element: Node, axes: Sequence[str], greatest: bool) -> tuple[Node, Node]:
    """The extreme, and a mask that holds at one position of it."""
    (value, at), (other, other_at) = (operands(side, [element.dtype, "int64"]) for side in ("left", "right"))
    takes = (other > value if greatest else other < value) | (apply("eq", other, value) & (other_at < at))
    identity = const(dtypes.limits(element.dtype)[not greatest], element.dtype), const(2**62, "int64")
    merge = Merge("first extreme", (where(takes, other, value), where(takes, other_at, at)), identity, commutative=True)
    masks = []
    for axis in axes:
        element, position = Fold(merge, axis, (element, Index(axis)), identity).states("final")
        masks.append(apply("eq", Index(axis), position))
    return element, reduce(Node.__and__, masks)
