"""Further operators of known verdict, spelled as people write them in models and in data processing."""

import math
from functools import reduce

import numpy as np
from support.corpus import (
    affine,
    counted,
    descending,
    diagonal,
    floats,
    listed,
    log_add,
    matrices,
    max_plus,
    rescaled,
    share,
    softmax,
    welford,
)  # fmt: skip

import scanfold as sf
from scanfold import exp, inf, log, maximum, minimum, where

ASSOCIATIVE, BROKEN = {}, {}
PRIME = 1_000_000_007


def everywhere(condition):
    return lambda state: reduce(lambda x, y: x & y, map(condition, state))


def top(count):
    """The k-th largest of two sorted lists is the best of the ways to take k from their heads."""

    def merge(a, b):
        pairs = ([minimum(a[i], b[k - 1 - i]) for i in range(k)] for k in range(count))
        return tuple(reduce(maximum, [a[k], b[k], *both]) for k, both in enumerate(pairs))

    return merge


def inserted(a, b):
    best = list(a)
    for new in b:
        for at, old in enumerate(best):
            best[at], new = maximum(old, new), minimum(old, new)
    return tuple(best)


def rolling_hash(left, right):
    return (left[0] * right[1] + right[0]) % PRIME, left[1] * right[1] % PRIME


def best_prefix(left, right):
    return left[0] + right[0], maximum(left[1], left[0] + right[1])


def shifted_log_add(x, y):
    m = maximum(x, y)
    return m + log(exp(x - m) + exp(y - m))


def welford_by_clamped_count(left, right):
    (n1, mean1, square1), (n2, mean2, square2) = left, right
    delta, weight = mean2 - mean1, n2 / maximum(n1 + n2, 1)
    return n1 + n2, mean1 + delta * weight, square1 + square2 + delta * delta * n1 * weight


residues = everywhere(lambda x: (x >= 0) & (x < PRIME))
not_negative = everywhere(lambda x: x >= 0)

# Sequence models.
listed(ASSOCIATIVE, "log_decay", identity=(0, 0))(lambda a, b: (a[0] + b[0], exp(b[0]) * a[1] + b[1]))
listed(ASSOCIATIVE, "complex_log_decay", identity=(0, 0), fields=complex)(
    lambda a, b: (a[0] + b[0], exp(b[0]) * a[1] + b[1])
)
listed(ASSOCIATIVE, "retention", identity=(0, 0))(lambda a, b: (a[0] + b[0], 0.97 ** b[0] * a[1] + b[1]))
listed(ASSOCIATIVE, "halving", identity=(0, 0))(lambda a, b: (a[0] + b[0], sf.exp2(-b[0] / 8) * a[1] + b[1]))
listed(ASSOCIATIVE, "gates", identity=(0, 0))(lambda a, b: (a[0] + b[0] - a[0] * b[0], (1 - b[0]) * a[1] + b[1]))
listed(ASSOCIATIVE, "decaying_maximum", identity=(1, -inf), invariant=lambda s: s[0] > 0)(
    lambda a, b: (a[0] * b[0], maximum(a[1] * b[0], b[1]))
)
listed(ASSOCIATIVE, "matrices_8", identity=diagonal(8))(matrices(8))
listed(ASSOCIATIVE, "wide_attention", identity=(-inf,) + (0,) * 63)(softmax)


@listed(ASSOCIATIVE, identity=(0, 0, 0))
def rotation(left, right):
    (angle1, x1, y1), (angle2, x2, y2) = left, right
    cos, sin = sf.cos(angle2), sf.sin(angle2)
    return angle1 + angle2, cos * x1 - sin * y1 + x2, sin * x1 + cos * y1 + y2


@listed(ASSOCIATIVE, identity=(0, -inf, 0, 0))
def rwkv(left, right):
    return left[0] + right[0], *softmax((left[1] - 0.3 * right[0], *left[2:]), right[1:])


@listed(ASSOCIATIVE, identity=(-inf, 0))
def softmax_in_base_2(left, right):
    scale = 0.125 * math.log2(math.e)
    m = maximum(left[0], right[0])
    return m, left[1] * sf.exp2((left[0] - m) * scale) + right[1] * sf.exp2((right[0] - m) * scale)


@listed(ASSOCIATIVE, identity=(-inf, 0))
def softmax_with_one_exp(left, right):
    (m1, d1), (m2, d2) = left, right
    factor = exp(-abs(m1 - m2))
    return where(m1 > m2, m1, m2), where(m1 > m2, d1 + d2 * factor, d1 * factor + d2)


@listed(ASSOCIATIVE, identity=(-inf, 0))
def softmax_with_its_own_guard(left, right):
    m = maximum(left[0], right[0])
    safe = where(m == -inf, 0, m)
    return m, left[1] * exp(left[0] - safe) + right[1] * exp(right[0] - safe)


