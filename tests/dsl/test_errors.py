"""A mistake in a spec gets an error that quotes the user's line and says how to mend it."""

import math

import numpy as np
import pytest
import torch
from support.operators import add, affine, first

import scanfold as sf

X = np.ones((2, 3), np.float32)
TABLE = np.arange(3.0)

BODIES = {
    "if": (lambda x: x if x > 0 else 0, "no truth value", "sf.where"),
    "and": (lambda x: x > 0 and x < 1, "no truth value", "& | ~"),
    "chained comparison": (lambda x: 0 < x < 1, "no truth value", "& | ~"),
    "built-in max": (lambda x: max(x, 0), "no truth value", "sf.maximum"),
    "math": (lambda x: math.exp(x), "not a Python number", "sf.exp"),
    "float": (lambda x: float(x), "not a Python number", "sf.cast"),
    "range": (lambda x: range(sf.size("n")), "not a Python number", "scanfold's functions"),
    "numpy": (lambda x: np.exp(x), "np.exp", "sf.exp"),
    "numpy function": (lambda x: np.where(x > 0, x, 0), "np.where", "scanfold's functions"),
    "torch": (lambda x: torch.exp(x), "torch's `exp`", "sf.exp"),
    "tensor method": (lambda x: x.exp(), "exp", "sf.exp"),
    "shape": (lambda x: x.shape[-1], "shape", "sf.size"),
    "matrix product": (lambda x: x @ x, "@", "sf.sum"),
    "indexing": (lambda x: x[0], "cannot be indexed", "sf.index"),
    "captured array": (lambda x: x * TABLE, "ndarray", "as arguments"),
    "captured array on the left": (lambda x: TABLE * x, "ndarray", "as arguments"),
    "None": (lambda x: x + None, "None is used as a number", "is None"),
    "whole state": (lambda x: x * affine.scan((x, x), over="n"), "tuple", "unpack a state"),
    "precedence": (lambda x: x > 0 & x, "needs integers or flags", "(a < b) & (c < d)"),
    "complex order": (lambda x: sf.maximum(x * 1j, 0), "complex numbers have no", "sf.abs"),
    "unknown dtype": (lambda x: sf.cast(x, "float128"), "float128 is not supported", "float32"),
    "unknown axis": (lambda x: sf.sum(x, over="t"), "unknown axis `t`", "b, n"),
    "axis by number": (lambda x: sf.sum(x, over=-1), "given by name", "b, n"),
    "repeated axis": (lambda x: sf.sum(x, over="n n"), "repeated", "n n"),
    "scan of two axes": (lambda x: add.scan(x, over="b n"), "one named axis", "b n"),
    "missing over": (lambda x: add.scan(x), "missing", "over"),
    "too few fields": (lambda x: affine.scan(x, over="n"), "has 2 fields", "1 field"),
    "too many fields": (lambda x: add.scan((x, x), over="n"), "has 1 field", "2 fields"),
    "part of an initial state": (lambda x: affine.scan((x, x), "n", initial=0), "`initial` has 1 field", "2 fields"),
    "initial along the axis": (lambda x: add.scan(x, over="n", initial=x), "`initial` varies along `n`", "before"),
    "exclusive from nothing": (lambda x: first.scan(x, over="n", exclusive=True), "has none", "pass `initial`"),
    "traced option": (lambda x: add.scan(x, over="n", reverse=x > 0), "no truth value", "keyword-only"),
    "kernel in a kernel": (lambda x: sf.ops.softmax(x), "`softmax` cannot be called inside", "plain Python function"),
    "any exception": (lambda x: x + 1 / 0, "ZeroDivisionError", "division by zero"),
}


def message_of(error, action):
    with pytest.raises(error) as caught:
        action()
    assert isinstance(caught.value, sf.ScanfoldError)
    return str(caught.value)


def assert_blames(message, function, *phrases):
    assert f"test_errors.py:{function.__code__.co_firstlineno}" in message
    prose = "\n".join(line for line in message.splitlines() if not line.startswith("    "))
    assert prose != message, "the line is not quoted"
    for phrase in phrases:
        assert phrase in prose


@pytest.mark.parametrize("mistake", BODIES)
def test_a_mistake_in_a_kernel(mistake):
    body, *phrases = BODIES[mistake]
    assert_blames(message_of(sf.SpecError, lambda: sf.kernel("b n -> b n")(body)(X)), body, *phrases)


@pytest.mark.parametrize(
    ("signature", "body", "phrase"),
    [
        ("b n -> b", lambda x: x, "varies along `n`"),
        ("... n -> n", lambda x: x, "varies along `...`"),
        ("b n -> b n", lambda x: None, "returns nothing"),
        ("b n -> b n", lambda x: (x, x), "returns 2 values, but its signature has 1"),
        ("b n -> b n, b n", lambda x: x, "its signature has 2"),
        ("b n", lambda x: x, "needs one `->`"),
        ("b n -> n -> b", lambda x: x, "needs one `->`"),
        ("n n -> n", lambda x: x, "repeats an axis"),
        ("... ... -> ...", lambda x: x, "repeats an axis"),
        ("b (n -> b", lambda x: x, "where an axis name should be"),
        ("b * -> b", lambda x: x, "where an axis name should be"),
        ("b n -> ... n", lambda x: x, "a result has `...` but no argument does"),
        ("b n, n -> b n", lambda x: x, "has 2 arguments, but `kernel` takes 1"),
        ("b n -> b n", lambda x, flip=False: x, "keyword-only"),
        (None, lambda x: x, "not a string"),
        (lambda x: x.shape, lambda x: x, "not a string"),
        (lambda x: x.size, lambda x: x, "`the signature of kernel` raised AttributeError"),
        ("b n -> b n", lambda *x: x, "*args"),
        ("b n, b n -> b n", lambda x, out: x, "take `out`"),
    ],
)
def test_a_signature_that_does_not_fit(signature, body, phrase):
    assert_blames(message_of(sf.SpecError, lambda: sf.kernel(signature)(body)(X)), body, phrase)


