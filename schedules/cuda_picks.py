"""Finds the sums that only pick one position, as a loss picks the logit of its label."""

from scanfold.dsl.ir import Fold, Index, Node, is_const, is_map
from scanfold.schedules.plan import is_sum


def picked_by(fold: Fold) -> tuple[Node, Node] | None:
    """The position and the value, if the fold is the sum of `where(index == position, value, 0)`."""
    element, index = fold.elements[0], Index(fold.axis)
    if not (is_sum(fold) and is_map(element, "where") and is_const(element.args[2], 0)):
        return None
    test, value, _ = element.args
    if not is_map(test, "eq") or index not in test.args:
        return None
    position = test.args[1 - test.args.index(index)]
    return None if fold.axis in position.axes else (position, value)
