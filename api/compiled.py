"""A kernel compiled for one target and one schedule: call it, read its source, emit it or simulate it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.arrays import describe
from scanfold.runtime.dispatch import Dispatcher, Run, load, resolve_target
from scanfold.runtime.specs import Problem, Spec
from scanfold.schedules import records
from scanfold.schedules.parsing import as_schedule
from scanfold.schedules.steps import Schedule
from scanfold.schedules.targets import Target

if TYPE_CHECKING:
    from scanfold.codegen.shipping.modules import Module
    from scanfold.codegen.simulator.building import Sanitizer


class Compiled:
    """Lengths stay run-time values, so it also takes arguments of other sizes. It remembers compile-time constants."""

    def __init__(
        self, spec: Spec, values: Mapping[str, Any], target: str | Target | None, schedule: Schedule | str | None
    ) -> None:
        self.spec, self.problem = spec, spec.problem(values)
        self.target = resolve_target(target, self.problem.device)
        self._dispatch = Dispatcher(spec, self.target, as_schedule(schedule, self.target))
        self._values = {**values, **{name: describe(values[name]) for name in self.problem.arguments}}
        parameters = spec.parameters.parameters
        self._constants = [
            (at if found.kind != found.KEYWORD_ONLY else len(parameters), name, values[name])
            for at, (name, found) in enumerate(parameters.items())
            if name not in self.problem.arguments and values[name] is not found.default
        ]
        self.solution = self._dispatch.solve(self.problem)
        self.schedule = self.solution.schedule
        self._executable = load(self.solution)

    def __repr__(self) -> str:
        return f"<scanfold kernel {self.spec.name} for {self.target}: {self.schedule!r}>"

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return self._dispatch(args, self._with_constants(args, kwargs), out)

    def _with_constants(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not self._constants:
            return kwargs
        return {name: value for at, name, value in self._constants if at >= len(args)} | kwargs

    @property
    def source(self) -> str:
        """For a CUDA target the `.cu` that `emit` writes, and for a CPU its LLVM IR."""
        return self.module.source if self.target.kind == "cuda" else self._executable.source

    @cached_property
    def module(self) -> Module:
        return self._assemble(None)

    def _assemble(self, name: str | None) -> Module:
        from scanfold.codegen.shipping.assembly import assemble

        self._need_cuda("a module")
        return assemble(self.spec, self._values, self.problem, self.solution, self._dispatch.schedule is None, name)

    def _need_cuda(self, what: str) -> None:
        if self.target.kind != "cuda":
            problem = f"{what} is CUDA code, but this kernel is compiled for the CPU ({self.target.arch})"
            raise ArgumentError(f'{problem}. Compile it with a target such as "sm_90", which needs no GPU')

    def simulate(self, *args: Any, sanitize: Sanitizer = None, seed: int = 0, out: Any = None, **kwargs: Any) -> Any:
        """Runs the CUDA source, launcher included, on the CPU, and gives what a call would.

        sanitize:  "address" also finds accesses out of bounds, and "thread" data races.
        seed:      picks the order in which blocks start and threads run.
        """
        self._need_cuda("what the simulator runs")
        return _Simulator(self, sanitize, seed)(args, self._with_constants(args, kwargs), out)

    def _module_for(self, problem: Problem) -> Module:
        """The emitted module if it serves the problem, less the kernels that these sizes cannot reach."""
        from scanfold.codegen.shipping.modules import interface_of, lowered, plain_module

        solution = self._dispatch.solve(problem)
        same = problem.program.digest == self.problem.program.digest
        if not same or not interface_of(self.solution, self.problem.sizes).accepts(problem.sizes):
            return plain_module(solution, problem.sizes)
        if solution is not self.solution:
            untuned = self._dispatch.schedule is not None or not records.buckets(problem.program, self.target)
            if not untuned or not all(kernel.fits(problem.sizes) for kernel in lowered(self.solution).kernels):
                return (
                    self.module
                    if self.module.interface.accepts(problem.sizes)
                    else plain_module(solution, problem.sizes)
                )
        return plain_module(self.solution, self.problem.sizes)


class _Simulator(Dispatcher):
    """Takes arguments as any call does, and runs them on the simulator."""

    def __init__(self, compiled: Compiled, sanitize: Sanitizer, seed: int) -> None:
        super().__init__(compiled.spec, compiled.target)
        self.compiled, self.sanitize, self.seed = compiled, sanitize, seed

    def _bind(self, problem: Problem) -> Run:
        from scanfold.codegen.simulator.running import Simulation

        if any(item.holder == "nothing" for item in problem.arguments.values()):
            raise ArgumentError("sf.like stands for an array with no data. Pass real arrays to simulate a kernel")
        if problem.device != "cpu":
            raise ArgumentError(f"the simulator runs on the CPU, but the arguments are on {problem.device}. Move them")
        module = self.compiled._module_for(problem)
        simulation = Simulation(module.interface, module.source, module.arch, self.sanitize, self.seed)
        return lambda *addresses: simulation(problem.sizes, problem.strides, addresses)
