"""Splits a summand that depends on earlier totals into moments, which do not, times coefficients that do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from scanfold.dsl.ir import Const, Node, Operand, apply, cast, const, is_const, is_map, substitute, walk, where
from scanfold.dsl.lemmas import Lemma
from scanfold.dsl.linear_forms import OutsideFamily, dependents, domain, is_widening, linear_form, plus
from scanfold.dsl.linear_forms import with_zeros_folded as substituted
from scanfold.dsl.one_pass_merges import Moment, Moments, Pivot
from scanfold.dsl.reference import function_of

# A summand is written over operands of these sides. The late ones are known only after a pass.
VARYING = frozenset({"key", "data"})
LATE = frozenset({"pivot", "total"})
_MOST_TERMS = 32
_HIGHEST_POWER = 8
_LARGEST_EXPONENT = 8  # A coefficient above exp of this could bring back terms that underflowed.
# How far the terms of a polynomial, added in float64, may cancel for a result of each type.
_MOST_CANCELLATION = {"float32": 2.0**24, "float64": 2.0**10}


@dataclass(frozen=True)
class Term:
    coefficient: Node
    moment: Moment


@dataclass(frozen=True)
class Expansion:
    """The sum of `summand` is that of each term's coefficient times its moment about `pivot`.

    extreme:  the operand that stands for the extreme of the user's key. The pivot's is `scale` times that.
    doubts:   where one holds, the floats may differ by more than rounding.
    cancels:  whether the terms are of mixed signs by nature.
    """

    summand: Node
    extreme: Node
    scale: Node
    pivot: Pivot
    terms: tuple[Term, ...]
    doubts: tuple[Node, ...]
    cancels: bool

    def total(self, coefficients: Sequence[Node], sums: Sequence[Node]) -> tuple[Node, list[Node]]:
        """The sum from its moments, and the doubts about it."""
        parts = [coefficient * value for coefficient, value in zip(coefficients, sums, strict=True)]
        whole = reduce(Node.__add__, parts)
        result = cast(whole, self.summand.dtype)
        doubts = [] if result in sums else [~(apply("abs", result) < float("inf"))]
        if self.cancels:
            sizes = reduce(Node.__add__, (apply("abs", part) for part in parts))
            doubts.append(sizes > _MOST_CANCELLATION[result.dtype] * apply("abs", whole))
        return result, doubts

    @property
    def lemma(self) -> Lemma:
        """An element, merged with an empty state at the extreme, gives the summand."""
        state = Moments.closing(self.pivot, [term.moment for term in self.terms])
        top = self.extreme * self.scale
        merged = state.merge((top, *state.merge.identity[1:]), state.elements)
        coefficients = [term.coefficient for term in self.terms]
        derived, _ = self.total(coefficients, [merged[state.field(term.moment)] for term in self.terms])
        bounded = self.pivot.key <= top if self.pivot.primitive == "maximum" else self.pivot.key >= top
        return Lemma(apply("eq", derived, self.summand), (bounded, *domain([self.summand, *coefficients])))


def _sides(node: Node) -> set[str]:
    return {part.side for part in walk([node]) if isinstance(part, Operand)}


def expand(summand: Node, pivot: Pivot, extreme: Node) -> Expansion | None:
    """None where the summand has no such form, or none that is safe in floats.

    Where the summand does not mention `extreme`, the pivot is the compiler's own, as for a variance.
    """
    polynomial = extreme not in walk([summand])
    reader = _Reader(pivot, extreme, "float64" if polynomial else summand.dtype)
    try:
        terms = reader.read(summand)
        # With no exp to weigh them down, keys far from the pivot cancel its offset, as in x = (x - m) + m.
        cancels = polynomial or (reader.shifted and all(term.moment.rate is None for term in terms))
        if cancels and reader.dtype != "float64":
            reader = _Reader(pivot, extreme, "float64")
            terms = reader.read(summand)
    except OutsideFamily:
        return None
    rates = {term.moment.rate for term in terms}
    powers = [term.moment.power for term in terms]
    if pivot.divides:
        fit = min(powers, default=0) > 0
    elif polynomial:  # An odd moment may well be 0, and then cancellation cannot be told from the truth.
        fit = rates == {None} and max(powers) > 0 and max(powers) % 2 == 0
    else:
        fit = bool(terms) and max(powers) <= 1 and (None not in rates or (rates == {None} and max(powers) == 1))
    if not fit:
        return None
    one = const(1, pivot.key.dtype)
    expansion = Expansion(summand, extreme, one, pivot, tuple(terms), tuple(reader.doubts), cancels)
    if any(rate is not None and _sides(rate) for rate in rates):
        return _with_rate_in_key(expansion)
    sign = 1 if pivot.primitive == "maximum" else -1
    return expansion if all(rate is None or sign * function_of([rate], [])()[0] > 0 for rate in rates) else None


def _with_rate_in_key(expansion: Expansion) -> Expansion | None:
    """A merge cannot read a run-time rate, so the key takes it in. In float64, that rounds away nothing of z."""
    rate, *others = {term.moment.rate for term in expansion.terms}
    if others or rate is None or _sides(rate) & LATE or expansion.pivot.key.dtype != "float32":
        return None
    scale, one = cast(rate, "float64"), const(1, expansion.summand.dtype)
    terms = tuple(
        Term(term.coefficient / rate if term.moment.power else term.coefficient, replace(term.moment, rate=one))
        for term in expansion.terms
    )
    decays = rate > 0 if expansion.pivot.primitive == "maximum" else rate < 0
    pivot = Pivot(expansion.pivot.key * scale, "maximum")
    return replace(expansion, scale=scale, pivot=pivot, terms=terms, doubts=(*expansion.doubts, ~decays))


class _Reader:
    """Turns nodes into sums of terms, in `dtype`."""

    def __init__(self, pivot: Pivot, extreme: Node, dtype: str) -> None:
        self.pivot, self.extreme, self.dtype = pivot, cast(extreme, dtype) if dtype == "float64" else extreme, dtype
        self.one = const(1, dtype)
        self.base = pivot.key.args[0] if pivot.divides else pivot.key
        self.sign = where(self.base < 0, -self.one, 1)
        self.doubts: list[Node] = []
        self.shifted = False  # Whether a key was measured from the pivot where the user did not measure it so.
        self.known: dict[Node, list[Term]] = {}

    def read(self, summand: Node) -> list[Term]:
        leaves = [node for node in walk([summand]) if isinstance(node, Operand)]
        self.varying = dependents([summand], {leaf for leaf in leaves if leaf.side in VARYING})
        late = dependents([summand], {leaf for leaf in leaves if leaf.side in LATE})
        for node in late:
            if node in self.varying:
                self.known[node] = terms = self._collected(self._centred(node) or list(self._mixed(node)))
                if len(terms) > _MOST_TERMS or any(term.moment.power > _HIGHEST_POWER for term in terms):
                    raise OutsideFamily(node)
        return self._terms(summand)

    def _plain(self, coefficient: Node, power: int = 0, rate: Node | None = None) -> Term:
        return Term(cast(coefficient, self.dtype), Moment(self.one, power, rate))

    def _terms(self, node: Node) -> list[Term]:
        if node in self.known:
            return self.known[node]
        if node not in self.varying:
            return [] if is_const(node, 0) else [self._plain(node)]
        if self.pivot.divides and node in (self.base, self.pivot.key):
            return [Term(cast(self.extreme, self.dtype), Moment(self.sign if node is self.base else self.one, 1))]
        return [Term(self.one, Moment(cast(node, self.dtype)))]

    def _centred(self, node: Node) -> list[Term]:
        """A node that is affine in the key is slope * z, and its value at the extreme. Otherwise no terms."""
        key = Operand("key", 0, self.extreme.dtype)  # The slope is as precise as the offset that it may cancel.
        try:
            form = {} if self.pivot.divides else linear_form(substitute([node], {self.base: key})[0], {key})
        except OutsideFamily:
            return []
        if key not in form or any(_sides(part) & VARYING for part in form.values()):
            return []
        offset = substituted(node, {self.base: self.extreme})
        if is_const(offset, 0):
            return [self._plain(form[key], 1)]
        self.shifted |= self.known.keys().isdisjoint(node.args)
        return [self._plain(form[key], 1), self._plain(offset)]

    def _mixed(self, node: Node) -> Iterator[Term]:
        if not node.dtype.startswith("float"):
            raise OutsideFamily(node)
        *firsts, last = (self._terms(arg) for arg in node.args[is_map(node, "where") :])
        only = last[0] if len(last) == 1 else None
        if is_map(node, "add", "sub", "neg") or is_widening(node):
            yield from (term for terms in firsts for term in terms)
            yield from (Term(-t.coefficient, t.moment) if is_map(node, "sub", "neg") else t for t in last)
        elif is_map(node, "mul"):
            yield from (self._product(left, right) for left in firsts[0] for right in last)
        elif is_map(node, "div") and only and only.moment == Moment(only.moment.data):
            for term in firsts[0]:
                data = term.moment.data / only.moment.data
                yield Term(term.coefficient / only.coefficient, replace(term.moment, data=data))
        elif is_map(node, "where") and not _sides(flag := node.args[0]) & LATE:
            yield from (_with_data(term, where(flag, term.moment.data, 0)) for term in firsts[0])
            yield from (_with_data(term, where(flag, 0, term.moment.data)) for term in last)
        elif is_map(node, "exp", "exp2") and not self.pivot.divides:
            yield self._exponential(node, last, None if is_map(node, "exp") else 2)
        elif is_map(node, "pow") and isinstance(fixed := node.args[0], Const) and not self.pivot.divides:
            yield self._exponential(node, last, fixed.value)
        elif is_map(node, "log") and only and (rate := only.moment.rate) and only.moment == Moment(self.one, 0, rate):
            yield self._plain(rate, 1)
            yield from [] if only.coefficient is self.one else [self._plain(apply("log", only.coefficient))]
        elif is_map(node, "abs") and self.pivot.divides and only and only.moment.data in (self.one, self.sign):
            yield self._plain(apply("abs", only.coefficient), only.moment.power)
        else:
            raise OutsideFamily(node)

    def _product(self, left: Term, right: Term) -> Term:
        a, b = left.moment, right.moment
        rate = plus(a.rate, b.rate) if a.rate and b.rate else a.rate or b.rate
        data = self.one if a.data is b.data is self.sign else a.data * b.data
        return Term(left.coefficient * right.coefficient, Moment(data, a.power + b.power, rate))

    def _exponential(self, node: Node, exponent: Sequence[Term], base: float | None) -> Term:
        """`base` is None for e."""
        parts = {term.moment: term.coefficient for term in exponent}
        slope, offset = parts.pop(Moment(self.one, 1), None), parts.pop(Moment(self.one), None)
        if parts or slope is None or not (base is None or 0 < base < math.inf):
            raise OutsideFamily(node)
        scale = self.one if base is None else apply("log", const(base, self.dtype))
        if offset is not None:
            self.doubts.append(offset * scale > _LARGEST_EXPONENT)
        return self._plain(self.one if offset is None else node.rebuild([*node.args[:-1], offset]), 0, slope * scale)

    @staticmethod
    def _collected(terms: Sequence[Term]) -> list[Term]:
        sums: dict[Moment, Node] = {}
        for term in terms:
            sums[term.moment] = sums[term.moment] + term.coefficient if term.moment in sums else term.coefficient
        return [Term(coefficient, moment) for moment, coefficient in sums.items()]


def _with_data(term: Term, data: Node) -> Term:
    return Term(term.coefficient, replace(term.moment, data=data))
