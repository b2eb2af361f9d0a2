"""The errors that users see, and the means to point them at the user's own line."""

import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType


class ScanfoldError(Exception):
    """The base of every error that scanfold raises."""


class SpecError(ScanfoldError):
    """A mistake in an operator, a kernel or a signature."""


class ProofError(ScanfoldError):
    """An operator that is refuted, or neither proved nor assumed."""


class ArgumentError(ScanfoldError):
    """A mistake in a call."""


class ToolchainError(ScanfoldError):
    """A compiler, a driver or a device that is missing or has failed."""


@dataclass(frozen=True)
class Line:
    """A line of the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def _first_user_line(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        package = frame.f_globals.get("__name__", "").split(".")
        if package[0] not in ("scanfold", "contextlib", "functools", "inspect", "numpy", "torch") or package[1:2] == [
            "ops"
        ]:
            return Line(frame.f_code.co_filename, number)
    return None


def user_line() -> Line | None:
    """The innermost line of the user's code on the stack."""
    return _first_user_line(traceback.walk_stack(None))


def spec_error(problem: str, fix: str = "", line: Line | None = None) -> SpecError:
    """An error that quotes `line`, by default the one being traced."""
    line = line or user_line()
    parts = [f"{problem} ({line})" if line else problem, f"    {line.text}" if line and line.text else "", fix]
    return SpecError("\n\n".join(part for part in parts if part))


@contextmanager
def blaming(name: str, definition: Line | None, fix: str = "") -> Iterator[None]:
    """Turns whatever the user's function `name` raises while it is traced into a `SpecError`."""
    try:
        yield
    except ScanfoldError:
        raise
    except Exception as error:
        line = _first_user_line(reversed(list(traceback.walk_tb(error.__traceback__)))) or definition
        advice = fix if isinstance(error, ValueError | TypeError | IndexError | AttributeError) else ""
        if isinstance(error, AttributeError) and type(error.obj).__module__ == "scanfold.dsl.values":
            advice = "A traced value has no methods. Use functions: sf.exp(x), sf.sum(x, over=...), sf.size(axis)."
        elif isinstance(error, TypeError) and re.search(r"\bValue\b", str(error)):
            advice = "A traced value stands for one element. Use scanfold's functions, such as sf.sum and sf.size."
        raise spec_error(f"`{name}` raised {type(error).__name__}: {error}", advice, line) from error


def definition_line(function: object) -> Line | None:
    """Where a function was written; for any other callable, the line that hands it over."""
    code = getattr(function, "__code__", None)
    inside = getattr(function, "__module__", "") or ""
    if code is None or inside.startswith("scanfold.dsl"):
        return user_line()
    return Line(code.co_filename, code.co_firstlineno)
