"""Softmax and its relatives, against torch."""

import numpy as np
import pytest
import torch
from support.backends import assert_close, everywhere, in_the_reference, normal, on_the_cpu, run, slow

import scanfold as sf

inf, nan = np.inf, np.nan
FAMILY = ("softmax", "log_softmax", "logsumexp", "logcumsumexp")
SPECIAL_ROWS = (
    *([-inf, -inf, -inf], [-inf, -inf, 0, 0], [1, inf, 2], [inf, 1, inf], [1, nan, 3], [nan, -inf], [-inf, inf]),
    *([-inf, nan], [3e38, -3e38], [-3.4028234e38] * 2, [5]),
)


def by_torch(name, x, axis=-1):
    return getattr(torch, name)(torch.as_tensor(x).double(), axis)


def in_float32(tensor):
    return tensor.float().double()


@on_the_cpu
@pytest.mark.parametrize("name", FAMILY)
def test_rows_of_ordinary_and_special_values(backend, name):
    """Each special row is also spread over a long row, so that its values meet in different lanes and tiles."""
    x = 5 * normal(2 * len(SPECIAL_ROWS) + 3, 1000)
    for at, row in enumerate(SPECIAL_ROWS):
        x[2 * at : 2 * at + 2] = -inf
        x[2 * at, : len(row)] = x[2 * at + 1, np.arange(len(row)) * 301 + 17] = row
    for got, expected in zip(run(backend, getattr(sf.ops, name), x), by_torch(name, x), strict=True):
        assert_close(got.astype(np.float32), in_float32(expected))


@in_the_reference
@pytest.mark.parametrize("name", FAMILY)
def test_short_special_rows_and_empty_ones(backend, name):
    for row in (*SPECIAL_ROWS, []):
        x = np.array(row, np.float32)
        assert_close(run(backend, getattr(sf.ops, name), x).astype(np.float32), in_float32(by_torch(name, x)))


@in_the_reference
@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis(backend, name, axis):
    x = 3 * normal(19, 35, 21)
    assert_close(run(backend, getattr(sf.ops, name), x, axis), by_torch(name, x, axis))


@pytest.mark.parametrize("name", ["softmax", *map(slow, FAMILY[1:])])
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float64)])
def test_a_tensor_keeps_its_type(name, dtype):
    x = torch.tensor(normal(5, 300)).to(dtype)
    result = getattr(sf.ops, name)(x)
    assert result.dtype == dtype
    assert_close(result, by_torch(name, x))


@in_the_reference
@pytest.mark.parametrize("name", FAMILY)
def test_integers_count_as_floats(backend, name):
    x = np.array([[1, 2, 3], [-100, 0, 100]], np.int8)
    assert_close(run(backend, getattr(sf.ops, name), x), by_torch(name, x))


def cross_entropy_by_torch(logits, labels, **options):
    flat = torch.as_tensor(logits).double().flatten(0, -2), torch.as_tensor(labels).long().flatten()
    return torch.nn.functional.cross_entropy(*flat, reduction="none", **options).reshape(labels.shape)


@everywhere
def test_cross_entropy_with_ignored_labels_and_masked_classes(backend):
    logits, labels = 4 * normal(2, 4, 700), np.array([[0, 699, -100, 5], [33, -100, 12, 8]])
    logits[:, :, 100:300] = logits[0, 3, 5] = -inf
    logits[0, 2], logits[1, 2, 40], logits[1, 3, 9] = nan, inf, nan
    before = logits.copy()
    assert_close(run(backend, sf.ops.cross_entropy, logits, labels), cross_entropy_by_torch(logits, labels))
    ignoring = run(backend, sf.ops.cross_entropy, logits, abs(labels), 33)
    assert_close(ignoring, cross_entropy_by_torch(logits, abs(labels), ignore_index=33))
    np.testing.assert_array_equal(logits, before)


@on_the_cpu
def test_a_label_that_is_no_class_gives_nan(backend):
    labels = np.array([[700, -1, 2**32, 2**40 + 1], [-(2**63), 701, -99, -101]])
    assert np.isnan(run(backend, sf.ops.cross_entropy, normal(2, 4, 700), labels)).all()


@in_the_reference
def test_cross_entropy_of_one_row(backend):
    loss = run(backend, sf.ops.cross_entropy, np.log(np.array([1, 3], np.float32)), 1)
    assert loss == pytest.approx(0.287682, abs=1e-6)


@in_the_reference
def test_small_labels_do_not_wrap_into_the_ignored_one(backend):
    logits, labels = normal(2, 300), np.array([156, 255], np.uint8)
    assert_close(run(backend, sf.ops.cross_entropy, logits, labels), cross_entropy_by_torch(logits, labels))


def test_labels_must_be_integers():
    with pytest.raises(sf.ArgumentError, match="`labels` is float32, but must hold class numbers"):
        sf.ops.cross_entropy(normal(2, 3), np.ones(2, np.float32))
