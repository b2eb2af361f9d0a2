"""Chooses a schedule for each launch of a program."""

from importlib import import_module
from typing import cast

from scanfold.dsl.ir import Program
from scanfold.schedules.launches import Launch, Sizes, volume, with_parts
from scanfold.schedules.plan import NO_AXIS, bucket, grades, plan
from scanfold.schedules.steps import Backend, Estimate, Schedule, Solution, Step
from scanfold.schedules.targets import Target


def backend(target: Target) -> Backend:
    return cast(Backend, import_module(f"scanfold.schedules.{target.kind}"))


class Choices:
    """The plan of a program for one bucket of sizes, and the schedules of its heaviest launch, `main`."""

    def __init__(self, program: Program, sizes: Sizes, target: Target) -> None:
        self.program, self.target, self.launches = program, target, plan(program, sizes)
        inner = {axis: size for launch in self.launches for axis, size in launch.inner}
        buckets = {NO_AXIS: 1} | {axis: bucket(size) for axis, size in sizes.items()} | inner
        self.sizes = with_parts(buckets, self.launches)
        self._grades = grades(program, sizes) if target.kind == "cpu" else {}
        self.main = max(self.launches, key=self._work, default=None)

    def _work(self, launch: Launch) -> int:
        return sum(volume(node.axes, self.sizes) for node in launch.nodes)

    def ranked(self) -> list[tuple[Schedule, Estimate]]:
        """The legal schedules, the cost model's choice first."""
        return self.ranking(self.main, self.sizes) if self.main else []

    def ranking(self, launch: Launch, sizes: Sizes) -> list[tuple[Schedule, Estimate]]:
        """Likewise for any launch. `sizes` are buckets, with the parts that earlier steps have made."""
        model, likely = backend(self.target), self._graded(launch, sizes)
        estimates = (
            (s, model.estimate(launch, likely, s, self.target)) for s in model.space(launch, sizes, self.target)
        )
        return sorted(estimates, key=lambda pair: pair[1].seconds)

    def _graded(self, launch: Launch, sizes: Sizes) -> Sizes:
        graded = {launch.sweep, *(() if launch.group else self.program.channels)}
        return {**sizes, **{axis: size for axis, size in self._grades.items() if axis in graded and not launch.inner}}

    def solve(self, schedule: Schedule | None = None) -> Solution:
        """The other launches, and without `schedule` the main one too, take the cost model's choice."""
        model, sizes, steps = backend(self.target), self.sizes, list[Step]()
        main = Schedule()
        for launch in self.launches:
            if launch is self.main and schedule is not None:
                chosen = model.adapt(launch, sizes, schedule, self.target)
            else:
                chosen = self.ranking(launch, sizes)[0][0]
            main = chosen if launch is self.main else main
            steps += model.expand(launch, self._graded(launch, sizes), chosen, self.target)
            sizes = with_parts(sizes, (step.launch for step in steps))
        return Solution(self.program, self.target, main, tuple(steps))
