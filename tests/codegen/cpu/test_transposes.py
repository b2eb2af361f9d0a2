"""Short rows that go straight from their arrays across the lanes, and back."""

import numpy as np
import pytest
from support.backends import CPUS, assert_close, normal, slow
from support.layouts import sliced

import scanfold as sf
from scanfold.schedules.cpu_tiling import Tiling


@pytest.mark.parametrize("target", CPUS, ids=str)
@pytest.mark.parametrize(
    ("tile", "dtype"), [(32, np.float32), slow(4, np.float32), slow(16, np.float64), slow(64, np.float16)]
)
def test_every_length_in_whole_and_ragged_blocks(target, tile, dtype):
    schedule, like = sf.CpuSchedule("_0", "_0", block=32, tile=tile, resident=True), sf.like((70, tile), dtype)
    compiled = sf.ops.linear_recurrence.compile(like, like, schedule=schedule, target=target)
    (step,) = compiled.solution.steps
    assert len(Tiling(step.launch, step.schedule, target).direct) == 3
    for length in range(tile // 2 + 1, tile + 1):
        gains, values = np.tanh(normal(70, length, dtype=dtype, seed=1)), normal(70, length, dtype=dtype)
        expected, out = values.astype(float), sliced(np.zeros_like(values))
        for t in range(1, length):
            expected[:, t] += gains[:, t] * expected[:, t - 1]
        assert_close(compiled(sliced(gains), values, out=out), expected)
        assert np.isnan(out.base).sum() == 3 * 70
