"""Short rows that go straight from their arrays across the lanes, and back."""

import numpy as np
import pytest
from support.backends import CPUS, assert_close, normal, slow
from support.layouts import sliced
from support.operators import moments, weighted

import scanfold as sf
from scanfold.ops.cumulative import add, affine
from scanfold.schedules.cpu_alarms import lone_stage
from scanfold.schedules.cpu_tiling import Tiling


@sf.kernel("b r n, b r n, n, b, () -> b r n, b r n", constants="reverse")
def in_runs(a, x, weight, start, rate, reverse):
    """All that a run of rows allows: scalars, a start, positions, both views, and a scan of a scan."""
    h = affine.scan((a * (rate * 0.5), x * weight + start), over="n", initial=(1, 3), reverse=reverse)[1]
    return h + sf.index("n"), add.scan(h, over="n", exclusive=True, reverse=reverse)


@sf.kernel("r n, r n, r -> r n, r n, r", constants="reverse")
def row_by_row(a, x, start, reverse):
    """A start and a total for each row, and two passes."""
    h = affine.scan((a, x), over="n", initial=(1, start), reverse=reverse)[1]
    total = add.reduce(h * x, over="n")
    return h, x - total, total


def turned(kernel, *data, tile, rows="r", block=128, unroll=1, target=None, runs=True, streaming=False, **constants):
    schedule = sf.CpuSchedule(rows, rows, block, tile, unroll, resident=True, streaming=streaming)
    compiled = kernel.compile(*data, **constants, schedule=schedule, target=target)
    (step,) = compiled.solution.steps
    tiling = Tiling(step.launch, step.schedule, compiled.target)
    assert tiling.turned
    assert (lone_stage(tiling) is not None) == runs
    return compiled


def pair(*shape, dtype):
    return np.tanh(normal(*shape, dtype=dtype, seed=1)), normal(*shape, dtype=dtype)


CASES = [(16, False, np.float32, 1), (64, True, np.float32, 1)]
CASES += [slow(4, True, np.float32, 2), slow(256, False, np.float64, 1), slow(32, True, np.float16, 2)]


