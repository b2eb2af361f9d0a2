"""Tuning on another machine: writes a bundle to run there, and takes its results into the records."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from scanfold.codegen import launching, toolchain
from scanfold.codegen.shipping.modules import plain_module
from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.ir import digest
from scanfold.runtime import bundled, dispatch
from scanfold.runtime.bundled import Bundle, Module
from scanfold.runtime.specs import Problem, Spec
from scanfold.runtime.workloads import workload
from scanfold.schedules import targets, tuner
from scanfold.schedules.choice import Choices
from scanfold.schedules.launches import Sizes
from scanfold.schedules.parsing import parse
from scanfold.schedules.steps import Solution
from scanfold.schedules.tuner import Contest, Report

MAX_BYTES = 40 << 20
_CARRIED = {"dsl": ("errors",), "schedules": ("search",), "runtime": ("bundled", "rigs", "stands", "workers")}


def write(spec: Spec, values: Mapping[str, Any], target: str, path: Path, most: int) -> int:
    """Writes a Python zip application with at most `most` candidates, and gives their number."""
    problem, resolved = spec.problem(values), dispatch.resolve_target(target)
    if resolved.kind != "cuda":
        raise ArgumentError(f"a bundle is for a GPU host, not for {resolved}. Name its architecture, such as sm_90")
    if most < 1:
        raise ArgumentError(f"a bundle needs at least one candidate, not {most}")
    choices = Choices(problem.program, problem.sizes, resolved)
    contest = tuner.contest(choices, problem.sizes, most)
    solutions = [choices.solve(schedule) for schedule in contest.schedules]
    data, corner = workload(problem, values, solutions[0].fixed_sizes)
    modules = [_module(problem, solution, corner) for solution in solutions]
    described = {**vars(contest), "schedules": list(map(repr, contest.schedules))}
    flags = (*toolchain.FLAGS, *toolchain.LIBRARY_FLAGS, f"-arch={resolved.arch}")
    packed = _zipped(Bundle(digest(described, modules), described, contest.knobs, modules, data, flags))
    if len(packed) > MAX_BYTES:
        raise ArgumentError(f"the bundle would pass its limit of {MAX_BYTES >> 20} MiB. Ask for fewer candidates")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(packed)
    except OSError as error:
        raise ArgumentError(f"cannot write the bundle {path}: {error.strerror}") from None
    return len(modules)


def _module(problem: Problem, solution: Solution, corner: Sizes) -> Module:
    module = plain_module(solution, problem.sizes)
    scalars = tuple(map(launching.scalar_format, solution.program.arrays))
    whole, small = (module.interface.numbers(sizes, problem.strides) for sizes in (problem.sizes, corner))
    return Module(module.name, module.source, scalars, whole, small)


def _zipped(bundle: Bundle) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "from scanfold.runtime.bundled import main\n\nmain()\n")
        archive.writestr(bundled.CONTENTS, pickle.dumps(bundle, protocol=5))
        archive.writestr("scanfold/__init__.py", "")
        for part, names in _CARRIED.items():
            archive.writestr(f"scanfold/{part}/__init__.py", "")
            for name in names:
                archive.writestr(f"scanfold/{part}/{name}.py", (files(f"scanfold.{part}") / f"{name}.py").read_bytes())
    return packed.getvalue()


def take(path: Path) -> Report:
    """Stores the best schedule of a bundle's results, unless they come from a rehearsal on the simulator."""
    results, outcomes = bundled.read_results(path)
    if not outcomes:
        raise ArgumentError(f"{path} holds no trial yet. Run the bundle again")
    try:
        contest = Contest(**results["contest"])
        if not re.fullmatch("[0-9a-f]+", contest.program["digest"]):
            raise ValueError("its program has no digest")
        target = targets.architecture(contest.arch)
        contest = replace(contest, schedules=tuple(parse(text, target) for text in results["contest"]["schedules"]))
        trials = tuner.measured_trials(contest, outcomes)
        report = Report(contest, trials, results["device"], results["copy_seconds"], not results["complete"])
        if report.device == bundled.SIMULATOR:
            warnings.warn(f"{path} comes from a rehearsal on the simulator, so nothing is stored", stacklevel=2)
            return report
        report = report.stored(results["date"])
    except (ValueError, LookupError, TypeError) as error:
        raise bundled.unusable(path, error) from None
    dispatch.forget_choices()
    return report
