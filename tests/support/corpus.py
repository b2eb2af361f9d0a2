"""Operators whose verdicts are known from their mathematics: the common ones, and near misses of them."""

import numpy as np

import scanfold as sf
from scanfold import exp, inf, maximum, minimum, where

ASSOCIATIVE, BROKEN = {}, {}


def listed(table, name=None, **options):
    def add(function):
        table[name or function.__name__] = sf.operator(**options)(function)
        return function

    return add


def floats(count):
    return (float,) * count


def counted(*zeroed):
    """A count that is not negative, with these fields 0 in an empty state."""

    def invariant(state):
        empty = state[0] == 0
        for field in zeroed:
            empty = empty & (state[field] == 0)
        return (state[0] > 0) | empty

    return invariant


def descending(state):
    ordered = state[0] >= state[1]
    for higher, lower in zip(state[1:], state[2:], strict=False):
        ordered = ordered & (higher >= lower)
    return ordered


def share(part, total):
    return where(total == 0, 0, part / total)


def rescaled(m1, m2):
    m = maximum(m1, m2)
    return m, exp(m1 - m), exp(m2 - m)


def log_add(x, y):
    return maximum(x, y) + sf.log1p(exp(-sf.abs(x - y)))


def matrices(size, plus=lambda x, y: x + y, times=lambda x, y: x * y):
    def product(left, right):
        entries = []
        for row in range(size):
            for column in range(size):
                total = times(right[row * size], left[column])
                for inner in range(1, size):
                    total = plus(total, times(right[row * size + inner], left[inner * size + column]))
                entries.append(total)
        return tuple(entries)

    return product


def diagonal(size, one=1, zero=0):
    return tuple(one if row == column else zero for row in range(size) for column in range(size))


def max_plus(size):
    return matrices(size, maximum, lambda x, y: x + y)


# Polynomials.
listed(ASSOCIATIVE, "sum", identity=0)(lambda a, b: a + b)
listed(ASSOCIATIVE, "product", identity=1)(lambda a, b: a * b)
listed(ASSOCIATIVE, "matrices_2", identity=diagonal(2))(matrices(2))
listed(ASSOCIATIVE, "matrices_3", identity=diagonal(3))(matrices(3))


@listed(ASSOCIATIVE, "complex_affine", identity=(1, 0), fields=complex)
@listed(ASSOCIATIVE, identity=(1, 0))
def affine(left, right):
    (a1, b1), (a2, b2) = left, right
    return a2 * a1, a2 * b1 + b2


@listed(ASSOCIATIVE, identity=(1, 0, 0, 0))
def quaternions(p, q):
    def vector(i, j, k):
        return p[0] * q[i] + q[0] * p[i] + p[j] * q[k] - p[k] * q[j]

    return p[0] * q[0] - sum(p[i] * q[i] for i in (1, 2, 3)), vector(1, 2, 3), vector(2, 3, 1), vector(3, 1, 2)


@listed(ASSOCIATIVE, identity=(0, 1), fields=np.uint64)
def polynomial_hash(left, right):
    (hash1, power1), (hash2, power2) = left, right
    return hash1 * power2 + hash2, power1 * power2


# Order and selection.
listed(ASSOCIATIVE, "max", identity=-inf)(lambda a, b: maximum(a, b))
listed(ASSOCIATIVE, "range", identity=(inf, -inf))(lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])))
listed(ASSOCIATIVE, "max_plus_2", identity=diagonal(2, 0, -inf))(max_plus(2))
listed(ASSOCIATIVE, "saturating", identity=0, invariant=lambda x: (x >= 0) & (x <= 255))(
    lambda a, b: minimum(a + b, 255)
)


@listed(ASSOCIATIVE, identity=(-inf, 2**31 - 1), fields=(float, int), invariant=lambda s: s[1] < 2**31)
def first_argmax(left, right):
    (v1, i1), (v2, i2) = left, right
    keep = (v1 > v2) | ((v1 == v2) & (i1 < i2))
    return where(keep, v1, v2), where(keep, i1, i2)


@listed(ASSOCIATIVE, identity=(0, -inf, -inf, -inf))
def best_subarray(left, right):
    (total1, prefix1, suffix1, best1), (total2, prefix2, suffix2, best2) = left, right
    best = maximum(maximum(best1, best2), suffix1 + prefix2)
    return total1 + total2, maximum(prefix1, total1 + prefix2), maximum(suffix2, suffix1 + total2), best


@listed(ASSOCIATIVE, identity=(0, -inf, inf), invariant=lambda s: s[1] <= s[2])
def clamps(left, right):
    shift, low, high = right
    return left[0] + shift, *(minimum(maximum(bound + shift, low), high) for bound in left[1:])


@listed(ASSOCIATIVE, identity=(-inf, -inf), invariant=descending)
def top_2(a, b):
    return maximum(a[0], b[0]), where(a[0] >= b[0], maximum(a[1], b[0]), maximum(a[0], b[1]))


