"""What `explain` says."""

import pytest

import scanfold as sf
from scanfold.explaining import explain

everywhere = pytest.mark.parametrize("target", ["cpu", "sm_90"])


@sf.kernel("... n -> ... n")
def safe_softmax(x):
    weights = sf.exp(x - sf.max(x, over="n"))
    return weights / sf.sum(weights, over="n")


@sf.kernel("r c -> r c")
def summed_area(x):
    add = sf.operator(identity=0)(lambda left, right: left + right)
    return add.scan(add.scan(x, over="r"), over="c")


def explained(kernel, *args, target, schedule=None):
    return explain(kernel.spec, kernel.spec.gather(args, {}), target, schedule)


@everywhere
def test_a_selective_scan_is_one_fused_pass(target):
    series, per_step = sf.like((8, 2048, 1000)), sf.like((8, 16, 1000))
    found = explained(sf.ops.selective_scan, series, series, sf.like((2048, 16)), per_step, per_step, target=target)
    (launch,) = found.launches
    assert (launch.sweep, launch.whole, launch.rows, launch.on_chip) == ("t", 1000, 8 * 2048, {"n": 16})
    assert found.least_bytes == 4 * (3 * 8 * 2048 * 1000 + 2048 * 16 + 2 * 8 * 16 * 1000)
    assert found.least_bytes <= found.estimate.bytes_moved < 2 * found.least_bytes
    for words in ("1 launch, 1 pass, fused", "not measurements", "depth of the merge tree", "bound by", found.schedule):
        assert words in str(found)


@everywhere
def test_decoding_attention_is_one_fused_pass(target):
    cache = sf.like((1, 8, 8192, 128))
    assert ", 1 pass, fused" in sf.ops.attention.explain(sf.like((1, 32, 1, 128)), cache, cache, target=target)


@everywhere
def test_what_does_not_fuse_is_said_to_go_through_a_workspace(target):
    found = explained(summed_area, sf.like((1000, 1000)), target=target)
    assert found.workspace_bytes >= 4_000_000
    assert "does not fuse into one: values go through a workspace" in str(found)


def test_the_derived_one_pass_merge_is_printed():
    assert "d = d1 * exp(m1 - m) + d2 * exp(m2 - m)" in safe_softmax.explain(sf.like((2, 1 << 20)))
    assert "derived" not in sf.ops.cumsum.explain(sf.like((2, 1 << 20)))


def test_a_given_schedule_is_explained_with_its_own_costs():
    x, texts = sf.like((4096, 4096)), ["CudaSchedule(along=128, items=32, row='held')", "CudaSchedule(along=128)"]
    held, streamed = (explained(sf.ops.softmax, x, target="sm_90", schedule=text) for text in texts)
    assert "as given" in str(held) and "row='held'" in held.schedule
    assert held.estimate.bytes_moved == 2 * 4 * 4096 * 4096
    assert streamed.estimate.seconds > held.estimate.seconds


def test_an_empty_problem_has_no_launch():
    assert "0 launches" in sf.ops.softmax.explain(sf.like((0, 8)))
    assert sf.ops.softmax.schedules(sf.like((0, 8))) == []
