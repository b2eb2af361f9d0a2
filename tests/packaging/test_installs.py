"""The package does its job outside the checkout. Its dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = """
import sys
sys.modules["torch"] = None
import numpy as np, scanfold as sf
from online_softmax import softmax
assert sf.__file__.startswith(sys.argv[1])
x = np.log(np.float32([[1, 3] * 50]))
compiled = softmax.compile(x, target="sm_90")
compiled.emit("module")
print(softmax(x)[0, :2].round(5), compiled.simulate(x)[0, :2].round(5))
"""


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the files that the package is built from."""
    copy = tmp_path / "source"
    for name in ("api", "codegen", "dsl", "ops", "runtime", "schedules"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def from_wheel(source, pip):
    run(*pip, "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def from_git(source, pip):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init", "--quiet"), ("add", "."), ("commit", "--quiet", "--message", "All")):
        run(*git, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [from_wheel, pytest.param(from_git, marks=pytest.mark.slow)])
def test_an_installed_package_proves_runs_and_emits(package, source, tmp_path):
    pip, site, work = (sys.executable, "-m", "pip"), tmp_path / "site", tmp_path / "work"
    run(*pip, "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, package(source, pip))
    work.mkdir()
    shutil.copy(ROOT / "examples" / "online_softmax.py", work)
    # Without `site`, the editable install of the checkout is not seen.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    python, options = (sys.executable, "-S"), {"cwd": work, "env": environment}
    assert run(*python, "-c", JOB, site, **options) == "[0.005 0.015] [0.005 0.015]\n"
    assert {"softmax.cu", "softmax.h"} <= {path.name for path in (work / "module").iterdir()}
    assert "proved" in run(*python, site / "bin" / "scanfold", "check", "online_softmax.py", **options)
