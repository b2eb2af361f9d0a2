"""Positive integers are equal if each prime divides them equally often: a product is then a sum, a gcd a minimum."""

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.budget import Budget, OutOfReach
from scanfold.dsl.prover.formulas import by_arithmetic
from scanfold.dsl.prover.questions import UNKNOWN, Answer, Question
from scanfold.dsl.prover.terms import FALSE, NOUGHT, ONE, TRUE, Term


def by_valuations(question: Question, budget: Budget) -> Answer:
    """Only proves. Besides the goal, every division must be shown to be exact."""
    counts: dict[Term, Term] = {ONE: NOUGHT}  # How often one prime divides each term that is a positive integer.
    signs, exact = [], []
    for term in question.terms:
        args = [counts[arg] for arg in term.args if arg in counts]
        if term.op == "variable" and term.sort == "whole" and term in question.positive:
            counts[term] = terms.variable(term.value.name, "whole")
            signs.append(~terms.less(counts[term], NOUGHT))
        elif term.op in ("mul", "gcd", "floordiv") and len(args) == 2:
            a, b = args
            counts[term] = a + b if term.op == "mul" else a - b if term.op == "floordiv" else -terms.maximum(-a, -b)
            if term.op == "floordiv":
                exact.append(~terms.less(a, b))

    def restated(goal: Term, affirmed: bool) -> Term:
        """A condition that does not depend on the prime, or one equation, which then holds for them all."""
        if goal.op == "not":
            return ~restated(goal.args[0], not affirmed)
        if goal.op in ("and", "or"):
            return terms.rebuild(goal, (restated(arg, affirmed) for arg in goal.args))
        if goal.op in ("less", "equal") and NOUGHT in goal.args and counts.keys() & goal.args:
            return TRUE if goal.op == "less" and goal.args[0] is NOUGHT else FALSE
        if affirmed and goal.op == "equal" and counts.keys() >= set(goal.args):
            return terms.equal(*(counts[arg] for arg in goal.args))
        return FALSE if affirmed else TRUE

    goal = restated(question.goal, True)
    if goal.op not in ("truth", "equal"):  # Of two equations, each prime might choose another.
        raise OutOfReach
    answer = by_arithmetic(Question(tuple(signs), terms.all_of([goal, *exact])), budget)
    return UNKNOWN if answer.status == "refuted" else answer
