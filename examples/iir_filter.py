"""A second-order IIR filter as a scan of affine maps on its two delays.

Products of such matrices are ill-conditioned at a low cutoff. The compiler sees that the fields feed each other, and
keeps their merges accurate.
"""

from typing import NamedTuple

import numpy as np

import scanfold as sf


class Step(NamedTuple):
    """The map s -> [[a, b], [c, d]] s + [u, v]."""

    a: float
    b: float
    c: float
    d: float
    u: float
    v: float


@sf.operator(identity=Step(1, 0, 0, 1, 0, 0))
def compose(first, then):
    def times(x, y):
        return then.a * x + then.b * y, then.c * x + then.d * y

    (a, c), (b, d), (u, v) = times(first.a, first.c), times(first.b, first.d), times(first.u, first.v)
    return Step(a, b, c, d, u + then.u, v + then.v)


@sf.kernel("... t, ..., ..., ..., ..., ... -> ... t")
def biquad(x, b0, b1, b2, a1, a2):
    """y[t] = b0 x[t] + b1 x[t-1] + b2 x[t-2] - a1 y[t-1] - a2 y[t-2], in transposed direct form II."""
    delays = compose.scan(Step(-a1, 1, -a2, 0, (b1 - a1 * b0) * x, (b2 - a2 * b0) * x), over="t", exclusive=True)
    return b0 * x + delays.u


def low_pass(cutoff, rate):
    """The coefficients of a Butterworth filter."""
    k = np.tan(np.pi * cutoff / rate)
    scale = 1 + np.sqrt(2) * k + k * k
    gain = k * k / scale
    return gain, 2 * gain, gain, 2 * (k * k - 1) / scale, (1 - np.sqrt(2) * k + k * k) / scale


def main():
    rate, tones = 48_000, np.array([100, 1000, 10_000])
    x = np.sin(2 * np.pi * tones[:, None] * np.arange(rate) / rate).astype(np.float32)
    y = biquad(x, *low_pass(1000, rate))
    for tone, before, after in zip(tones, x[:, rate // 2 :], y[:, rate // 2 :], strict=True):
        print(f"{tone:6} Hz: {20 * np.log10(after.std() / before.std()):6.1f} dB")


if __name__ == "__main__":
    main()
