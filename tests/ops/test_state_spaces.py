"""State-space operations, against plain loops and SciPy."""

import itertools

import numpy as np
import pytest
import scipy.signal
import torch
from support.backends import assert_close, everywhere, in_the_reference, normal, on_the_cpu, run, slow
from support.loops import selective_scan_loop

import scanfold as sf


def mamba_inputs(length=70, channels=12, state=16, batch=2):
    """All of a Mamba layer's arguments."""
    series = {name: normal(batch, channels, length, seed=at) for at, name in enumerate(["u", "delta", "z"])}
    matrices = {"A": -np.exp(normal(channels, state)), "B": normal(batch, state, length, seed=3)}
    matrices["C"] = normal(batch, state, length, seed=4)
    return (
        series | matrices | {"D": normal(channels), "delta_bias": normal(channels, seed=1) - 2, "delta_softplus": True}
    )


def assert_scans_as_the_loop(backend, inputs):
    assert_close(run(backend, sf.ops.selective_scan, **inputs, return_last_state=True), selective_scan_loop(**inputs))


@everywhere
def test_a_mamba_layer(backend):
    for length in (70, 65, 128):
        assert_scans_as_the_loop(backend, mamba_inputs(length))


@on_the_cpu
@pytest.mark.parametrize("state", [slow(1), 3, slow(64), 300, slow(700)])
def test_any_state_size(backend, state):
    assert_scans_as_the_loop(backend, mamba_inputs(state=state))


@in_the_reference
@pytest.mark.parametrize(
    ("length", "channels", "batch"), [(0, 12, 2), (1, 12, 2), (3000, 1, 1), (9, 131, 3), (9, 4, 0)]
)
def test_any_size(backend, length, channels, batch):
    assert_scans_as_the_loop(backend, mamba_inputs(length, channels, batch=batch))


FORMS = {"constant": (12, 4), "per step": (2, 4, 70), "one group": (2, 1, 4, 70), "groups": (2, 3, 4, 70)}


@in_the_reference
@pytest.mark.parametrize(("b_form", "c_form"), list(itertools.product(FORMS, repeat=2)))
def test_each_form_of_b_and_c(backend, b_form, c_form):
    forms = {"B": normal(*FORMS[b_form]), "C": normal(*FORMS[c_form], seed=1)}
    assert_scans_as_the_loop(backend, mamba_inputs(state=4) | forms)


@in_the_reference
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_complex_a(backend, form, interleaved):
    inputs = mamba_inputs(state=4)
    inputs["A"] = inputs["A"] + 3j * normal(12, 4, seed=1)
    for seed, name in enumerate("BC"):
        matrix = normal(*FORMS[form], dtype=np.complex64, seed=seed)
        inputs[name] = matrix.view(np.float32) if interleaved and form != "constant" else matrix
    assert_scans_as_the_loop(backend, inputs)


@on_the_cpu
def test_packed_sequences_from_an_initial_state_with_time_in_the_middle(backend):
    inputs = mamba_inputs() | {"initial_state": normal(2, 12, 16), "reset": normal(2, 70) > 1.5}
    inputs |= {name: inputs[name].swapaxes(1, 2).copy().swapaxes(1, 2) for name in ("u", "delta", "z", "B", "C")}
    inputs["u"][0, :, 10], inputs["reset"][0, 12] = np.nan, True
    assert_scans_as_the_loop(backend, inputs)


