"""What a call takes and gives, `out=`, and the message for each mistake in one."""

import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from support.backends import assert_close, normal
from support.operators import add

import scanfold as sf
from scanfold.runtime import dispatch

ROWS, LENGTH = 9, 1000
X = normal(ROWS, LENGTH)
cumsum = sf.ops.cumsum


@sf.kernel("b n, n, () -> b n, b")
def scaled(x, weight, gain=1.0, *, reverse=False):
    return add.scan(x * gain if weight is None else x * weight * gain, over="n", reverse=reverse, return_final=True)


@sf.kernel("b (g h) -> b g")
def pooled(x, *, h=None):
    return sf.max(x, over="h")


@sf.kernel("n -> n", updates="x")
def halved(x):
    return x / 2


@pytest.fixture
def kernels_loaded(monkeypatch):
    """The distinct kernels that calls ask for."""
    load, loaded = dispatch.load, set()
    monkeypatch.setattr(dispatch, "load", lambda solution: loaded.add(solution.digest) or load(solution))
    dispatch.forget_choices()
    return loaded


def test_the_result_is_of_the_kind_that_went_in():
    assert type(cumsum(X)) is np.ndarray
    assert type(cumsum(torch.tensor(X))) is torch.Tensor
    assert type(cumsum(torch.nn.Parameter(torch.tensor(X), requires_grad=False))) is torch.Tensor
    assert type(scaled(torch.tensor(X), X[0])[0]) is torch.Tensor


def test_arrays_that_are_not_plain_ndarrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with warnings.catch_warnings(action="ignore"):
        holders = [np.load(tmp_path / "x.npy", mmap_mode="r"), np.asmatrix(X), list(X), memoryview(X)]
    for holder in holders:
        assert_close(cumsum(holder), np.cumsum(X, -1, float))


def test_arguments_go_by_position_or_by_keyword():
    expected = np.cumsum(X * X[0] * 2.0, -1, float)
    for _ in range(2):
        assert_close(scaled(X, X[0], 2.0)[0], expected)
        assert_close(scaled(gain=2.0, weight=X[0], x=X)[0], expected)
        assert_close(scaled(X, gain=2.0, weight=X[0])[0], expected)
        assert_close(scaled(X, X[0])[0], expected / 2)


def test_a_repeated_call_reads_its_own_arguments():
    for seed in range(3):
        x, weight = normal(ROWS, LENGTH, seed=seed), normal(LENGTH, seed=seed)
        assert_close(scaled(x, weight=weight, gain=seed + 0.5)[1], x.astype(float) @ weight * (seed + 0.5))


