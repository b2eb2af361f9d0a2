"""Reductions in one pass against the passes as written, and against NumPy and SciPy."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats
from support import two_passes
from support.backends import assert_close, normal, slow
from support.two_passes import centred, mean, rows

import scanfold as sf
from scanfold.dsl import one_pass_terms
from scanfold.schedules import hazards
from scanfold.schedules.one_pass import describe, one_pass
from scanfold.schedules.passes import passes
from scanfold.schedules.plan import plan

INF, NAN = np.inf, np.nan
KERNELS = {name: kernel for name, kernel in vars(two_passes).items() if isinstance(kernel, sf.Kernel)}


def softmax(x):
    return special.softmax(x, axis=1)


def sum_of_exps(x, temperature):
    return np.exp((x - x.max(1, keepdims=True)) / temperature).sum(1)


def weighted_variance(x, w):
    return np.average((x - np.average(x, 1, w, keepdims=True)) ** 2, 1, w)


EXPECTED = {
    "softmax": softmax,
    "logsumexp": lambda x: special.logsumexp(x, 1),
    "logsumexp_with_a_safe_maximum": lambda x: special.logsumexp(x, 1),
    "soft_minimum": lambda x: -special.logsumexp(-x, 1),
    "base_two": lambda x: sum_of_exps(x, 1 / (1.5 * np.log(2))),
    "decibels": lambda x: sum_of_exps(x, 10 / np.log(10)),
    "fixed_temperature": lambda x: sum_of_exps(x, 0.7),
    "temperature_first": sum_of_exps,
    "temperature_last": sum_of_exps,
    "entropy_with_a_temperature": lambda x, temperature: stats.entropy(softmax(x / temperature), axis=1),
    "masked": lambda x: special.logsumexp(x[:, np.arange(x.shape[1]) % 3 > 0], 1),
    "entropy": lambda x: stats.entropy(softmax(x), axis=1),
    "entropy_from_logs": lambda x: stats.entropy(softmax(x), axis=1),
    "entropy_of_what_is_not_masked": lambda x: stats.entropy(softmax(x), axis=1),
    "collisions": lambda x: (softmax(x) ** 2).sum(1),
    "soft_cross_entropy": lambda x, y: -(y * special.log_softmax(x, 1)).sum(1),
    "expectation": lambda x, y: (softmax(x) * y).sum(1),
    "attention": lambda q, k, v: softmax(q @ k.T / 2) @ v,
    "norm": lambda x: np.linalg.norm(x, axis=1),
    "norm_with_a_safe_scale": lambda x: np.linalg.norm(x, axis=1),
    "cubic_norm": lambda x: np.linalg.norm(x, 3, axis=1),
    "variance": lambda x: x.var(1),
    "weighted_variance": weighted_variance,
    "kurtosis": lambda x: stats.kurtosis(x, 1, fisher=False),
    "layer_norm": lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5),
}


def arguments(name, x):
    if name == "attention":
        return normal(len(x), 4), normal(x.shape[1], 4), normal(x.shape[1], 8)
    signature = KERNELS[name].spec.signature
    return (x,) if "," not in signature else (x, 0.75) if "()" in signature else (x, np.abs(normal(*x.shape, seed=1)))


def expected(name, args):
    return EXPECTED[name](*(np.asarray(arg, float) for arg in args))


def planned(kernel, *args):
    """The kernel's launch, and a function that evaluates nodes on these arguments."""
    values = kernel.spec.gather(args, {})
    problem = kernel.spec.problem(values)
    (launch,) = plan(problem.program, problem.sizes)
    return launch, problem.evaluator(values)


def in_one_pass(kernel, *args):
    """The results of the rewritten launch in float64, and the rows that it would redo."""
    launch, evaluate = planned(kernel, *args)
    fast = hazards.checked(one_pass(launch), launch, span=1)
    assert len(passes(one_pass(launch))) == 1 + (launch.sweep in launch.stores[0].array.axes)
    return evaluate(fast.stores[0].value, fast.stores[0].array.axes), evaluate(fast.redo.condition, ["r"])


def split(kernel, *args):
    """The kernel, compiled to take each row in parts."""
    return kernel.compile(*args, schedule=sf.CpuSchedule("n", "r", tile=1024, unroll=2, resident=True, split=1024))


@pytest.mark.parametrize("name", KERNELS)
def test_one_pass_gives_what_the_passes_give(name):
    args = arguments(name, 3 * normal(3, 50))
    got, redone = in_one_pass(KERNELS[name], *args)
    assert not redone.any()
    assert_close(got, expected(name, args), 1e-7)


def awkward_rows():
    """Ordinary rows with some places masked, infinite, NaN or zero, up to all of them."""
    base = normal(12)
    places = [slice(0, 1), slice(4, 5), slice(11, 12), slice(0, 6), slice(1, 12), slice(0, 12)]
    x = np.tile(base, (4 * len(places), 1))
    for row, (value, place) in enumerate((value, place) for value in (-INF, INF, NAN, 0) for place in places):
        x[row, place] = value
    return x


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "attention"])
def test_each_row_that_differs_from_the_passes_is_redone(name):
    args = arguments(name, awkward_rows())
    got, redone = in_one_pass(KERNELS[name], *args)
    np.testing.assert_allclose(got[~redone], KERNELS[name].reference(*args)[~redone], rtol=1e-7, atol=1e-12)
    assert not redone.all()


