"""The traps of TVM that the CPU back end works round, and the processors that it compiles for."""

import numpy as np
import pytest

import scanfold as sf
from scanfold.schedules import targets
from scanfold.schedules.cpu_costs import streamed_eighths

SPECIAL = np.array([np.inf, -np.inf, np.nan, 0.0, -0.0, 1e30, 1.5] * 5, np.float32)


def test_arithmetic_is_not_simplified():
    @sf.kernel("n, n -> n, n, n, n, n, n, n")
    def identities(x, y):
        return x * 0, 0 / x, x - x, (x + y) - y, x != x, ~(x < y), x / 0.0

    x, y = SPECIAL, np.roll(SPECIAL, 1)
    with np.errstate(all="ignore"):
        expected = x * 0, 0 / x, x - x, (x + y) - y, x != x, ~(x < y), x / 0.0
    for got, wanted in zip(identities(x, y), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_maximum_and_minimum_keep_a_nan_on_either_side():
    @sf.kernel("i, j -> i j, i j, i")
    def extremes(x, y):
        return sf.maximum(x, y), sf.minimum(x, y), sf.maximum(x, 1)

    x, y = SPECIAL[:, None], SPECIAL
    expected = np.maximum(x, y), np.minimum(x, y), np.maximum(y, 1)
    for got, wanted in zip(extremes(y, y), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_and_never_trap(dtype):
    @sf.kernel("i, j -> i j, i j, i j, i j, i j, i j, i j, i j")
    def integers(x, y):
        return x + y > x, x - y, x * y, x // y, x % y, x << y, x >> y, sf.gcd(x, y)

    info = np.iinfo(dtype)
    y = np.array([0, 1, 2, 7, 64, 100, info.max, info.min, *([-1, -7] if info.min else [])], dtype)
    x = y[:, None]
    with np.errstate(all="ignore"):
        expected = x + y > x, x - y, x * y, x // y, x % y, x << y, x >> y, np.gcd(x, y)
    for got, wanted in zip(integers(y, y), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_scaled_value_cancels_against_its_own_maximum():
    @sf.kernel("n -> n")
    def weights(x):
        return sf.exp(x * 0.3 - sf.max(x * 0.3, over="n"))

    np.testing.assert_array_equal(weights(np.full(40, 1e30, np.float32)), 1)


def test_a_long_chain_of_operations_compiles():
    @sf.kernel("n -> n")
    def logistic(x):
        for _ in range(400):
            x = 2.5 * x * (1 - x)
        return x

    np.testing.assert_allclose(logistic(np.linspace(0.1, 0.9, 9, dtype=np.float32)), 0.6, rtol=1e-5)


def test_results_that_bypass_the_cache_are_right_at_any_alignment():
    x = np.random.default_rng(0).random((3, 1001), np.float32)
    compiled = sf.ops.cumsum.compile(x, schedule=sf.CpuSchedule("n", unroll=2, streaming=True))
    assert "nontemporal" in compiled.source
    np.testing.assert_allclose(compiled(x), x.cumsum(-1, np.float64), rtol=1e-6)


def test_results_that_partly_fit_the_cache_are_written_whole():
    x = np.random.default_rng(0).integers(9, size=(25, 128_000)).astype(np.float32)
    compiled = sf.ops.cumsum.compile(x, schedule=sf.CpuSchedule("n", unroll=2, streaming=True))
    assert 0 < streamed_eighths(compiled.solution.program.arrays, {"_0": 25, "n": 128_000}) < 8
    np.testing.assert_array_equal(compiled(x, out=np.zeros_like(x)), x.cumsum(-1))


@pytest.mark.parametrize(("arch", "lanes"), [("x86-64-v4", 16), ("x86-64-v3", 8), ("x86-64", 4), ("aarch64", 4)])
def test_the_vector_width_comes_from_the_target(arch, lanes):
    series, matrix = sf.like((2, 64, 300), "bfloat16"), sf.like((2, 16, 300), "bfloat16")
    schedule = sf.CpuSchedule("d", "d", block=32, tile=64)
    arguments = series, series, sf.like((64, 16)), matrix, matrix
    source = sf.ops.selective_scan.compile(*arguments, delta_softplus=True, target=arch, schedule=schedule).source
    assert f"fmul <{lanes} x float>" in source
    assert f"fmul <{2 * lanes} x float>" not in source
    assert f'target triple = "{"aarch64" if arch == "aarch64" else "x86_64"}' in source or arch == targets.host().arch


def test_code_for_another_processor_is_never_run():
    x, other = np.ones((4, 100), np.float32), "aarch64" if targets.host().arch != "aarch64" else "x86-64-v3"
    foreign = sf.ops.cumsum.compile(x, target=other)
    with pytest.raises(sf.ArgumentError, match=other):
        foreign(x)
    native = sf.ops.cumsum.compile(x, schedule=foreign.schedule)
    assert native.source != foreign.source
    np.testing.assert_array_equal(native(x), x.cumsum(-1))
