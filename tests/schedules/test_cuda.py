"""The CUDA schedules: which exist, which the model picks, and which are refused."""

import pytest

import scanfold as sf
from scanfold.schedules import cuda, targets
from scanfold.schedules.choice import Choices
from scanfold.schedules.cuda import CudaSchedule
from scanfold.schedules.parsing import parse

HOPPER = targets.architecture("sm_90")


def choices(kernel, *shapes, target=HOPPER, **options):
    problem = kernel.spec.problem(kernel.spec.gather([sf.like(shape, "float32") for shape in shapes], options))
    return Choices(problem.program, problem.sizes, target)


def test_a_long_row_has_dozens_of_schedules_of_every_kind_which_read_back():
    space = [schedule for schedule, _ in choices(sf.ops.cumsum, (4, 65536)).ranked()]
    assert len(space) >= 24
    assert {schedule.row for schedule in space} == {"held", "streamed", "split", "chained"}
    assert [parse(repr(schedule), HOPPER) for schedule in space] == space


def test_a_long_softmax_is_held_by_a_cluster_only_where_there_are_clusters():
    schedule, estimate = choices(sf.ops.softmax, (512, 262144)).ranked()[0]
    assert (schedule.row, schedule.blocks) == ("held", 8)
    assert estimate.bytes_moved == 2 * 4 * 512 * 262144
    older = choices(sf.ops.softmax, (512, 262144), target=targets.architecture("sm_80"))
    assert all(schedule.row != "held" for schedule, _ in older.ranked())


def test_one_long_scan_looks_back_and_a_selective_scan_is_staged():
    assert choices(sf.ops.linear_recurrence, (1 << 27,), (1 << 27,)).solve().schedule.row == "chained"
    series, per_step = (8, 2048, 4096), (8, 16, 4096)
    solution = choices(sf.ops.selective_scan, series, series, (2048, 16), per_step, per_step).solve()
    assert solution.schedule.staged and solution.schedule.along == 1
    assert len(solution.steps) == 1 and not solution.workspaces


def test_real_register_counts_change_the_estimate():
    found = choices(sf.ops.softmax, (65536, 1024))
    lean, spilling = (
        cuda.estimate(found.main, found.sizes, CudaSchedule(128, 32, 32, "held"), HOPPER, [counts])
        for counts in ((48, 0), (255, 2000))
    )
    assert lean.limit <= lean.seconds < spilling.seconds


def test_a_schedule_for_a_shorter_row_streams_a_longer_one():
    assert choices(sf.ops.softmax, (8, 5000)).solve(CudaSchedule(32, 32, 4, "held")).schedule == CudaSchedule(32, 32, 4)


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (CudaSchedule(threads=96), "power of two"),
        (CudaSchedule(items=0), "power of two"),
        (CudaSchedule(64, 128), "at least `along`"),
        (CudaSchedule(row="held", blocks=16), "at most 8 blocks"),
        (CudaSchedule(row="chained", staged=2), "`staged` is 0 or 1"),
        (CudaSchedule(row="held", staged=1), "cannot be staged"),
        (CudaSchedule(1024, 1, 16, staged=64), "shared memory"),
    ],
)
def test_an_illegal_schedule_is_refused_with_its_cause(schedule, words):
    with pytest.raises(sf.ArgumentError, match=words):
        choices(sf.ops.cumsum, (4096, 4096)).solve(schedule)
