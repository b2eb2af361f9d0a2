"""Moments, normalization layers and argmax. Each makes two passes over a row, which is quick while it is on chip."""

from typing import Any

import scanfold as sf
from scanfold.ops.precision import floating, typed_as


def _mean(x: sf.Value) -> sf.Value:
    return sf.sum(floating(x), over="n") / sf.size("n")


def _squared(x: sf.Value) -> sf.Value:
    """|x|^2, of complex numbers too."""
    return sf.real(x * sf.conj(x))


@sf.kernel("... n -> ..., ...", axis="n")
def var_mean(x: sf.Value, axis: int = -1, *, correction: float = 1) -> Any:
    """The variance, with n - `correction` degrees of freedom, and the mean.

    >>> var_mean([[1.0, 2.0, 6.0]])
    (array([7.]), array([3.]))
    """
    mean, count = _mean(x), sf.size("n")
    deviation = x - mean
    # The second term takes out what the mean's own rounding added, which shows at a large offset.
    squares = sf.sum(_squared(deviation), over="n")
    spread = squares - sf.where(squares < sf.inf, count * _squared(_mean(deviation)), 0)
    return sf.where(spread < 0, 0, spread) / sf.maximum(count - correction, 0), mean


def _norm_signature(x: Any, *rest: Any) -> str:
    """Nothing broadcasts along the row, or torch's `normalized_shape`, such as (768,), would pass for a weight."""
    *parameters, _ = rest
    for name, array in zip(("weight", "bias"), parameters, strict=False):
        if x is not None and array is not None and array.ndim and array.shape != x.shape[-1:]:
            raise sf.ArgumentError(f"`{name}` has shape {array.shape}, but a row of `x` has shape {x.shape[-1:]}")
    return f"... n, {'n, ' * len(parameters)}() -> ... n"


@sf.kernel(_norm_signature)
def layer_norm(
    x: sf.Value, weight: sf.Value | None = None, bias: sf.Value | None = None, eps: sf.Value | float = 1e-5
) -> sf.Value:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""
    deviation = x - _mean(x)
    y = deviation * sf.rsqrt(_mean(_squared(deviation)) + eps)
    if weight is not None:
        y = y * weight
    return typed_as(y if bias is None else y + bias, x)


@sf.kernel(_norm_signature)
def rms_norm(x: sf.Value, weight: sf.Value | None = None, eps: sf.Value | float = 1e-6) -> sf.Value:
    """x / sqrt(mean(x^2) + eps) * weight, over the last axis."""
    y = x * sf.rsqrt(_mean(_squared(floating(x))) + eps)
    return typed_as(y if weight is None else y * weight, x)


def _argmax_signature(x: Any, axis: Any) -> str:
    if x is not None and axis in range(-x.ndim, x.ndim) and x.shape[int(axis)] == 0:
        raise sf.ArgumentError(f"`x` has shape {x.shape}, so axis {axis} is empty and has no greatest element")
    return "... n -> ..."


@sf.kernel(_argmax_signature, axis="n")
def argmax(x: sf.Value, axis: int = -1) -> sf.Value:
    """The first position of the greatest element along `axis`. NaN is the greatest.

    >>> argmax([[4.0, 7.0, 7.0]])
    array([1])
    """
    greatest = (x == sf.max(x, over="n")) | sf.isnan(x)
    return sf.min(sf.where(greatest, sf.index("n"), sf.size("n")), over="n")
