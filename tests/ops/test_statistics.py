"""Moments, normalization layers and argmax, against torch."""

import numpy as np
import pytest
import torch
from support.backends import assert_close, in_the_reference, normal, on_the_cpu, run

import scanfold as sf

F = torch.nn.functional
inf, nan = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def double(array):
    return None if array is None else torch.as_tensor(array).double()


@on_the_cpu
def test_var_mean_at_any_offset_and_scale(backend):
    x = normal(6, 1000)
    x[1], x[2], x[3], x[4, 5] = 1e4 + 0.01 * x[1], 1e-15 * x[2], 0.1, nan
    for got, expected in zip(run(backend, sf.ops.var_mean, x), torch.var_mean(double(x), -1), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-5)


@in_the_reference
@pytest.mark.parametrize(("shape", "axis"), [((35, 21), 0), ((4, 35, 21), 1), ((3, 1), 1), ((3, 0), 1)])
@pytest.mark.parametrize("correction", [0, 1])
def test_var_mean_on_any_axis(backend, shape, axis, correction):
    x = normal(*shape)
    expected = torch.var_mean(double(x), axis, correction=correction)
    assert_close(run(backend, sf.ops.var_mean, x, axis, correction=correction), expected)


@in_the_reference
def test_the_variance_of_complex_numbers_is_real(backend):
    z = normal(3, 50, dtype=complex)
    variance, mean = run(backend, sf.ops.var_mean, z)
    assert variance.dtype == np.float64
    assert_close((variance, mean), torch.var_mean(torch.tensor(z), -1))


@on_the_cpu
def test_layer_norm(backend):
    x, weight, bias = 10 + normal(2, 3, 300), normal(300), normal(300, seed=1)
    x[0, 0] = 7
    for eps in (1e-5, 0.5):
        expected = F.layer_norm(double(x), [300], double(weight), double(bias), eps)
        assert_close(run(backend, sf.ops.layer_norm, x, weight, bias, eps), expected)


@in_the_reference
@pytest.mark.parametrize(("weight", "bias"), [(None, None), (normal(9), None), (None, normal(9))])
def test_the_parameters_of_a_norm_are_optional(backend, weight, bias):
    x = 0.01 * normal(4, 9)
    expected = F.layer_norm(double(x), [9], double(weight), double(bias))
    assert_close(run(backend, sf.ops.layer_norm, x, weight, bias), expected)
    assert_close(run(backend, sf.ops.rms_norm, x, weight), F.rms_norm(double(x), [9], double(weight), 1e-6))


def test_half_precision_with_float32_weights_neither_overflows_nor_widens():
    x, weight = torch.tensor(5000 * normal(3, 300)).half(), torch.tensor(normal(300))
    result = sf.ops.rms_norm(x, weight)
    assert result.dtype == torch.float16
    assert_close(result, F.rms_norm(x.double(), [300], weight.double(), 1e-6))


@on_the_cpu
def test_argmax_takes_the_first_nan_or_else_the_first_of_a_tie(backend):
    x = normal(40, 1000).round()
    x[0], x[1, [600, 31]], x[2, [999, 5, 513]], x[3, [700, 20]], x[4, 999] = -inf, nan, inf, (nan, inf), 9
    assert_close(run(backend, sf.ops.argmax, x), torch.tensor(x).argmax(-1))


@in_the_reference
def test_argmax_of_short_rows(backend):
    rows = ([3, nan, 9, nan], [4, 7, 7], [-inf] * 3, [-inf, -inf, 0, 0], [1, inf, 2], [inf, 1, inf], [1, nan, 3])
    assert [run(backend, sf.ops.argmax, np.array(row, np.float32)) for row in rows] == [1, 1, 0, 2, 1, 0, 1]


@in_the_reference
@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16])
@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_of_any_type_on_any_axis(backend, dtype, axis):
    x = (normal(37, 45) * 0.6).round().astype(dtype)
    assert_close(run(backend, sf.ops.argmax, x, axis), x.argmax(axis))


def test_a_variance_beyond_the_range_is_infinite():
    assert sf.ops.var_mean(np.float32([1e30, 3e30, 7e30] * 11))[0] == np.inf


def test_argmax_of_an_empty_axis_is_an_error():
    with pytest.raises(sf.ArgumentError, match="axis 0 is empty"):
        sf.ops.argmax(normal(0, 3), axis=0)
    assert sf.ops.argmax(normal(0, 3)).shape == (0,)
