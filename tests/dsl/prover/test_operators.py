"""Operators of known mathematics get the right verdict."""

import numpy as np
import pytest
from support import corpus, more_operators

import scanfold as sf
from scanfold.dsl.ir import Leader

ASSOCIATIVE = corpus.ASSOCIATIVE | more_operators.ASSOCIATIVE
BROKEN = corpus.BROKEN | more_operators.BROKEN
LARGE = {"matrices_8", "wide_attention", "log_matrices_3", "fourth_moment", "top_8", "norm_3", "largest_modulus"}
OTHER_LAWS = {
    **dict.fromkeys(["unguarded_mean", "self_division", "log_of_a_sum"], "defined"),
    **dict.fromkeys(["unsorted_top_3", "max_from_0"], "identity"),
    "saturating_that_leaves_its_invariant": "invariant",
}


def test_the_corpus_has_57_operators():
    assert (len(corpus.ASSOCIATIVE), len(corpus.BROKEN)) == (38, 19)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LARGE)) for name in ASSOCIATIVE]
)
def test_an_associative_operator_is_proved(name):
    assert ASSOCIATIVE[name].check().status == "proved"


@pytest.mark.parametrize("name", BROKEN)
def test_a_near_miss_is_refuted_by_the_law_that_it_breaks(name):
    proof = BROKEN[name].check()
    assert (proof.status, proof.counterexample.law) == ("refuted", OTHER_LAWS.get(name, "associativity"))


@pytest.mark.parametrize("name", ["sum", "softmax", "welford", "first_argmax", "top_4", "gcd", "logaddexp", "nansum"])
def test_a_symmetric_operator_is_commutative(name):
    assert ASSOCIATIVE[name].check().commutative is True


@pytest.mark.parametrize(
    "name", ["affine", "quaternions", "argmax", "largest_magnitude", "polynomial_hash", "fill_nan"]
)
def test_an_operator_whose_order_matters_if_only_on_ties_is_not_commutative(name):
    assert ASSOCIATIVE[name].check().commutative is False


def test_an_operator_that_takes_nan_as_data_is_not_commutative_if_nan_makes_the_order_matter():
    last_nan_wins = sf.operator(fields=(float, float))(
        lambda a, b: (a[0] + b[0], sf.where(sf.isnan(b[0]), b[1], sf.where(sf.isnan(a[0]), a[1], a[1] + b[1])))
    )
    assert last_nan_wins.check().commutative is False


@pytest.mark.parametrize(
    "name", ["softmax", "attention", "entropy", "softmax_with_one_exp", "softmax_in_base_2", "count_of_max"]
)
def test_a_leading_maximum_is_found_however_it_is_spelled(name):
    assert ASSOCIATIVE[name].check().leader == Leader(0, "maximum")


def test_a_leader_may_be_a_minimum_or_a_later_field():
    assert ASSOCIATIVE["softmin"].check().leader == Leader(0, "minimum")
    flipped = sf.operator(identity=(0, -sf.inf))(lambda a, b: corpus.softmax(a[::-1], b[::-1])[::-1])
    assert flipped.check().leader == Leader(1, "maximum")


@pytest.mark.parametrize("name", ["max", "range", "argmax", "xlstm", "normalised_attention", "softmax_with_argmax"])
def test_there_is_no_leader_unless_the_other_fields_add(name):
    assert ASSOCIATIVE[name].check().leader is None


def test_there_is_no_leader_where_a_state_of_zeros_would_break_the_merge():
    def divided_and_multiplied(a, b):
        return corpus.softmax(a, (b[0], b[1] * b[1] / b[1]))

    proof = sf.operator(fields=(float, float), invariant=lambda s: s[1] > 0)(divided_and_multiplied).check()
    assert (proof.status, proof.leader) == ("proved", None)


def test_each_kind_of_number_has_its_own_semantics():
    def verdict(kind):
        return sf.operator(fields=kind)(lambda a, b: (a + b) * 3 // 3).check().status

    assert [verdict(kind) for kind in (int, float, np.int8)] == ["proved", "refuted", "refuted"]


@pytest.mark.parametrize(("mask", "status"), [(0xFFFF, "proved"), (0xFFFE, "refuted")])
def test_a_mask_of_low_bits_is_a_modulus(mask, status):
    checksum = sf.operator(fields=int, invariant=lambda x: (x >= 0) & (x <= 0xFFFF))(
        lambda a, b: ((a + b) & mask) + ((a + b) >> 16)
    )
    assert checksum.check().status == status


def test_an_infinity_that_the_merge_makes_is_among_the_states_that_the_laws_cover():
    def status(merge):
        return sf.operator(merge).check().status

    assert status(lambda a, b: sf.where(a == 0, -sf.inf, a) * 0 + b) == "refuted"
    assert status(lambda a, b: sf.maximum(sf.where(a == 7, sf.inf, a), sf.where(b == 7, sf.inf, b))) == "proved"


@pytest.mark.parametrize(("literal", "status"), [(0.3, "proved"), (0.1 + 0.2, "refuted")])
def test_a_float_means_the_decimal_that_it_spells(literal, status):
    assert sf.operator(lambda a, b: a * literal + a * 0.7 + b).check().status == status
