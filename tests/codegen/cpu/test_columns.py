"""Sweeps along a leading axis, with columns across the lanes: short ones, bands of long ones, and ragged ends."""

import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest
from scipy import special
from support.backends import CPUS, WITHOUT_MASKS, assert_close, normal, slow

import scanfold as sf
from scanfold.schedules.cpu_tiling import Tiling, has_short_columns


def across(kernel, *data, block=64, tile=64, unroll=2, target=None, **knobs):
    schedule = sf.CpuSchedule("_0", "_0", block, tile, unroll, **knobs)
    return kernel.compile(*data, axis=0, schedule=schedule, target=target)


def before_a_forbidden_page(values):
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    placed = memory[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype).reshape(values.shape)
    placed[...] = values
    return placed


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, slow(np.float64), slow(np.int8)])
@pytest.mark.parametrize("target", WITHOUT_MASKS, ids=str)
def test_a_ragged_end_touches_nothing_beyond_it(target, dtype):
    compiled = across(sf.ops.cumsum, np.ones((3, 40), dtype), target=target)
    for width in range(2, 41):
        x = before_a_forbidden_page((np.arange(3 * width).reshape(3, width) % 13).astype(dtype))
        out = before_a_forbidden_page(np.zeros_like(compiled(x, axis=0)))
        np.testing.assert_array_equal(compiled(x, axis=0, out=out).astype(float), x.astype(float).cumsum(0))


@pytest.mark.parametrize("target", CPUS, ids=str)
def test_a_ragged_end_that_is_scaled_in_place_touches_nothing_beyond_it(target):
    compiled = across(sf.ops.softmax, normal(20, 40), tile=4, target=target)
    for width in range(2, 41):
        x, out = (before_a_forbidden_page(normal(20, width)) for _ in range(2))
        assert_close(compiled(x, axis=0, out=out), special.softmax(x.astype(float), axis=0))


def test_a_short_sum_that_leaves_the_range_of_float32_comes_back():
    @sf.kernel("... n -> ...", axis="n")
    def total(x, axis):
        return sf.sum(x, over="n")

    x = normal(5, 70)
    x[:3, 33] = 3e38, 3e38, -3e38
    compiled = across(total, x, tile=8, resident=True)
    (step,) = compiled.solution.steps
    assert has_short_columns(step.launch, step.schedule)
    np.testing.assert_allclose(compiled(x, axis=0), x.astype(float).sum(0), rtol=1e-5, atol=1e-6)


def test_a_short_scan_keeps_small_terms():
    x = np.ones((64, 1003), np.float32)
    x[0], x[-1] = 1e8, -1e8
    assert (sf.ops.cumsum(x, axis=0)[-1] == 62).all()


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "logcumsumexp"])
@pytest.mark.parametrize(("length", "knobs"), [(21, {}), (300, {"split": 64})], ids=["short", "bands"])
def test_masks_and_special_values(name, length, knobs):
    kernel, x = getattr(sf.ops, name), normal(length, 100) * 30
    x[: length // 2, 0], x[:, 1], x[5, 2], x[-1, 3], x[-1, 4] = -np.inf, -np.inf, np.nan, np.inf, 1e4
    assert_close(across(kernel, x, resident=True, **knobs)(x, axis=0), kernel.reference(x, axis=0))


def test_long_columns_go_by_bands_by_default():
    x = normal(5000, 200)
    schedule = sf.ops.softmax.schedules(x, axis=0, target="x86-64-v3")[0]
    assert schedule.resident and schedule.split == schedule.tile
    assert_close(sf.ops.softmax.compile(x, axis=0, schedule=schedule)(x, axis=0), special.softmax(x.astype(float), 0))


def test_narrow_rows_are_streamed_a_few_at_a_time():
    a, b = np.tanh(normal(301, 64)), normal(301, 64, seed=1)
    compiled = across(sf.ops.linear_recurrence, a, b, unroll=1, streaming=True)
    (step,) = compiled.solution.steps
    tiling = Tiling(step.launch, step.schedule, compiled.target)
    assert {tiling.strip(stage) for stage in tiling.pipeline.nests if stage.serial == "t"} == {2}
    assert_close(compiled(a, b, axis=0), sf.ops.linear_recurrence.reference(a, b, axis=0))
