"""Sharded kernels on 2 and 3 gloo ranks, against the whole kernel's reference and its gradients."""

import numpy as np
import pytest
from support import gradients, programs, ranks, shards
from support.backends import assert_close, listed, normal, slow

import scanfold as sf


@pytest.fixture(scope="module")
def run():
    with ranks.started(3) as function:
        yield function


def wide(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed)


def check(run, name, over, lengths, arrays, options=None, compiled=False, backward=True):
    """Every rank has a cotangent of its own for a whole result; they add, and so do the shares of a gradient."""
    kernel, options, rng = shards.kernel_named(name), options or {}, np.random.default_rng(1)
    problem = kernel.spec.problem(kernel.spec.gather((), arrays | options))
    along = {
        key: next((at for at, axes in enumerate(pattern) if over in axes), None)
        for key, pattern in problem.binding.dimensions.items()
    }
    along |= {key: None for key, x in arrays.items() if along[key] is not None and x.shape[along[key]] != sum(lengths)}
    results = [along[f"result.{position}"] for position in problem.results]
    expected, everyone = listed(kernel.reference(**arrays, **options)), range(len(lengths))

    def joined(parts, dimension):
        return sum(parts) if dimension is None else np.concatenate(parts, dimension)

    slices = [{key: shards.cut(x, along[key], lengths, rank) for key, x in arrays.items()} for rank in everyone]
    wanted = [[shards.cut(y, at, lengths, rank) for y, at in zip(expected, results, strict=True)] for rank in everyone]
    cotangents = [[gradients.noise_like(rng, y) if y.dtype.kind in "fc" else None for y in ys] for ys in wanted]
    found = run(
        len(lengths), shards.run_sharded, name, over, slices, cotangents if backward else None, options, compiled
    )
    for (got, _, _), ys in zip(found, wanted, strict=True):
        assert_close(tuple(got), tuple(ys))
    if backward:
        whole = [
            None if parts[0] is None else joined(parts, at) for at, *parts in zip(results, *cotangents, strict=True)
        ]
        for key, gradient in gradients.derived(kernel, whole, **arrays, **options).items():
            got = joined([grads[key] for _, grads, _ in found], along[key])
            np.testing.assert_allclose(got, gradient, rtol=1e-8, atol=1e-10, equal_nan=False, err_msg=key)
    return found[0][2]


def mamba(length):
    series = {name: wide(2, 3, length, seed=seed) for seed, name in enumerate(("u", "delta", "z"))}
    matrices = {"A": -np.exp(wide(3, 4)), "B": wide(2, 4, length), "C": wide(2, 4, length, seed=1), "D": wide(3)}
    return series | matrices | {"initial_state": wide(2, 3, 4)}


MAMBA = {"delta_softplus": True, "return_last_state": True}
SPLITS = [(4, 5), (3, 0, 6), (0, 8, 1), (1, 8, 0)]
X, Y = wide(2, 9), wide(2, 9, seed=1)
RESETS = wide(2, 9, seed=2) > 1
CASES = {
    "softmax": ("softmax", "n", {"x": X}, {}),
    "first axis": ("logcumsumexp", "n", {"x": wide(9, 2)}, {"axis": 0}),
    "indices": ("cummax", "n", {"x": X}, {}),
    "sizes": ("var_mean", "n", {"x": X}, {}),
    "sliced weights": ("layer_norm", "n", {"x": X, "weight": wide(9), "bias": wide(9, seed=1)}, {}),
    "vocabulary": ("cross_entropy", "n", {"logits": wide(3, 9), "labels": np.array([0, -100, 8])}, {}),
    "broadcast gate": ("linear_recurrence", "t", {"a": wide(2, 1), "b": X}, {}),
    "part of the batch": ("linear_recurrence", "t", {"a": X, "b": wide(3, 2, 9), "initial": wide(2)}, {}),
    "complex": ("linear_recurrence", "t", {"a": X + 1j * Y, "b": Y}, {}),
    "reverse, with resets": (
        "linear_recurrence",
        "t",
        {"a": X, "b": Y, "initial": wide(2), "reset": RESETS},
        {"reverse": True, "return_final": True},
    ),
    "selective scan": ("selective_scan", "t", mamba(9), MAMBA),
    "keys": (
        "attention",
        "k",
        {"q": wide(1, 4, 5, 3), "k": wide(1, 2, 9, 3), "v": wide(1, 2, 9, 2)},
        {"causal": True, "return_lse": True},
    ),
    "queries": (
        "attention",
        "q",
        {"q": wide(1, 2, 9, 3), "k": wide(1, 2, 4, 3), "v": wide(1, 2, 4, 2)},
        {"causal": True},
    ),
}


