"""The prover behind the disk cache: it is imported only when there is no stored answer."""

from scanfold.dsl.claims import Claim
from scanfold.dsl.errors import SpecError
from scanfold.dsl.ir import Node, Program, is_const
from scanfold.dsl.proofs import TIME_LIMIT, Proof
from scanfold.runtime.cache import cached

_SECONDS_A_CONDITION = 2.0


class _Unfinished(Exception):
    """Carries a proof that ran out of time past the cache, so that a later try starts afresh."""

    def __init__(self, proof: Proof) -> None:
        self.proof = proof


def stored_proof(claim: Claim, time_limit: float = TIME_LIMIT, retry: bool = True) -> Proof:
    """Without `retry`, having run out of time is remembered too, until a verdict is stored."""

    def attempt() -> Proof:
        from scanfold.dsl.prover import prove

        return prove(claim, time_limit)

    def make() -> Proof:
        proof = attempt() if retry else cached("proofs", (claim.digest, time_limit), attempt)
        if proof.time_limit is not None:
            raise _Unfinished(proof)
        return proof

    try:
        return cached("proofs", claim.digest, make).about(claim)
    except _Unfinished as unfinished:
        return unfinished.proof.about(claim)


def open_conditions(program: Program) -> tuple[tuple[str, Node], ...]:
    """The program's conditions that only its data can settle. Raises `SpecError` for one that no data can meet."""
    still_open = []
    for name, condition in dict.fromkeys(program.conditions):
        truth = _truth_of(condition)
        if truth is False:
            raise SpecError(
                f"`{program.name}` gives `{name}` elements or an initial state outside its invariant, "
                "whatever the input\n\nThe proof covers only the states that meet the invariant. Change the "
                "elements or `initial`, or widen the invariant."
            )
        if truth is None:
            still_open.append((name, condition))
    return tuple(still_open)


def _truth_of(condition: Node) -> bool | None:
    def make() -> bool | None:
        from scanfold.dsl.prover import holds

        if holds(condition, time_limit=_SECONDS_A_CONDITION):
            return True
        return False if holds(~condition, time_limit=_SECONDS_A_CONDITION) else None

    return True if is_const(condition, True) else cached("proofs", ("condition", condition), make)
