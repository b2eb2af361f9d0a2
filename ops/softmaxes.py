"""Softmax and its relatives, all from one merge of a maximum and a sum of exponentials."""

import math
from typing import Any

import scanfold as sf
from scanfold.ops.precision import floating


@sf.operator(identity=(-sf.inf, 0))
def online(left: Any, right: Any) -> Any:
    """The state is the maximum `m`, and `d`, the sum of exp(x - m)."""
    (m1, d1), (m2, d2) = left, right
    m = sf.maximum(m1, m2)
    return m, d1 * sf.exp(m1 - m) + d2 * sf.exp(m2 - m)


def _normalizer(x: sf.Value) -> tuple[sf.Value, sf.Value]:
    """A row that holds +inf has no distribution, so its `d` is NaN."""
    m, d = online.reduce((floating(x), 1), over="n")
    return m, d * sf.where(m < sf.inf, 1.0, math.nan)


@sf.kernel("... n -> ... n", axis="n")
def softmax(x: sf.Value, axis: int = -1) -> sf.Value:
    """exp(x), scaled to sum to 1 along `axis`.

    >>> softmax([0.0, 0.0, -sf.inf])
    array([0.5, 0.5, 0. ])
    """
    m, d = _normalizer(x)
    return sf.exp(x - m) * (1 / d)


@sf.kernel("... n -> ... n", axis="n")
def log_softmax(x: sf.Value, axis: int = -1) -> sf.Value:
    """log(softmax(x)), accurate at any offset."""
    m, d = _normalizer(x)
    return (x - m) - sf.log(d)


@sf.kernel("... n -> ...", axis="n")
def logsumexp(x: sf.Value, axis: int = -1) -> Any:
    """log(sum(exp(x))) along `axis`; -inf for an empty one."""
    m, d = online.reduce((floating(x), 1), over="n")
    return m + sf.log(d)


@sf.kernel("... n -> ... n", axis="n")
def logcumsumexp(x: sf.Value, axis: int = -1) -> Any:
    """log(cumsum(exp(x))) along `axis`."""
    m, d = online.scan((floating(x), 1), over="n")
    return m + sf.log(d)


def _loss_signature(logits: Any, labels: Any, ignore_index: Any) -> str:
    """A column of labels, or one-hot rows, would broadcast to a loss for each pair of rows."""
    if logits is not None and labels is not None and 0 < logits.ndim <= labels.ndim:
        wanted = f"one class number for each row of `logits`: shape {logits.shape[:-1]}"
        raise sf.ArgumentError(f"`labels` has shape {labels.shape}, but must hold {wanted}")
    return "... n, ..., () -> ..."


@sf.kernel(_loss_signature)
def cross_entropy(logits: sf.Value, labels: sf.Value, ignore_index: sf.Value | int = -100) -> sf.Value:
    """One loss for each row of `logits`: 0 where the label is `ignore_index`, and NaN where it is no class.

    >>> cross_entropy([[0.0, 0.0], [0.0, 0.0], [0.0, 0.0]], [1, -100, 2]).round(4)
    array([0.6931, 0.    ,    nan])
    """
    if labels.kind != "int":
        raise sf.ArgumentError(f"`labels` is {labels.dtype}, but must hold class numbers. Convert it to integers")
    m, d = _normalizer(logits)
    chosen = sf.sum(sf.where(sf.index("n") == labels, floating(logits), 0), over="n")
    ignored = labels == ignore_index
    known = ignored | ((labels >= 0) & (labels < sf.size("n")))
    # A product, so that the gradient of a row with an unknown label is NaN too.
    return sf.where(ignored, 0, (m - chosen) + sf.log(d)) * sf.where(known, 1.0, math.nan)
