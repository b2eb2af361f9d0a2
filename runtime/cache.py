"""The disk cache of proofs and artifacts: private to the user, written atomically, and checked when read."""

import gc
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path

from scanfold.dsl.errors import ToolchainError
from scanfold.dsl.ir import digest

Entry = TypeVar("Entry")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_paused = False  # Whether a build has turned the garbage collector off.


def root() -> Path:
    """The folder of all stored state."""
    moved = os.environ.get("SCANFOLD_CACHE_DIR")
    return Path(moved).expanduser().absolute() if moved else user_cache_path("scanfold")


def folder(name: str) -> Path:
    """A folder under the root that only this user can enter. The cache holds code, so no one else may write it."""
    path = root() / name
    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        if status.st_mode & 0o077:
            path.chmod(0o700)
    except OSError as error:
        fix = "Set SCANFOLD_CACHE_DIR to a folder of your own."
        raise ToolchainError(f"cannot use the cache folder {path}: {error.strerror or error}. {fix}") from None
    return path


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        file.write(data)
    os.replace(file.name, path)


@cache
def _compiler_version(packages: tuple[str, ...], libraries: tuple[str, ...]) -> str:
    """Changes whenever the source of these parts of scanfold does, or the release of a library behind them."""
    source = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(import_module(f"scanfold.{package}").__path__[0]).rglob("*")):
            if path.suffix in (".py", ".h", ".cc", ".in"):
                source.update(path.read_bytes())
    return digest(source.hexdigest(), [version(library) for library in libraries])


def cached(shelf: str, key: object, make: Callable[[], Entry]) -> Entry:
    """The stored result of `make`, which runs if there is none or it is damaged.

    `key` covers all that the result depends on besides the compiler itself; its `repr` is what counts.
    """
    if shelf == "proofs":
        compiler = _compiler_version(("dsl",), ("sympy", "z3-solver"))
    else:
        compiler = _compiler_version(("dsl", "schedules", "codegen"), ("apache-tvm", "apache-tvm-ffi"))
    name = digest(compiler, key)
    path = folder(shelf) / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(name, stored[_CHECKSUM_BYTES:]):
            found: Entry = pickle.loads(stored[_CHECKSUM_BYTES:])
            return found
    entry = make() if shelf == "proofs" else _without_collecting(make)
    with suppress(OSError, RecursionError):  # A full disk, or a graph too deep to store, costs time and not the call.
        payload = pickle.dumps(entry)
        write_atomically(path, _checksum(name, payload) + payload)
    return entry


def _without_collecting(make: Callable[[], Entry]) -> Entry:
    """The first build imports TVM, whose many new objects would set the garbage collector off again and again."""
    global _paused
    if not gc.isenabled():
        return make()
    _paused = True
    gc.disable()
    try:
        return make()
    finally:
        _resume_collecting()


def _resume_collecting() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume_collecting)  # The thread that paused it is not in the child.


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
