"""Emitted modules and tuning bundles, built by nvcc where they run."""

import subprocess
import sys

import pytest

import scanfold as sf
from scanfold import bundles
from scanfold.codegen import toolchain
from scanfold.codegen.simulator.building import build

pytestmark = pytest.mark.gpu
ARGUMENTS = sf.like((3, 5000)), sf.like((3, 5000))


def test_an_emitted_module_passes_its_self_test(gpu, tmp_path):
    paths = sf.ops.linear_recurrence.compile(*ARGUMENTS, target=gpu.arch).emit(tmp_path)
    files = {path.name: path.read_text() for path in paths if path.suffix in (".cu", ".h")}
    assert subprocess.run([(toolchain.link if gpu.is_real else build)(files, gpu.arch)], check=False).returncode == 0


@pytest.mark.filterwarnings("ignore:.*rehearsal")
def test_every_candidate_of_a_tuning_bundle_passes(gpu, tmp_path):
    spec = sf.ops.linear_recurrence.spec
    bundles.write(spec, spec.gather(ARGUMENTS, {}), gpu.arch, tmp_path / "scan.pyz", 3)
    subprocess.run([sys.executable, "scan.pyz", *["--simulate"] * (not gpu.is_real)], cwd=tmp_path, check=True)
    report = bundles.take(tmp_path / "scan.results.json")
    assert [trial.problem for trial in report.trials] == [""] * 3
    assert (report.path is not None) == gpu.is_real
