"""Derived gradients in the reference loop: against finite differences, torch and known values, and their form."""

import numpy as np
import pytest
import torch
from support import programs
from support.backends import assert_close, normal, slow
from support.gradients import assert_matches_differences, derived, evaluated
from support.operators import add, affine, greatest, matrix, moments, online

import scanfold as sf
from scanfold.backward import backward_call
from scanfold.dsl.ir import Fold, Input, State, is_map, walk


def wide(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed)


def floats(*values):
    return np.array(values, np.float64)


@pytest.mark.parametrize("seed", [*range(60), *map(slow, range(60, 1000))])
def test_random_programs_match_finite_differences(seed):
    program = programs.draw_program(seed)
    print(program.source)
    args = programs.draw_arguments(program, seed, programs.draw_sizes(program, seed, 100), layouts=seed % 2)
    used = None if seed % 5 else [seed % len(evaluated(program.kernel.spec, *args))]
    assert_matches_differences(program.kernel, *args, saving=seed % 3 > 0, used=used)


REAL = ["exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "abs"]


@pytest.mark.parametrize("name", [*REAL, "softplus", "silu"])
def test_each_function_has_its_slope(name):
    kernel = sf.kernel("n -> n")(lambda x: getattr(sf, name)(x))
    assert_matches_differences(kernel, 0.1 + abs(wide(5)))
    if name in REAL:
        assert_matches_differences(kernel, normal(5, dtype=np.complex128))


def test_arithmetic_has_its_slopes():
    kernel = sf.kernel("n, n -> n")(lambda x, y: x**y + x % y - y // x + sf.minimum(x, y) / y + x * (1 / y) - x**3)
    assert_matches_differences(kernel, 0.5 + abs(wide(5)), 0.5 + abs(wide(5, seed=1)))


def test_complex_gradients_follow_torch():
    z, w, cotangent = (normal(4, dtype=np.complex128, seed=seed) for seed in range(3))
    got = derived(sf.kernel("n, n -> n")(lambda z, w: sf.exp(z) * sf.conj(w)), [cotangent], z, w)
    leaves = [torch.tensor(x, requires_grad=True) for x in (z, w)]
    expected = torch.autograd.grad(leaves[0].exp() * leaves[1].conj(), leaves, torch.tensor(cotangent))
    assert_close(tuple(got.values()), tuple(x.resolve_conj() for x in expected))


@pytest.mark.parametrize(
    "shapes", [((2, 1, 5), (3, 5), ()), ((1,), (2, 3, 5), (3,)), ((2, 3, 5), (5,), (2, 1))], ids=str
)
def test_a_gradient_has_the_shape_of_its_broadcast_argument(shapes):
    a, b, initial = (wide(*shape) for shape in shapes)
    assert_matches_differences(sf.ops.linear_recurrence, a, b, initial=initial, return_final=True)


A, B = floats(2, 3, 0.5, 4), floats(1, -1, 2, 5)


def test_coupled_fields():
    found = derived(sf.ops.linear_recurrence, [floats(1, 0, -2, 3)], A, B)
    assert (found["a"].tolist(), found["b"].tolist()) == ([0, 5, 20, 9], [16, 5, 10, 3])


def test_the_initial_state():
    assert derived(sf.ops.linear_recurrence, [np.ones(4)], A, B, initial=np.array(10.0))["initial"] == 23


def test_zero_gates_and_factors():
    assert_matches_differences(sf.ops.linear_recurrence, floats(0, 3, 0, 0), B)
    assert derived(sf.ops.cumprod, [np.ones(4)], floats(2, 0, 3, 0))["x"].tolist() == [1, 8, 0, 0]
    product = sf.kernel("n -> ()")(lambda x: sf.prod(x, over="n"))
    assert derived(product, [1.0], floats(2, 0, 3))["x"].tolist() == [0, 6, 0]


def test_no_nan_crosses_a_reset_in_either_direction():
    reset, nan = np.array([False, False, True, False]), np.nan
    later = derived(sf.ops.linear_recurrence, [floats(0, 0, 1, 1)], np.ones(4), floats(1, nan, 3, 4), reset=reset)
    assert (later["a"][2:].tolist(), later["b"].tolist()) == ([0, 3], [0, 0, 2, 1])
    earlier = derived(sf.ops.linear_recurrence, [floats(1, 1, nan, nan)], floats(1, 1, nan, 1), B, reset=reset)
    assert earlier["b"][:2].tolist() == [2, 1]


def test_a_branch_that_is_not_selected_adds_no_nan():
    kernel = sf.kernel("n -> n")(
        lambda x: sf.where(x > 0, x * sf.log(x) + sf.sqrt(x), 2 * x) + sf.maximum(sf.log(x * x), 1)
    )
    assert derived(kernel, [np.ones(3)], floats(-1, 0, 1))["x"].tolist() == [2, 2, 1.5]


def test_masked_elements_get_nothing():
    x = floats(-np.inf, -np.inf, 0, 0)
    assert derived(sf.ops.logcumsumexp, [floats(0, 0, 1, 1)], x)["x"].tolist() == [0, 0, 1.5, 0.5]
    assert derived(sf.ops.logsumexp, [1.0], x)["x"].tolist() == [0, 0, 0.5, 0.5]
    assert derived(sf.ops.softmax, [floats(5, 5, 1, 0)], x)["x"].tolist() == [0, 0, 0.25, -0.25]


def test_masked_keys_rows_and_labels_get_nothing_even_from_nan():
    q, k, v = wide(1, 1, 2, 3), wide(1, 1, 4, 3), wide(1, 1, 4, 2)
    mask, cotangent = np.array([[True, True, True, False], [False] * 4]), wide(1, 1, 2, 2)
    clean = derived(sf.ops.attention, [cotangent[:, :, :1]], q[:, :, :1], k[:, :, :3], v[:, :, :3])
    k[:, :, 3], v[:, :, 3] = np.nan, np.nan
    for name, gradient in derived(sf.ops.attention, [cotangent], q, k, v, mask).items():
        assert_close(gradient, np.pad(clean[name], [(0, 0), (0, 0), (0, 1), (0, 0)]))
    assert not derived(sf.ops.cross_entropy, [np.ones(1)], np.full((1, 3), np.nan), np.array([-100]))["logits"].any()


def test_ties_share_as_in_torch():
    x = floats([1, 7, 7], [7, 0, 0])
    top = sf.kernel("h w -> ()")(lambda x: sf.max(x, over="h w"))
    assert derived(top, [3.0], x)["x"].tolist() == [[0, 1, 1], [1, 0, 0]]
    from_initial = sf.kernel("n, () -> ()")(lambda x, start: greatest.reduce(x, over="n", initial=start))
    found = derived(from_initial, [3.0], x[0], np.array(7.0))
    assert (found["x"].tolist(), found["start"]) == ([0, 1, 1], 1)
    bent = sf.kernel("h w -> ()")(lambda x: sf.max(sf.exp(x - 7), over="h w"))
    assert derived(bent, [3.0], x)["x"].tolist() == [[0, 1, 1], [1, 0, 0]]
    assert derived(sf.ops.cummax, [np.ones(3), None], x[0])["x"].tolist() == [1, 1, 1]


@sf.operator(identity=(-sf.inf, 0))
def count_of_greatest(left, right):
    (m1, c1), (m2, c2) = left, right
    return sf.maximum(m1, m2), sf.where(m1 > m2, c1, sf.where(m1 < m2, c2, c1 + c2))


@sf.operator(identity=(-sf.inf, 0))
def branching(left, right):
    (m1, d1), (m2, d2) = left, right
    return sf.maximum(m1, m2), sf.where(m1 > m2, d1 + d2 * sf.exp(m2 - m1), d1 * sf.exp(m1 - m2) + d2)


@pytest.mark.parametrize("operator", [online, count_of_greatest, branching], ids=lambda operator: operator.__name__)
def test_a_leader_that_is_used_by_itself_keeps_its_gradient(operator):
    @sf.kernel("b n, b n, b, b -> b n, b n, b, b")
    def kernel(x, w, m, d):
        along, final = operator.scan((x, w), over="n", initial=(m, d), return_final=True)
        whole = operator.reduce((w, x), over="n", initial=(m, d))
        return along[0] * along[1], along[1], final[0] + final[1], whole[0] * whole[1]

    assert_matches_differences(kernel, wide(3, 5), wide(3, 5, seed=1), wide(3), wide(3, seed=1))


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"exclusive": True}], ids=str)
def test_matrices_and_moments(options):
    @sf.kernel("t, t, t, t -> t, t")
    def kernel(a, b, c, d):
        product, spread = matrix.scan((a, b, c, d), over="t", **options), moments.scan((1, a, 0), over="t", **options)
        return product[0] * product[3] + product[1], spread[1] * spread[2]

    assert_matches_differences(kernel, *(wide(6, seed=seed) for seed in range(4)))