@listed(ASSOCIATIVE, identity=(-inf, 0), fields=(float, int))
def count_of_max(left, right):
    (v1, n1), (v2, n2) = left, right
    return maximum(v1, v2), where(v1 >= v2, n1, 0) + where(v2 >= v1, n2, 0)


# Flags.
@listed(ASSOCIATIVE, identity=(False, 0), fields=(bool, float))
def segmented_sum(left, right):
    (start1, x1), (start2, x2) = left, right
    return maximum(start1, start2), x2 + (1 - start2) * x1


@listed(ASSOCIATIVE, identity=(False, 1, 0), fields=(bool, float, float))
def segmented_affine(left, right):
    merged = affine(left[1:], right[1:])
    return left[0] | right[0], *(where(right[0], own, both) for own, both in zip(right[1:], merged, strict=True))


@listed(ASSOCIATIVE, identity=(False, 0), fields=(bool, float), invariant=lambda s: s[0] | (s[1] == 0))
def forward_fill(left, right):
    return left[0] | right[0], where(right[0], right[1], left[1])


def consistent_runs(state):
    length, head, tail, longest = state
    ordered = (head >= 0) & (tail >= 0) & (head <= longest) & (tail <= longest) & (longest <= length)
    return ordered & ((head == length) == (tail == length))


@listed(ASSOCIATIVE, identity=(0, 0, 0, 0), fields=int, invariant=consistent_runs)
def longest_run(left, right):
    (n1, head1, tail1, longest1), (n2, head2, tail2, longest2) = left, right
    head, tail = where(head1 == n1, n1 + head2, head1), where(tail2 == n2, n2 + tail1, tail2)
    return n1 + n2, head, tail, maximum(maximum(longest1, longest2), tail1 + head2)


# Exponentials and logarithms.
listed(ASSOCIATIVE, "logaddexp", identity=-inf)(log_add)
listed(ASSOCIATIVE, "log_affine", identity=(0, -inf))(lambda a, b: (a[0] + b[0], log_add(a[1] + b[0], b[1])))


@listed(ASSOCIATIVE, "attention", identity=(-inf, 0, 0))
@listed(ASSOCIATIVE, identity=(-inf, 0))
def softmax(left, right):
    m, p, q = rescaled(left[0], right[0])
    return m, *(x * p + y * q for x, y in zip(left[1:], right[1:], strict=True))


@listed(ASSOCIATIVE, identity=(-inf, 0, 0), invariant=lambda s: s[1] > 0)
def normalised_attention(left, right):
    (m1, d1, o1), (m2, d2, o2) = left, right
    m, p, q = rescaled(m1, m2)
    d = d1 * p + d2 * q
    return m, d, (o1 * d1 * p + o2 * d2 * q) / d


@listed(ASSOCIATIVE, identity=(-inf, 0, 0))
def entropy(left, right):
    (m1, d1, t1), (m2, d2, t2) = left, right
    m, p, q = rescaled(m1, m2)
    return m, d1 * p + d2 * q, (t1 + (m1 - m) * d1) * p + (t2 + (m2 - m) * d2) * q


@listed(ASSOCIATIVE, identity=(0, -inf, 0, 0))
def xlstm(left, right):
    return left[0] + right[0], *softmax((left[1] + right[0], *left[2:]), right[1:])


# Division and roots.
listed(ASSOCIATIVE, "hypot", identity=0, invariant=lambda x: x >= 0)(lambda a, b: sf.sqrt(a * a + b * b))


@listed(ASSOCIATIVE, identity=(0, 0, 0), invariant=counted(1))
def welford(left, right):
    (n1, mean1, square1), (n2, mean2, square2) = left, right
    delta, weight = mean2 - mean1, share(n2, n1 + n2)
    return n1 + n2, mean1 + delta * weight, square1 + square2 + delta**2 * n1 * weight


@listed(ASSOCIATIVE, identity=(0, 0, 0, 0), invariant=counted(1))
def third_moment(left, right):
    (n1, mean1, square1, cube1), (n2, mean2, square2, cube2) = left, right
    step = (mean2 - mean1) * share(1, n1 + n2)
    cross = step**2 * (mean2 - mean1) * n1 * n2 * (n1 - n2) + 3 * step * (n1 * square2 - n2 * square1)
    return *welford(left[:3], right[:3]), cube1 + cube2 + cross


@listed(ASSOCIATIVE, identity=(0, 0, 0, 0), invariant=counted(1, 2))
def covariance(left, right):
    (n1, x1, y1, c1), (n2, x2, y2, c2) = left, right
    weight = share(n2, n1 + n2)
    return n1 + n2, x1 + (x2 - x1) * weight, y1 + (y2 - y1) * weight, c1 + c2 + (x2 - x1) * (y2 - y1) * n1 * weight


@listed(ASSOCIATIVE, identity=(1, 0, 0), invariant=lambda s: (s[0] >= 0) & (s[1] >= 0) & (s[2] >= 0))
def fractional_linear(left, right):
    (p1, q1, r1), (p2, q2, r2) = left, right
    scale = 1 + r2 * q1
    return (p2 * p1 + q2 * r1) / scale, (p2 * q1 + q2) / scale, (r2 * p1 + r1) / scale


