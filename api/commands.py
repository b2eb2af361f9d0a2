"""What each subcommand of `scanfold` does."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scanfold import bundles, checking, explaining, loading, plots, shapes, tuning
from scanfold.cli import INTERRUPTED
from scanfold.compiled import Compiled
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.bundled import results_name
from scanfold.runtime.specs import Spec
from scanfold.schedules.costs import spell_bytes


@dataclass(frozen=True)
class Answer:
    """For people, for scripts, and for the shell."""

    text: str
    data: object
    status: int = 0


def _call(options: Namespace, backward: bool) -> tuple[Spec, dict[str, Any]]:
    spec = loading.kernel(options.spec).spec
    values = shapes.arguments(spec, *(",".join(vars(options)[name]) for name in ("shape", "dtype", "set", "with")))
    if not backward:
        return spec, values
    from scanfold.backward import backward_call

    return backward_call(spec, values)


def check(options: Namespace) -> Answer:
    verdicts = checking.check(loading.declarations(options.spec))
    failed = [verdict.name for verdict in verdicts if verdict.status != "proved"]
    summary = (
        f"{len(verdicts) - len(failed)} of {len(verdicts)} proved" if verdicts else "There is no operator to prove"
    )
    summary += f". Not proved: {', '.join(failed)}" if failed else ""
    text = "\n\n".join([*(verdict.message for verdict in verdicts), summary])
    return Answer(text, {"proved": not failed, "operators": list(map(asdict, verdicts))}, int(bool(failed)))


def explain(options: Namespace) -> Answer:
    explanation = explaining.explain(*_call(options, options.backward), options.target, options.schedule)
    return Answer(str(explanation), explanation.as_json())


def tune(options: Namespace) -> Answer:
    if options.plot:
        plots.check(Path(options.plot))
    report = tuning.tune(*_call(options, options.backward), options.target, options.budget)
    if options.plot:
        report.plot(options.plot)
    return Answer(str(report), report.as_json(), INTERRUPTED if report.interrupted else 0)


def emit(options: Namespace) -> Answer:
    compiled = Compiled(*_call(options, False), options.target, options.schedule)
    extras = {name: vars(options)[name] for name in ("backward", "ptx", "cubin", "library")}
    files = [str(path) for path in compiled.emit(options.output, **extras)]
    data = {"kernel": compiled.spec.name, "arch": compiled.target.arch, "schedule": repr(compiled.schedule)}
    return Answer("\n".join(files), {**data, "files": files})


def bundle(options: Namespace) -> Answer:
    path = Path(options.output).expanduser()
    count = bundles.write(*_call(options, options.backward), options.target, path, options.candidates)
    size, results = path.stat().st_size, results_name(path)
    lines = [
        f"Wrote {path}: {count} candidates, {spell_bytes(size)}.",
        f"On the GPU host, until it says that it is done:  python3 {shlex.quote(path.name)}",
        f"Then here:  scanfold import {shlex.quote(results)}",
    ]
    return Answer("\n".join(lines), {"bundle": str(path), "candidates": count, "bytes": size, "results": results})


def take(options: Namespace) -> Answer:
    if options.plot and len(options.results) > 1:
        raise ArgumentError("--plot draws the results of one bundle. Import them one at a time")
    reports = [bundles.take(Path(path).expanduser()) for path in options.results]
    if options.plot:
        reports[0].plot(options.plot)
    return Answer("\n\n".join(map(str, reports)), [report.as_json() for report in reports])


COMMANDS: dict[str, Callable[[Namespace], Answer]] = {
    "check": check,
    "explain": explain,
    "tune": tune,
    "emit": emit,
    "bundle": bundle,
    "import": take,
}
