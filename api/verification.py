"""`k.verify`: holds a compiled kernel against the reference, and its proofs' assumptions against the user's data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl import dtypes
from scanfold.dsl.ir import (
    Fold,
    Map,
    Merge,
    Node,
    Operand,
    Program,
    State,
    apply,
    cast,
    const,
    is_map,
    substitute,
    walk,
)
from scanfold.dsl.ir import where as select
from scanfold.proving import open_conditions
from scanfold.runtime.arrays import is_tensor, to_numpy
from scanfold.runtime.specs import Problem, Spec

# The error allowed, as a share of a result's largest value, by the coarsest type that it passes through.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


@dataclass(frozen=True)
class Deviation:
    """How far one result is from the reference.

    absolute_error:  the largest, among the elements that are finite on both sides.
    relative_error:  that, as a share of the reference's largest finite value.
    mismatches:      the integers, flags, infinities and NaNs that differ.
    worst:           the position, value and reference value of the first mismatch, or else of the largest error.
    """

    name: str
    dtype: str
    absolute_error: float
    relative_error: float
    tolerance: float
    mismatches: int
    worst: tuple[tuple[int, ...], Any, Any] | None

    @property
    def ok(self) -> bool:
        return not self.mismatches and self.relative_error <= self.tolerance

    def __str__(self) -> str:
        label = f"{self.name} ({self.dtype})"
        if self.worst is None:
            return f"{label}: the same"
        position, got, expected = self.worst
        if self.mismatches:
            found = f"{self.mismatches:,} of its elements differ, the first"
        else:
            share = f"{self.relative_error:.2g} of the largest value ({self.tolerance:g} is allowed)"
            found = f"off by at most {self.absolute_error:.2g}, which is {share},"
        return f"{label}: {found} at {list(position)}: {got} for {expected}"


@dataclass(frozen=True)
class Verification:
    """`violations` says where the data is outside what was proved: a broken invariant, or an integer overflow."""

    kernel: str
    results: tuple[Deviation, ...]
    violations: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.violations and all(result.ok for result in self.results)

    @property
    def absolute_error(self) -> float:
        return max(result.absolute_error for result in self.results)

    @property
    def relative_error(self) -> float:
        return max(result.relative_error for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agrees with the reference" if self.ok else "fails verification"
        return "\n  ".join([f"`{self.kernel}` {verdict} on this data", *map(str, self.results), *self.violations])


def verify(
    spec: Spec, run: Callable[[Sequence[Any], Mapping[str, Any]], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Verification:
    """An argument that the kernel updates in place is copied first, and its copy is checked as a result."""
    values = spec.gather(args, kwargs)
    problem = spec.problem(values)
    expected = problem.reference(values)
    names = [f"result {at + (not spec.updates)}" for at in range(len(expected))]
    copies = {}
    if spec.updates:
        state, names[0] = values[spec.updates], f"`{spec.updates}`"
        copies[spec.updates] = state.detach().clone() if is_tensor(state) else np.array(state)
    returned = spec.call_function(lambda *args, **kwargs: run(args, kwargs), {**values, **copies})
    got = [*copies.values(), *(returned if isinstance(returned, tuple) else [returned])]
    tolerance = _tolerance(problem.program)
    results = (
        deviation(name, to_numpy(result), wanted, tolerance)
        for name, result, wanted in zip(names, got, expected, strict=False)
    )
    return Verification(spec.name, tuple(results), tuple(_violations(problem, values)))


def _tolerance(program: Program) -> float:
    """For the arithmetic on the way to the results."""
    maps = [node for node in walk(store.value for store in program.stores) if isinstance(node, Map | State)]
    rounded = [half for half in dtypes.HALVES if any(is_map(node, f"to_{half}") for node in maps)]
    return max((TOLERANCES.get(dtype, 0.0) for dtype in (*rounded, *(node.dtype for node in maps))), default=0.0)


def deviation(name: str, got: NDArray[Any], expected: NDArray[Any], tolerance: float = 0.0) -> Deviation:
    """A value is right if it is the reference's rounded to the result's type, even where that is infinite."""
    dtype = dtypes.name_of(got.dtype)
    inexact = dtypes.kind(dtype) in ("float", "complex")
    with np.errstate(all="ignore"):
        rounded, value = expected.astype(got.dtype).astype(expected.dtype), got.astype(expected.dtype)
        finite = np.isfinite(value) & np.isfinite(expected) & inexact
        mismatched = ~finite & (value != rounded) & ~(np.isnan(value) & np.isnan(rounded))
        errors = np.where(finite, np.abs(np.subtract(value, expected, dtype=np.result_type(value, 1.0))), 0.0)
    absolute, relative = float(errors.max(initial=0.0)), 0.0
    if inexact:
        smallest = float(np.finfo("float32" if dtype == "bfloat16" else dtype).tiny)
        relative = absolute / float(np.abs(expected).max(initial=smallest, where=np.isfinite(rounded)))
        tolerance = max(tolerance, TOLERANCES[dtypes.component(dtype)])
    worst = None
    if absolute or mismatched.any():
        position = _place_of_greatest(mismatched if mismatched.any() else errors)
        worst = position, value[position].item(), expected[position].item()
    return Deviation(name, dtype, absolute, relative, tolerance if inexact else 0.0, int(mismatched.sum()), worst)


def _place_of_greatest(values: NDArray[Any]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(values.argmax(), values.shape)))


def _violations(problem: Problem, values: Mapping[str, Any]) -> Iterator[str]:
    unproved = "The proof covers only the states that meet it."
    faults = [
        (~condition, f"the data breaks the invariant of `{name}`", unproved)
        for name, condition in open_conditions(problem.program)
    ]
    states = [node for node in walk(store.value for store in problem.program.stores) if isinstance(node, State)]
    for fold in dict.fromkeys(state.fold for state in states):
        overflow = _overflow(fold, [state.field for state in states if state.fold is fold])
        advice = "Use a wider type, or declare the field as a dtype, such as np.int64, if it is meant to wrap."
        faults.append((overflow, f"an integer overflows in `{fold.merge.name}`", advice))
    evaluate = problem.evaluator(values)
    for fault, what, advice in faults:
        axes = [
            axis for axis in (*problem.binding.structure.batch, *problem.binding.structure.axes) if axis in fault.axes
        ]
        found = evaluate(fault, axes)
        if found.any():
            places = zip(axes, _place_of_greatest(found), strict=True)
            place = ", ".join(f"{'row' if axis.startswith('_') else axis} {at}" for axis, at in places)
            yield f"{what}{place and f', first at {place}'}. {advice}"


def _overflow(fold: Fold, used: Sequence[int]) -> Node:
    """Whether each step of the sequential loop overflows in a value that reaches a used field."""
    merge = fold.merge
    roots = [merge.results[field] for field in merge.closure(used, ("left",))]
    tainted: dict[Node, Node] = {}
    for node in walk(roots):
        inherited = [tainted[arg] for arg in node.args]
        if is_map(node, "where"):
            inherited[1:] = [select(node.args[0], *inherited[1:])]
        tainted[node] = reduce(Node.__or__, inherited, _wraps(node, merge))
    steps = dict(zip((*merge.left, *merge.right), (*fold.states("before"), *fold.elements), strict=True))
    return substitute([reduce(Node.__or__, (tainted[root] for root in roots))], steps)[0]


def _wraps(node: Node, merge: Merge) -> Node:
    """An integer has wrapped where it is far from the same operation's result in float64."""
    arithmetic = is_map(node, "add", "sub", "mul", "neg", "abs", "shl") and dtypes.kind(node.dtype) == "int"
    if not arithmetic or all(part.field in merge.wrapping for part in walk([node]) if isinstance(part, Operand)):
        return const(False, "bool")
    args = [cast(arg, "float64") for arg in node.args]
    unbounded = args[0] * apply("exp2", args[1]) if is_map(node, "shl") else node.rebuild(args)
    return apply("abs", unbounded - cast(node, "float64")) > 2.0 ** (8 * dtypes.itemsize(node.dtype) - 1)
