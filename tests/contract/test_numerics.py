"""A proof over the reals says nothing of floats. The compiler closes that gap, on every schedule."""

import ml_dtypes
import numpy as np
import pytest
import scipy.signal
import scipy.special
from support.backends import assert_close, everywhere, normal, on_the_cpu, run, runners, slow, with_schedules
from support.loops import affine_loop, selective_scan_loop
from support.operators import affine, greatest, matrix, moments, online

import scanfold as sf

recurrence = sf.ops.linear_recurrence
along_each_axis = pytest.mark.parametrize("axis", [-1, slow(0)])


def along(axis, rows, dtype=np.float32):
    """Rows as an array whose `axis` runs along them."""
    return np.ascontiguousarray(np.moveaxis(np.array(rows, dtype), -1, axis))


def assert_each_element_close(got, expected, tolerance=1e-5):
    """Against each element's own size, so that small ones count."""
    with np.errstate(over="ignore"):
        rounded = expected.astype(got.dtype)
    np.testing.assert_allclose(got, rounded, rtol=tolerance, atol=1e-37)


@sf.kernel("... n -> ... n", axis="n")
def textbook_softmax(x, axis):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


@with_schedules(cpu=3, simulator=1)
@along_each_axis
def test_two_masked_parts_meet(way, axis):
    row = [-np.inf] * 5000 + [0, 0]
    x = along(axis, [row, row[::-1], np.roll(row, 2049), np.roll(row, 1)])
    for function in runners(way, textbook_softmax, x, axis):
        np.testing.assert_array_equal(function(x, axis), np.where(x == 0, 0.5, 0))


@with_schedules(cpu=1)
@along_each_axis
def test_a_scan_through_masked_parts(way, axis):
    x = normal(4, 5002)
    x[0, :5000], x[1, 2:], x[2, 100:4000], x[3, ::2] = [-np.inf] * 4
    x = along(axis, x)
    for function in runners(way, sf.ops.logcumsumexp, x, axis):
        assert_close(function(x, axis), np.logaddexp.accumulate(x.astype(float), axis))


@on_the_cpu
def test_the_states_of_a_long_scan_through_masked_parts(backend):
    states = sf.kernel("t -> t, t")(lambda x: online.scan((x, 1), "t"))
    x = np.where(np.arange(2**17) < 70_000, -np.inf, 0).astype(np.float32)
    split = next(schedule for schedule in states.schedules(x) if schedule.split) if backend == "cpu" else None
    m, d = run(backend, states, x, schedule=split)
    np.testing.assert_array_equal(m, x)
    np.testing.assert_array_equal(d[70_000:], np.arange(1, 2**17 - 70_000 + 1))


@sf.operator(identity=(0, -sf.inf, -sf.inf, -sf.inf))
def best_subarray(left, right):
    (t1, p1, s1, b1), (t2, p2, s2, b2) = left, right
    return t1 + t2, sf.maximum(p1, t1 + p2), sf.maximum(s2, s1 + t2), sf.maximum(sf.maximum(b1, b2), s1 + p2)


@with_schedules(cpu=2, simulator=1)
def test_a_maximum_of_sums_meets_infinity_as_the_loop_does(way):
    kernel = sf.kernel("... t -> ... t")(lambda x: best_subarray.scan((x, x, x, x), "t")[3])
    x = normal(70, 70)
    np.fill_diagonal(x[:, 1:], np.inf)
    ending = x.astype(float)
    for t in range(1, 70):
        ending[:, t] += np.maximum(ending[:, t - 1], 0)
    expected = np.maximum.accumulate(ending, 1)
    for function in runners(way, kernel, x):
        assert_close(function(x), expected)


@with_schedules()
@pytest.mark.parametrize("add", [lambda left, right: left + right, lambda left, right: right + left])
def test_a_sum_of_columns_comes_back_from_beyond_float32(way, add):
    total, x = sf.operator(identity=0)(add), np.ones((100, 600), np.float32)
    kernel = sf.kernel("n c -> c")(lambda x: total.reduce(x, over="n"))
    x[:3, 7] = 3e38, 3e38, -3e38
    for function in runners(way, kernel, x):
        assert_close(function(x), x.sum(0, np.float64))


@on_the_cpu
@pytest.mark.parametrize("length", [1000, slow(2)])
def test_a_large_offset(backend, length):
    x = np.repeat(np.array([[1e8], [-1e8], [3e38], [-3e38], [1e4]], np.float32), length, 1)
    assert_close(run(backend, sf.ops.log_softmax, x), np.full(x.shape, -np.log(length)), 1e-6)
    assert_close(run(backend, sf.ops.softmax, x), np.full(x.shape, 1 / length), 1e-6)


@everywhere
@pytest.mark.parametrize("dtype", [slow(np.float32), np.float64])
def test_an_extreme_keeps_a_nan_wherever_it_lies(backend, dtype):
    kernel = sf.kernel("b t -> b, b, b t")(lambda x: (sf.max(x, "t"), sf.min(x, "t"), greatest.scan(x, "t")))
    x = normal(80, 70, dtype=dtype)
    np.fill_diagonal(x, np.nan)
    assert_close(run(backend, kernel, x), (x.max(-1), x.min(-1), np.maximum.accumulate(x, -1)))


