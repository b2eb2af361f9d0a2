"""Schedules pasted back as text."""

import pytest

import scanfold as sf
from scanfold.runtime.dispatch import resolve_target
from scanfold.schedules.cuda import CudaSchedule
from scanfold.schedules.parsing import as_schedule, parse

GPU = resolve_target("sm_90")


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_long_row_has_dozens_of_schedules_and_each_reads_back(target):
    schedules = sf.ops.softmax.schedules(sf.like((8, 100_000)), target=target)
    assert len(set(schedules)) == len(schedules) >= 24
    assert [parse(repr(schedule), resolve_target(target)) for schedule in schedules] == schedules


@pytest.mark.parametrize(
    "text",
    [
        "  sf.CudaSchedule( along = 32,\r\n row = 'held', ),\n",
        "CudaSchedule(along=32,\u00a0row=“held”)",
        "CudaSchedule(along=32, row='held')  (final, default)",
    ],
)
def test_text_as_people_paste_it(text):
    assert parse(text, GPU) == CudaSchedule(along=32, row="held")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read"),
        ("CudaSchedule(threads=int('64'))", "cannot read"),
        ("CudaSchedule(64)", "knob=value"),
        ("CudaSchedule(thread=64)", "no knob `thread`. It has: threads"),
        ("CudaSchedule(threads=64.0)", "of type int"),
        ("CudaSchedule(threads=True)", "of type int"),
        ("CudaSchedule(row='kept')", "'held' or 'streamed'"),
        ("CpuSchedule(lanes='n')", "for sm_90 are CudaSchedule"),
        ("(" * 5000, "at most 1,000 characters"),
        (64, "not a schedule"),
    ],
)
def test_other_text_is_refused_and_never_run(text, message):
    with pytest.raises(sf.ArgumentError, match=message):
        as_schedule(text, GPU)
