"""Normal forms for exp, log, roots, sines, floors and gcds: each becomes a rational function of a few atoms.

exp(a - b) is exp(a) / exp(b), log(a * b) is log|a| + log|b|, sin(a + b) is expanded, and floor(n + x) is n + floor(x).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

from sympy.ntheory import factorint

from scanfold.dsl.prover.budget import Budget, OutOfReach
from scanfold.dsl.prover.ratios import HIGHEST_POWER, Poly, Ratio, Ratios, generators_in
from scanfold.dsl.prover.terms import NEGATIVE, Signs, Term


class RingIsFull(Exception):
    """There are more atoms than the ring has generators."""


class Stale(Exception):
    """The values computed so far are no longer in normal form: evaluate the case again."""


@dataclass(frozen=True)
class Atom:
    """A generator of the ring: a `variable`, or `op` of `args`. A "root" is of the order `degree`."""

    op: str
    args: tuple[Ratio, ...] = ()
    whole: bool = False
    degree: int = 0
    variable: Term | None = None


class Signer(Protocol):
    def has_sign(self, x: Ratio, signs: Signs) -> bool:
        """Splits the case at hand if it does not settle this."""


def _fraction(coefficient: Any) -> Fraction:
    return Fraction(int(coefficient.numerator), int(coefficient.denominator))


class Algebra(Ratios):
    """Each function takes an argument that is in its domain in the case at hand."""

    def __init__(self, size: int, budget: Budget) -> None:
        super().__init__(size, budget)
        self.atoms: list[Atom] = []
        self._indices: dict[Atom, int] = {}
        self._units: dict[tuple[str, Ratio], Fraction] = {}

    def index(self, atom: Atom) -> int:
        if atom not in self._indices:
            if len(self.atoms) == self.ring.ngens:
                raise RingIsFull
            self._indices[atom] = len(self.atoms)
            self.atoms.append(atom)
        return self._indices[atom]

    def atom(self, atom: Atom) -> Ratio:
        return Ratio(self.ring.gens[self.index(atom)])

    def _as_atom(self, x: Ratio) -> Atom | None:
        return self.atoms[generators_in(x.top)[0]] if x.top.is_generator and not x.bottom else None

    def _summands(self, x: Ratio) -> Iterator[tuple[Fraction, Ratio]]:
        x = self.lowest(x)
        for monomial, coefficient in x.top.terms():
            yield _fraction(coefficient), self.lowest(Ratio(self.ring.term_new(monomial, 1), x.bottom))

    def _in_units(self, op: str, coefficient: Fraction, base: Ratio) -> tuple[int, Ratio]:
        """`coefficient * base` as a whole multiple of one unit, the same for every use of `base`."""
        unit = self._units.setdefault((op, base), abs(coefficient))
        multiple = coefficient / unit
        if multiple.denominator != 1:
            self._units[op, base] = unit / multiple.denominator
            raise Stale
        if abs(multiple) > HIGHEST_POWER:
            raise OutOfReach
        return int(multiple), self.multiply(self.constant(unit), base)

    def exp(self, x: Ratio, case: Signer) -> Ratio:
        result = self.constant(1)
        for coefficient, base in self._summands(x):
            atom = self._as_atom(base)
            if atom and atom.op == "log":
                factor = self._raise(atom.args[0].top, coefficient, case)
            else:
                multiple, unit = self._in_units("exp", coefficient, base)
                factor = self.power(self.atom(Atom("exp", (unit,))), multiple)
            result = self.multiply(result, factor)
        return result

    def _magnitudes(self, x: Ratio, case: Signer) -> Iterator[tuple[Poly, int]]:
        """|x| as a product of powers of polynomials that are not negative. `x` is in lowest terms, and not 0."""
        scale = abs(_fraction(x.top.LC))
        for factor, power in (*self.factors(x.top), *((factor, -power) for factor, power in x.bottom)):
            yield -factor if case.has_sign(Ratio(factor), NEGATIVE) else factor, power
        for whole, side in ((scale.numerator, 1), (scale.denominator, -1)):
            for prime, power in (factorint(whole) if whole < 2**40 else {whole: 1}).items():
                yield self.ring.ground_new(prime), side * power

    def log(self, x: Ratio, case: Signer) -> Ratio:
        result, x = self.constant(0), self.lowest(x)
        for factor, power in self._magnitudes(x, case) if x.top else ():
            atom, scale = self._as_atom(Ratio(factor)), Fraction(power)
            if atom and atom.op == "exp":
                part = atom.args[0]
            elif atom and atom.op == "root":
                part, scale = self.log(atom.args[0], case), scale / atom.degree
            else:
                part = self.atom(Atom("log", (Ratio(factor),)))
            result = self.add(result, self.multiply(self.constant(scale), part))
        return result

    def sqrt(self, x: Ratio, case: Signer) -> Ratio:
        x = self.lowest(x)
        result = self.constant(1 if x.top else 0)
        for factor, power in self._magnitudes(x, case) if x.top else ():
            result = self.multiply(result, self._raise(factor, Fraction(power, 2), case))
        return result

    def _raise(self, base: Poly, exponent: Fraction, case: Signer) -> Ratio:
        """A power of a polynomial that is not negative, nor 0 if the exponent is negative."""
        atom = self._as_atom(Ratio(base))
        if atom and atom.op == "exp":
            return self.exp(self.multiply(self.constant(exponent), atom.args[0]), case)
        whole, rest = divmod(exponent.numerator, exponent.denominator)
        result = self.power(Ratio(base), whole)
        if rest:
            root = Atom("root", (Ratio(base),), degree=exponent.denominator)
            self.relations[self.index(root)] = root.degree, base
            result = self.multiply(result, self.power(self.atom(root), rest))
        return result

    def rotation(self, x: Ratio) -> tuple[Ratio, Ratio]:
        """The cosine and the sine."""
        cos, sin = self.ring.one, self.ring.zero
        for coefficient, base in self._summands(x):
            multiple, unit = self._in_units("sin", coefficient, base)
            by_cos, by_sin = (self.atom(Atom(op, (unit,))).top for op in ("cos", "sin"))
            self.relations[self.index(Atom("sin", (unit,)))] = 2, 1 - by_cos**2
            by_sin = by_sin if multiple > 0 else -by_sin
            for _ in range(abs(multiple)):
                cos, sin = (
                    self.reduce(self.times(cos, by_cos) - self.times(sin, by_sin)),
                    self.reduce(self.times(sin, by_cos) + self.times(cos, by_sin)),
                )
        return Ratio(cos), Ratio(sin)

    def floor(self, x: Ratio) -> Ratio:
        x = self.lowest(x)
        if len(x.top) > 200 and x.bottom:
            raise OutOfReach
        quotient = x.top.quo(self.expand(x.bottom)) if x.bottom else x.top
        whole = self.ring.from_dict(
            {
                monomial: math.floor(_fraction(coefficient))
                for monomial, coefficient in quotient.items()
                if all(self.atoms[index].whole for index, power in enumerate(monomial) if power)
            }
        )
        rest = self.lowest(self.subtract(x, Ratio(whole)))
        if rest.top.is_ground and not rest.bottom:
            return Ratio(whole)
        return Ratio(whole + self.atom(Atom("floor", (rest,), whole=True)).top)

    def gcd(self, a: Ratio, b: Ratio, case: Signer) -> Ratio:
        """The gcd of a set, in which order, repeats, signs and zeros do not count."""
        members: set[Ratio] = set()
        for x in map(self.lowest, (a, b)):
            x = Ratio(-x.top, x.bottom) if x.top.LC < 0 else x
            atom = self._as_atom(x)
            members.update(atom.args if atom and atom.op == "gcd" else [x] if x.top else [])
        if self.constant(1) in members:
            return self.constant(1)
        if len(members) > 1:
            return self.atom(Atom("gcd", tuple(sorted(members, key=repr)), whole=True))
        only = members.pop() if members else self.constant(0)
        return Ratio(-only.top, only.bottom) if case.has_sign(only, NEGATIVE) else only
