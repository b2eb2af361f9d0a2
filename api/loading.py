"""Finds the kernels and operators that the command line names: `SPEC.py:NAME`, or `package.module:NAME`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from scanfold.dsl.errors import ArgumentError, Line, SpecError, blaming, spec_error
from scanfold.kernels import Kernel
from scanfold.operators import Operator
from scanfold.recurrences import Recurrence

Declared = Operator | Recurrence | Kernel


def kernel(reference: str) -> Kernel:
    """The name may be left out where the spec has only one kernel."""
    place, name = _split(reference)
    kernels = {label: item for label, item in vars(_load(place)).items() if isinstance(item, Kernel)}
    if name in kernels or (not name and len(set(kernels.values())) == 1):
        return kernels[name or next(iter(kernels))]
    if not kernels:
        raise ArgumentError(f"{place} declares no kernel. Declare one with @sf.kernel, at the top level")
    problem = f"{place} has no kernel `{name}`" if name else f"{place} has several kernels"
    raise ArgumentError(f"{problem}. Write {place}:NAME, with one of: {', '.join(kernels)}")


def declarations(reference: str) -> dict[str, Declared]:
    """The operators, recurrences and kernels of a whole spec, or the one that is named."""
    place, name = _split(reference)
    labels: dict[Declared, str] = {}
    for label, item in _members(_load(place)):
        if isinstance(item, Declared) and name in ("", label):
            labels.setdefault(item, label if label not in labels.values() else f"{label} ({len(labels) + 1})")
    if not labels:
        raise ArgumentError(f"{place} has no operator, recurrence or kernel{f' `{name}`' if name else ''}")
    return {label: item for item, label in labels.items()}


def _members(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Top-level values, those in top-level collections, and those of a package's modules."""
    for name, item in list(vars(module).items()):
        yield name, item
        if isinstance(item, dict | list | tuple) and not name.startswith("__"):
            entries = item.items() if isinstance(item, dict) else enumerate(item)
            yield from ((f"{name}[{key!r}]", entry) for key, entry in entries)
        elif isinstance(item, ModuleType) and item.__name__.startswith(f"{module.__name__}."):
            yield from _members(item)


def _split(reference: str) -> tuple[str, str]:
    place, _, name = (part.strip() for part in reference.rpartition(":"))
    return (place.rstrip(":"), name) if place and name.isidentifier() else (reference.strip().rstrip(":"), "")


def _load(place: str) -> ModuleType:
    """What the spec prints goes to standard error, where it cannot spoil `--json`."""
    path = Path(place).expanduser()
    try:
        with redirect_stdout(sys.stderr):
            return _run(path) if path.is_file() else _import(place)
    except SystemExit:
        fix = 'Put its script under `if __name__ == "__main__":`.'
        raise SpecError(f"{place} exits while it is loaded. {fix}") from None


def _import(name: str) -> ModuleType:
    if not name.endswith(".py") and all(part.isidentifier() for part in name.split(".")):
        sys.path.append(str(Path.cwd()))
        if find_spec(name.partition(".")[0]):
            with blaming(name, None):
                return import_module(name)
    raise ArgumentError(f"there is no file or module {name!r}. Name a spec as path/to/spec.py:KERNEL")


def _run(path: Path) -> ModuleType:
    """As Python runs a script, with its folder on the path, but under another name than `__main__`."""
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        number, reason = getattr(error, "lineno", None), getattr(error, "msg", str(error))
        if "null bytes" in reason or "utf-8" in reason.lower():
            raise SpecError(f"{path} is not UTF-8 text, as Python source must be. Save it as UTF-8") from None
        raise spec_error(f"{path.name} is not valid Python: {reason}", "", Line(str(path), number or 1)) from None
    module = sys.modules["__spec_file__"] = ModuleType("__spec_file__")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    with blaming(path.name, None):
        exec(code, vars(module))
    return module
