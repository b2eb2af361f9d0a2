"""Compiled backward kernels: on the CPU, in the CUDA simulator, and through `vjp`."""

import numpy as np
import pytest
import torch
from support import gradients, programs
from support.backends import TARGETS, assert_close, listed, normal, slow, varied_schedules
from support.operators import add, affine

import scanfold as sf


def wide(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed)


def cases(length):
    x, y, series = wide(3, length), wide(3, length, seed=1), [wide(2, 3, length, seed=seed) for seed in range(3)]
    state, A, channels = wide(2, 3, 4), -np.exp(wide(3, 4)), [wide(3, seed=seed) for seed in range(2)]
    plain = ("softmax", "log_softmax", "logsumexp", "cumsum", "cumprod", "cummax", "logcumsumexp", "var_mean")
    return {name: {"x": x} for name in plain} | {
        "layer_norm": {"x": x, "weight": wide(length), "bias": wide(length, seed=1)},
        "rms_norm": {"x": x, "weight": wide(length)},
        "cross_entropy": {"logits": x, "labels": np.array([1, -100, 4])},
        "linear_recurrence": {"a": np.tanh(x), "b": y, "initial": channels[0], "reset": y > 1, "return_final": True},
        "ssm": {
            "x": series[0],
            "A": A,
            "B": wide(3, 4, seed=1),
            "C": wide(3, 4, seed=2),
            "D": channels[0],
            "delta": abs(channels[1]),
        },
        "selective_scan": {
            "u": series[0],
            "delta": series[1],
            "A": A,
            "B": wide(2, 4, length),
            "C": wide(2, 4, length, seed=1),
        }
        | {"D": channels[0], "z": series[2], "delta_bias": channels[1], "initial_state": state}
        | {"delta_softplus": True, "return_last_state": True},
        "selective_state_update": {
            "state": state,
            "x": wide(2, 3),
            "dt": abs(wide(2, 3, seed=1)),
            "A": A,
            "B": wide(2, 4),
            "C": wide(2, 4, seed=1),
        },
        "attention": {
            "q": wide(1, 4, 3, 2),
            "k": wide(1, 2, length, 2),
            "v": wide(1, 2, length, 3),
            "causal": True,
            "return_lse": True,
        },
        "merge_attention_states": {"out1": x, "lse1": channels[0], "out2": y, "lse2": channels[1]},
    }


