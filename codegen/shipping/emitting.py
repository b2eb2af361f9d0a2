"""Writes modules into a folder, with a manifest, CMake files, a self-test and whichever binaries are asked for."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from scanfold import __version__
from scanfold.codegen import toolchain
from scanfold.codegen.shipping.interface import ERRORS, dense_order
from scanfold.codegen.shipping.launcher import device_source, fill
from scanfold.codegen.shipping.modules import MARK, Module
from scanfold.codegen.shipping.self_tests import self_test
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.specs import Problem

FORMAT, VERSION = "scanfold module", 1
_CMAKE_LISTS = "CMakeLists.txt"


def module_files(module: Module, problem: Problem, ptx: bool, cubin: bool, library: bool) -> dict[str, bytes]:
    """By file name. Only the three options need a CUDA compiler."""
    name, names = module.name, module.interface.array_names
    flags = " ".join(flag for flag in toolchain.FLAGS if not flag.startswith("--std"))
    texts = {
        **module.files,
        f"{name}_test.cu": self_test(module),
        f"{name}.scanfold.cmake": fill("module.cmake", name=name, mark=MARK, flags=flags, number=module.arch[3:]),
    }
    binaries: dict[str, bytes] = {}
    if ptx or cubin:
        device = toolchain.compile_device(device_source(module.name, module.variants), module.arch)
        texts |= {f"{name}.ptx": f"// {MARK}.\n{device.ptx}"} if ptx else {}
        binaries |= {f"{name}.cubin": device.cubin} if cubin else {}
    if library:
        binaries[f"lib{name}.so"] = toolchain.link(module.files, module.arch, "library").read_bytes()
        arguments = [names[array.name] for array in module.interface.arrays if array.role != "result"]
        results = ", ".join(list(names.values())[len(arguments) :])
        texts[f"{name}_cuda.py"] = fill(
            "loader.py", name=name, mark=MARK, arguments=", ".join(arguments), results=results
        )
    files = {file: text.encode() for file, text in texts.items()} | binaries
    return files | {f"{name}.json": f"{json.dumps(_manifest(module, problem, files), indent=2)}\n".encode()}


def _manifest(module: Module, problem: Problem, files: Mapping[str, bytes]) -> dict[str, object]:
    interface, axes = module.interface, module.interface.axis_names
    return {
        "format": FORMAT,
        "version": VERSION,
        "origin": f"{MARK} {__version__}",
        "name": module.name,
        "arch": module.arch,
        "program": problem.program.digest,
        "shape": [axes[axis] for axis in interface.axes],
        "fixed": {axes[axis]: size for axis, size in interface.sizes.items() if axis in interface.fixed},
        "arrays": [
            {
                "name": interface.array_names[array.name],
                "role": array.role,
                "dtype": array.dtype,
                "axes": [axes[axis] for axis in problem.strides[array.name]],
                "dense_order": [axes[axis] for axis in dense_order(array)],
                "unit": array.unit and axes[array.unit],
                "strides": [axes[axis] for owner, axis in interface.strided if owner == array],
            }
            for array in interface.arrays
        ],
        "proofs": [
            {"operator": name, "status": "proved" if status == "proved" else "assumed", "commutative": commutative}
            for name, status, commutative in problem.program.proofs
        ],
        "schedules": [
            {
                "sizes": {name: variant.sizes[axis] for axis, name in axes.items()},
                "schedule": repr(variant.solution.schedule),
                "origin": variant.origin,
            }
            for variant in module.variants
            if not variant.empty
        ],
        "errors": {interface.constant(word): code for word, (code, _) in ERRORS.items()},
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }


def write(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Replaces only what scanfold wrote, and removes what an earlier emit of these modules left that is now stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = {name: digest for manifest in files for name, digest in _listed(folder / manifest).items()}
        for name in files:
            if (folder / name).exists() and not _is_generated(folder / name, earlier.get(name)):
                fix = "Move it, or emit into another folder or under another name."
                raise ArgumentError(f"{folder / name} is not scanfold's file, and would be overwritten. {fix}")
        for path in list(folder.iterdir()):
            if path.name in earlier and path.name not in files and _digest(path) == earlier[path.name]:
                path.unlink()
        lists, written = fill(_CMAKE_LISTS, mark=MARK).encode(), dict(files)
        if not (folder / _CMAKE_LISTS).exists() or (folder / _CMAKE_LISTS).read_bytes() == lists:
            written[_CMAKE_LISTS] = lists
        for name, content in written.items():
            (folder / name).unlink(missing_ok=True)  # A process that has the old library loaded keeps it.
            (folder / name).write_bytes(content)
    except OSError as error:
        raise ArgumentError(f"cannot emit into {folder}: {error.strerror or error}") from None
    return [folder / name for name in written]


def _listed(manifest: Path) -> dict[str, str]:
    """The files of an earlier emit, with their digests."""
    try:
        return dict(json.loads(manifest.read_bytes())["sha256"]) if manifest.suffix == ".json" else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_generated(path: Path, listed: str | None) -> bool:
    return MARK.encode() in path.read_bytes()[:500] or _digest(path) == listed
