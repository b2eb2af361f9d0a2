"""Fills the cache with the CUDA source of every row of the benchmark, for a host that has no TVM to make it."""

import sys
from functools import partial

import torch

from benchmarks.gpu.cases import Case, cases
from benchmarks.gpu.measuring import TUNED_CANDIDATES, call_of, empty_inputs, prepared
from benchmarks.gpu.rehearsal import on_the_simulator
from scanfold.runtime.dispatch import load
from scanfold.schedules import targets, tuner
from scanfold.schedules.choice import Choices


def warm(case: Case, arch: str) -> None:
    """The calls are real ones, autograd's too, but run no kernel. So their tensors are never touched, or paid for."""
    with on_the_simulator(arch, run=False):
        for sized in (case, case.shrunk()):
            prepared(sized, partial(case.kernel, **case.options), empty_inputs(sized, "cpu"), torch.empty_like)()
    spec, values = call_of(case)
    problem = spec.problem(values)
    choices = Choices(problem.program, problem.sizes, targets.architecture(arch))
    for schedule in tuner.contest(choices, problem.sizes, TUNED_CANDIDATES).schedules:
        load(choices.solve(schedule))


if __name__ == "__main__":
    for row in cases(sys.argv[2]):
        print(f"compiling {row.name}", flush=True)
        warm(row, sys.argv[1])