@in_the_reference
def test_only_the_required_arguments(backend):
    inputs = mamba_inputs()
    required = inputs["u"], abs(inputs["delta"]), inputs["A"], inputs["B"], inputs["C"]
    assert_close(run(backend, sf.ops.selective_scan, *required), selective_scan_loop(*required)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_half_precision_activations_give_a_float32_state(dtype):
    inputs = {name: torch.tensor(item) for name, item in mamba_inputs().items() if name != "delta_softplus"}
    inputs |= {name: inputs[name].to(dtype) for name in ("u", "delta", "z", "B", "C")}
    y, last = sf.ops.selective_scan(**inputs, delta_softplus=True, return_last_state=True)
    assert (y.dtype, last.dtype) == (dtype, torch.float32)
    exact = {name: item.double().numpy() for name, item in inputs.items()}
    assert_close((y, last), selective_scan_loop(**exact, delta_softplus=True))


def decode(backend, state, inputs, heads=None):
    """One token at a time; with `heads`, the channels are given as (head, channel)."""

    def split(array, at):
        return array if heads is None else array.reshape(*array.shape[:at], heads, -1, *array.shape[at + 1 :])

    A, D, bias = (split(inputs[name], 0) for name in ("A", "D", "delta_bias"))
    outputs = []
    for t in range(inputs["u"].shape[-1]):
        x, dt, z = (split(inputs[name][..., t], 1) for name in ("u", "delta", "z"))
        B, C = inputs["B"][..., t], inputs["C"][..., t]
        y = run(backend, sf.ops.selective_state_update, split(state, 1), x, dt, A, B, C, D, z, bias, True)
        outputs.append(y.reshape(state.shape[:2]))
    return np.stack(outputs, -1)


@pytest.mark.parametrize("backend", ["cpu", slow("simulator")])
@pytest.mark.parametrize(("heads", "groups"), [(None, None), (6, 3), slow(6, None), slow(None, 3)])
def test_decoding_continues_a_scan_in_place(backend, heads, groups):
    inputs, state = mamba_inputs(20), normal(2, 12, 16)
    if groups:
        inputs |= {"B": normal(2, groups, 16, 20), "C": normal(2, groups, 16, 20, seed=1)}
    expected = selective_scan_loop(**inputs, initial_state=state)
    assert_close((decode(backend, state, inputs, heads), state), expected)


def test_a_real_state_cannot_take_a_complex_step():
    with pytest.raises(sf.ArgumentError, match="`state` is float32, which cannot hold"):
        sf.ops.selective_state_update(normal(2, 3, 4), *[normal(2, 3)] * 2, 1j * normal(3, 4), *[normal(2, 4)] * 2)


def by_scipy(x, A, B, C, D, delta, start):
    """The held system, whose output here is read after each step."""
    held_a, held_b, *_ = scipy.signal.cont2discrete((np.diag(A), B[:, None], C[None], [[D]]), delta, "zoh")
    system = held_a, held_b, C[None] @ held_a, C[None] @ held_b + D, delta
    _, y, states = scipy.signal.dlsim(system, np.append(x, 0), x0=start)
    return y[:-1, 0], states[-1]


@on_the_cpu
def test_ssm_is_the_zero_order_hold_of_its_system(backend):
    x, A, B, C = normal(2, 3, 200), -np.exp(normal(3, 8)), normal(3, 8, seed=1), normal(3, 8, seed=2)
    D, delta, start = normal(3), np.array([0.01, 0.1, 1], np.float32), normal(2, 3, 8)
    A[:, 0], A[:, 1] = 0, -1e-4
    y, last = run(backend, sf.ops.ssm, x, A, B, C, D, delta, start, True)
    for b, d in itertools.product(range(2), range(3)):
        system = (array[d].astype(float) for array in (A, B, C, D, delta))
        assert_close((y[b, d], last[b, d]), by_scipy(x[b, d], *system, start[b, d]))


@in_the_reference
def test_ssm_of_one_channel_takes_plain_numbers(backend):
    x, A, B, C = normal(50, dtype=float), -np.arange(1.0, 4), np.ones(3), normal(3, dtype=float)
    assert_close(run(backend, sf.ops.ssm, x, A, B, C, 0.5, 0.1), by_scipy(x, A, B, C, 0.5, 0.1, np.zeros(3))[0])


@in_the_reference
def test_ssm_with_complex_a_is_complex(backend):
    pole, times = -0.3 + 2j, 0.1 * np.arange(1, 41)
    step_response = run(backend, sf.ops.ssm, np.ones(40), [pole], [1.0], [1.0], None, 0.1)
    assert_close(step_response, np.expm1(pole * times) / pole)
