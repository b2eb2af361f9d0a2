"""`k.explain`: how a call would run, and what the cost model expects of it. Nothing is compiled."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from scanfold.dsl.ir import Array, Fold, Program, walk
from scanfold.proving import open_conditions
from scanfold.runtime.dispatch import resolve_target
from scanfold.runtime.specs import Spec
from scanfold.schedules import one_pass, records
from scanfold.schedules.choice import Choices
from scanfold.schedules.costs import Costs, spell_bytes, spell_seconds, spell_sizes, traffic
from scanfold.schedules.launches import Launch, Sizes, volume
from scanfold.schedules.parsing import as_schedule
from scanfold.schedules.passes import passes
from scanfold.schedules.steps import Estimate, Schedule, Step

_NO_COST = Estimate(0, 0, "nothing", 0, 0)


@dataclass(frozen=True)
class LaunchSummary:
    """`sweep` is the axis that each of the `rows` runs along, over `length` of its `whole` length."""

    sweep: str
    length: int
    whole: int
    rows: int
    on_chip: dict[str, int]
    schedule: str
    passes: list[str]
    keeps_rows: bool
    reads: list[str]
    writes: list[str]
    redoes: bool
    linked: bool

    @property
    def trips(self) -> int:
        """Its passes over the data in memory."""
        if self.sweep == "parts" or self.linked:
            return 0
        return min(len(self.passes), 1) if self.keeps_rows else len(self.passes)

    def lines(self) -> Iterator[str]:
        part = f" in parts of {self.length:,}" * (self.length < self.whole)
        on_chip = f", with {spell_sizes(self.on_chip)} on chip" * bool(self.on_chip)
        verb = "sweeps" if self.passes or not self.redoes else "is idle unless a row is in doubt; then it sweeps"
        yield f"{verb} {spell_sizes({self.sweep: self.whole})}{part} for {_count(self.rows, 'row')}{on_chip}"
        yield from ["each part straight after the launch before, while it is in cache"] * self.linked
        yield f"schedule: {self.schedule}"
        yield f"reads {', '.join(self.reads) or 'nothing'}; writes {', '.join(self.writes)}"
        if self.keeps_rows and len(self.passes) > 1:
            yield f"one pass, with each {'part' if part else 'row'} on chip: {'; then '.join(self.passes)}"
        else:
            yield from (f"pass {number}: {text}" for number, text in enumerate(self.passes, 1))
        if self.redoes:
            yield "a row that overflows or is not finite is redone in order, as the reference does it"


@dataclass(frozen=True)
class Explanation:
    """`fused` says that the plan is one launch, though a schedule may split it and pass on states.

    `derived` holds the one-pass merges that the compiler found, and `least_bytes` counts the arguments and results.
    All of `estimate` is the cost model's.
    """

    kernel: str
    target: str
    arrays: dict[str, str]
    operators: list[str]
    derived: list[str]
    launches: list[LaunchSummary]
    fused: bool
    workspace_bytes: int
    least_bytes: int
    schedule: str
    meaning: str
    origin: str
    estimate: Estimate

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        width = max(map(len, self.arrays))
        arrays = [f"{name:<{width}}  {text}" for name, text in self.arrays.items()]
        blocks = [[f"{self.kernel} for {self.target}: {self._overview()}", *arrays]]
        if self.operators:
            blocks.append(["Operators", *(line for text in self.operators for line in text.splitlines())])
        for text in self.derived:
            blocks.append(["One pass, for the schedules in which it saves a read or arithmetic", *text.splitlines()])
        for number, launch in enumerate(self.launches, 1):
            heading, *rest = launch.lines()
            blocks.append([f"Launch {number} {heading}", *rest])
        if self.launches:
            blocks += [[f"Schedule: {self.schedule}", *filter(None, (self.meaning, self.origin))], list(self._costs())]
        return "\n\n".join("\n  ".join(block) for block in blocks)

    def _overview(self) -> str:
        launches = _count(len(self.launches), "launch", "launches")
        trips = _count(sum(launch.trips for launch in self.launches), "pass", "passes")
        workspace = f"a workspace of {spell_bytes(self.workspace_bytes)}"
        if not self.fused:
            return f"{launches}, {trips}. It does not fuse into one: values go through {workspace}"
        return f"{launches}, {trips}, fused" + f". The parts of the sweep meet in {workspace}" * (
            len(self.launches) > 1
        )

    def _costs(self) -> Iterator[str]:
        cost = self.estimate
        yield "Estimates by the cost model, not measurements"
        yield f"bytes moved: {spell_bytes(cost.bytes_moved)} (arguments and results: {spell_bytes(self.least_bytes)})"
        yield f"depth of the merge tree: {cost.merge_depth:,}"
        yield f"time: {spell_seconds(cost.seconds)}, bound by {cost.bound}"
        yield f"the hardware's limit: {spell_seconds(cost.limit)}"


def explain(spec: Spec, values: Mapping[str, Any], target: str | None, schedule: Schedule | str | None) -> Explanation:
    problem = spec.problem(values)
    program, resolved = problem.program, resolve_target(target, problem.device)
    choices = Choices(program, problem.sizes, resolved)
    given = as_schedule(schedule, resolved)
    chosen, origin = (given, "as given") if given else _choice(choices)
    solution = choices.solve(chosen)
    sizes = solution.all_sizes(problem.sizes)
    return Explanation(
        spec.name,
        str(resolved),
        {_label(array): _spell(array, sizes) for array in program.arrays},
        list(_operators(program)),
        [text for text in map(one_pass.describe, choices.launches) if text],
        [_summary(step, sizes) for step in solution.steps],
        len(choices.launches) <= 1,
        solution.workspace_offsets(problem.sizes)[-1],
        traffic(program, sizes),
        repr(solution.schedule),
        solution.schedule.describe(),
        origin,
        Costs(choices, solution, problem.sizes)(solution.schedule) if solution.steps else _NO_COST,
    )


def _choice(choices: Choices) -> tuple[Schedule | None, str]:
    stored = records.lookup(choices)
    if stored is None:
        return None, "the cost model's choice: this shape is not tuned"
    record, schedule = stored
    if not record.measured:
        return schedule, f"from the tuning records: ranked by the cost model on {record.date[:10]}, and not timed"
    found = f"{spell_seconds(record.seconds)} on {record.device}, with {spell_sizes(record.sizes)}"
    return schedule, f"tuned on {record.date[:10]}: measured at {found}"


def _operators(program: Program) -> Iterator[str]:
    folds = [node for node in walk(store.value for store in program.stores) if isinstance(node, Fold)]
    for merge in {fold.merge.name: fold.merge for fold in folds}.values():
        axes = dict.fromkeys(_axis(fold.axis) for fold in folds if fold.merge.name == merge.name)
        order = "commutative" if merge.commutative else "order is kept"
        yield f"{merge.name} over {', '.join(axes)}: {_count(len(merge.results), 'field')}, {order}"
    for name in dict.fromkeys(name for name, _ in open_conditions(program)):
        yield f"{name} needs data that meets its invariant: `verify` checks that"


def _summary(step: Step, sizes: Sizes) -> LaunchSummary:
    launch = step.launch
    return LaunchSummary(
        _axis(launch.sweep),
        launch.length(sizes),
        sizes[launch.sweep],
        volume((axis for axis in launch.parallel if not launch.split or axis != launch.split.part), sizes),
        dict(launch.inner),
        step.schedule.describe() or repr(step.schedule),
        list(_passes(launch)),
        step.schedule.keeps_rows,
        _labels(launch.reads),
        _labels(launch.writes),
        launch.redo is not None,
        launch.linked,
    )


def _passes(launch: Launch) -> Iterator[str]:
    for trip in passes(launch):
        work = [f"{'scan' if fold in launch.scans else 'reduce'} {fold.merge.name}" for fold in trip.carried]
        work = [*(f"recompute {fold.merge.name} from checkpoints" for fold in trip.replayed), *work]
        work += ["save checkpoints"] * bool(trip.checkpointed)
        work += [f"store {label}" for label in _labels(store.array for store in trip.stores)]
        yield f"{'in reverse, ' * trip.reverse}{', '.join(dict.fromkeys(work))}"


def _label(array: Array) -> str:
    if array.role == "result":
        return f"result {int(array.name.partition('.')[2]) + 1}"
    return "the workspace" if array.role == "workspace" else array.name


def _labels(arrays: Iterable[Array]) -> list[str]:
    return list(dict.fromkeys(map(_label, arrays)))


def _axis(name: str) -> str:
    return "batch" if name.startswith("_") else "parts" if name.startswith("part.") else name


def _spell(array: Array, sizes: Sizes) -> str:
    if array.role == "scalar":
        return "a number"
    return f"{array.dtype} [{spell_sizes({axis: sizes[axis] for axis in array.axes})}]"


def _count(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"
