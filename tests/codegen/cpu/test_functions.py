"""The vector math functions against NumPy at a higher precision."""

from functools import cache

import numpy as np
import pytest
from scipy import special
from support.backends import CPUS

import scanfold as sf

EXACT = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(special.log_expit(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "exp of -|x|": lambda x: np.exp(-np.abs(x)),
}
MOST_ULP = 4


@sf.kernel("n -> n")
def function(x, *, name):
    return getattr(sf, name)(x) if name.isidentifier() else sf.exp(-abs(x))


@cache
def compiled(name, dtype, target):
    return function.compile(sf.like(1 << 16, dtype), name=name, target=target)


def worst_error(name, x):
    """In units of the last place. Where the exact result is NaN or rounds to infinity, so must ours."""
    got = [compiled(name, x.dtype, target)(x, name=name) for target in CPUS]
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.float64 if x.dtype == np.float32 else np.longdouble))
        rounded = exact.astype(x.dtype)
        finite = np.isfinite(rounded)
        for own in got:
            np.testing.assert_array_equal(own[~finite], rounded[~finite])
        below_top = np.minimum(np.abs(rounded[finite]), np.finfo(x.dtype).max * 0.75)
        exact, ulp = exact[finite], np.spacing(below_top)
        return np.max([np.max(np.abs(own[finite] - exact) / ulp, initial=0) for own in got])


def edges(dtype):
    info = np.finfo(dtype)
    limits = [info.max, info.tiny, info.smallest_subnormal]
    points = np.array([0, 0.5, 1, 2, np.inf, np.nan, *limits, *np.log(limits), *np.log2(limits)], dtype)
    with np.errstate(over="ignore"):
        around = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))])
    return np.concatenate([around, -around])


@pytest.mark.parametrize("name", EXACT)
def test_float32_is_within_four_ulp_across_the_range(name):
    spread = np.arange(0, 1 << 32, 8191, dtype=np.int64).astype(np.uint32).view(np.float32)
    assert worst_error(name, np.concatenate([spread, edges(np.float32)])) <= MOST_ULP


@pytest.mark.parametrize("name", EXACT)
def test_float64_is_within_four_ulp_across_the_range(name):
    draw = np.random.default_rng(0)
    anything = draw.integers(0, 1 << 64, 20_000, np.uint64).view(np.float64)
    usual = np.concatenate([draw.uniform(-scale, scale, 10_000) for scale in (1, 40, 750)])
    assert worst_error(name, np.concatenate([anything, usual, edges(np.float64)])) <= MOST_ULP


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "exp of -|x|"])
def test_exp_has_the_same_bits_in_a_vector_of_any_width(name, dtype):
    x = np.random.default_rng(0).uniform(-110, 90, 64).astype(dtype)
    widths = [sf.CpuSchedule("n", tile=tile, unroll=4) for tile in (1, 2, 4, 8, 64)]
    assert len({function.compile(x, name=name, schedule=s)(x, name=name).tobytes() for s in widths}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_every_float32_is_within_four_ulp(name):
    step = np.arange(1 << 22, dtype=np.uint32)
    worst = max(worst_error(name, (step + np.uint32(start)).view(np.float32)) for start in range(0, 1 << 32, 1 << 22))
    print(f"{name}: {worst:.2f} ulp")
    assert worst <= MOST_ULP