@pytest.mark.parametrize("name", ["softmax", "entropy_of_what_is_not_masked", "expectation", "temperature_last"])
def test_a_row_that_is_partly_masked_is_not_redone(name):
    _, redone = in_one_pass(KERNELS[name], *arguments(name, awkward_rows()[:6]))
    assert redone.tolist() == [False] * 5 + [True]


def test_a_nan_under_a_weight_of_zero_is_not_lost():
    _, redone = in_one_pass(two_passes.expectation, np.float32([[-INF, 0, 1]]), np.float32([[NAN, 1, 1]]))
    assert redone.all()


def test_a_temperature_that_is_not_positive_is_redone():
    assert in_one_pass(two_passes.temperature_last, normal(2, 9), -1.0)[1].all()


def test_a_variance_whose_pivot_is_far_from_the_weighted_data_is_redone():
    x, w = np.float32([[1, 2, 3, 1e12], [1, 2, 3, 9]]), np.float32([[1, 1, 1, 0]] * 2)
    got, redone = in_one_pass(two_passes.weighted_variance, x, w)
    assert redone.tolist() == [True, False]
    assert got[1] == pytest.approx(2 / 3)


QUICK = ("entropy_with_a_temperature", "norm", "variance")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in KERNELS])
def test_a_row_in_parts_is_right(name):
    args = arguments(name, normal(2, 5000))
    compiled = split(KERNELS[name], *args)
    assert_close(compiled(*args), expected(name, args))
    if name != "attention":
        args = arguments(name, np.repeat(awkward_rows(), 420, axis=1))
        assert_close(compiled(*args), KERNELS[name].reference(*args))


@pytest.mark.parametrize(
    ("name", "scale", "offset"),
    [
        ("variance", 1, 1e4),
        ("variance", 0, 1e30),
        ("norm", 1e30, 0),
        ("norm", 1e-30, 0),
        ("entropy_with_a_temperature", 1, 1e6),
    ],
)
def test_a_row_in_parts_keeps_its_accuracy_at_any_scale(name, scale, offset):
    args = arguments(name, normal(2, 5000) * np.float32(scale) + np.float32(offset))
    np.testing.assert_allclose(split(KERNELS[name], *args)(*args), expected(name, args), rtol=2e-5)


@pytest.mark.parametrize("combine", [lambda x, m: x / m, slow(lambda x, m: x - m * 1e-9)])
def test_a_sum_that_is_not_measured_from_the_maximum_is_accurate_under_an_outlier(combine):
    kernel, x = rows(lambda x: sf.sum(combine(x, sf.max(x, over="n")), over="n")), np.abs(normal(2, 50_000))
    x[:, 7] = 3e4
    np.testing.assert_allclose(split(kernel, x)(x), combine(x.astype(float), 3e4).sum(1), rtol=2e-6)


def test_a_variance_counts_past_the_integers_of_float32():
    x = np.resize(np.float32([1000, 1002]), (1, 2**24 + 2**22))
    assert split(two_passes.variance, x)(x) == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: sf.sum(x, over="n"),
        lambda x: sf.sum(sf.tanh(centred(x)), over="n"),
        lambda x: sf.sum(sf.abs(x - mean(x)), over="n"),
        lambda x: sf.sum(sf.exp(-centred(x)), over="n"),
        lambda x: sf.sum((x / sf.sum(x, over="n")) ** 2, over="n"),
        lambda x: sf.sum(x - mean(x), over="n"),
        lambda x: sf.sum(sf.where(centred(x) > -1, x, 0), over="n"),
        lambda x: sf.sum(sf.exp(centred(x)), over="n") + sf.min(centred(x), over="n"),
    ],
)
def test_a_launch_with_nothing_to_gain_is_left_alone(body):
    launch, _ = planned(rows(body), normal(2, 9))
    assert one_pass(launch) is launch
    assert describe(launch) == ""


def test_a_derivation_that_is_not_proved_is_not_used(monkeypatch):
    monkeypatch.setattr(one_pass_terms, "plus", lambda a, b: a)
    launch, _ = planned(rows(lambda x: sf.sum(sf.exp(centred(x)) ** 3, over="n")), normal(2, 9))
    assert one_pass(launch) is launch


def test_the_derived_merge_is_described():
    lines = [line.strip() for line in describe(planned(two_passes.softmax, normal(2, 9))[0]).splitlines()]
    assert "d = sum(exp(x - m), over=n)" in lines
    assert lines[-2:] == ["m = maximum(m1, m2)", "d = d1 * exp(m1 - m) + d2 * exp(m2 - m)"]


def test_a_warm_cache_needs_no_prover(request):
    script = (
        "import sys, numpy as np; from support.two_passes import softmax\n"
        "print('derived' in softmax.explain(np.ones((2, 9), 'float32')), {'sympy', 'z3'} & set(sys.modules))"
    )
    assert describe(planned(two_passes.softmax, normal(2, 9))[0])
    folder = request.config.rootpath / "tests"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=folder, check=True)
    assert printed.stdout.split() == ["True", "set()"]
