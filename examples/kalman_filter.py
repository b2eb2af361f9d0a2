"""A Kalman filter as a parallel scan, with missing observations.

The model is x[t] = f x[t-1] + noise of variance q, and y[t] = x[t] + noise of variance r. The merge divides, so its
proof needs an invariant: variances are never negative.
"""

from typing import NamedTuple

import numpy as np

import scanfold as sf


class Stretch(NamedTuple):
    """What a stretch of observations says, in terms of the state x just before it.

    The state at its end has mean `slope * x + mean`, and `variance`. The log-likelihood of x is
    `evidence * x - precision * x**2 / 2`.
    """

    slope: float
    mean: float
    variance: float
    evidence: float
    precision: float


@sf.operator(identity=Stretch(1, 0, 0, 0, 0), invariant=lambda s: (s.variance >= 0) & (s.precision >= 0))
def join(left, right):
    shrink = 1 / (1 + left.variance * right.precision)
    return Stretch(
        slope=right.slope * shrink * left.slope,
        mean=right.slope * shrink * (left.mean + left.variance * right.evidence) + right.mean,
        variance=right.slope**2 * shrink * left.variance + right.variance,
        evidence=left.slope * shrink * (right.evidence - right.precision * left.mean) + left.evidence,
        precision=left.slope**2 * shrink * right.precision + left.precision,
    )


@sf.kernel("... t, ..., ..., ..., ..., ... -> ... t, ... t")
def kalman(y, f, q, r, mean=0.0, variance=1.0):
    """The mean and variance of x[t], given y up to t. A NaN in `y` is a missing observation."""
    weight, seen = sf.where(sf.isnan(y), 0, 1 / (q + r)), sf.where(sf.isnan(y), 0, y)
    gain = q * weight
    step = Stretch((1 - gain) * f, gain * seen, (1 - gain) * q, f * weight * seen, f * f * weight)
    filtered = join.scan(step, over="t", initial=Stretch(0, mean, variance, 0, 0))
    return filtered.mean, filtered.variance


def main():
    print(join.check(), end="\n\n")
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.normal(scale=0.1, size=100_000))
    y = np.where(rng.random(x.shape) < 0.2, np.nan, x + rng.normal(size=x.shape))
    mean, variance = kalman(y, f=1.0, q=0.01, r=1.0)
    print(f"error of the observations: {np.nanstd(y - x):.3f}")
    print(f"error of the estimates:    {np.std(mean - x):.3f} (the filter expects {np.sqrt(variance.mean()):.3f})")


if __name__ == "__main__":
    main()
