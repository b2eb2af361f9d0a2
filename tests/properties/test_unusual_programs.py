"""Legal programs of kinds that the random ones do not cover compute what the reference does."""

import ml_dtypes
import numpy as np
import pytest
from support.backends import assert_close, normal, run, slow
from support.operators import add, affine, greatest, moments, online

import scanfold as sf

differs = sf.operator(identity=False, fields=bool)(lambda left, right: left ^ right)
divisor = sf.operator(identity=0, fields=int, invariant=lambda state: state >= 0)(sf.gcd)
sums = sf.operator(identity=(0,) * 64)(lambda left, right: [a + b for a, b in zip(left, right, strict=True)])
INTEGERS = (40 * normal(5, 300)).astype(np.int8)


@sf.operator(identity=tuple(np.eye(4).flat))
def matrix_4x4(left, right):
    return list((np.reshape(right, (4, 4)) @ np.reshape(left, (4, 4))).flat)


def back_and_forth(x):
    for turn in range(8):
        x = affine.scan((0.5, 0.5 * x), over="t", reverse=turn % 2)[1]
    return x


def least_moment(x):
    count, mean, squares = moments.reduce((1, x, 0), over="t", initial=(2, 0.5, 1))
    return sf.min(mean + squares / (1 + count), over="b")


def long_map(x):
    for _ in range(1000):
        x = 0.5 * x + 0.25
    return add.scan(x, over="t")


PROGRAMS = {
    "matrix product": ("i k, k j -> i j", lambda a, b: sf.sum(a * b, "k"), normal(70, 600), normal(600, 90)),
    "two long axes": (
        "h w -> h w, h, w",
        lambda x: (add.scan(add.scan(x, "h"), "w"), sf.sum(x, "w"), sf.max(x, "h")),
        normal(520, 530),
    ),
    "all pairs": (
        "i, j -> i, j, ()",
        lambda x, y: (online.reduce((x * y, 1), "j")[1], sf.max(x * y, "i"), sf.sum(abs(x - y), "i j")),
        normal(520),
        normal(530),
    ),
    "a scan along a small axis inside another": (
        "t n -> t",
        lambda x: sf.sum(affine.scan((0.5, add.scan(x, "n")), "t")[1], "n"),
        normal(700, 8),
    ),
    "a total with an inner axis beside a scan without": (
        "d n t -> n t, d n",
        lambda x: (add.scan(sf.max(x, "d"), "t"), sf.sum(x * x, "t")),
        normal(2, 17, 33),
    ),
    "a split axis": (
        "(c t), t -> (c t), c",
        lambda x, y: (add.scan(x * y, "t") + add.scan(sf.sum(x, "t"), "c", exclusive=True), sf.max(x, "t")),
        normal(37 * 12),
        normal(12),
    ),
    "a broadcast batch in the middle": (
        "a ... t, ... -> t ... a",
        lambda x, y: add.scan(x * y, "t") + sf.sum(x, "..."),
        normal(3, 4, 1, 50),
        normal(5),
    ),
    "flags": (
        "b t -> b, b, b t, b",
        lambda x: (sf.max(x, "t"), sf.min(x, "t"), differs.scan(x, "t"), sf.sum(x, "t")),
        normal(5, 300) > 2.5,
    ),
    "bytes": (
        "b t -> b, b t, b",
        lambda x: (sf.min(x, "t"), greatest.scan(x, "t", exclusive=True), sf.prod(x | 1, "t")),
        INTEGERS,
    ),
    "unsigned words": (
        "b t -> b, b t, b t",
        lambda x: (sf.max(x, "t"), greatest.scan(x, "t"), sf.cast(x, float)),
        np.random.default_rng(0).integers(2**64, size=(5, 300), dtype=np.uint64),
    ),
    "divisors": ("b t -> b t", lambda x: divisor.scan(abs(x), "t"), 360 * INTEGERS.astype(np.int32)),
    "complex numbers": (
        "t b, () -> b t, b",
        lambda z, gate: (affine.scan((gate, z), "t")[1], sf.prod(sf.exp(1j * sf.real(z)), "t")),
        normal(300, 5, dtype=complex),
        0.3 + 0.9j,
    ),
    "mixed types": (
        "b t, t, b, () -> b t",
        lambda x, y, count, on: add.scan(x * y + count * on, "t"),
        normal(5, 300, dtype=np.float16),
        normal(300, dtype=ml_dtypes.bfloat16),
        np.arange(5, dtype=np.int16),
        True,
    ),
    "a total of totals beside a maximum": (
        "t b d -> d t b",
        lambda x: sf.max(x, "t") + sf.sum(sf.sum(x, "b") * x, "b"),
        normal(257, 4, 2),
    ),
    "a count over an inner axis": ("d b t -> d", least_moment, normal(5, 600, 7)),
    "no data read": ("t -> t, (), t", lambda x: (1.5, sf.size("t"), add.scan(1, "t")), normal(50)),
    "numbers alone": ("(), () -> ()", lambda x, y: x * y, 2.0, 3),
    "an argument as two results": ("t -> t, t", lambda x: (x, x), normal(70, dtype=ml_dtypes.bfloat16)),
    "names from C": ("int é, é -> int", lambda double, ξ: sf.sum(double * ξ, "é"), normal(3, 50), normal(50)),
    "sixteen coupled fields": (
        "b t -> b t",
        lambda x: matrix_4x4.scan([0.25 + 0.01 * x * (at % 4 - 1.5) for at in range(16)], "t")[5],
        normal(3, 300),
    ),
    "scans back and forth": ("b t -> b t", back_and_forth, normal(3, 1000)),
}
AT_THE_LIMITS = {
    "64 fields": ("b t -> b t", lambda x: sum(sums.scan([abs(x + at) for at in range(64)], "t")), normal(3, 1000)),
    "2,000 operations deep": ("b t -> b t", long_map, normal(3, 100)),
}


@pytest.mark.parametrize("backend", ["cpu", slow("simulator")])
@pytest.mark.parametrize("name", [*PROGRAMS, *map(slow, AT_THE_LIMITS)])
def test_it_matches_the_reference(backend, name):
    signature, body, *arguments = (PROGRAMS | AT_THE_LIMITS)[name]
    kernel = sf.kernel(signature)(body)
    assert_close(run(backend, kernel, *arguments), kernel.reference(*arguments))
