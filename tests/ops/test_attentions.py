"""Attention and the merge of its partial results, against torch."""

import numpy as np
import pytest
import torch
from support.backends import assert_close, everywhere, in_the_reference, normal, on_the_cpu, run, slow

import scanfold as sf


def inputs(queries, keys, heads=4, groups=2, width=32, value_width=32):
    return (
        normal(2, heads, queries, width),
        normal(2, groups, keys, width, seed=1),
        normal(2, groups, keys, value_width),
    )


def by_torch(q, k, v, mask=None, scale=None, causal=False):
    """The output and the log-sum-exp."""
    q, k, v = (torch.as_tensor(array).double() for array in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    mask = torch.as_tensor(True if mask is None else mask)
    bias = torch.where(mask, 0, -torch.inf).double() if mask.dtype == torch.bool else mask.double()
    kept = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    bias = torch.where(kept, bias, -torch.inf)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (q.shape[3] ** -0.5 if scale is None else scale)
    return out, (scores + bias).logsumexp(-1)


def padding(keys):
    """The first sequence starts with padding, and the second is nothing else."""
    mask = np.zeros((2, 1, 1, keys), bool)
    mask[0, ..., keys // 3 :] = True
    return mask


@everywhere
def test_decoding_over_a_padded_cache(backend):
    for keys in (200, 129, 256):
        q, k, v = inputs(1, keys)
        out, lse = run(backend, sf.ops.attention, q, k, v, padding(keys), return_lse=True)
        assert_close((out, lse), by_torch(q, k, v, padding(keys)))
        assert not out[1].any() and np.isneginf(lse[1]).all()


@everywhere
def test_nothing_leaks_from_the_masked_part_of_a_cache(backend):
    q, k, v = inputs(1, 200)
    expected = by_torch(q, k, v, padding(200))
    k[:, :, :60:2], v[:, :, :60:3], v[:, :, 61] = np.nan, np.nan, np.inf
    assert_close(run(backend, sf.ops.attention, q, k, v, padding(200), return_lse=True), expected)


@on_the_cpu
@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (33, 60), (60, 33)])
def test_causal_aligns_the_last_query_with_the_last_key(backend, queries, keys):
    q, k, v = inputs(queries, keys)
    assert_close(run(backend, sf.ops.attention, q, k, v, causal=True), by_torch(q, k, v, causal=True)[0])


@in_the_reference
@pytest.mark.parametrize("shape", [(), (19,), (5, 19), (4, 5, 19), (2, 1, 5, 19), (2, 4, 5, 19)])
@pytest.mark.parametrize("kind", [bool, float])
def test_masks_broadcast(backend, shape, kind):
    q, k, v = inputs(5, 19)
    mask = normal(*shape) > -0.5 if kind is bool else np.where(normal(*shape) > 1, -np.inf, normal(*shape))
    assert_close(run(backend, sf.ops.attention, q, k, v, mask, 0.3), by_torch(q, k, v, mask, 0.3)[0])


@in_the_reference
@pytest.mark.parametrize(
    ("heads", "groups", "width", "value_width"), [(3, 3, 5, 7), (6, 1, 128, 128), (1, 1, 1, 1), (2, 1, 576, 512)]
)
def test_any_heads_and_widths(backend, heads, groups, width, value_width):
    q, k, v = inputs(2, 37, heads, groups, width, value_width)
    assert_close(run(backend, sf.ops.attention, q, k, v, return_lse=True), by_torch(q, k, v))


@in_the_reference
def test_no_keys_give_zero(backend):
    out, lse = run(backend, sf.ops.attention, *inputs(3, 0), return_lse=True)
    assert_close((out, lse), (np.zeros((2, 4, 3, 32)), np.full((2, 4, 3), -np.inf)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_half_precision_in_a_cache_laid_out_by_token(dtype):
    q, k, v = (torch.tensor(array).to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for array in inputs(1, 90))
    out, lse = sf.ops.attention(q, k[:, :, :70], v[:, :, :70], return_lse=True)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert_close((out, lse), by_torch(q, k[:, :, :70], v[:, :, :70]))


@on_the_cpu
def test_merged_parts_are_the_whole_even_where_they_are_masked(backend):
    q, k, v = inputs(3, 30)
    for cut in (5, 20):
        parts = [by_torch(q, k[:, :, at], v[:, :, at], padding(30)[..., at]) for at in (slice(cut), slice(cut, None))]
        merged = run(backend, sf.ops.merge_attention_states, *(item.float().numpy() for part in parts for item in part))
        assert_close(merged, by_torch(q, k, v, padding(30)), 1e-6)


def test_an_integer_mask_is_refused_since_it_could_mean_either():
    with pytest.raises(sf.ArgumentError, match="Pass bool to keep"):
        sf.ops.attention(*inputs(1, 5), np.ones(5, np.int64))


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(sf.ArgumentError, match="must be a multiple of 3"):
        sf.ops.attention(*inputs(1, 5, heads=4, groups=3))
