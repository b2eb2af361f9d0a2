"""Any layout and any size of array gives the same values, and nothing outside the results is touched."""

import tracemalloc

import numpy as np
import pytest
import scipy.special
import torch
from support.backends import assert_close, everywhere, normal, on_the_cpu, run, runners, slow, with_schedules
from support.layouts import LAYOUTS, sliced

import scanfold as sf

VIEWS = LAYOUTS | {
    "broadcast rows": lambda x: np.broadcast_to(x[:1], x.shape),
    "broadcast columns": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "overlapping windows": lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel(), x.shape[-1])[: len(x)],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@on_the_cpu
def test_the_first_two_columns(backend):
    x = np.array([[1, 2, 99], [3, 4, 99]], np.float32)
    assert run(backend, sf.ops.cumsum, x[:, :2]).tolist() == [[1, 3], [3, 7]]


@on_the_cpu
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("shape", "axis"), [((9, 1000), -1), slow((5, 70, 33), 1), slow((37, 2, 3), 0)])
def test_any_view(backend, view, shape, axis):
    x = VIEWS[view](normal(*shape))
    before = x.astype(float)
    assert_close(run(backend, sf.ops.cumsum, x, axis), np.cumsum(before, axis))
    assert_close(run(backend, sf.ops.softmax, x, axis), scipy.special.softmax(before, axis))
    np.testing.assert_array_equal(x, before)


@everywhere
def test_a_ragged_last_tile_reads_nothing_beyond_the_row(backend):
    x = sliced(np.full((5, 67), -40, np.float32))
    assert_close(run(backend, sf.ops.softmax, x), np.full((5, 67), 1 / 67), 1e-6)


@pytest.mark.parametrize("way", [("cpu", 1), slow(("cpu", None))], ids=["cpu", "cpu-all"])
@pytest.mark.parametrize("name", ["softmax", "cumsum"])
def test_a_ragged_last_tile_writes_nothing_beyond_the_row(way, name):
    kernel = getattr(sf.ops, name)
    for function in runners(way, kernel, normal(9, 1000)):
        for length in (513, 999, 1000, 1023):
            out = sliced(np.zeros((9, length), np.float32))
            function(normal(9, length), out=out)
            assert np.isnan(out.base).sum() == 3 * 9 and np.isfinite(out).all()


@pytest.mark.parametrize("view", ["contiguous", "transposed", "sliced", "backwards", "stepped", "read_only"])
@pytest.mark.parametrize("axis", [-1, slow(0)])
def test_views_are_not_copied(view, axis):
    x, out = (VIEWS[name](normal(500, 1000)) for name in (view, "contiguous"))
    sf.ops.cumsum(x, axis, out=out)
    tracemalloc.start()
    sf.ops.cumsum(x, axis, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_views_of_tensors():
    x = torch.tensor(normal(11, 1003))
    for view in (x[2:, 3:], x[:9, :1000].T, x[0, :1000].expand(9, -1), x[:9, :1000]._neg_view()):
        assert_close(sf.ops.cumsum(view), view.double().cumsum(-1))


@on_the_cpu
@pytest.mark.parametrize("shape", [(2, 3, 1, 2, 3, 2, 5), (1, 1, 1), slow((2,) * 12)])
def test_any_rank_with_no_two_dimensions_adjacent(backend, shape):
    x = normal(*shape[::-1]).T[..., ::-1, :]
    assert_close(run(backend, sf.ops.cumsum, x, 1), np.cumsum(x, 1, float))


@with_schedules(cpu=1)
@pytest.mark.parametrize("shape", [(70_000, 3), slow((2, 70_000, 2)), slow((70_000, 2, 2))])
def test_more_rows_than_a_grid_dimension_holds(way, shape):
    x = normal(*shape[:-1], shape[-1] + 1)[..., ::-1, :-1]
    for function in runners(way, sf.ops.cumsum, x):
        assert_close(function(x), np.cumsum(x, -1, float))


@everywhere
@pytest.mark.parametrize("shape", [(0, 5), (3, 0, 5), (5, 0), (0, 0)])
def test_no_rows_at_all(backend, shape):
    assert run(backend, sf.ops.softmax, normal(*shape)).shape == shape


def test_no_rows_launch_nothing():
    assert sf.ops.softmax.compile(normal(0, 5), target="sm_90").solution.steps == ()


@sf.kernel("... n -> ... n", axis="n")
def running_parity(x, axis=-1):
    return sf.operator(identity=0, fields=np.uint8)(lambda left, right: left ^ right).scan(x, over="n")


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((2**31 + 9,), 0), ((3, 2**30 + 1), 1), ((3, 2**30 + 1), 0)])
def test_more_elements_than_32_bits_can_count(shape, axis):
    """The input is zeros that are never written, and so take no memory, but for a few marks."""
    x = np.zeros(shape, np.uint8)
    x[..., 0], x[..., -2] = 1, 2
    x.flat[-1] = 4
    marked = sf.ops.argmax(x, -1)
    assert marked.flat[-1] == shape[-1] - 1
    result = running_parity(x, axis)
    ends = np.concatenate([x[..., :2], x[..., -3:]], -1)
    found = np.concatenate([result[..., :2], result[..., -3:]], -1)
    np.testing.assert_array_equal(found, np.bitwise_xor.accumulate(ends, axis))
    assert result[..., 1:-2].min() == result[..., 1:-2].max() == found.flat[1]


def test_offsets_beyond_32_bits():
    """Rows that lie gigabytes apart, in memory that is otherwise never touched."""
    x = np.zeros((3, 2**30 + 1), np.uint8)[:, -40:]
    x[...] = np.arange(120).reshape(3, 40) % 47
    assert_close(running_parity(x), np.bitwise_xor.accumulate(x, -1))
