"""What code is compiled for."""

import platform
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from numpy._core._multiarray_umath import __cpu_features__

from scanfold.dsl.errors import ArgumentError

CUDA_ARCHITECTURES = tuple(f"sm_{n}" for n in (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121))
# CPU code is built for a level of the instruction set, not for a model, so the level is all that a cache must match.
_X86_LEVELS = {
    "x86-64-v4": ("AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL"),
    "x86-64-v3": ("AVX2", "FMA3", "F16C"),
    "x86-64-v2": ("SSE42", "POPCNT"),
    "x86-64": (),
}
CPU_ARCHITECTURES = (*_X86_LEVELS, "aarch64")


@dataclass(frozen=True)
class Target:
    """`device` is the name of the device at hand; it is empty for a bare architecture."""

    kind: Literal["cpu", "cuda"]
    arch: str
    device: str = ""

    def __str__(self) -> str:
        return f"{self.arch} ({self.device})" if self.device else self.arch

    @property
    def vector_bytes(self) -> int:
        return {"x86-64-v4": 64, "x86-64-v3": 32}.get(self.arch, 16)

    @property
    def masks_are_free(self) -> bool:
        """Whether leaving lanes out is free. A masked store of AVX2 can take tens of cycles."""
        return self.arch == "x86-64-v4"

    def masks_loads_of(self, itemsize: int) -> bool:
        return itemsize >= {"x86-64-v4": 1, "x86-64-v3": 4}.get(self.arch, 16)

    @property
    def vector_registers(self) -> int:
        return 32 if self.arch in ("x86-64-v4", "aarch64") else 16


@cache
def host() -> Target:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        levels = (level for level, needs in _X86_LEVELS.items() if all(__cpu_features__[need] for need in needs))
        return Target("cpu", next(levels), "cpu")
    return Target("cpu", "aarch64" if machine == "arm64" else machine, "cpu")


def architecture(text: str) -> Target:
    """A target named by its architecture, such as "sm_90"."""
    name = re.sub(r"^sm_?(\d+)a?$", r"sm_\1", str(text).strip().lower())
    if name in CUDA_ARCHITECTURES:
        return Target("cuda", name)
    if name in CPU_ARCHITECTURES:
        return host() if name == host().arch else Target("cpu", name)
    known = ", ".join(("cpu", "cuda", *CUDA_ARCHITECTURES, *CPU_ARCHITECTURES))
    raise ArgumentError(f"unknown target {text!r}. Use one of: {known}")
