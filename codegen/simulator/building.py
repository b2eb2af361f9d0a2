"""Builds CUDA sources for the simulator with g++. Every build is cached, and the machine itself is compiled once."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from scanfold.codegen.simulator.translation import translate
from scanfold.codegen.tools import cached_file, run_tool, stamp
from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.dsl.ir import digest

Sanitizer = Literal["address", "thread"] | None
Product = Literal["program", "library", "plugin"]

_HERE = Path(__file__).parent
_MACHINE = ("scheduler.cc", "threads.cc", "races.cc", "host.cc")
_COMMON = ("-std=gnu++17", "-pipe", "-fPIC", "-fcf-protection=none", "-U_FORTIFY_SOURCE", f"-I{_HERE}")
# No optimisation: a build takes far longer than a run, and every access that the source makes is checked.
_KERNEL = ("-O0", "-w", "-fno-strict-aliasing", "-fwrapv", "-fno-exceptions", "-fno-stack-protector")
_INSTRUMENTS: dict[Sanitizer, tuple[str, ...]] = {
    None: (),
    "address": ("-g1", "-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0"),
    "thread": ("-g1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
}


def compiler() -> str:
    found = shutil.which("g++")
    if found is None:
        raise ToolchainError("the simulator needs g++, which is not on the path. Install it, as by `apt install g++`")
    return found


@cache
def _version() -> str:
    return digest(stamp(compiler()), [path.read_bytes() for path in sorted(_HERE.glob("*.[hc]*"))])


def _compile(arguments: Sequence[str | Path], folder: Path) -> None:
    run_tool([compiler(), *_COMMON, *arguments], folder)


def _machine() -> Path:
    """The scheduler and the runtime. They are never instrumented, so one build serves every sanitizer."""

    def make(output: Path) -> None:
        (output.parent / "machine.cc").write_text("".join(f'#include "{name}"\n' for name in _MACHINE))
        _compile(
            ["-O1", "-fno-builtin-memmove", "-fno-semantic-interposition", "-c", "machine.cc", "-o", output],
            output.parent,
        )

    return cached_file("simulator", ("machine", _version(), _COMMON), ".o", make)


def _linking(sanitize: Sanitizer) -> list[str | Path]:
    # With address randomisation at its widest, older AddressSanitizers fail to start position-independent programs.
    return [_machine(), "-ldl", *(["-fsanitize=address", "-no-pie"] if sanitize == "address" else [])]


def runner(sanitize: Sanitizer) -> Path:
    """The program that loads a plugin and calls it."""

    def make(output: Path) -> None:
        _compile(["-c", _HERE / "runner.cc"], output.parent)
        _compile(["runner.o", *_linking(sanitize), "-rdynamic", "-o", output], output.parent)

    return cached_file("simulator", ("runner", _version(), sanitize == "address"), "", make)


def build(files: Mapping[str, str], arch: str, product: Product = "program", sanitize: Sanitizer = None) -> Path:
    """Compiles the `.cu`, `.cc` and `.cpp` among these texts, which are given by file name, and links them.

    A program has a `main`, and a library can be loaded into any process. A plugin is a library without the machine,
    which `runner` provides: it links several times faster. A fault in a kernel ends the process with a report.
    """
    if sanitize not in _INSTRUMENTS:
        raise ArgumentError(f'sanitize is None, "address" or "thread", not {sanitize!r}')
    if product == "library" and sanitize == "address":
        raise ArgumentError("AddressSanitizer cannot be loaded into a running process. Build a program")
    texts = {name: translate(text) if name.endswith(".cu") else text for name, text in files.items()}
    number = int(re.sub(r"\D", "", arch))
    flags = [*_KERNEL, f"-DSIMULATED_ARCHITECTURE={number}", f"-D__CUDA_ARCH__={number}0"]

    def make(output: Path) -> None:
        objects = []
        for name, text in texts.items():
            (output.parent / name).write_text(text, encoding="utf-8")
        for name in texts:
            if name.endswith((".cu", ".cc", ".cpp")):
                device = ["-include", "device.h", *_INSTRUMENTS[sanitize]] if "__global__" in texts[name] else []
                objects.append(f".{os.sep}{name}.o")
                _compile([*flags, *device, "-x", "c++", "-c", f".{os.sep}{name}", "-o", objects[-1]], output.parent)
        rest = ["-nostdlib"] if product == "plugin" else _linking(sanitize)
        _compile([*objects, *rest, *([] if product == "program" else ["-shared"]), "-o", output], output.parent)

    return cached_file(
        "simulator",
        (_version(), texts, flags, _INSTRUMENTS[sanitize], product),
        "" if product == "program" else ".so",
        make,
    )