@pytest.mark.parametrize(("tile", "reverse", "dtype", "unroll"), CASES)
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_runs_of_every_length_and_rows_left_over(target, tile, reverse, dtype, unroll):
    def arguments(rows, length):
        return *pair(2, rows, length, dtype=dtype), normal(length, dtype=dtype), np.array([1, -2], dtype), 1.5

    compiled = turned(in_runs, *arguments(200, tile), tile=tile, unroll=unroll, target=target, reverse=reverse)
    for length in range(2, tile + 1, 1 + tile // 32):
        data = arguments(length % 3 * 50 + 131, length)
        expected = in_runs.reference(*data, reverse=reverse)
        assert_close(compiled(*data, reverse=reverse), expected, note=f"length {length}")


@pytest.mark.parametrize(("tile", "reverse", "dtype", "unroll"), CASES)
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_rows_with_values_of_their_own(target, tile, reverse, dtype, unroll):
    def arguments(rows, length):
        return *pair(rows, length, dtype=dtype), normal(rows, dtype=dtype)

    options = {"tile": tile, "block": 32, "unroll": unroll, "target": target, "runs": False}
    compiled = turned(row_by_row, *arguments(70, tile), **options, reverse=reverse)
    for length in range(2, tile + 1, 1 + tile // 32):
        data = arguments(65 + length % 32, length)
        expected = row_by_row.reference(*data, reverse=reverse)
        assert_close(compiled(*data, reverse=reverse), expected, note=f"length {length}")


@pytest.mark.parametrize("target", CPUS, ids=str)
def test_the_bits_do_not_depend_on_gaps_or_on_the_place_of_a_row(target):
    a, b = pair(300, 21, dtype=np.float32)
    compiled = turned(sf.ops.linear_recurrence, a, b, tile=32, rows="_0", target=target)
    expected, out = compiled(a, b), sliced(np.zeros_like(b))
    np.testing.assert_array_equal(compiled(sliced(a), b, out=out), expected)
    assert np.isnan(out.base).sum() == 3 * 300
    np.testing.assert_array_equal(compiled(a[7:], b[7:]), expected[7:])


@pytest.mark.parametrize("reverse", [False, slow(True)])
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_flags_are_turned_too(target, reverse):
    (a, b), reset = pair(300, 21, dtype=np.float32), normal(300, 21, seed=2) > 1
    options = {"reset": reset, "reverse": reverse}
    compiled = turned(sf.ops.linear_recurrence, a, b, tile=32, rows="_0", target=target, **options)
    assert_close(compiled(a, b, **options), sf.ops.linear_recurrence.reference(a, b, **options))


def test_nothing_is_written_around_the_rows():
    x = np.round(normal(304, 21) * 9)
    compiled, memory = turned(sf.ops.cumsum, x, tile=32, rows="_0"), np.full((306, 21), 7, np.float32)
    np.testing.assert_array_equal(compiled(x, out=memory[1:-1]), x.cumsum(-1))
    assert (memory[[0, -1]] == 7).all()


@pytest.mark.parametrize(("tile", "reverse", "dtype", "unroll"), CASES)
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_streamed_runs_have_the_same_bits_at_any_alignment(target, tile, reverse, dtype, unroll):
    def arguments(rows, length):
        return *pair(2, rows, length, dtype=dtype), normal(length, dtype=dtype), np.array([1, -2], dtype), 1.5

    options = {"tile": tile, "unroll": unroll, "target": target, "reverse": reverse}
    plain, streamed = (turned(in_runs, *arguments(200, tile), **options, streaming=way) for way in (False, True))
    assert "nontemporal" in streamed.source
    for length in range(2, tile + 1, 1 + tile // 32):
        data = arguments(length % 3 * 50 + 131, length)
        size = data[0].size
        memories, starts = np.full((2, size + 16), 7, dtype), (length % 5, 8)
        out = tuple(memory[at : at + size].reshape(data[0].shape) for memory, at in zip(memories, starts, strict=True))
        np.testing.assert_array_equal(streamed(*data, reverse=reverse, out=out), plain(*data, reverse=reverse))
        assert all((np.delete(m, range(at, at + size)) == 7).all() for m, at in zip(memories, starts, strict=True))


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_are_still_checked_after_large_gains_that_did_no_harm(streaming):
    x = np.tile(np.float32([9, 0.5, 3, 0.25, 1]), (1000, 1))
    x[[700, 990]] = 1e-30, 1e-30, 1e30, 1e30, 2
    found = turned(sf.ops.cumprod, x, tile=8, rows="_0", streaming=streaming)(x)
    np.testing.assert_allclose(found[:, -1], x.astype(np.float64).prod(-1), rtol=1e-6)


@pytest.mark.parametrize("row", [0, 3, 7, 127, 140])
@pytest.mark.parametrize(
    ("kernel", "values"),
    [
        (sf.ops.cumsum, [3e38, 3e38, -3e38, -3e38, 1]),
        (sf.ops.cumprod, [1e-30, 1e-30, 1e30, 1e30, 2]),
        (sf.ops.cumprod, [1e30, 1e30, 1e-30, 1e-30, 2]),
    ],
)
def test_a_state_that_leaves_the_range_of_float32_comes_back(kernel, values, row):
    x = np.full((150, 5), 0.5, np.float32)
    x[row] = values
    found, expected = turned(kernel, x, tile=8, rows="_0")(x), kernel.reference(x)
    np.testing.assert_allclose(found[:, -1], expected[:, -1], rtol=1e-6)


def test_a_constant_gain_brings_a_subnormal_state_back():
    @sf.kernel("r n -> r n")
    def growing(x):
        return affine.scan((1.9, x), over="n")[1]

    x = np.zeros((150, 40), np.float32)
    x[:, 0] = 1e-45
    np.testing.assert_allclose(turned(growing, x, tile=64)(x)[:, -1], growing.reference(x)[:, -1], rtol=1e-5)


def test_a_sum_that_overflows_under_one_leader_fades_under_the_next():
    @sf.kernel("r n, r n -> r n")
    def running_attention(scores, values):
        _, total, summed = weighted.scan((scores, 1, values), over="n")
        return summed / total

    scores, values = np.zeros((2, 150, 11), np.float32)
    scores[:, 2], values[:, :3] = 200, (3e38, 3e38, 1)
    assert (turned(running_attention, scores, values, tile=16)(scores, values)[:, -1] == 1).all()


def test_a_state_of_zero_under_mild_gains_is_not_redone():
    """The redo has float64 carries, and so gives other bits."""
    a, b = 1 + normal(256, 21, dtype=np.float32) / 20, normal(256, 21, dtype=np.float32, seed=1)
    b[:, 0] = 0
    compiled = turned(sf.ops.linear_recurrence, a, b, tile=32, rows="_0")
    np.testing.assert_array_equal(compiled(a, b)[:, 1:], compiled(a[:, 1:], b[:, 1:]))


def test_a_variance_keeps_wide_carries():
    @sf.kernel("r n -> r n")
    def spread(x):
        return moments.scan((1, x, 0), over="n")[2]

    x = normal(300, 21, dtype=np.float32) + np.float32(1e4)
    assert spread.compile(x, schedule=sf.CpuSchedule("r", "r", 32, 32, resident=True))(x) == pytest.approx(
        spread.reference(x), rel=1e-6
    )


def test_a_long_formula_is_not_repeated():
    @sf.kernel("r n -> r n")
    def features(x):
        return add.scan(sum(sf.sin(x * k) * sf.exp(-x * x / k) for k in range(1, 9)), over="n")

    schedule = sf.CpuSchedule("r", "r", 32, 32, resident=True)
    (step,) = features.compile(sf.like((4096, 21)), schedule=schedule).solution.steps
    assert not step.launch.turned


@pytest.mark.parametrize("target", [*CPUS, "x86-64-v2", "aarch64"], ids=str)
def test_float64_on_registers_of_any_width(target):
    x = normal(150, 21, dtype=np.float64)
    compiled = turned(sf.ops.cumsum, x, tile=32, rows="_0", target=target)
    assert "x double>" in compiled.source
    if target in CPUS:
        assert_close(compiled(x), x.cumsum(-1))


def test_a_special_value_stays_in_its_row():
    a, b = pair(512, 21, dtype=np.float32)
    a[[3, 140], [20, 0]], b[[17, 290], [20, 0]] = (np.nan, np.inf), (np.inf, np.nan)
    compiled = turned(sf.ops.linear_recurrence, a, b, tile=32, rows="_0")
    assert_close(compiled(a, b), sf.ops.linear_recurrence.reference(a, b))


def test_the_default_heeds_how_full_a_bucket_is():
    ragged, full = (sf.ops.cumsum.schedules(sf.like((4096, n), np.float32), target="x86-64-v4")[0] for n in (17, 32))
    assert (ragged.lanes, full.lanes) == ("_0", "n")
