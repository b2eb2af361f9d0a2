"""`sf.recurrence`: declares the body of a loop, and scans with the operator that is derived from it."""

from collections.abc import Callable
from typing import Any, overload

from scanfold.dsl import recurrences
from scanfold.dsl.proofs import Proof
from scanfold.dsl.recurrence_steps import Step, declare_step
from scanfold.runtime.lemmas import is_settled

StepFunction = Callable[..., Any]


class Recurrence:
    """A loop `state = step(state, *inputs)`. `initial` and the results are the loop's own state."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.__name__, self.__doc__ = step.name, step.function.__doc__

    def __repr__(self) -> str:
        return f"<scanfold recurrence {self.__name__}>"

    def __call__(self, state: Any, *inputs: Any) -> Any:
        """One step, as it was written."""
        return self.step.function(state, *inputs)

    def check(self) -> Proof:
        """Derives the operator for real inputs, and proves that it agrees with the step."""
        return recurrences.check(self.step, is_settled)

    def scan(
        self,
        *inputs: Any,
        over: str,
        initial: Any = None,
        reverse: bool = False,
        exclusive: bool = False,
        reset: Any = None,
        return_final: bool = False,
    ) -> Any:
        """The state after each step, or with `exclusive` before it; with `return_final`, also the last.

        The loop starts from `initial`, by default 0, and again from 0 at each position where `reset` is true.
        """
        states, final = recurrences.scan(self.step, is_settled, inputs, over, initial, reverse, exclusive, reset)
        return (states, final) if return_final else states

    def reduce(self, *inputs: Any, over: str, initial: Any = None, reverse: bool = False, reset: Any = None) -> Any:
        """The state after the last step."""
        return recurrences.scan(self.step, is_settled, inputs, over, initial, reverse, False, reset)[1]


@overload
def recurrence(step: StepFunction, /, *, fields: Any = None) -> Recurrence: ...
@overload
def recurrence(*, fields: Any = None) -> Callable[[StepFunction], Recurrence]: ...
def recurrence(
    step: StepFunction | None = None, /, *, fields: Any = None
) -> Recurrence | Callable[[StepFunction], Recurrence]:
    """Declares a loop by its body, `step(state, *inputs)`. Its operator is derived and proved when first used.

    `fields` gives the state's shape and least types, as for an operator, or is a NamedTuple class. Without it they
    come from `initial` and from the step.

    >>> import numpy as np, scanfold as sf
    >>> discounted = sf.recurrence(lambda total, reward: 0.25 * total + reward)
    >>> @sf.kernel("t -> t")
    ... def returns(reward):
    ...     return discounted.scan(reward, over="t")
    >>> returns(np.array([16.0, 8.0, 4.0, 2.0])).tolist()
    [16.0, 12.0, 7.0, 3.75]
    """
    if step is None:
        return lambda function: Recurrence(declare_step(function, fields))
    return Recurrence(declare_step(step, fields))