def test_a_repeated_call_sees_how_a_tensor_differs():
    pairs = torch.complex(torch.ones(2, 2), torch.arange(4.0).view(2, 2))
    for x in (pairs, pairs.conj(), pairs.T, pairs.imag, pairs.conj().imag, pairs.imag.double(), pairs.imag[:1]):
        assert torch.equal(sf.ops.cumsum(x), x.cumsum(-1))
    with torch.inference_mode():
        assert sf.ops.cumsum(torch.ones(2)).tolist() == [1, 2]
    with pytest.raises(sf.ArgumentError, match="sparse"):
        sf.ops.cumsum(torch.ones(2).to_sparse())
    sf.ops.cumsum(torch.ones(2, 2))
    with pytest.raises(sf.ArgumentError, match="nested"), pytest.warns(UserWarning, match="prototype"):
        sf.ops.cumsum(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
    assert sf.ops.cumsum(torch._efficientzerotensor(2, 2)).tolist() == [[0, 0], [0, 0]]
    assert sf.ops.cumsum([1, 2]).tolist() == [1, 3]


def test_one_tensor_may_come_twice_in_some_calls_and_not_in_others():
    a, b = torch.full((3,), 2.0), torch.ones(3)
    for first, second, last in [(a, a, 14), (a, b, 7), (b, b, 3), (b, a, 6), (a, a, 14)]:
        assert sf.ops.linear_recurrence(first, second)[-1] == last


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
def test_no_argument_outlives_the_first_call_of_its_shape(holder):
    @sf.kernel("n, n -> n, n", updates="state")
    def step(state, x):
        return state + x, x

    @sf.kernel("n -> n")
    def double(x):
        return 2 * x

    arrays = [holder([1.0, 2.0]) for _ in range(3)]
    double(arrays[0]), double(x=arrays[0], out=arrays[1]), double(arrays[0], out=arrays[0])
    step(*arrays[:2]), step(*arrays[:2], out=arrays[2])
    alive = [weakref.ref(array) for array in arrays]
    del arrays
    assert [ref() is None for ref in alive] == [True] * 3


def test_a_new_number_does_not_recompile(kernels_loaded):
    for gain in (0.5, 3.0, np.float32(1.5), np.float64(-2)):
        running, total = scaled(X, X[0], gain)
        assert running.dtype == np.float32
        assert_close(total, X.astype(float) @ X[0] * gain)
    assert len(kernels_loaded) == 1


def test_keywords_and_none_choose_a_variant():
    assert_close(scaled(X, None, reverse=True)[0], np.cumsum(X[:, ::-1], -1, float)[:, ::-1])
    assert_close(scaled(X, X[0], reverse=False)[0], np.cumsum(X * X[0], -1, float))


def test_constants_that_compare_equal_are_told_apart():
    kernel = sf.kernel("n -> n")(lambda x, *, factor: x * factor)
    kinds = [kernel.reference(np.arange(3), factor=factor).dtype.kind for factor in (1, 1.0, 1 + 0j)]
    assert kinds == ["i", "f", "c"]


def test_a_constant_may_hold_what_cannot_be_hashed():
    kernel, Taps = sf.kernel("n -> n")(lambda x, *, taps: x * taps.all[0]), make_dataclass("Taps", ["all"], frozen=True)
    assert [kernel.reference([1.0], taps=Taps([tap])).item() for tap in (2, 3)] == [2, 3]


def test_a_dimension_of_one_broadcasts():
    assert_close(scaled.reference(X, np.array([2.0]))[1], 2 * X.sum(-1, float))


def test_a_result_is_laid_out_as_its_argument():
    assert cumsum(np.asfortranarray(X)).flags.f_contiguous


def test_results_are_fresh_on_every_call():
    first = cumsum(X)
    second = cumsum(2 * X)
    assert first.flags.writeable and not np.shares_memory(first, second)
    assert_close(second, 2 * first)


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: cumsum(normal(ROWS, LENGTH, seed=seed)), range(40)))
    for seed, result in enumerate(results):
        assert_close(result, np.cumsum(normal(ROWS, LENGTH, seed=seed), -1, float))


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
def test_out_is_written_and_returned(holder):
    x, outs = holder(X), (holder(np.zeros_like(X)), holder(np.zeros(ROWS, np.float32)))
    assert cumsum(x, out=outs[0]) is outs[0]
    assert_close(outs[0], np.cumsum(X, -1, float))
    running, total = scaled(x, x[0], out=outs)
    assert running is outs[0] and total is outs[1]
    assert_close(outs, (np.cumsum(X * X[0], -1, float), X.astype(float) @ X[0]))


OVERLAPS = {
    "none": lambda x: (x[:ROWS, :LENGTH], x[ROWS:, :LENGTH]),
    "the same": lambda x: (x[:ROWS, :LENGTH], x[:ROWS, :LENGTH]),
    "one later": lambda x: (x[:ROWS, :LENGTH], x[:ROWS, 1:]),
    "one earlier": lambda x: (x[:ROWS, 1:], x[:ROWS, :LENGTH]),
    "a row later": lambda x: (x[:ROWS, :LENGTH], x[1 : ROWS + 1, :LENGTH]),
    "rows reversed": lambda x: (x[:ROWS, :LENGTH], x[:ROWS, :LENGTH][::-1]),
    "one element": lambda x: (x[:ROWS, :LENGTH], x.ravel()[ROWS * (LENGTH + 1) - 2 :][: X.size].reshape(X.shape)),
    "interleaved rows": lambda x: (x[0::2, :LENGTH], x[1::2, :LENGTH]),
}


