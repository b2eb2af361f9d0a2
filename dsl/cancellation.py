"""Shows that a cotangent cancels, by multiplying it out through quotients, selections and sums. It needs no sympy."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import Literal

from scanfold.dsl.ir import Const, Node, State, is_map, plain_merge, walk
from scanfold.dsl.merges import is_float

Monomial = frozenset[tuple[Hashable, int]]  # Unknowns, each a node or a sum, with their powers.
Form = dict[Monomial, Fraction]
_MOST_MONOMIALS = 64  # A value with more is taken as an unknown.
_ONE: Form = {frozenset(): Fraction(1)}


def vanishes(node: Node) -> bool:
    """True only if the value is 0 over the reals wherever it is defined."""
    forms: dict[Node, Form] = {}
    for part in walk([node]):
        form = _form(part, forms)
        forms[part] = form if form is not None and len(form) <= _MOST_MONOMIALS else _unknown(part)
    return not forms[node]


def is_total(node: State, primitive: Literal["add", "maximum", "minimum"]) -> bool:
    """Whether a state is a plain reduction of floats, such as `ir.total` makes."""
    if node.view != "final" or not is_float(node):
        return False
    plain = plain_merge(primitive, node.dtype)
    return node.fold.merge.results == plain.results and node.fold.initial == plain.identity


def _form(node: Node, forms: dict[Node, Form]) -> Form | None:
    """A flag is a number, 0 or 1."""
    if isinstance(node, Const):
        return _scaled(_ONE, Fraction(node.value)) if math.isfinite(node.value) else None
    args = [forms[arg] for arg in node.args]
    if node.dtype == "bool" and is_map(node, "not"):
        return _complement(args[0])
    if node.dtype == "bool" and is_map(node, "and", "or"):
        return _product(*args) if is_map(node, "and") else _complement(_product(*map(_complement, args)))
    if not is_float(node):
        return None
    if isinstance(node, State) and is_total(node, "add"):
        return _summed(forms[node.fold.elements[0]], node.fold.axis)
    if is_map(node, "add", "sub"):
        return _sum([args[0], _scaled(args[1], 1 if is_map(node, "add") else -1)])
    if is_map(node, "neg"):
        return _scaled(args[0], -1)
    if is_map(node, "mul"):
        return _product(*args)
    if is_map(node, "div"):
        return _product(args[0], _inverse(args[1]) or _unknown(node.args[1], -1))
    if is_map(node, "cast") and is_float(node.args[0]):
        return args[0]
    if is_map(node, "where") and not any(isinstance(arg, Const) and math.isnan(arg.value) for arg in node.args):
        return _sum([_product(args[0], args[1]), _product(_complement(args[0]), args[2])])
    return None


def _unknown(name: Hashable, power: int = 1) -> Form:
    return {frozenset({(name, power)}): Fraction(1)}


def _scaled(form: Form, scale: Fraction | int) -> Form:
    return {monomial: coefficient * scale for monomial, coefficient in form.items() if scale}


def _complement(flag: Form) -> Form:
    return _sum([_ONE, _scaled(flag, -1)])


def _sum(forms: Iterable[Form]) -> Form:
    found: Form = defaultdict(Fraction)
    for form in forms:
        for monomial, coefficient in form.items():
            found[monomial] += coefficient
    return {monomial: coefficient for monomial, coefficient in found.items() if coefficient}


def _is_flag(name: Hashable) -> bool:
    return isinstance(name, Node) and name.dtype == "bool"


def _product(first: Form, second: Form) -> Form:
    def times(left: Monomial, right: Monomial) -> Monomial:
        powers = dict(left)
        for name, power in right:
            powers[name] = 1 if _is_flag(name) else powers.get(name, 0) + power
        return frozenset(pair for pair in powers.items() if pair[1])

    return _sum({times(left, right): a * b} for left, a in first.items() for right, b in second.items())


def _inverse(form: Form) -> Form | None:
    if len(form) != 1 or any(_is_flag(name) for monomial in form for name, _ in monomial):
        return None
    return {frozenset((name, -power) for name, power in monomial): 1 / value for monomial, value in form.items()}


def _axes(name: Hashable) -> frozenset[str]:
    if isinstance(name, Node):
        return name.axes
    assert isinstance(name, tuple)
    axis, monomial = name
    return frozenset[str]().union(*(_axes(inner) for inner, _ in monomial)) - {axis}


def _summed(form: Form, axis: str) -> Form:
    """What is constant along the axis goes outside; the sum of the rest is an unknown."""
    parts = []
    for monomial, coefficient in form.items():
        inside = frozenset(pair for pair in monomial if axis in _axes(pair[0]))
        parts.append(_product({monomial - inside: coefficient}, _unknown((axis, inside))))
    return _sum(parts)
