"""What a proof covers, the guards that the compiler adds, and what the merge then does at infinities and NaN.

The last is tried in float64 on seeded states. It is a report, and no part of the proof.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl import dtypes, merges
from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import Leader, Merge, const, is_map, walk
from scanfold.dsl.prover.budget import OutOfTime
from scanfold.dsl.prover.decisions import is_proved
from scanfold.dsl.prover.laws import Laws
from scanfold.dsl.prover.questions import Question
from scanfold.dsl.reference import function_of

States = list[NDArray[Any]]  # One array for each real field.
_TRIALS, _DRAWS = 48, 2000
_SECONDS_FOR_A_STATE = 0.1
_SPECIALS = {"below": "-inf", "above": "inf", "nan": "NaN"}


def notes_on(laws: Laws, leader: Leader | None) -> tuple[str, ...]:
    claim = laws.claim
    if _has_no_states(laws):
        return ("No state meets the invariant, so this proof says nothing, and no kernel can use the operator.",)
    lines = [*_coverage(laws), *_guards(claim), *_extremes(claim)]
    if leader:
        lines.append(
            f"Speed: {_named(claim, [leader.field])} merges as a {leader.primitive}; where it ties, the rest add."
        )
    return tuple(lines)


def _has_no_states(laws: Laws) -> bool:
    with suppress(OutOfTime):
        return is_proved([Question((), ~laws.valid(laws.a))], laws.budget.part(_SECONDS_FOR_A_STATE))
    return False


def _named(claim: Claim, parts: list[int]) -> str:
    names = [field.name for field in claim.fields if set(field.parts) & set(parts)]
    if len(claim.fields) == 1:
        return "the state"
    if len(names) == len(claim.fields):
        return "any field"
    listed = ", ".join(names if len(names) <= 6 else [*names[:3], "...", names[-1]])
    return f"field{'s' * (len(names) > 1)} {listed}"


def _coverage(laws: Laws) -> Iterator[str]:
    claim = laws.claim

    def numbers(parts: tuple[int, ...]) -> str:
        dtype = claim.types[parts[0]]
        if len(parts) == 2 or parts[0] in claim.wrapping:
            return "complex numbers" if len(parts) == 2 else f"wrapping {dtype}"
        return {"bool": "flags", "int": "integers that do not overflow", "float": "real numbers"}[dtypes.kind(dtype)]

    kinds = " and ".join(dict.fromkeys(numbers(field.parts) for field in claim.fields))
    within = "" if claim.invariant is None else ", within the invariant"
    also = [text for kind, text in _SPECIALS.items() if any(kind == found for _, found in laws.specials)]
    yield f"Over: {kinds}{within}" + (
        f", with the {' and '.join(also)} that the merge makes or tests for." if also else "."
    )
    proved = ["every result is defined"]
    proved += ["the identity is neutral on both sides"] * (claim.identity is not None)
    proved += ["the invariant is kept"] * (claim.invariant is not None)
    yield f"Also proved: {'; '.join(proved)}."


def _guards(claim: Claim) -> Iterator[str]:
    results = merges.guarded(claim.results)
    before, after = (sum(is_map(node, "where") for node in walk(roots)) for roots in (claim.results, results))
    guards = []
    if any(is_map(node, "gap") for node in walk(results)):
        guards.append("a - b inside exp is 0 where a == b")
    if after > before:
        guards.append("t * exp(u) is 0 where u is -inf")
    identity = tuple(const(*pair) for pair in zip(claim.identity or (), claim.types, strict=False))
    if not identity or not merges.keeps_identity(Merge(claim.name, results, identity)):
        guards.append("a flag marks the empty state")
    yield f"Guards added: {'; '.join(guards) or 'none'}."


def _valid(claim: Claim, states: States) -> NDArray[np.bool_]:
    valid = True if claim.invariant is None else function_of([claim.invariant], claim.left)(*states)[0]
    return np.broadcast_to(valid, states[0].shape)


def _ordinary_states(claim: Claim) -> list[States]:
    """Three batches of small states that meet the invariant; none if too few do."""
    random = np.random.default_rng(0)
    draws = random.choice([-2, -1, 0, 0.5, 1, 2, 3], (len(claim.types), _DRAWS))
    ordered = np.sort(draws, axis=0)
    draws = np.concatenate([draws, abs(draws), ordered, ordered[::-1]], axis=1)
    states = [
        row if dtypes.kind(dtype) == "float" else row.astype(int).astype(dtype)
        for row, dtype in zip(draws, claim.types, strict=True)
    ]
    valid = np.flatnonzero(_valid(claim, states))
    return [[field[chosen] for field in states] for chosen in random.choice(valid, (3, _TRIALS))] if len(valid) else []


def _extremes(claim: Claim) -> Iterator[str]:
    floats = [at for at, dtype in enumerate(claim.types) if dtypes.kind(dtype) == "float"]
    batches = _ordinary_states(claim) if floats else []
    if not batches:
        return
    step = function_of(merges.guarded(claim.results), (*claim.left, *claim.right))
    shape = (len(floats), _TRIALS)  # A row for each field that is given the value.

    def merge(left: States, right: States) -> States:
        return [np.broadcast_to(field, shape) for field in step(*left, *right)]

    def has_nan(states: States) -> NDArray[np.bool_]:
        return np.asarray(np.any([np.isnan(states[at]) for at in floats], axis=0))

    yield "Tried in float64, not proved:"
    for text in _SPECIALS.values():
        holders = np.arange(_TRIALS) % 7 + 1  # As bits: which of a, b and c hold the value.
        a, b, c = (
            [np.where((np.array(floats)[:, None] == at) & (holders & bit > 0), float(text), field) if at in floats
             else np.broadcast_to(field, shape) for at, field in enumerate(batch)]
            for bit, batch in zip((1, 2, 4), batches, strict=True)
        )  # fmt: skip
        tried = np.full(shape, True) if text == "NaN" else _valid(claim, a) & _valid(claim, b) & _valid(claim, c)
        left, right = merge(merge(a, b), c), merge(a, merge(b, c))
        differs = ~np.all([np.isclose(x, y, equal_nan=True) for x, y in zip(left, right, strict=True)], axis=0)
        outcomes: dict[str, list[int]] = {}
        for at, valid, nans, grouping in zip(floats, tried, has_nan(left) | has_nan(right), differs, strict=True):
            outcomes.setdefault(_outcome(text, nans[valid], bool(grouping[valid].any())), []).append(at)
        yield from (f"  {text} in {_named(claim, parts)} {what}." for what, parts in outcomes.items())


def _outcome(special: str, nans: NDArray[np.bool_], depends_on_grouping: bool) -> str:
    if not nans.size:
        return "is outside the invariant"
    if special == "NaN":
        effect = "spreads" if nans.all() else "can be dropped" if nans.any() else "is dropped"
    else:
        effect = "can give NaN" if nans.any() else "gives no NaN"
    return effect + (", and the grouping matters" if depends_on_grouping else "")
