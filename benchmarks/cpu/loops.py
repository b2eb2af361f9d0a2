"""The Numba peers: parallel loops with fast-math, as a careful user writes them. Each fills its last argument."""

import numba
import numpy as np
from numba import prange

compiled = numba.njit(parallel=True, fastmath={"reassoc", "contract", "arcp", "nsz", "afn"}, cache=True)


@compiled
def softmax(x, out):
    for row in prange(x.shape[0]):
        top, total = x[row].max(), x.dtype.type(0)
        for i in range(x.shape[1]):
            out[row, i] = np.exp(x[row, i] - top)
            total += out[row, i]
        for i in range(x.shape[1]):
            out[row, i] /= total


@compiled
def cumsum(x, out):
    for row in prange(x.shape[0]):
        total = x.dtype.type(0)
        for i in range(x.shape[1]):
            total += x[row, i]
            out[row, i] = total


@compiled
def cumsum_in_the_middle(x, out):
    for batch in prange(x.shape[0]):
        for d in range(x.shape[2]):
            out[batch, 0, d] = x[batch, 0, d]
        for t in range(1, x.shape[1]):
            values, before, now = x[batch, t], out[batch, t - 1], out[batch, t]
            for d in range(x.shape[2]):
                now[d] = before[d] + values[d]


@compiled
def cumprod(x, out):
    for row in prange(x.shape[0]):
        total = x.dtype.type(1)
        for i in range(x.shape[1]):
            total *= x[row, i]
            out[row, i] = total


@compiled
def logcumsumexp(x, out):
    for row in prange(x.shape[0]):
        top, total = x[row, 0], x.dtype.type(0)
        for i in range(x.shape[1]):
            weight = np.exp(-abs(x[row, i] - top))
            total = total * weight + x.dtype.type(1) if x[row, i] > top else total + weight
            top = max(top, x[row, i])
            out[row, i] = top + np.log(total)


@compiled
def recurrence(a, b, out):
    for row in prange(a.shape[0]):
        h = a.dtype.type(0)
        for t in range(a.shape[1]):
            h = a[row, t] * h + b[row, t]
            out[row, t] = h


@compiled
def reverse_recurrence(a, b, out):
    for row in prange(a.shape[0]):
        h = a.dtype.type(0)
        for t in range(a.shape[1] - 1, -1, -1):
            h = a[row, t] * h + b[row, t]
            out[row, t] = h


@compiled
def recurrence_in_the_middle(a, b, out):
    for batch in prange(a.shape[0]):
        for d in range(a.shape[2]):
            out[batch, 0, d] = b[batch, 0, d]
        for t in range(1, a.shape[1]):
            gates, values, before, now = a[batch, t], b[batch, t], out[batch, t - 1], out[batch, t]
            for d in range(a.shape[2]):
                now[d] = gates[d] * before[d] + values[d]


@compiled
def min_gru(gate, value, out):
    one = np.float32(1)
    for batch in prange(gate.shape[0]):
        h = np.zeros(gate.shape[2], np.float32)
        for t in range(gate.shape[1]):
            for d in range(gate.shape[2]):
                z = one / (one + np.exp(-gate[batch, t, d]))
                h[d] += z * (value[batch, t, d] - h[d])
                out[batch, t, d] = h[d]


@compiled
def queue(change, out):
    for row in prange(change.shape[0]):
        waiting = np.float32(0)
        for t in range(change.shape[1]):
            waiting = max(waiting + change[row, t], np.float32(0))
            out[row, t] = waiting


@compiled
def selective_scan(u, delta, A, B, C, D, z, out):
    one, (batches, channels, length) = np.float32(1), u.shape
    B, C = B.transpose(0, 2, 1).copy(), C.transpose(0, 2, 1).copy()
    for row in prange(batches * channels):
        b, d = row // channels, row % channels
        h = np.zeros(A.shape[1], np.float32)
        for t in range(length):
            step, y = np.log1p(np.exp(delta[b, d, t])), np.float32(0)
            for n in range(A.shape[1]):
                h[n] = np.exp(step * A[d, n]) * h[n] + step * u[b, d, t] * B[b, t, n]
                y += h[n] * C[b, t, n]
            out[b, d, t] = (y + u[b, d, t] * D[d]) * z[b, d, t] / (one + np.exp(-z[b, d, t]))


@compiled
def read(words):
    total = np.float32(0)
    for i in prange(words.size):
        total += words[i]
    return total


@compiled
def copy(words, out):
    for i in prange(out.size):
        out[i] = words[i]


@compiled
def add(first, second, out):
    for i in prange(out.size):
        out[i] = first[i] + second[i]
