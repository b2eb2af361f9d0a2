"""The prover's meaning of each primitive is NumPy's, and no method proves what a known point contradicts."""

import math
import random
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest

from scanfold.dsl import dtypes
from scanfold.dsl.ir import apply, cast, const, operands
from scanfold.dsl.prover import extended, terms
from scanfold.dsl.prover.budget import Budget, OutOfReach, OutOfTime
from scanfold.dsl.prover.cases import by_cases
from scanfold.dsl.prover.exact import Evaluation
from scanfold.dsl.prover.extended import Extended
from scanfold.dsl.prover.formulas import by_arithmetic, by_bits
from scanfold.dsl.prover.meanings import meanings, unknown
from scanfold.dsl.prover.questions import PROVED, Question
from scanfold.dsl.prover.ranges import without_needless_wrapping
from scanfold.dsl.prover.thresholds import by_thresholds
from scanfold.dsl.prover.valuations import by_valuations
from scanfold.dsl.reference import function_of

SHARED = ["add", "sub", "mul", "maximum", "minimum", "floordiv", "mod"]
BINARY = {"float": [*SHARED, "div", "gap", "pow"], "int": [*SHARED, "and", "or", "xor", "shl", "shr", "gcd"]}
UNARY = {
    "float": ["neg", "abs", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid"],
    "int": ["neg", "abs", "not"],
}
VALUES = {
    "float64": [0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5],
    "int8": [0, 1, -1, 2, 7, 8, -5, 100, 127, -128],
    "uint8": [0, 1, 2, 7, 8, 100, 128, 255],
}


def exactly(node, leaves, values):
    """The prover's value as a float, or None where it says that there is none."""
    (x,) = meanings([node], {leaf: extended.literal(v) for leaf, v in zip(leaves, values, strict=True)}, (), Budget(10))
    value = Evaluation({})
    for flag, special in ((x.undefined, None), (x.nan, math.nan), (x.above, math.inf), (x.below, -math.inf)):
        if value(flag):
            return special
    return float(value.rational(x.value))


@pytest.mark.parametrize("dtype", VALUES)
def test_each_primitive_means_what_it_does_in_numpy(dtype):
    kind, leaves = dtypes.kind(dtype), operands("left", [dtype] * 2)
    values = VALUES[dtype] + [math.inf, -math.inf, math.nan] * (kind == "float")
    nodes = [apply(name, *leaves) for name in (*BINARY[kind], "lt", "le", "eq", "ne")]
    nodes += [apply(name, leaves[0]) for name in UNARY[kind]]
    nodes += [cast(leaves[0], other) for other in ("int8", "int32", "bool", "float64")]
    compared = 0
    for node in nodes:
        function = function_of([node], leaves)
        for pair in ((x, y) for x in values for y in values):
            if (got := exactly(node, leaves, pair)) is not None:
                (expected,) = function(*np.array(pair, dtype))
                assert got == pytest.approx(float(expected), nan_ok=True), (getattr(node, "primitive", ""), pair)
                compared += 1
    assert compared > 0.85 * len(nodes) * len(values) ** 2


def expression(generator, leaves, depth):
    dtype = leaves[0].dtype
    kind, roll = dtypes.kind(dtype), generator.random()
    if depth == 0:
        return generator.choice(leaves) if roll < 0.8 else const(generator.choice(VALUES[dtype]), dtype)
    a, b, c, d = (expression(generator, leaves, generator.randrange(depth)) for _ in range(4))
    if roll < 0.15:
        return apply("where", apply(generator.choice(["lt", "le", "eq"]), a, b), c, d)
    return apply(generator.choice(UNARY[kind]), a) if roll < 0.4 else apply(generator.choice(BINARY[kind]), a, b)


def false_question(generator, dtype):
    """That an expression is never near a value which it takes at a point, under premises which that point meets."""
    leaves = operands("left", [dtype] * 3)
    point = {unknown(f"x{at}", dtype, dtype != "float64"): Fraction(generator.choice(VALUES[dtype])) for at in range(3)}
    variables = dict(zip(leaves, map(Extended, point), strict=True))
    x, y = (
        part.value for part in meanings([expression(generator, leaves, 4) for _ in "xy"], variables, (), Budget(10))
    )
    middle = terms.number(round(Fraction(Evaluation(point).rational(x)), 4))
    margin = terms.number(Fraction(1, 1000) if dtype == "float64" else 1)
    goal = generator.choice([terms.less(x, middle - margin) | ~terms.less(x, middle + margin), terms.equal(x, y)])
    bounds = [~terms.less(*pair) for v, at in point.items() for pair in ((v, terms.number(at)), (terms.number(at), v))]
    question = Question(tuple(generator.sample(bounds, generator.choice([0, 3, 6]))), goal)
    assert without_needless_wrapping(question).fails_at(point) == question.fails_at(point)
    return question if question.fails_at(point) else None


@pytest.mark.parametrize("dtype", VALUES)
@pytest.mark.parametrize("count", [40, pytest.param(300, marks=pytest.mark.slow)])
def test_no_method_proves_what_a_point_contradicts(dtype, count):
    generator, answered = random.Random(count), 0
    for trial in range(count):
        question = None
        with suppress(OutOfReach):
            question = false_question(generator, dtype)
        for method in (by_cases, by_arithmetic, by_bits, by_thresholds, by_valuations) if question else ():
            with suppress(OutOfReach, OutOfTime):
                assert method(question, Budget(0.1)) is not PROVED, (method.__name__, trial)
                answered += 1
    assert answered > count