def gradcheck(kernel, arguments):
    """The results are joined, so that one backward is compiled for all."""
    floats = [name for name, x in arguments.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"]

    def function(*tensors):
        given = {name: x.clone() for name, x in zip(floats, tensors, strict=True)}
        results = [*listed(kernel(**arguments | given)), *given.values()]
        return torch.cat([result.flatten() for result in results if result.is_floating_point()])

    torch.manual_seed(0)
    leaves = [torch.tensor(arguments[name], requires_grad=True) for name in floats]
    return torch.autograd.gradcheck(function, leaves, check_undefined_grad=False, fast_mode=True)


def test_every_differentiable_operation_has_a_case():
    assert set(cases(5)) == set(sf.ops.__all__) - {"argmax"}


@pytest.mark.parametrize("name", cases(5))
def test_operations_pass_gradcheck(name):
    assert gradcheck(getattr(sf.ops, name), cases(5)[name])


@pytest.mark.parametrize("seed", [1, *map(slow, [0, *range(2, 100)])])
def test_random_programs_pass_gradcheck(seed):
    program = programs.draw_program(seed)
    print(program.source)
    arrays = programs.draw_arguments(program, seed, dict.fromkeys(program.axes, 3) | {"t": 19})
    assert gradcheck(program.kernel, dict(zip(program.arguments, arrays, strict=True)))


SIMULATED = [(name, sanitize) for name in cases(5) for sanitize in ("address", "thread")]


@pytest.mark.parametrize(("name", "sanitize"), [("selective_scan", None), *(slow(*case) for case in SIMULATED)])
def test_cuda_backwards_are_right_in_the_simulator(name, sanitize):
    kernel, arguments, rng = getattr(sf.ops, name), cases(301)[name], np.random.default_rng(0)
    results = gradients.evaluated(kernel.spec, **arguments)
    cotangents = [gradients.noise_like(rng, result) for result in results if result.dtype.kind == "f"]
    got = kernel.compile(**arguments, target="sm_90", backward=True).simulate(
        *cotangents, **arguments, sanitize=sanitize
    )
    assert_close(got, tuple(gradients.derived(kernel, cotangents, **arguments).values()), 1e-9)


A, B = np.array([2, 3, 0.5, 4], np.float32), np.array([1, -1, 2, 5], np.float32)


def test_vjp_gives_a_gradient_for_each_argument_given():
    h, pull_back = sf.ops.linear_recurrence.vjp(A, B, -1, initial=10.0)
    da, db, none, start = pull_back(np.ones(4, np.float32))
    assert (h.tolist(), da.tolist(), db.tolist()) == ([21, 62, 33, 137], [115, 73.5, 310, 33], [11.5, 3.5, 5, 1])
    assert (da.dtype, none, start) == (np.float32, None, 23)


def test_vjp_is_not_misled_by_arrays_that_change_afterwards():
    x = np.zeros((3, 5))
    y, pull_back = sf.ops.softmax.vjp(x)
    x[:], y[:] = 1, 2
    assert_close(pull_back(np.eye(3, 5))[0], np.eye(3, 5) / 5 - 1 / 25)


def test_vjp_refuses_what_has_no_gradient_and_cotangents_that_do_not_fit():
    with pytest.raises(sf.ArgumentError, match="no gradient"):
        sf.ops.argmax.vjp(A)
    _, pull_back = sf.ops.softmax.vjp(np.zeros((3, 5)))
    with pytest.raises(sf.ArgumentError, match=r"shape \(5,\), but its result has shape \(3, 5\)"):
        pull_back(np.ones(5))
    with pytest.raises(sf.ArgumentError, match="got 2 cotangents"):
        pull_back(np.ones((3, 5)), None)


def test_a_long_scan_has_exact_gradients():
    ones = np.ones(300_000, np.float32)
    da, db = sf.ops.linear_recurrence.vjp(ones, ones)[1]((np.arange(300_000) == 299_999).astype(np.float32))
    np.testing.assert_array_equal([da, db], [np.arange(300_000), ones])


def test_strong_decay_has_finite_gradients():
    b = np.array([1, 2, 3, 4], np.float32)
    da, db = sf.ops.linear_recurrence.vjp(np.full(4, np.exp(-60), np.float32), b)[1](np.ones(4, np.float32))
    assert (da.tolist(), db.tolist()) == ([0, 1, 2, 3], [1, 1, 1, 1])


@pytest.mark.slow
def test_sums_over_channels_have_the_same_bits_on_any_number_of_threads():
    u, B = normal(2, 200, 300), normal(2, 16, 300)
    pull_back, before = sf.ops.selective_scan.vjp(u, abs(u), -abs(normal(200, 16)), B, B)[1], sf.get_num_threads()
    first = pull_back(u)
    try:
        sf.set_num_threads(1)
        assert [x.tobytes() for x in pull_back(u)] == [x.tobytes() for x in first]
    finally:
        sf.set_num_threads(before)


def test_the_backward_that_is_tuned_is_the_one_that_autograd_runs(monkeypatch):
    from scanfold.schedules import records

    looked_up, x = [], torch.zeros(3, 5, dtype=torch.float64, requires_grad=True)
    monkeypatch.setattr(records, "lookup", lambda choices: looked_up.append(choices.program.digest))
    kernel = sf.Kernel(sf.ops.softmax.spec)
    kernel(x).backward(torch.ones_like(x))
    by_autograd = looked_up[-1]
    assert "softmax_backward" in kernel.explain(x, backward=True)
    assert looked_up[-1] == by_autograd and len(looked_up) > 2


@pytest.mark.parametrize(("over", "shape"), [("b", (3, 70_000)), ("b t", (1, 1 << 18)), slow("t", (64, 1000))])
def test_the_peak_of_a_scan_gets_its_gradient_however_the_scan_is_rounded(over, shape):
    kept = {"b": "t", "t": "b", "b t": "()"}[over]
    peak = sf.kernel(f"b t -> {kept}")(lambda x: sf.max(add.scan(x, "t"), over))
    x = torch.from_numpy(normal(*shape))
    x[:, : shape[1] // 2] += 1 + torch.arange(shape[0])[:, None]  # So that no two candidates are near a tie.
    x[:, shape[1] // 2 :] -= 0.5
    jumps = torch.tensor([9.0, 9.0, -9.0]) * (1 + torch.arange(shape[0])[:, None])
    x[:, [0, shape[1] // 2 - 1, shape[1] // 2]] += jumps
    x.requires_grad_()
    expected = x.double().cumsum(1).amax(["bt".index(axis) for axis in over.split()])
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (peak(x), expected)))


def test_a_maximum_that_is_compared_with_a_scan_is_found_again():
    @sf.kernel("b t, b t -> b")
    def at_the_peak(x, v):
        level = add.scan(x, "t")
        return sf.sum(sf.where(level == sf.max(level, "t"), v, 0), "t")

    x, v = torch.from_numpy(normal(70, 600)), torch.ones(70, 600, requires_grad=True)
    expected = torch.nn.functional.one_hot(x.cumsum(1).argmax(1), 600).float()
    for schedule in {schedule.lanes: schedule for schedule in at_the_peak.schedules(x, v)}.values():
        assert torch.equal(
            torch.autograd.grad(at_the_peak.compile(x, v, schedule=schedule)(x, v).sum(), v)[0], expected
        )


@pytest.mark.parametrize(
    ("backend", "most"), [("cpu", 3), ("simulator", 2), slow("cpu", None), slow("simulator", None)]
)
def test_a_cotangent_is_finite_wherever_a_loop_has_it_so(backend, most):
    """A product of a gate and a cotangent may overflow, or be inf times 0, where the loop never forms it."""
    a, cotangent = np.ones((2, 40, 4), np.float32)
    a[0, 2], cotangent[0] = np.inf, [0, 0, 0, 1]
    a[1, 2], cotangent[1] = 1e30, [1, 1, 1e10, -1e10]
    kernel, expected = sf.ops.linear_recurrence, [[np.inf, np.inf, 1, 1], [2, 1, 0, -1e10], *[[4, 3, 2, 1]] * 38]
    for schedule in varied_schedules(backend, kernel, a, a, most=most, backward=True):
        compiled = kernel.compile(a, a, target=TARGETS[backend], schedule=schedule, backward=True)
        gradients = (compiled if backend == "cpu" else compiled.simulate)(cotangent, a, np.ones_like(a))
        np.testing.assert_array_equal(gradients[1], np.float32(expected), repr(schedule))


def test_a_gate_that_is_an_exp_multiplies_its_gradient_last():
    kernel = sf.kernel("t d, t d -> t d")(lambda x, b: affine.scan((sf.exp(x), b), over="t")[1])
    x, b = np.zeros((4, 64), np.float32), np.ones((4, 64), np.float32)
    x[0] = 88
    assert_close(kernel.vjp(x, b)[1](b)[0][:, 0], np.float32([0, 3, 4, 3]))
