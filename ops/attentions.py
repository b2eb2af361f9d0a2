"""Attention as one reduction over the keys, and the merge of two partial results."""

from typing import Any

import scanfold as sf
from scanfold.ops.precision import typed_as, widened


@sf.operator(identity=(-sf.inf, 0, 0))
def weighted(left: Any, right: Any) -> Any:
    """The state is the greatest score `m`, the sum `d` of the weights exp(score - m), and the weighted sum `o`."""
    (m1, d1, o1), (m2, d2, o2) = left, right
    m = sf.maximum(m1, m2)
    earlier, later = sf.exp(m1 - m), sf.exp(m2 - m)
    return m, d1 * earlier + d2 * later, o1 * earlier + o2 * later


def _finished(m: sf.Value, d: sf.Value, o: sf.Value) -> tuple[sf.Value, sf.Value]:
    """The output and its log-sum-exp: 0 and -inf where every key is masked."""
    return sf.where(m == -sf.inf, 0, o * (1 / d)), m + sf.log(d)


def _attention_signature(q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> str:
    """A mask may leave out leading dimensions."""
    masked = " ".join(["b", "(g h)", "q", "k"][-mask.ndim :]) if mask is not None and mask.ndim else "()"
    return f"b (g h) q e, b g k e, b g k v, {masked}, () -> b (g h) q v, b (g h) q"


@sf.kernel(_attention_signature, constants=("causal", "return_lse"))
def attention(
    q: sf.Value,
    k: sf.Value,
    v: sf.Value,
    mask: sf.Value | None = None,
    scale: sf.Value | None = None,
    causal: bool = False,
    return_lse: bool = False,
) -> Any:
    """softmax(q k^T scale + mask) v, for arrays of shape (batch, heads, length, dim).

    Consecutive query heads share a head of `k` and `v`. A true `mask` keeps a key, and a float one is added to its
    score. `causal` aligns the last query with the last key. `scale` is 1 / sqrt(dim) by default.
    """
    score = sf.sum(widened(q) * k, over="e") * (sf.rsqrt(sf.size("e")) if scale is None else scale)
    if mask is not None and mask.kind == "int":
        raise sf.ArgumentError(f"`mask` is {mask.dtype}. Pass bool to keep the true keys, or floats to add to scores")
    if mask is not None:
        score = sf.where(mask, score, -sf.inf) if mask.kind == "bool" else score + typed_as(mask, score)
    if causal:
        score = sf.where(sf.index("k") <= sf.index("q") + (sf.size("k") - sf.size("q")), score, -sf.inf)
    out, lse = _finished(*weighted.reduce((score, 1, v), over="k"))
    return typed_as(out, q), lse if return_lse else None


@sf.kernel("... v, ..., ... v, ... -> ... v, ...")
def merge_attention_states(out1: sf.Value, lse1: sf.Value, out2: sf.Value, lse2: sf.Value) -> Any:
    """The output and log-sum-exp of attention over two sets of keys, from those over each."""
    out, lse = _finished(*weighted((widened(lse1), 1, out1), (widened(lse2), 1, out2)))
    return typed_as(out, out1), lse
