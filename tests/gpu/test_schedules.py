"""Each value of each knob, on each kind of work, at ragged sizes. compute-sanitizer runs these too."""

import pytest
import torch
from support.backends import TARGETS, assert_close, varied_schedules

import scanfold as sf

pytestmark = pytest.mark.gpu
GATE, DATA = (0.9, 1), (-2, 2)
WORK = {
    "short rows": (sf.ops.softmax, {}, [((37, 100), DATA)]),
    "medium rows": (sf.ops.softmax, {}, [((3, 3001), DATA)]),
    "a long row": (sf.ops.softmax, {}, [((1, 70001), DATA)]),
    "a long scan": (sf.ops.linear_recurrence, {}, [((2, 40003), GATE), ((2, 40003), DATA)]),
    "time in the middle": (sf.ops.linear_recurrence, {"axis": 1}, [((2, 515, 37), GATE), ((2, 515, 37), DATA)]),
    "a long scan of channels": (sf.ops.linear_recurrence, {"axis": 1}, [((1, 9001, 16), GATE), ((1, 9001, 16), DATA)]),
    "a selective scan": (
        sf.ops.selective_scan,
        {},
        [((2, 19, 133), DATA), ((2, 19, 133), (0, 1)), ((19, 16), (-2, 0)), ((2, 16, 133), DATA), ((2, 16, 133), DATA)],
    ),
    "decoding": (sf.ops.attention, {}, [((1, 4, 1, 32), DATA), ((1, 2, 1031, 32), DATA), ((1, 2, 1031, 32), DATA)]),
}


@pytest.mark.parametrize("work", WORK)
def test_every_knob_gives_the_reference_and_the_same_bits_twice(gpu, work, monkeypatch):
    monkeypatch.setitem(TARGETS, "gpu", gpu.target)
    kernel, options, inputs = WORK[work]
    tensors = [gpu.uniform(shape, *limits) for shape, limits in inputs]
    expected = kernel.reference(*tensors, **options)
    for schedule in varied_schedules("gpu", kernel, *tensors, **options):
        compiled = kernel.compile(*tensors, target=gpu.target, schedule=schedule, **options)
        first, second = (
            compiled(*tensors, out=tensors[0].new_full(expected.shape, poison)) for poison in (torch.nan, 7)
        )
        assert_close(first, expected, note=repr(schedule))
        assert torch.equal(first, second), schedule
