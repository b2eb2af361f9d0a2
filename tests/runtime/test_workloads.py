"""The data that candidates are checked on."""

import ml_dtypes
import numpy as np
import pytest

import scanfold as sf
from scanfold.backward import backward_call
from scanfold.runtime.rigs import distance
from scanfold.runtime.workloads import workload


def made(kernel, *args, fixed=None, **kwargs):
    values = kernel.spec.gather(args, kwargs)
    return workload(kernel.spec.problem(values), values, fixed or {})


def filled(argument, shape):
    return np.resize(argument.pattern.view(np.float32), shape)


def test_a_huge_problem_is_checked_on_a_ragged_corner_of_the_same_data():
    data, sizes = made(sf.ops.cumsum, sf.like((1 << 12, 1 << 30)))
    assert data.traffic == 8 << 42
    assert sizes["n"] % 2 == 1 and 10_000 < sizes["n"] < 1 << 18
    pattern = data.arguments[0].pattern.view(np.float32)
    second_row = pattern[((1 << 30) + np.arange(sizes["n"])) % len(pattern)]
    expected = data.results[0].expected.view(np.float32).reshape(data.results[0].shape)
    np.testing.assert_allclose(expected[1], np.cumsum(second_row, dtype=np.float64), rtol=1e-6)


def test_made_up_data_does_not_overflow_a_selective_scan():
    series, per_step = sf.like((1, 4, 512)), sf.like((1, 3, 512))
    arguments = series, series, sf.like((4, 3)), per_step, per_step
    data, sizes = made(sf.ops.selective_scan, *arguments, delta_softplus=True, fixed={"n": 3})
    assert sizes["t"] == 512
    assert (filled(data.arguments[2], (4, 3)) < 0).all()
    assert np.abs(data.results[0].expected.view(np.float32)).max() < 1e3


def test_made_up_data_does_not_overflow_a_backward_whose_trial_is_short():
    series, per_step = sf.like((2, 70, 900)), sf.like((2, 16, 900))
    spec = sf.ops.selective_scan.spec
    spec, values = backward_call(spec, spec.gather([series, series, sf.like((70, 16)), per_step, per_step], {}))
    data, _ = workload(spec.problem(values), values, {"n": 16})
    assert max(np.abs(result.expected.view(np.float32)).max() for result in data.results) < 1e6


def test_data_that_overflows_is_replaced():
    with pytest.warns(UserWarning, match="tuned on made-up data"):
        data, _ = made(sf.ops.linear_recurrence, np.full(500, 2, np.float32), np.ones(500, np.float32))
    assert np.isfinite(data.results[0].expected.view(np.float32)).all()


def test_the_users_data_is_copied_with_its_layout():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, 1:5]
    data, _ = made(sf.ops.cumsum, x)
    (argument,) = data.arguments
    assert not np.shares_memory(argument.pattern, x)
    np.testing.assert_array_equal(np.ndarray(x.shape, x.dtype, argument.pattern, argument.offset, x.strides), x)
    np.testing.assert_array_equal(data.results[0].expected.view(np.float32).reshape(4, 4), np.cumsum(x, axis=1))


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([1, 8], [2, 8], 0.125),
        ([np.nan, -np.inf, 4], [np.nan, -np.inf, 4], 0),
        ([np.nan, 4], [1, 4], np.inf),
        ([np.inf, 2], [np.inf, 4], 0.5),
        ([], [], 0),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_errors_are_a_share_of_the_largest_finite_value(dtype, found, expected, error):
    (result,) = made(sf.ops.cumsum, sf.like(2, dtype))[0].results
    assert distance(result, *(np.array(values, dtype).view(np.uint8) for values in (found, expected))) == error
