"""Short rows that follow each other in memory, scanned as one long row."""

import numpy as np
import pytest
from support.backends import CPUS, assert_close, normal, slow

import scanfold as sf
from scanfold.ops.cumulative import add, affine
from scanfold.schedules.cpu_joins import join
from scanfold.schedules.cpu_tiling import Tiling


@sf.kernel("b r n, b r n, b, () -> b r n, b r n", constants="reverse")
def two_scans(a, x, start, rate, reverse):
    """Scalars, a start, both views, and a scan of a scan."""
    h = affine.scan((a * (rate * 0.5), x + start), over="n", initial=(1, 3), reverse=reverse)[1]
    return h, add.scan(h, over="n", exclusive=True, reverse=reverse)


def joined(kernel, *data, tile, rows="r", sweep="n", target=None, streaming=False, **constants):
    schedule = sf.CpuSchedule(sweep, rows, block=128, tile=tile, resident=True, streaming=streaming)
    compiled = kernel.compile(*data, **constants, schedule=schedule, target=target)
    (step,) = compiled.solution.steps
    assert join(Tiling(step.launch, step.schedule, compiled.target))
    return compiled


def arguments(rows, length, dtype=np.float32):
    a, x = (normal(2, rows, length, dtype=dtype, seed=seed) for seed in range(2))
    return np.tanh(a), x, np.array([1, -2], dtype), 1.5


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64), slow(np.float16), slow(np.complex64)])
@pytest.mark.parametrize(("tile", "reverse"), [(16, False), (64, True), slow(4, True), slow(256, False)])
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_every_length_and_rows_left_over(target, tile, reverse, dtype):
    compiled = joined(two_scans, *arguments(200, tile, dtype), tile=tile, target=target, reverse=reverse)
    for length in range(2, tile + 1, 1 + tile // 32):
        data = arguments(length % 3 * 50 + 131, length, dtype)
        expected = two_scans.reference(*data, reverse=reverse)
        assert_close(compiled(*data, reverse=reverse), expected, note=f"length {length}")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("read", "written"), [(21, 21), (22, 21), (21, 24)])
def test_nothing_is_written_between_or_around_the_rows(read, written, streaming):
    x = np.round(normal(300, read) * 9)[:, :21]
    compiled = joined(sf.ops.cumsum, x, tile=32, rows="_0", streaming=streaming)
    for shift in (0, 1, 4):
        memory = np.full(302 * written, 7, np.float32)
        out = memory[shift : shift + 300 * written].reshape(300, written)[:, :21]
        np.testing.assert_array_equal(compiled(x, out=out), x.cumsum(-1))
        out[...] = 7
        assert (memory == 7).all()


def test_rows_that_the_last_cache_has_room_for_are_right_in_a_streaming_schedule():
    x = np.round(normal(140_001, 17) * 9)
    np.testing.assert_array_equal(joined(sf.ops.cumsum, x, tile=32, rows="_0", streaming=True)(x), x.cumsum(-1))


def test_a_special_value_stays_in_its_row():
    a, b = np.abs(np.tanh(normal(512, 21))) / 2 + 0.5, normal(512, 21, seed=1)
    a[[3, 140], [20, 0]], b[[17, 290], [20, 0]] = (np.nan, np.inf), (np.inf, np.nan)
    compiled = joined(sf.ops.linear_recurrence, a, b, tile=32, rows="_0", sweep="t")
    assert_close(compiled(a, b), sf.ops.linear_recurrence.reference(a, b))


def test_partial_sums_that_overflow_are_redone_wherever_the_row_lies():
    compiled = joined(sf.ops.cumsum, normal(128, 5), tile=8, rows="_0")
    for row in range(16):
        for first in range(3):
            x = np.zeros((128, 5), np.float32)
            x[row, first : first + 3] = -3e38, 3e38, 3e38
            np.testing.assert_array_equal(compiled(x), x.cumsum(-1, float))


def test_a_running_sum_of_shares_never_falls():
    x = np.maximum(normal(1024, 37), 0)
    steps = np.diff(joined(sf.ops.cumsum, x, tile=64, rows="_0")(x))
    assert (steps >= 0).all()
    assert (steps[x[:, 1:] == 0] == 0).all()
