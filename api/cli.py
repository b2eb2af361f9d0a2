"""The `scanfold` command's options. The work is in `commands`, which is imported late so that `--help` is quick."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Sequence

from scanfold import __version__
from scanfold.dsl.errors import ScanfoldError

INTERRUPTED = 130
_LISTS = ("--shape", "--dtype", "--set", "--with")
_EXAMPLES = """examples:
  scanfold check spec.py
  scanfold explain spec.py:softmax --shape rows=4096,n=1024 --target sm_90
  scanfold tune scanfold.ops:softmax --shape x=4096x1024 --plot tuning.png
  scanfold emit spec.py:softmax --shape rows=4096,n=1024 --dtype bfloat16 --target sm_90 -o build"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scanfold",
        description="Prove, explain, tune and emit scan and reduction kernels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"scanfold {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        made.add_argument("--json", action="store_true", help="print JSON, for scripts")
        return made

    check = command("check", "prove each operator and recurrence of a spec; exit 1 unless all are proved")
    check.add_argument("spec", metavar="SPEC.py[:NAME]", help="a file, or a module such as scanfold.ops")

    explain = command("explain", "show a kernel's launches, passes and schedule, and what bounds it")
    _add_call(explain, "cpu (the default), cuda, or an architecture such as sm_90")
    explain.add_argument("--schedule", help="explain this schedule, as `tune` prints it")
    explain.add_argument("--backward", action="store_true", help="explain the backward kernel")

    tune = command("tune", "time schedules on the device at hand, and store the best")
    _add_call(tune, "cpu (the default) or cuda; an architecture such as sm_90 is ranked by the cost model")
    tune.add_argument("--budget", type=float, default=30, metavar="SECONDS", help="30 by default")
    tune.add_argument("--plot", metavar="FILE", help="draw the trials, as .png, .svg or .pdf")
    tune.add_argument("--backward", action="store_true", help="tune the backward kernel")

    emit = command("emit", "write a kernel as a CUDA module with a C interface")
    _add_call(emit, "an architecture such as sm_90, or cuda for the device at hand", needs_target=True)
    emit.add_argument("-o", "--output", required=True, metavar="FOLDER")
    emit.add_argument("--schedule", help="use this schedule, and not the tuned or the default one")
    emit.add_argument("--backward", action="store_true", help="write the backward kernel too")
    for extra, what in (("ptx", "PTX"), ("cubin", "a cubin"), ("library", "a shared library")):
        emit.add_argument(f"--{extra}", action="store_true", help=f"also build {what}")

    bundle = command("bundle", "write one file that tunes a kernel on a GPU host with no scanfold")
    _add_call(bundle, "that host's architecture, such as sm_90", needs_target=True)
    bundle.add_argument("-o", "--output", required=True, metavar="FILE.pyz")
    bundle.add_argument("--candidates", type=int, default=64, metavar="COUNT", help="at most this many; 64 by default")
    bundle.add_argument("--backward", action="store_true", help="tune the backward kernel")

    take = command("import", "take the results of bundles into the tuning records")
    take.add_argument("results", nargs="+", metavar="RESULTS.json")
    take.add_argument("--plot", metavar="FILE", help="draw the trials, as .png, .svg or .pdf")
    return parser


def _add_call(parser: argparse.ArgumentParser, targets: str, needs_target: bool = False) -> None:
    parser.add_argument("spec", metavar="SPEC.py:KERNEL", help="or MODULE:KERNEL, such as scanfold.ops:softmax")
    lists = {
        "shape": "sizes by axis (rows=4096,n=1024; other names make the batch), or shapes by argument (x=4096x1024)",
        "dtype": "float32 by default; also by argument (bfloat16,A=float32)",
        "set": "compile-time constants and numbers (reverse=True,eps=1e-6)",
        "with": "optional arrays to pass (D,z)",
    }
    for name, purpose in lists.items():
        parser.add_argument(f"--{name}", action="append", default=[], metavar="LIST", help=purpose)
    parser.add_argument("--target", required=needs_target, help=targets)


def _rejoined(words: Sequence[str]) -> list[str]:
    """The shell splits `--shape rows=4096, n=1024` at the space."""
    joined: list[str] = []
    for word in words:
        in_list = len(joined) > 1 and joined[-2] in _LISTS and not word.startswith("-")
        if in_list and (joined[-1].endswith((",", "=")) or re.match(r"\w+=|[,=]", word)):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def main(words: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_rejoined(sys.argv[1:] if words is None else words))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *place: print(f"warning: {message}", file=sys.stderr)
            from scanfold.commands import COMMANDS

            answer = COMMANDS[options.command](options)
    except ScanfoldError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": type(error).__name__, "message": str(error)}, indent=2))
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    print(json.dumps(answer.data, indent=2) if options.json else answer.text)
    return answer.status
