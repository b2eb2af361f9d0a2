"""Kernels as a user would write them, with operators that the library does not have or spells otherwise."""

import scanfold as sf


@sf.operator(identity=(-sf.inf, 0))
def online(left, right):
    (m1, d1), (m2, d2) = left, right
    m = sf.where(m1 > m2, m1, m2)
    return m, sf.exp(m2 - m) * d2 + sf.exp(m1 - m) * d1


@sf.kernel("... n -> ... n")
def own_softmax(x):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


@sf.kernel("... n -> ...")
def entropy(x):
    shifted = x - sf.max(x, over="n")
    weights = sf.exp(shifted)
    total = sf.sum(weights, over="n")
    return sf.log(total) - sf.sum(shifted * weights, over="n") / total


@sf.recurrence
def gru_step(h, gate, value):
    z = sf.sigmoid(gate)
    return (1 - z) * h + z * value


@sf.kernel("b t d, b t d -> b t d")
def min_gru(gate, value):
    return gru_step.scan(gate, value, over="t")


@sf.recurrence
def queue_step(waiting, change):
    return sf.maximum(waiting + change, 0)


@sf.kernel("... t -> ... t")
def queue(change):
    return queue_step.scan(change, over="t")
