"""Each kind of CUDA schedule, in the simulator and under both sanitizers, with operators that are not commutative."""

import numpy as np
import pytest
import scipy.special
from support import layouts
from support.backends import assert_close, normal, slow
from support.cuda import simulate_sanitized
from support.loops import affine_loop
from support.operators import affine, earliest_maximum, online, queue, weighted

import scanfold as sf
from scanfold.ops.cumulative import add, multiply
from scanfold.schedules.cuda import CudaSchedule
from scanfold.schedules.cuda_staging import staging, trips


@sf.kernel("... t, ... t -> ... t, ...", axis="t")
def recurrence(a, b, axis=-1, *, reverse=False):
    states, final = affine.scan((a, b), over="t", reverse=reverse, return_final=True)
    return states[1], final[1]


@sf.kernel("r n -> r n")
def softmax(x):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


@sf.kernel("d t, d n, n t, d t -> d t, n t, d n, d")
def both_ways(a, rates, shared, g):
    """Shaped like a selective scan's backward: a replayed scan, and sums over states, over rows and over time."""
    gate = sf.exp(a * rates)
    h = affine.scan((gate, a * shared), over="t")[1]
    back = affine.scan((gate, g), over="t", reverse=True)[1]
    step = sf.sum(h * back, over="n")
    return step, sf.sum(h * back * g, over="d"), sf.sum(back * a, over="t"), sf.sum(step * a + 1, over="t")


def gates(*shape):
    return np.tanh(2 * normal(*shape, seed=1))


def edges(*sizes):
    return sorted({0, 1, *(size + step for size in sizes for step in (-1, 0, 1))})


def check_recurrence(compiled, shape, axis, reverse, layout=np.asarray):
    a, b = layout(gates(*shape)), layout(normal(*shape))
    expected = affine_loop(a, b, axis, reverse=reverse)
    for results in simulate_sanitized(compiled, a, b):
        assert_close(results, expected, note=str(shape))


ALONG = {
    "several rows a warp": (CudaSchedule(64, 8, 8, "held"), edges(4, 32) + [64]),
    "held by a block": (CudaSchedule(256, 256, 8, "held"), edges(128, 256) + [2047, 2048]),
    "held by a cluster": (CudaSchedule(64, 64, 4, "held", blocks=4, prefetch=True), edges(256, 512) + [1024]),
    "streamed": (CudaSchedule(128, 64, 8, prefetch=True), edges(256, 512) + [1500]),
    "split": (CudaSchedule(32, 32, 4, "split", blocks=4), edges(128, 256) + [1000]),
    "chained": (CudaSchedule(32, 8, 4, "chained"), edges(32, 256) + [2100]),
    "parked": (CudaSchedule(64, 64, 8, "chained", staged=1, prefetch=True), edges(8, 512) + [2100]),
    "staged": (CudaSchedule(32, 1, 4, staged=4, prefetch=True), edges(4, 16) + [100]),
}


@pytest.mark.parametrize(
    ("kind", "reverse"),
    [(kind, odd) if odd == at % 2 else slow(kind, odd) for at, kind in enumerate(ALONG) for odd in (False, True)],
)
def test_threads_along_the_sweep(kind, reverse):
    schedule, lengths = ALONG[kind]
    like = sf.like((3, lengths[-1]), "float32")
    compiled = recurrence.compile(like, like, reverse=reverse, target="sm_90", schedule=schedule)
    assert compiled.schedule == schedule
    for length in lengths if kind == "streamed" else lengths[1:]:
        check_recurrence(compiled, (3, length), -1, reverse)
    for layout in (layouts.sliced, layouts.misaligned):
        check_recurrence(compiled, (3, lengths[-1] - 2), -1, reverse, layout)


