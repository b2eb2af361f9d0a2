"""Operators written as a user would write them match outside references at the edge of every lane, warp and tile."""

import numpy as np
import pytest
import scipy.special
from support.backends import assert_close, normal, runners, slow, with_schedules
from support.cuda import resources
from support.loops import affine_loop
from support.operators import affine, moments, online, polynomial_hash, queue

import scanfold as sf

EDGES = sorted({0, *(2**power + step for power in range(14) for step in (-1, 0, 1))})
ROWS = 3


def masked(length):
    """The last row is -inf up to its last element."""
    x = 3 * normal(ROWS, length)
    x[normal(ROWS, length, seed=1) > 1] = x[-1, :-1] = -np.inf
    x[:, -1:] = 1
    return x


@sf.kernel("... n -> ... n")
def softmax(x):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


def softmax_case(length):
    x = masked(length)
    return [x], scipy.special.softmax(x.astype(float), -1) if length else x


@sf.kernel("... t, ... t -> ... t")
def decayed(log_a, b):
    return affine.scan((sf.exp(log_a), b), over="t")[1]


def decayed_case(length):
    log_a, b = -0.01 * abs(normal(ROWS, length)), normal(ROWS, length, seed=1)
    log_a[0, 5::97] = -np.inf
    return [log_a, b], affine_loop(np.exp(log_a.astype(float)), b)[0]


@sf.kernel("... t, ... t -> ... t")
def waiting(change, floor):
    return queue.scan((change, floor), over="t")[1]


def waiting_case(length):
    change, floor = normal(ROWS, length, seed=2).round(), masked(length).round()
    totals = np.cumsum(change, -1, dtype=float)
    return [change, floor], totals + np.maximum.accumulate(floor - totals, -1)


@sf.kernel("... n -> ..., ...")
def sum_and_spread(x):
    count, mean, squares = moments.reduce((1, sf.maximum(x, -4), 0), over="n")
    return count * mean, squares


def sum_and_spread_case(length):
    x = masked(length)
    clipped = np.maximum(x, -4).astype(float)
    return [x], (clipped.sum(-1), length * clipped.var(-1) if length else np.zeros(ROWS))


@sf.kernel("... t -> ... t, ...")
def hashes(text):
    (_, running), (_, whole) = polynomial_hash.scan((31, text), over="t", return_final=True)
    return running, whole


def hashes_case(length):
    text = np.random.default_rng(length).integers(256, size=(ROWS, length), dtype=np.int32)
    states = np.zeros((ROWS, length + 1), np.int32)
    for t in range(length):
        states[:, t + 1] = 31 * states[:, t] + text[:, t]
    return [text], (states[:, 1:], states[:, -1])


CASES = {
    softmax: softmax_case,
    decayed: decayed_case,
    waiting: waiting_case,
    sum_and_spread: sum_and_spread_case,
    hashes: hashes_case,
}


@with_schedules(cpu=1, simulator=1)
@pytest.mark.parametrize("kernel", CASES, ids=lambda kernel: kernel.__name__)
def test_every_edge(way, kernel):
    cases = [CASES[kernel](length) for length in EDGES if way[0] != "reference" or length < 100]
    for function in runners(way, kernel, *cases[-1][0]):
        for arguments, expected in cases:
            assert_close(function(*arguments), expected, 2e-5, note=f"shape {arguments[0].shape}")


@pytest.mark.parametrize("target", [slow("sm_80"), "sm_90", slow("sm_100"), slow("sm_120")])
@pytest.mark.parametrize("kernel", CASES, ids=lambda kernel: kernel.__name__)
@pytest.mark.parametrize("shape", [(4096, 1024), slow((ROWS, EDGES[-1])), slow((8, 2**22))], ids=str)
def test_cuda_compiles_with_no_spills(target, kernel, shape):
    arguments = [sf.like(shape, argument.dtype) for argument in CASES[kernel](1)[0]]
    kernels = resources(kernel.compile(*arguments, target=target))
    assert kernels and [found.spill_bytes for found in kernels] == [0] * len(kernels)


def test_a_loop_body_is_refused_before_anything_compiles():
    discounted = sf.operator()(lambda left, right: 0.25 * left + right)
    with pytest.raises(sf.ProofError, match=r"(?s)not associative.*a = .*sf\.recurrence"):
        sf.kernel("t -> t")(lambda x: discounted.scan(x, over="t"))([16.0, 8.0, 4.0, 2.0])


@pytest.mark.parametrize("merge", [lambda a, b: a + b, lambda a, b: a - (-b), lambda a, b: (2 * a + 2 * b) / 2])
def test_a_proof_does_not_depend_on_spelling(merge):
    assert sf.operator(identity=0)(merge).check().status == "proved"


def test_a_false_identity_is_refused():
    latest = sf.operator(identity=0)(lambda left, right: right)
    with pytest.raises(sf.ProofError, match="identity"):
        sf.kernel("t -> t")(lambda x: latest.scan(x, over="t"))([5.0, 0.0])
