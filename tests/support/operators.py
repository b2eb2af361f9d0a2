"""Operators of many algebraic shapes, written as a user would write them."""

import numpy as np

import scanfold as sf

add = sf.operator(identity=0)(lambda left, right: left + right)
greatest = sf.operator(identity=-sf.inf)(lambda left, right: sf.maximum(left, right))
parity = sf.operator(identity=0, fields=int)(lambda left, right: left ^ right)
first = sf.operator()(lambda left, right: left)


@sf.operator(identity=(1, 0))
def affine(left, right):
    (a1, b1), (a2, b2) = left, right
    return a2 * a1, a2 * b1 + b2


@sf.operator(identity=(-sf.inf, 0))
def online(left, right):
    (m1, d1), (m2, d2) = left, right
    m = sf.maximum(m1, m2)
    return m, d1 * sf.exp(m1 - m) + d2 * sf.exp(m2 - m)


@sf.operator(identity=(-sf.inf, 0, 0))
def weighted(left, right):
    (m1, d1, o1), (m2, d2, o2) = left, right
    m = sf.maximum(m1, m2)
    return m, d1 * sf.exp(m1 - m) + d2 * sf.exp(m2 - m), o1 * sf.exp(m1 - m) + o2 * sf.exp(m2 - m)


@sf.operator(identity=(1, 0, 0, 1))
def matrix(left, right):
    """The product of 2 x 2 matrices, the later one on the left."""
    (a, b, c, d), (p, q, r, s) = left, right
    return p * a + q * c, p * b + q * d, r * a + s * c, r * b + s * d


@sf.operator(identity=(0, -sf.inf))
def queue(left, right):
    """Composes maps w -> max(w + a, b), as in the waiting time of a queue."""
    (a1, b1), (a2, b2) = left, right
    return a1 + a2, sf.maximum(b1 + a2, b2)


@sf.operator(fields=(float, int))
def earliest_maximum(left, right):
    (x1, i1), (x2, i2) = left, right
    return sf.where(x2 > x1, x2, x1), sf.where(x2 > x1, i2, i1)


@sf.operator(identity=(0, 0, 0), invariant=lambda state: state[0] > 0)
def moments(left, right):
    """Chan's merge of counts, means and sums of squared deviations."""
    (n1, mean1, squares1), (n2, mean2, squares2) = left, right
    n, shift = n1 + n2, mean2 - mean1
    return n, mean1 + shift * n2 / n, squares1 + squares2 + shift * shift * n1 * n2 / n


@sf.operator(identity=(1, 0), fields=np.int32)
def polynomial_hash(left, right):
    (power1, hash1), (power2, hash2) = left, right
    return power1 * power2, hash1 * power2 + hash2
