"""Runs external compilers, and caches the files that they make."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from scanfold.dsl.errors import ToolchainError
from scanfold.dsl.ir import digest
from scanfold.runtime import cache

_REPORT_CHARACTERS = 4000


def stamp(tool: str | Path) -> tuple[str, int, int]:
    """Changes when the tool is replaced."""
    path = Path(tool).resolve()
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def run_tool(command: Sequence[str | Path], folder: Path | None = None) -> str:
    """Gives all that the tool printed."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    except OSError as error:
        raise ToolchainError(f"cannot run {name}: {error.strerror}") from None
    printed = done.stdout.decode(errors="replace")
    if done.returncode:
        raise ToolchainError(f"{name} failed:\n{printed[:_REPORT_CHARACTERS]}")
    return printed


def cached_file(shelf: str, key: object, suffix: str, make: Callable[[Path], None]) -> Path:
    """The file that `make` writes, in an empty folder. It is made once among processes, and again if damaged."""
    path = cache.folder(shelf) / f"{digest(key)}{suffix}"
    seal = path.with_suffix(".sha256")

    def checksum(file: Path) -> bytes:
        return hashlib.sha256(file.read_bytes()).digest()

    try:
        with FileLock(path.with_suffix(".lock")):
            with suppress(OSError):
                if checksum(path) == seal.read_bytes():
                    return path
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                output = Path(folder) / path.name
                make(output)
                cache.write_atomically(seal, checksum(output))
                os.replace(output, path)
    except OSError as error:
        raise ToolchainError(f"cannot build in {path.parent}: {error.strerror or error}") from None
    return path
