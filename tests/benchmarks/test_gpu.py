"""The GPU suite, as far as it runs without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import peers, tables
from benchmarks.gpu.cases import cases
from benchmarks.gpu.measuring import Session, call_of
from scanfold.schedules import records, targets
from scanfold.schedules.choice import Choices

ROOT = Path(__file__).parents[2]


def test_the_rows_have_the_stated_sizes_in_both_dtypes():
    assert len({case.name for case in cases()}) == len(cases()) == 2 * len(cases("bfloat16"))
    for case in cases("selective_scan float32"):
        spec, values = call_of(case)
        assert spec.problem(values).sizes == {"b": 8, "d": 2048, "t": 4096, "n": 16}


def test_a_row_is_checked_against_its_peers_and_timed_beside_them(monkeypatch):
    found = {"torch": peers._doubling_scan, "wrong": lambda a, b: a * b, "absent": peers._mamba_scan}
    monkeypatch.setattr(peers, "peers", lambda case, device: found)
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)
    row = Session("sm_90").measure(*cases("linear_recurrence backward float32"))
    assert row["agrees"] and row["differences"]["torch"] < 1e-5
    assert set(row["seconds"]) == {"scanfold", "torch", "wrong", "copy"}
    assert row["notes"]["absent"] == "not installed" and "differs" in row["notes"]["wrong"]


def test_the_table_holds_each_row_against_its_goals():
    (case,) = cases("linear_recurrence b=1 t=134217728 float32")
    seconds = {"scanfold": 1e-3, "copy": 9e-4, "torch": 3e-3, "CUB": 1e-3}
    row = {"seconds": seconds, "bytes": 2e9, "notes": {}, "differences": {"torch": 0, "CUB": 0}, "agrees": True}
    trials = [
        {"schedule": "best", "seconds": 8e-4, "problem": ""},
        {"schedule": "first", "seconds": 1e-3, "problem": ""},
    ]
    done = {case.name: row, case.tuning_name: {"default": "first", "seconds": 8e-4, "trials": trials}}
    page = tables.page("heading", done, [], [case])
    for words in ("2 TB/s", "copy: 0.90x meets 0.85x", "best Python peer: 3.00x meets", "tuned: 0.80x MISSES 0.87x"):
        assert words in page
    assert "WRONG" in tables.page("heading", {case.name: row | {"agrees": False}}, [], [case])


@pytest.mark.parametrize("words", ["softmax n=262144", "linear_recurrence d=16", "selective_scan backward"])
def test_the_records_of_the_h100_still_fit_their_rows(words, monkeypatch):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(ROOT / "benchmarks/gpu/records"))
    for case in cases(words):
        spec, values = call_of(case)
        problem = spec.problem(values)
        record, _ = records.lookup(Choices(problem.program, problem.sizes, targets.architecture("sm_90")))
        assert record.measured and "H100" in record.device


@pytest.mark.slow
def test_the_native_peers_build(tmp_path):
    peers.build_native("sm_90", tmp_path / "native.so")
    assert b"recurrence_bfloat16" in (tmp_path / "native.so").read_bytes()


@pytest.mark.slow
def test_the_packed_suite_runs_without_tvm_or_z3(tmp_path):
    only, python = ["--only", "softmax backward float32"], "{}.{}".format(*sys.version_info)
    packing = [
        sys.executable,
        "-m",
        "benchmarks.gpu.packing",
        *only,
        "--python",
        python,
        "-o",
        tmp_path / "pack.tar.gz",
    ]
    subprocess.run(packing, cwd=ROOT, check=True)
    subprocess.run(["tar", "xf", "pack.tar.gz"], cwd=tmp_path, check=True)
    for name in ("tvm", "tvm_ffi", "z3"):
        (tmp_path / "scanfold-gpu" / "site" / f"{name}.py").write_text("raise ImportError")
    command = ["scanfold-gpu/run", "--rehearse", "sm_90", "--minutes", "60", *only]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=True)
    page = (tmp_path / "gpu-results" / "results.md").read_text()
    assert "passed" in page and "softmax backward" in page and "REJECTED" not in page
