"""`sf.kernel`: declares a fused program over named axes, and all that can be done with one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from typing import TYPE_CHECKING, Any

from scanfold.calls import Caller
from scanfold.dsl.errors import definition_line, spec_error
from scanfold.proving import open_conditions
from scanfold.runtime.arrays import is_tensor
from scanfold.runtime.dispatch import Dispatcher
from scanfold.runtime.specs import Spec

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from scanfold.compiled import Compiled
    from scanfold.schedules.steps import Schedule
    from scanfold.schedules.tuner import Report
    from scanfold.sharding import Sharded
    from scanfold.verification import Verification


class Kernel(Caller):
    """Call it with NumPy arrays or torch tensors. Each method takes the arguments of a call first.

    With `backward=True`, a method is about the backward of that call. Compiled, it takes a cotangent for each float
    result and then the kernel's arguments.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(Dispatcher(spec))
        update_wrapper(self, spec.function, updated=())

    def __repr__(self) -> str:
        return f"<scanfold kernel {self.spec.name}>"

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return str(self.__dict__["__qualname__"])

    def _gathered(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], backward: bool, saving: bool = True
    ) -> tuple[Spec, Mapping[str, Any]]:
        values = self.spec.gather(args, kwargs)
        if not backward:
            return self.spec, values
        from scanfold.backward import backward_call

        return backward_call(self.spec, values, saving)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The same program as a plain sequential loop in float64, in NumPy. It updates nothing in place."""
        values = self.spec.gather(args, kwargs)
        results = self.spec.problem(values).reference(values)[1 if self.spec.updates else 0 :]
        return results[0] if len(results) == 1 else tuple(results)

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """How far the compiled kernel is from the reference on this data."""
        from scanfold.verification import verify

        return verify(self.spec, self._dispatch, args, kwargs)

    def explain(
        self,
        *args: Any,
        target: str | None = None,
        schedule: Schedule | str | None = None,
        backward: bool = False,
        **kwargs: Any,
    ) -> str:
        """The launches and passes, the bytes moved, the schedule and what bounds it."""
        from scanfold.explaining import explain

        return str(explain(*self._gathered(args, kwargs, backward), target, schedule))

    def schedules(self, *args: Any, target: str | None = None, backward: bool = False, **kwargs: Any) -> list[Schedule]:
        """The legal schedules, the cost model's choice first."""
        from scanfold.tuning import schedules

        return schedules(*self._gathered(args, kwargs, backward), target)

    def compile(
        self,
        *args: Any,
        target: str | None = None,
        schedule: Schedule | str | None = None,
        backward: bool = False,
        **kwargs: Any,
    ) -> Compiled:
        """Compiles for a target and a schedule: call the result, read `.source`, `.emit` it or `.simulate` it."""
        from scanfold.compiled import Compiled

        return Compiled(*self._gathered(args, kwargs, backward, saving=False), target, schedule)

    def tune(
        self, *args: Any, target: str | None = None, budget: float = 30, backward: bool = False, **kwargs: Any
    ) -> Report:
        """Times schedules for at most `budget` seconds, and stores the best for later calls."""
        from scanfold.tuning import tune

        return tune(*self._gathered(args, kwargs, backward), target, budget)

    def sharded(self, over: str, group: ProcessGroup | None = None) -> Sharded:
        """The kernel for ranks of `torch.distributed` that each hold a consecutive slice of the axis `over`."""
        from scanfold.sharding import Sharded

        return Sharded(self.spec, over, group)


def kernel(
    signature: str | Callable[..., str],
    *,
    constants: Sequence[str] = (),
    axis: str | None = None,
    updates: str | None = None,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Declares a kernel.

    signature:  the axes of each argument and result, as in "... n, n -> ... n"; or a function that returns that,
                given the kernel's arguments with each array as its `.shape`, `.ndim` and `.dtype`.
    constants:  positional parameters that are compile-time constants, as keyword-only ones always are.
    axis:       an axis that follows `...`, and that the kernel's parameter `axis` places among the batch.
    updates:    an argument that the first result is written to, in place, and not returned.

    >>> import numpy as np, scanfold as sf
    >>> @sf.kernel("... n -> ... n")
    ... def centred(x):
    ...     return x - sf.sum(x, over="n") / sf.size("n")
    >>> centred(np.array([1.0, 2.0, 6.0]))
    array([-2., -1.,  3.])
    """

    def declare(function: Callable[..., Any]) -> Kernel:
        if not callable(function):
            raise spec_error("sf.kernel needs a signature", 'Write it as @sf.kernel("... n -> ... n").')
        name = getattr(function, "__name__", "kernel").replace("<lambda>", "kernel")
        fixed = (constants,) if isinstance(constants, str) else tuple(constants)
        spec = Spec(name, function, signature, definition_line(function), fixed, axis, updates, vet=open_conditions)
        spec.validate()
        for parameter in spec.parameters.parameters.values():
            if is_tensor(parameter.default):
                problem = f"the default of `{parameter.name}` is a tensor, which would get no gradient"
                raise spec_error(problem, "Pass it in each call.", spec.line)
        return Kernel(spec)

    return declare
