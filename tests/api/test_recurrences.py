"""Derived scans against the plain loop."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from support.backends import assert_close, normal, on_the_cpu, run, runners, slow, with_schedules
from support.steps import LOOPS, Loop

import scanfold as sf
from scanfold import recurrence
from scanfold.dsl import recurrence_matrices
from scanfold.dsl.ir import Const, Fold, Map, walk
from scanfold.dsl.reference import function_of

INF, NAN = np.inf, np.nan


def narrowed(arrays):
    return [array.astype({"f": "float32", "c": "complex64"}.get(array.dtype.kind, array.dtype)) for array in arrays]


def fields_of(results):
    return np.stack(results) if isinstance(results, tuple) else results[None]


def scanned(step, *columns, backend="reference", **options):
    """One row of each input, as float32 unless it is an array already."""
    inputs = [c[None] if isinstance(c, np.ndarray) else np.float32([c]) for c in columns]
    reset = options.pop("reset", None)
    kernel = Loop("", "x" * len(inputs), lambda f, *args: step(*args), options.pop("fields", 0)).kernel(**options)
    return fields_of(run(backend, kernel, *inputs, None if reset is None else np.array([reset], bool)))[:, 0].tolist()


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("name", LOOPS)
def test_a_step_is_proved_and_its_scan_is_the_plain_loop(name):
    loop = LOOPS[name]
    proof = loop.recurrence().check()
    assert proof.status == "proved"
    assert f": {loop.family}." in proof.notes[0]
    inputs, resets = loop.data((3, 40)), np.random.default_rng(1).random((3, 40)) < 0.15
    initial = True if loop.family == "flag" else 2
    for reset, options in [
        (None, {}),
        (None, {"initial": initial, "reverse": True}),
        (resets, {"initial": initial}),
        (resets, {"initial": initial, "exclusive": True, "reverse": True}),
    ]:
        got = fields_of(loop.kernel(**options).reference(*inputs, reset))
        np.testing.assert_allclose(
            got, loop.plain(inputs, reset, **options), rtol=1e-9, atol=1e-12, err_msg=f"{options}"
        )


@pytest.mark.parametrize("name", LOOPS)
def test_merging_steps_in_a_tree_gives_the_loops_last_state(name):
    """The reference merges only a state with a step. Schedules merge steps with each other, and with the identity."""
    loop = LOOPS[name]
    inputs, initial = loop.data((2, 16)), None if loop.family == "flag" else 1
    spec = loop.kernel(initial=initial).spec
    values = spec.gather((*inputs, None), {})
    problem = spec.problem(values)
    evaluate, finals = problem.evaluator(values), {}
    for fold in (node for node in walk(store.value for store in problem.program.stores) if isinstance(node, Fold)):
        merge = function_of(fold.merge.results, (*fold.merge.left, *fold.merge.right))
        steps, (identity, start) = (
            [evaluate(node, ("r", "t")) for node in fold.elements],
            ([evaluate(node, ("r", "t"))[:, :1] for node in state] for state in (fold.merge.identity, fold.initial)),
        )
        while steps[0].shape[1] > 1:
            steps = merge(*identity, *merge(*(step[:, ::2] for step in steps), *(step[:, 1::2] for step in steps)))
            steps = np.broadcast_arrays(*merge(*steps, *identity))
        finals |= dict(zip(fold.states("after"), merge(*start, *steps), strict=True))
    last = [store.value for store in problem.program.stores]
    leaves = [node for node in walk(last, lambda node: not isinstance(node, Map)) if not isinstance(node, Map | Const)]
    got = function_of(last, leaves)(*(finals.get(leaf, evaluate(leaf, ("r", "t"))[:, -1:]) for leaf in leaves))
    got = [got[0] + 1j * got[1]] if "z" in loop.inputs else got
    np.testing.assert_allclose(got, loop.plain(inputs, initial=initial)[..., -1:], atol=1e-9)


QUICK = ("Kalman filter", "decay of either sign", "queue of integers")


@with_schedules(cpu=1)
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in LOOPS])
def test_a_compiled_scan_is_the_plain_loop(name, way):
    loop = LOOPS[name]
    inputs, initial = narrowed(loop.data((2, 1500))), None if loop.family == "flag" else 1
    wide = [array.astype(np.result_type(array, "float64")) if array.dtype.kind in "fc" else array for array in inputs]
    expected = loop.plain(wide, initial=initial)
    for kernel in runners(way, loop.kernel(initial=initial), *inputs, None):
        assert_close(tuple(fields_of(kernel(*inputs, None))), tuple(expected), 1e-4)


@pytest.mark.parametrize("options", [{}, {"reverse": True, "exclusive": True}])
@pytest.mark.parametrize("resets", [False, True])
def test_an_ema_is_the_very_program_of_the_affine_operator(options, resets):
    @sf.operator(identity=(1, 0))
    def affine(left, right):
        (a1, b1), (a2, b2) = left, right
        return a2 * a1, a2 * b1 + b2

    ema = recurrence(lambda h, a, x: h * a + (1 - a) * x)
    bodies = (
        lambda a, x, h, r: ema.scan(a, x, over="t", initial=h, reset=r, **options),
        lambda a, x, h, r: affine.scan((a, (1 - a) * x), over="t", initial=(1, h), reset=r, **options)[1],
    )
    args = normal(2, 8), normal(2, 8), normal(2), np.zeros((2, 8), bool) if resets else None
    derived, written = (sf.kernel("b t, b t, b, b t -> b t")(body).spec for body in bodies)
    programs = [spec.problem(spec.gather(args, {})).program for spec in (derived, written)]
    assert programs[0].stores == programs[1].stores
    assert programs[0].proofs == (("step", "proved", False),)


@pytest.mark.parametrize(
    ("name", "fields"), [("sum", 1), ("product", 1), ("rotation", 4), ("position and speed", 3), ("AR(2)", 6)]
)
def test_zeros_ones_and_repeats_of_the_matrix_are_no_fields(name, fields):
    assert f"({', '.join('abcdef'[:fields])})" in LOOPS[name].recurrence().check().notes[0]


@on_the_cpu
def test_the_discounted_sum_that_is_no_operator(backend):
    assert scanned(lambda h, x: 0.25 * h + x, [16, 8, 4, 2], backend=backend) == [[16, 12, 7, 3.75]]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda h, x: h + x, [1, NAN, 3, 7]),
        (lambda h, x: sf.maximum(h, 0) + x, [1, NAN, 3, 7]),
        (lambda h, x: sf.maximum(0.5 * h, x), [1, NAN, 3, 4]),
        (lambda h, x: (h + x) / (h + 1), [1, NAN, 3, 1.75]),
    ],
)
def test_nothing_leaks_past_a_reset_or_a_gate(step, expected):
    x, flags = [1, NAN, 3, 4], np.array([False, False, True, False])
    assert_same(scanned(step, x, reset=flags), [expected])
    assert_same(scanned(lambda h, x, g: step(sf.where(g, 0, h), x), x, flags), [expected])


def test_a_field_that_is_replaced_forgets_a_nan():
    x, flags = [NAN, 1, 2, 3], np.array([False, True, True, False])
    step = LOOPS["swap or forget"]
    expected = step.plain([flags[None], np.array([x])])[:, 0]
    assert np.isfinite(expected[:, -1]).all()
    assert_same(scanned(lambda *args: step.step(sf, *args), flags, x, fields=2), expected)
    assert_same(scanned(lambda s, x: (x, s[0], x + s[0] + s[1]), [NAN, 1, 2, 3], fields=3)[2], [NAN, NAN, NAN, 6])


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda h, x: sf.maximum(h, x), [2, NAN, NAN, NAN]),
        (lambda h, x: sf.where(x > h, x, h), [2, 2, 2, 3]),
        (lambda h, x: sf.where(h > x, h, x), [2, NAN, 1, 3]),
    ],
)
def test_a_maximum_treats_nan_as_its_spelling_does(step, expected):
    assert_same(scanned(step, [2, NAN, 1, 3]), [expected])


@on_the_cpu
def test_a_decaying_maximum_stays_masked_for_longer_than_its_slope_lasts(backend):
    x = np.concatenate([np.full(3000, -INF), [-4, -INF]]).astype("float32")
    (got,) = scanned(lambda h, x: sf.maximum(0.5 * h, x), x, initial=-sf.inf, backend=backend)
    assert got == [-INF] * 3000 + [-4, -2]


def test_a_gate_of_zero_meets_a_masked_input():
    assert scanned(lambda h, g, x: g * sf.maximum(h, x), [1, 0, 1], [3, -INF, -1]) == [[3, 0, 0]]


@on_the_cpu
@pytest.mark.parametrize("unit", [1e-24, slow(1e24)])
def test_a_kalman_variance_stays_in_range_over_a_long_sequence(backend, unit):
    q, r = np.full(5000, unit, "float32"), np.full(5000, 2 * unit, "float32")
    (got,) = scanned(lambda p, q, r: (1 - (p + q) / (p + q + r)) * (p + q), q, r, backend=backend)
    assert got[-1] == pytest.approx(unit, rel=1e-5, abs=0)  # The root of p = 2 (p + 1) / (p + 3).


def test_a_kalman_variance_takes_an_infinite_prior_and_infinite_noise():
    (got,) = scanned(lambda p, r: 1 / (1 / (p + 1) + 1 / r), [4, INF, 6], initial=sf.inf)
    assert_same(got, [4, 5, 3])


@with_schedules(cpu=1)
def test_an_ill_conditioned_resonator_is_accurate(way):
    a, b = np.float32(2 * 0.9995 * np.cos(0.003)).item(), np.float32(0.9995**2).item()
    loop, x = Loop("affine", "x", lambda f, y, x: (a * y[0] - b * y[1] + x, y[0]), 2), normal(1, 4096)
    for kernel in runners(way, loop.kernel(), x, None):
        assert_close(kernel(x, None)[0], loop.plain([x.astype(float)])[0], 2e-3)


def test_small_integers_do_not_wrap_unless_declared_to():
    x = np.array([100, 100, -100], np.int8)
    assert scanned(lambda h, x: sf.maximum(h + x, 0), x) == [[100, 200, 100]]
    checksum = recurrence(lambda h, x: (h << 2) + h + x, fields=np.int8)
    got = sf.kernel("t -> t")(lambda x: checksum.scan(x, over="t")).reference(x)
    assert got.dtype == np.int8
    assert got.tolist() == [100, 600 - 512, 340 - 256]


def test_an_integer_state_may_start_from_infinity():
    best = recurrence(lambda s, x: (e := sf.maximum(s[0] + x, x), sf.maximum(s[1], e)), fields=int)
    kernel = sf.kernel("t -> ()")(lambda x: best.reduce(x, over="t", initial=(-sf.inf, -sf.inf))[1])
    got = kernel.reference(np.array([-5, -(2**60), -3, -4]))
    assert (got.dtype, got) == (np.int64, -3)


def test_a_scan_resumes_from_its_final_state():
    derived = LOOPS["Kalman filter"].recurrence()

    @sf.kernel("t, (), () -> t, (), ()")
    def filtered(y, mean, variance):
        (means, _), final = derived.scan(y, 0.1, 0.5, over="t", initial=(mean, variance), return_final=True)
        return means, *final

    y = normal(30, dtype=float)
    first, *state = filtered.reference(y[:11], 0.0, 1.0)
    nothing, *same = filtered.reference(y[:0], *state)
    assert_close(
        np.concatenate([first, nothing, filtered.reference(y[11:], *same)[0]]), filtered.reference(y, 0.0, 1.0)[0]
    )


def test_a_step_may_use_the_values_and_axes_of_its_kernel():
    @sf.kernel("d t, d -> d t")
    def warming(x, decay):
        step = recurrence(lambda h, x: sf.where(sf.index("t") < 2, x, decay * h + x))
        assert step.check().status == "proved"
        return step.scan(x, over="t")

    assert warming.reference(np.ones((2, 4)), np.array([0.5, 2])).tolist() == [[1, 1, 1.5, 1.75], [1, 1, 3, 7]]


def test_a_state_may_have_named_fields():
    class Motion(NamedTuple):
        position: float
        speed: float

    def step(state, push):
        return Motion(state.position + state.speed, state.speed + push)

    declared, plain = recurrence(step, fields=Motion), recurrence(step)
    assert declared.check().status == "proved"
    kernel = sf.kernel("t -> t, t")(
        lambda x: (declared.scan(x, over="t").position, plain.scan(x, over="t", initial=Motion(1, 1)).position)
    )
    assert np.array(kernel.reference(np.ones(3))).tolist() == [[0, 1, 3], [2, 4, 7]]


def test_check_finds_the_inputs_that_must_be_flags():
    assert recurrence(lambda h, x, keep, valid: sf.where(keep & ~valid, h, 0) + x).check().status == "proved"


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h, x: sf.tanh(0.5 * h + x), "the state passes through `tanh`"),
        (lambda h, x: x * h * (1 - h), "multiplied by itself"),
        (lambda h, x: (h + x / h) / 2, "in a divisor"),
        (lambda h, x: 1j / (h + x), "the state is complex"),
        (lambda h, x: sf.where(h > 1, 0, h + x), "decides a `where`"),
        (lambda h, x: sf.maximum(0.5 * h, h + x), "each in its own way"),
        (lambda s, x: (s[0] * s[1] + x, s[0]), "multiplied by itself"),
        (lambda h, x: 0.5 * sf.sum(h * x, over="d"), "mixes its elements"),
    ],
)
def test_a_step_of_no_family_is_refused_with_the_reason(step, reason):
    derived = recurrence(step)
    proof = derived.check()
    assert proof.status == "refuted"
    assert reason in str(proof)
    assert "test_recurrences.py" in str(proof)
    with pytest.raises(sf.ProofError, match=reason):
        sf.kernel("d t -> d t")(lambda x: derived.scan(x, over="t")).reference(np.ones((2, 3)))


def test_a_scan_of_the_state_inside_a_step_is_refused():
    inner = recurrence(lambda h, x: h + x)
    outer = recurrence(lambda h, x: inner.scan(h + x, over="d"))
    with pytest.raises(sf.ProofError, match="mixes its elements"):
        sf.kernel("d t -> d t")(lambda x: outer.scan(x, over="t")).reference(np.ones((2, 3)))


def test_a_maximum_of_sums_that_wrap_is_refused():
    queue = recurrence(lambda h, x: sf.maximum(h + x, 0), fields=np.int8)
    with pytest.raises(sf.ProofError, match="may wrap"):
        sf.kernel("t -> t")(lambda x: queue.scan(x, over="t")).reference(np.ones(3, np.int8))


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda h, a, x: a * h + x, {}, "cannot take a state and 1 inputs"),
        (lambda h, x: None, {}, "returns nothing"),
        (lambda s, x: (x, *s[:-1]), {}, "more than one length"),
        (lambda s, x: (s[0], s[1], s[1] + x)[: 5 - len(s)], {}, "does not return a state like"),
        (lambda s, x: (s[0], s[1] + x), {"initial": (1, 2, 3)}, "has length 3, but it returns 2"),
        (lambda s, x: s.total + x, {}, "fields=YourNamedTuple"),
        (lambda h, x: max(h, x), {}, "sf.maximum"),
        (lambda h, x: h + x, {"initial": "zero"}, "a str is used"),
    ],
)
def test_a_mistake_in_a_step_is_named(step, options, message):
    with pytest.raises(sf.SpecError, match=message):
        sf.kernel("t -> t")(lambda x: recurrence(step).scan(x, over="t", **options)).reference(np.ones(2))


def test_initial_may_not_vary_along_the_axis():
    total = recurrence(lambda h, x: h + x)
    with pytest.raises(sf.SpecError, match="varies along `t`"):
        sf.kernel("t -> t")(lambda x: total.scan(x, over="t", initial=x)).reference(np.ones(3))


def test_an_operator_that_disagrees_with_its_step_is_not_used(monkeypatch):
    true_form = recurrence_matrices.linear_form
    monkeypatch.setattr(
        recurrence_matrices, "linear_form", lambda *args: {key: -part for key, part in true_form(*args).items()}
    )
    assert recurrence(lambda h, a, x: a * h + x).check().status == "unknown"


def test_a_warm_cache_needs_no_prover():
    script = (
        "import sys, scanfold as sf\n"
        "print(sf.recurrence(lambda h, x: sf.where(h > x, h, x)).check().status, {'sympy', 'z3'} & set(sys.modules))"
    )
    assert recurrence(lambda h, x: sf.where(h > x, h, x)).check().status == "proved"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["proved", "set()"]


@pytest.mark.parametrize("name", [slow(name) for name in ("minGRU", "Kalman filter", "queue", "decay of either sign")])
def test_gradients_match_finite_differences(name):
    torch = pytest.importorskip("torch")
    kernel = LOOPS[name].kernel(initial=1)
    inputs = [torch.tensor(array, requires_grad=True) for array in LOOPS[name].data((1, 6))]
    assert torch.autograd.gradcheck(lambda *tensors: kernel(*tensors, None), inputs)
