"""Hands a whole question to z3: the method for order, flags and bits.

A function that z3 lacks stays uninterpreted, which can only lose a proof; a model counts only once it is confirmed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import z3

from scanfold.dsl.prover import solvers
from scanfold.dsl.prover.budget import Budget, OutOfReach
from scanfold.dsl.prover.points import Sampler
from scanfold.dsl.prover.questions import PROVED, UNKNOWN, Answer, Question
from scanfold.dsl.prover.terms import Term, subterms

_MACHINE_LIMITS = (-(2**63), 2**64 - 1)  # Every integer that int64 or uint64 holds.
_WIDEST = 600
_HIGHEST_DEGREE = 24  # z3 does not watch its clock while it expands a product.
_LOGIC: dict[str, Callable[..., Any]] = {"not": z3.Not, "and": z3.And, "or": z3.Or, "where": z3.If}


class _Arithmetic:
    """Terms as z3's integers and reals."""

    def __init__(self, budget: Budget) -> None:
        self.facts: list[Any] = []
        self.unknowns: dict[Term, Any] = {}
        self._budget = budget
        self._done: dict[Term, Any] = {}

    def __call__(self, term: Term) -> Any:
        if term not in self._done:
            self._budget.check()
            self._done[term] = self._encode(term)
        return self._done[term]

    def _encode(self, term: Term) -> Any:
        match term.op:
            case "truth":
                return z3.BoolVal(term.value, solvers.context())
            case "number":
                return solvers.constant(term.value, term.sort == "whole")
            case "variable":
                make = {"flag": z3.Bool, "whole": z3.Int, "real": z3.Real}[term.sort]
                unknown = self.unknowns[term] = make(term.value.name, solvers.context())
                if limits := term.value.limits:
                    self.facts += [limits[0] <= unknown, unknown <= limits[1]]
                return unknown
        args = list(map(self, term.args))
        return _LOGIC[term.op](*args) if term.op in _LOGIC else self._operate(term, args[0], args[-1])

    def _operate(self, term: Term, a: Any, b: Any) -> Any:
        match term.op:
            case "add":
                return a + b
            case "mul":
                return a * b
            case "max":
                return z3.If(a < b, b, a)
            case "less":
                return a < b
            case "equal":
                return a == b
            case "mod":
                return a % b
            case "inverse":
                return z3.If(a == 0, 0, 1 / _real(a))
            case "floordiv" if a.is_int() and b.is_int():
                return z3.If(b > 0, a / b, z3.If(b < 0, -a / -b, 0))
            case "floordiv":
                return z3.If(b == 0, 0, z3.ToInt(_real(a) / _real(b)))
        args = [_real(a), _real(b)][: len(term.args)]
        sort = (z3.IntSort if term.sort == "whole" else z3.RealSort)(solvers.context())
        value = z3.Function(term.op, *(arg.sort() for arg in args), sort)(*args)
        self.facts += [fact for arg in args for fact in function_facts(term.op, value, arg)]
        return value


def function_facts(op: str, value: Any, x: Any) -> list[Any]:
    """Some of what is true of `value`, which is `op` of `x`."""
    match op:
        case "exp":
            return [value > 0, value >= 1 + x, (value > 1) == (x > 0), (value < 1) == (x < 0)]
        case "log":
            return [z3.Implies(x > 0, z3.And(value <= x - 1, (value > 0) == (x > 1), (value < 0) == (x < 1)))]
        case "sqrt":
            return [value >= 0, z3.Implies(x >= 0, value * value == x)]
        case "sin" | "cos":
            return [value >= -1, value <= 1]
        case "gcd":
            return [value >= 0, z3.Implies(x != 0, z3.And(value > 0, value <= z3.Abs(x)))]
    return []


def _real(x: Any) -> Any:
    return z3.ToReal(x) if x.is_int() else x


def _signed_width(*values: int) -> int:
    return 1 + max((value if value >= 0 else ~value).bit_length() for value in values)


def _resized(bits: Any, width: int) -> Any:
    extra = width - bits.size()
    return bits if extra == 0 else z3.SignExt(extra, bits) if extra > 0 else z3.Extract(width - 1, 0, bits)