@listed(ASSOCIATIVE, identity=(inf, 0))
def softmin(left, right):
    m = minimum(left[0], right[0])
    return m, left[1] * exp((m - left[0]) / 0.7) + right[1] * exp((m - right[0]) / 0.7)


@listed(ASSOCIATIVE, identity=(0, -inf))
def attention_states(left, right):
    (out1, lse1), (out2, lse2) = left, right
    lse = shifted_log_add(lse1, lse2)
    return out1 * exp(lse1 - lse) + out2 * exp(lse2 - lse), lse


@listed(ASSOCIATIVE, fields=floats(2))
def ring_attention(left, right):
    (out1, lse1), (out2, lse2) = left, right
    return out1 - sf.sigmoid(lse2 - lse1) * (out1 - out2), lse1 + sf.softplus(lse2 - lse1)


@listed(ASSOCIATIVE, identity=(-inf, 0, -1), fields=(float, float, int))
def softmax_with_argmax(left, right):
    return *softmax(left[:2], right[:2]), where(right[0] > left[0], right[2], left[2])


# Spellings of log(exp(a) + exp(b)), and the semirings built on it and on max.
listed(ASSOCIATIVE, "plain_logaddexp", identity=-inf)(lambda a, b: log(exp(a) + exp(b)))
listed(ASSOCIATIVE, "shifted_logaddexp", identity=-inf)(shifted_log_add)
listed(ASSOCIATIVE, "softplus_logaddexp", identity=-inf)(lambda a, b: maximum(a, b) + sf.softplus(-abs(a - b)))
listed(ASSOCIATIVE, "tempered_logaddexp", identity=-inf)(lambda a, b: 0.1 * log_add(a / 0.1, b / 0.1))
listed(ASSOCIATIVE, "logaddexp2", identity=-inf)(lambda a, b: log(sf.exp2(a) + sf.exp2(b)) / math.log(2))
listed(ASSOCIATIVE, "log_matrices_2", identity=diagonal(2, 0, -inf))(matrices(2, log_add, lambda x, y: x + y))
listed(ASSOCIATIVE, "log_matrices_3", identity=diagonal(3, 0, -inf))(matrices(3, shifted_log_add, lambda x, y: x + y))
listed(ASSOCIATIVE, "max_plus_3", identity=diagonal(3, 0, -inf))(max_plus(3))
listed(ASSOCIATIVE, "max_plus_5", identity=diagonal(5, 0, -inf))(max_plus(5))
listed(ASSOCIATIVE, "min_plus_3", identity=diagonal(3, 0, inf), fields=int)(matrices(3, minimum, lambda x, y: x + y))
listed(ASSOCIATIVE, "max_times_3", identity=diagonal(3), invariant=not_negative)(matrices(3, maximum))
listed(ASSOCIATIVE, "bottleneck_3", identity=diagonal(3, inf, -inf))(matrices(3, maximum, minimum))
listed(ASSOCIATIVE, "reachability_4", identity=diagonal(4), fields=bool)(matrices(4, maximum, minimum))

# Order.
listed(ASSOCIATIVE, "top_4", identity=(-inf,) * 4, invariant=descending)(top(4))
listed(ASSOCIATIVE, "top_8", identity=(-inf,) * 8, invariant=descending)(top(8))
listed(ASSOCIATIVE, "top_4_by_insertion", identity=(-inf,) * 4, invariant=descending)(inserted)
listed(ASSOCIATIVE, "best_prefix", identity=(0, -inf), fields=int)(best_prefix)
listed(ASSOCIATIVE, "largest_magnitude", identity=0)(lambda a, b: where(abs(b) > abs(a), b, a))
listed(ASSOCIATIVE, "largest_modulus", identity=0, fields=complex)(lambda a, b: where(abs(b) > abs(a), b, a))
listed(ASSOCIATIVE, "last_that_is_not_0", identity=0)(lambda a, b: where(b != 0, b, a))


@listed(ASSOCIATIVE, identity=(-inf, -1), fields=(float, int))
def argmax(left, right):
    take = right[0] > left[0]
    return where(take, right[0], left[0]), where(take, right[1], left[1])


@listed(ASSOCIATIVE, identity=(-inf, 0), fields=(float, int))
def argmax_of_first_nan(left, right):
    take = (right[0] > left[0]) | (sf.isnan(right[0]) & ~sf.isnan(left[0]))
    return where(take, right[0], left[0]), where(take, right[1], left[1])


