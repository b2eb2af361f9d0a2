"""Two numbers are equal if they pass the same thresholds, and "passes t" goes through maxima and minima as logic.

That turns max-plus and max-times products and sorting networks, with too many cases to split, into questions of flags.
"""

from collections.abc import Iterable
from functools import cache, reduce

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.budget import Budget, OutOfReach
from scanfold.dsl.prover.formulas import by_arithmetic
from scanfold.dsl.prover.questions import Answer, Question
from scanfold.dsl.prover.terms import NOUGHT, Rational, Term

Summand = tuple[tuple[Term, ...], Rational]  # Factors, and a coefficient.
_MOST_SUMS = 20_000


class _Thresholds:
    def __init__(self, question: Question, budget: Budget) -> None:
        self._budget = budget
        self._thresholds: dict[Term, Term] = {}
        self._passes = cache(self._new_passes)
        self._not_negative = {term for term in question.terms if -1 not in term.signs} | question.positive
        self._not_negative |= {term for term in question.variables if ~terms.less(term, NOUGHT) in question.premises}
        for term in question.terms:
            if term.op in ("add", "mul", "max", "where") and self._not_negative.issuperset(term.args[-2:]):
                self._not_negative.add(term)

    def restated(self, goal: Term) -> Term:
        """Each equation gets a threshold of its own, which is free in the question and so stands for every number."""
        if goal.op in ("and", "or"):
            return terms.rebuild(goal, map(self.restated, goal.args))
        if goal.op != "equal":
            return goal
        whole = all(arg.sort == "whole" for arg in goal.args)
        fresh = terms.variable(f"threshold{len(self._thresholds)}", "whole" if whole else "real")
        threshold = self._thresholds.setdefault(goal, fresh)
        return terms.equal(*(self._passes(self._expanded([((arg,), 1)]), threshold) for arg in goal.args))

    def _expanded(self, summands: Iterable[Summand]) -> tuple[Summand, ...]:
        """The same sum, with no sum, product or number among its factors, in a fixed order."""
        total: dict[tuple[Term, ...], Rational] = {}
        pending = list(summands)
        while pending:
            self._budget.check()
            factors, scale = pending.pop()
            at = next((at for at, term in enumerate(factors) if term.op in ("add", "mul", "number")), None)
            if at is None:
                key = tuple(sorted(factors, key=lambda term: term.rank))
                total[key] = total.get(key, 0) + scale
                continue
            term, rest = factors[at], factors[:at] + factors[at + 1 :]
            if term.op == "add":
                pending += [((*rest, arg), scale) for arg in term.args]
            else:
                pending.append(((*rest, *term.args), scale * term.value if term.op == "number" else scale))
        return tuple(sorted((item for item in total.items() if item[1]), key=lambda item: [t.rank for t in item[0]]))

    def _new_passes(self, total: tuple[Summand, ...], threshold: Term) -> Term:
        if self._passes.cache_info().currsize > _MOST_SUMS:
            raise OutOfReach
        for at, (factors, scale) in enumerate(total):
            for place, term in enumerate(factors):
                rest = factors[:place] + factors[place + 1 :]
                if term.op == "where" or (term.op == "max" and self._not_negative.issuperset(rest)):
                    others = total[:at] + total[at + 1 :]
                    sums = (self._expanded([*others, ((*rest, arg), scale)]) for arg in term.args[-2:])
                    a, b = (self._passes(chosen, threshold) for chosen in sums)
                    return terms.where(term.args[0], a, b) if term.op == "where" else a | b if scale > 0 else a & b
        products = (reduce(terms.multiply, factors, terms.number(scale)) for factors, scale in total)
        return terms.less(threshold, sum(products, NOUGHT))


def by_thresholds(question: Question, budget: Budget) -> Answer:
    return by_arithmetic(Question(question.assuming, _Thresholds(question, budget).restated(question.goal)), budget)