@pytest.mark.parametrize(
    "schedule",
    [
        CudaSchedule(32, 1, 4, rows=4, prefetch=True),
        CudaSchedule(64, 8, 4, "chained", rows=4),
        CudaSchedule(64, 8, 4, "chained", rows=2, staged=1),
        CudaSchedule(128, 4, 8, "chained", staged=1, prefetch=True),
        slow(CudaSchedule(128, 16, 4, rows=4)),
        slow(CudaSchedule(32, 1, 4, "split", blocks=8, rows=2)),
        slow(CudaSchedule(256, 256, 4, "chained")),
    ],
    ids=repr,
)
def test_time_in_the_middle(schedule):
    like = sf.like((2, 300, 40), "float32")
    compiled = recurrence.compile(like, like, axis=1, target="sm_90", schedule=schedule)
    for shape in ((2, 300, 40), (2, 33, 37)):
        check_recurrence(compiled, shape, 1, False)


@pytest.mark.parametrize(
    "schedule",
    [
        CudaSchedule(64, 64, 8, "held", blocks=2),
        CudaSchedule(32, 32, 4, prefetch=True),
        slow(CudaSchedule(128, 32, 32, "held")),
        slow(CudaSchedule(32, 32, 4, "split", blocks=4)),
    ],
    ids=repr,
)
def test_softmax_with_masked_elements_and_rows(schedule):
    compiled = softmax.compile(sf.like((5, 1024), "float32"), target="sm_90", schedule=schedule)
    for length in (2, 127, 128, 129, 511, 512, 513, 1021, 1024):
        x = normal(5, length)
        x[1, :-1], x[2], x[3, ::2] = -np.inf, -np.inf, -np.inf
        with np.errstate(invalid="ignore"):
            expected = scipy.special.softmax(x.astype(float), axis=1)
        for result in simulate_sanitized(compiled, x, seeds=(length,)):
            assert_close(result, expected)


@pytest.mark.parametrize(
    "schedule",
    [
        CudaSchedule(64, 1, 4, inner=2, staged=2, prefetch=True, wide=False, repeats=2),
        slow(CudaSchedule(64, 8, 4, inner=2, repeats=4)),
        slow(CudaSchedule(64, 16, 4, "held", repeats=2)),
        slow(CudaSchedule(32, 1, 4, "split", blocks=2, inner=4, rows=2, staged=2)),
    ],
    ids=repr,
)
def test_replays_and_sums_over_rows(schedule):
    a, rates, shared, g = np.abs(normal(70, 37)), -np.abs(normal(70, 6)), normal(6, 37), normal(70, 37, seed=1)
    gate = np.exp(a[:, None].astype(float) * rates[..., None])
    h = affine_loop(gate, a[:, None] * shared)[0]
    back = affine_loop(gate, np.broadcast_to(g[:, None], gate.shape), reverse=True)[0]
    step = (h * back).sum(1)
    expected = step, (h * back * g[:, None]).sum(0), (back * a[:, None]).sum(2), (step * a + 1).sum(1)
    compiled = both_ways.compile(a, rates, shared, g, target="sm_90", schedule=schedule)
    for results in simulate_sanitized(compiled, a, rates, shared, g):
        assert_close(results, expected)


def test_a_group_prefetches_its_next_row_and_none_past_the_last():
    kernel = sf.kernel("b t -> t")(lambda x: sf.sum(x * sf.sum(x, over="t"), over="b"))
    x, schedule = normal(6, 512), CudaSchedule(128, 128, 4, "held", prefetch=True, repeats=4)
    result = kernel.compile(x, target="sm_90", schedule=schedule).simulate(x, sanitize="address")
    assert_close(result, x.astype(float).sum(1) @ x)


def test_split_keys_with_lanes_across_the_head():
    @sf.kernel("h e, k e, k v -> h v")
    def attend(q, keys, values):
        _, d, o = weighted.reduce((sf.sum(q * keys, over="e"), 1, values), over="k")
        return o / d

    q, keys, values = normal(3, 16), normal(150, 16), normal(150, 12)
    schedule = CudaSchedule(64, 16, 2, "split", blocks=2, inner=4, rows=2, prefetch=True, wide=False)
    compiled = attend.compile(q, keys, values, target="sm_90", schedule=schedule)
    for result in simulate_sanitized(compiled, q, keys, values):
        assert_close(result, scipy.special.softmax(q.astype(float) @ keys.T, axis=1) @ values)