@listed(ASSOCIATIVE, fields=(float, float, float, int, int, int), invariant=lambda s: descending(s[:3]))
def top_3_with_positions(left, right):
    best = list(zip(left[:3], left[3:], strict=True))
    for value, position in zip(right[:3], right[3:], strict=True):
        ahead = [value > old for old, _ in best]
        pushed = [(value, position)] + [
            (where(ahead[at], old, value), where(ahead[at], place, position)) for at, (old, place) in enumerate(best)
        ]
        best = [tuple(where(ahead[at], pushed[at][part], best[at][part]) for part in (0, 1)) for at in range(3)]
    return *(value for value, _ in best), *(position for _, position in best)


@listed(ASSOCIATIVE, identity=(-inf, inf, 0), invariant=lambda s: s[2] >= 0)
def drawdown(left, right):
    (high1, low1, drop1), (high2, low2, drop2) = left, right
    return maximum(high1, high2), minimum(low1, low2), maximum(maximum(drop1, drop2), high1 - low2)


@listed(ASSOCIATIVE, identity=(0, 0), fields=int, invariant=not_negative)
def brackets(left, right):
    matched = minimum(left[1], right[0])
    return left[0] + right[0] - matched, left[1] + right[1] - matched


# Missing values, keys and flags.
listed(ASSOCIATIVE, "fill_nan", identity=math.nan)(lambda a, b: where(sf.isnan(b), a, b))
listed(ASSOCIATIVE, "nansum", identity=0)(lambda a, b: where(sf.isnan(a), 0, a) + where(sf.isnan(b), 0, b))
listed(ASSOCIATIVE, "parity", identity=False, fields=bool)(lambda a, b: a != b)
listed(ASSOCIATIVE, "float_flag", identity=(0, 0), invariant=lambda s: (s[0] == 0) | (s[0] == 1))(
    lambda a, b: (a[0] + b[0] - a[0] * b[0], a[1] * (1 - b[0]) + b[1])
)


@listed(ASSOCIATIVE, identity=(False, -inf, 0), fields=(bool, float, float))
def segmented_softmax(left, right):
    m, p, q = rescaled(where(right[0], -inf, left[1]), right[1])
    return left[0] | right[0], m, left[2] * p + right[2] * q


@listed(ASSOCIATIVE, fields=(float, float, bool))
def is_sorted(left, right):
    return left[0], right[1], left[2] & right[2] & (left[1] <= right[0])


@listed(ASSOCIATIVE, identity=(0, 1, 2, 3), fields=int, invariant=everywhere(lambda x: (x >= 0) & (x < 4)))
def automaton(left, right):
    return tuple(where(x == 0, right[0], where(x == 1, right[1], where(x == 2, right[2], right[3]))) for x in left)


# Statistics and other fractions.
listed(ASSOCIATIVE, "harmonic", identity=inf, invariant=lambda x: x > 0)(lambda a, b: 1 / (1 / a + 1 / b))
listed(ASSOCIATIVE, "velocities", identity=0, invariant=lambda x: abs(x) < 1)(lambda a, b: (a + b) / (1 + a * b))
listed(ASSOCIATIVE, "odds", identity=0.5, invariant=lambda p: (p > 0) & (p < 1))(
    lambda p, q: p * q / (p * q + (1 - p) * (1 - q))
)
listed(ASSOCIATIVE, "norm_3", identity=0, invariant=lambda x: x >= 0)(lambda a, b: (a**3 + b**3) ** (1 / 3))
listed(ASSOCIATIVE, "welford_of_whole_counts", identity=(0, 0, 0), fields=(int, float, float), invariant=counted(1))(
    welford_by_clamped_count
)
listed(ASSOCIATIVE, "welford_of_positive_counts", identity=(0, 0, 0), invariant=lambda s: s[0] > 0)(welford)


@listed(ASSOCIATIVE, identity=(0, 0), invariant=counted(1))
def weighted_mean(left, right):
    mean = (left[0] * left[1] + right[0] * right[1]) / (left[0] + right[0])
    return left[0] + right[0], where(sf.isnan(mean), 0, mean)


@listed(ASSOCIATIVE, fields=floats(2), invariant=lambda s: s[1] > 0)
def gaussians(left, right):
    (mean1, var1), (mean2, var2) = left, right
    return (mean1 * var2 + mean2 * var1) / (var1 + var2), var1 * var2 / (var1 + var2)


@listed(ASSOCIATIVE, identity=(0,) * 5, invariant=counted(1))
def fourth_moment(left, right):
    n, mean, _ = welford(left[:3], right[:3])

    def about_the_mean(count, own, square, cube, fourth):
        d = own - mean
        third = cube + 3 * d * square + count * d**3
        return square + count * d**2, third, fourth + 4 * d * cube + 6 * d**2 * square + count * d**4

    return n, mean, *(x + y for x, y in zip(about_the_mean(*left), about_the_mean(*right), strict=True))


