"""A result's memory holds the exps between two passes, where rows do not stay on chip."""

import numpy as np
import pytest
from scipy import special
from support import layouts
from support.backends import CPUS, assert_close, normal, slow

import scanfold as sf
from scanfold.dsl.ir import is_map
from scanfold.schedules.cpu_tiling import Tiling
from scanfold.schedules.stages import Stage

ACROSS = sf.CpuSchedule("c", "c", 256, 16, 2)


@sf.kernel("n c -> n c")
def columns(x):
    weights = sf.exp(x - sf.max(x, over="n"))
    return weights / sf.sum(weights, over="n")


def exps(compiled):
    (step,) = compiled.solution.steps
    stages = (n for n in Tiling(step.launch, step.schedule, compiled.target).pipeline.nests if isinstance(n, Stage))
    return sum(is_map(node, "exp", "fexp") and "n" in node.axes for stage in stages for node in stage.nodes)


def awkward_columns(dtype=np.float32):
    x = normal(77, 301, dtype=dtype)
    x[:40, 1], x[:, 2], x[5, 3], x[70, 4], x[76, 300] = -np.inf, -np.inf, np.nan, np.inf, 90
    return x


@pytest.mark.parametrize("schedule", [ACROSS, slow(sf.CpuSchedule("n", "c", 4, 32, 2))], ids=["across", "along"])
@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_each_exp_is_taken_once_and_scaled_once(target, dtype, schedule):
    x = awkward_columns(dtype)
    compiled = columns.compile(x, target=target, schedule=schedule)
    assert exps(compiled) == 1
    with np.errstate(invalid="ignore"):
        assert_close(compiled(x), special.softmax(x.astype(float), 0))


@pytest.mark.parametrize("layout", [layouts.sliced, slow(np.asfortranarray)])
def test_the_result_may_lie_any_way_or_be_the_input(layout):
    x = normal(77, 301)
    compiled, expected = columns.compile(x, schedule=ACROSS), special.softmax(x.astype(float), 0)
    assert_close(compiled(x, out=layout(np.full_like(x, np.nan))), expected)
    assert_close(compiled(x, out=x), expected)


def test_a_narrower_result_is_not_lent():
    assert exps(columns.compile(sf.like((77, 301), "bfloat16"), schedule=ACROSS)) == 2


def test_a_last_pass_that_needs_the_input_too_computes_again():
    kernel = sf.kernel("n c -> n c")(lambda x: sf.exp(x) / sf.sum(sf.exp(x), over="n") + x)
    x = normal(77, 301)
    compiled = kernel.compile(x, schedule=ACROSS)
    assert exps(compiled) == 2
    assert_close(compiled(x), special.softmax(x.astype(float), 0) + x)
