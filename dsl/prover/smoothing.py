"""Removes choices that make no difference, such as the shift by a maximum in a stable log(exp(a) + exp(b)).

Each would double the cases of every merge that it is part of.
"""

from collections.abc import Sequence
from contextlib import suppress

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.budget import Budget, OutOfReach, OutOfTime
from scanfold.dsl.prover.cases import by_cases
from scanfold.dsl.prover.exact import Evaluation
from scanfold.dsl.prover.questions import PROVED, Question
from scanfold.dsl.prover.terms import Term, subterms

_MOST_CHOICES = 6


def smoothed(roots: Sequence[Term], budget: Budget) -> list[Term]:
    """Terms that are proved equal to these everywhere."""
    with suppress(OutOfReach, OutOfTime, RecursionError):
        roots = _unscaled(roots, budget.part(budget.left / 2))
    if not any(term.op == "log" for term in subterms(roots)):
        return list(roots)
    value = Evaluation({variable: at + 1 for at, variable in enumerate(terms.variables_of(roots))})
    done: dict[Term, Term] = {}
    for term in subterms(roots):
        done[term] = terms.rebuild(term, (done[arg] for arg in term.args))
        if term.op in ("add", "where") and term.sort == "real" and budget.left > 0:
            with suppress(OutOfReach, OutOfTime, RecursionError):
                done[term] = _smoothed(done[term], value, budget.part(0.1))
    return [done[root] for root in roots]


def _unscaled(roots: Sequence[Term], budget: Budget) -> Sequence[Term]:
    """Tries 1 for each scale of the form where(..., max(...), 1), which complex division and modulus have."""
    scales = (term for term in subterms(roots) if term.op == "where" and term.args[1].op == "max")
    plain = terms.replaced(roots, {scale: terms.ONE for scale in scales if scale.args[2] is terms.ONE})
    changed = (Question((), terms.equal(*pair)) for pair in zip(roots, plain, strict=True) if pair[0] is not pair[1])
    return plain if all(by_cases(question, budget) is PROVED for question in changed) else roots


def _smoothed(term: Term, value: Evaluation, budget: Budget) -> Term:
    """Tries the choices that are made at one point."""
    ops = [part.op for part in subterms([term])]
    if "log" not in ops or not 0 < ops.count("max") + ops.count("where") <= _MOST_CHOICES:
        return term
    chosen: dict[Term, Term] = {}
    for part in subterms([term]):
        args = [chosen[arg] for arg in part.args]
        if part.op in ("max", "where"):
            first = value(part.args[0] if part.op == "where" else terms.less(part.args[1], part.args[0]))
            chosen[part] = args[-2 if first else -1]
        else:
            chosen[part] = terms.rebuild(part, args)
    question = Question((), terms.equal(term, chosen[term]))
    elsewhere = {variable: -at for at, variable in enumerate(question.variables)}
    return chosen[term] if not question.fails_at(elsewhere) and by_cases(question, budget) is PROVED else term
