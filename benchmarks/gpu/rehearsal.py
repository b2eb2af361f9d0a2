"""Sends ordinary calls on CPU tensors to the CUDA back end, so that what is meant for a GPU can run without one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from scanfold.codegen.shipping.modules import plain_module
from scanfold.codegen.simulator.running import Simulation
from scanfold.runtime import dispatch
from scanfold.runtime.specs import Problem
from scanfold.schedules.targets import architecture

VARIABLE = "SCANFOLD_REHEARSE"  # Names the architecture, for the GPU tests.


@contextmanager
def on_the_simulator(arch: str, run: bool = True) -> Iterator[None]:
    """Each call leaves in the cache the code that it would need on such a GPU. Without `run`, it does no more."""

    def bind(dispatcher: dispatch.Dispatcher, problem: Problem) -> dispatch.Run:
        solution = dispatch.Dispatcher(dispatcher.spec, architecture(arch), dispatcher.schedule).solve(problem)
        module = plain_module(solution, problem.sizes)
        simulate = partial(Simulation(module.interface, module.source, arch), problem.sizes, problem.strides)
        return lambda *addresses: simulate(addresses) if run else None

    dispatch.forget_choices()
    try:
        with patch.multiple(dispatch.Dispatcher, _bind=bind, sets_aside=False):
            yield
    finally:
        dispatch.forget_choices()