@pytest.mark.parametrize(
    ("options", "body", "phrase"),
    [
        ({"axis": "n"}, lambda x, axis=0: x, "needs an argument with `... n`"),
        ({"updates": "count"}, lambda x, *, count=0: x, "cannot be updated"),
        ({"constants": "flip"}, lambda x: x, "no parameter `flip`"),
    ],
)
def test_an_option_that_does_not_fit(options, body, phrase):
    assert_blames(message_of(sf.SpecError, lambda: sf.kernel("b n -> b n", **options)(body)), body, phrase)


def test_a_value_kept_from_another_kernel():
    kept = []
    sf.kernel("b n -> b n")(lambda y: kept.append(y) or y).reference(X)
    assert "another kernel" in message_of(sf.SpecError, lambda: sf.kernel("b n -> b n")(lambda x: x + kept[0])(X))


def test_a_kernel_with_no_signature():
    def declare_and_call():
        @sf.kernel
        def doubled(x):
            return 2 * x

        doubled(X)

    assert "needs a signature" in message_of(sf.SpecError, declare_and_call)


@pytest.mark.parametrize(
    ("options", "merge", "phrase"),
    [
        ({}, lambda left, right: left if left > right else right, "sf.where"),
        ({}, lambda left, right: math.log(left + right), "sf.exp"),
        ({}, lambda left, right: None, "returns nothing"),
        ({}, lambda left, right: (left[0], right[1]), "identity or `fields`"),
        ({}, lambda left: left, "positional argument"),
        ({}, lambda left, right: left + sf.index("n"), "only in a kernel's body"),
        ({"identity": (1, 0)}, lambda left, right: left[0] * right[0], "has 2 fields, but it returns 1 field"),
        ({"identity": (1, 0)}, lambda left, right: (left[2], right[2]), "has 2 fields"),
        ({"identity": (1, 0)}, lambda left, right: (left.a, right.b), "has 2 fields"),
        ({"identity": (1, 0), "fields": (int,) * 3}, lambda left, right: left, "`fields` names 3"),
        ({"identity": "zero"}, lambda left, right: left, "a number or a flat tuple"),
        ({"identity": ((1, 0), (0, 1))}, lambda left, right: left, "a number or a flat tuple"),
        ({"identity": float}, lambda left, right: left, "a number or a flat tuple"),
        ({"identity": 0.5, "fields": int}, lambda left, right: left + right, "has 0.5 in a field of kind int"),
        ({"identity": ()}, lambda left, right: left, "from 1 to 64"),
        ({"fields": str}, lambda left, right: left, "float, int, bool, complex or a dtype"),
        ({"fields": (float,) * 65}, lambda left, right: left, "from 1 to 64"),
        ({"invariant": lambda state: state + 1}, lambda left, right: left, "is not a condition"),
        ({"invariant": lambda state: 0 < state < 1}, lambda left, right: left, "& | ~"),
    ],
)
def test_a_mistake_in_an_operator(options, merge, phrase):
    assert_blames(message_of(sf.SpecError, lambda: sf.operator(**options)(merge).check()), merge, phrase)


def test_an_operator_that_reaches_outside_its_state():
    @sf.kernel("b n, () -> b n")
    def leaky(x, rate):
        return sf.operator()(lambda left, right: left + right + rate).scan(x, over="n")

    assert "Pass that value as a field" in message_of(sf.SpecError, lambda: leaky(X, 0.5))


def test_a_scan_outside_a_kernel():
    assert "@sf.kernel" in message_of(sf.SpecError, lambda: add.scan(X, over="n"))


def test_an_empty_reduction_with_nothing_to_give():
    kernel = sf.kernel("b n -> b")(lambda x: first.reduce(x, over="n"))
    assert "`n` is empty" in message_of(sf.ArgumentError, lambda: kernel(X[:, :0]))


def test_a_state_may_have_64_fields():
    sums = sf.operator(identity=(0,) * 64)(lambda left, right: [a + b for a, b in zip(left, right, strict=True)])
    kernel = sf.kernel("b n -> b")(lambda x: sum(sums.reduce([x * at for at in range(64)], over="n")))
    assert kernel.reference(X).tolist() == [3 * sum(range(64))] * 2


def repeated(x, *, times, step=sf.sin):
    for _ in range(times):
        x = step(x)
    return x


def test_a_deep_expression_is_traced_without_recursion():
    assert sf.kernel("n -> n")(repeated).reference([1.0], times=3000) == pytest.approx((3 / 3000) ** 0.5, rel=0.01)


def test_an_endless_expression_is_refused():
    message = message_of(sf.SpecError, lambda: sf.kernel("b n -> b n")(repeated)(X, times=10**12))
    assert "more than 20,000 operations" in message


@pytest.mark.parametrize("step", [lambda x: add.scan(x, "n"), lambda x: sf.sum(x, "n")], ids=["scan", "sum"])
def test_an_endless_chain_of_folds_is_refused(step):
    message = message_of(sf.SpecError, lambda: sf.kernel("b n -> b n")(repeated)(X, times=10**12, step=step))
    assert "more than 1,000 scans" in message
