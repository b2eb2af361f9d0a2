"""Two numbers are equal if they pass the same thresholds, and "passes t" goes through maxima and minima as logic.

That turns max-plus products and sorting networks, whose cases are too many to split, into easy questions of flags.
"""

from functools import cache, reduce

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.budget import Budget, OutOfReach
from scanfold.dsl.prover.formulas import by_arithmetic
from scanfold.dsl.prover.questions import Answer, Question
from scanfold.dsl.prover.terms import NOUGHT, ONE, Rational, Term

Sum = tuple[tuple[Term, Rational], ...]  # Coefficients of terms that are not sums themselves, in a fixed order.
_MOST_SUMS = 20_000


def _collected(parts: list[tuple[Term, Rational]]) -> Sum:
    total: dict[Term, Rational] = {}
    while parts:
        term, scale = parts.pop()
        if term.op == "add":
            parts += [(arg, scale) for arg in term.args]
        elif term.op == "mul" and term.args[1].op == "number":
            parts.append((term.args[0], scale * term.args[1].value))
        elif term.op == "number":
            total[ONE] = total.get(ONE, 0) + scale * term.value
        else:
            total[term] = total.get(term, 0) + scale
        if len(parts) > _MOST_SUMS:
            raise OutOfReach
    return tuple(sorted(((term, scale) for term, scale in total.items() if scale), key=lambda part: part[0].rank))


def by_thresholds(question: Question, budget: Budget) -> Answer:
    @cache
    def passes(total: Sum, threshold: Term) -> Term:
        budget.check()
        if passes.cache_info().currsize > _MOST_SUMS:
            raise OutOfReach
        for at, (term, scale) in enumerate(total):
            if term.op in ("max", "where"):
                rest = [*total[:at], *total[at + 1 :]]
                a, b = (passes(_collected([*rest, (arg, scale)]), threshold) for arg in term.args[-2:])
                return terms.where(term.args[0], a, b) if term.op == "where" else a | b if scale > 0 else a & b
        return terms.less(threshold, reduce(terms.add, (term * terms.number(scale) for term, scale in total), NOUGHT))

    def restated(goal: Term) -> Term:
        """Each equation gets a threshold of its own, which is free in the question and so stands for every number."""
        if goal.op in ("and", "or"):
            return terms.rebuild(goal, map(restated, goal.args))
        if goal.op != "equal":
            return goal
        whole = all(arg.sort == "whole" for arg in goal.args)
        threshold = terms.variable(
            f"threshold{thresholds.setdefault(goal, len(thresholds))}", "whole" if whole else "real"
        )
        return terms.equal(*(passes(_collected([(arg, 1)]), threshold) for arg in goal.args))

    thresholds: dict[Term, int] = {}
    return by_arithmetic(Question(question.assuming, restated(question.goal)), budget)
