"""Settles what derivations rest on, through the disk cache: the prover is imported only for a new statement."""

from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import Leader
from scanfold.dsl.lemmas import Lemma
from scanfold.runtime.cache import cached


def is_settled(lemma: Lemma) -> bool:
    def make() -> bool:
        from scanfold.dsl.prover import holds

        return holds(lemma.condition, lemma.assuming)

    return cached("proofs", lemma, make)


def proved_leader(claim: Claim) -> Leader | None:
    """The leader of a merge that is proved associative and commutative."""

    def make() -> Leader | None:
        from scanfold.dsl.prover import prove

        proof = prove(claim)
        return proof.leader if proof.status == "proved" and proof.commutative else None

    return cached("proofs", ("leader", claim.digest), make)
