"""NVIDIA's compilers: device code to a cubin and PTX, by NVRTC or nvcc, and modules to programs and libraries."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal

from scanfold.codegen.tools import cached_file, run_tool, stamp
from scanfold.dsl.errors import ToolchainError
from scanfold.runtime.cache import cached

Compiler = Literal["nvrtc", "nvcc"]
# No fast-math: subnormals are kept, and division and square roots are rounded as IEEE 754 says.
FLAGS = ("--std=c++17", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=true")
LIBRARY_FLAGS = ("--shared", "--compiler-options=-fPIC")
_PTXAS_REPORT = re.compile(
    r"Function properties for (\w+)\s+(?:ptxas\s+\.\s+)?(\d+) bytes stack frame, (\d+) bytes spill stores, "
    r"(\d+) bytes spill loads\s+ptxas info\s*: Used (\d+) registers"
)


@dataclass(frozen=True)
class Resources:
    """What ptxas gave one thread of a kernel. `spill_bytes` counts stores and loads."""

    registers: int
    spill_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class Binary:
    """`resources` are by kernel name."""

    cubin: bytes
    ptx: str
    resources: dict[str, Resources]


def _installed(*distributions: str) -> metadata.Distribution | None:
    return next((found for name in distributions for found in metadata.distributions(name=name)), None)


def _find_nvcc() -> Path | None:
    homes = [Path(os.environ[name], "bin") for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if package := _installed("nvidia-cuda-nvcc"):
        homes.append(Path(str(package.locate_file("nvidia/cu13/bin"))))
    found = shutil.which("nvcc") or shutil.which("nvcc", path=os.pathsep.join(map(str, homes)))
    return Path(found).absolute() if found else None


def nvcc() -> Path:
    """From the path, else from CUDA_HOME, else from pip."""
    found = _find_nvcc()
    if found is None:
        raise ToolchainError("this needs nvcc. Put the CUDA toolkit on the path, or run `pip install 'scanfold[nvcc]'`")
    return found


@cache
def _nvrtc_version() -> str | None:
    """Read from the package, since loading the library takes longer than a warm call should."""
    library = _installed("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    return library.version if library and _installed("cuda-bindings") else None


def compile_device(source: str, arch: str, compiler: Compiler | None = None) -> Binary:
    """By default with NVRTC if it is installed, as calls on CUDA tensors are, else with nvcc. It is cached."""
    version = _nvrtc_version()
    if compiler == "nvcc" or (compiler is None and not version and _find_nvcc()):
        return cached("cubins", (source, arch, stamp(nvcc())), lambda: _by_nvcc(source, arch))
    if not version:
        raise ToolchainError("this needs a CUDA compiler. Run `pip install 'scanfold[cuda]'`, or put nvcc on the path")
    return cached("cubins", (source, arch, version), lambda: _by_nvrtc(source, arch))


def _resources(log: str) -> dict[str, Resources]:
    return {
        name: Resources(int(registers), int(stores) + int(loads), int(stack))
        for name, stack, stores, loads, registers in _PTXAS_REPORT.findall(log)
    }


def _by_nvcc(source: str, arch: str) -> Binary:
    with tempfile.TemporaryDirectory(prefix="scanfold-") as name:
        folder = Path(name)
        (folder / "device.cu").write_text(source, encoding="utf-8")
        run_tool([nvcc(), *FLAGS, f"-arch={arch}", "--ptx", "device.cu"], folder)
        log = run_tool([nvcc(), f"-arch={arch}", "--cubin", "--ptxas-options=-v", "device.ptx"], folder)
        return Binary((folder / "device.cubin").read_bytes(), (folder / "device.ptx").read_text(), _resources(log))


def _by_nvrtc(source: str, arch: str) -> Binary:
    try:
        nvrtc = import_module("cuda.bindings.nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(f"cannot load NVRTC: {error}. Run `pip install 'scanfold[cuda]'`") from None

    def fetch(what: str, program: Any) -> bytes:
        text = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return bytes(text)

    # A hit in the driver's own cache would skip ptxas, and so its report.
    uncached = ["--no-cache"] if (major, minor) >= (12, 9) else []
    options = [flag.encode() for flag in (*FLAGS, f"-arch={arch}", "--ptxas-options=-v", *uncached)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"device.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status:
            raise ToolchainError(f"NVRTC {major}.{minor} failed for {arch}:\n{log}")
        return Binary(fetch("CUBIN", program), fetch("PTX", program).rstrip(b"\0").decode(), _resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def link(files: Mapping[str, str], arch: str, product: Literal["program", "library"] = "program") -> Path:
    """Builds the `.cu`, `.cc` and `.cpp` among these texts, given by file name, with a static CUDA runtime."""
    tool = nvcc()
    flags: Sequence[str] = [*FLAGS, f"-arch={arch}", *(LIBRARY_FLAGS if product == "library" else ())]

    def make(output: Path) -> None:
        # nvcc passes paths through a shell, so it is shown none but plain relative ones.
        for name, text in files.items():
            (output.parent / name).write_text(text, encoding="utf-8")
        (output.parent / "lib").symlink_to(tool.parent.parent / "lib")  # Where pip puts what a toolkit has in lib64.
        sources = [name for name in files if name.endswith((".cu", ".cc", ".cpp"))]
        run_tool([tool, *flags, "-Llib", *sources, "-o", output.name], output.parent)

    return cached_file("linked", (dict(files), flags, stamp(tool)), ".so" if product == "library" else "", make)