def test_an_overflow_that_the_loop_never_has_is_redone_and_the_bits_never_vary():
    a, b = gates(2, 3000), normal(2, 3000)
    a[0], b[0], b[0, -1] = 2, 0, 1
    compiled = recurrence.compile(a, b, target="sm_90", schedule=ALONG["chained"][0])
    runs = [states for states, _ in simulate_sanitized(compiled, a, b, seeds=range(4))]
    np.testing.assert_array_equal(runs[0][0], b[0])
    assert_close(runs[0], affine_loop(a, b)[0])
    assert len({states.tobytes() for states in runs[1:]}) == 1


def test_other_operators_on_every_edge():
    @sf.kernel("r t -> r t, r, r")
    def several(x):
        top, where = earliest_maximum.reduce((x, sf.index("t")), over="t")
        return queue.scan((-0.25, x), over="t")[1], top, where

    compiled = several.compile(sf.like((2, 600), "float32"), target="sm_90", schedule=CudaSchedule(64, 64, 4))
    for length in (*edges(4, 128, 256)[2:], 600):
        x = np.round(normal(2, length))
        x[0, ::3] = -np.inf
        decay = 0.25 * np.arange(length)
        expected = np.maximum.accumulate(x + decay, axis=1) - decay
        assert_close(compiled.simulate(x), (expected, x.max(1), x.argmax(1)))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", slow("float16"), slow("float64"), slow("complex64")])
def test_vectors_of_each_width(dtype):
    x = (4 * normal(3, 205, dtype="complex64" if dtype == "complex64" else "float32")).astype(dtype)
    compiled = sf.ops.cumsum.compile(x, target="sm_90", schedule=CudaSchedule(32, 8, 16))
    expected = np.cumsum(x.astype({"int8": int, "complex64": complex}.get(dtype, float)), axis=1)
    assert_close(compiled.simulate(x, sanitize="address"), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "int64", slow("int8"), slow("float64"), slow("complex64")])
def test_each_width_waits_in_shared_memory_and_looks_back(dtype):
    """Sums of -1 have all bits set, which no message may mistake for one that has not come."""
    x = (4 * normal(3, 1203, dtype="complex64" if dtype == "complex64" else "float32")).astype(dtype)
    x[0], x[0, 0] = 0, -1
    compiled = sf.ops.cumsum.compile(x, target="sm_90", schedule=CudaSchedule(32, 32, 8, "chained", staged=1))
    for data in (x, x[:, :1200].copy()):
        expected = np.cumsum(data.astype({"int8": int, "int64": int, "complex64": complex}.get(dtype, float)), axis=1)
        assert_close(compiled.simulate(data, sanitize="address"), expected)


def test_a_result_overwrites_a_parked_input_only_once_all_have_read_it():
    @sf.kernel("t, t -> t, t, ()")
    def several(a, b):
        h = affine.scan((a, b), over="t")[1]
        m, d = online.reduce((a + b, 1), over="t")
        return h, affine.scan((1, h), over="t")[1] * a + b, m + sf.log(d)

    a, b = gates(1100), normal(1100)
    h = affine_loop(a, b)[0]
    compiled = several.compile(a, b, target="sm_90", schedule=CudaSchedule(64, 64, 8, "chained", staged=1))
    for results in simulate_sanitized(compiled, a, b):
        assert_close(results, (h, np.cumsum(h) * a + b, scipy.special.logsumexp(a.astype(float) + b)))


@pytest.mark.parametrize("schedule", [CudaSchedule(64, 8, 16, "held"), CudaSchedule(64, 8, 4)], ids=repr)
def test_a_sum_that_picks_one_position_finds_each_and_none_outside(schedule):
    @sf.kernel("r n, r -> r")
    def pick(x, at):
        return sf.sum(sf.where(sf.index("n") == at, x + 1, 0), over="n")

    at = np.array([*range(-5, 135), -(2**40), 2**40 + 3])
    x = normal(len(at), 101)
    x[:, 50] = np.nan
    expected = np.where((at >= 0) & (at < 101), x[np.arange(len(at)), at.clip(0, 100)] + 1, 0)
    assert_close(pick.compile(x, at, target="sm_90", schedule=schedule).simulate(x, at), expected)


