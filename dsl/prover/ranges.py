"""Drops the wrapping of integers that interval arithmetic shows cannot overflow, given the bounds in the premises."""

import math

from scanfold.dsl.prover import terms
from scanfold.dsl.prover.questions import Question
from scanfold.dsl.prover.terms import Term

Range = tuple[int, int]
_WIDEST = 2**256


def without_needless_wrapping(question: Question) -> Question:
    """A question with the same answer at every point."""
    if not any(term.op == "mod" for term in question.terms):
        return question
    ranges = _ranges_of_variables(question)
    done: dict[Term, Term] = {}
    for term in terms.subterms([question.goal]):
        args = [done[arg] for arg in term.args]
        known = [ranges[arg] for arg in term.args[-2:] if arg in ranges]
        if term.op == "mod" and len(known) == 2 and known[0][0] >= 0 and known[0][1] < term.args[1].value:
            done[term], ranges[term] = args[0], known[0]
            continue
        done[term] = terms.rebuild(term, args)
        if term.sort == "whole" and (ends := _ends(term, known)) and max(map(abs, ends)) < _WIDEST:
            ranges[term] = min(ends), max(ends)
    return Question(question.assuming, done[question.goal])


def _ends(term: Term, known: list[Range]) -> list[int]:
    """Values between which a term lies, given the ranges of its arguments; none if that is not known."""
    if term.op in ("number", "mod"):
        return [term.value] if term.op == "number" else [0, term.args[1].value - 1]
    if len(known) < 2 or term.op not in ("add", "mul", "max", "where"):
        return []
    if term.op in ("max", "where"):
        return [*known[0], *known[1]]
    return [a + b if term.op == "add" else a * b for a in known[0] for b in known[1]]


def _ranges_of_variables(question: Question) -> dict[Term, Range]:
    ranges = {variable: variable.value.limits for variable in question.variables if variable.value.limits}
    for premise in question.premises:
        strict = premise.op == "less"
        if strict or (~premise).op == "less":
            below, above = premise.args if strict else (~premise).args[::-1]
            if below in ranges and above.op == "number":
                ranges[below] = ranges[below][0], min(ranges[below][1], math.ceil(above.value) - strict)
            elif above in ranges and below.op == "number":
                ranges[above] = max(ranges[above][0], math.floor(below.value) + strict), ranges[above][1]
    return ranges
