"""Sums of exps that follow the maximum strip by strip, wherever that rises."""

import numpy as np
import pytest
from scipy import special
from support.backends import CPUS, assert_close, normal, slow

import scanfold as sf
from scanfold.ops.softmaxes import online
from scanfold.schedules.cpu_pivots import STRIP
from scanfold.schedules.cpu_tiling import Tiling

LENGTH = 5 * STRIP + 77


def long_rows(kernel, *data, runs=True, target=None, rows="r", **knobs):
    schedule = sf.CpuSchedule("n", rows, **{"tile": 16384, "unroll": 4, "resident": True} | knobs)
    compiled = kernel.compile(*data, schedule=schedule, target=target)
    (step,) = compiled.solution.steps
    assert bool(Tiling(step.launch, step.schedule, compiled.target).pivots) == runs
    return compiled


def awkward_rows(dtype=np.float32):
    x = normal(10, LENGTH, dtype=dtype)
    x[0] += np.linspace(0, 30, LENGTH)
    x[1] += np.repeat([5, 0, 9, 2, 14, 20], STRIP)[:LENGTH]
    x[2, : 2 * STRIP + 5], x[3, STRIP:], x[4, : 3 * STRIP] = -np.inf, -np.inf, -1e9
    x[5, -1], x[6, STRIP - 1], x[7, STRIP] = 500, 20, 20
    x[8] += 1e6
    return x


@pytest.mark.parametrize(("block", "streaming"), [(1, True), (4, False)])
@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_each_share_is_right_at_every_alignment(target, dtype, block, streaming):
    x, memory, bits = awkward_rows(dtype), np.empty(10 * LENGTH + 16, dtype), set()
    compiled = long_rows(sf.ops.softmax, x, rows="_0", target=target, block=block, streaming=streaming)
    for shift in range(16):
        out = compiled(x, out=memory[shift : shift + x.size].reshape(x.shape))
        np.testing.assert_allclose(out, special.softmax(x.astype(float), -1), rtol=40 * np.finfo(dtype).eps, atol=1e-40)
        bits.add(out.tobytes())
    assert len(bits) == 1


@pytest.mark.parametrize("special_value", [np.nan, np.inf])
def test_a_special_value_in_any_strip_spoils_its_row_alone(special_value):
    x = normal(8, LENGTH)
    x[range(6), range(50, LENGTH, STRIP)] = special_value
    got = long_rows(sf.ops.softmax, x, rows="_0")(x)
    assert np.isnan(got[:6]).all()
    assert_close(got[6:], special.softmax(x[6:].astype(float), -1))


def test_a_maximum_that_rises_in_every_strip_adds_no_error():
    x = np.linspace(0, 0.01, 1 << 20, dtype=np.float32)[None].repeat(2, 0)
    got = long_rows(sf.ops.softmax, x, rows="_0", tile=1 << 20)(x)
    np.testing.assert_allclose(got, special.softmax(x.astype(float), -1), rtol=5e-7)


def test_an_axis_may_have_any_name():
    @sf.kernel("scales n -> scales n")
    def shares(x):
        m, d = online.reduce((x, 1), over="n")
        return sf.exp(x - m) / d

    x = awkward_rows()
    assert_close(long_rows(shares, x, rows="scales", block=4)(x), special.softmax(x.astype(float), -1))


@sf.kernel("r n, r n -> r, r n, r")
def weighted(x, v):
    top = sf.max(x, over="n")
    weights = sf.exp(x - top)
    total = sf.sum(weights, over="n")
    return sf.sum(weights * v, over="n") / total, v * weights / total, sf.sum(v, over="n")


@sf.kernel("r n, r n -> r")
def entropy(x, v):
    logs = x - sf.max(x, over="n")
    total = sf.sum(sf.exp(logs), over="n")
    return sf.log(total) - sf.sum(sf.exp(logs) * logs, over="n") / total


@sf.kernel("r n, r n -> r n")
def resumed(x, v):
    m, d = online.reduce((x, 1), over="n", initial=(3.0, 1000.0))
    return sf.exp(x - m) / d


@pytest.mark.parametrize(("kernel", "runs"), [(weighted, True), (entropy, False), (resumed, False)])
def test_only_plain_multiples_of_the_weights_are_scaled(kernel, runs):
    x, v = np.maximum(awkward_rows(), -60), normal(10, LENGTH, seed=1) + 2
    expected = kernel.reference(x.astype(float), v.astype(float))
    assert_close(long_rows(kernel, x, v, runs=runs)(x, v), expected)