@listed(ASSOCIATIVE, fields=floats(2), invariant=lambda s: s[0] > 0)
def entropy_of_parts(left, right):
    p, q = share(left[0], left[0] + right[0]), share(right[0], left[0] + right[0])
    return left[0] + right[0], p * (left[1] - log(p)) + q * (right[1] - log(q))


@listed(ASSOCIATIVE, fields=floats(2), invariant=lambda s: s[0] != 0)
def renormalised_product(left, right):
    product = left[0] * right[0]
    return product / abs(product), left[1] + right[1] + log(abs(product))


# Integers.
listed(ASSOCIATIVE, "rolling_hash", identity=(0, 1), fields=int, invariant=residues)(rolling_hash)
listed(ASSOCIATIVE, "rolling_hash_in_int64", identity=(0, 1), fields=np.int64, invariant=residues)(rolling_hash)
listed(ASSOCIATIVE, "congruential_generator", identity=(1, 0), fields=np.uint32)(affine)
listed(ASSOCIATIVE, "matrices_mod_p", identity=diagonal(2), fields=int, invariant=residues)(
    matrices(2, lambda x, y: (x + y) % PRIME)
)
listed(ASSOCIATIVE, "masked_hash", fields=(int, int))(lambda a, b: tuple(x & 0xFFFFFFFF for x in affine(a, b)))
listed(ASSOCIATIVE, "unbounded_or", identity=0, fields=int)(lambda a, b: a | b)
listed(ASSOCIATIVE, "digits", identity=(0, 0), fields=int, invariant=lambda s: s[1] >= 0)(
    lambda a, b: ((a[0] << b[1]) + b[0], a[1] + b[1])
)
listed(ASSOCIATIVE, "angles", identity=0, invariant=lambda x: (x >= 0) & (x < 2 * math.pi))(
    lambda a, b: (a + b) % (2 * math.pi)
)
listed(ASSOCIATIVE, "saturating_uint8", identity=0, fields=np.uint8)(lambda a, b: where(a + b < a, 255, a + b))
listed(ASSOCIATIVE, "lcm", identity=1, fields=int, invariant=lambda x: x > 0)(lambda a, b: a // sf.gcd(a, b) * b)


@listed(ASSOCIATIVE, identity=(0, 0), fields=np.uint32)
def wide_sum(left, right):
    low = left[1] + right[1]
    return left[0] + right[0] + (low < left[1]), low


# Near misses.
listed(BROKEN, "best_prefix_in_int8", identity=(0, -128), fields=np.int8)(best_prefix)
listed(BROKEN, "best_prefix_in_int64", fields=(np.int64, np.int64))(best_prefix)
listed(BROKEN, "rolling_hash_in_int32", identity=(0, 1), fields=np.int32, invariant=residues)(rolling_hash)
listed(BROKEN, "saturating_that_leaves_its_invariant", identity=0, invariant=lambda x: abs(x) <= 10)(
    lambda a, b: maximum(minimum(a + b, 127), -128)
)
listed(BROKEN, "welford_without_an_invariant", identity=(0, 0, 0))(welford)
listed(BROKEN, "welford_of_fractional_counts", identity=(0, 0, 0), invariant=counted(1))(welford_by_clamped_count)
listed(BROKEN, "unsorted_top_3", identity=(-inf,) * 3)(inserted)
listed(BROKEN, "max_from_0", identity=0)(lambda a, b: maximum(a, b))
listed(BROKEN, "max_times_of_any_sign", identity=diagonal(2))(matrices(2, maximum))
listed(BROKEN, "queue", identity=0)(lambda a, b: maximum(a + b, 0))
listed(BROKEN, "tanh_cell")(lambda a, b: sf.tanh(a + b))
listed(BROKEN, "half_precision_sum")(lambda a, b: sf.cast(a + b, "float16"))
listed(BROKEN, "conjugating_product", fields=complex)(lambda a, b: sf.conj(a) * b)
listed(BROKEN, "sum_by_key", fields=(int, float))(lambda a, b: (b[0], where(a[0] == b[0], a[1] + b[1], b[1])))
listed(BROKEN, "mixing_hash", fields=np.uint32)(lambda a, b: (a << 5) + a ^ b)
listed(BROKEN, "sum_but_for_one_pair", fields=np.uint32)(lambda a, b: where(a ^ b == 0xDEADBEEF, 0, a + b))
listed(BROKEN, "self_division")(lambda a, b: a / a * b)
listed(BROKEN, "log_of_a_sum")(lambda a, b: exp(log(a + b)))
listed(BROKEN, "nan_on_one_side")(lambda a, b: where(sf.isnan(a), b, a + b))
