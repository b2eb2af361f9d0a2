"""Stands in for the simulator with a real device, so that `pytest --simulate-on-gpu` holds a GPU to the contract."""

import numpy as np
import torch

from scanfold.codegen.simulator.running import POISON, _Place
from scanfold.runtime import cuda

MARGIN = 4096


def executable(simulator, problem):
    """The compiled kernels wherever they serve, as in the simulator."""
    own = cuda.load(simulator.origin.solution)
    same = problem.program.digest == own.solution.program.digest and all(problem.sizes.values())
    fixed = own.solution.fixed_sizes.items() <= problem.sizes.items()
    serves = same and fixed and all(kernel.fits(problem.sizes) for kernel in own.lowered.kernels)
    return own if serves else cuda.load(simulator.solve(problem))


def bind(simulator, problem):
    code = executable(simulator, problem)
    launch = code.bind(problem.sizes, problem.strides, "cuda:0") if code.solution.steps else lambda *addresses: None

    def run(*addresses):
        pairs = list(zip(problem.program.arrays, addresses, strict=True))
        places = [_Place.after(MARGIN, a, problem.sizes, problem.strides[a.name], address) for a, address in pairs]
        before = [np.full(place.end + MARGIN, POISON, np.uint8) for place in places]
        for place, memory in zip(places, before, strict=True):
            if place.array.role != "result":
                memory[place.start : place.end] = place.original
        copies = [torch.from_numpy(memory).cuda() for memory in before]
        moved = (copy.data_ptr() + place.first for copy, place in zip(copies, places, strict=True))
        launch(*(value if a.role == "scalar" else spot for (a, value), spot in zip(pairs, moved, strict=True)))
        for place, memory, copy in zip(places, before, copies, strict=True):
            after, inside = copy.cpu().numpy(), slice(place.start, place.end)
            if place.array.role == "result":
                place.elements(place.original)[...] = place.elements(memory[inside])[...] = place.elements(
                    after[inside]
                )
            assert np.array_equal(memory, after), f"a kernel wrote outside its results, near `{place.array.name}`"

    return run
