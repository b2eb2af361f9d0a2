"""Long rows: results that are written during the next block, vectors shifted to their alignment, and ragged ends."""

import numpy as np
import pytest
from scipy import special
from support.backends import assert_close, normal, varied_schedules

import scanfold as sf
from scanfold.ops.cumulative import add
from scanfold.ops.softmaxes import online
from scanfold.schedules.cpu_tiling import Tiling

OUTSIDE = {"softmax": special.softmax, "log_softmax": special.log_softmax}


def overlapped(name, x, tile=16384, **knobs):
    schedule = sf.CpuSchedule("n", "_0", tile=tile, unroll=4, resident=True, **knobs)
    compiled = getattr(sf.ops, name).compile(x, schedule=schedule)
    (step,) = compiled.solution.steps
    assert Tiling(step.launch, step.schedule, compiled.target).overlap
    return compiled


@pytest.mark.parametrize(("name", "block", "streaming"), [("softmax", 1, True), ("log_softmax", 4, False)])
def test_every_alignment_and_count_of_rows(name, block, streaming):
    compiled = overlapped(name, normal(9, 9000), block=block, streaming=streaming)
    for shift, (rows, length) in enumerate([(2, 3), (9, 9001), (4, 64), (5, 127), (70, 8200), (7, 16384)] * 3):
        x, memory = normal(rows, length), np.full(rows * length + 100, 7, np.float32)
        out = memory[shift : shift + x.size].reshape(x.shape)
        assert_close(compiled(x, out=out), OUTSIDE[name](x.astype(float), -1))
        out[...] = 7
        assert (memory == 7).all()


@pytest.mark.parametrize(("name", "tile", "streaming"), [("softmax", 256, True), ("log_softmax", 64, False)])
def test_short_rows_are_written_in_step_with_the_next_block(name, tile, streaming):
    compiled = overlapped(name, normal(99, tile), tile, block=4, streaming=streaming)
    for length in range(2, tile + 1):
        x = normal(length % 23 + 2, length)
        x[-2] = np.finfo(np.float32).min  # It is redone.
        memory = np.full((len(x) + 1, length + length % 2), 7, np.float32)
        assert_close(compiled(x, out=memory[:-1, :length]), OUTSIDE[name](x.astype(float), -1))
        memory[:-1, :length] = 7
        assert (memory == 7).all()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_product_of_mild_factors_shrinks_out_of_range_and_grows_back(reverse):
    multiply = sf.operator(identity=1)(lambda left, right: left * right)

    @sf.kernel("r n -> r")
    def product(x):
        return multiply.reduce(x, over="n")

    x = np.float32([[0.25] * 200 + [1.0625] * 4573] * 3)[:, :: -1 if reverse else 1].copy()
    for schedule in varied_schedules("cpu", product, x, most=3):
        np.testing.assert_allclose(product.compile(x, schedule=schedule)(x), x.astype(float).prod(-1), rtol=1e-4)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_part_starts_from_a_state_below_the_range_of_float32(streaming):
    x = np.ones((1, 1 << 16), np.float32)
    x[0, 16384 - 250 : 16384], x[0, 16384 : 16384 + 250] = 0.5, 2
    schedule = sf.CpuSchedule("n", "_0", unroll=2, split=16384, streaming=streaming)
    assert (sf.ops.cumprod.compile(x, schedule=schedule)(x)[0, 17000:] == 1).all()


def test_the_product_of_one_part_is_below_the_range_of_float64():
    @sf.kernel("r n -> r")
    def product(x):
        return sf.prod(x, over="n")

    x = np.ones((1, 1 << 14), np.float32)
    x[0, :660], x[0, 4096 : 4096 + 1320], x[0, 8192 : 8192 + 660] = 2, 0.5, 2
    assert product.compile(x, schedule=sf.CpuSchedule("n", "r", unroll=2, split=4096))(x) == 1


def test_a_host_that_only_fills_buffers_writes_nothing_past_a_row():
    @sf.kernel("r n -> r n")
    def shares(x):
        sums = add.scan(sf.exp(-add.scan(x, over="n")), over="n")
        return sums / sf.sum(sums, over="n")

    x, memory = np.abs(normal(40, 200)) / 50, np.full((40, 228), 7, np.float32)
    compiled = shares.compile(x, schedule=sf.CpuSchedule("n", "r", block=4, tile=256, unroll=4, resident=True))
    assert_close(compiled(x, out=memory[:, :200]), shares.reference(x))
    assert (memory[:, 200:] == 7).all()


def test_a_maximum_is_found_at_either_end_whatever_the_address():
    @sf.kernel("r n -> r, r")
    def state(x):
        return online.reduce((x, 1), over="n")

    memory, results = np.empty(4 * 1001 + 16, np.float32), set()
    for shift in range(16):
        x = memory[shift : shift + 4 * 1001].reshape(4, 1001)
        memory[...], x[...] = 99, -1
        x[0, 0], x[1, -1], x[2, 7], x[3, 3], x[3, 20] = 5, 6, 7, 0.0, -0.0
        top, total = state(x)
        assert top.tolist() == [5, 6, 7, 0]
        results.add(top.tobytes() + total.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_redone_row_is_not_overwritten_by_its_late_result(name):
    x = normal(23, 9000)
    x[[0, 5, 6, 22]] = np.finfo(np.float32).min  # The fast code cannot tell such a row from a masked one.
    x[11] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = OUTSIDE[name](x.astype(float), -1)
    assert_close(overlapped(name, x, block=2, streaming=True)(x), expected)


def test_the_busiest_stage_may_be_one_that_only_writes():
    @sf.kernel("r t -> r t, r t")
    def two(x):
        return sf.tanh(x), x / sf.max(add.scan(x, over="t", reverse=True), over="t")

    x = np.abs(normal(40, 3000))
    assert_close(two(x, out=(np.zeros_like(x), np.zeros_like(x))), (np.tanh(x), x / x.sum(-1, float, keepdims=True)))


def test_the_only_earlier_stage_may_be_a_count():
    @sf.kernel("r t, r -> r t")
    def shares(x, start):
        return x / add.reduce(1.0, over="t", initial=start)

    x, start = normal(40, 3000, dtype=float), np.ones(40)
    compiled = shares.compile(x, start, schedule=sf.CpuSchedule("t", tile=4096, resident=True))
    assert_close(compiled(x, start, out=np.zeros_like(x)), x / 3001)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_line_may_end_anywhere_in_a_vector(reverse):
    @sf.kernel("r n -> r n, r")
    def sums(x):
        return add.scan(x, over="n", reverse=reverse), sf.sum(x * x, over="n")

    compiled = sums.compile(normal(3, 200), schedule=sf.CpuSchedule("n", "r", unroll=4, tile=256))
    for length in range(129, 257):
        x, order = np.round(normal(3, length) * 8), slice(None, None, -1 if reverse else 1)
        assert_close(compiled(x), (x[:, order].cumsum(-1)[:, order], (x * x).sum(-1)), tolerance=1e-12)
