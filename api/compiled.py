"""A kernel compiled for one target and one schedule."""

from collections.abc import Mapping
from typing import Any

from scanfold.runtime.dispatch import Dispatcher, load, resolve_target
from scanfold.runtime.specs import Spec
from scanfold.schedules.steps import Schedule


class Compiled:
    """Lengths stay run-time values, so it also takes arguments of other sizes."""

    def __init__(
        self, spec: Spec, values: Mapping[str, Any], target: str | None, schedule: Schedule | str | None
    ) -> None:
        self.spec, self.problem = spec, spec.problem(values)
        self.target = resolve_target(target, self.problem.device)
        assert not isinstance(schedule, str)
        self._dispatch = Dispatcher(spec, self.target, schedule)
        self.solution = self._dispatch.solve(self.problem)
        self.schedule = self.solution.schedule
        self._executable = load(self.solution)

    @property
    def source(self) -> str:
        return self._executable.source

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return self._dispatch(args, kwargs, out)
