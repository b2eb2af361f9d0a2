"""The tuner's search: which candidates to try within a budget, and a fair final among the fastest.

Tuning bundles carry this module, so it imports only the standard library.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from statistics import median
from time import monotonic
from typing import Protocol

FINALISTS = 4
FINAL_ROUNDS = 15
_LEAST_ROUNDS = 3
_FINAL_SHARE, _LONGEST_FINAL = 0.12, 10.0  # Of the budget, and in seconds.
Knobs = frozenset[tuple[str, object]]


class Rejected(Exception):
    """A candidate is wrong, or has crashed or hung."""


class OutOfTime(Exception):
    """The budget ended first, which says nothing about the candidate."""


@dataclass(frozen=True)
class Outcome:
    """Either `seconds` or a `problem`. It is `final` if the time comes from the interleaved final."""

    seconds: float | None = None
    problem: str = ""
    final: bool = False


class Bench(Protocol):
    """Builds and times candidates, by number. No call outlasts its `end`, a reading of `time.monotonic`."""

    width: int  # How many candidates build at once.

    def build(self, ends: dict[int, float]) -> dict[int, str]:
        """For each that got to its end in time, why it failed, or "" if it is built."""

    def check(self, candidate: int, end: float) -> None:
        """Raises `Rejected` or `OutOfTime`, as `time` does."""

    def time(self, candidate: int, end: float) -> float: ...


def ranking(outcomes: dict[int, Outcome]) -> list[int]:
    """The timed candidates, the best first. Only the final's times were taken under the same conditions."""
    timed = {number: (not found.final, found.seconds) for number, found in outcomes.items() if found.seconds}
    return sorted(timed, key=timed.__getitem__)


class Search:
    """Candidates are numbered in the cost model's order. The first `seeds` are tried first, and reach the final.

    `outcomes` may come from an earlier search. It is up to date at all times, so an interrupt loses nothing.
    """

    def __init__(
        self, knobs: Sequence[Knobs], seeds: int, outcomes: dict[int, Outcome], notify: Callable[[], None]
    ) -> None:
        self.knobs, self.seeds, self.outcomes, self.notify = knobs, seeds, outcomes, notify
        self._picks = 0

    @property
    def complete(self) -> bool:
        ranked = ranking(self.outcomes)
        return len(self.outcomes) == len(self.knobs) and (len(ranked) < 2 or self.outcomes[ranked[0]].final)

    def run(self, bench: Bench, deadline: float) -> None:
        """However short the budget, the very first candidate is seen through."""
        with suppress(OutOfTime):
            self._explore(bench, deadline)
        self._final(bench, deadline)

    def _explore(self, bench: Bench, deadline: float) -> None:
        end = deadline - min(_FINAL_SHARE * max(deadline - monotonic(), 0), _LONGEST_FINAL)
        costs: list[float] = []  # Of checking and timing each candidate. The first includes the bench's set-up.
        while batch := self._batch(bench.width * (2 if self.outcomes else 1)):
            opening, ends = not self.outcomes, dict.fromkeys(batch, end - min(costs[1:], default=0) * bench.width)
            if opening:  # Nothing stops the first, so a slow build beside it must not use up the time for its check.
                ends = dict.fromkeys(batch, (monotonic() + deadline) / 2) | {batch[0]: inf}
            built = bench.build(ends)
            for number in sorted(built, key=batch.index):
                started = monotonic()
                if self.outcomes and started + min(costs[1:], default=0) > end:
                    return
                # One that has begun may run into the final's time: to cut it short would cost the bench's set-up.
                self._try(bench, number, built[number], max(deadline, ends[number]))
                costs += [monotonic() - started] if self.outcomes[number].seconds else []
            if len(built) < len(batch) and not opening:
                return

    def _try(self, bench: Bench, number: int, problem: str, end: float) -> None:
        outcome = Outcome(problem=problem)
        if not problem:
            try:
                bench.check(number, end)
                outcome = Outcome(bench.time(number, end))
                self.outcomes.update({other: replace(found, final=False) for other, found in self.outcomes.items()})
            except Rejected as reason:
                outcome = Outcome(problem=str(reason))
        self.outcomes[number] = outcome
        self.notify()

    def _batch(self, size: int) -> list[int]:
        batch: list[int] = []
        untried = [number for number in range(len(self.knobs)) if number not in self.outcomes]
        while untried and len(batch) < size:
            batch.append(self._pick(untried, [*self.outcomes, *batch]))
            untried.remove(batch[-1])
        return batch

    def _pick(self, untried: Sequence[int], tried: Sequence[int]) -> int:
        """By turns, a neighbour of the best so far, and a knob value not yet seen. The model breaks ties."""
        if untried[0] < self.seeds:
            return untried[0]
        self._picks += 1
        seen = frozenset[tuple[str, object]]().union(*(self.knobs[number] for number in tried))
        novel = [number for number in untried if not self.knobs[number] <= seen]
        if novel and self._picks % 2:
            return novel[0]
        leader = self.knobs[next(iter(ranking(self.outcomes)), 0)]
        return min(untried, key=lambda number: len(self.knobs[number] - leader))

    def _final(self, bench: Bench, end: float) -> None:
        """Times the finalists in turn, round after round, so that a noisy moment costs them all alike."""
        ranked = ranking(self.outcomes)
        if len(ranked) < 2 or self.outcomes[ranked[0]].final:
            return
        finalists = [number for place, number in enumerate(ranked) if place < FINALISTS or number < self.seeds]
        built = bench.build(dict.fromkeys(finalists, end))
        times: dict[int, list[float]] = {number: [] for number in finalists if built.get(number) == ""}
        with suppress(OutOfTime):
            for turn in range(FINAL_ROUNDS):
                for number in sorted(times, reverse=turn % 2 == 1):
                    try:
                        times[number].append(bench.time(number, end))
                    except Rejected as reason:
                        self.outcomes[number] = Outcome(problem=str(reason))
                        del times[number]
        if len(built) == len(finalists) and all(len(found) >= _LEAST_ROUNDS for found in times.values()):
            self.outcomes.update({number: Outcome(median(found), final=True) for number, found in times.items()})
        self.notify()
