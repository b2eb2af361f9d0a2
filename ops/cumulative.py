"""Running sums, products and maxima, and the first-order linear recurrence."""

from typing import Any

import scanfold as sf


@sf.operator(identity=0)
def add(left: Any, right: Any) -> Any:
    return left + right


@sf.operator(identity=1)
def multiply(left: Any, right: Any) -> Any:
    return left * right


@sf.operator(identity=-sf.inf, fields=int)
def integer_maximum(left: Any, right: Any) -> Any:
    return sf.maximum(left, right)


@sf.operator(identity=-sf.inf)
def latest_maximum(left: Any, right: Any) -> Any:
    """Unlike `sf.maximum`, it gives a tie, and so its whole gradient, to the later element."""
    return sf.where((right >= left) | sf.isnan(right), right, left)


@sf.operator(identity=(1, 0))
def affine(left: Any, right: Any) -> Any:
    """Composes two maps h -> a h + b."""
    (a1, b1), (a2, b2) = left, right
    return a2 * a1, a2 * b1 + b2


def _accumulating(x: sf.Value) -> sf.Value:
    return sf.cast(x, "int64") if x.kind in ("bool", "int") and x.dtype != "uint64" else x


@sf.kernel("... n -> ... n", axis="n")
def cumsum(x: sf.Value, axis: int = -1) -> Any:
    """The running sum along `axis`. Flags and small integers add in int64."""
    return add.scan(_accumulating(x), over="n")


@sf.kernel("... n -> ... n", axis="n")
def cumprod(x: sf.Value, axis: int = -1) -> Any:
    """The running product along `axis`. Flags and small integers multiply in int64."""
    return multiply.scan(_accumulating(x), over="n")


@sf.kernel("... n -> ... n, ... n", axis="n")
def cummax(x: sf.Value, axis: int = -1) -> Any:
    """The running maximum along `axis`, and the last position at which it was reached. NaN is the greatest.

    >>> cummax([1.0, 3.0, 2.0, 3.0])
    (array([1., 3., 3., 3.]), array([0, 1, 1, 3]))
    """
    top = (integer_maximum if x.kind in ("bool", "int") else latest_maximum).scan(x, over="n")
    reached = sf.where((x == top) | sf.isnan(x), sf.index("n"), 0)
    return sf.cast(top, x.dtype, rounding=False), integer_maximum.scan(reached, over="n")


@sf.kernel("... t, ... t, ..., ... t -> ... t, ...", axis="t", constants=("reverse", "return_final"))
def linear_recurrence(
    a: sf.Value,
    b: sf.Value,
    axis: int = -1,
    initial: sf.Value | None = None,
    reverse: bool = False,
    reset: sf.Value | None = None,
    return_final: bool = False,
) -> Any:
    """h[t] = a[t] h[t - 1] + b[t] along `axis`, from h = `initial` or 0. Where `reset` is true, h[t] = b[t].

    >>> linear_recurrence([2.0, 3.0, 0.5, 4.0], [1.0, -1.0, 2.0, 5.0], initial=10)
    array([ 21.,  62.,  33., 137.])
    """
    if (product := a * b).kind == "int":  # Or a Python integer would take the operator's declared kind, float.
        a, b = sf.cast(a, product.dtype), sf.cast(b, product.dtype)
    start = None if initial is None else (1, initial)
    (_, h), (_, final) = affine.scan((a, b), over="t", initial=start, reverse=reverse, reset=reset, return_final=True)
    return h, final if return_final else None
