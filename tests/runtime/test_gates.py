"""A repeated call on the CPU is checked and run by native code, which must decline all that differs from the first."""

import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from support.backends import assert_close, normal

import scanfold as sf
from scanfold.runtime import dispatch, gates, thunks


@sf.kernel("b n, (), () -> b n, b")
def scaled(x, gain, shift=0):
    return x * gain + shift, sf.sum(x, over="n")


@sf.kernel("n, n -> n, n", updates="state")
def step(state, x):
    return state + x, state * x


@pytest.fixture
def taken(monkeypatch):
    """What the gates have answered."""
    answers, entry = [], thunks.entry

    def watching(name):
        return lambda items: answers.append(entry(name)(items)) or answers[-1]

    monkeypatch.setattr(thunks, "entry", watching)
    dispatch.forget_choices()
    yield answers
    dispatch.forget_choices()


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
@pytest.mark.parametrize("gain", [2.5, -3, True])
def test_a_repeated_call_passes_the_gate(taken, holder, gain):
    for seed in range(3):
        x = normal(3, 5, seed=seed)
        assert_close(scaled(holder(x), gain), (x * gain, x.sum(-1, float)))
    assert taken == [True, True]


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
def test_updates_and_outs_pass_the_gate(taken, holder):
    state, x, out = (holder([1.0, 2.0]) for _ in range(3))
    for count in range(1, 4):
        assert step(state, x).tolist() == [count, 4 * count]
        assert sf.ops.cumsum(state, out=out) is out
        assert out.tolist() == [count + 1, 3 * (count + 1)]
    assert taken == [True] * 4


def misaligned(x):
    moved = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    moved[...] = x
    return moved


SQUARE = np.arange(16, dtype=np.float32).reshape(4, 4)
OTHERS = {
    "dtype of the same size": lambda x: x.astype(np.int32),
    "byte order": lambda x: x.astype(">f4"),
    "strides": np.asfortranarray,
    "shape": lambda x: x[:3],
    "rank": lambda x: x[None],
    "alignment": misaligned,
    "list": np.ndarray.tolist,
    "tensor": torch.tensor,
}
OTHER_TENSORS = {
    "dtype of the same size": torch.Tensor.int,
    "strides": lambda x: x.T.contiguous().T,
    "shape": lambda x: x[:3],
    "rank": lambda x: x[None, None, None, None],
    "negated view": lambda x: torch._neg_view(-x),
    "array": torch.Tensor.numpy,
    "requires grad": lambda x: x.clone().requires_grad_(),
}


@pytest.mark.parametrize(
    ("first", "change"),
    [pytest.param(SQUARE, change, id=name) for name, change in OTHERS.items()]
    + [pytest.param(torch.tensor(SQUARE), change, id=f"tensor, {name}") for name, change in OTHER_TENSORS.items()],
)
def test_another_kind_of_array_is_declined(taken, first, change):
    sf.ops.cumsum(first)
    other = change(first)
    result = sf.ops.cumsum(other)
    assert taken[0] is False
    assert np.squeeze(result.tolist()).tolist() == SQUARE.cumsum(-1)[: result.shape[-2]].tolist()
    assert getattr(result, "requires_grad", False) == getattr(other, "requires_grad", False)


def test_dtypes_that_numpy_does_not_tell_by_kind_and_size():
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float16, ml_dtypes.bfloat16):
        assert sf.ops.cumsum(np.ones(3, dtype)).tolist() == [1, 2, 3]


def test_a_tensor_is_read_anew_in_each_call():
    x = torch.ones(2, 3)
    for change in (lambda: None, lambda: x.set_(torch.arange(8.0)[2:].view(2, 3)), x.t_, lambda: x.resize_(2, 2)):
        change()
        assert torch.equal(sf.ops.cumsum(x), x.cumsum(-1))


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_tensor_whose_memory_is_freed_is_refused(earlier):
    x = torch.ones(3, 5 + earlier)
    for _ in range(earlier):
        sf.ops.cumsum(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(sf.ArgumentError, match="freed"):
        sf.ops.cumsum(x)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_out_is_refused():
    with pytest.raises(sf.ArgumentError, match="sparse"):
        sf.ops.cumsum(torch.ones(3, 4), out=torch.ones(3, 4).to_sparse_csr())


def test_a_tensor_on_another_device_is_declined():
    sf.ops.cumsum(torch.ones(3))
    with pytest.raises(sf.ArgumentError, match="on meta"):
        sf.ops.cumsum(torch.ones(3, device="meta"))


def test_an_array_that_has_become_read_only_is_refused():
    out = np.zeros(3)
    sf.ops.cumsum(np.ones(3), out=out)
    out.flags.writeable = False
    with pytest.raises(sf.ArgumentError, match="read-only"):
        sf.ops.cumsum(np.zeros(3), out=out)
    assert out.tolist() == [1, 2, 3]


def test_results_that_have_come_to_overlap_are_refused():
    x, room = np.ones((2, 2)), np.zeros(6)
    scaled(x, 1.0, out=(room[:4].reshape(2, 2), room[4:]))
    with pytest.raises(sf.ArgumentError, match="same memory"):
        scaled(x, 1.0, out=(room[:4].reshape(2, 2), room[3:5]))


def test_each_write_is_told_to_autograd(taken):
    state, x = torch.ones(2), torch.ones(2)
    for count in range(1, 4):
        step(state, x)
        assert (state._version, x._version) == (count, 0)
    assert taken == [True, True]


def test_tensors_for_inference_have_no_version(taken):
    with torch.inference_mode():
        state, x = torch.ones(2), torch.ones(2)
        step(state, x), step(state, x)
    step(state, x)
    assert state.tolist() == [4, 4] and taken == [True, True]


def test_an_allocators_error_reaches_the_caller(taken, monkeypatch):
    replies = [np.empty(2), KeyboardInterrupt, np.empty(2)]

    def allocate():
        if (reply := replies.pop()) is KeyboardInterrupt:
            raise reply
        return reply

    monkeypatch.setattr(thunks, "allocator", lambda result: allocate)
    sf.ops.cumsum(np.ones(2))
    with pytest.raises(KeyboardInterrupt):
        sf.ops.cumsum(np.ones(2))
    assert sf.ops.cumsum(np.ones(2)).tolist() == [1, 2]


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
def test_no_reference_is_kept_or_lost(holder):
    x = holder([1.0, 2.0])
    before = sys.getrefcount(x)
    assert {sys.getrefcount(sf.ops.cumsum(x)) for _ in range(5)} == {sys.getrefcount(holder([1.0]))}
    assert sys.getrefcount(x) == before


def test_workers_start_again_after_their_number_is_set():
    x, count = normal(64, 4096), sf.get_num_threads()
    try:
        for _ in range(2):
            sf.set_num_threads(3)
            sf.ops.softmax(x)
            assert sum(thread.name == "scanfold" for thread in threading.enumerate()) == 2
    finally:
        sf.set_num_threads(count)


def test_a_torch_that_is_built_another_way_goes_without(taken, monkeypatch):
    monkeypatch.setitem(gates._FUNCTIONS, gates.Reader.BUMP_VERSION, "no_such_function")
    monkeypatch.setattr(gates, "_reader", gates._reader.__wrapped__)
    assert [sf.ops.cumsum(torch.ones(2)).tolist() for _ in range(2)] == [[1, 2]] * 2
    assert taken == []
