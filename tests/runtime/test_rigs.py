"""The rig, with real worker processes and candidates that misbehave."""

import time
from math import inf

import numpy as np
import pytest
from support.candidates import RunningSum

import scanfold as sf
from scanfold.runtime.rigs import Patience, Rig
from scanfold.runtime.workloads import workload
from scanfold.schedules.search import OutOfTime, Rejected


def rig_for(x, *faults):
    spec = sf.ops.cumsum.spec
    values = spec.gather([x], {})
    data, sizes = workload(spec.problem(values), values, {})
    return Rig([RunningSum(x.shape, (sizes["_0"], sizes["n"]), fault) for fault in faults], data, "cpu", 2)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("writes half", "unwritten"),
        ("skips the last", "unwritten"),
        ("exclusive", "off the reference"),
        ("wrong when large", "at full size"),
        ("clobbers", "wrong"),
        ("crashes", "crashed: Segmentation fault"),
        ("hangs", "hung"),
    ],
)
def test_a_faulty_candidate_is_rejected_and_the_next_one_runs(fault, reason):
    x = np.random.default_rng(0).standard_normal((3000, 100), np.float32)
    before = x.copy()
    with rig_for(x, "", fault) as rig:
        rig.check(0, inf)
        if fault == "hangs":
            rig.running = Patience(first=0.5, least=30)
        with pytest.raises(Rejected, match=reason):
            rig.check(1, inf)
        rig.running = Patience(first=30, least=30)
        rig.check(0, inf)
        assert rig.time(0, inf) > 0
    np.testing.assert_array_equal(x, before)


def test_builds_that_fail_do_not_stop_the_others():
    with rig_for(sf.like((4, 8)), "build raises", "build crashes", "", "") as rig:
        problems = rig.build(dict.fromkeys(range(4), inf))
    assert "no such instruction" in problems[0]
    assert "crashed: Aborted" in problems[1]
    assert problems[2] == problems[3] == ""


def test_a_build_that_hangs_is_ended():
    with rig_for(sf.like((4, 8)), "build hangs") as rig:
        rig.building = Patience(first=0.3, least=0.3)
        assert "did not compile within" in rig.build({0: inf})[0]


def test_the_end_of_the_budget_blames_no_candidate():
    with rig_for(sf.like((4, 8)), "build hangs", "hangs", "") as rig:
        assert rig.build({0: time.monotonic() + 0.3}) == {}
        rig.check(2, inf)
        with pytest.raises(OutOfTime):
            rig.check(1, time.monotonic() + 0.3)
