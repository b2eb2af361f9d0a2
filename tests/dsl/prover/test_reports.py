"""What a proof says to people: counterexamples that can be checked in plain Python, and mends that work."""

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from support import corpus, more_operators

import scanfold as sf


def test_a_refutation_names_the_operator_quotes_its_line_and_shows_both_sides():
    @sf.operator
    def discounted(left, right):
        return 0.25 * left + right

    line = discounted.declaration.function.__code__.co_firstlineno + 2
    assert str(discounted.check()).split("\n\n") == [
        f"`discounted` is not associative (test_reports.py:{line})",
        "    return 0.25 * left + right",
        "  With a = 1, b = 0, c = 0:   (a . b) . c = 0.0625   but   a . (b . c) = 0.25",
        "This looks like the body of a loop. Declare it with @sf.recurrence, which derives the operator.",
    ]


@pytest.mark.parametrize(
    ("merge", "fields"),
    [
        (lambda a, b: (a + b) / 2, float),
        (lambda a, b: (a[0] * b[0], a[0] * a[1] + b[1]), (float, float)),
        (lambda a, b: a * a + b, complex),
        (lambda a, b: (a ^ b) + 1, int),
    ],
)
def test_a_counterexample_is_small_and_holds_in_plain_python(merge, fields):
    found = sf.operator(fields=fields)(merge).check().counterexample
    a, b, c = found.states
    left, right = (state for _, state in found.results)
    assert (left, right) == (merge(merge(a, b), c), merge(a, merge(b, c)))
    assert left != right and np.abs(found.states).max() <= 5


def test_a_counterexample_of_wrapping_integers_wraps_in_numpy():
    def merge(x, y):
        total, prefix = (np.array([x[0]] * 2, np.int8) + np.array(y, np.int8)).tolist()
        return total, max(x[1], prefix)

    proof = more_operators.BROKEN["best_prefix_in_int8"].check()
    a, b, c = proof.counterexample.states
    assert merge(merge(a, b), c) != merge(a, merge(b, c))
    assert "only where a value overflows" in str(proof)


def test_named_fields_are_shown_and_advised_by_name():
    class Mean(NamedTuple):
        n: float
        mean: float

    def merge(a, b):
        return Mean(a.n + b.n, (a.n * a.mean + b.n * b.mean) / (a.n + b.n))

    text = str(sf.operator(fields=Mean(float, float))(merge).check())
    assert "a = (n=" in text and ", mean=" in text and "a division by 0" in text and "lambda s: s.n > 0" in text


def test_an_undefined_merge_is_blamed_on_the_line_that_divides():
    @sf.operator
    def merge(a, b):
        ratio = a / a
        return ratio * b

    assert merge.check().line.text == "ratio = a / a"


def test_the_field_that_differs_is_named():
    proof = sf.operator(fields=(complex, float))(lambda a, b: (a[0] + b[0], a[1] - b[1])).check()
    assert "They differ in field 1." in str(proof)


def test_a_proof_under_an_invariant_that_nothing_meets_says_so():
    def report(invariant):
        return str(sf.operator(invariant=invariant)(lambda a, b: a + b).check())

    assert "No state meets the invariant" in report(lambda x: (x > 1) & (x < 0))
    assert "No state" not in report(lambda x: x > 1234.5)


def test_a_difference_too_small_to_print_is_stated():
    assert "They differ by" in str(corpus.BROKEN["logaddexp_with_a_cutoff"].check())


@pytest.mark.parametrize("name", ["welford_without_an_invariant", "unsorted_top_3", "queue", "log_of_a_sum"])
def test_an_advised_invariant_can_be_pasted_in(name):
    broken = more_operators.BROKEN[name]
    (advice,) = (text for text in broken.check().advice if "invariant=" in text)
    count = len(broken.declaration.declared)
    mended = sf.operator(fields=corpus.floats(count) if count > 1 else float, invariant=eval(advice.partition("=")[2]))
    assert mended(broken.declaration.function).check().status == "proved"


@pytest.mark.parametrize("name", ["affine_with_the_wrong_gain", "nand", "argmax_with_a_tolerance"])
def test_no_mend_is_advised_for_a_plain_mistake(name):
    assert corpus.BROKEN[name].check().advice == ()


def test_a_wrong_identity_is_corrected():
    assert "It is proved with identity=-sf.inf." in more_operators.BROKEN["max_from_0"].check().advice


def test_a_needless_invariant_that_is_not_kept_is_pointed_out():
    proof = sf.operator(invariant=lambda x: x < 1)(lambda a, b: a + b).check()
    assert proof.law == "invariant" and "remove it" in str(proof)


def test_a_proof_reports_the_guards_and_what_happens_at_infinities_and_nan():
    softmax, argmax = (str(corpus.ASSOCIATIVE[name].check()) for name in ("softmax", "first_argmax"))
    assert "a - b inside exp is 0 where a == b" in softmax and "-inf in any field gives no NaN" in softmax
    assert "NaN in any field spreads" in softmax
    assert "Guards added: none" in argmax and "NaN in field 0 can be dropped, and the grouping matters" in argmax
    assert math.isnan(math.inf * 0) and "inf in the state can give NaN" in str(corpus.ASSOCIATIVE["product"].check())


def test_the_manual_shows_what_its_code_prints(request, capsys):
    code, shown = (request.config.rootpath / "docs/proofs.md").read_text().split("```")[1:4:2]
    exec(compile(code.removeprefix("python\n"), "softmax.py", "exec"), {"__name__": "softmax"})
    assert capsys.readouterr().out.strip() == shown.strip()


@pytest.mark.parametrize("table", [corpus.ASSOCIATIVE, corpus.BROKEN])
def test_a_proof_survives_pickling(table):
    proof = next(iter(table.values())).check()
    assert pickle.loads(pickle.dumps(proof)) == proof