@listed(ASSOCIATIVE, identity=(1, 0, 0, 0, 0), invariant=lambda s: (s[2] >= 0) & (s[4] >= 0))
def kalman(left, right):
    (a1, b1, c1, eta1, j1), (a2, b2, c2, eta2, j2) = left, right
    forward, backward = a2 / (1 + c1 * j2), a1 / (1 + c1 * j2)
    filtered = forward * a1, forward * (b1 + c1 * eta2) + b2, forward * c1 * a2 + c2
    return *filtered, backward * (eta2 - j2 * b1) + eta1, backward * j2 * a1 + j1


@listed(ASSOCIATIVE, identity=(0, 0), invariant=counted(1))
def scaled_norm(left, right):
    scale = maximum(left[0], right[0])
    return scale, left[1] * share(left[0], scale) ** 2 + right[1] * share(right[0], scale) ** 2


# Bits.
listed(ASSOCIATIVE, "xor", identity=0, fields=np.uint32)(lambda a, b: a ^ b)
listed(ASSOCIATIVE, "carry", identity=(0, -1), fields=np.int32)(lambda a, b: (b[0] | (b[1] & a[0]), a[1] & b[1]))
listed(ASSOCIATIVE, "gcd", identity=0, fields=int, invariant=lambda x: x >= 0)(lambda a, b: sf.gcd(a, b))

# Wrong almost everywhere.
listed(BROKEN, "average")(lambda a, b: (a + b) / 2)
listed(BROKEN, "difference")(lambda a, b: a - b)
listed(BROKEN, "moving_average")(lambda a, b: 0.9 * a + 0.1 * b)
listed(BROKEN, "nand", fields=np.uint32)(lambda a, b: ~(a & b))
listed(BROKEN, "affine_with_the_wrong_gain", fields=floats(2))(lambda a, b: (a[0] * b[0], a[0] * a[1] + b[1]))


@listed(BROKEN, fields=floats(2))
def softmax_with_one_rescale(left, right):
    m, p, _ = rescaled(left[0], right[0])
    return m, left[1] * p + right[1]


@listed(BROKEN, fields=floats(2), invariant=descending)
def top_2_with_a_slip(a, b):
    return maximum(a[0], b[0]), where(a[0] >= b[0], maximum(a[1], b[0]), a[0])


@listed(BROKEN, fields=floats(3), invariant=counted(1))
def welford_without_a_weight(left, right):
    n, mean, _ = welford(left, right)
    return n, mean, left[2] + right[2] + (right[1] - left[1]) ** 2 * share(right[0], n)


@listed(BROKEN, fields=(bool, float))
def segmented_by_the_wrong_flag(left, right):
    return left[0] | right[0], right[1] + (1 - left[0]) * left[1]


# Wrong only on ties and other thin sets.
listed(BROKEN, "product_zeroed_on_opposites")(lambda a, b: where(a + b == 0, 0, a * b))
listed(BROKEN, "sum_with_a_sentinel")(lambda a, b: where(a == -999, b, where(b == -999, a, a + b)))
listed(BROKEN, "largest_magnitude_with_averaged_ties")(
    lambda a, b: where(abs(a) > abs(b), a, where(abs(b) > abs(a), b, (a + b) / 2))
)


@listed(BROKEN, fields=floats(2))
def argmax_with_averaged_ties(left, right):
    (v1, i1), (v2, i2) = left, right
    return maximum(v1, v2), where(v1 == v2, (i1 + i2) / 2, where(v1 > v2, i1, i2))


@listed(BROKEN, fields=floats(2))
def argmax_with_a_tolerance(left, right):
    take = right[0] > left[0] + 1e-9
    return where(take, right[0], left[0]), where(take, right[1], left[1])


@listed(BROKEN, fields=floats(2), invariant=lambda s: s[0] >= 0)
def unguarded_mean(left, right, epsilon=0):
    (n1, x1), (n2, x2) = left, right
    return n1 + n2, (n1 * x1 + n2 * x2) / (n1 + n2 + epsilon)


# Wrong only at large magnitudes, or by tiny amounts.
listed(BROKEN, "signed_saturating", invariant=lambda x: (x >= -32768) & (x <= 32767))(
    lambda a, b: maximum(minimum(a + b, 32767), -32768)
)
listed(BROKEN, "logaddexp_with_a_cutoff")(lambda a, b: where(abs(a - b) > 40, maximum(a, b), log_add(a, b)))
listed(BROKEN, "mean_with_an_epsilon", fields=floats(2), invariant=lambda s: s[0] >= 0)(
    lambda a, b: unguarded_mean(a, b, epsilon=1e-12)
)


@listed(BROKEN, fields=floats(2))
def softmax_with_a_clamp(left, right):
    m = maximum(left[0], right[0])
    return m, sum(d * exp(maximum(own - m, -80)) for own, d in (left, right))