class _Bits(_Arithmetic):
    """Integers as bit vectors, each wide enough to be exact. An unbounded variable is any that a machine holds."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._width, self._low = cache(self._width_of), cache(self._low_bits)

    def _encode(self, term: Term) -> Any:
        if term.op in ("less", "equal") and all(arg.sort == "whole" for arg in term.args):
            return self._operate(term, *self._exact(*term.args))
        if term.sort == "whole" and term.op != "number":
            return z3.BV2Int(self._exact(term)[0], is_signed=True)
        return super()._encode(term)

    def _exact(self, *terms: Term, at_least: int = 1) -> list[Any]:
        width = max(at_least, *map(self._width, terms))
        if width > _WIDEST:
            raise OutOfReach
        return [self._low(term, width) for term in terms]

    def _width_of(self, term: Term) -> int:
        """Enough bits to hold the term in two's complement."""
        match term.op:
            case "number":
                return _signed_width(term.value)
            case "variable":
                return _signed_width(*term.value.limits or _MACHINE_LIMITS)
            case "mod":
                return _signed_width(term.args[1].value - 1)
            case "shl":
                return _WIDEST + 1
            case "shr":
                return self._width(term.args[0])
        args = term.args[-2:]
        if any(arg.sort != "whole" for arg in args):
            raise OutOfReach
        widths = list(map(self._width, args))
        return sum(widths) if term.op == "mul" else max(widths) + (term.op in ("add", "floordiv", "gcd"))

    def _low_bits(self, term: Term, width: int) -> Any:
        """The term modulo 2 ** width. Sums, products and bitwise operations need no more bits of their arguments."""
        self._budget.check()
        match term.op:
            case "number":
                return z3.BitVecVal(term.value % 2**width, width, solvers.context())
            case "variable":
                return _resized(self._variable(term), width)
            case "where":
                return z3.If(self(term.args[0]), *(self._low(arg, width) for arg in term.args[1:]))
            case "add" | "mul" | "bitand" | "bitor" | "bitxor":
                a, b = (self._low(arg, width) for arg in term.args)
                return {"add": a + b, "mul": a * b, "bitand": a & b, "bitor": a | b, "bitxor": a ^ b}[term.op]
            case "mod" if term.args[1].value.bit_count() == 1 and term.args[1].value > 1:
                kept = min(width, term.args[1].value.bit_length() - 1)
                return z3.ZeroExt(width - kept, self._low(term.args[0], kept))
            case "shl":
                (by,) = self._exact(term.args[1], at_least=width + 1)
                return z3.If(by < 0, 0, _resized(_resized(self._low(term.args[0], width), by.size()) << by, width))
        a, b = self._exact(*term.args, at_least=self._width(term))
        match term.op:
            case "max":
                return _resized(z3.If(a < b, b, a), width)
            case "mod":
                return _resized(a % b, width)
            case "shr":
                return _resized(z3.If(b < 0, 0, a >> b), width)
            case "floordiv" if (
                term.args[1].op == "number" and term.args[1].value.bit_count() == 1 and 1 in term.args[1].signs
            ):
                return _resized(a >> (term.args[1].value.bit_length() - 1), width)
            case "floordiv":
                return _resized(z3.If(b == 0, 0, a / b - z3.If(a % b == z3.SRem(a, b), 0, a - a + 1)), width)
        raise OutOfReach

    def _variable(self, term: Term) -> Any:
        if term not in self.unknowns:
            unsigned = -1 not in term.signs
            bits = z3.BitVec(term.value.name, self._width(term) - unsigned, solvers.context())
            self.unknowns[term] = z3.ZeroExt(1, bits) if unsigned else bits
        return self.unknowns[term]


def by_arithmetic(question: Question, budget: Budget) -> Answer:
    degrees: dict[Term, int] = {}
    for term in question.terms:
        of_args = [degrees[arg] for arg in term.args]
        degrees[term] = sum(of_args) if term.op == "mul" else max(of_args, default=int(term.op == "variable"))
        if degrees[term] > _HIGHEST_DEGREE:
            raise OutOfReach
    return _solve(question, _Arithmetic(budget), budget)


def by_bits(question: Question, budget: Budget) -> Answer:
    return _solve(question, _Bits(budget), budget)


def _solve(question: Question, encode: _Arithmetic, budget: Budget) -> Answer:
    for term in subterms([question.failure]):  # From the leaves up, so that a deep term needs no deep recursion.
        if term.sort == "flag" or not isinstance(encode, _Bits):
            encode(term)
    solver = solvers.new_solver()
    solver.add(encode(question.failure), *encode.facts)
    found = solvers.satisfiable(solver, budget)
    if not found:
        return UNKNOWN if found is None else PROVED
    near = solvers.point_of(solver.model(), encode.unknowns)
    point = near if question.fails_at(near) else Sampler(question).search(20, budget, near)
    return UNKNOWN if point is None else Answer("refuted", point)
