"""Helpers for tests of CUDA code: the simulator, NVIDIA's compilers and the device, if there is one."""

from functools import cache

import pytest

from scanfold.codegen import toolchain
from scanfold.codegen.simulator.running import SimulationError
from scanfold.dsl.errors import ToolchainError
from scanfold.runtime import cuda

__all__ = ["SimulationError", "binary", "resources", "simulate_sanitized", "skip_without_gpu"]


@cache
def _no_gpu():
    try:
        cuda.device_target("cuda")
    except ToolchainError as error:
        return str(error)
    import torch

    return None if torch.cuda.is_available() else "this build of torch has no CUDA"


def skip_without_gpu():
    if reason := _no_gpu():
        pytest.skip(reason)


def simulate_sanitized(compiled, *args, seeds=(0, 1), **kwargs):
    """The results under the address sanitizer, and under the race detector with each seed."""
    runs = [("address", seeds[0]), *(("thread", seed) for seed in seeds)]
    return [compiled.simulate(*args, sanitize=sanitize, seed=seed, **kwargs) for sanitize, seed in runs]


def binary(compiled, compiler=None):
    """The cubin, PTX and resources of the kernels that run at the compiled sizes."""
    return toolchain.compile_device(cuda.load(compiled.solution).source, compiled.target.arch, compiler)


def resources(compiled):
    """Registers and spills of each kernel, in the order of their launches."""
    return cuda.load(compiled.solution).resources
