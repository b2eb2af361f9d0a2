"""What the tuner tries, and what it reports. `search` decides the order, and `runtime.rigs` does the timing."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from scanfold import __version__
from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.schedules import records
from scanfold.schedules.choice import Choices
from scanfold.schedules.costs import Costs, spell_bytes, spell_seconds, spell_sizes, traffic
from scanfold.schedules.launches import Sizes
from scanfold.schedules.records import Json, Record
from scanfold.schedules.search import Knobs, Outcome, ranking
from scanfold.schedules.steps import Schedule

# Schedules that the model expects to take this many times the best are dropped, while enough others are left.
PRUNE_FACTOR, LEAST_KEPT = 4, 32
TABLE_ROWS = 12


@dataclass(frozen=True)
class Contest:
    """The schedules worth trying on one problem: the stored best, if any, then the default, then the model's order.

    program:    its `records.facts`.
    default:    the place of the schedule that an untuned call takes.
    estimates:  the model's seconds for each schedule. `limit` is its time for a perfect one.
    traffic:    the bytes of the arguments and results.
    """

    program: Json
    arch: str
    sizes: dict[str, int]
    bucket: dict[str, int]
    schedules: tuple[Schedule, ...]
    default: int
    estimates: tuple[float, ...]
    limit: float
    traffic: int

    @property
    def knobs(self) -> list[Knobs]:
        return list(map(_knobs, self.schedules))


def _knobs(schedule: Schedule) -> Knobs:
    return frozenset({("", type(schedule).__name__), *asdict(schedule).items()})


def _shortlist(ranked: Sequence[Schedule], most: int) -> list[Schedule]:
    """The model may be wrong about a knob, so up to half are those that first show one of its values."""
    firsts: dict[object, Schedule] = {}
    for schedule in ranked:
        firsts |= dict.fromkeys(_knobs(schedule).difference(firsts), schedule)
    varied = list(dict.fromkeys(firsts.values()))[: most // 2]
    chosen = set(list(dict.fromkeys([*varied, *ranked]))[:most])
    return [schedule for schedule in ranked if schedule in chosen]


def contest(choices: Choices, sizes: Sizes, most: int | None = None) -> Contest:
    """`most` limits the model's candidates."""
    program, ranked = choices.program, choices.ranked()
    if not ranked:
        raise ArgumentError(f"`{program.name}` has nothing to compute at these sizes, so there is nothing to tune")
    hopeful = [
        schedule
        for place, (schedule, estimate) in enumerate(ranked)
        if place < LEAST_KEPT or estimate.seconds <= PRUNE_FACTOR * ranked[0][1].seconds
    ]
    stored = records.lookup(choices)
    incumbent = [stored[1]] if stored and stored[0].measured else []
    schedules = tuple(dict.fromkeys([*incumbent, *(_shortlist(hopeful, most) if most else hopeful)]))
    bucket, costs = records.bucket_of(choices), Costs(choices, choices.solve(hopeful[0]), sizes)
    return Contest(
        records.facts(program),
        choices.target.arch,
        {axis: sizes[axis] for axis in bucket},
        bucket,
        schedules,
        schedules.index(hopeful[0]),
        tuple(costs(schedule).seconds for schedule in schedules),
        costs(hopeful[0]).limit,
        traffic(program, sizes),
    )


@dataclass(frozen=True)
class Trial:
    """
    seconds:    as measured; None if it was rejected, for `problem`, or if nothing was timed.
    estimate:   the cost model's seconds.
    final:      whether it was timed again, in turn with the other finalists.
    registers:  the most that any of its CUDA kernels has a thread, where the estimate used the compiler's count.
    """

    schedule: Schedule
    seconds: float | None
    estimate: float
    problem: str = ""
    final: bool = False
    registers: int | None = None


