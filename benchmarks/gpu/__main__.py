"""The GPU suite: tests, compute-sanitizer, the benchmark and its tuning. Each run stops in time, and the next resumes.

python -m benchmarks.gpu [--stages benchmark tuning] [--only "softmax bfloat16"] [--rehearse sm_90]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from benchmarks.gpu import rehearsal, tables
from benchmarks.gpu.cases import cases
from benchmarks.gpu.measuring import Session
from scanfold.runtime.workers import Failed, Worker

ROOT = Path(__file__).parents[2]
STAGES = ("tests", "sanitizer", "benchmark", "tuning")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Importing torch may outlast the usual wait for a first CUDA call. And libraries probe the driver with calls that are
# meant to fail, which would count as errors; a call of scanfold's that fails raises, and so fails its test.
SANITIZER_OPTIONS = ("--error-exitcode=1", "--launch-timeout=0", "--report-api-errors=no")
Job = Callable[[float], dict[str, Any]]  # Takes the seconds left, and raises `TimeoutError` after them.


def _command(words: list[str], log: Path, environment: dict[str, str], seconds: float) -> dict[str, Any]:
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                words, stdout=output, stderr=output, cwd=ROOT, env=os.environ | environment, start_new_session=True
            )
        except OSError as error:
            return {"error": f"cannot run {words[0]}: {error.strerror}"}
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    last = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
    return {"error": f"{last} (see {log.name})"} if process.returncode else {"summary": last}


def _checks(options: argparse.Namespace) -> dict[str, Job]:
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    commands: dict[str, tuple[list[str], dict[str, str]]] = {}
    if "tests" in options.stages:
        commands["tests"] = [*tests, "tests/gpu"], {rehearsal.VARIABLE: options.rehearse or ""}
    for tool in SANITIZERS if "sanitizer" in options.stages and not options.rehearse else ():
        sanitizer = ["compute-sanitizer", "--tool", tool, *SANITIZER_OPTIONS]
        # Without torch's pool, each tensor is an allocation of its own, whose bounds the sanitizer knows.
        commands[tool] = [*sanitizer, *tests, "tests/gpu/test_schedules.py"], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return {
        name: partial(_command, words, options.results / f"{name}.log", environment)
        for name, (words, environment) in commands.items()
    }


def _in_worker(worker: Worker, call: tuple[Any, ...], seconds: float) -> dict[str, Any]:
    worker.send(*call)
    if not worker.connection.poll(seconds):
        worker.stop()
        raise TimeoutError
    try:
        reply: dict[str, Any] = worker.receive()
    except Failed as failure:
        worker.stop()
        return {"error": str(failure)}
    return reply


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--only", default="", metavar="WORDS", help="the rows whose names have all of these words")
    parser.add_argument("--minutes", type=float, default=9, help="stop after this long; 9 by default")
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument("--rehearse", metavar="ARCH", help="run tiny sizes on the simulator; the times mean nothing")
    options = parser.parse_args()
    options.results = options.results.absolute()
    return options


def _heading(rehearse: str | None) -> str:
    if rehearse:
        return f"A rehearsal on the simulator for {rehearse}: these times say nothing of any GPU"
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device. To rehearse without one, add --rehearse sm_90")
    return f"scanfold on {torch.cuda.get_device_name(0)}, beside torch {torch.__version__}"


def main() -> int:
    options = _options()
    end, heading, file = (
        monotonic() + 60 * options.minutes,
        _heading(options.rehearse),
        options.results / "results.json",
    )
    state = json.loads(file.read_bytes()) if file.exists() else {"heading": heading, "done": {}}
    if state["heading"] != heading:
        sys.exit(f"{file} comes from another set-up ({state['heading']}). Give --results FOLDER")
    options.results.mkdir(parents=True, exist_ok=True)
    os.environ["SCANFOLD_RECORDS_DIR"] = str(options.results / "untuned")  # It is never written.
    worker, rows, jobs, done = Worker(Session, options.rehearse), cases(options.only), _checks(options), state["done"]
    if "benchmark" in options.stages:
        jobs |= {case.name: partial(_in_worker, worker, ("measure", case)) for case in rows}
    if "tuning" in options.stages:
        records = str(options.results / "records")
        jobs |= {case.tuning_name: partial(_in_worker, worker, ("tune", case, records)) for case in rows}
    for place, name in enumerate([name for name in jobs if name not in done]):
        print(f"{name} ...", flush=True)
        try:
            done[name] = jobs[name](max(end - monotonic(), 0))
        except TimeoutError:
            if place == 0:  # It had the whole run, and would block every later one.
                done[name] = {"error": f"not finished in {options.minutes:g} minutes"}
            break
        finally:
            file.with_suffix(".draft").write_text(json.dumps(state, indent=1))
            file.with_suffix(".draft").replace(file)
    worker.stop()
    page = tables.page(heading, done, ("tests", *SANITIZERS), cases())
    (options.results / "results.md").write_text(page)
    left = len(jobs.keys() - done.keys())
    print(page, f"{left} jobs are left: run this again." if left else f"Done. See {options.results}.", sep="\n")
    return any("error" in found or not found.get("agrees", True) for found in done.values())


if __name__ == "__main__":
    sys.exit(main())
