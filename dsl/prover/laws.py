"""The laws that an operator must keep, each as questions about symbolic states."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from scanfold.dsl import dtypes, merges
from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import Node, Operand, apply, const, is_map, walk
from scanfold.dsl.proofs import Law
from scanfold.dsl.prover import extended, terms
from scanfold.dsl.prover.budget import Budget
from scanfold.dsl.prover.extended import Extended
from scanfold.dsl.prover.meanings import limits_of, meanings, unknown
from scanfold.dsl.prover.questions import Question
from scanfold.dsl.prover.smoothing import smoothed
from scanfold.dsl.prover.terms import FALSE, TRUE, Term, all_of, any_of

State = tuple[Extended, ...]
Special = tuple[int, Literal["above", "below", "nan"]]  # A field, and a value that is not finite.


@dataclass(frozen=True)
class Obligation:
    """One question of a law, with the states to show if it fails: its `operands`, and its `sides` by their formulas."""

    law: Law
    question: Question
    operands: tuple[State, ...]
    sides: tuple[tuple[str, State], ...]
    field: int | None = None


class Laws:
    """States are finite, but for the `specials` that they may also hold. Any method may raise `OutOfTime`."""

    def __init__(self, claim: Claim, budget: Budget, specials: frozenset[Special] = frozenset()) -> None:
        self.claim, self.budget, self.specials = claim, budget, specials
        self._results = merges.guarded(claim.results)
        integers = [at for at, dtype in enumerate(claim.types) if dtype == "int64" and at not in claim.wrapping]
        self._unbounded = [side[at] for side in (claim.left, claim.right) for at in integers]
        self.a, self.b, self.c = map(self._state, "abc")

    @cached_property
    def ab(self) -> State:
        return self.merge(self.a, self.b)

    def _state(self, name: str) -> State:
        def field(at: int, dtype: str) -> Extended:
            value, taken = Extended(unknown(f"{name}.{at:03}", dtype, at in self.claim.wrapping)), FALSE
            for kind in ("above", "below", "nan"):
                if (at, kind) in self.specials:
                    flag = terms.variable(f"{name}.{at:03}.{kind}", "flag")
                    value, taken = replace(value, **{kind: flag & ~taken}), taken | flag
            return value

        return tuple(field(at, dtype) for at, dtype in enumerate(self.claim.types))

    def evaluate(self, nodes: Sequence[Node], left: State, right: State) -> State:
        leaves = dict(zip((*self.claim.left, *self.claim.right), (*left, *right), strict=True))
        return tuple(meanings(nodes, leaves, self._unbounded, self.budget))

    def merge(self, left: State, right: State) -> State:
        state = list(self.evaluate(self._results, left, right))
        for at in self.claim.wrapping:
            sources = walk([self._results[at]], lambda node: node.dtype == "bool")
            if any(node in self._unbounded or node.dtype == "float64" for node in sources):
                state[at] = replace(state[at], value=terms.wrapped(state[at].value, *limits_of(self.claim.types[at])))
        return tuple(state)

    def valid(self, state: State) -> Term:
        if self.claim.invariant is None:
            return TRUE
        (condition,) = self.evaluate([self.claim.invariant], state, state)
        return ~condition.undefined & condition.value

    def _ask(self, operands: Sequence[State], goal: Term) -> Question:
        return Question(tuple(map(self.valid, operands)), goal)

    def _in_domain(self, state: State) -> tuple[State, Term]:
        """A merged state with the flags cleared that other laws rule out, and the condition that they are clear."""
        cleared, ruled_out = [], []
        for at, value in enumerate(state):
            kinds = [kind for kind in ("above", "below", "nan", "undefined") if (at, kind) not in self.specials]
            cleared.append(replace(value, **dict.fromkeys(kinds, FALSE)))
            ruled_out += [getattr(value, kind) for kind in kinds]
        return tuple(cleared), ~any_of(ruled_out)

    def _agree(
        self, law: Law, operands: tuple[State, ...], sides: dict[str, State], expected: State | None, given: Term = TRUE
    ) -> Iterator[Obligation]:
        """That the first side is the same as `expected`, or else as the second."""
        first, *others = sides.values()
        for at, (x, y) in enumerate(zip(first, expected or others[0], strict=True)):
            goal = all_of([~x.undefined, ~y.undefined, extended.same(x, y)]) | ~given
            yield Obligation(law, self._ask(operands, goal), operands, tuple(sides.items()), at)

    def defined(self) -> Iterator[Obligation]:
        """Only a NaN among the operands excuses one in the result."""
        operands = (self.a, self.b)
        excused = _has_nan(self.a) | _has_nan(self.b)
        goals = {~(value.undefined | (value.nan & ~excused)): at for at, value in reversed(list(enumerate(self.ab)))}
        for goal, at in reversed(goals.items()):
            yield Obligation("defined", self._ask(operands, goal), operands, (("a . b", self.ab),), at)

    def avoids(self, special: Special) -> Question:
        at, kind = special
        return self._ask((self.a, self.b), ~getattr(self.ab[at], kind))

    def kept(self) -> Iterator[Obligation]:
        ab, clear = self._in_domain(self.ab)
        for part in terms.conjuncts(self.valid(ab)):
            question = self._ask((self.a, self.b), part | ~clear)
            yield Obligation("invariant", question, (self.a, self.b), (("a . b", self.ab),))

    def _smooth_merge(self) -> Callable[[State, State], State]:
        """A merge that is equal for finite states, and has fewer cases."""
        written = [field.value for field in self.ab]
        smooth = written if self.specials else smoothed(written, self.budget.part(self.budget.left / 4))

        def merge(left: State, right: State) -> State:
            operands = {x.value: y.value for x, y in zip((*self.a, *self.b), (*left, *right), strict=True)}
            pairs = zip(self.merge(left, right), terms.replaced(smooth, operands), strict=True)
            return tuple(replace(field, value=value) for field, value in pairs)

        return self.merge if smooth == written else merge

    def associative(self) -> Iterator[Obligation]:
        """It leans on the laws above: every merge on the way is defined, and keeps the invariant."""
        merge = self._smooth_merge()
        (ab, first), (bc, second) = self._in_domain(merge(self.a, self.b)), self._in_domain(merge(self.b, self.c))
        (left, third), (right, fourth) = self._in_domain(merge(ab, self.c)), self._in_domain(merge(self.a, bc))
        given = all_of([first, second, third, fourth, self.valid(ab), self.valid(bc)])
        sides = {"(a . b) . c": left, "a . (b . c)": right}
        return self._agree("associativity", (self.a, self.b, self.c), sides, None, given)

    def neutral(self) -> Iterator[Obligation]:
        if self.claim.identity is not None:
            identity = tuple(
                extended.literal(
                    number
                    if dtypes.kind(dtype) == "int" and abs(number) == float("inf")
                    else const(number, dtype).value
                )
                for number, dtype in zip(self.claim.identity, self.claim.types, strict=True)
            )
            for name, pair in (("identity . a", (identity, self.a)), ("a . identity", (self.a, identity))):
                yield from self._agree("identity", (self.a,), {name: self.merge(*pair)}, self.a, ~_has_nan(self.a))

    def commutative(self) -> list[Question]:
        (ab, first), (ba, second) = self._in_domain(self.ab), self._in_domain(self.merge(self.b, self.a))
        pairs = zip(ab, ba, strict=True)
        return [self._ask((self.a, self.b), extended.same(x, y) | ~(first & second)) for x, y in pairs]

    def leads(self, field: int, primitive: str) -> Iterator[list[Question]]:
        """That `field` merges by `primitive`; then, that the others add where it is the same on both sides."""
        left, right = self.claim.left, self.claim.right
        (extreme,) = self.evaluate([apply(primitive, left[field], right[field])], self.a, self.b)
        yield [self._ask((self.a, self.b), extended.same(self.ab[field], extreme))]
        tied = (*self.b[:field], self.a[field], *self.b[field + 1 :])
        sums = self.evaluate([x + y for x, y in zip(left, right, strict=True)], self.a, tied)
        pairs = enumerate(zip(self.merge(self.a, tied), sums, strict=True))
        yield [self._ask((self.a, tied), extended.same(x, y)) for at, (x, y) in pairs if at != field]

    def admits_bare(self, field: int) -> Question:
        """That a state stays within the invariant when all its fields but this one become 0."""
        bare = tuple(value if at == field else extended.literal(0) for at, value in enumerate(self.a))
        return self._ask((self.a,), self.valid(bare))

    def required(self) -> list[Obligation]:
        return [*self.defined(), *self.kept(), *self.associative(), *self.neutral()]


def _has_nan(state: State) -> Term:
    return any_of(value.nan for value in state)


def tested_for_nan(claim: Claim) -> frozenset[Special]:
    """A merge that asks whether a field is NaN means NaN to be data there."""
    tests = (n for n in walk(claim.results) if is_map(n, "isnan") or (is_map(n, "eq", "ne") and n.args[0] is n.args[1]))
    operands = (test.args[0] for test in tests)
    return frozenset((x.field, "nan") for x in operands if isinstance(x, Operand) and dtypes.kind(x.dtype) == "float")
