"""Tuning records: what they are keyed by, and that none is ever lost."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import scanfold as sf
from scanfold.schedules import records
from scanfold.schedules.choice import Choices
from scanfold.schedules.cuda import CudaSchedule
from scanfold.schedules.records import Record
from scanfold.schedules.targets import Target, host

# Users have files like this one, so it is never edited. Its figures are made up.
VERSION_1 = Path(__file__).parent / "records" / "version_1.json"
WIDE, NARROW = CudaSchedule(256, 64, 16, "held"), CudaSchedule(128, 128, 8, "held")
BARE, CARD = Target("cuda", "sm_90"), Target("cuda", "sm_90", "Example GPU")
RECORD = Record("sm_90", "Example GPU", {"_0": 4096, "n": 1024}, repr(WIDE), True, 1e-5, {}, "2026-01-01", "0.1.0")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(tmp_path))
    return tmp_path


def choices(target=CARD, shape=(4096, 1024), dtype="float32", kernel=sf.ops.softmax):
    problem = kernel.spec.problem(kernel.spec.gather([sf.like(shape, dtype)], {}))
    return Choices(problem.program, problem.sizes, target)


def store(**changes):
    return records.store(records.facts(choices().program), replace(RECORD, **changes))


def test_a_record_serves_its_program_dtype_bucket_and_architecture_alone():
    store()
    assert records.best(choices()) == records.best(choices(shape=(2049, 513))) == WIDE
    assert records.best(choices(shape=(4096, 512))) is None
    assert records.best(choices(dtype="bfloat16")) is None
    assert records.best(choices(kernel=sf.ops.log_softmax)) is None
    assert records.best(choices(Target("cuda", "sm_80"))) is None
    assert records.buckets(choices().program, BARE) == [{"_0": 4096, "n": 1024}]


def test_a_device_prefers_its_own_measurement_and_then_any_other_to_an_estimate():
    store()
    store(device="", measured=False, schedule=repr(NARROW), date="2026-06-01")
    assert records.best(choices()) == records.best(choices(BARE)) == WIDE
    store(device="Other GPU", schedule=repr(NARROW), date="2026-06-01")
    assert records.best(choices()) == WIDE
    assert records.best(choices(BARE)) == NARROW


def test_a_cpu_ignores_what_another_model_measured():
    schedule = choices(host()).ranked()[-1][0]
    store(arch=host().arch, device="Other CPU", schedule=repr(schedule))
    assert records.best(choices(host())) is None
    store(arch=host().arch, device=records.device_name(host()), schedule=repr(schedule))
    assert records.best(choices(host())) == schedule


def test_the_later_measurement_stays_whichever_is_stored_last():
    store(schedule=repr(NARROW), date="2026-06-01")
    path = store()
    assert [entry["schedule"] for entry in json.loads(path.read_text())["records"]] == [repr(NARROW)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens_however_it_was_saved(folder, encoding):
    path = folder / f"renamed-{choices().program.digest}.json"
    path.write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    record, schedule = records.lookup(choices())
    assert (schedule, record.seconds, record.sizes) == (WIDE, 1.5e-05, {"_0": 4000, "n": 1000})


def test_keys_that_a_later_release_adds_are_kept():
    path = store()
    content = json.loads(path.read_text())
    content["note"] = content["records"][0]["clock"] = "later"
    path.write_text(json.dumps(content))
    store(device="Other GPU")
    content = json.loads(path.read_text())
    assert content["note"] == content["records"][0]["clock"] == "later"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[:100], "line"),
        (lambda text: "<<<<<<< HEAD\n" + text, "line 1"),
        (lambda text: "[]", '"format"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace('"n": 1024', '"n": "1024"'), '"bucket"'),
    ],
)
def test_a_damaged_or_newer_file_is_reported_and_left_as_it_is(spoil, reason):
    path = store()
    path.write_text(spoiled := spoil(path.read_text()))
    with pytest.warns(UserWarning, match=reason):
        assert records.best(choices()) is None
        assert store(schedule=repr(NARROW)) != path
        assert records.best(choices()) == NARROW
    assert path.read_text() == spoiled


@pytest.mark.parametrize("text", ["CudaSchedule(warps=4)", "CudaSchedule(threads=48)", "Older(1)"])
def test_a_schedule_that_no_longer_serves_falls_back_to_the_model(text):
    store(schedule=text)
    with pytest.warns(UserWarning, match="ignoring a tuning record"):
        assert "cost model's choice" in sf.ops.softmax.explain(sf.like((4096, 1024)), target="sm_90")


def test_concurrent_tuners_lose_no_record():
    script = f"""
import sys
from dataclasses import replace
from scanfold.schedules.records import Record, store
print(flush=True), input()
for size in range(20):
    store({records.facts(choices().program)!r}, replace({RECORD!r}, device=sys.argv[1], bucket={{"n": size}}))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    tuners = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "abc"]
    for tuner in tuners:
        tuner.stdout.readline()
    for tuner in tuners:
        tuner.stdin.write(b"\n")
        tuner.stdin.close()
    assert [tuner.wait() for tuner in tuners] == [0, 0, 0]
    assert len(json.loads(store().read_text())["records"]) == 61


def test_a_folder_that_cannot_be_written_is_named_with_the_schedule(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(folder / "file" / "records"))
    assert records.best(choices()) is None
    with pytest.raises(sf.ToolchainError, match="SCANFOLD_RECORDS_DIR.*threads=256"):
        store()
