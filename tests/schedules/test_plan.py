"""What fuses into one launch, and how a launch is cut into passes and stages."""

import numpy as np
import pytest

import scanfold as sf
from scanfold.backward import backward_call
from scanfold.dsl.ir import is_map
from scanfold.schedules import hazards, stages, targets
from scanfold.schedules.choice import Choices
from scanfold.schedules.cpu_tiling import Tiling
from scanfold.schedules.passes import passes
from scanfold.schedules.plan import grades


def choices(kernel, *shapes, backward=False, **options):
    spec, values = kernel.spec, kernel.spec.gather([sf.like(shape) for shape in shapes], options)
    if backward:
        spec, values = backward_call(spec, values, True)
    problem = spec.problem(values)
    return Choices(problem.program, problem.sizes, targets.host()), problem.sizes


def scan_shapes(length):
    return (2, 1536, length), (2, 1536, length), (1536, 16), (2, 16, length), (2, 16, length)


def test_the_selective_scan_is_one_pass_with_no_workspace():
    found, _ = choices(sf.ops.selective_scan, *scan_shapes(1024))
    (launch,) = found.launches
    assert (launch.sweep, launch.inner, len(passes(launch))) == ("t", (("n", 16),), 1)
    assert not found.solve().workspaces


def test_decoding_attention_is_one_pass_over_the_keys():
    found, _ = choices(sf.ops.attention, (1, 32, 1, 128), (1, 8, 8192, 128), (1, 8, 8192, 64))
    (launch,) = found.launches
    assert (launch.sweep, dict(launch.inner), len(passes(launch))) == ("k", {"e": 128, "v": 64}, 1)


def test_the_backward_scan_replays_states_from_checkpoints():
    found, _ = choices(sf.ops.selective_scan, *scan_shapes(1024), backward=True)
    forward, reverse = passes(found.main)
    assert (forward.reverse, reverse.reverse) == (False, True)
    assert forward.checkpointed == reverse.replayed != ()


@pytest.mark.parametrize("backward", [False, True])
def test_the_workspace_of_attention_is_linear_in_the_length(backward):
    def workspace(length):
        found, sizes = choices(sf.ops.attention, *[(1, 4, length, 64)] * 3, backward=backward)
        return found.solve().workspace_offsets(sizes)[-1]

    assert workspace(16384) <= 8 * (4 * 16384 * 64 * 4)


def test_folds_along_two_long_axes_go_through_a_workspace():
    @sf.kernel("i j -> i j")
    def centred(x):
        rows = x - sf.max(x, over="j")
        return rows - sf.min(rows, over="i")

    x = np.random.default_rng(0).random((600, 700), np.float32)
    rows = x - x.max(1, keepdims=True)
    np.testing.assert_array_equal(centred(x), rows - rows.min(0))
    assert len(choices(centred, x.shape)[0].launches) > 1


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [(sf.ops.softmax, [(64, 1024)]), (sf.ops.logcumsumexp, [(64, 1024)]), (sf.ops.selective_scan, scan_shapes(1024))],
)
def test_the_default_schedule_takes_one_exp_an_element(kernel, shapes):
    (step,) = choices(kernel, *shapes)[0].solve().steps
    nests = Tiling(step.launch, step.schedule, targets.host()).pipeline.nests
    nodes = [node for nest in nests if isinstance(nest, stages.Stage) for node in nest.nodes]
    assert sum(is_map(node, "exp", "fexp", "fexp2") for node in nodes) == 1


def test_a_steep_exponent_is_still_right():
    u, A = np.ones((1, 9, 3), np.float32), np.full((9, 2), -1, np.float32)
    A[4, 1], matrix = 80, np.ones((1, 2, 3), np.float32)
    delta = u * np.float32([1, 1, 0])
    np.testing.assert_allclose(
        sf.ops.selective_scan(u, delta, A, matrix, matrix)[0, :, 2], (np.exp(A) + 1).sum(1), rtol=1e-5
    )


@pytest.mark.parametrize(
    "change", [{"tile": 100}, {"unroll": 3}, {"block": 0}, {"rows": "x"}, {"lanes": "x"}, {"tile": 1 << 40}]
)
def test_an_illegal_schedule_is_refused(change):
    with pytest.raises(sf.ArgumentError, match="does not fit"):
        sf.ops.softmax.compile(sf.like((8, 100)), schedule=sf.CpuSchedule(**{"lanes": "n", **change}))


def test_only_channels_and_short_rows_are_told_apart_within_a_bucket():
    def graded(shape, axis):
        found, sizes = choices(sf.ops.cumsum, shape, axis=axis)
        return sorted(grades(found.program, sizes).values())

    assert graded((700, 3000), 0) == [1024, 2560]
    assert graded((700, 3000), 1) == [1024, 4096]
    assert graded((700, 100), 1) == [112, 1024]


def test_the_checks_of_a_streamed_backward_take_no_pass_of_their_own():
    found, _ = choices(sf.ops.linear_recurrence, (8, 4096), (8, 4096), backward=True)
    checked = hazards.checked(found.main, found.main, 64)
    assert checked.redo and [trip.reverse for trip in passes(checked)] == [False, True]
