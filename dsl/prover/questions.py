"""What every method of the prover is asked, and what it answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from scanfold.dsl.prover.budget import OutOfReach
from scanfold.dsl.prover.exact import Evaluation, Point
from scanfold.dsl.prover.terms import NOUGHT, ONE, Term, all_of, conjuncts, less, subterms, variables_of


def _opened(premise: Term) -> Term:
    """A bound on a maximum, such as |x| < 1, as two bounds with no cases."""
    if premise.op == "less" and premise.args[0].op == "max":
        return all_of(less(arg, premise.args[1]) for arg in premise.args[0].args)
    if premise.op == "not" and (~premise).op == "less" and (~premise).args[1].op == "max":
        return all_of(~less((~premise).args[0], arg) for arg in (~premise).args[1].args)
    return premise


@dataclass(frozen=True)
class Question:
    """Whether `goal` holds at every point where all of `assuming` do."""

    assuming: tuple[Term, ...]
    goal: Term

    @cached_property
    def terms(self) -> list[Term]:
        return list(subterms([*self.assuming, self.goal]))

    @cached_property
    def variables(self) -> list[Term]:
        return variables_of([*self.assuming, self.goal])

    @cached_property
    def premises(self) -> tuple[Term, ...]:
        return conjuncts(all_of(map(_opened, conjuncts(all_of(self.assuming)))))

    @cached_property
    def positive(self) -> set[Term]:
        """The variables that a premise says are positive."""
        return {term for term in self.variables if {less(NOUGHT, term), ~less(term, ONE)}.intersection(self.premises)}

    @cached_property
    def failure(self) -> Term:
        return all_of([*self.assuming, ~self.goal])

    def fails_at(self, point: Point) -> bool:
        """Whether exact evaluation confirms a counterexample."""
        try:
            return bool(Evaluation(point)(self.failure))
        except OutOfReach:
            return False


@dataclass(frozen=True)
class Answer:
    """A refutation has its confirmed `point`. "late" is an unknown that more time might settle."""

    status: Literal["proved", "refuted", "unknown", "late"]
    point: Point | None = None


PROVED, UNKNOWN, LATE = Answer("proved"), Answer("unknown"), Answer("late")
