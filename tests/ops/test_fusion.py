"""The operations that exist to save memory make one pass over the sequence, and store nothing for each step."""

import numpy as np
import pytest

import scanfold as sf
from scanfold.schedules.passes import passes

each_target = pytest.mark.parametrize("target", ["cpu", "sm_90"])


def launches_and_workspace(kernel, axis, target, *args, **kwargs):
    """The launches along `axis`, but for those that only redo a row, and the workspace's bytes."""
    compiled = kernel.compile(*args, target=target, **kwargs)
    launches = [step.launch for step in compiled.solution.steps if step.launch.stores]
    along = [launch for launch in launches if any(axis in node.axes for node in launch.nodes)]
    return along, compiled.solution.workspace_offsets(compiled.problem.sizes)[-1]


@each_target
@pytest.mark.parametrize("length", [1024, 10_240])
def test_the_selective_scan_never_stores_its_states(target, length):
    series, matrix, channel = sf.like((2, 1536, length)), sf.like((2, 16, length)), sf.like(1536)
    arguments = series, series, sf.like((1536, 16)), matrix, matrix, channel, series, channel, True
    launches, workspace = launches_and_workspace(sf.ops.selective_scan, "t", target, *arguments)
    assert [len(passes(launch)) for launch in launches] == [1]
    assert workspace <= 0.2 * 4 * np.prod(series.shape)


@each_target
def test_decoding_attention_reads_its_cache_once_and_stores_no_scores(target):
    cache = sf.like((2, 8, 32_768, 128))
    launches, workspace = launches_and_workspace(sf.ops.attention, "k", target, sf.like((2, 32, 1, 128)), cache, cache)
    assert len(launches) == 1
    assert not any("k" in array.axes for array in launches[0].writes)
    assert workspace < 4 * np.prod((2, 32, 32_768))
