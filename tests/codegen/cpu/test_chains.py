"""Split scans whose parts take turns at a link, and are finished at once."""

import numpy as np
import pytest
from support.backends import assert_close, normal

import scanfold as sf
from scanfold.ops.cumulative import add, affine

PART = 16384


@sf.kernel("r t, r t, r -> r t, r", constants="reverse")
def resumed(a, b, start, reverse):
    (_, h), (_, last) = affine.scan((a, b), over="t", initial=(1, start), reverse=reverse, return_final=True)
    return h, last


@sf.kernel("r t -> r t")
def sums(x):
    return add.scan(x, over="t")


def chained(kernel, *data, links=2, lanes="t", rows="r", block=1, split=PART, **constants):
    schedule = sf.CpuSchedule(lanes, rows, block, tile=64, unroll=2, split=split, streaming=True)
    compiled = kernel.compile(*data, **constants, schedule=schedule)
    assert sum(step.launch.linked for step in compiled.solution.steps) == links
    return compiled


def signs(*shape, seed=0):
    """Gains that never forget, with sums that float32 holds exactly."""
    return np.sign(normal(*shape, seed=seed))


@pytest.fixture
def threads():
    before = sf.get_num_threads()
    yield sf.set_num_threads
    sf.set_num_threads(before)


@pytest.mark.parametrize(("lanes", "block", "split"), [("t", 1, PART), ("t", 2, PART), ("r", 4, PART // 4)])
@pytest.mark.parametrize("reverse", [False, True])
def test_each_part_goes_on_from_the_last(reverse, lanes, block, split, threads):
    order, start = slice(None, None, -1 if reverse else 1), np.arange(5, dtype=np.float32)
    compiled = chained(
        resumed, signs(5, 99), signs(5, 99), start, lanes=lanes, block=block, split=split, reverse=reverse
    )
    for count, length in [(1, 3 * PART + 5), (2, 7 * PART), (7, 9 * PART + 1), (3, 50)]:
        threads(count)
        a, b = signs(5, length), signs(5, length, seed=1)
        products = a[:, order].cumprod(-1)
        expected = products * (start[:, None] + (b[:, order] * products).cumsum(-1))
        h, last = compiled(a, b, start, reverse=reverse)
        np.testing.assert_array_equal(h[:, order], expected)
        np.testing.assert_array_equal(last, expected[:, -1])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_that_all_rows_share(reverse):
    @sf.kernel("r t, t -> r t")
    def both(x, shared):
        return add.scan(x, over="t", reverse=reverse) * add.scan(shared, over="t", reverse=reverse)

    x, shared, order = signs(3, 5 * PART + 9), signs(5 * PART + 9, seed=1), slice(None, None, -1 if reverse else 1)
    expected = x[:, order].cumsum(-1) * shared[order].cumsum()
    np.testing.assert_array_equal(chained(both, x, shared)(x, shared)[:, order], expected)


def test_a_sum_over_many_parts_does_not_drift():
    x = np.full((1, 500 * PART), 0.1, np.float32)
    x[0, 0] = 3e7
    np.testing.assert_allclose(chained(sums, x)(x), x.cumsum(-1, float), rtol=2e-7)


def test_a_sum_goes_on_under_the_maximum_of_the_earlier_parts():
    x = normal(2, 6 * PART + 3)
    x[0, 9], x[1] = 8, x[1] + np.linspace(0, 9, x.shape[1])
    got = chained(sf.ops.logcumsumexp, x, lanes="n", rows="_0")(x)
    assert_close(got, np.logaddexp.accumulate(x.astype(float), -1), tolerance=1e-6)


def test_a_row_that_overflows_between_parts_is_redone():
    x = signs(3, 4 * PART)
    x[1], x[1, PART - 1 : PART + 2] = 0, (-3e38, 3e38, 3e38)
    np.testing.assert_array_equal(chained(sums, x)(x), x.cumsum(-1, float))


@pytest.mark.parametrize("later", ["total", "backward"])
def test_no_chain_where_a_part_needs_later_ones(later):
    @sf.kernel("r t -> r t")
    def needy(x):
        return add.scan(x, over="t") - (
            sf.sum(x, over="t") if later == "total" else add.scan(x, over="t", reverse=True)
        )

    x = signs(2, 3 * PART + 5)
    assert_close(chained(needy, x, links=0)(x), needy.reference(x))
