"""A compiled kernel: its source, its schedule as text, and running it on the simulator."""

import numpy as np
import pytest
import torch
from support.backends import assert_close, normal
from support.shipped import gates, looped, normalized, recurrence, running_sum, softmax_of

import scanfold as sf
from scanfold.codegen.simulator.running import Simulation, SimulationError


@pytest.fixture(scope="module")
def summing():
    return running_sum.compile(sf.like((3, 300)), target="sm_90")


def simulate_edited(compiled, x, old, new, sanitize=None):
    module, problem, y = compiled.module_for(compiled.problem), compiled.problem, np.empty_like(x)
    assert old in module.source
    simulation = Simulation(module.interface, module.source.replace(old, new), "sm_90", sanitize)
    simulation(problem.sizes, problem.strides, [x.ctypes.data, y.ctypes.data])
    return y


@pytest.mark.parametrize("shape", [(3, 300), (2, 1), (5, 33), (2, 9001), (0, 7), (4, 0)])
def test_it_simulates_lengths_that_it_was_not_compiled_with(summing, shape):
    x = normal(*shape)
    assert_close(summing.simulate(x), x.cumsum(-1, float))


def test_it_simulates_any_strides_and_dtypes(summing):
    x = normal(6, 302)
    for view in (x[::-2, 1:301], np.broadcast_to(x[0, :300], (3, 300)), x[:3, 299::-1], x[:3, :300].astype(np.float16)):
        got = summing.simulate(view, sanitize="address" if view.strides[0] < 0 else None)
        assert got.dtype == view.dtype
        assert_close(got, view.cumsum(-1, float))


def test_it_writes_out_and_nothing_between_its_elements(summing):
    x, wide = normal(3, 300), np.full((3, 310), 7, np.float32)
    summing.simulate(x, out=wide[:, 5:305])
    assert_close(wide[:, 5:305], x.cumsum(-1, float))
    assert (wide[:, :5] == 7).all() and (wide[:, 305:] == 7).all()
    expected = x.cumsum(-1, float)
    assert summing.simulate(x, out=x) is x
    assert_close(x, expected)


def test_numbers_and_several_results_pass_through_the_launcher():
    a, b = gates(3, 70)
    assert_close(recurrence.compile(a, b, 2.5, target="sm_80").simulate(a, b, -4.0), looped(a, b, -4))


def test_tensors_come_back_as_tensors_with_their_gradients(summing):
    x = torch.from_numpy(normal(3, 300)).requires_grad_()
    y = summing.simulate(x)
    assert_close(y, x.cumsum(-1))
    assert_close(torch.autograd.grad(y.sum(), x)[0], np.broadcast_to(np.arange(300.0, 0, -1), (3, 300)))


def test_a_call_keeps_the_gradient():
    x = torch.from_numpy(normal(3, 300)).requires_grad_()
    running_sum.compile(x)(x).sum().backward()
    assert_close(x.grad, np.broadcast_to(np.arange(300.0, 0, -1), (3, 300)))


def test_constants_are_remembered_unless_given_again():
    x = normal(3, 300)
    compiled = running_sum.compile(x, reverse=True)
    assert_close(compiled(x), x[:, ::-1].cumsum(-1, float)[:, ::-1])
    assert_close(compiled(x, reverse=False), x.cumsum(-1, float))


def test_a_schedule_can_be_given_as_text():
    x = normal(2, 3000)
    schedule = normalized.schedules(x, target="sm_90")[3]
    compiled = normalized.compile(x, target="sm_90", schedule=f" {schedule!r} ")
    assert compiled.schedule == schedule and repr(schedule) in compiled.source
    assert_close(compiled.simulate(x), softmax_of(x))
    with pytest.raises(sf.ArgumentError):
        normalized.compile(x, target="sm_90", schedule="__import__('os').getpid()")


def test_a_barrier_taken_out_of_a_generated_kernel_is_caught():
    x = normal(2, 3000)
    compiled = normalized.compile(x, target="sm_90", schedule="CudaSchedule(threads=128, along=128, items=8)")
    with pytest.raises(SimulationError, match=r"data race: .* normalized\.cu:(\d+)[\s\S]*\n +\1  .*shared"):
        simulate_edited(compiled, x, "__syncthreads();", "", "thread")


def test_an_off_by_one_in_a_generated_module_is_caught(summing):
    edit = "(const float*)(arrays.x)", "(const float*)(arrays.x + 1)"
    with pytest.raises(SimulationError, match="AddressSanitizer"):
        simulate_edited(summing, normal(3, 300), *edit, "address")
    with pytest.raises(SimulationError, match="wrote outside its results, at element 900 of `out`"):
        simulate_edited(summing, normal(3, 300), "(arrays.out)", "(arrays.out + 1)")


def test_a_result_that_is_never_written_is_nan(summing):
    assert np.isnan(simulate_edited(summing, normal(3, 300), "if (!live ||", "if (true ||")).all()


def test_mistakes_name_their_fix(summing, tmp_path):
    x = normal(3, 300)
    on_cpu = running_sum.compile(x, target="cpu")
    assert "define " in on_cpu.source
    for mistake, message in [
        (lambda: on_cpu.emit(tmp_path), '"sm_90"'),
        (lambda: on_cpu.simulate(x), '"sm_90"'),
        (lambda: summing(x), "simulate"),
        (lambda: summing.simulate(sf.like((3, 300))), "real arrays"),
        (lambda: summing.simulate(x, sanitize="memory"), '"address" or "thread"'),
        (lambda: summing.simulate(x, seed=0.5), "integer"),
    ]:
        with pytest.raises(sf.ArgumentError, match=message):
            mistake()


def test_without_gpp_the_simulator_says_what_to_install(summing, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("scanfold.codegen.simulator.building._version", lambda: "another")
    with pytest.raises(sf.ToolchainError, match=r"needs g\+\+"):
        summing.simulate(normal(3, 300))
