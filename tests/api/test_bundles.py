"""Tuning on another machine, with the simulator in the GPU's place."""

import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import scanfold as sf
from scanfold import bundles
from scanfold.cli import main
from scanfold.codegen import toolchain
from scanfold.runtime import bundled
from scanfold.runtime.bundled import SIMULATOR

CALL = "scanfold.ops:rms_norm", "--shape", "rows=3,n=70", "--dtype", "bfloat16", "--target", "sm_90"
X = sf.like((3, 70), "bfloat16")


def run_bundle(folder, *words):
    return subprocess.run([sys.executable, "my norm.pyz", *words], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    """A folder with a bundle, and the results of its first slice and of its last."""
    folder = tmp_path_factory.mktemp("bundle")
    assert main(["bundle", *CALL, "--candidates", "2", "-o", str(folder / "my norm.pyz")]) == 0
    slices = []
    for minutes, last_words in (("0", "Not done"), ("9", "Done")):
        done = run_bundle(folder, "--simulate", "--minutes", minutes)
        assert last_words in done.stdout, done.stdout + done.stderr
        slices.append(json.loads((folder / "my norm.results.json").read_text()))
    return folder, *slices


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(tmp_path / "records"))
    return tmp_path / "records"


def saved(tmp_path, results):
    (tmp_path / "results.json").write_text(json.dumps(results))
    return tmp_path / "results.json"


def test_a_bundle_checks_and_times_its_candidates_in_slices(rehearsed):
    _, first, last = rehearsed
    assert (list(first["outcomes"]), first["complete"]) == (["0"], False)
    assert [(found["problem"], found["final"]) for found in last["outcomes"].values()] == [("", True)] * 2
    assert last["complete"] and last["device"] == SIMULATOR


def test_a_bundle_needs_only_numpy_to_start(rehearsed):
    script = (
        "import sys; sys.path[:0] = sys.argv[1:]; import scanfold.runtime.bundled as b; print(b.__file__, *sys.modules)"
    )
    command = [sys.executable, "-S", "-c", script, "my norm.pyz", Path(np.__file__).parents[1]]
    printed = subprocess.run(command, cwd=rehearsed[0], capture_output=True, text=True, check=True).stdout
    assert "my norm.pyz" in printed
    loaded = {name.partition(".")[0] for name in printed.split()[2:]} - set(sys.stdlib_module_names)
    assert {name for name in loaded if not name.startswith("_")} == {"numpy", "scanfold"}


def test_a_bundle_keeps_results_that_are_not_its_own(rehearsed, tmp_path):
    path = saved(tmp_path, {**rehearsed[2], "bundle": "another"})
    before, done = path.read_text(), run_bundle(rehearsed[0], "--simulate", "--results", path)
    assert done.returncode == 1 and "another bundle" in done.stderr
    assert path.read_text() == before


def test_results_from_a_gpu_become_the_schedule_of_its_architecture(rehearsed, tmp_path):
    outcomes = {"0": {"seconds": 2e-6}, "1": {"seconds": 1e-6}}
    results = {**rehearsed[2], "device": "Example GPU", "outcomes": outcomes}
    assert main(["import", str(saved(tmp_path, results))]) == 0
    explanation = sf.ops.rms_norm.explain(X, target="sm_90")
    assert f"Schedule: {results['contest']['schedules'][1]}" in explanation
    assert "measured at 1 us on Example GPU" in explanation


def test_a_rehearsal_is_never_stored(rehearsed, records):
    with pytest.warns(UserWarning, match="nothing is stored"):
        assert bundles.take(rehearsed[0] / "my norm.results.json").path is None
    assert not records.exists()


@pytest.mark.parametrize(
    "changes",
    [{"version": 2}, {"contest": {}}, {"outcomes": {"7": {"seconds": 1}}}, {"outcomes": []}, {"date": 3}],
    ids=str,
)
def test_damaged_results_are_refused(rehearsed, tmp_path, records, changes):
    with pytest.raises(sf.ArgumentError, match="is not the .results.json"):
        bundles.take(saved(tmp_path, {**rehearsed[2], "device": "Example GPU", **changes}))
    assert not list(records.glob("*.json"))


@pytest.mark.slow
def test_nvcc_builds_a_candidate_whose_launcher_loads(rehearsed, tmp_path):
    with zipfile.ZipFile(rehearsed[0] / "my norm.pyz") as archive:
        bundle = pickle.loads(archive.read(bundled.CONTENTS))
    command = str(toolchain.nvcc()), *bundle.flags
    module = replace(bundle.modules[0], command=command, library=tmp_path / "candidate.so", device="cpu")
    module.build()
    with pytest.raises(sf.ToolchainError, match="a pointer is null"):
        module.bind(corner=False)(0, 1e-6, 0)
