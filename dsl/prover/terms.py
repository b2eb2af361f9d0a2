"""Terms: total functions of exact, finite numbers. Every method of the prover reads these, and agrees on their meaning.

Outside its domain an operation is 0: `inverse(0)`, `log` and `sqrt` of a negative, `log(0)`, `floordiv(x, 0)`, and a
shift by a negative amount. That an operator never gets there is a question of its own.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, Literal
from weakref import WeakValueDictionary

Rational = int | Fraction
Sort = Literal["flag", "whole", "real"]
Signs = frozenset[int]
NEGATIVE, ZERO, POSITIVE = frozenset({-1}), frozenset({0}), frozenset({1})
ANY_SIGN = NEGATIVE | ZERO | POSITIVE
BITWISE = frozenset({"bitand", "bitor", "bitxor", "shl", "shr"})
PIECEWISE_LINEAR = frozenset(
    {"number", "truth", "variable", "add", "max", "where", "less", "equal", "and", "or", "not"}
)
PIECEWISE_RATIONAL = PIECEWISE_LINEAR | {"mul", "inverse"}


@dataclass(frozen=True)
class Variable:
    """`limits` are those of an integer type that wraps."""

    name: str
    sort: Sort
    limits: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """Equal terms are one object. `rank` orders them, the same in every process; `signs` are those it may have."""

    op: str
    args: tuple[Term, ...]
    value: Any
    sort: Sort
    signs: Signs
    rank: int

    def __add__(self, other: Term) -> Term:
        return add(self, other)

    def __sub__(self, other: Term) -> Term:
        return add(self, -other)

    def __mul__(self, other: Term) -> Term:
        return multiply(self, other)

    def __neg__(self) -> Term:
        return multiply(self, number(-1))

    def __and__(self, other: Term) -> Term:
        return other if self is TRUE else self if self is FALSE else all_of([self, other])

    def __or__(self, other: Term) -> Term:
        return other if self is FALSE else self if self is TRUE else any_of([self, other])

    def __invert__(self) -> Term:
        if self.op == "truth":
            return FALSE if self.value else TRUE
        return self.args[0] if self.op == "not" else _make("not", (self,), "flag")


_terms: WeakValueDictionary[object, Term] = WeakValueDictionary()


def _make(op: str, args: tuple[Term, ...], sort: Sort, signs: Signs = ANY_SIGN, value: object = None) -> Term:
    key = (op, value, *map(id, args))
    found = _terms.get(key)
    if found is None:
        rank = hash((zlib.crc32(op.encode()), _rank_of(value), *(arg.rank for arg in args)))
        found = _terms.setdefault(key, Term(op, args, value, sort, signs, rank))
    return found


def _rank_of(value: object) -> int:
    return hash(2 * value) if isinstance(value, Rational) else zlib.crc32(repr(value).encode())


def sign_of(value: Any) -> int:
    return int(value > 0) - int(value < 0)


@cache
def signs_of_sum(first: Signs, second: Signs) -> Signs:
    if any(a * b < 0 for a in first for b in second):
        return ANY_SIGN
    return frozenset(a or b for a in first for b in second)


@cache
def signs_of_product(first: Signs, second: Signs) -> Signs:
    return frozenset(a * b for a in first for b in second)


def number(value: Rational) -> Term:
    whole = value.denominator == 1
    signs = frozenset({sign_of(value)})
    return _make("number", (), "whole" if whole else "real", signs, int(value) if whole else value)


def variable(name: str, sort: Sort, limits: tuple[int, int] | None = None) -> Term:
    signs = ANY_SIGN - NEGATIVE if limits and limits[0] == 0 else ANY_SIGN
    return _make("variable", (), sort, signs, Variable(name, sort, limits))


TRUE, FALSE = (_make("truth", (), "flag", value=value) for value in (True, False))
NOUGHT, ONE = number(0), number(1)


def _common_sort(*terms: Term) -> Sort:
    return "whole" if all(term.sort == "whole" for term in terms) else "real"


def _ordered(a: Term, b: Term) -> tuple[Term, Term]:
    """The arguments of a commutative operation, with a number last."""
    return (a, b) if (a.op == "number", a.rank) <= (b.op == "number", b.rank) else (b, a)


def add(a: Term, b: Term) -> Term:
    a, b = _ordered(a, b)
    if a.op == "number":
        return number(a.value + b.value)
    if b is NOUGHT:
        return a
    if b.op == "number" and a.op == "add" and a.args[1].op == "number":
        return a.args[0] + (a.args[1] + b)
    if _opposite(a, b):
        return NOUGHT
    return _make("add", (a, b), _common_sort(a, b), signs_of_sum(a.signs, b.signs))


def _opposite(a: Term, b: Term) -> bool:
    return any(x.op == "mul" and x.args[0] is y and x.args[1].value == -1 for x, y in ((a, b), (b, a)))


def multiply(a: Term, b: Term) -> Term:
    a, b = _ordered(a, b)
    if a.op == "number":
        return number(a.value * b.value)
    if b is NOUGHT or b is ONE:
        return a if b is ONE else b
    if b.op == "number" and a.op == "mul" and a.args[1].op == "number":
        return a.args[0] * (a.args[1] * b)
    signs = signs_of_product(a.signs, b.signs)
    return _make("mul", (a, b), _common_sort(a, b), signs - NEGATIVE if a is b else signs)


def inverse(x: Term) -> Term:
    if x.op == "number":
        return number(1 / Fraction(x.value)) if x.value else NOUGHT
    return _make("inverse", (x,), "real", x.signs)


def maximum(a: Term, b: Term) -> Term:
    a, b = _ordered(a, b)
    if a is b or a.op == "number":
        return a if a is b else number(max(a.value, b.value))
    signs = frozenset(max(x, y) for x in a.signs for y in b.signs)
    return _make("max", (a, b), _common_sort(a, b), signs - NEGATIVE if _opposite(a, b) else signs)


def where(condition: Term, a: Term, b: Term) -> Term:
    if condition.op == "truth" or a is b:
        return b if condition is FALSE else a
    if condition.op == "not":
        return where(~condition, b, a)
    if a.sort != "flag":
        chosen = POSITIVE if condition.op == "less" and condition.args == (NOUGHT, a) else a.signs
        return _make("where", (condition, a, b), _common_sort(a, b), chosen | b.signs)
    if a.op == "truth":
        return condition | b if a.value else ~condition & b
    if b.op == "truth":
        return ~condition | a if b.value else condition & a
    return _make("where", (condition, a, b), "flag")


def floordiv(a: Term, b: Term) -> Term:
    if b is NOUGHT or a.op == b.op == "number":
        return NOUGHT if b is NOUGHT else number(a.value // b.value)
    return a if b is ONE and a.sort == "whole" else _make("floordiv", (a, b), "whole")


def modulo(a: Term, b: Term) -> Term:
    """The operation "mod" has a positive integer for its modulus, and a whole argument."""
    if b.op != "number" or b.value <= 0 or _common_sort(a, b) != "whole":
        return a - b * floordiv(a, b)
    a = _congruent(a, b.value, {})
    return number(a.value % b.value) if a.op == "number" else _make("mod", (a, b), "whole", ANY_SIGN - NEGATIVE)


def _congruent(x: Term, modulus: int, done: dict[Term, Term]) -> Term:
    """Drops the inner reductions that an outer one makes needless."""
    if x not in done:
        if x.op == "mod" and x.args[1].value % modulus == 0:
            done[x] = x.args[0]
        elif x.op in ("add", "mul"):
            done[x] = rebuild(x, [_congruent(arg, modulus, done) for arg in x.args])
        else:
            done[x] = x
    return done[x]


def wrapped(x: Term, low: int, high: int) -> Term:
    return modulo(x - number(low), number(high - low + 1)) + number(low)


def function(op: str, *args: Term) -> Term:
    """exp, log, sqrt, sin, cos, atan2, gcd, the operations on bits, and rounding to half precision."""
    x = args[0]
    if (op, x) in (("exp", NOUGHT), ("cos", NOUGHT), ("sqrt", ONE)):
        return ONE
    if (op, x) in (("log", ONE), ("log", NOUGHT), ("sin", NOUGHT), ("sqrt", NOUGHT)):
        return NOUGHT
    if op in ("gcd", "bitand", "bitor", "bitxor"):
        args = _ordered(*args)
    signs = ANY_SIGN
    if op == "exp" or (op == "sqrt" and x.signs == POSITIVE) or (op == "log" and x.op == "number" and x.value > 1):
        signs = POSITIVE
    elif op in ("sqrt", "gcd"):
        signs = ANY_SIGN - NEGATIVE
    return _make(op, args, "whole" if op in BITWISE or op == "gcd" else "real", signs)


def _known_difference(a: Term, b: Term) -> Signs:
    if a is b or a.op == b.op == "number":
        return ZERO if a is b else frozenset({sign_of(a.value - b.value)})
    return signs_of_sum(a.signs, signs_of_product(b.signs, NEGATIVE))


def less(a: Term, b: Term) -> Term:
    signs = _known_difference(a, b)
    return TRUE if signs == NEGATIVE else FALSE if -1 not in signs else _make("less", (a, b), "flag")


def equal(a: Term, b: Term) -> Term:
    if a.sort == "flag":
        return TRUE if a is b else where(a, b, ~b)
    signs = _known_difference(a, b)
    return TRUE if signs == ZERO else FALSE if 0 not in signs else _make("equal", _ordered(a, b), "flag")


def _junction(op: str, neutral: Term, terms: Iterable[Term]) -> Term:
    """The order is kept, since evaluation stops at the first argument that decides."""
    terms = [term for term in terms if term is not neutral]
    if len(terms) <= 1:
        return terms[0] if terms else neutral
    args = dict.fromkeys(arg for term in terms for arg in (term.args if term.op == op else (term,)))
    if any(arg.op == "truth" or (arg.op == "not" and arg.args[0] in args) for arg in args):
        return ~neutral
    return _make(op, tuple(args), "flag") if len(args) > 1 else terms[0]


def all_of(terms: Iterable[Term]) -> Term:
    return _junction("and", TRUE, terms)


def any_of(terms: Iterable[Term]) -> Term:
    return _junction("or", FALSE, terms)


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "and" else () if term is TRUE else (term,)


_BUILDERS: dict[str, Callable[..., Term]] = {
    **{"add": add, "mul": multiply, "inverse": inverse, "max": maximum, "where": where, "floordiv": floordiv},
    **{"mod": modulo, "less": less, "equal": equal, "not": Term.__invert__},
    **{"and": lambda *args: all_of(args), "or": lambda *args: any_of(args)},
}


def rebuild(term: Term, args: Iterable[Term]) -> Term:
    args = tuple(args)
    if args == term.args:
        return term
    return _BUILDERS[term.op](*args) if term.op in _BUILDERS else function(term.op, *args)


def subterms(roots: Iterable[Term]) -> Iterator[Term]:
    """Each term once, after its arguments."""
    seen: set[Term] = set()
    stack = [(root, iter(root.args)) for root in reversed(list(roots))]
    while stack:
        term, rest = stack[-1]
        unseen = next((arg for arg in rest if arg not in seen), None)
        if unseen is not None:
            stack.append((unseen, iter(unseen.args)))
        elif stack.pop()[0] not in seen:
            seen.add(term)
            yield term


def variables_of(roots: Iterable[Term]) -> list[Term]:
    return sorted((term for term in subterms(roots) if term.op == "variable"), key=lambda term: term.value.name)


def replaced(roots: Sequence[Term], replacements: dict[Term, Term]) -> list[Term]:
    done = dict(replacements)
    for term in subterms(roots):
        if term not in done:
            done[term] = rebuild(term, (done[arg] for arg in term.args))
    return [done[root] for root in roots]