def test_a_row_too_long_to_hold_takes_the_fallback():
    compiled = softmax.compile(sf.like((2, 128), "float32"), target="sm_90", schedule=CudaSchedule(32, 32, 4, "held"))
    assert "softmax_0_long" in compiled.source
    x = normal(2, 700)
    assert_close(compiled.simulate(x, sanitize="thread"), scipy.special.softmax(x.astype(float), axis=1))


def test_constants_and_cancellation_reach_the_source_untouched():
    """TVM would print a double to 15 digits, and its simplifier would make `x - x` and `x * 0` zero."""
    kernel = sf.kernel("n -> n, n")(lambda x: (x + 0.1234567890123456789, (x - x) + x * 0))
    x = np.array([0, np.inf])
    shifted, cancelled = kernel.compile(x, target="sm_90").simulate(x)
    np.testing.assert_array_equal(shifted, [0.1234567890123456789, np.inf])
    np.testing.assert_array_equal(cancelled, [0, np.nan])


def test_integer_constants_wrap():
    x = np.arange(-20, 20, dtype=np.int32)
    kernel = sf.kernel("n -> n")(lambda x: sf.gcd(x, 12))
    np.testing.assert_array_equal(kernel.compile(x, target="sm_90").simulate(x), np.gcd(x, 12))


@sf.kernel("d t, d n, d t -> d t, d, d")
def with_totals(a, rates, g):
    y = sf.sum(affine.scan((sf.exp(a * rates), a), over="t")[1], over="n")
    return y, sf.sum(g, over="t"), sf.sum(y * a, over="t")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_staged_sum_does_not_overflow_where_the_loop_does_not(dtype):
    a, rates = np.abs(normal(5, 2048)).astype(dtype), -np.abs(normal(5, 8)).astype(dtype)
    g = np.tile(np.where(np.arange(2048) // 4 % 2, -1, 1) * (np.finfo(dtype).max / 8), (5, 1)).astype(dtype)
    compiled = with_totals.compile(a, rates, g, target="sm_90", schedule=CudaSchedule(64, 1, 4, inner=2, staged=4))
    assert compiled.simulate(a, rates, g)[1].tolist() == [0] * 5


def test_staged_sums_count_against_shared_memory():
    a, rates = sf.like((2048, 40)), sf.like((2048, 2))
    with pytest.raises(sf.ArgumentError, match="shared memory"):
        with_totals.compile(a, rates, a, target="sm_80", schedule=CudaSchedule(1024, 1, 4, staged=4))


def log_sums(x):
    m, d = online.scan((x, 1), over="n")
    return m + sf.log(d)


@pytest.mark.parametrize(
    ("function", "rough"),
    [
        (log_sums, True),
        (lambda x: sf.log(add.scan(sf.exp(x), over="n")), True),
        (lambda x: sf.log(add.scan(x, over="n")), False),
        (lambda x: sf.log(multiply.scan(sf.exp(x), over="n")), False),
        (lambda x: log_sums(x) // 0.25, False),
    ],
)
def test_only_a_sum_of_exps_gets_the_hardware_log(function, rough):
    source = sf.kernel("r n -> r n")(function).compile(sf.like((64, 4096)), target="sm_90").source
    assert ("= sf_rough_log(" in source) == rough


def test_a_sum_is_staged_however_it_is_spelled():
    swapped = sf.operator(identity=0)(lambda left, right: right + left)

    @sf.kernel("d t, d n -> d t, d")
    def kernel(a, rates):
        y = swapped.reduce(affine.scan((sf.exp(a * rates), a), over="t")[1], over="n")
        return y, swapped.reduce(y * a, over="t")

    a, rates = np.abs(normal(5, 37)), -np.abs(normal(5, 8))
    compiled = kernel.compile(a, rates, target="sm_90", schedule=CudaSchedule(64, 1, 4, inner=2, staged=4))
    launch = compiled.solution.steps[0].launch
    plan = staging(launch, trips(launch)[0])
    assert plan.totals and all(result.summed for result in plan.results)
    assert_close(compiled.simulate(a, rates), kernel.reference(a, rates))
