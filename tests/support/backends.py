"""Runs one kernel on each back end, and compares results with values from outside."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from scanfold.runtime.arrays import to_numpy
from scanfold.schedules.targets import host

TARGETS = {"cpu": "cpu", "simulator": "sm_90"}
# A processor with AVX-512 also runs the code of those without it, which differs in its masks and exponentials.
CPUS = [host(), *([replace(host(), arch="x86-64-v3")] if host().arch == "x86-64-v4" else [])]
_LEVELS = ("x86-64-v3", "x86-64-v2") if host().arch in ("x86-64-v4", "x86-64-v3") else (host().arch,)
WITHOUT_MASKS = [replace(host(), arch=arch) for arch in _LEVELS]
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "complex64": 2e-5}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Each compiled kernel takes seconds to build, so most checks leave one or both back ends to the slow tests.
everywhere = pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
on_the_cpu = pytest.mark.parametrize("backend", ["reference", "cpu", slow("simulator")])
in_the_reference = pytest.mark.parametrize("backend", ["reference", slow("cpu"), slow("simulator")])


def runner(backend, kernel, *args, schedule=None, **kwargs):
    """A function that runs the kernel, compiled for arguments like these."""
    if backend == "reference":
        return kernel.reference
    if backend == "cpu" and schedule is None:
        return kernel
    compiled = kernel.compile(*args, target=TARGETS[backend], schedule=schedule, **kwargs)
    return compiled if backend == "cpu" else compiled.simulate


def run(backend, kernel, *args, schedule=None, **kwargs):
    return runner(backend, kernel, *args, schedule=schedule, **kwargs)(*args, **kwargs)


def varied_schedules(backend, kernel, *args, most=None, **kwargs):
    """The default, then others until each value of each knob has been used."""
    if backend == "reference":
        return [None]
    space = kernel.schedules(*args, target=TARGETS[backend], **kwargs)
    knobs = {schedule: set(asdict(schedule).items()) for schedule in space}
    chosen, unseen = space[:1], set().union(*knobs.values())
    while chosen and (unseen := unseen - knobs[chosen[-1]]):
        chosen.append(max(space, key=lambda schedule: len(knobs[schedule] & unseen)))
    return chosen[:most] or [None]


def with_schedules(cpu=1, simulator=0):
    """Gives a test `way`: the reference, this many schedules of each back end, and in the slow tests every knob."""
    counts = {"cpu": cpu, "simulator": simulator}
    ways = [pytest.param(("reference", 1), id="reference")]
    ways += [pytest.param((backend, most), id=backend) for backend, most in counts.items() if most]
    ways += [pytest.param((backend, None), id=f"{backend}-all", marks=pytest.mark.slow) for backend in counts]
    return pytest.mark.parametrize("way", ways)


def runners(way, kernel, *args, **kwargs):
    """A function for each schedule. They take other lengths too; a failing test shows the last schedule used."""
    backend, most = way
    for schedule in varied_schedules(backend, kernel, *args, most=most, **kwargs):
        print(schedule)
        yield runner(backend, kernel, *args, schedule=schedule, **kwargs)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def assert_close(got, expected, tolerance=None, note=""):
    """Within a share of the largest finite value; integers, infinities and NaN exactly. Tuples hold several results."""
    for result, wanted in zip(listed(got), listed(expected), strict=True):
        result, wanted = to_numpy(result), to_numpy(wanted)
        assert result.shape == wanted.shape, note
        if result.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted, err_msg=note)
            continue
        share = tolerance or TOLERANCES.get(result.dtype.name, 1e-11)
        result, wanted = (side.astype(complex if np.iscomplexobj(side) else float) for side in (result, wanted))
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        np.testing.assert_allclose(result, wanted, rtol=0, atol=share * largest, err_msg=note)


def normal(*shape, dtype=np.float32, seed=0):
    """Seeded by the shape too, so that the arguments of one call differ."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.normal(size=shape)
    return np.asarray(values + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)
