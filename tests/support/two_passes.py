"""Reductions as people write them, in two passes or three."""

import scanfold as sf

rows = sf.kernel("r n -> r")


def centred(x):
    return x - sf.max(x, over="n")


def mean(x):
    return sf.sum(x, over="n") / sf.size("n")


def probabilities(x):
    e = sf.exp(centred(x))
    return e / sf.sum(e, over="n")


@sf.kernel("r n -> r n")
def softmax(x):
    m = sf.max(x, over="n")
    d = sf.sum(sf.exp(x - m), over="n")
    return sf.exp(x - m) / d


@rows
def logsumexp(x):
    m = sf.max(x, over="n")
    return m + sf.log(sf.sum(sf.exp(-(m - x)), over="n"))


@rows
def logsumexp_with_a_safe_maximum(x):
    m = sf.max(x, over="n")
    m = sf.where(m == -sf.inf, 0, m)
    return m + sf.log(sf.sum(sf.exp(x - m), over="n"))


@rows
def soft_minimum(x):
    m = sf.min(x, over="n")
    return m - sf.log(sf.sum(sf.exp(m - x), over="n"))


@rows
def base_two(x):
    return sf.sum(sf.exp2(x * 1.5 - sf.max(x, over="n") * 1.5), over="n")


@rows
def decibels(x):
    return sf.sum(10 ** (centred(x) / 10), over="n")


@rows
def fixed_temperature(x):
    return sf.sum(sf.exp(centred(x) / 0.7), over="n")


@sf.kernel("r n, () -> r")
def temperature_first(x, temperature):
    return sf.sum(sf.exp(centred(x / temperature)), over="n")


@sf.kernel("r n, () -> r")
def temperature_last(x, temperature):
    return sf.sum(sf.exp(centred(x) / temperature), over="n")


@sf.kernel("r n, () -> r")
def entropy_with_a_temperature(x, temperature):
    z = centred(x) / temperature
    d = sf.sum(sf.exp(z), over="n")
    return sf.log(d) - sf.sum(z * sf.exp(z), over="n") / d


@rows
def masked(x):
    keep = sf.index("n") % 3 > 0
    m = sf.max(sf.where(keep, x, -sf.inf), over="n")
    return m + sf.log(sf.sum(sf.where(keep, sf.exp(x - m), 0), over="n"))


@rows
def entropy(x):
    p = probabilities(x)
    return -sf.sum(p * sf.log(p), over="n")


@rows
def entropy_from_logs(x):
    logp = centred(x) - sf.log(sf.sum(sf.exp(centred(x)), over="n"))
    return -sf.sum(sf.exp(logp) * logp, over="n")


@rows
def entropy_of_what_is_not_masked(x):
    z = centred(x)
    d = sf.sum(sf.exp(z), over="n")
    return sf.log(d) - sf.sum(sf.where(x > -sf.inf, sf.exp(z) * z, 0), over="n") / d


@rows
def collisions(x):
    return sf.sum(probabilities(x) ** 2, over="n")


@sf.kernel("r n, r n -> r")
def soft_cross_entropy(x, y):
    logp = centred(x) - sf.log(sf.sum(sf.exp(centred(x)), over="n"))
    return -sf.sum(y * logp, over="n")


@sf.kernel("r n, r n -> r")
def expectation(x, y):
    return sf.sum(probabilities(x) * y, over="n")


@sf.kernel("r e, n e, n v -> r v")
def attention(q, k, v):
    return sf.sum(probabilities(sf.sum(q * k, over="e") * 0.5) * v, over="n")


@rows
def norm(x):
    m = sf.max(sf.abs(x), over="n")
    return m * sf.sqrt(sf.sum((x / m) ** 2, over="n"))


@rows
def norm_with_a_safe_scale(x):
    m = sf.max(sf.abs(x), over="n")
    y = x * (1 / sf.where(m > 0, m, 1))
    return m * sf.sqrt(sf.sum(y * y, over="n"))


@rows
def cubic_norm(x):
    m = sf.max(sf.abs(x), over="n")
    return m * sf.sum(sf.abs(x / m) ** 3, over="n") ** (1 / 3)


@rows
def variance(x):
    return mean((x - mean(x)) ** 2)


@sf.kernel("r n, r n -> r")
def weighted_variance(x, w):
    total = sf.sum(w, over="n")
    deviation = sf.sum(w * x, over="n") / total - x
    return sf.sum(w * deviation * deviation / total, over="n")


@rows
def kurtosis(x):
    z = (x - mean(x)) / sf.sqrt(mean((x - mean(x)) ** 2))
    return mean(z**4)


@sf.kernel("r n -> r n")
def layer_norm(x):
    return (x - mean(x)) * sf.rsqrt(mean((x - mean(x)) ** 2) + 1e-5)
