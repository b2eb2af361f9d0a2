"""Times kernels whose operator is derived against the same kernels with the operator written out.

python benchmarks/derivations.py [PART OF A NAME ...]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from timing import hardware, interleaved

import scanfold as sf

SHAPES = ((1024, 4096), (1, 1 << 22))
Body = Callable[..., Any]


@sf.operator(identity=(1, 0))
def affine(left, right):
    (a1, b1), (a2, b2) = left, right
    return a2 * a1, a2 * b1 + b2


def product(left, right):
    (a1, b1, c1, d1), (a2, b2, c2, d2) = left[:4], right[:4]
    return a2 * a1 + b2 * c1, a2 * b1 + b2 * d1, c2 * a1 + d2 * c1, c2 * b1 + d2 * d1


@sf.operator(identity=(1, 0, 0, 1, 0, 0))
def second_order(left, right):
    (u1, v1), (a2, b2, c2, d2, u2, v2) = left[4:], right
    return *product(left, right), a2 * u1 + b2 * v1 + u2, c2 * u1 + d2 * v1 + v2


@sf.operator(identity=(1, 0, 0, 1), invariant=lambda m: (m[0] >= 0) & (m[1] >= 0) & (m[2] >= 0) & (m[3] == 1))
def moebius(left, right):
    a, b, c, d = product(left, right)
    return a / d, b / d, c / d, 1


@sf.operator(identity=(0, -sf.inf))
def max_plus(left, right):
    (a1, b1), (a2, b2) = left, right
    return a1 + a2, sf.maximum(b1 + a2, b2)


@sf.operator(identity=(0, -sf.inf, -sf.inf, -sf.inf))
def subarray(left, right):
    (sum1, prefix1, suffix1, best1), (sum2, prefix2, suffix2, best2) = left, right
    best = sf.maximum(sf.maximum(best1, best2), suffix1 + prefix2)
    return sum1 + sum2, sf.maximum(prefix1, sum1 + prefix2), sf.maximum(suffix1 + sum2, suffix2), best


@sf.operator(identity=(1, 0), invariant=lambda state: (state[0] >= 0) & (state[1] >= 0))
def decaying(left, right):
    (a1, b1), (a2, b2) = left, right
    return a2 * a1, sf.maximum(a2 * b1, b2)


def weights(left, right):
    m = sf.maximum(left[0], right[0])
    return m, sf.exp(left[0] - m), sf.exp(right[0] - m)


@sf.operator(identity=(-sf.inf, 0))
def online(left, right):
    m, p, q = weights(left, right)
    return m, left[1] * p + right[1] * q


@sf.operator(identity=(-sf.inf, 0, 0))
def weighted(left, right):
    m, p, q = weights(left, right)
    return m, left[1] * p + right[1] * q, left[2] * p + right[2] * q


@sf.operator(identity=(0, 0), invariant=lambda state: state[0] >= 0)
def scaled(left, right):
    m = sf.maximum(left[0], right[0])
    p, q = (sf.where(side[0] < m, side[0] / m, 1) for side in (left, right))
    return m, left[1] * (p * p) + right[1] * (q * q)


@sf.operator(identity=(0, 0, 0), invariant=lambda state: state[0] > 0)
def welford(left, right):
    (n1, mean1, squares1), (n2, mean2, squares2) = left, right
    step, share = mean2 - mean1, n2 / (n1 + n2)
    return n1 + n2, mean1 + step * share, squares1 + squares2 + step * step * n1 * share


def loop(step: Body, field: int | None = None, **options: Any) -> Body:
    derived = sf.recurrence(step)

    def body(x, u):
        state = derived.scan(x, u, over="n", **options)
        return state if field is None else state[field]

    return body


def kalman_step(p, x, u):
    predicted = p + 0.1
    return (1 - predicted / (predicted + u)) * predicted


def subarray_step(state, x, u):
    ending = sf.maximum(state[0] + x, x)
    return ending, sf.maximum(state[1], ending)


def probabilities(x):
    e = sf.exp(x - sf.max(x, over="n"))
    return e / sf.sum(e, over="n")


def online_softmax(x, u):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


def online_expectation(x, u):
    _, d, o = weighted.reduce((x, 1, u), over="n")
    return o / d


def online_entropy(x, u):
    m, d, o = weighted.reduce((x, 1, x), over="n")
    return m + sf.log(d) - o / d


def plain_norm(x, u):
    m = sf.max(sf.abs(x), over="n")
    return m * sf.sqrt(sf.sum((x / m) ** 2, over="n"))


def online_norm(x, u):
    m, squares = scaled.reduce((sf.abs(x), 1), over="n")
    return m * sf.sqrt(squares)


def mean(x):
    return sf.sum(x, over="n") / sf.size("n")


# The axes of the result, the kernel to derive from, and the kernel written out. x is normal, and u is in (0.1, 0.9).
PAIRS: dict[str, tuple[str, Body, Body]] = {
    "EMA": (
        "r n",
        loop(lambda h, x, u: h + u * (x - h)),
        lambda x, u: affine.scan((1 - u, u * x), over="n")[1],
    ),
    "AR(2)": (
        "r n",
        loop(lambda y, x, u: (1.2 * y[0] - 0.5 * y[1] + x, y[0]), field=0),
        lambda x, u: second_order.scan((1.2, -0.5, 1, 0, x, 0), over="n")[4],
    ),
    "Kalman variance": (
        "r n",
        loop(kalman_step),
        lambda x, u: moebius.scan((u / (0.1 + u), 0.1 * u / (0.1 + u), 1 / (0.1 + u), 1), over="n")[1],
    ),
    "queue": (
        "r n",
        loop(lambda q, x, u: sf.maximum(q + x - u, 0)),
        lambda x, u: max_plus.scan((x - u, 0), over="n", initial=(0, 0))[1],
    ),
    "best subarray": (
        "r n",
        loop(subarray_step, field=1, initial=(0, -sf.inf)),
        lambda x, u: subarray.scan((x, x, x, x), over="n")[3],
    ),
    "decaying maximum": (
        "r n",
        loop(lambda h, x, u: sf.maximum(0.99 * h, u)),
        lambda x, u: decaying.scan((0.99, u), over="n")[1],
    ),
    "softmax": ("r n", lambda x, u: probabilities(x), online_softmax),
    "attention weights": ("r", lambda x, u: sf.sum(probabilities(x) * u, over="n"), online_expectation),
    "entropy": ("r", lambda x, u: -sf.sum(probabilities(x) * sf.log(probabilities(x)), over="n"), online_entropy),
    "scaled norm": ("r", plain_norm, online_norm),
    "variance": (
        "r",
        lambda x, u: mean((x - mean(x)) ** 2),
        lambda x, u: welford.reduce((1, x, 0), over="n")[2] / sf.size("n"),
    ),
}


def main(wanted: list[str]) -> None:
    print(f"{hardware()}; float32\n\n| Kernel | Shape | Derived, ms | Written out, ms | Ratio |\n|---|---|---|---|---|")
    random = np.random.default_rng(0)
    for name, (axes, *bodies) in PAIRS.items():
        if wanted and not any(part in name for part in wanted):
            continue
        derived, written = (sf.kernel(f"r n, r n -> {axes}")(body) for body in bodies)
        for shape in SHAPES:
            x, u = random.standard_normal(shape, np.float32), random.uniform(0.1, 0.9, shape).astype(np.float32)
            out = written(x, u)
            np.testing.assert_allclose(derived(x, u), out, rtol=0, atol=1e-3 * np.abs(out).max())
            runs = {"derived": derived, "written": written}
            times = interleaved({label: partial(kernel, x, u, out=out) for label, kernel in runs.items()}, 2, rounds=25)
            figures = f"{times['derived'] * 1e3:.2f} | {times['written'] * 1e3:.2f}"
            ratio = times["derived"] / times["written"]
            print(f"| {name} | {shape[0]:,} x {shape[1]:,} | {figures} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
