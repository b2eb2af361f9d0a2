"""The in-process launch: against a fake driver that hands it to the simulator, and on a GPU where there is one."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from support import fake_calls
from support.backends import assert_close, normal
from support.shipped import gates, looped, normalized, recurrence, softmax_of

import scanfold as sf
from scanfold.runtime import cuda
from scanfold.schedules.cuda_schedules import CudaSchedule


@pytest.fixture(scope="module")
def on_fake_driver():
    """Runs a function of support.fake_calls in a process that has the fake driver."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fake_calls.start) as pool:
        yield lambda name, *args, **kwargs: pool.submit(getattr(fake_calls, name), *args, **kwargs).result()


def test_a_launch_takes_the_tensors_device_and_its_current_stream(on_fake_driver):
    a, b = gates(3, 70)
    for device, stream, start in [(1, 0x5000, 2.0), (0, 0x6000, 3.0), (1, 0, -1.0)]:
        results, events = on_fake_driver("call", "recurrence", (a, b, start), device, stream)
        assert_close(results, looped(a, b, start))
        assert {(event.device, event.stream or 0) for event in events if event.what != "load"} == {(device, stream)}
        assert sum(event.what == "load" for event in events) == bool(stream)


def test_scratch_is_cleared_on_the_stream_before_each_launch(on_fake_driver):
    a, b = gates(1, 40_000)
    schedule = CudaSchedule(threads=128, along=128, items=8, row="chained")
    for _ in range(2):
        results, events = on_fake_driver("call", "recurrence", (a, b, 1.0), 1, 0x7000, repr(schedule))
        assert_close(results, looped(a, b, 1))
        assert [event for event in events if event.what != "load"][:2] == [("clear", 1, 0x7000), ("launch", 1, 0x7000)]


@pytest.mark.parametrize(
    ("shape", "schedule", "needs"),
    [
        ((2, 5000), CudaSchedule(128, 128, 4, "split", blocks=4), lambda code: code.workspaces),
        ((2, 2000), CudaSchedule(128, 128, 4, "held", blocks=4), lambda code: code.kernels[0].cluster > 1),
        ((256, 100), CudaSchedule(256, 1, 4, staged=8), lambda code: code.kernels[0].shared_bytes > 48 * 1024),
    ],
    ids=["workspaces", "clusters", "large shared memory"],
)
def test_a_launch_provides(on_fake_driver, shape, schedule, needs):
    a, b = gates(*shape)
    compiled = recurrence.compile(a, b, 1.0, target="sm_90", schedule=schedule)
    assert needs(cuda.load(compiled.solution).lowered)
    assert_close(on_fake_driver("call", "recurrence", (a, b, 1.0), 1, 0, repr(schedule))[0], looped(a, b, 1))


def test_devices_are_named_and_failures_are_errors(on_fake_driver):
    assert str(on_fake_driver("device_target", "cuda:0")) == "sm_80 (First GPU)"
    assert str(on_fake_driver("device_target", "cuda")) == "sm_90 (Second GPU)"
    with pytest.raises(sf.ArgumentError, match="no cuda:2"):
        on_fake_driver("device_target", "cuda:2")
    arguments = (*gates(3, 70), 1.0)
    with pytest.raises(sf.ArgumentError, match="compiled for sm_90, but cuda:0 is sm_80"):
        on_fake_driver("call", "recurrence", arguments, 0, 0, target="sm_90")
    with pytest.raises(sf.ToolchainError, match="cuLaunchKernel: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        on_fake_driver("call", "recurrence", arguments, 1, 0, failure=701)
    with pytest.raises(sf.ToolchainError, match="INVALID_IMAGE. It is a driver for CUDA 12.*580"):
        on_fake_driver("call", "running_sum", arguments[:1], 1, 0, version=12080)


def test_a_warm_cache_needs_no_compiler(on_fake_driver):
    arguments = "recurrence", (*gates(3, 70), 1.0), 1, 0
    on_fake_driver("call", *arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fake_calls.start, (False,)) as pool:
        pool.submit(fake_calls.call, *arguments).result()
        assert not {"tvm", "sympy", "z3", "cuda.bindings.nvrtc"} & set(pool.submit(fake_calls.imported).result())


def test_without_the_bindings_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(sf.ToolchainError, match=r"scanfold\[cuda\].*sm_90"):
        cuda._driver.__wrapped__()


def on_gpu(*arrays):
    import torch

    return torch, *(torch.from_numpy(array).cuda() for array in arrays)


@pytest.mark.gpu
def test_on_a_gpu_a_call_is_ordered_on_the_current_stream():
    a, b = gates(2, 100_000)
    torch, gate, late = on_gpu(a, b)
    recurrence(gate, late, 1.0)
    data = torch.zeros_like(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        results = recurrence(gate, data.copy_(late), 1.0)
    torch.cuda.synchronize()
    assert_close(results, looped(a, b, 1))


@pytest.mark.gpu
def test_on_a_gpu_a_first_call_can_be_captured_and_replayed():
    a, b = gates(3, 300_000)
    torch, gate, data = on_gpu(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = recurrence(gate, data, 1.0)
    for scale in (2, 4):
        data *= 2
        graph.replay()
        assert_close(results, looped(a, scale * b, 1))


@pytest.mark.gpu
def test_on_a_gpu_threads_with_no_context_share_a_kernel():
    arrays = [normal(8, 1000, seed=seed) for seed in range(32)]
    _, *tensors = on_gpu(*arrays)
    normalized(tensors[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(tuple(pool.map(normalized, tensors)), tuple(map(softmax_of, arrays)))