@pytest.mark.parametrize("lengths", SPLITS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_the_whole(run, case, lengths):
    name, over, arrays, options = CASES[case]
    check(run, name, over, lengths, arrays, options)


@pytest.mark.parametrize("case", [case if case == "vocabulary" else slow(case) for case in CASES])
def test_compiled_stages_agree_too(run, case):
    name, over, arrays, options = CASES[case]
    check(run, name, over, (4, 5), arrays, options, compiled=True)


@pytest.mark.parametrize("seed", [0, 1, 5, *map(slow, [2, 3, 4, *range(6, 120)])])
def test_random_programs(run, seed):
    program, lengths = programs.draw_program(seed), SPLITS[seed % len(SPLITS)]
    arrays = programs.draw_arguments(program, seed, dict.fromkeys(program.axes, 2) | {"t": 9})
    print(program.source)
    check(run, seed, "t", lengths, dict(zip(program.arguments, arrays, strict=True)))


def test_an_operation_with_no_result_for_nothing_takes_an_empty_slice(run):
    check(run, "argmax", "n", (3, 0, 6), {"x": X}, backward=False)


def test_a_slice_that_is_all_masked_adds_nothing(run):
    check(run, "softmax", "n", (4, 5), {"x": np.where(np.arange(9) < 4, -np.inf, X)})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [([1e200] * 9, [0] * 8 + [1]), ([1, 1, 1, 1e-200, 1e-200, 1, 1e200, 1e100, 1], [1e200] + [0] * 8)],
    ids=["overflow", "underflow"],
)
def test_a_product_out_of_range_that_the_loop_never_has_is_not_used(run, a, b, reverse):
    arrays = {
        "a": np.array(a, float)[:: -1 if reverse else 1].copy(),
        "b": np.array(b, float)[:: -1 if reverse else 1].copy(),
    }
    check(run, "linear_recurrence", "t", (3, 3, 3), arrays, {"reverse": reverse, "return_final": True}, backward=False)


def test_a_compiled_slice_keeps_a_state_that_only_a_later_slice_makes_grow(run):
    arrays = {"a": np.array([1, 1e-200, 1e-200, 1e200, 1e100]), "b": np.array([1e200, 0, 0, 0, 0])}
    slices = [{key: shards.cut(x, 0, (1, 2, 2), rank) for key, x in arrays.items()} for rank in range(3)]
    found = run(3, shards.run_sharded, "linear_recurrence", "t", slices, None, {}, True)
    np.testing.assert_allclose(found[2][0][0], [1, 1e100])


def test_a_sum_that_overflows_only_within_a_slice_is_not_used(run):
    check(run, "cumsum", "n", (1, 2, 1), {"x": np.array([-1.5e308, 1.5e308, 1.5e308, -1e308])}, backward=False)


def test_traffic_does_not_depend_on_the_length(run):
    short, long = (check(run, "selective_scan", "t", (n, n), mamba(2 * n), MAMBA) for n in (2, 30))
    assert 0 < short == long


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_the_examples_agree_with_the_whole(run, compiled):
    assert np.max(run(3, shards.example_errors, compiled)) < 1e-10


def test_the_manual_continues_its_scan_from_rank_to_rank(run):
    expected = [4 * 0.01 * np.expm1(-rank) / np.expm1(-0.01) for rank in (1, 2, 3)]
    assert run(3, shards.manual_result) == pytest.approx(expected, rel=1e-5)


def test_numpy_arrays_and_out_work(run):
    found = run(2, shards.on_numpy_and_into_out)
    assert [(type(y), y.tolist(), out) for y, out in found] == [
        (np.ndarray, [1, 2], [1, 2]),
        (np.ndarray, [3, 4], [3, 4]),
    ]


def test_ranks_that_disagree_on_a_shape_all_get_an_error(run):
    for message in run(3, shards.refusal, "cumsum", "n", [[(2, 5)], [(2, 1)], [(3, 5)]]):
        assert "rank 0: cumsum(x: float64[2, n], axis=-1)" in message
        assert "rank 2: cumsum(x: float64[3, n], axis=-1)" in message


def test_a_mistake_on_one_rank_is_an_error_on_all(run):
    for message in run(2, shards.refusal, "linear_recurrence", "t", [[(5,), (5,)], [(5,), (4,)]]):
        assert "`b` has shape (4,)" in message


def test_an_unknown_axis_is_refused(run):
    assert all("Its axes are: n" in message for message in run(2, shards.refusal, "cumsum", "t", [[(5,)]] * 2))


def test_a_second_derivative_is_refused(run):
    assert all("second derivative" in message for message in run(2, shards.refusal, "cumprod", "n", [[(2,)]] * 2, True))


def test_a_call_without_a_process_group_says_how_to_start_one():
    with pytest.raises(sf.ArgumentError, match="torchrun"):
        sf.ops.cumsum.sharded("n")(X)
