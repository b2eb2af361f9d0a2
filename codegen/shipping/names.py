"""Turns users' names and text into C identifiers and comments, where they can mean nothing else."""

import re
import unicodedata
from collections.abc import Iterable

_MOST_CHARACTERS = 100
_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = "complex errno i386 imaginary linux noreturn stderr stdin stdout unix threadIdx blockIdx blockDim gridDim"
_HEADERS = """
alloca assert complex ctype cuda cuda_runtime endian errno features fenv float inttypes limits locale math memory
pthread sched setjmp signal stdarg stdbool stddef stdint stdio stdlib string strings time unistd wchar
"""
_RESERVED = frozenset((_KEYWORDS + _MACROS).split())
_MACRO_OR_TYPE = re.compile(r"I|[A-Z][A-Z0-9]\w*|[A-Z]_[A-Z0-9]\w*|\w*_t|cuda[A-Z]\w*")


def stem(name: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter. Greek letters are spelled out."""
    text = re.sub(r"_+", "_", "".join(map(_spelled, unicodedata.normalize("NFKD", name)))).strip("_")
    return (text if text[:1].isalpha() else f"n{text}")[:_MOST_CHARACTERS].rstrip("_")


def module_name(kernel: str) -> str:
    """Its header must not hide one of the system's."""
    return f"{stem(kernel)}_kernel" if stem(kernel) in _HEADERS.split() else stem(kernel)


def _spelled(character: str) -> str:
    if character.isascii():
        return character if character.isalnum() else "_"
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, "")):
        return f"_{greek[2].lower() if greek[1] == 'SMALL' else greek[2].title()}_"
    return "" if unicodedata.combining(character) else f"_u{ord(character):04x}_"


def identifiers(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A distinct identifier for each name that is no keyword, no likely macro and none of `taken`."""
    used, found = {*_RESERVED, *taken}, []
    for name in names:
        base = stem(name)
        candidate, number = f"{base}_" if base in used or _MACRO_OR_TYPE.fullmatch(base) else base, 1
        while candidate in used:
            number += 1
            candidate = f"{base}_{number}"
        used.add(candidate)
        found.append(candidate)
    return found


def comment(text: str, marker: str = "//") -> str:
    """Line comments. Control characters are escaped, and no line ends in a backslash that would join the next."""
    lines = []
    for line in text.expandtabs(4).split("\n"):
        plain = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.rstrip())
        closing = f" {marker}" if plain.endswith(("\\", "??/")) else ""
        lines.append(f"{marker} {plain}{closing}".rstrip())
    return "\n".join(lines)
