"""Looks for counterexamples among seeded points, and makes one that is found small. It can never prove."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from random import Random

from scanfold.dsl.prover.budget import Budget, OutOfReach, OutOfTime
from scanfold.dsl.prover.exact import Evaluation, Point
from scanfold.dsl.prover.questions import Question
from scanfold.dsl.prover.terms import Rational, Term, variables_of

_HALF = Fraction(1, 2)
_PLAIN: tuple[Rational, ...] = (0, 1, 2, 3, -1, 4, -2, 5, 10, -10, _HALF, -_HALF, 100, -100, 1000, -1000)
_POOLS: tuple[tuple[Rational, ...], ...] = (
    (1, 2, 3, 4, 5, 7),
    (-3, -2, -1, 0, 1, 2, 3),
    (0, 1),
    (0, 1, 2, -1, _HALF, -_HALF, Fraction(1, 4), Fraction(3, 4)),
)
_REPAIRS, _TRIES_FOR_A_PLAIN_ONE = 12, 300


def _admits(variable: Term, value: Rational) -> bool:
    low, high = (0, 1) if variable.sort == "flag" else variable.value.limits or (value, value)
    return low <= value <= high and (variable.sort == "real" or value.denominator == 1)


class Sampler:
    """Draws small values, so that ties are common, and later values near the question's own constants and limits."""

    def __init__(self, question: Question, pools: Sequence[Sequence[Rational]] = ()) -> None:
        self._question, self._random = question, Random(0)
        self._conditions = [(condition, variables_of([condition])) for condition in question.premises]
        self.tried = 0
        constants = [term.value for term in question.terms if term.op == "number"]
        constants += [limit for variable in question.variables for limit in variable.value.limits or ()]
        near = [value for c in constants for value in (c, -c, c + 1, c - 1, 2 * c, c // 2 + 1)]
        self._pools = pools or (*_POOLS, _PLAIN, (*near, 0, 1, -1), (*near, *_PLAIN))

    def search(self, count: int, budget: Budget, near: Point | None = None) -> Point | None:
        """Tries `count` points: fresh ones, or `near` with a few values changed."""
        for _ in range(count):
            budget.check()
            pool = self._pools[self.tried % len(self._pools)]
            self.tried += 1
            point = dict(near or {})
            self._draw(point, [v for v in self._question.variables if not near or self._random.random() < 0.3], pool)
            with suppress(OutOfReach):
                if self._repair(point, pool) and self._question.fails_at(point):
                    return point
        return None

    def _draw(self, point: dict[Term, Rational], variables: Sequence[Term], pool: Sequence[Rational]) -> None:
        for variable in variables:
            value = self._random.choice(pool)
            point[variable] = value if _admits(variable, value) else self._random.randrange(2)

    def _repair(self, point: dict[Term, Rational], pool: Sequence[Rational]) -> bool:
        """Redraws the variables of the assumptions that fail."""
        for _ in range(_REPAIRS):
            value = Evaluation(point)
            broken = [variables for condition, variables in self._conditions if not value(condition)]
            if not broken:
                return True
            for variables in broken:
                self._draw(point, variables, pool)
        return False


def _plainer(value: Rational) -> Iterator[Rational]:
    yield from _PLAIN[: _PLAIN.index(value)] if value in _PLAIN else _PLAIN
    if value not in _PLAIN:
        roundings = dict.fromkeys(round(Fraction(value), places) for places in range(-18, 18))
        for rounded in roundings:
            if rounded == value:
                return
            yield rounded


def shrink(question: Question, point: Point, budget: Budget) -> Point:
    """A counterexample with values as plain as a search finds in the time given."""
    best = _simplified(question, point, budget)
    if not set(best.values()) <= set(_PLAIN):
        with suppress(OutOfTime):
            other = Sampler(question, _POOLS).search(_TRIES_FOR_A_PLAIN_ONE, budget)
            return best if other is None else _simplified(question, other, budget)
    return best


def _simplified(question: Question, point: Point, budget: Budget) -> Point:
    best = {variable: point.get(variable, 0) for variable in question.variables}
    changed = True
    while changed:
        changed = False
        for variable in best:
            for value in _plainer(best[variable]):
                if budget.left <= 0:
                    return best
                if _admits(variable, value) and question.fails_at(best | {variable: value}):
                    best[variable], changed = value, True
                    break
    return best
