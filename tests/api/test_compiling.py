"""Kernels as torch operators: compiled, exported, traced and on tensor subclasses."""

import numpy as np
import pytest
import torch
from support.backends import assert_close, normal, slow
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import scanfold as sf
from scanfold import library


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, dtype=np.float64, seed=seed)).requires_grad_()


def block(x, weight, eps):
    return sf.ops.softmax(sf.ops.rms_norm(x, weight, eps=eps), axis=-1).sin()


def torch_block(x, weight, eps):
    return torch.softmax(torch.rms_norm(x, weight.shape, weight, eps), -1).sin()


def with_gradients(function, *args):
    result = function(*args)
    return result, *torch.autograd.grad(result.sum(), [arg for arg in args if torch.is_tensor(arg)])


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_one_whole_graph_serves_every_shape(backend):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for rows, length in ((3, 5), (4, 7), (4, 6)):
        args = tensor(rows, length), tensor(length), 0.5
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            assert_close(with_gradients(compiled, *args), with_gradients(torch_block, *args))


@pytest.mark.slow
def test_inductor_runs_a_kernel_on_a_transposed_tensor():
    compiled = torch.compile(lambda x: sf.ops.softmax(x.T), fullgraph=True, dynamic=True)
    x, cotangent = tensor(5, 3), tensor(3, 5).detach()
    got, expected = compiled(x), torch.softmax(x.T, -1)
    assert_close(
        (got, *torch.autograd.grad(got, x, cotangent)), (expected, *torch.autograd.grad(expected, x, cotangent))
    )


def test_numbers_and_constants_may_change_between_calls():
    def function(x, eps, axis):
        return sf.ops.cumsum(sf.ops.rms_norm(x, eps=eps), axis)

    compiled, x = torch.compile(function, fullgraph=True, backend="aot_eager"), tensor(3, 5).detach()
    for eps, axis in ((0.5, 1), (0.25, 0), (2.0, -1)):
        assert_close(compiled(x, eps, axis), torch.rms_norm(x, [5], eps=eps).cumsum(axis))


@sf.kernel("n, n -> n, ()", updates="state")
def decay(state, gate):
    return state * gate, sf.sum(state, over="n")


def test_writes_in_place_are_part_of_the_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(state, gate, out):
        return decay(state, gate), sf.ops.cumsum(state, out=out)

    state, gate, out = torch.tensor([[1.0, 2.0], [3.0, 0.5], [0.0, 0.0]], dtype=torch.float64).unbind()
    state, gate, out = state.clone(), gate.clone(), out.clone()
    total, returned = function(state, gate, out)
    assert (total.item(), state.tolist(), out.tolist()) == (3, [3, 1], [3, 4])
    assert returned is out


def test_numpy_arrays_break_the_graph_and_still_run():
    compiled = torch.compile(lambda x: sf.ops.cumsum(x) + 1, backend="aot_eager")
    assert compiled(np.ones((3, 5))).tolist() == [[2, 3, 4, 5, 6]] * 3


def test_the_operator_passes_opcheck():
    arguments = library.operator_arguments(sf.ops.rms_norm, [tensor(3, 5), tensor(5), 0.5], [])
    assert set(torch.library.opcheck(library.operator, arguments).values()) == {"SUCCESS"}


def test_an_exported_graph_runs_and_trains():
    class Block(torch.nn.Module):
        def forward(self, x, weight):
            return block(x, weight, 0.5)

    exported = torch.export.export(Block(), (tensor(3, 5).detach(), tensor(5).detach())).module()
    args = tensor(3, 5, seed=1), tensor(5, seed=1)
    assert_close(with_gradients(exported, *args), with_gradients(torch_block, *args, 0.5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_tracing_is_refused():
    with pytest.raises(sf.ArgumentError, match="torch.export"):
        torch.jit.trace(lambda x: sf.ops.cumsum(x), tensor(3, 5).detach())


def test_a_tracer_records_the_call_and_not_its_result():
    traced = make_fx(lambda x: sf.ops.cumsum(x))(tensor(3, 5).detach())
    assert traced(torch.ones(3, 5, dtype=torch.float64)).tolist() == [[1, 2, 3, 4, 5]] * 3


def test_fake_tensors_get_shapes():
    with FakeTensorMode():
        values, positions = sf.ops.cummax(torch.empty(2**20, 2**20))
    assert (values.shape, positions.dtype) == ((2**20, 2**20), torch.int64)


def test_subclasses_keep_their_class_and_gradient():
    class Tagged(torch.Tensor):
        pass

    x = tensor(3, 5)
    result = sf.ops.cumsum(x.as_subclass(Tagged))
    assert type(result) is Tagged
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [[5, 4, 3, 2, 1]] * 3
    pair = sf.ops.cumsum(TwoTensor(x.detach(), 2 * x.detach()))
    assert_close((pair.a, pair.b), (x.cumsum(-1), 2 * x.cumsum(-1)))


def test_a_graph_from_another_process_is_refused():
    with pytest.raises(sf.ArgumentError, match="another process"):
        library.operator("softmax.0", [tensor(3, 5).detach()], [])
