"""The few kernels that the tests of modules, the simulator and the driver share, with plain NumPy for each."""

import numpy as np
from support.operators import add, affine, earliest_maximum, online

import scanfold as sf


@sf.kernel("... t, ... t, () -> ... t, ...")
def recurrence(a, b, start):
    (_, states), (_, last) = affine.scan((a, b), over="t", initial=(1, start), return_final=True)
    return states, last


@sf.kernel("... t -> ... t")
def running_sum(x, *, reverse=False):
    return add.scan(x, over="t", reverse=reverse)


@sf.kernel("... n -> ... n")
def normalized(x):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


@sf.kernel("... n -> ...")
def largest(x):
    return earliest_maximum.reduce((x, sf.index("n")), over="n")[1]


def looped(a, b, start):
    states, state = np.empty(a.shape), np.full(a.shape[:-1], float(start))
    for t in range(a.shape[-1]):
        state = states[..., t] = a[..., t] * state + b[..., t]
    return states, state


def gates(*shape):
    rng = np.random.default_rng(shape)
    return rng.uniform(0.5, 1, shape).astype(np.float32), rng.normal(size=shape).astype(np.float32)


def softmax_of(x):
    powers = np.exp(x.astype(float) - x.astype(float).max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
