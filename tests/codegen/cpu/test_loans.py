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
BY_PARTS = sf.CpuSchedule("c", "c", 512, 16, 2, split=32)


@sf.kernel("n c -> n c")
def columns(x):
    weights = sf.exp(x - sf.max(x, over="n"))
    return weights / sf.sum(weights, over="n")


def exps(compiled):
    tilings = (Tiling(step.launch, step.schedule, compiled.target) for step in compiled.solution.steps)
    stages = (nest for tiling in tilings for nest in tiling.pipeline.nests if isinstance(nest, Stage))
    return sum(is_map(node, "exp", "fexp") and "n" in node.axes for stage in stages for node in stage.nodes)


def awkward_columns(dtype=np.float32):
    x = normal(77, 301, dtype=dtype)
    x[:, 5] += np.linspace(-150, 150, 77)
    x[:40, 1], x[:, 2], x[5, 3], x[70, 4], x[76, 300] = -np.inf, -np.inf, np.nan, np.inf, 90
    return x


@pytest.mark.parametrize(
    "schedule",
    [ACROSS, BY_PARTS, slow(sf.CpuSchedule("n", "c", 4, 32, 2)), slow(sf.CpuSchedule("n", "c", 4, 32, 2, True, 32))],
    ids=["across", "across by parts", "along", "along by parts"],
)
@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
@pytest.mark.parametrize("target", CPUS, ids=str)
def test_each_exp_is_taken_once_and_scaled_once(target, dtype, schedule):
    x = awkward_columns(dtype)
    compiled = columns.compile(x, target=target, schedule=schedule)
    assert exps(compiled) == 1
    with np.errstate(invalid="ignore"):
        assert_close(compiled(x), special.softmax(x.astype(float), 0))


@pytest.mark.parametrize("layout", [layouts.sliced, slow(np.asfortranarray)])
@pytest.mark.parametrize("schedule", [ACROSS, slow(BY_PARTS)])
def test_the_result_may_lie_any_way_or_be_the_input(layout, schedule):
    x = normal(77, 301)
    compiled, expected = columns.compile(x, schedule=schedule), special.softmax(x.astype(float), 0)
    assert_close(compiled(x, out=layout(np.full_like(x, np.nan))), expected)
    assert_close(compiled(x, out=x), expected)


def test_a_narrower_result_is_not_lent():
    assert exps(columns.compile(sf.like((77, 301), "bfloat16"), schedule=ACROSS)) == 2


@pytest.mark.parametrize("schedule", [ACROSS, slow(BY_PARTS)])
def test_a_last_pass_that_needs_the_input_too_computes_again(schedule):
    kernel = sf.kernel("n c -> n c")(lambda x: sf.exp(x) / sf.sum(sf.exp(x), over="n") + x)
    x = normal(77, 301)
    compiled = kernel.compile(x, schedule=schedule)
    assert exps(compiled) == 2
    assert_close(compiled(x), special.softmax(x.astype(float), 0) + x)
