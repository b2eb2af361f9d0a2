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
_SMOOTH = frozenset({"log", "sqrt"})  # The functions that people add choices to, for the sake of floats.


def smoothed(roots: Sequence[Term], budget: Budget) -> list[Term]:
    """Terms that are proved equal to these everywhere."""
    if any(term.op in _SMOOTH for term in subterms(roots)):
        value = Evaluation({variable: at + 1 for at, variable in enumerate(terms.variables_of(roots))})
        done: dict[Term, Term] = {}
        for term in subterms(roots):
            rebuilt = done[term] = terms.rebuild(term, (done[arg] for arg in term.args))
            if term.op in ("add", "where") and term.sort == "real" and budget.left > 0 and _has_few_choices(rebuilt):
                with suppress(OutOfReach):
                    done[term] = _if_equal(rebuilt, _as_chosen(_unscaled(rebuilt), value), budget.part(0.2))
        roots = [done[root] for root in roots]
    return [_if_equal(root, _unscaled(root), budget) for root in roots]


def _has_few_choices(term: Term) -> bool:
    ops = [part.op for part in subterms([term])]
    return bool(_SMOOTH.intersection(ops)) and 0 < ops.count("max") + ops.count("where") <= _MOST_CHOICES


def _unscaled(root: Term) -> Term:
    """With 1 for each scale of the form where(..., max(...), 1), which complex division and modulus have."""
    scales = (term for term in subterms([root]) if term.op == "where" and term.args[1].op == "max")
    return terms.replaced([root], {scale: terms.ONE for scale in scales if scale.args[2] is terms.ONE})[0]


def _as_chosen(term: Term, value: Evaluation) -> Term:
    """With the choices that are made at one point."""
    chosen: dict[Term, Term] = {}
    for part in subterms([term]):
        args = [chosen[arg] for arg in part.args]
        if part.op in ("max", "where"):
            first = value(part.args[0] if part.op == "where" else terms.less(part.args[1], part.args[0]))
            chosen[part] = args[-2 if first else -1]
        else:
            chosen[part] = terms.rebuild(part, args)
    return chosen[term]


def _if_equal(term: Term, guess: Term, budget: Budget) -> Term:
    question = Question((), terms.equal(term, guess))
    elsewhere = {variable: -at for at, variable in enumerate(question.variables)}
    with suppress(OutOfReach, OutOfTime, RecursionError):
        if guess is not term and not question.fails_at(elsewhere) and by_cases(question, budget) is PROVED:
            return guess
    return term
