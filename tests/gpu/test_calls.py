"""The ordinary call on CUDA tensors, held against torch."""

import pytest
import torch
from support.backends import assert_close
from torch.nn import functional

import scanfold as sf

pytestmark = pytest.mark.gpu
TWINS = {
    "softmax": lambda x: torch.softmax(x, -1),
    "log_softmax": lambda x: torch.log_softmax(x, -1),
    "logsumexp": lambda x: torch.logsumexp(x, -1),
    "cumsum": lambda x: torch.cumsum(x, -1),
    "logcumsumexp": lambda x: torch.logcumsumexp(x, -1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
}


@pytest.mark.parametrize("name", TWINS)
def test_results_and_gradients_match_torch(gpu, name):
    x = gpu.uniform((5, 777)).requires_grad_()
    exact = x.detach().cpu().double().requires_grad_()
    ours, theirs = getattr(sf.ops, name)(x), TWINS[name](exact)
    cotangent = gpu.uniform(ours.shape, -1, 1)
    assert ours.device == x.device
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, x, cotangent), torch.autograd.grad(theirs, exact, cotangent.cpu()), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_on_a_misaligned_view(gpu, dtype):
    x = gpu.uniform((9, 1030), dtype=dtype)[:, 1:-2]
    assert_close(sf.ops.softmax(x), torch.softmax(x.cpu().double(), -1))


def test_masked_parts_meet_without_nan(gpu):
    x = torch.cat([torch.full((5000,), -torch.inf), torch.zeros(2)]).to(gpu.device)
    assert sf.ops.softmax(x).tolist() == [0] * 5000 + [0.5, 0.5]


def test_a_partial_product_that_overflows_does_not_reach_the_result(gpu):
    b = torch.cat([torch.zeros(511), torch.ones(1)]).to(gpu.device)
    assert sf.ops.linear_recurrence(torch.full_like(b, 2), b).tolist() == [0] * 511 + [1]


def test_a_call_follows_the_current_stream_and_replays_in_a_graph(gpu):
    x = gpu.uniform((2, 50001), 0, 1)
    expected = torch.cumsum(x.cpu().double(), -1)
    assert_close(sf.ops.cumsum(x), expected)
    if not gpu.is_real:
        pytest.skip("streams and graphs need a device")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sf.ops.cumsum(x)
    for scale in (2, 4):
        x *= 2
        graph.replay()
        assert_close(result, scale * expected)