@dataclass(frozen=True)
class Report:
    """`trials` run from the best to the rejected. They are `measured` on `device`, or else ranked by the model.

    copy_seconds:  what a plain copy took to move as many bytes as the arguments and results hold.
    path:          the file of records that holds the result.
    """

    contest: Contest
    trials: tuple[Trial, ...]
    device: str = ""
    copy_seconds: float | None = None
    interrupted: bool = False
    path: Path | None = None

    @property
    def best(self) -> Schedule:
        return self.trials[0].schedule

    @property
    def measured(self) -> bool:
        return self.trials[0].seconds is not None

    @property
    def seconds(self) -> float:
        """The best schedule's time: an estimate unless `measured`."""
        return self.trials[0].seconds or self.trials[0].estimate

    @property
    def fraction_of_limit(self) -> float:
        """The limit is the cost model's."""
        return self.contest.limit / self.seconds

    @property
    def default(self) -> Schedule:
        return self.contest.schedules[self.contest.default]

    @property
    def title(self) -> str:
        place = f"on {self.device}" if self.measured else f"for {self.contest.arch}"
        return f"{self.contest.program['kernel']} {place}, with {spell_sizes(self.contest.sizes)}"

    def stored(self, date: str | None = None) -> "Report":
        entry = self.contest
        date = date or datetime.now(UTC).isoformat(timespec="seconds")
        seconds = float(f"{self.seconds:.4g}")
        record = Record(
            entry.arch,
            self.device,
            entry.bucket,
            repr(self.best),
            self.measured,
            seconds,
            entry.sizes,
            date,
            __version__,
        )
        return replace(self, path=records.store(entry.program, record))

    def plot(self, path: str | Path) -> None:
        """Draws the trials to an image file, in the format of its suffix. It needs matplotlib."""
        from scanfold.plots import plot

        plot(self, Path(path))

    def as_json(self) -> Json:
        return {
            "kernel": self.contest.program["kernel"],
            "arch": self.contest.arch,
            "device": self.device,
            "sizes": self.contest.sizes,
            "measured": self.measured,
            "best": repr(self.best),
            "default": repr(self.default),
            "seconds": self.trials[0].seconds,
            "copy_seconds": self.copy_seconds,
            "estimated_limit_seconds": self.contest.limit,
            "fraction_of_limit": self.fraction_of_limit,
            "bytes": self.contest.traffic,
            "interrupted": self.interrupted,
            "records": self.path and str(self.path),
            "trials": [{**asdict(trial), "schedule": repr(trial.schedule)} for trial in self.trials],
        }

    def __str__(self) -> str:
        parts = [self.title, "\n".join(self._table()), "\n".join(self._rejections()), "\n".join(self._verdict())]
        return "\n\n".join(part for part in parts if part)

    __repr__ = __str__

    def _table(self) -> list[str]:
        column = "measured" if self.measured else "registers"
        lines = [f"rank  {column:>9}  {'estimate':>9}  schedule"]
        for rank, trial in enumerate(self.trials, 1):
            if not trial.problem and (rank <= TABLE_ROWS or trial.schedule == self.default):
                figure = spell_seconds(trial.seconds) if trial.seconds else trial.registers or "-"
                marks = ["final"] * trial.final + ["default"] * (trial.schedule == self.default)
                notes = f"  ({', '.join(marks)})" if marks else ""
                lines.append(f"{rank:>4}  {figure:>9}  {spell_seconds(trial.estimate):>9}  {trial.schedule!r}{notes}")
        return lines

    def _rejections(self) -> list[str]:
        rejected = [trial for trial in self.trials if trial.problem][:TABLE_ROWS]
        return [f"rejected {trial.schedule!r}: {trial.problem.splitlines()[0]}" for trial in rejected]

    def _verdict(self) -> list[str]:
        limit = f"{self.fraction_of_limit:.0%} of the limit, which is estimated at {spell_seconds(self.contest.limit)}"
        if self.measured:
            timed = {trial.schedule: trial.seconds for trial in self.trials if trial.seconds}
            speed = f"{spell_seconds(self.seconds)}, {spell_bytes(self.contest.traffic / self.seconds)}/s"
            gain = f", {timed[self.default] / self.seconds:.2f}x the default" if self.default in timed else ""
            copy = (
                f"{self.copy_seconds / self.seconds:.0%} of a measured copy's speed, and " if self.copy_seconds else ""
            )
            count = f"Timed {len(timed)} of {len(self.contest.schedules)} schedules."
            lines = [f"{count} The best takes {speed}{gain}.", f"That is {copy}{limit}."]
        else:
            lines = [
                "This ranking is an estimate by the cost model: nothing was timed.",
                f"The best is estimated at {spell_seconds(self.seconds)}: {limit}.",
            ]
        lines += ["Interrupted: this is the best so far."] * self.interrupted
        return [*lines, f"Best: {self.best!r}", *([f"Stored in {self.path}"] if self.path else [])]


def measured_trials(entry: Contest, outcomes: Mapping[int, Outcome]) -> tuple[Trial, ...]:
    timed = ranking(dict(outcomes))
    trials = tuple(
        Trial(entry.schedules[at], outcomes[at].seconds, entry.estimates[at], outcomes[at].problem, outcomes[at].final)
        for at in dict.fromkeys([*timed, *outcomes])
    )
    if not timed:
        raise _none_passed(entry, trials)
    return trials


def estimated_trials(entry: Contest, refined: Mapping[int, Trial]) -> tuple[Trial, ...]:
    """`refined` holds those that were compiled. They come first, since the others' registers are only guesses."""
    guessed = {at: Trial(entry.schedules[at], None, seconds) for at, seconds in enumerate(entry.estimates)}
    trials = sorted(
        (guessed | dict(refined)).values(),
        key=lambda trial: (bool(trial.problem), trial.registers is None, trial.estimate),
    )
    if refined and trials[0].registers is None:
        raise _none_passed(entry, list(refined.values()))
    return tuple(trials)


def _none_passed(entry: Contest, trials: Sequence[Trial]) -> ToolchainError:
    reasons = "".join(f"\n  {trial.schedule!r}: {trial.problem}" for trial in trials[:3])
    wrong = any(trial.problem.startswith("wrong") for trial in trials)
    advice = "\nIf the data is ill-conditioned (see `k.verify`), tune on `sf.like` arguments." if wrong else ""
    return ToolchainError(f"no schedule of `{entry.program['kernel']}` passed, so nothing is stored{reasons}{advice}")
