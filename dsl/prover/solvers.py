"""Runs z3 under a budget, in a context of the thread's own, and reads points from its models."""

import threading
from collections.abc import Iterable, Mapping
from fractions import Fraction
from time import monotonic
from typing import Any

import z3

from scanfold.dsl.prover.budget import Budget, OutOfTime
from scanfold.dsl.prover.exact import Point
from scanfold.dsl.prover.terms import Rational, Term

_threads = threading.local()


def context() -> Any:
    if not hasattr(_threads, "context"):
        _threads.context = z3.Context()
        z3.Z3_enable_concurrent_dec_ref(_threads.context.ref())  # Any thread's garbage collection may free a term.
    return _threads.context


def new_solver(incremental: bool = False) -> Any:
    solver = z3.SimpleSolver(ctx=context()) if incremental else z3.Solver(ctx=context())
    solver.set(ctrl_c=False)  # z3's own handler is global, and would take the signal from Python.
    return solver


def satisfiable(solver: Any, budget: Budget, formulas: Iterable[Any] = ()) -> bool | None:
    """None where z3 gives up. Its clock is the wall's, so on a busy machine it is out of time before the budget is."""
    seconds, start = max(0.002, min(budget.left, 1e6)), monotonic()
    solver.set(timeout=int(1000 * seconds))
    result = solver.check(*formulas)
    if result == z3.unknown and monotonic() - start > seconds / 2:
        raise OutOfTime
    return None if result == z3.unknown else bool(result == z3.sat)


def constant(value: Any, whole: bool = False) -> Any:
    text = f"{value.numerator}/{value.denominator}"
    return z3.IntVal(value.numerator, context()) if whole else z3.RealVal(text, context())


def point_of(model: Any, unknowns: Mapping[Term, Any]) -> Point:
    return {variable: _rational(model.eval(unknown, model_completion=True)) for variable, unknown in unknowns.items()}


def _rational(value: Any) -> Rational:
    if z3.is_bool(value):
        return bool(z3.is_true(value))
    if z3.is_bv_value(value):
        return int(value.as_signed_long())
    if z3.is_int_value(value):
        return int(value.as_long())
    return Fraction((value.approx(20) if z3.is_algebraic_value(value) else value).as_fraction())