def kalman(state, y, q):
    mean, variance = state
    gain = (variance + q * q) / (variance + q * q + 1)
    return mean + gain * (y - mean), (1 - gain) * (variance + q * q)


@pytest.mark.parametrize(
    ("step", "fields"),
    [
        (kalman, 2),
        (lambda h, x, a: (a * h[0] + 0.3 * h[1] + x, h[0]), 2),
        (lambda h, x, a: sf.maximum(h + a, x), 1),
        (lambda h, x, a: sf.minimum(sf.maximum(sf.sigmoid(a) * h + x, -1), 1), 1),
    ],
    ids=["fractional", "second order", "max-plus", "clamped"],
)
def test_derived_recurrences_have_gradients(step, fields):
    recurrence = sf.recurrence(step)

    @sf.kernel("b t, b t, b -> b t")
    def kernel(x, a, start):
        states = recurrence.scan(x, a, over="t", initial=(start, start * start) if fields == 2 else start)
        return states[0] * states[1] if fields == 2 else states

    assert_matches_differences(kernel, wide(2, 9), wide(2, 9, seed=1), wide(2))


def test_a_sum_over_an_empty_axis_gives_zeros():
    kernel = sf.kernel("b n, n -> ()")(lambda x, w: sf.sum(x * w, over="b n") / sf.size("b"))
    assert derived(kernel, [1.0], wide(0, 3), wide(3))["w"].tolist() == [0, 0, 0]


