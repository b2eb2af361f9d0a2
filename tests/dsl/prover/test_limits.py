"""The time limit, threads, and the proofs that the disk cache keeps."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import corpus, more_operators

import scanfold as sf
from scanfold.dsl import prover


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    """The time limit of each run of the prover, with an empty cache."""
    limits, prove = [], prover.prove
    monkeypatch.setenv("SCANFOLD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(prover, "prove", lambda claim, limit: limits.append(limit) or prove(claim, limit))
    return limits


def large_operator(**options):
    return sf.operator(identity=corpus.diagonal(4), **options)(corpus.matrices(4))


def test_the_time_limit_ends_in_unknown_with_advice_in_any_thread(attempts):
    with ThreadPoolExecutor(1) as pool:
        proof = pool.submit(large_operator().check, time_limit=0.001).result()
    assert proof.status == "unknown" and "time_limit=" in str(proof) and "assume=True" in str(proof)


def test_running_out_of_time_is_not_stored_and_a_verdict_is(attempts):
    statuses = [large_operator().check(limit).status for limit in (0.001, 0.001, 10, 0.001)]
    assert statuses == ["unknown", "unknown", "proved", "proved"] and attempts == [0.001, 0.001, 10]


@pytest.mark.parametrize("assume", [False, True])
def test_only_an_assumed_operator_compiles_when_unknown_and_it_is_tried_once(attempts, monkeypatch, assume):
    monkeypatch.setattr("scanfold.operators.TIME_LIMIT", 0.001)
    for _ in range(2):
        operator, state = large_operator(assume=assume), corpus.diagonal(4)
        if assume:
            assert len(operator(state, state)) == 16
        else:
            with pytest.raises(sf.ProofError, match="unknown"):
                operator(state, state)
    assert len(attempts) == (1 if assume else 2)


def test_a_refuted_operator_never_compiles():
    with pytest.raises(sf.ProofError, match="not associative"):
        sf.operator(assume=True)(lambda a, b: a - b)(1.0, 2.0)


def test_a_stored_proof_gets_the_name_and_line_of_the_operator_that_asks(attempts):
    @sf.operator
    def first(a, b):
        return a - b

    @sf.operator
    def second(left, right):
        return left - right

    found = [(proof.name, proof.line.text) for proof in (first.check(), second.check(), first.check())]
    assert found == [("first", "return a - b"), ("second", "return left - right"), ("first", "return a - b")]
    assert len(attempts) == 1


def test_a_stored_proof_needs_neither_sympy_nor_z3(attempts):
    sf.operator(identity=0)(lambda a, b: a + b).check()
    script = (
        "import sys, scanfold as sf\n"
        "print(sf.operator(identity=0)(lambda a, b: a + b).check().status, {'sympy', 'z3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ, text=True) == "proved set()\n"


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "10", None])
def test_a_time_limit_that_is_not_a_positive_number_is_refused(limit):
    with pytest.raises(sf.ArgumentError, match="time_limit"):
        sf.operator(lambda a, b: a + b).check(limit)


def test_threads_prove_at_the_same_time():
    operators = [corpus.ASSOCIATIVE[name] for name in ("softmax", "top_2", "clamps", "carry")]
    operators.append(more_operators.BROKEN["saturating_that_leaves_its_invariant"])
    with ThreadPoolExecutor(5) as pool:
        proofs = pool.map(prover.prove, [operator.declaration.claim() for operator in operators] * 2)
    assert [proof.status for proof in proofs] == (["proved"] * 4 + ["refuted"]) * 2


def test_what_no_method_can_settle_is_unknown_and_never_proved_by_sampling():
    never = sf.operator(fields=int)(lambda a, b: a + b + (sf.gcd(a, a + 1) != 1))
    assert never.check(time_limit=0.5).status == "unknown"
