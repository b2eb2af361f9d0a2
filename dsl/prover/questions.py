"""What every method of the prover is asked, and what it answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from scanfold.dsl.prover.budget import OutOfReach
from scanfold.dsl.prover.exact import Evaluation, Point
from scanfold.dsl.prover.terms import NOUGHT, ONE, Term, all_of, conjuncts, less, subterms, variables_of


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
        return conjuncts(all_of(self.assuming))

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
