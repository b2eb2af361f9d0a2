"""Running sums, products and maxima against torch, and the linear recurrence against a loop."""

import itertools

import numpy as np
import pytest
import torch
from support.backends import assert_close, in_the_reference, normal, on_the_cpu, run
from support.loops import affine_loop

import scanfold as sf

inf, nan = np.inf, np.nan


def by_torch(name, x, axis=-1):
    tensor = torch.as_tensor(x)
    result = getattr(torch, name)(tensor.double() if tensor.is_floating_point() else tensor, axis)
    return tuple(result) if name == "cummax" else result


@on_the_cpu
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax"])
def test_rows_of_ordinary_and_special_values(backend, name):
    x = (1 + 0.01 * normal(9, 1000)).round(2)
    x[1, 500], x[2, [3, 700]], x[3, [0, 999]], x[4, [77, 300]], x[5, 31], x[6] = nan, nan, inf, (inf, -inf), 0, -inf
    assert_close(run(backend, getattr(sf.ops, name), x), by_torch(name, x))


@in_the_reference
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis(backend, name, axis):
    x = 1 + 0.1 * normal(19, 35, 21)
    assert_close(run(backend, getattr(sf.ops, name), x, axis), by_torch(name, x, axis))


@in_the_reference
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int64])
def test_integers_and_flags_have_torchs_values_and_types(backend, name, dtype):
    x = np.array([[-128, 0, 100, 100, 3, 127], [127, 2, -1, 127, 0, 1]]).astype(dtype)
    got, expected = run(backend, getattr(sf.ops, name), x), by_torch(name, x)
    assert_close(got, expected)
    assert got[0].dtype == expected[0].numpy().dtype


@in_the_reference
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_complex_numbers(backend, name):
    z = np.exp(1j * normal(3, 70))
    assert_close(run(backend, getattr(sf.ops, name), z), by_torch(name, z.astype(complex)))


@in_the_reference
def test_cummax_gives_a_tie_or_a_nan_to_the_later_position(backend):
    for row in ([-inf] * 3, [-inf, -inf, 0, 0], [1, inf, 2], [inf, 1, inf], [1, nan, 3], [nan, 1, nan], []):
        x = np.array(row, np.float32)
        assert_close(run(backend, sf.ops.cummax, x), by_torch("cummax", x))


@in_the_reference
@pytest.mark.parametrize(
    ("axis", "anchored", "reverse", "resets"), list(itertools.product([1, -1], *[[False, True]] * 3))
)
def test_linear_recurrence_with_each_option(backend, axis, anchored, reverse, resets):
    a, b = np.tanh(normal(3, 70, 41)), normal(3, 70, 41, seed=1)
    options = {"axis": axis, "reverse": reverse}
    options |= {"initial": b.sum(axis)} if anchored else {}
    options |= {"reset": normal(3, 70, 41, seed=2) > 1.5} if resets else {}
    got = run(backend, sf.ops.linear_recurrence, a, b, return_final=True, **options)
    assert_close(got, affine_loop(a, b, **options))


@in_the_reference
@pytest.mark.parametrize("gate", [0.9, normal(5) / 3, normal(40, 1) / 3, np.exp(1j * normal(2, 1, 5))])
def test_the_gate_broadcasts_as_in_numpy(backend, gate):
    b = normal(2, 40, 5)
    assert_close(run(backend, sf.ops.linear_recurrence, gate, b, 1), affine_loop(gate, b, 1)[0])


def test_an_empty_recurrence_ends_where_it_starts():
    h, final = sf.ops.linear_recurrence(normal(2, 0), normal(2, 0), initial=normal(2), return_final=True)
    assert_close((h, final), (np.ones((2, 0)), normal(2)))


@pytest.mark.parametrize("gain", [0.5j, np.array(0.5), torch.tensor(0.5)])
def test_one_gain_serves_every_step(gain):
    a = complex(gain)
    np.testing.assert_allclose(sf.ops.linear_recurrence.reference(gain, np.ones((2, 3)))[1], [1, a + 1, a * a + a + 1])


def test_a_recurrence_of_integers_is_exact():
    assert sf.ops.linear_recurrence.reference(3, np.ones(35, int)).tolist()[-1] == (3**35 - 1) // 2
