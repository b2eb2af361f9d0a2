"""Asks z3 whether polynomials can have given signs together. It knows only some of what is true of each atom."""

from collections.abc import Mapping
from functools import cache, reduce
from itertools import combinations
from operator import add, mul
from typing import Any

import z3

from scanfold.dsl.prover import solvers
from scanfold.dsl.prover.atoms import Algebra
from scanfold.dsl.prover.budget import Budget, OutOfTime
from scanfold.dsl.prover.exact import Point
from scanfold.dsl.prover.formulas import function_facts
from scanfold.dsl.prover.ratios import Poly, Ratio, generators_in
from scanfold.dsl.prover.terms import ANY_SIGN, Signs

Facts = Mapping[Poly, Signs]
_MOST_TERMS, _HIGHEST_DEGREE = 80, 12  # A fact past these is left out, which can only keep a case that cannot occur.


class Feasibility:
    """`patience` is the time for one check; `hurried` tells whether any ran out of it."""

    def __init__(self, algebra: Algebra, budget: Budget, patience: float) -> None:
        self._algebra, self._budget, self._patience = algebra, budget, patience
        self.hurried = False
        self._solver: Any = None
        self._plausible: dict[frozenset[tuple[Poly, Signs]], bool] = {}
        self._unknown, self._polynomial = cache(self._new_unknown), cache(self._new_polynomial)
        self._fact, self._about, self._between = cache(self._new_fact), cache(self._new_about), cache(self._new_between)
        self._atoms_in, self._is_linear = cache(self._new_atoms_in), cache(self._new_is_linear)

    def plausible(self, facts: Facts, poly: Poly, signs: Signs) -> bool:
        """A quick test of one more fact, against the linear facts that bear on it. False only if it cannot hold."""
        if not self._is_linear(poly):
            return True
        rest = {other: known for other, known in self._linear(facts).items() if other != poly}
        relevant, atoms = {poly: signs}, self._atoms_in(poly)
        while linked := [other for other in rest if atoms & self._atoms_in(other)]:
            relevant.update({other: rest.pop(other) for other in linked})
            atoms = atoms.union(*map(self._atoms_in, linked))
        key = frozenset(relevant.items())
        if key not in self._plausible:
            self._plausible[key] = self._is_free(poly, relevant) or self.possible(relevant)
        return self._plausible[key]

    def _is_free(self, poly: Poly, facts: Facts) -> bool:
        """Whether it has a real variable that no other fact mentions, and so can have any sign."""
        own = set(generators_in(poly)).difference(*(self._atoms_in(other) for other in facts if other != poly))
        return any(self._algebra.atoms[index].variable and not self._algebra.atoms[index].whole for index in own)

    def possible(self, facts: Facts) -> bool:
        """A slower test, of all the facts."""
        return self._check(facts) is not False

    def example(self, facts: Facts) -> Point | None:
        """Values for the variables that may, or may not, meet the facts. None if they contradict each other."""
        found = self._check(facts)
        if found is None and not self._check(self._linear(facts)):
            return {}
        atoms = enumerate(self._algebra.atoms)
        unknowns = {atom.variable: self._unknown(index) for index, atom in atoms if atom.variable}
        return None if found is False else solvers.point_of(self._solver.model(), unknowns)

    def _linear(self, facts: Facts) -> Facts:
        return {poly: signs for poly, signs in facts.items() if self._is_linear(poly)}

    def _new_is_linear(self, poly: Poly) -> bool:
        args = (arg for index in generators_in(poly) for arg in self._algebra.atoms[index].args)
        roots = any(self._algebra.atoms[index].op == "root" for index in generators_in(poly))
        return poly.is_linear and not roots and all(not arg.bottom and self._is_linear(arg.top) for arg in args)

    def _check(self, facts: Facts) -> bool | None:
        self._budget.check()
        kept = [(poly, signs) for poly, signs in facts.items() if _small(poly)]
        atoms = sorted({index for poly, _ in kept for index in self._atoms_in(poly)})
        functions = [index for index in atoms if self._algebra.atoms[index].op in ("exp", "log", "sin", "cos")]
        formulas = [self._fact(*fact) for fact in kept] + [fact for index in atoms for fact in self._about(index)]
        formulas += [fact for pair in combinations(functions, 2) for fact in self._between(*pair)]
        if self._solver is None:
            self._solver = solvers.new_solver(incremental=True)
        try:
            return solvers.satisfiable(self._solver, self._budget.part(self._patience), formulas)
        except OutOfTime:
            self.hurried = True
            return None

    def _arguments(self, index: int) -> list[Ratio]:
        """Those of an atom, if z3 is told of them."""
        args = self._algebra.atoms[index].args
        return list(args) if all(_small(poly) for arg in args for poly in self._polys(arg)) else []

    def _polys(self, x: Ratio) -> tuple[Poly, Poly]:
        return x.top, self._algebra.expand(x.bottom)

    def _new_atoms_in(self, poly: Poly) -> frozenset[int]:
        direct = generators_in(poly)
        inner = (part for index in direct for arg in self._arguments(index) for part in self._polys(arg))
        return frozenset(direct).union(*map(self._atoms_in, inner))

    def _new_unknown(self, index: int) -> Any:
        if self._algebra.atoms[index].whole:
            return z3.ToReal(z3.Int(f"atom{index}", solvers.context()))
        return z3.Real(f"atom{index}", solvers.context())

    def _new_polynomial(self, poly: Poly) -> Any:
        products = []
        for monomial, coefficient in poly.items():
            factors = [self._unknown(index) for index, power in enumerate(monomial) for _ in range(power)]
            products.append(
                reduce(mul, factors if factors and coefficient == 1 else [solvers.constant(coefficient), *factors])
            )
        return reduce(add, products) if products else solvers.constant(0)

    def _ratio(self, x: Ratio) -> Any:
        top, bottom = map(self._polynomial, self._polys(x))
        return top / bottom if x.bottom else top

    def _new_fact(self, poly: Poly, signs: Signs) -> Any:
        value, zero = self._polynomial(poly), solvers.constant(0)
        (sign,) = signs if len(signs) == 1 else ANY_SIGN - signs
        fact = value < zero if sign < 0 else value > zero if sign else value == zero
        return fact if len(signs) == 1 else z3.Not(fact)

    def _new_about(self, index: int) -> list[Any]:
        atom, value, args = self._algebra.atoms[index], self._unknown(index), self._arguments(index)
        if atom.variable and (limits := atom.variable.value.limits):
            return [value >= limits[0], value <= limits[1]]
        if not args:
            return [value > 0] if atom.op == "exp" else []
        x = self._ratio(args[0])
        match atom.op:
            case "floor":
                return [value <= x, x < value + 1]
            case "root" if atom.degree <= _HIGHEST_DEGREE:
                return [value >= 0, z3.Implies(x >= 0, z3.Product([value] * atom.degree) == x)]
            case "gcd":
                members = list(map(self._ratio, args))
                bounds = [fact for member in members for fact in function_facts("gcd", value, member)]
                return [*bounds, (value == 0) == z3.And([member == 0 for member in members])]
        return function_facts(atom.op, value, x)

    def _new_between(self, first: int, second: int) -> list[Any]:
        atom, other = self._algebra.atoms[first], self._algebra.atoms[second]
        a, b = self._unknown(first), self._unknown(second)
        if {atom.op, other.op} == {"sin", "cos"} and atom.args == other.args:
            return [a * a + b * b == 1]
        if atom.op != other.op or atom.op in ("sin", "cos") or not (self._arguments(first) and self._arguments(second)):
            return []
        x, y = self._ratio(atom.args[0]), self._ratio(other.args[0])
        increasing = z3.And((x < y) == (a < b), (x > y) == (a > b))
        return [increasing if atom.op == "exp" else z3.Implies(z3.And(x > 0, y > 0), increasing)]


def _small(poly: Poly) -> bool:
    return len(poly) <= _MOST_TERMS and all(sum(monomial) <= _HIGHEST_DEGREE for monomial in poly)
