"""`k.tune`, from the call to the record that later calls use."""

import json

import numpy as np
import pytest

import scanfold as sf
from scanfold import tuning
from scanfold.runtime.rigs import Rig
from scanfold.schedules.choice import Choices


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(tmp_path / "records"))
    return tmp_path / "records"


def decaying():
    """A kernel that cannot be pickled, and that updates an argument in place."""
    affine = sf.operator(identity=(1, 0))(lambda left, right: (right[0] * left[0], right[0] * left[1] + right[1]))
    return sf.kernel("... t, () -> ... t", updates="x")(lambda x, rate: affine.scan((rate, x), over="t")[1])


def tuned(kernel, *args, target=None, most=3):
    return tuning.tune(kernel.spec, kernel.spec.gather(args, {}), target, 600, most)


def data():
    return np.random.default_rng(0).standard_normal((6, 300), np.float32)


def test_it_times_schedules_on_copies_and_later_calls_take_the_best(tmp_path):
    kernel, x = decaying(), data()
    report = tuned(kernel, x, 0.9)
    np.testing.assert_array_equal(x, data())
    assert report.measured and len(report.trials) == 3
    assert all(trial.final and not trial.problem for trial in report.trials)
    assert report.trials[0].seconds == min(trial.seconds for trial in report.trials)
    assert report.best in kernel.schedules(x, 0.9)
    assert json.loads(report.path.read_text())["records"][0]["schedule"] == repr(report.best)
    assert decaying().compile(x[:5], 0.5).schedule == report.best
    assert "measured at" in kernel.explain(x, 0.9)
    assert "of the limit, which is estimated" in str(report)
    report.plot(tmp_path / "trials.svg")
    assert "a plain copy (measured)" in (tmp_path / "trials.svg").read_text()


def test_channels_that_only_a_later_candidate_compiles_in_keep_their_number(monkeypatch):
    def two(choices, ranked=Choices.ranked):
        found = ranked(choices)
        return [next(p for p in found if p[0].split and bool(p[0].channels) == held) for held in (False, True)]

    monkeypatch.setattr(Choices, "ranked", two)
    report = sf.ops.cumsum.tune(sf.like((20_000, 24)), axis=0, budget=60)
    assert [trial.problem for trial in report.trials] == ["", ""]


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    check = Rig.check

    def interrupted(rig, candidate, end):
        if candidate:
            raise KeyboardInterrupt
        check(rig, candidate, end)

    monkeypatch.setattr(Rig, "check", interrupted)
    report = tuned(decaying(), data(), 0.9)
    assert report.interrupted and report.measured and report.path.exists()
    assert [trial.schedule for trial in report.trials] == [report.default]


def test_a_bare_architecture_is_ranked_by_the_model_with_real_register_counts():
    x = sf.like((64, 256))
    sf.ops.logsumexp.compile(x, target="sm_90")
    report = tuned(sf.ops.logsumexp, x, target="sm_90", most=2)
    assert not report.measured
    assert all(trial.seconds is None and 8 <= trial.registers <= 255 for trial in report.trials)
    assert "is an estimate by the cost model: nothing was timed" in str(report)
    assert "not timed" in sf.ops.logsumexp.explain(x, target="sm_90")


def test_without_a_cuda_compiler_the_model_alone_ranks(monkeypatch):
    monkeypatch.setattr(tuning, "_has_compiler", lambda arch: False)
    report = sf.ops.softmax.tune(sf.like((8, 100_000)), target="sm_80", budget=1)
    estimates = [trial.estimate for trial in report.trials]
    assert len(estimates) >= 24 and estimates == sorted(estimates)
    assert not report.measured and report.trials[0].registers is None


@pytest.mark.parametrize(
    ("shape", "budget", "message"),
    [
        ((4, 8), 0, "seconds above 0"),
        ((4, 8), float("nan"), "seconds above 0"),
        ((4, 8), "30", "seconds above 0"),
        ((0, 8), 30, "nothing to tune"),
        ((1 << 24, 1 << 24), 30, "this machine has"),
    ],
)
def test_what_cannot_be_tuned_is_refused_and_nothing_is_stored(folder, shape, budget, message):
    with pytest.raises(sf.ArgumentError, match=message):
        sf.ops.softmax.tune(sf.like(shape), budget=budget)
    assert not folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cross_entropy", [sf.like((700, 5003), "bfloat16"), sf.like(700, "int64")]),
        ("cummax", [sf.like((3, 3_000_001), "float16")]),
        ("linear_recurrence", [sf.like((9, 70_000), "complex64")] * 2),
        ("selective_scan", [*[sf.like((2, 70, 900))] * 2, sf.like((70, 16)), *[sf.like((2, 16, 900))] * 2]),
        ("attention", [sf.like((2, 4, 1, 64)), *[sf.like((2, 2, 9000, 64))] * 2]),
    ],
)
def test_no_right_schedule_is_rejected(name, arguments, backward):
    report = getattr(sf.ops, name).tune(*arguments, budget=20, backward=backward)
    assert [(trial.schedule, trial.problem) for trial in report.trials if trial.problem] == []
