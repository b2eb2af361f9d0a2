import pytest

from scanfold.dsl.ir import Operand, apply, where
from scanfold.dsl.printing import formulas

a, b, c = (Operand("left", at, "float32") for at in range(3))
NAMES = {a: "a", b: "b", c: "c"}


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (a - (b - c), "a - (b - c)"),
        (a - b - c, "a - b - c"),
        ((a + b) / (b * c), "(a + b) / (b * c)"),
        (-(a * b), "-(a * b)"),
        (where((a < b) & ~(b <= 0.5), a, 2), "where((a < b) & ~(b <= 0.5), a, 2)"),
    ],
)
def test_a_formula_has_the_brackets_that_python_needs(node, text):
    assert formulas([("y", node)], NAMES) == [f"y = {text}"]


def test_shared_parts_are_named_so_that_the_text_stays_short():
    node = a
    for _ in range(40):
        node = apply("exp", node) * node
    assert len("".join(formulas([("y", node)], NAMES))) < 2000
