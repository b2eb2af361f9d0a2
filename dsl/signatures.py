"""Parses a kernel's signature, such as "b (g h) t, ... t, () -> ... t"."""

import re
from dataclasses import dataclass
from functools import cache

from scanfold.dsl.errors import SpecError

Dimension = tuple[str, ...]  # The axes that one dimension splits into; none for a dimension of length 1.
Pattern = tuple[Dimension, ...]
BATCH: Dimension = ("...",)
_TOKEN = re.compile(r"\s*(?:(\.\.\.|…)|\(([^()]*)\)|([^\W\d_]\w*)|(1)\b)")
_NAME = re.compile(r"[^\W\d_]\w*")


@dataclass(frozen=True)
class Signature:
    text: str
    arguments: tuple[Pattern, ...]
    results: tuple[Pattern, ...]

    @property
    def axes(self) -> tuple[str, ...]:
        """Each name once, "..." among them if it is used."""
        patterns = (*self.arguments, *self.results)
        return tuple(dict.fromkeys(axis for pattern in patterns for dimension in pattern for axis in dimension))


def spell(pattern: Pattern) -> str:
    words = [axes[0] if len(axes) == 1 else f"({' '.join(axes)})" if axes else "1" for axes in pattern]
    return " ".join(words) or "()"


@cache
def parse(text: str) -> Signature:
    """Raises a `SpecError` with no line, for the caller to place."""
    sides = text.split("->")
    if len(sides) != 2:
        raise SpecError(f"the signature {text!r} needs one `->` between its arguments and its results")
    arguments, results = (tuple(_pattern(part.strip(), text) for part in side.split(",")) for side in sides)
    if any(BATCH in pattern for pattern in results) and not any(BATCH in pattern for pattern in arguments):
        raise SpecError(f"in the signature {text!r}, a result has `...` but no argument does")
    return Signature(text, arguments, results)


def _pattern(part: str, text: str) -> Pattern:
    dimensions: list[Dimension] = []
    position = 0
    while position < len(part):
        token = _TOKEN.match(part, position)
        if token is None or not all(_NAME.fullmatch(name) for name in (token[2] or "").split()):
            raise SpecError(f"the signature {text!r} has {part[position:].strip()!r} where an axis name should be")
        dimensions.append(BATCH if token[1] else tuple((token[2] or token[3] or "").split()))
        position = token.end()
    names = [axis for dimension in dimensions for axis in dimension]
    if len(set(names)) < len(names):
        raise SpecError(f"the signature {text!r} repeats an axis in {part!r}")
    return () if part.replace(" ", "") == "()" else tuple(dimensions)
