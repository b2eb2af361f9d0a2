"""`verify` measures the distance from the reference, and finds data that a proof does not cover."""

import numpy as np
import pytest
import torch
from support.backends import normal
from support.operators import add, affine, moments, polynomial_hash

import scanfold as sf
from scanfold.verification import verify

X = normal(9, 1000)


def verified_as(results, kernel, *args, **kwargs):
    """As if the compiled kernel had given `results`."""
    return verify(kernel.spec, lambda args, kwargs: results, args, kwargs)


def on_the_reference(kernel, *args):
    return verified_as(kernel.reference(*args), kernel, *args)


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
def test_it_reports_the_real_error(holder):
    report = sf.ops.cumsum.verify(holder(X))
    exact = np.cumsum(X, -1, float)
    assert report.ok and report and isinstance(report, sf.Verification)
    assert report.absolute_error == abs(sf.ops.cumsum(X) - exact).max() > 0
    assert report.relative_error == pytest.approx(report.absolute_error / abs(exact).max())
    assert "`cumsum` agrees with the reference" in str(report)


def test_it_leaves_an_updated_argument_alone_but_checks_it():
    state, x, A, B = normal(2, 12, 16), normal(2, 12), -abs(normal(12, 16)), normal(2, 16)
    report = sf.ops.selective_state_update.verify(state, x, abs(x), A, B, B)
    assert report.ok and [result.name for result in report.results] == ["`state`", "result 1"]
    np.testing.assert_array_equal(state, normal(2, 12, 16))


@pytest.mark.parametrize("wrong", [1e3, np.nan, np.inf])
def test_one_wrong_element_fails_and_is_located(wrong):
    result = np.cumsum(X, -1, float).astype(np.float32)
    result[4, 777] = wrong
    report = verified_as(result, sf.ops.cumsum, X)
    assert not report.ok and not report
    assert f"at [4, 777]: {wrong} for" in str(report)


def test_integers_must_be_exact():
    x = np.array([2**60, 1])
    assert verified_as(np.array([2**60, 2**60 + 1]), sf.ops.cumsum, x).ok
    assert not verified_as(np.array([2**60, 2**60]), sf.ops.cumsum, x).ok


def test_special_values_must_be_the_same():
    x = np.array([1, np.inf, -np.inf], np.float32)
    assert verified_as(np.array([1, np.inf, np.nan], np.float32), sf.ops.cumsum, x).ok
    assert not verified_as(np.array([1, np.inf, 0], np.float32), sf.ops.cumsum, x).ok
    assert not verified_as(np.array([1, -np.inf, np.nan], np.float32), sf.ops.cumsum, x).ok


def test_rounding_to_half_precision_is_no_fault():
    x = np.array([60000, 60000, -60000, 0.1], np.float16)
    assert verified_as(np.array([60000, np.inf, 60000, 60000], np.float16), sf.ops.cumsum, x).ok
    assert not verified_as(np.array([60000, np.inf, np.inf, np.inf], np.float16), sf.ops.cumsum, x).ok


def test_the_tolerance_follows_the_precision():
    x = np.ones(3)
    assert not verified_as(np.cumsum(x) + 1e-6, sf.ops.cumsum, x).ok
    assert verified_as(np.cumsum(x, dtype=np.float32) + 1e-6, sf.ops.cumsum, x.astype(np.float32)).ok


def test_empty_results_and_results_with_no_axes():
    assert on_the_reference(sf.ops.cumsum, np.ones((3, 0))).ok
    assert on_the_reference(sf.ops.logsumexp, np.ones(3)).ok
    assert not verified_as(np.array(0.0), sf.ops.logsumexp, np.ones(3)).ok


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_an_overflow_is_found_at_its_first_step(dtype):
    kernel = sf.kernel("t -> t")(lambda x: add.scan(x, over="t"))
    x = np.array([np.iinfo(dtype).max - 2, 1, 1, 1], dtype)
    assert on_the_reference(kernel, x[:3]).ok
    report = on_the_reference(kernel, x)
    assert not report.ok and "an integer overflows in `operator`, first at t 3" in str(report)


def test_a_field_that_is_declared_to_wrap_may():
    kernel = sf.kernel("t, t -> t")(lambda text, reset: polynomial_hash.scan((31, text), over="t", reset=reset)[1])
    assert on_the_reference(kernel, np.arange(50, dtype=np.int32), np.arange(50) == 3).ok


def test_an_overflow_that_reaches_no_result_is_no_fault():
    kernel = sf.kernel("t, t, t -> t")(lambda a, b, reset: affine.scan((a, b), over="t", reset=reset)[1])
    assert on_the_reference(kernel, np.full(99, 3), np.zeros(99, int), None).ok
    large = np.array([2**62, 2**62])
    assert on_the_reference(kernel, large, large, np.array([False, True])).ok
    assert not on_the_reference(kernel, large, large, None).ok


def test_an_invariant_that_only_the_data_can_settle():
    kernel = sf.kernel("b n, b n -> b")(lambda weight, x: moments.reduce((weight, x, 0), over="n")[1])
    weight, x = np.ones((2, 5)), normal(2, 5, dtype=float)
    assert on_the_reference(kernel, weight, x).ok
    weight[1, 3] = -0.5
    report = on_the_reference(kernel, weight, x)
    assert not report.ok and "breaks the invariant of `moments`, first at b 1, n 3" in str(report)