@pytest.mark.parametrize("name", ["cumsum", "softmax"])
def test_out_may_overlap_an_input_in_any_way(name):
    """In one test, since calls of the same shapes share what was prepared for the first."""
    for overlap in OVERLAPS.values():
        x, out = overlap(normal(2 * ROWS, LENGTH + 1))
        expected = getattr(torch, name)(torch.tensor(x).double(), -1)
        assert_close(getattr(sf.ops, name)(x, out=out), expected)


def test_out_may_be_an_input_whose_rows_are_redone():
    a, b = np.full((ROWS, LENGTH), 2, np.float32), np.zeros((ROWS, LENGTH), np.float32)
    b[:, -1] = 1
    expected = b.copy()
    np.testing.assert_array_equal(sf.ops.linear_recurrence(a, b, out=a), expected)


def test_out_may_hold_a_smaller_input():
    x = X.copy()
    scaled(x, x[0], out=(x, np.zeros(ROWS, np.float32)))
    assert_close(x, np.cumsum(X * X[0], -1, float))


def test_autograd_learns_that_out_was_written():
    weight, x = torch.ones(1, requires_grad=True), torch.tensor(X)
    loss = (weight * x).sum()
    cumsum(torch.tensor(X), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def read_only(array):
    array.flags.writeable = False
    return array


def sharing_memory(shift):
    memory = np.zeros(X.size + ROWS, np.float32)
    return memory[: X.size].reshape(X.shape), memory[shift : shift + ROWS]


MISTAKES = {
    "missing argument": (lambda: scaled(X), "scaled", "missing", "weight"),
    "extra argument": (lambda: cumsum(X, -1, X), "cumsum", "too many"),
    "unknown keyword": (lambda: cumsum(X, dim=0), "cumsum(x, axis)", "dim"),
    "too few dimensions": (lambda: scaled(X[0], X[0]), "`x` has shape (1000,)", '"b n"'),
    "too many dimensions": (lambda: scaled(X, X), "`weight` has shape (9, 1000)", '"n"'),
    "no dimensions": (lambda: cumsum(np.array(1.0)), "`x` has shape ()", "at least 1"),
    "a number for the only array": (lambda: cumsum(1.0), "`x`"),
    "None for the only array": (lambda: cumsum(None), "`x`"),
    "an array for a number": (lambda: scaled(X, X[0], X[0]), "`gain` has shape (1000,)", '"()"'),
    "sizes": (lambda: scaled(X, X[0, :7]), "`weight` has shape (7,)", "`n` is 7", "`x` has shape (9, 1000)"),
    "batch sizes": (lambda: sf.ops.linear_recurrence(X, X[:4]), "`b` has shape (4, 1000)", "batch dimension is 4"),
    "unknown split": (lambda: pooled(X), "how to split (g h)", "keyword-only"),
    "uneven split": (lambda: pooled(X, h=7), "multiple of 7", "h=7"),
    "negative split": (lambda: pooled(X, h=-2), "h", "-2"),
    "zero split": (lambda: pooled(X, h=0), "h=0"),
    "unsized result": (lambda: sf.kernel("n -> n m")(lambda x: x)(X[0]), "size of every axis"),
    "axis out of range": (lambda: cumsum(X, 2), "axis=2", "2 dimensions"),
    "axis not whole": (lambda: cumsum(X, 0.5), "`axis` must be an integer"),
    "several axes": (lambda: cumsum(X, (0, 1)), "`axis` must be an integer"),
    "array as a constant": (lambda: scaled(X, X[0], reverse=X), "`reverse` is a compile-time constant"),
    "text": (lambda: cumsum("1 2 3"), "`x` is a str"),
    "ragged list": (lambda: cumsum([[1.0], [2.0, 3.0]]), "`x` is a list"),
    "objects": (lambda: cumsum(X.astype(object)), "`x`", "object"),
    "dates": (lambda: cumsum(np.zeros(3, "datetime64[s]")), "`x`", "datetime64"),
    "torch dtype": (lambda: cumsum(torch.zeros(3, dtype=torch.float8_e4m3fn)), "`x`", "float8_e4m3fn", "bfloat16"),
    "masked array": (lambda: cumsum(np.ma.masked_less(X, 0)), "`x` is a masked array", "filled"),
    "sparse tensor": (lambda: cumsum(torch.eye(3).to_sparse()), "`x` is a sparse"),
    "mixed devices": (lambda: scaled(X, torch.ones(LENGTH, device="meta")), "`x` is on cpu", "`weight` is on meta"),
    "no data": (lambda: cumsum(sf.like((3, 4))), "sf.like", "real arrays"),
    "no data for the reference": (lambda: cumsum.reference(sf.like((3, 4))), "sf.like", "real arrays"),
    "negative size": (lambda: sf.like((3, -1)), "(3, -1)"),
    "unknown dtype": (lambda: sf.like(3, "real"), "real", "float32"),
    "unknown target": (lambda: cumsum.compile(X, target="tpu"), "tpu", "sm_90"),
    "code for another device": (lambda: cumsum.compile(X, target="sm_90")(X), "sm_90", ".simulate"),
    "out of another shape": (lambda: cumsum(X, out=X[:2].copy()), "`out`", "(2, 1000)", "(9, 1000)"),
    "out of another type": (lambda: cumsum(X, out=np.zeros(X.shape)), "`out` is float64", "float32"),
    "out elsewhere": (lambda: cumsum(X, out=torch.empty(X.shape, device="meta")), "`out`", "meta"),
    "out as a list": (lambda: cumsum(X[0, :1], out=[0.0]), "`out` must be an array"),
    "out without data": (lambda: cumsum(X, out=sf.like(X.shape)), "`out` must be an array"),
    "too few outs": (lambda: scaled(X, X[0], out=X.copy()), "holds 1", "2 results"),
    "read-only out": (lambda: cumsum(X, out=read_only(X.copy())), "read-only"),
    "broadcast out": (lambda: cumsum(X, out=torch.zeros(LENGTH).expand(X.shape)), "overlaps itself"),
    "outs that start together": (lambda: scaled(X, X[0], out=sharing_memory(0)), "same memory"),
    "outs that overlap": (lambda: scaled(X, X[0], out=sharing_memory(5)), "same memory"),
    "update of None": (lambda: halved(None), "`x`", "cannot be None"),
    "update that would truncate": (lambda: halved(np.arange(3)), "`x` is int64", "cannot hold"),
    "a type that an operation lacks": (lambda: sf.ops.softmax(X * 1j), "`softmax`", "`x` is complex64"),
    "None for a needed array": (lambda: sf.ops.linear_recurrence(None, X), "`a` is None"),
    "a column of labels": (lambda: sf.ops.cross_entropy(X, np.zeros((ROWS, 1), int)), "`labels`", "shape (9,)"),
    "a shape for a weight": (lambda: sf.ops.layer_norm(X, (LENGTH,)), "`weight` has shape (1,)", "(1000,)"),
    "update of a list": (lambda: sf.ops.selective_state_update([[[0.0]]], *[[[1.0]]] * 5), "`state`", "in place"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_call(mistake):
    call, *phrases = MISTAKES[mistake]
    with pytest.raises(sf.ArgumentError) as caught:
        call()
    for phrase in phrases:
        assert phrase in str(caught.value)
