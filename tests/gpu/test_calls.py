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


@pytest.mark.parametrize("length", [5, 133])
def test_a_selective_scan_stops_at_the_end_of_a_ragged_tile(gpu, length):
    """With a bias, a step past the end would change the last state, and through it every gradient."""
    series, per_step, options = (8, 512, length), (8, 16, length), {"delta_softplus": True, "return_last_state": True}
    inputs = [gpu.uniform(series), gpu.uniform(series, -3, 0), gpu.uniform((512, 16), -2, 0), gpu.uniform(per_step)]
    inputs = [item.requires_grad_() for item in (*inputs, gpu.uniform(per_step, -1, 1), gpu.uniform((512,)))]
    exact = [item.detach().cpu().double().requires_grad_() for item in inputs]
    ours = sf.ops.selective_scan(*inputs[:5], delta_bias=inputs[5], **options)
    (u, delta, A, B, C, bias), h, outputs = exact, 0, []
    for t, step in enumerate(functional.softplus(delta + bias[:, None]).unbind(-1)):
        h = torch.exp(step[..., None] * A) * h + (step * u[..., t])[..., None] * B[:, None, :, t]
        outputs.append((h * C[:, None, :, t]).sum(-1))
    theirs = torch.stack(outputs, -1), h
    assert_close(ours, theirs)
    gradients = (torch.autograd.grad(y.sum() + last.sum(), on) for (y, last), on in ((ours, inputs), (theirs, exact)))
    assert_close(*gradients, 1e-4)


def test_a_test_of_a_clamped_integer_survives_the_compiler(gpu):
    @sf.kernel("n -> n")
    def saturated(x):
        clamped = sf.maximum(sf.minimum(x, 8), 0)
        return sf.where(clamped == 8, 100, clamped)

    x = torch.arange(-2, 14, dtype=torch.int32, device=gpu.device)
    assert saturated(x).tolist() == [0, 0, *range(8), *[100] * 6]


def test_a_compiled_model_trains_under_autocast(gpu):
    def model(x, weight):
        return sf.ops.logsumexp(sf.ops.linear_recurrence(torch.sigmoid(x @ weight), x @ weight.T, axis=1))

    def gradient(function):
        with torch.autocast(gpu.device, torch.bfloat16):
            return torch.autograd.grad(function(x, weight), weight, x[..., 0].bfloat16())

    x, weight = gpu.uniform((2, 70, 24)), gpu.uniform((24, 24), -0.2, 0.2).requires_grad_()
    assert_close(gradient(torch.compile(model, fullgraph=True, backend="aot_eager")), gradient(model), 2e-2)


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
