"""A kernel compiled for one target and one schedule: call it, read its source, emit it or simulate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scanfold.calls import Caller
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.arrays import describe
from scanfold.runtime.dispatch import Dispatcher, Run, load, resolve_target
from scanfold.runtime.specs import Problem, Spec
from scanfold.schedules import records
from scanfold.schedules.parsing import as_schedule
from scanfold.schedules.steps import Schedule
from scanfold.schedules.targets import Target

if TYPE_CHECKING:
    from scanfold.backward import Derivative
    from scanfold.codegen.shipping.modules import Module
    from scanfold.codegen.simulator.building import Sanitizer


class Compiled(Caller):
    """Lengths stay run-time values, so it also takes arguments of other sizes. It remembers compile-time constants."""

    def __init__(
        self, spec: Spec, values: Mapping[str, Any], target: str | Target | None, schedule: Schedule | str | None
    ) -> None:
        self.problem = spec.problem(values)
        self.target = resolve_target(target, self.problem.device)
        self._dispatcher = Dispatcher(spec, self.target, as_schedule(schedule, self.target))
        super().__init__(self._dispatcher)
        self._values = {**values, **{name: describe(values[name]) for name in self.problem.arguments}}
        parameters = spec.parameters.parameters
        self._constants = [
            (at if found.kind != found.KEYWORD_ONLY else len(parameters), name, values[name])
            for at, (name, found) in enumerate(parameters.items())
            if name not in self.problem.arguments and values[name] is not found.default
        ]
        self.solution = self._dispatcher.solve(self.problem)
        self.schedule = self.solution.schedule
        self._executable = load(self.solution)

    def __repr__(self) -> str:
        return f"<scanfold kernel {self.spec.name} for {self.target}: {self.schedule!r}>"

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return super().__call__(*args, out=out, **self._with_constants(args, kwargs))

    def vjp(self, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        return super().vjp(*args, **self._with_constants(args, kwargs))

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
        return assemble(self.spec, self._values, self.problem, self.solution, self._dispatcher.schedule is None, name)

    def _need_cuda(self, what: str) -> None:
        if self.target.kind != "cuda":
            problem = f"{what} is CUDA code, but this kernel is compiled for the CPU ({self.target.arch})"
            raise ArgumentError(f'{problem}. Compile it with a target such as "sm_90", which needs no GPU')

    def emit(
        self,
        folder: str | PathLike[str],
        *,
        name: str | None = None,
        backward: bool = False,
        ptx: bool = False,
        cubin: bool = False,
        library: bool = False,
    ) -> list[Path]:
        """Writes a `.cu` and a `.h` with a C interface, a manifest, CMake files and a self-test, and gives their paths.

        name:      what the files and the C functions are called, by default after the kernel.
        backward:  adds the module `<name>_backward`, which gives the gradients.
        ptx, cubin, library:  add these binaries, and so need a CUDA compiler.
        """
        from scanfold.backward import backward_call
        from scanfold.codegen.shipping.emitting import module_files, write
        from scanfold.codegen.shipping.names import module_name

        if name is not None and (usable := module_name(str(name))) != name:
            raise ArgumentError(f"a module's name is a C identifier that no system header has, such as {usable!r}")
        if not isinstance(folder, str | PathLike):
            raise ArgumentError(f"`folder` is a path, not {folder!r}")
        module = self.module if name is None else self._assemble(name)
        files = module_files(module, self.problem, ptx, cubin, library)
        if backward:
            derived = Compiled(*backward_call(self.spec, self._values, saving=False), self.target, None)
            files |= module_files(derived._assemble(f"{module.name}_backward"), derived.problem, ptx, cubin, library)
        return write(Path(folder).expanduser(), files)

    def simulate(self, *args: Any, sanitize: Sanitizer = None, seed: int = 0, out: Any = None, **kwargs: Any) -> Any:
        """Runs the CUDA source, launcher included, on the CPU, and gives what a call would.

        sanitize:  "address" also finds accesses out of bounds, and "thread" data races.
        seed:      picks the order in which blocks start and threads run.
        """
        self._need_cuda("what the simulator runs")
        simulator = _Simulator(self.spec, self._dispatcher.schedule, self, sanitize, seed)
        return _Simulated(simulator)(*args, out=out, **self._with_constants(args, kwargs))

    def module_for(self, problem: Problem) -> Module | None:
        """The module if it serves a problem, less the kernels that these sizes cannot reach, which slow its build."""
        from scanfold.codegen.shipping.modules import interface_of, lowered, plain_module

        own, sizes = self.solution, problem.sizes
        if problem.program.digest != own.program.digest or not interface_of(own, self.problem.sizes).accepts(sizes):
            return None
        alone = self._dispatcher.schedule is not None or not records.buckets(own.program, self.target)
        if alone and all(kernel.fits(sizes) for kernel in lowered(own).kernels):
            return plain_module(own, self.problem.sizes)
        return self.module if self.module.interface.accepts(sizes) else None


class _Simulator(Dispatcher):
    """Takes arguments as any call does, and runs them on the simulator."""

    sets_aside = False

    def __init__(self, spec: Spec, schedule: Schedule | None, origin: Compiled, sanitize: Sanitizer, seed: int) -> None:
        super().__init__(spec, origin.target, schedule)
        self.origin, self.sanitize, self.seed = origin, sanitize, seed

    def _bind(self, problem: Problem) -> Run:
        from scanfold.codegen.shipping.modules import plain_module
        from scanfold.codegen.simulator.running import Simulation

        if problem.device != "cpu":
            raise ArgumentError(f"the simulator runs on the CPU, but the arguments are on {problem.device}. Move them")
        module = self.origin.module_for(problem) or plain_module(self.solve(problem), problem.sizes)
        simulation = Simulation(module.interface, module.source, module.arch, self.sanitize, self.seed)
        return lambda *addresses: simulation(problem.sizes, problem.strides, addresses)


class _Simulated(Caller):
    """Tensors that require grad get their gradients from the simulator too."""

    def _relative(self, spec: Spec, derivative: Derivative) -> Caller:
        own = self._dispatch
        assert isinstance(own, _Simulator)
        schedule = None if spec is derivative.backward else own.schedule
        return _Simulated(_Simulator(spec, schedule, own.origin, own.sanitize, own.seed))
