"""What a scan fetches is what it has yet to read."""

import pytest

import scanfold as sf
from scanfold.schedules.cpu_prefetches import prefetches
from scanfold.schedules.cpu_tiling import Tiling

TARGETS = pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])


def fetched(shape, schedule, target, **options):
    x = sf.like(shape)
    compiled = sf.ops.linear_recurrence.compile(x, x, schedule=schedule, target=target, **options)
    (step,) = compiled.solution.steps
    return prefetches(Tiling(step.launch, step.schedule, compiled.target))


@TARGETS
@pytest.mark.parametrize(("tile", "onward"), [(512, True), (4096, False), (16384, False)])
def test_a_short_reverse_row_fetches_the_next_and_a_long_one_itself(tile, onward, target):
    found = fetched((64, tile), sf.CpuSchedule("t", "_0", 4, tile, 2, True), target, reverse=True)
    assert len(found) == 3
    assert all(wanted.distance > tile if onward else wanted.distance < 0 for wanted in found)


@TARGETS
def test_short_reverse_columns_fetch_the_next_batch_if_the_block_has_them_all(target):
    found = fetched((50, 20, 100), sf.CpuSchedule("_1", "_1", 128, 32, 1, True), target, axis=1, reverse=True)
    assert len(found) == 3
    assert all(wanted.covering > 32 for wanted in found)


@TARGETS
def test_a_wide_block_fetches_within_its_row(target):
    found = fetched((4, 100, 2048), sf.CpuSchedule("_1", "_1", 2048, 64, 4), target, axis=1)
    assert {(wanted.axis, wanted.distance) for wanted in found} == {("_1", 512)}
