"""`k.schedules` and `k.tune`: joins the search to real compilers, data and devices."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from scanfold.codegen.toolchain import compile_device
from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.runtime import dispatch
from scanfold.runtime.candidates import Candidate, CountedCandidate
from scanfold.runtime.rigs import Builders, Rig
from scanfold.runtime.specs import Problem, Spec
from scanfold.runtime.threads import get_num_threads
from scanfold.runtime.workloads import workload
from scanfold.schedules import records, tuner
from scanfold.schedules.choice import Choices
from scanfold.schedules.costs import Costs, spell_bytes, spell_seconds
from scanfold.schedules.search import Outcome, Search, ranking
from scanfold.schedules.steps import Schedule
from scanfold.schedules.tuner import Contest, Report, Trial

COMPILED_LEADERS = 8  # An estimated ranking is settled once the model's best so many have real register counts.


def schedules(spec: Spec, values: Mapping[str, Any], target: str | None) -> list[Schedule]:
    problem = spec.problem(values)
    choices = Choices(problem.program, problem.sizes, dispatch.resolve_target(target, problem.device))
    return [schedule for schedule, _ in choices.ranked()]


def tune(spec: Spec, values: Mapping[str, Any], target: str | None, budget: float, most: int | None = None) -> Report:
    """`most` limits the candidates."""
    if isinstance(budget, bool) or not isinstance(budget, Real) or not budget > 0:
        raise ArgumentError(f"the budget is a number of seconds above 0, not {budget!r}")
    deadline = monotonic() + budget
    problem = spec.problem(values)
    choices = Choices(problem.program, problem.sizes, dispatch.resolve_target(target, problem.device))
    contest = tuner.contest(choices, problem.sizes, most)
    with _progress(spec.name, deadline) as show:
        if choices.target.device:
            report = _measured(contest, choices, problem, values, _device(problem, target), deadline, show)
        elif choices.target.kind == "cuda" and _has_compiler(choices.target.arch):
            report = _estimated(contest, choices, problem, deadline, show)
        else:
            report = Report(contest, tuner.estimated_trials(contest, {}))
    report = report.stored()
    dispatch.forget_choices()
    return report


def _device(problem: Problem, target: str | None) -> str:
    name = problem.device if target is None else target.strip().lower()
    if name == "cuda" and problem.device.startswith("cuda"):
        return problem.device
    torch = sys.modules.get("torch")
    if name == "cuda" and torch and torch.cuda.is_initialized():  # A worker does not know the current device.
        return f"cuda:{torch.cuda.current_device()}"
    return name if name.startswith("cuda") else "cpu"


def _has_compiler(arch: str) -> bool:
    try:
        compile_device('extern "C" __global__ void nothing() {}', arch)
    except ToolchainError:
        return False
    return True


def _measured(
    contest: Contest,
    choices: Choices,
    problem: Problem,
    values: Mapping[str, Any],
    device: str,
    deadline: float,
    show: Callable[[str], None],
) -> Report:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device == "cpu" and 3 * contest.traffic > memory:
        needed = f"{spell_bytes(3 * contest.traffic)}, three times its arguments and results"
        raise ArgumentError(f"tuning may take {needed}, but this machine has {spell_bytes(memory)}. Use fewer rows")
    fixed = choices.solve(contest.schedules[0]).fixed_sizes
    if device == "cpu" and choices.main and (channels := choices.main.channels):  # Some candidates compile them in.
        fixed[channels] = problem.sizes[channels]
    data, corner = workload(problem, values, fixed)
    setting = problem.sizes, corner, problem.strides, device, get_num_threads()
    candidates = [Candidate(choices, schedule, *setting) for schedule in contest.schedules]
    outcomes: dict[int, Outcome] = {}

    def notify() -> None:
        best = "".join(f", best {spell_seconds(outcomes[at].seconds or 0)}" for at in ranking(outcomes)[:1])
        show(f"{len(outcomes)} of {len(candidates)} tried{best}")

    interrupted = False
    with Rig(candidates, data, device, get_num_threads()) as rig:
        try:
            Search(contest.knobs, contest.default + 1, outcomes, notify).run(rig, deadline)
        except KeyboardInterrupt:
            if not ranking(outcomes):
                raise
            interrupted = True
    trials = tuner.measured_trials(contest, outcomes)
    return Report(contest, trials, records.device_name(choices.target), rig.copy_seconds, interrupted)


def _estimated(
    contest: Contest, choices: Choices, problem: Problem, deadline: float, show: Callable[[str], None]
) -> Report:
    """Compiles the model's leaders, and ranks again with their registers, until the leaders stay the same."""
    costs, refined = Costs(choices, choices.solve(contest.schedules[0]), problem.sizes), dict[int, Trial]()
    seconds, interrupted = dict(enumerate(contest.estimates)), False
    candidates = [CountedCandidate(choices, schedule) for schedule in contest.schedules]
    with Builders(candidates, get_num_threads()) as builders:
        try:
            while monotonic() < deadline:
                leaders = sorted(seconds, key=seconds.__getitem__)[:COMPILED_LEADERS]
                batch = [at for at in leaders if at not in refined][: builders.width]
                if not batch:
                    break
                for at, failure in builders.build(dict.fromkeys(batch, deadline)).items():
                    schedule, counts = contest.schedules[at], builders.built.get(at)
                    if counts is None:
                        refined[at] = Trial(schedule, None, seconds.pop(at), failure)
                        continue
                    seconds[at] = costs(schedule, registers=counts).seconds
                    refined[at] = Trial(schedule, None, seconds[at], registers=max(count for count, _ in counts))
                show(f"{len(refined)} compiled")
        except KeyboardInterrupt:
            interrupted = True
    return Report(contest, tuner.estimated_trials(contest, refined), interrupted=interrupted)


@contextmanager
def _progress(name: str, deadline: float) -> Iterator[Callable[[str], None]]:
    """A bar of the budget spent, on a terminal or in a notebook."""
    console, started = Console(stderr=True), monotonic()
    status = TextColumn("{task.description}", markup=False)
    columns = TextColumn(f"tuning {name}", markup=False), BarColumn(), TimeElapsedColumn(), status
    hidden = not (console.is_interactive or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("compiling", total=deadline - started)
        yield lambda text: bar.update(task, description=text, completed=monotonic() - started)
