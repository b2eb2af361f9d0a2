"""Kernels under eager autograd, against torch's own operations."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from support.backends import assert_close, normal
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import scanfold as sf


def tensor(*shape, seed=0, dtype=np.float64):
    return torch.from_numpy(normal(*shape, dtype=dtype, seed=seed)).requires_grad_()


def grads(function, *args):
    result = function(*args)
    return torch.autograd.grad(result, args, tensor(*result.shape, seed=9).detach().to(result.dtype))


def softmax(x):
    return torch.softmax(x, -1)


def test_a_result_carries_the_gradient():
    x = tensor(3, 5)
    assert_close(grads(sf.ops.softmax, x), grads(softmax, x))


def test_arguments_given_by_keyword_get_theirs():
    x, weight = tensor(3, 5), tensor(5)
    got = grads(lambda x, weight: sf.ops.rms_norm(eps=0.5, weight=weight, x=x), x, weight)
    assert_close(got, grads(lambda x, weight: torch.rms_norm(x, [5], weight, 0.5), x, weight))


def test_nothing_is_recorded_without_grad_mode():
    x = tensor(3, 5)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not sf.ops.softmax(x).requires_grad


def test_a_call_like_the_last_is_recorded_as_soon_as_torch_watches():
    plain, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    assert not sf.ops.cumsum(plain).requires_grad
    assert sf.ops.cumsum(weight).requires_grad
    with torch.no_grad():
        assert not sf.ops.cumsum(weight).requires_grad
    assert sf.ops.cumsum(weight).requires_grad
    sf.ops.cumsum(plain)
    with pytest.raises(sf.ArgumentError, match=r"jit\.trace"), pytest.warns(DeprecationWarning):
        torch.jit.trace(lambda x: sf.ops.cumsum(x), plain)


def test_integer_results_carry_no_gradient():
    x = tensor(3, 5)
    assert sf.ops.argmax(x).tolist() == x.argmax(-1).tolist()
    assert [result.requires_grad for result in sf.ops.cummax(x)] == [True, False]


def test_a_parameter_is_a_plain_tensor():
    x = torch.nn.Parameter(tensor(3, 5).detach())
    assert_close(grads(sf.ops.softmax, x), grads(softmax, x))


def test_the_broadcast_cotangent_of_a_sum_is_not_expanded():
    x = tensor(3, 5)
    sf.ops.cumsum(x).sum().backward()
    assert x.grad.tolist() == [[5, 4, 3, 2, 1]] * 3


def test_sparse_and_zero_cotangents_are_read():
    x = tensor(3, 5)
    torch.nn.functional.embedding(torch.tensor([1]), sf.ops.cumsum(x), sparse=True).sum().backward()
    assert x.grad.tolist() == [[0] * 5, [5, 4, 3, 2, 1], [0] * 5]
    assert not torch.autograd.grad(torch.sgn(sf.ops.cumsum(x)).sum(), x)[0].any()


def test_changing_a_kept_result_raises_as_in_torch():
    y = sf.ops.softmax(tensor(3, 5))
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_changing_an_argument_that_the_backward_reads_raises():
    x = tensor(3, 5) * 1
    y = sf.ops.logsumexp(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_the_backward_does_not_read_may_change_and_is_freed():
    leaf = tensor(3, 5)
    x = leaf * 1
    y = sf.ops.cumsum(x)
    x += 1
    y *= 2
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    y.sum().backward()
    assert leaf.grad.tolist() == [[10, 8, 6, 4, 2]] * 3


def test_a_numpy_argument_that_changes_later_does_not_change_the_gradient():
    logits, labels = torch.tensor([[0, np.log(3)]], requires_grad=True), np.array([1])
    loss = sf.ops.cross_entropy(logits, labels)
    labels[0] = 0
    loss.backward()
    assert_close(loss.detach(), np.array([0.2876820724517809]))
    assert_close(logits.grad, np.array([[0.25, -0.25]]))
    assert logits.tolist() == [[0, np.log(3)]]


def test_checkpointing_recomputes_a_kernel():
    x = tensor(3, 5)
    assert_close(grads(lambda x: checkpoint(sf.ops.softmax, x, use_reentrant=False), x), grads(softmax, x))


def test_under_autocast_a_gradient_has_its_arguments_dtype():
    x, weight, matrix = (tensor(*shape, dtype=np.float32) for shape in ((3, 5), (5,), (5, 5)))
    with torch.autocast("cpu", torch.bfloat16):
        y = sf.ops.rms_norm(x @ matrix, weight)
        got = grads(lambda x, weight: sf.ops.rms_norm(x @ matrix, weight), x, weight)
    assert (y.dtype, got[1].dtype) == (torch.bfloat16, torch.float32)
    assert_close(got, grads(lambda x, weight: torch.rms_norm(x @ matrix, [5], weight, 1e-6), x, weight), 3e-2)


def test_out_is_refused_where_a_gradient_would_be_lost():
    plain = torch.zeros(3, 5, dtype=torch.float64)
    for x, out in ((tensor(3, 5), plain), (plain, tensor(3, 5) * 1)):
        with pytest.raises(sf.ArgumentError, match="cannot write to `out`"):
            sf.ops.cumsum(x, out=out)
    with torch.no_grad():
        assert sf.ops.cumsum(tensor(3, 5), out=plain) is plain


@sf.kernel("n, n -> n, ()", updates="state")
def decay(state, gate):
    return state * gate, sf.sum(state * state, over="n")


def test_an_update_in_place_is_differentiated():
    def twice(step, start, gate):
        state = start * 1
        return step(state, gate) + step(state, gate) + state.sum()

    def plain(state, gate):
        before = state.clone()
        state.copy_(before * gate)
        return (before * before).sum()

    args = tensor(4), tensor(4, seed=1)
    assert_close(grads(lambda *args: twice(decay, *args), *args), grads(lambda *args: twice(plain, *args), *args))
    with pytest.raises(sf.ArgumentError, match="no leaf"):
        decay(*args)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "cumprod"])
def test_second_derivatives_are_right(name):
    assert torch.autograd.gradgradcheck(getattr(sf.ops, name), tensor(3, 5), check_undefined_grad=False, fast_mode=True)


def test_forward_mode_is_refused():
    x = tensor(3, 5).detach()
    with forward_ad.dual_level():
        assert_close(sf.ops.softmax(x), softmax(x))
        with pytest.raises(sf.ArgumentError, match="forward-mode"):
            sf.ops.softmax(forward_ad.make_dual(x, x))
    with pytest.raises(sf.ArgumentError, match="forward-mode"):
        torch.func.jvp(sf.ops.softmax, (x,), (x,))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sin().sum()),
        lambda f: torch.func.vmap(lambda x: f(x.expand(3, 5).clone())),
        lambda f: torch.func.jacrev(f),
        lambda f: lambda x: torch.func.vmap(torch.func.grad(lambda x: f(x).sin().sum()))(torch.stack([x, 2 * x])),
        lambda f: torch.func.grad(lambda x: torch.func.grad(lambda x: f(x).sin().sum())(x).square().sum()),
    ],
    ids=["grad", "vmap", "jacrev", "vmap of grad", "grad of grad"],
)
def test_function_transforms_agree_with_torch(transform):
    x = tensor(3, 5).detach()
    assert_close(transform(sf.ops.softmax)(x), transform(softmax)(x))


def test_autograd_sees_through_vmap():
    x = tensor(2, 3, 5)
    assert_close(grads(torch.func.vmap(sf.ops.softmax), x), grads(softmax, x))


def test_batched_cotangents_are_refused():
    with pytest.raises(sf.ArgumentError, match="torch.func.jacrev"):
        torch.autograd.functional.jacobian(sf.ops.softmax, tensor(3, 5), vectorize=True)


def test_a_tensor_as_a_default_is_refused():
    weight = tensor(5)
    with pytest.raises(sf.SpecError, match="no gradient"):
        sf.kernel("n, n -> n")(lambda x, w=weight: x * w)


def test_a_compiled_kernel_is_differentiable():
    x = tensor(3, 5)
    compiled = sf.ops.softmax.compile(x, schedule=sf.ops.softmax.schedules(x)[-1])
    assert_close(grads(compiled, x), grads(softmax, x))


def test_a_module_that_holds_a_kernel_can_be_copied_and_pickled():
    module = torch.nn.Module()
    module.kernel = sf.ops.softmax
    assert copy.deepcopy(module).kernel is sf.ops.softmax
    assert pickle.loads(pickle.dumps(module)).kernel is sf.ops.softmax


def test_numpy_gradients_need_no_torch():
    script = "import sys; sys.modules['torch'] = None; import scanfold as sf\n"
    script += "print(sf.ops.cumsum.vjp([1.0, 2.0])[1]([1.0, 1.0]))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "(array([2., 1.]),)"
