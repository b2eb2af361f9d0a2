"""The reference loop gives each part of the language its meaning. Here it is held against torch and plain loops."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.backends import assert_close, normal
from support.operators import add, affine, first, greatest, matrix, online, queue, weighted

import scanfold as sf

compose = affine.declaration.function


def scan_loop(elements, initial, reverse, exclusive, reset):
    """The affine scan by the words of the manual: the states, and the final one."""
    state, states = initial or (1, 0), []
    for element, fresh in list(zip(elements, reset, strict=True))[:: -1 if reverse else 1]:
        before = (1, 0) if fresh else state
        state = element if fresh else compose(state, element)
        states.append(before if exclusive else state)
    return states[:: -1 if reverse else 1], state


@pytest.mark.parametrize(
    ("anchored", "reverse", "exclusive", "resets"), list(itertools.product([False, True], repeat=4))
)
def test_every_mix_of_scan_options(anchored, reverse, exclusive, resets):
    initial = (0.5, 10.0) if anchored else None

    @sf.kernel("t, t, t -> t, t, (), ()")
    def scanned(a, b, reset):
        states, final = affine.scan((a, b), "t", initial, reverse, exclusive, reset, return_final=True)
        return *states, *final

    a, b, reset = normal(7, dtype=float), normal(7, dtype=float, seed=1), resets & np.isin(np.arange(7), [2, 3])
    states, final = scan_loop(list(zip(a, b, strict=True)), initial, reverse, exclusive, reset)
    assert_close(scanned.reference(a, b, reset if resets else None), (*np.transpose(states), *final))


def test_a_reduction_over_several_axes_is_in_row_major_order():
    kernel = sf.kernel("h w, h w -> ()")(lambda a, b: affine.reduce((a, b), over="h w", initial=(1, 3))[1])
    a, b = normal(3, 4, dtype=float), normal(3, 4, dtype=float, seed=1)
    assert_close(kernel.reference(a, b), functools.reduce(compose, zip(a.flat, b.flat, strict=True), (1, 3))[1])


@pytest.mark.parametrize("over", ["n", "h n", ("n", "h"), "...", "... n"])
def test_built_in_reductions(over):
    names = over.split() if isinstance(over, str) else over
    dimensions = [at for name in names for at in {"...": (0, 1), "h": (2,), "n": (3,)}[name]]
    kept = " ".join(name for name in ("...", "h", "n") if name not in names) or "()"
    kernel = sf.kernel(f"... h n -> {kept}, {kept}, {kept}, {kept}, ()")(
        lambda x: (*(total(x, over=over) for total in (sf.sum, sf.prod, sf.max, sf.min)), sf.size(over))
    )
    x = normal(2, 3, 4, 5, dtype=float)
    totals = (total(x, axis=tuple(dimensions)) for total in (np.sum, np.prod, np.max, np.min))
    assert_close(kernel.reference(x), (*totals, np.prod([x.shape[at] for at in dimensions])))


def test_complex_sums_and_products():
    kernel = sf.kernel("n -> (), ()")(lambda z: (sf.sum(z, over="n"), sf.prod(z, over="n")))
    z = normal(6, dtype=complex)
    assert_close(kernel.reference(z), (z.sum(), z.prod()))


def test_an_empty_axis_gives_the_identity_or_the_initial_state():
    @sf.kernel("b n, b -> b, b, b, b")
    def totals(x, start):
        return sf.sum(x, "n"), sf.max(x, "n"), add.reduce(x, "n", initial=start), first.reduce(x, "n", initial=start)

    start = np.array([3.0, 4.0])
    assert_close(totals.reference(np.ones((2, 0)), start), (np.zeros(2), np.full(2, -np.inf), start, start))


def test_values_broadcast_by_name_and_not_by_position():
    kernel = sf.kernel("j i, j k, () -> k i")(lambda x, y, scale: sf.sum(x * y, over="j") * scale + sf.index("k"))
    x, y = normal(3, 4, dtype=float), normal(3, 5, dtype=float)
    assert_close(kernel.reference(x, y, 2.5), 2.5 * y.T @ x + np.arange(5)[:, None])


def test_a_value_counts_once_for_each_position_of_an_axis_that_it_lacks():
    kernel = sf.kernel("b, n -> b, b n")(lambda x, y: (sf.sum(x, over="n"), add.scan(x, over="n")))
    assert_close(kernel.reference([1.0, 2.0], np.zeros(3)), ([3.0, 6.0], [[1.0, 2.0, 3.0], [2.0, 4.0, 6.0]]))


def test_a_split_axis_takes_its_size_from_a_keyword():
    @sf.kernel("b (g h) -> b g")
    def pooled(x, *, h):
        return sf.max(x, over="h")

    x = normal(2, 12, dtype=float)
    assert_close(pooled.reference(x, h=3), torch.nn.functional.max_pool1d(torch.tensor(x), 3))


def test_fields_may_have_different_axes():
    @sf.kernel("k, k e -> e, ()")
    def attend(score, value):
        m, d, o = weighted.reduce((score, 1, value), over="k")
        return o / d, m + sf.log(d)

    score, value = torch.tensor(normal(9, dtype=float)), torch.tensor(normal(9, 4, dtype=float))
    assert_close(attend.reference(score, value), (score.softmax(0) @ value, score.logsumexp(0)))


def test_folds_chain_along_different_axes():
    kernel = sf.kernel("h w -> h w")(lambda x: add.scan(add.scan(x, over="w"), over="h", reverse=True))
    x = torch.tensor(normal(4, 5, dtype=float))
    assert_close(kernel.reference(x), x.cumsum(1).flip(0).cumsum(0).flip(0))


def test_coupled_fields_keep_their_order():
    kernel = sf.kernel("t, t, t, t -> (), (), (), ()")(lambda a, b, c, d: matrix.reduce((a, b, c, d), over="t"))
    entries = normal(4, 6, dtype=float)
    product = torch.linalg.multi_dot(list(torch.tensor(entries.T.reshape(6, 2, 2)).flip(0)))
    assert_close(kernel.reference(*entries), tuple(product.flatten()))


def test_fields_take_their_names_from_a_named_identity():
    class Span(NamedTuple):
        low: float
        high: float

    @sf.operator(identity=Span(sf.inf, -sf.inf))
    def hull(left, right):
        return Span(sf.minimum(left.low, right.low), sf.maximum(left.high, right.high))

    @sf.kernel("n -> n")
    def width(x):
        span = hull.scan(Span(x, x), over="n")
        return span.high - span.low

    assert_close(width.reference([2.0, 5.0, 3.0, -1.0]), np.array([0.0, 3.0, 3.0, 6.0]))


def test_the_textbook_merge_of_masked_states_makes_no_nan():
    kernel = sf.kernel("n -> n, n")(lambda x: online.scan((x, 1), over="n"))
    m, d = kernel.reference([-np.inf, -np.inf, 0.0, 0.0])
    assert_close((m, d[2:]), ([-np.inf, -np.inf, 0.0, 0.0], [1.0, 2.0]))
    assert np.isfinite(d).all()


def test_the_guards_apply_only_inside_merges():
    kernel = sf.kernel("n -> n")(lambda x: sf.exp(x - x))
    assert_close(kernel.reference([np.inf, 1.0]), np.array([np.nan, 1.0]))


def test_an_infinite_identity_does_not_wrap_in_an_integer_field():
    kernel = sf.kernel("t, t -> t")(lambda a, b: queue.scan((a, b), over="t")[1])
    assert_close(kernel.reference([-3, -3, 5], [1, -4, 0]), np.array([1, -2, 3]))


def test_the_loop_runs_in_float64_whatever_the_data():
    result = sf.ops.cumsum.reference(torch.tensor([2048.0, 1.0, 2.0**-20], dtype=torch.float16))
    assert isinstance(result, np.ndarray)
    assert result.tolist() == [2048.0, 2049.0, 2049.0 + 2.0**-20]


def test_a_batch_is_reduced_in_row_major_order_whatever_its_strides():
    kernel, x = sf.kernel("... n -> n")(lambda x: affine.reduce((0.5, x), over="...")[1]), normal(2, 3, 4, dtype=float)
    expected = 0.5 ** np.arange(5, -1, -1) @ x.reshape(6, 4)
    for view in (x, np.asfortranarray(x), x.swapaxes(0, 1).copy().swapaxes(0, 1)):
        assert_close(kernel.reference(view), expected)


def test_an_identity_or_an_initial_state_beyond_the_type_of_the_data_does_not_wrap():
    least = sf.operator(identity=256, invariant=lambda state: state <= 256)(sf.minimum)
    kernel = sf.kernel("n -> n, n")(lambda x: (least.scan(x, "n"), greatest.scan(x, "n", initial=-1)))
    assert_close(kernel.reference(np.array([7, 200, 3], np.uint8)), ([7, 7, 3], [7, 200, 200]))


def test_a_count_of_flags_does_not_take_the_type_of_small_integers():
    kernel = sf.kernel("n -> n")(lambda x: add.scan(x > 0, "n") * x)
    assert kernel.reference(np.array([1, 200, 3], np.uint8)).tolist() == [1, 400, 9]


def test_minus_infinity_is_the_least_flag():
    kernel = sf.kernel("n -> n")(lambda x: greatest.scan(x, "n", exclusive=True))
    assert kernel.reference([False, True, False]).tolist() == [False, False, True]


def test_an_operator_merges_numbers_outside_a_kernel():
    assert affine((2, 1), (3, -1)) == (6, 2)
    assert affine((1j, 1), (1j, 2)) == (-1, 2 + 1j)
    assert online((-np.inf, 0), (-np.inf, 0)) == (-np.inf, 0)