def hazardous_rows(length):
    """Gates and inputs where the loop stays in range, but some product of consecutive gates does not."""
    rows = []

    def row(gates=(), inputs=(), fill=1.0):
        a, b = np.full(length, fill), np.zeros(length)
        for array, entries in ((a, gates), (b, inputs)):
            for where, value in entries:
                array[where] = value
        rows.append((a, b))

    row(inputs=[(-1, 1)], fill=2)
    row(inputs=[(511, 1)], gates=[(slice(512), -2)])
    row(inputs=[(slice(None), np.arange(1, length + 1))], fill=np.exp(-60))
    row(inputs=[(slice(None), 1)], fill=0.5)
    for start in (1, 6, 31, 250, 1023):
        for steps in (2, 20, 200):
            down, up = slice(start, start + steps), slice(start + steps, start + 2 * steps)
            gain = 2.0 ** (200 / steps)
            row(gates=[(down, 1 / gain), (up, gain)], inputs=[(0, 2.0**100)])  # Underflow that grows back.
            row(gates=[(down, gain), (up, 1 / gain)], inputs=[(0, 2.0**-100)])  # Overflow that shrinks back.
        row(gates=[(start, 0), (slice(start + 1, start + 4), 1e30)], inputs=[(0, 1), (start + 9, 1)])
    return [np.array(side) for side in zip(*rows, strict=True)]


@with_schedules(cpu=3, simulator=1)
@along_each_axis
@pytest.mark.parametrize("reverse", [False, slow(True)])
def test_partial_products_out_of_range_do_not_reach_the_result(way, axis, reverse):
    a, b = (along(axis, rows[:, :: -1 if reverse else 1]) for rows in hazardous_rows(9000))
    expected = affine_loop(a, b, axis, reverse=reverse)[0]
    assert np.isfinite(expected.astype(np.float32)).all()
    for function in runners(way, recurrence, a, b, axis, reverse=reverse):
        assert_each_element_close(function(a, b, axis, reverse=reverse), expected)


@with_schedules(cpu=1)
def test_partial_products_out_of_range_in_float64(way):
    a, b = np.full((2, 3000), 2.0), np.zeros((2, 3000))
    a[1], b[0, -1], b[1, 0] = 1, 1, 2.0**1000
    a[1, 30:34], a[1, 34:38] = 2.0**-500, 2.0**500
    for function in runners(way, recurrence, a, b):
        np.testing.assert_array_equal(function(a, b), affine_loop(a, b)[0])


@with_schedules(cpu=1)
def test_partial_products_out_of_range_in_a_reduction(way):
    kernel = sf.kernel("b t, b t -> b")(lambda a, b: affine.reduce((a, b), over="t")[1])
    a, b = (along(-1, rows) for rows in hazardous_rows(3000))
    for function in runners(way, kernel, a, b):
        assert_each_element_close(function(a, b), affine_loop(a, b)[1])


@with_schedules(cpu=1)
def test_partial_products_out_of_range_in_a_running_product(way):
    a, b = hazardous_rows(3000)
    a[:, 0] = b[:, 0]
    x = along(-1, a[3:])
    for function in runners(way, sf.ops.cumprod, x):
        assert_each_element_close(function(x), np.cumprod(x.astype(float), -1))


@with_schedules(cpu=1)
def test_partial_products_out_of_range_in_a_selective_scan(way):
    u, delta = np.zeros((1, 3, 600), np.float32), np.ones((1, 3, 600), np.float32)
    u[..., -5:] = 1
    A, B = np.array([[0.7, -0.5], [-60, 2], [-1, -2]], np.float32), normal(1, 2, 600)
    for function in runners(way, sf.ops.selective_scan, u, delta, A, B, B):
        assert_close(function(u, delta, A, B, B), selective_scan_loop(u, delta, A, B, B)[0])


@sf.operator(identity=(1, 0, 0, 1, 0, 0))
def affine_2x2(left, right):
    (p, q, r, s, u, v), (x, y) = right, left[4:]
    return *matrix.declaration.function(left[:4], right[:4]), p * x + q * y + u, r * x + s * y + v


@sf.kernel("... t, (), () -> ... t", axis="t")
def resonator(x, first, second, axis):
    return affine_2x2.scan((first, second, 1, 0, x, 0), over="t")[4]


@with_schedules(cpu=2, simulator=1)
@along_each_axis
def test_an_ill_conditioned_state(way, axis):
    x = along(axis, normal(3, 4096))
    first, second = np.array(2 * 0.9995 * np.cos(0.003), np.float32), np.array(-(0.9995**2), np.float32)
    expected = scipy.signal.lfilter([1.0], [1.0, -float(first), -float(second)], x.astype(float), axis)
    for function in runners(way, resonator, x, first, second, axis):
        assert_close(function(x, first, second, axis), expected, 2e-3)


compiled_only = pytest.mark.parametrize("way", [("cpu", 1), slow(("cpu", None))], ids=["cpu", "cpu-all"])


