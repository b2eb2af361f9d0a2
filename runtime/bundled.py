"""What a tuning bundle runs on a GPU host: builds each candidate's emitted module with nvcc, checks it and times it.

It needs NumPy, torch and nvcc, and nothing of scanfold but the few modules that the bundle carries.
"""

import argparse
import ctypes
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any

from scanfold.dsl.errors import ArgumentError, ScanfoldError, ToolchainError
from scanfold.runtime.rigs import Rig
from scanfold.runtime.stands import Run, Workload, machine
from scanfold.schedules.search import Knobs, Outcome, Search, ranking

FORMAT, VERSION = "scanfold bundle results", 1
CONTENTS = "bundle.pickle"
SIMULATOR = "the simulator"
# It runs in a process of its own, where `scanfold` is the installed package and not the bundle's part of it.
_SIMULATOR_BUILD = """
import pathlib, shutil, sys
from scanfold.codegen.simulator.building import build
shutil.copy(build({"module.cu": pathlib.Path(sys.argv[2]).read_text("utf-8")}, sys.argv[1], "library"), sys.argv[4])
"""
Numbers = tuple[Sequence[int], Sequence[int]]


@dataclass(frozen=True)
class Module:
    """One candidate, as an emitted module. The host fills in `command`, `library` and `device`.

    scalars:        for each array, the `struct` format of a number, or "" for an address.
    whole, corner:  the fields of the module's shape and of its strides.
    """

    name: str
    source: str
    scalars: tuple[str, ...]
    whole: Numbers
    corner: Numbers
    command: tuple[str, ...] = ()
    library: str = ""  # Not a Path: one that Python 3.13 has pickled does not load in 3.12.
    device: str = ""

    def build(self) -> None:
        source = Path(self.library).with_suffix(".cu")
        source.write_text(self.source, encoding="utf-8")
        command = [*self.command, source.name, "-o", Path(self.library).name]
        done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise ToolchainError((done.stdout + done.stderr).strip()[-2000:])

    def bind(self, corner: bool) -> Run:
        library, place = ctypes.CDLL(self.library), machine(self.device)
        measure, call, explain = (
            library[f"{self.name}_{word}"] for word in ("workspace_bytes", "call", "error_string")
        )
        measure.restype, explain.restype = ctypes.c_size_t, ctypes.c_char_p
        call.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_size_t, ctypes.c_void_p]
        shape, strides = ((ctypes.c_int64 * (len(part) + 1))(*part) for part in (self.corner if corner else self.whole))
        size = measure(shape)
        workspace = place.empty(size + 256)

        def run(*values: Any) -> None:
            pairs = zip(self.scalars, values, strict=True)
            held = [ctypes.create_string_buffer(struct.pack(kind, value)) if kind else value for kind, value in pairs]
            arrays = (ctypes.c_void_p * len(held))(*(ctypes.cast(item, ctypes.c_void_p) for item in held))
            # The null stream is torch's default one, which the events are recorded on.
            if code := call(arrays, shape, strides, -(-place.address(workspace) // 256) * 256, size, None):
                raise ToolchainError(f"the launch failed: {explain(code).decode()}")

        return run


@dataclass(frozen=True)
class Bundle:
    """`contest` is JSON. It goes into the results as it is, so that they need no spec to be imported."""

    identity: str
    contest: dict[str, Any]
    knobs: Sequence[Knobs]
    modules: Sequence[Module]
    workload: Workload
    flags: tuple[str, ...]


def results_name(bundle: Path) -> str:
    return f"{bundle.stem}.results.json"


def read_results(path: Path) -> tuple[dict[str, Any], dict[int, Outcome]]:
    try:
        results = json.loads(path.read_bytes())
        if results["format"] != FORMAT:
            raise ValueError(f'its "format" is not "{FORMAT}"')
        if results["version"] != VERSION:
            raise ValueError(f"it has version {results['version']!r}, and this release of scanfold reads {VERSION}")
        return results, {int(number): Outcome(**found) for number, found in results["outcomes"].items()}
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise unusable(path, error) from None


def unusable(path: Path, error: Exception) -> ArgumentError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return ArgumentError(f"{path} is not the .results.json that a tuning bundle writes: {reason}")


def _gpu(bundle: Bundle) -> tuple[str, tuple[str, ...]]:
    """The device's name, and the command that builds for it."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise ToolchainError("nvcc is not on the path. Add the CUDA toolkit's bin folder to PATH")
    try:
        import torch
    except ImportError:
        raise ToolchainError("the bundle needs torch, for the device's memory and timers") from None
    if not torch.cuda.is_available():
        raise ToolchainError("torch sees no CUDA device. To rehearse without one, add --simulate")
    name, arch = torch.cuda.get_device_name(0), "sm_{}{}".format(*torch.cuda.get_device_capability(0))
    if arch != bundle.contest["arch"]:
        raise ArgumentError(f"this bundle is for {bundle.contest['arch']}, but {name} is {arch}. Write one for {arch}")
    return name, (nvcc, *bundle.flags)


def _tune(bundle: Bundle, path: Path, deadline: float, simulate: bool) -> None:
    rehearsal = SIMULATOR, (sys.executable, "-c", _SIMULATOR_BUILD, bundle.contest["arch"])
    (name, command), device = rehearsal if simulate else _gpu(bundle), "cpu" if simulate else "cuda:0"
    heading = {"format": FORMAT, "version": VERSION, "bundle": bundle.identity, "device": name}
    results, outcomes = read_results(path) if path.exists() else (heading, {})
    if not heading.items() <= results.items():
        raise ArgumentError(f"{path} holds the results of another bundle or device. Move it, or give --results FILE")

    def save() -> None:
        results.update(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            complete=search.complete,
            copy_seconds=rig.copy_seconds or results.get("copy_seconds"),
            contest=bundle.contest,
            outcomes={number: asdict(found) for number, found in outcomes.items()},
        )
        path.with_suffix(".draft").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        path.with_suffix(".draft").replace(path)
        print(f"{len(outcomes)} of {len(bundle.modules)} tried", flush=True)

    search = Search(bundle.knobs, bundle.contest["default"] + 1, outcomes, save)
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        modules = [
            replace(module, command=command, library=f"{folder}/candidate_{number}.so", device=device)
            for number, module in enumerate(bundle.modules)
        ]
        with Rig(modules, bundle.workload, device, len(os.sched_getaffinity(0))) as rig:
            save()
            search.run(rig, deadline)
    _summarise(bundle.contest["schedules"], outcomes, name)
    if search.complete and not ranking(outcomes):
        raise ToolchainError(f"no candidate passed. The reasons are in {path}: delete it to try again")
    print(f"Done. Take {path} back, for `scanfold import`." if search.complete else "Not done: run this again.")


def _summarise(schedules: Sequence[str], outcomes: dict[int, Outcome], device: str) -> None:
    for number in [number for number, found in outcomes.items() if found.problem][:5]:
        print(f"rejected {schedules[number]}: {outcomes[number].problem}")
    for number in ranking(outcomes)[:5]:
        print(f"{(outcomes[number].seconds or 0) * 1e6:10.1f} us on {device}  {schedules[number]}")


def main() -> None:
    started, archive = monotonic(), Path(sys.argv[0])
    parser = argparse.ArgumentParser(description="Tunes one scanfold kernel on this GPU. Run it again to resume.")
    parser.add_argument("--minutes", type=float, default=9, help="stop after this long; 9 by default")
    parser.add_argument("--results", type=Path, default=Path(results_name(archive)), metavar="FILE")
    parser.add_argument("--simulate", action="store_true", help="rehearse on the CPU, where scanfold is installed")
    options = parser.parse_args()
    with zipfile.ZipFile(archive) as contents:
        bundle = pickle.loads(contents.read(CONTENTS))
    try:
        _tune(bundle, options.results, started + 60 * options.minutes, options.simulate)
    except (ScanfoldError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
