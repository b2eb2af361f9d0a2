"""Long scans that go by the totals of chunks of consecutive positions."""

import numpy as np
import pytest
from support.backends import WITHOUT_MASKS, assert_close, normal, slow
from support.layouts import sliced
from support.operators import matrix

import scanfold as sf
from scanfold.ops.cumulative import add, affine
from scanfold.schedules.cpu_tiling import has_chunks


@sf.kernel("r n, r n, n, r -> r n, r n, r", constants="reverse")
def chain(a, x, weight, start, reverse):
    """A start, positions, resets, both views, scans of scans, a last state and a sum."""
    h = affine.scan((a, x * weight), over="n", initial=(1, start), reverse=reverse)[1]
    before = affine.scan((0.5, h + sf.index("n") % 3), over="n", exclusive=True, reset=x > 0.5, reverse=reverse)[1]
    last = affine.reduce((a, before), over="n")[1]
    return h, add.scan(before - h, over="n", reverse=reverse), last + add.reduce(h * h, over="n")


def chunked(kernel, *data, target, rows="r", sweep="n", unroll=8, tile=4096, split=0, **constants):
    schedule = sf.CpuSchedule(sweep, rows, tile=tile, unroll=unroll, split=split)
    compiled = kernel.compile(*data, **constants, schedule=schedule, target=target)
    step = compiled.solution.steps[0]
    assert has_chunks(step.launch, step.schedule, compiled.target)
    return compiled


@pytest.mark.parametrize(
    ("dtype", "unroll", "reverse"),
    [
        (np.float32, 8, False),
        (np.float64, 4, True),
        *(
            slow(*case)
            for case in [(np.float32, 4, True), (np.float32, 8, True), (np.float64, 8, False), (np.float16, 8, False)]
        ),
    ],
)
@pytest.mark.parametrize("target", WITHOUT_MASKS, ids=str)
def test_rows_that_end_anywhere_in_a_chunk_a_strip_or_a_tile(target, dtype, unroll, reverse):
    def arguments(length):
        a, x = (normal(3, length, dtype=dtype, seed=seed) / 4 for seed in range(2))
        return np.tanh(a), x, normal(length, dtype=dtype), normal(3, dtype=dtype)

    compiled = chunked(chain, *arguments(9000), target=target, unroll=unroll, tile=1024, reverse=reverse)
    for length in (*range(2, 140, 7), 511, 512, 513, 1023, 1024, 1100, 2600):
        data = arguments(length)
        assert_close(compiled(*data, reverse=reverse), chain.reference(*data, reverse=reverse), note=f"length {length}")


@pytest.mark.parametrize("split", [0, 1024])
@pytest.mark.parametrize("name", ["logcumsumexp", "cummax"])
def test_masks_and_special_values(name, split):
    kernel, x = getattr(sf.ops, name), normal(4, 2500)
    x[0, :700], x[1, 901], x[2, 1337] = -np.inf, np.nan, np.inf
    assert_close(chunked(kernel, x, target=WITHOUT_MASKS[0], rows="_0", split=split)(x), kernel.reference(x))


def test_the_order_of_a_product_of_matrices_with_gaps_between_its_elements():
    @sf.kernel("r n, r n -> r n")
    def turning(angle, shear):
        return matrix.scan((sf.cos(angle), shear - sf.sin(angle), sf.sin(angle), sf.cos(angle)), over="n")[1]

    angle, shear = normal(2, 700), sliced(normal(2, 700, seed=1) / 50)
    assert_close(chunked(turning, angle, shear, target=WITHOUT_MASKS[0])(angle, shear), turning.reference(angle, shear))


@pytest.mark.parametrize("small", [1e-4, 1e-6])
@pytest.mark.parametrize("target", WITHOUT_MASKS, ids=str)
def test_a_product_that_leaves_the_range_of_float32_within_a_vector_comes_back(target, small):
    x = np.ones((2, 640), np.float32)
    x[:, 64:76], x[:, 200:320] = small, small**-0.1
    found = chunked(sf.ops.cumprod, x, target=target, rows="_0")(x)
    np.testing.assert_allclose(found[:, -1], x.astype(float).prod(-1), rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_whole_numbers_is_exact_with_an_odd_number_of_vectors(reverse):
    rng = np.random.default_rng(0)
    a, b = rng.choice(np.float32([-1, 1]), (2, 512 + 3 * 64 + 5)), rng.integers(-9, 9, (2, 709)).astype(np.float32)
    kernel = sf.ops.linear_recurrence
    compiled = chunked(kernel, a, b, target=WITHOUT_MASKS[0], rows="_0", sweep="t", reverse=reverse)
    np.testing.assert_array_equal(compiled(a, b, reverse=reverse), kernel.reference(a, b, reverse=reverse))


def test_it_compiles_for_neon():
    x = normal(2, 5000, dtype=np.float64)
    assert "x double>" in chunked(sf.ops.linear_recurrence, x, x, target="aarch64", rows="_0", sweep="t").source