def backward_nodes(kernel, *shapes, **options):
    spec, values = backward_call(kernel.spec, kernel.spec.gather([sf.like(shape) for shape in shapes], options))
    return list(walk(store.value for store in spec.problem(values).program.stores))


def counted(nodes):
    """The exps, the scans, the reductions, and the arrays as large as any that are read."""
    scans = {node.fold for node in nodes if isinstance(node, State) and node.view != "final"}
    arrays = [len(node.axes) for node in nodes if isinstance(node, Input)]
    folds = sum(isinstance(node, Fold) for node in nodes)
    return sum(is_map(node, "exp") for node in nodes), len(scans), folds - len(scans), arrays.count(max(arrays))


def test_a_users_softmax_gets_the_backward_that_one_writes_by_hand():
    @sf.kernel("... n -> ... n")
    def softmax(x):
        m, d = online.reduce((x, 1), over="n")
        return sf.exp(x - m) / d

    nodes = backward_nodes(softmax, (4, 5))
    assert counted(nodes) == (0, 0, 1, 2)
    assert sorted(node.primitive for node in nodes if hasattr(node, "primitive")) == ["mul", "mul", "sub"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("softmax", (0, 0, 1, 2)), ("log_softmax", (1, 0, 1, 2)), ("logsumexp", (1, 0, 0, 1)), ("cumsum", (0, 1, 0, 1))],
)
def test_backwards_do_no_needless_work(name, expected):
    assert counted(backward_nodes(getattr(sf.ops, name), (4, 5))) == expected


def test_the_selective_scan_has_one_exp_and_two_scans():
    series, matrices = (2, 3, 5), (2, 4, 5)
    assert counted(backward_nodes(sf.ops.selective_scan, series, series, (3, 4), matrices, matrices))[:2] == (1, 2)


def test_fields_that_do_not_feed_each_other_get_no_matrix():
    kernel = sf.kernel("t, t -> t, t")(lambda a, b: affine.scan((a, add.scan(b, over="t")), over="t"))
    assert max(len(node.elements) for node in backward_nodes(kernel, 5, 5) if isinstance(node, Fold)) == 2
