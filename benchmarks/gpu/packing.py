"""Packs the GPU suite for a host with Python, NumPy, torch and nvcc, but no network and no TVM.

The pack holds scanfold itself, with a cache of all the proofs and CUDA source that the suite needs. So the tests and
the benchmark make ordinary calls there. Filling that cache rehearses the tests on the simulator.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.gpu.rehearsal import VARIABLE
from scanfold.bundles import MAX_BYTES
from scanfold.schedules.targets import CUDA_ARCHITECTURES

ROOT = Path(__file__).parents[2]
NAME = "scanfold-gpu"
PARTS = ("codegen", "dsl", "ops", "runtime", "schedules")
FILES = ("benchmarks/gpu", "tests/gpu", "tests/support", "pyproject.toml")
SPARES = ("cuda-bindings>=13,<14", "filelock", "ml_dtypes", "platformdirs", "pytest", "rich")
MAKERS = ("apache-tvm", "apache-tvm-ffi", "sympy", "z3-solver")  # The cache is keyed by their versions.
SHELVES = ("proofs", "cuda")
RUN = """#!/bin/sh
# Runs the suite for nine minutes, and resumes when run again. It takes the options of `python -m benchmarks.gpu`.
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$here/site:$here" SCANFOLD_CACHE_DIR="$here/cache"
exec "${PYTHON:-python3}" -m benchmarks.gpu "$@"
"""
SITE = '''"""Packages that the host may lack. They come last, so that its own are used where it has them."""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "spares"))
'''


def _copy_project(stage: Path) -> None:
    places = (
        {"api": "site/scanfold"} | {part: f"site/scanfold/{part}" for part in PARTS} | {name: name for name in FILES}
    )
    for source, place in places.items():
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, stage / place, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / source, stage / place)
    for name in MAKERS:
        folder = stage / "site" / f"{name.replace('-', '_')}-{metadata.version(name)}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {metadata.version(name)}\n")
    (stage / "site/sitecustomize.py").write_text(SITE)
    (stage / "run").write_text(RUN)
    (stage / "run").chmod(0o755)


def _add_spares(stage: Path, python: str, machine: str) -> None:
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 35)]
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", stage / "spares", *SPARES], check=True
    )
    for folder in (stage / "spares").glob("numpy*"):
        shutil.rmtree(folder)


def _warm(stage: Path, arch: str, only: str) -> None:
    environment = {
        "PYTHONPATH": f"{stage / 'site'}{os.pathsep}{stage}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "SCANFOLD_CACHE_DIR": str(stage / "cache"),
        "SCANFOLD_RECORDS_DIR": str(stage / "untuned"),
        VARIABLE: arch,
    }
    for words in (["pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"], ["benchmarks.gpu.warming", arch, only]):
        subprocess.run([sys.executable, "-m", *words], cwd=stage, env=os.environ | environment, check=True)
    for shelf in (stage / "cache").iterdir():
        if shelf.name not in SHELVES:
            shutil.rmtree(shelf)


def _unowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """root keeps a file's owner when it unpacks, and scanfold refuses another user's cache."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.packing", description=__doc__.splitlines()[0])
    parser.add_argument("--arch", default="sm_90", choices=CUDA_ARCHITECTURES)
    parser.add_argument("--python", default="3.12", help="the host's version; 3.12 by default")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"), help="the host's processor")
    parser.add_argument("--only", default="", metavar="WORDS", help="the benchmark's rows whose names have these words")
    parser.add_argument("-o", "--output", type=Path, default=Path(f"{NAME}.tar.gz"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        _copy_project(stage)
        _add_spares(stage, options.python, options.machine)
        _warm(stage, options.arch, options.only)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(options.output, "w:gz") as archive:
            archive.add(stage, NAME, filter=_unowned)
    size = options.output.stat().st_size
    if size > MAX_BYTES:
        sys.exit(f"{options.output} has {size / 2**20:.1f} MiB, which is more than the limit of {MAX_BYTES >> 20} MiB")
    print(f"Wrote {options.output}: {size / 2**20:.1f} MiB. On the GPU host, until it says that it is done:")
    print(f"  tar xf {options.output.name} && {NAME}/run")


if __name__ == "__main__":
    main()
