"""Proves by algebra: splits lazily on the conditions that a goal meets, and compares normal forms in each case."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, count

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.atoms import Algebra, Atom, RingIsFull, Stale
from scanfold.dsl.prover.budget import Budget, OutOfTime
from scanfold.dsl.prover.exact import Point
from scanfold.dsl.prover.feasibility import Feasibility
from scanfold.dsl.prover.points import Sampler
from scanfold.dsl.prover.questions import LATE, PROVED, UNKNOWN, Answer, Question
from scanfold.dsl.prover.ratios import Poly, Ratio, generators_in
from scanfold.dsl.prover.terms import ANY_SIGN, NEGATIVE, POSITIVE, ZERO, Signs, Term, signs_of_product

_MOST_EARLY_ALTERNATIVES = 3


@dataclass
class _Case:
    """The signs of some monic polynomials, and the values of some flags. `ties` solves those that are 0."""

    facts: dict[Poly, Signs] = field(default_factory=dict)
    flags: dict[Term, bool] = field(default_factory=dict)
    ties: dict[int, Poly] = field(default_factory=dict)

    def copy(self) -> _Case:
        return _Case(dict(self.facts), dict(self.flags), dict(self.ties))


class _Search:
    """Evaluation follows one side of each split, and leaves the other in `_pending`."""

    def __init__(self, question: Question, size: int, budget: Budget) -> None:
        self._question, self._budget = question, budget
        self._algebra = Algebra(size, budget)
        self._feasibility = Feasibility(self._algebra, budget, patience=budget.left / 10)
        self._case, self._pending = _Case(), [_Case()]
        self._complete = True
        self._values: dict[Term, Ratio] = {}
        self._truths: dict[Term, bool] = {}

    @property
    def hurried(self) -> bool:
        """Whether z3 was cut short, so that a fresh search with more time may find fewer cases."""
        return self._feasibility.hurried

    def run(self) -> Answer:
        premises = self._question.premises
        early = [part for part in premises if (~part if part.op == "not" else part).op in ("less", "equal")]
        if len(premises) - len(early) <= _MOST_EARLY_ALTERNATIVES:
            early += premises
        # Premises with many cases of their own are opened only where the goal fails without them.
        claim = terms.any_of([*(~part for part in early), self._question.goal, *(~part for part in premises)])
        while self._pending:
            self._case = self._pending.pop()
            try:
                point = None if self._holds(claim) else self._counterexample()
            except OutOfTime:
                self._pending.append(self._case)
                raise
            if point is not None:
                return Answer("refuted", point)
        return PROVED if self._complete else LATE if self.hurried else UNKNOWN

    def _counterexample(self) -> Point | None:
        """For a case in which the claim fails. With none, the case is dropped if it cannot occur, or split further."""
        example = self._feasibility.example(self._case.facts)
        if example is None:
            return None
        near: Point = {**example, **self._case.flags}
        point = near if self._question.fails_at(near) else self._sampler.search(4, self._budget, near)
        if point is None:
            self._complete &= self._separate_ties()
        return point

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._question)

    def _holds(self, claim: Term) -> bool:
        while True:
            self._solve_ties()
            self._values, self._truths = {}, {}
            try:
                return self._truth(claim)
            except Stale:
                self._budget.check()

    def _separate_ties(self) -> bool:
        """Splits a weak inequality of a failed case, which may hide a tie. False if there is none left."""
        facts = self._case.facts
        weak = next((poly for poly, signs in facts.items() if 0 in signs and len(signs) > 1), None)
        if weak is None:
            return False
        for signs in (ZERO, facts[weak] - ZERO):
            if self._feasibility.plausible(facts, weak, signs):
                self._pending.append(self._case.copy())
                self._pending[-1].facts[weak] = signs
        return True

    def _solve_ties(self) -> bool:
        """Solves each polynomial that is 0 for a variable, where it can. True if that is news."""
        algebra, ties = self._algebra, self._case.ties
        before = len(ties)
        for poly in self._zeros():
            for index, value in ties.items():
                poly = algebra.substitute(poly, index, value)
            for index in generators_in(poly):
                slope = poly.coeff_wrt(index, 1)
                if algebra.atoms[index].variable and poly.degree(index) == 1 and slope.is_ground:
                    value = algebra.ring.gens[index] - poly.quo_ground(slope.LC)
                    ties.update({other: algebra.substitute(old, index, value) for other, old in ties.items()})
                    ties[index] = value
                    break
        return len(ties) > before

    def _zeros(self) -> list[Poly]:
        return [poly for poly, signs in self._case.facts.items() if signs == ZERO]

    def _evident_signs(self, poly: Poly) -> Signs:
        """What the signs of its atoms and coefficients show."""
        total = ZERO
        for monomial, coefficient in poly.items():
            signs = POSITIVE if coefficient.numerator > 0 else NEGATIVE
            for index in compress(count(), monomial):
                of_atom = self._signs_of_atom(index)
                signs = signs_of_product(signs, of_atom if monomial[index] % 2 else frozenset(map(abs, of_atom)))
            total = terms.signs_of_sum(total, signs)
            if total == ANY_SIGN:
                break
        return total

    def _signs_of_atom(self, index: int) -> Signs:
        atom = self._algebra.atoms[index]
        if atom.op == "exp":
            return POSITIVE
        if atom.op == "root" and self._evident_signs(atom.args[0].top) == POSITIVE:
            return POSITIVE
        signs = (
            atom.variable.signs if atom.variable else ANY_SIGN - NEGATIVE if atom.op in ("root", "gcd") else ANY_SIGN
        )
        return self._case.facts.get(self._algebra.ring.gens[index], signs)

    def _vanishes(self, monomial: tuple[int, ...]) -> bool:
        return any(self._decide(self._algebra.ring.gens[index], ZERO) for index in compress(count(), monomial))

    def _decide(self, poly: Poly, wanted: Signs) -> bool:
        """Whether a monic polynomial has one of the signs `wanted`, splitting the case if it may or may not."""
        facts, evident = self._case.facts, self._evident_signs(poly)
        known = facts.get(poly, ANY_SIGN) & evident
        if 0 in known and len(evident) == 2 and known & wanted and known - wanted and not poly.is_linear:
            return (ZERO if all(map(self._vanishes, poly)) else evident - ZERO) <= wanted  # Its terms cannot cancel.
        if known <= wanted or not known & wanted:
            if known != ZERO or facts.get(poly) == ZERO:
                return known <= wanted
            chosen = known
        else:
            chosen, other = sorted((known & wanted, known - wanted), key=lambda signs: 0 in signs)
            if not self._feasibility.plausible(facts, poly, chosen):
                chosen = other
            elif self._feasibility.plausible(facts, poly, other):
                self._pending.append(self._case.copy())
                self._pending[-1].facts[poly] = other
        facts[poly] = chosen
        if chosen == ZERO and self._solve_ties():
            raise Stale
        return chosen <= wanted

    def has_sign(self, x: Ratio, signs: Signs) -> bool:
        algebra = self._algebra
        x = algebra.lowest(x)
        if not x.top:
            return 0 in signs
        if signs == ZERO:
            unsolved = [poly for poly in self._zeros() if not poly.is_linear]
            if unsolved and len(x.top) < 200 and not x.top.rem(unsolved):
                return True
            return any(self._decide(factor, ZERO) for factor, _ in algebra.factors(x.top))
        sign, rest = terms.sign_of(x.top.LC), x.top.monic()
        for factor, power in x.bottom:
            if power % 2 and self._decide(factor, NEGATIVE):
                sign = -sign
        positive = [
            power * (self._signs_of_atom(i) == POSITIVE) if power else 0 for i, power in enumerate(rest.tail_degrees())
        ]
        rest = rest.quo_term((tuple(positive), rest.LC))
        return self._decide(rest, signs_of_product(signs, frozenset({sign})))

    def _truth(self, term: Term) -> bool:
        if term not in self._truths:
            self._truths[term] = self._new_truth(term)
        return self._truths[term]

    def _new_truth(self, term: Term) -> bool:
        match term.op:
            case "truth":
                return bool(term.value)
            case "variable":
                if term not in self._case.flags:
                    self._pending.append(self._case.copy())
                    self._pending[-1].flags[term], self._case.flags[term] = True, False
                return self._case.flags[term]
            case "not":
                return not self._truth(term.args[0])
            case "and":
                return all(map(self._truth, term.args))
            case "or":
                return any(map(self._truth, term.args))
            case "where":
                return self._truth(term.args[1 if self._truth(term.args[0]) else 2])
        difference = self._algebra.subtract(*map(self._value, term.args))
        return self.has_sign(difference, NEGATIVE if term.op == "less" else ZERO)

    def _value(self, term: Term) -> Ratio:
        if term not in self._values:
            if term.op == "where":
                self._values[term] = self._value(term.args[1 if self._truth(term.args[0]) else 2])
            else:
                self._values[term] = self._new_value(term, *map(self._value, term.args))
        return self._values[term]

    def _new_value(self, term: Term, *args: Ratio) -> Ratio:
        algebra = self._algebra
        if term.op == "number":
            return algebra.constant(term.value)
        if term.op == "variable":
            index = algebra.index(Atom("variable", whole=term.sort == "whole", variable=term))
            return Ratio(self._case.ties.get(index, algebra.ring.gens[index]))
        a, b, zero = args[0], args[-1], Ratio(algebra.ring.zero)
        match term.op:
            case "add":
                return algebra.add(a, b)
            case "mul":
                return algebra.multiply(a, b)
            case "max":
                return b if self.has_sign(algebra.subtract(a, b), NEGATIVE) else a
            case "inverse":
                return zero if self.has_sign(a, ZERO) else algebra.invert(a)
            case "exp":
                return algebra.exp(a, self)
            case "log":
                return algebra.log(a, self) if self.has_sign(a, POSITIVE) else zero
            case "sqrt":
                return zero if self.has_sign(a, NEGATIVE) else algebra.sqrt(a, self)
            case "cos" | "sin":
                return algebra.rotation(a)[term.op == "sin"]
            case "floordiv":
                return zero if self.has_sign(b, ZERO) else self._floor(a, b)
            case "mod":
                return algebra.subtract(a, algebra.multiply(b, self._floor(a, b)))
            case "gcd":
                return algebra.gcd(a, b, self)
            case "shl":
                exponent = algebra.multiply(b, algebra.log(algebra.constant(2), self))
                return zero if self.has_sign(b, NEGATIVE) else algebra.multiply(a, algebra.exp(exponent, self))
        return algebra.atom(Atom(term.op, tuple(map(algebra.lowest, args)), whole=term.sort == "whole"))

    def _floor(self, a: Ratio, b: Ratio) -> Ratio:
        """0 where the facts keep the quotient in [0, 1), as they do for a value that cannot overflow."""
        algebra = self._algebra
        x = algebra.multiply(a, algebra.invert(b))
        if not x.bottom and not x.top.is_ground:
            outside = [(x.top - 1, ZERO | POSITIVE), (x.top, NEGATIVE)]
            if not any(self._feasibility.possible(self._case.facts | {poly: signs}) for poly, signs in outside):
                return Ratio(algebra.ring.zero)
        return algebra.floor(x)


class Cases:
    """The method for one question. Called again after `OutOfTime`, it goes on with the cases that are left."""

    def __init__(self) -> None:
        self._budget, self._size = Budget(0), 0
        self._search: _Search | None = None

    def __call__(self, question: Question, budget: Budget) -> Answer:
        self._budget.renew(budget.left)
        spare = 0 if all(term.op in terms.PIECEWISE_RATIONAL for term in question.terms) else 16
        self._size = self._size or 8 * ((len(question.variables) + spare) // 8 + 1)
        while True:
            if self._search is None or self._search.hurried:
                self._search = _Search(question, self._size, self._budget)
            try:
                answer = self._search.run()
            except RingIsFull:
                self._search, self._size = None, 2 * self._size
            else:
                self._search = None
                return answer


def by_cases(question: Question, budget: Budget) -> Answer:
    return Cases()(question, budget)
