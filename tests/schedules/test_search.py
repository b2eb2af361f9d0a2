"""The search, on a bench whose clock is simulated."""

from itertools import product

import pytest

from scanfold.schedules import search
from scanfold.schedules.search import Outcome, OutOfTime, Rejected, Search, ranking

GRID = list(product((1, 2, 4, 8, 16), (32, 64, 128, 256, 512), (False, True)))
KNOBS = [frozenset(zip(("items", "threads", "staged"), point, strict=True)) for point in GRID]


class Bench:
    """A round of builds takes a second, and a check or a timing 0.02 s."""

    width = 2

    def __init__(self, monkeypatch, seconds, wrong=()):
        self.now, self.seconds, self.wrong, self.built, self.timed = 0.0, seconds, wrong, set(), []
        monkeypatch.setattr(search, "monotonic", lambda: self.now)

    def build(self, ends):
        fresh, start = [number for number in ends if number not in self.built], self.now
        for place, number in enumerate(fresh):
            done = start + 1 + place // self.width
            self.now = max(self.now, min(done, ends[number]))
            self.built |= {number} if done <= ends[number] else set()
        return dict.fromkeys(self.built & set(ends), "")

    def check(self, number, end):
        if self.now + 0.02 > end:
            raise OutOfTime
        self.now += 0.02
        if number in self.wrong:
            raise Rejected("wrong")

    def time(self, number, end):
        self.check(number, end)
        self.timed.append(number)
        return self.seconds(number)


def bowl(number):
    """Least at 8 items, 256 threads, staged: far down the model's order."""
    items, threads, staged = GRID[number]
    return 1 + abs(items.bit_length() - 4) + abs(threads.bit_length() - 9) + (not staged)


def searched(bench, budget, outcomes=None):
    run = Search(KNOBS, 1, {} if outcomes is None else outcomes, lambda: None)
    run.run(bench, bench.now + budget)
    return run


@pytest.mark.parametrize("budget", [1.5, 3, 7.3, 20])
def test_the_budget_is_kept(monkeypatch, budget):
    bench = Bench(monkeypatch, bowl)
    outcomes = searched(bench, budget).outcomes
    assert bench.now <= budget
    assert 0 in outcomes and len(outcomes) < len(GRID)


def test_a_slow_build_beside_the_first_leaves_time_to_set_up(monkeypatch):
    class Loaded(Bench):
        def build(self, ends):
            self.now = max(min(self.now + (30 if number else 5), end) for number, end in ends.items())
            return {0: ""} if 0 in ends else {}

        def check(self, number, end):
            self.now += 4

    bench = Loaded(monkeypatch, bowl)
    assert 0 in searched(bench, 20).outcomes
    assert bench.now <= 20


def test_the_first_candidate_is_timed_however_short_the_budget(monkeypatch):
    assert searched(Bench(monkeypatch, bowl), 0.001).outcomes == {0: Outcome(bowl(0))}


def test_it_finds_a_best_that_the_model_ranks_low(monkeypatch):
    outcomes = searched(Bench(monkeypatch, bowl), 16).outcomes
    assert GRID[ranking(outcomes)[0]] == (8, 256, True)
    assert len(outcomes) < GRID.index((8, 256, True))


def test_a_lucky_first_time_does_not_win_the_final(monkeypatch):
    bench = Bench(monkeypatch, lambda number: 0.1 if number == 1 and bench.timed.count(1) == 1 else bowl(number))
    outcomes = searched(bench, 100).outcomes
    assert GRID[ranking(outcomes)[0]] == (8, 256, True)
    assert outcomes[1] == Outcome(bowl(1), final=True)
    assert outcomes[0].final
    assert len(set(bench.timed[-5:])) == 5


def test_rejected_candidates_are_never_ranked(monkeypatch):
    best = GRID.index((8, 256, True))
    outcomes = searched(Bench(monkeypatch, bowl, wrong={0, best}), 100).outcomes
    assert outcomes[0] == outcomes[best] == Outcome(problem="wrong")
    assert set(ranking(outcomes)) == set(range(len(GRID))) - {0, best}


def test_it_resumes_in_slices_until_complete(monkeypatch):
    outcomes, counts = {}, []
    while not searched(Bench(monkeypatch, bowl), 8, outcomes).complete:
        counts.append(len(outcomes))
        assert len(counts) < 10
    assert len(counts) > 2 and counts == sorted(counts)
    assert GRID[ranking(outcomes)[0]] == (8, 256, True)
