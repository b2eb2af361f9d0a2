"""Several short rows in one vector, at every length, count of rows and layout."""

import numpy as np
import pytest
from support.backends import CPUS, assert_close, listed, normal, slow

import scanfold as sf
from scanfold.ops.cumulative import add


@sf.operator(identity=(1, 0))
def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


@sf.kernel("r n, r n, r, n -> r n, r n, r n, r, r")
def mixed(a, x, start, weight):
    """Operands of every set of axes, both directions, an initial state, and reductions that feed maps."""
    forward = affine.scan((a, x * weight), over="n", initial=(1, start))[1]
    backward = add.scan(x + sf.index("n") * sf.index("r"), over="n", reverse=True, exclusive=True)
    shares = sf.exp(x - sf.max(x, over="n"))
    return forward, backward, shares / sf.sum(shares, over="n"), affine.reduce((a, x), over="n")[1], sf.sum(x, over="n")


def arguments(rows, length, dtype):
    return tuple(
        normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate([(rows, length)] * 2 + [(rows,), (length,)])
    )


def packed(tile, dtype, target=None):
    schedule = sf.CpuSchedule("n", "r", block=64, tile=tile, unroll=8, resident=True)
    return mixed.compile(*arguments(99, tile, dtype), schedule=schedule, target=target)


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64), slow(np.float16)])
@pytest.mark.parametrize("tile", [4, slow(8), 16, slow(32)])
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_every_length_and_a_ragged_last_pack(tile, dtype, target):
    compiled = packed(tile, dtype, target)
    for length in range(max(tile // 2, 2), tile + 1):
        for rows in (2, 64, 99):
            data = arguments(rows, length, dtype)
            assert_close(compiled(*data), mixed.reference(*data), note=f"{rows} x {length}")


@pytest.mark.parametrize("pitch", [3, 4, 5, -3])
def test_rows_that_lie_apart_keep_what_lies_between(pitch):
    data, memory = arguments(99, 3, np.float32), np.full((3, 101, abs(pitch)), 7, np.float32)
    order = slice(None, None, np.sign(pitch))
    x = np.pad(data[1], ((0, 0), (0, abs(pitch) - 3)), constant_values=np.nan)[order, :3]
    out = (*memory[:, 1:-1, :3][:, order], np.empty(99, np.float32), np.empty(99, np.float32))
    packed(4, np.float32)(data[0], x, *data[2:], out=out)
    assert_close(out, mixed.reference(data[0], x, *data[2:]))
    memory[:, 1:-1, :3] = 7
    assert (memory == 7).all()


def test_a_special_value_touches_no_bit_of_the_rows_beside_it():
    data, compiled = arguments(99, 3, np.float32), packed(4, np.float32)
    clean, spoilt = compiled(*data), [0, 37, 70, 98]
    data[1][spoilt, [0, 1, 2, 0]] = np.nan, np.inf, -np.inf, np.inf
    for got, before, expected in zip(compiled(*data), clean, listed(mixed.reference(*data)), strict=True):
        np.testing.assert_array_equal(np.delete(got, spoilt, 0), np.delete(before, spoilt, 0))
        assert_close(got[spoilt], expected[spoilt])


def test_one_row_in_a_block_whose_partial_sums_overflow():
    x = np.ones((200, 4), np.float32)
    x[70] = -3e38, 0, 3e38, 3e38
    compiled = sf.ops.cumsum.compile(x, schedule=sf.CpuSchedule("n", "_0", block=64, tile=4, unroll=4, resident=True))
    np.testing.assert_array_equal(compiled(x), x.cumsum(-1, float))


@pytest.mark.parametrize("reverse", [False, True])
def test_one_row_in_a_block_whose_products_underflow_and_grow_back(reverse):
    gains, values = np.full((200, 8), 0.5, np.float32), np.zeros((200, 8), np.float32)
    gains[[5, 131]], values[:, 0] = [1, 1, 1e-30, 1e-30, 1e30, 1e30, 1, 1], 1e30
    expected, order = np.cumprod(np.c_[values[:, :1], gains[:, 1:]].astype(float), -1), -1 if reverse else 1
    data = gains[:, ::order].copy(), values[:, ::order].copy()
    schedule = sf.CpuSchedule("t", "_0", block=64, tile=8, unroll=4, resident=True)
    compiled = sf.ops.linear_recurrence.compile(*data, reverse=reverse, schedule=schedule)
    np.testing.assert_allclose(compiled(*data, reverse=reverse)[:, ::order], expected, rtol=1e-5)
