"""Reads an elementwise expression as a linear form. Its coefficients are made of the expression's own nodes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from typing import Literal

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Const, Map, Node, apply, cast, const, is_const, is_map, walk

Extreme = Literal["maximum", "minimum"]
EXTREMES: tuple[Extreme, ...] = ("maximum", "minimum")
Form = dict[Node | None, Node]  # Each variable's coefficient, and under None the rest. What is absent is left out.


class OutsideFamily(Exception):
    """An expression lacks the form that was tried. `node` is where it leaves it."""

    def __init__(self, node: Node) -> None:
        self.node = node


def dependents(roots: Iterable[Node], variables: Collection[Node]) -> dict[Node, None]:
    """The variables and the nodes that are computed from them, each after its arguments."""
    found: dict[Node, None] = {}
    for node in walk(roots, variables.__contains__):
        if node in variables or any(arg in found for arg in node.args):
            found[node] = None
    return found


def plus(a: Node, b: Node) -> Node:
    """A sum in which whole constants are added at once, so that (1 - 1) * x is seen to be no term."""
    if all(isinstance(node, Const) and float(node.value).is_integer() for node in (a, b)):
        return const(sum(node.value for node in (a, b) if isinstance(node, Const)), dtypes.promote(a.dtype, b.dtype))
    return a + b


def combined(forms: Sequence[Form], add: Callable[[Node, Node], Node]) -> Form:
    keys = dict.fromkeys(key for form in forms for key in form)
    return {key: reduce(add, [form[key] for form in forms if key in form]) for key in keys}


def is_widening(node: Node) -> bool:
    """Whether a node is a cast that changes no value, rounding apart."""
    return is_map(node, "cast") and dtypes.kind(node.dtype) == "float" and node.args[0].dtype != "bool"


def linear_form(root: Node, variables: Collection[Node]) -> Form:
    """`root` as the sum of each variable times its coefficient, and a rest. Raises `OutsideFamily`."""
    forms: dict[Node, Form] = {}

    def form_of(node: Node) -> Form:
        return forms[node] if node in forms else {} if is_const(node, 0) else {None: node}

    for node in dependents([root], variables):
        inside = [arg in forms for arg in node.args]
        if node in variables:
            form: Form = {node: const(1, node.dtype)}
        elif is_map(node, "add", "sub", "neg"):
            *firsts, last = (form_of(arg) for arg in node.args)
            form = combined([*firsts, last if is_map(node, "add") else {key: -last[key] for key in last}], plus)
        elif (is_map(node, "mul") and not all(inside)) or (is_map(node, "div") and not inside[1]):
            at = inside.index(True)
            terms = forms[node.args[at]].items()
            form = {key: node.rebuild([*node.args[:at], term, *node.args[at + 1 :]]) for key, term in terms}
        elif is_map(node, "shl") and isinstance(by := node.args[1], Const) and 0 <= by.value < 63:
            form = {key: term * 2 ** int(by.value) for key, term in forms[node.args[0]].items()}
        elif is_widening(node):
            form = {key: cast(term, node.dtype) for key, term in forms[node.args[0]].items()}
        else:
            raise OutsideFamily(node)
        forms[node] = {key: term for key, term in form.items() if not is_const(term, 0)}
    return form_of(root)


def with_zeros_folded(root: Node, given: dict[Node, Node]) -> Node:
    """`root` after a substitution, without the terms that it makes 0 where the values involved are finite."""
    changed = dependents([root], given)
    done = dict(given)
    for node in changed:
        if node not in given:
            done[node] = _fold_zero(node.rebuild([done.get(arg, arg) for arg in node.args]))
    return done.get(root, root)


def _fold_zero(node: Node) -> Node:
    if not isinstance(node, Map):
        return node
    first, last = node.args[0], node.args[-1]
    if node.primitive in ("add", "sub") and is_const(last, 0):
        return first
    if node.primitive in ("add", "sub") and is_const(first, 0):
        return last if node.primitive == "add" else -last
    vanishes = (node.primitive == "mul" and is_const(last, 0)) or (node.primitive == "sub" and first is last)
    return const(0, node.dtype) if vanishes or (node.primitive == "mul" and is_const(first, 0)) else node


def domain(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The conditions under which each division, logarithm and root is defined."""
    conditions = []
    for node in walk(roots):
        if is_map(node, "div"):
            conditions.append(apply("ne", node.args[1], 0))
        elif is_map(node, "log", "rsqrt", "sqrt"):
            conditions.append(node.args[0] >= 0 if is_map(node, "sqrt") else node.args[0] > 0)
    return tuple(dict.fromkeys(conditions))


def all_equal(lefts: Sequence[Node], rights: Sequence[Node]) -> Node:
    return reduce(Node.__and__, (apply("eq", *pair) for pair in zip(lefts, rights, strict=True)))
