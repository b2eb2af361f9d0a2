"""Judges a claim by its laws, and proves the further facts that make its kernels faster."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from scanfold.dsl import dtypes
from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import Leader
from scanfold.dsl.linear_forms import EXTREMES
from scanfold.dsl.prover.budget import Budget, OutOfTime
from scanfold.dsl.prover.decisions import decide, is_proved
from scanfold.dsl.prover.laws import Laws, Obligation, Special, tested_for_nan
from scanfold.dsl.prover.questions import LATE, PROVED, Answer


@dataclass(frozen=True)
class Verdict:
    """`obligation` is the one that was refuted, or else the first that is open, if there was time to state any."""

    laws: Laws
    answer: Answer
    obligation: Obligation | None = None


def judge(claim: Claim, budget: Budget) -> Verdict:
    """The laws hold for finite states, and for any infinity or NaN that the merge makes from them or tests for."""
    laws = Laws(claim, budget)
    with suppress(OutOfTime):
        while (verdict := _judge(laws, budget)).answer is PROVED:
            specials = laws.specials | tested_for_nan(claim) | _made(laws, budget)
            if specials == laws.specials:
                break
            laws = Laws(claim, budget, specials)
        return verdict
    return Verdict(laws, LATE)


def _made(laws: Laws, budget: Budget) -> set[Special]:
    """The infinities and NaNs that a merged state may hold."""
    fields = range(len(laws.claim.types))
    candidates: list[Special] = [(at, kind) for at in fields for kind in ("above", "below")]
    if any(kind == "nan" for _, kind in laws.specials):
        candidates += [(at, "nan") for at in fields]
    return {found for found in set(candidates) - laws.specials if not is_proved([laws.avoids(found)], budget)}


def _judge(laws: Laws, budget: Budget) -> Verdict:
    obligations = laws.required()
    answers = decide([obligation.question for obligation in obligations], budget)
    for status in ("refuted", "late", "unknown"):
        for answer, obligation in zip(answers, obligations, strict=True):
            if answer.status == status:
                return Verdict(laws, answer, obligation)
    return Verdict(laws, PROVED)


def commutes(laws: Laws, budget: Budget) -> bool | None:
    try:
        answers = decide(laws.commutative(), budget)
    except OutOfTime:
        return None
    if any(answer.status == "refuted" for answer in answers):
        return False
    return True if all(answer is PROVED for answer in answers) else None


def find_leader(laws: Laws, budget: Budget) -> Leader | None:
    """A kernel that uses it merges with states that are 0 but for the leader, so the laws must cover those too."""
    claim = laws.claim
    if len(claim.types) < 2 or "bool" in claim.types:
        return None
    with suppress(OutOfTime):
        for field, primitive in product(range(len(claim.types)), EXTREMES):
            if (
                dtypes.kind(claim.types[field]) == "float"
                and all(is_proved(questions, budget) for questions in laws.leads(field, primitive))
                and (
                    is_proved([laws.admits_bare(field)], budget)
                    or judge(replace(claim, invariant=None, identity=None), budget).answer is PROVED
                )
            ):
                return Leader(field, primitive)
    return None