@compiled_only
@pytest.mark.parametrize("shape", [(2**25,), slow((2**25, 2))])
def test_a_sum_of_ones_goes_past_the_integers_of_float32(way, shape):
    x = np.ones(shape, np.float32)
    for function in runners(way, sf.ops.cumsum, x, 0):
        assert (function(x, 0)[-1] == 2**25).all()


@compiled_only
@pytest.mark.parametrize(("shape", "axis"), [((2**24,), 0), ((2, 2**18, 19), 1), slow((2**22, 3), 0)])
def test_a_long_running_sum_does_not_drift(way, shape, axis):
    x = np.random.default_rng(0).random(shape, np.float32)
    expected = np.cumsum(x, axis, float)
    for function in runners(way, sf.ops.cumsum, x, axis):
        assert abs(function(x, axis) - expected).max() < 1e-6 * expected.max()


@with_schedules(cpu=1, simulator=1)
@along_each_axis
def test_a_running_sum_of_tenths_does_not_drift(way, axis):
    x = along(axis, np.full((2, 50_000), 0.1))
    for function in runners(way, sf.ops.cumsum, x, axis):
        assert_close(function(x, axis), np.cumsum(x, axis, float), 1e-6)


@pytest.mark.parametrize("way", [("cpu", 1), slow(("cpu", None)), slow(("simulator", None))], ids=str)
@pytest.mark.parametrize("axis", [-1, 0])
def test_long_reductions_and_slow_decay_do_not_drift(way, axis):
    @sf.kernel("... t -> ..., ..., ...", axis="t")
    def totals(x, axis):
        return sf.sum(x, "t"), online.reduce((x, 1), "t")[1], affine.reduce((1 - 2.0**-20, x), "t")[1]

    x = along(axis, np.full((3, 2**21 if way[0] == "cpu" else 2**16), 0.1))
    x[0, 0] = 1
    wide = np.moveaxis(x, axis, -1).astype(float)
    weights = (1 - 2.0**-20) ** np.arange(wide.shape[-1])[::-1]
    expected = wide.sum(-1), np.exp(wide - wide.max(-1, keepdims=True)).sum(-1), wide @ weights
    for function in runners(way, totals, x, axis):
        got = function(x, axis)
        assert_close(got[:2], expected[:2], 1e-5)
        # The product of one vector's gains is a float32, so the error grows with its width. A float32 loop errs by 1%.
        assert_close(got[2], expected[2], 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_half_precision_accumulates_in_float32(backend):
    x = np.zeros((2, 5000), np.float16)
    x[0, :3], x[1, [7, 1024, 4999]] = [[60000, 60000, -60000]] * 2
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(backend, sf.ops.cumsum, x), np.cumsum(x, -1, float).astype(np.float16))


@pytest.mark.parametrize("backend", ["cpu", slow("simulator")])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, slow(np.float16)])
@along_each_axis
def test_half_precision_is_rounded_once_and_to_nearest(backend, dtype, axis):
    x = along(axis, np.ones((3, 5000)), dtype)
    np.testing.assert_array_equal(run(backend, sf.ops.cumsum, x, axis), np.cumsum(x.astype(float), axis).astype(dtype))


@pytest.mark.parametrize("backend", ["reference", "cpu", slow("simulator")])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, slow(np.uint64)])
def test_a_users_softmax_of_integers_does_not_wrap(backend, dtype):
    x = np.array([[1, 2, 3], [max(np.iinfo(dtype).min, -128), 127, 126]], dtype)
    assert_close(run(backend, textbook_softmax, x, -1), scipy.special.softmax(x.astype(float), -1), 1e-6)


@everywhere
def test_a_product_over_several_axes_keeps_the_range_of_each_line(backend):
    @sf.kernel("r d h w -> r")
    def volume(x):
        return sf.prod(x, over="d h w")

    x = np.ones((2, 3, 5, 31), np.float32)
    x[:, 0, 0, :20], x[:, 1, 1, :10], x[:, 2, 2, :10] = 2.0**-10, 2.0**10, 2.0**10
    assert (run(backend, volume, x) == 1).all()


@sf.operator(identity=(0, 0, 0), invariant=lambda state: state[0] > 0)
def pooled(left, right):
    """`moments`, with each side's distance from the pooled mean."""
    (n1, mean1, squares1), (n2, mean2, squares2) = left, right
    mean = (n1 * mean1 + n2 * mean2) / (n1 + n2)
    return n1 + n2, mean, squares1 + squares2 + n1 * (mean1 - mean) ** 2 + n2 * (mean2 - mean) ** 2


@everywhere
@pytest.mark.parametrize("operator", [moments, pooled], ids=["moments", "pooled"])
def test_a_users_variance_about_a_large_mean(backend, operator):
    @sf.kernel("r n -> r")
    def spread(x):
        return operator.reduce((1, x, 0), over="n")[2]

    x = normal(3, 700) + np.float32(1e4)
    np.testing.assert_allclose(run(backend, spread, x), 700 * x.astype(float).var(-1), rtol=1e-6)
