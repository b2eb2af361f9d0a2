"""Random programs, on random shapes, strides, types, special values and schedules, compute what the reference does."""

import random

import numpy as np
import pytest
from support.backends import TARGETS, listed, run, slow
from support.programs import draw_arguments, draw_dtype, draw_program, draw_sizes

# A share of the largest value, or of 1. Chained folds of a thousand elements lose some digits; a fault loses all.
TOLERANCES = {"float64": 1e-9, "float32": 3e-4, "float16": 2e-3, "bfloat16": 1e-2}
SPECIALS = [(), (), (), (0.0,), (np.nan,), (-np.inf, np.inf, np.nan)]


def seeds(quick, every):
    return pytest.mark.parametrize("seed", [seed if seed < quick else slow(seed) for seed in range(every)])


def check(backend, seed, layered):
    rng, dtype = random.Random(f"choices {seed}"), draw_dtype(f"dtype {seed}")
    program = draw_program(seed, layered=layered)
    sizes, specials = draw_sizes(program, f"sizes {seed}"), rng.choice(SPECIALS)
    arguments = draw_arguments(program, seed, sizes, dtype, layouts=True, specials=specials)
    before = [np.array(argument) for argument in arguments]
    space = program.kernel.schedules(*arguments, target=TARGETS[backend]) if rng.random() < 0.6 else []
    schedule = rng.choice(space) if space else None
    print(program.source, sizes, np.dtype(dtype), specials, [item.strides for item in arguments], schedule, sep="\n")
    results = run(backend, program.kernel, *arguments, schedule=schedule)
    for got, expected in zip(listed(results), listed(program.kernel.reference(*arguments)), strict=True):
        largest = np.abs(expected).max(initial=1, where=np.isfinite(expected))
        tolerance = TOLERANCES[np.dtype(dtype).name] * largest
        np.testing.assert_allclose(got.astype(float), expected, rtol=0, atol=tolerance)
    for argument, original in zip(arguments, before, strict=True):
        assert argument.tobytes() == original.tobytes()


both_shapes = pytest.mark.parametrize("layered", [False, True], ids=["free", "layered"])


@both_shapes
@seeds(quick=12, every=300)
def test_on_the_cpu(seed, layered):
    check("cpu", seed, layered)


@both_shapes
@seeds(quick=4, every=150)
def test_in_the_simulator(seed, layered):
    check("simulator", 1000 + seed, layered)
