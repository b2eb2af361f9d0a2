"""`holds`, and the invariants that a kernel's elements must meet."""

import pytest
from support import corpus

import scanfold as sf
from scanfold.dsl.ir import Array, Index, Size, apply, operands, where
from scanfold.dsl.programs import Layout, Structure, trace
from scanfold.dsl.prover import holds
from scanfold.proving import open_conditions

x, y = operands("left", ["float32"] * 2)
small, large = operands("right", ["int8", "int64"])


def equal(a, b):
    return apply("eq", a, b)


def exp(a):
    return apply("exp", a)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (equal(exp(x + y), exp(x) * exp(y)), True),
        (equal(exp(x + y), exp(x) + exp(y)), False),
        (apply("sigmoid", x) < 1, True),
        (apply("softplus", x) > 0, True),
        (equal(x / x, 1), False),
        (equal(0 * (1 / x), 0), False),
        (equal(where(equal(x, 0), 1, x / x), 1), True),
        (equal(x, 0) | equal(x / x, 1), True),
        (equal(exp(apply("log", x)), x), False),
        (equal(apply("sqrt", x * x), x), False),
        (equal(apply("sqrt", x * x), apply("abs", x)), True),
        (small + 1 > small, False),
        (large + 1 > large, True),
        ((Index("n") >= 0) & (Index("n") < Size("n")), True),
    ],
)
def test_a_condition_holds_only_if_it_is_defined_and_true_everywhere(condition, expected):
    assert holds(condition) is expected


def test_assumptions_narrow_where_a_condition_must_hold():
    assert holds(equal(exp(apply("log", x)), x), assuming=[x > 0])


def mean_of(count):
    def body(values):
        return corpus.ASSOCIATIVE["welford"].reduce((count(values["x"]), values["x"], 0), over="n")[1]

    argument = Array("x", "float32", ("n",), "n", "argument")
    return trace("mean", None, body, Structure((argument,), (Layout((), None),), ("n",), (), ()))


@pytest.mark.parametrize("count", [lambda x: 1, sf.exp, lambda x: sf.index("n") + 1.0])
def test_elements_that_the_program_shows_to_be_valid_leave_nothing_open(count):
    assert open_conditions(mean_of(count)) == ()


def test_elements_that_depend_on_the_data_are_left_to_verify():
    assert [name for name, _ in open_conditions(mean_of(lambda x: x))] == ["welford"]


def test_elements_that_are_never_valid_are_refused():
    with pytest.raises(sf.SpecError, match="`mean` gives `welford` elements .* outside its invariant"):
        open_conditions(mean_of(lambda x: -1))
