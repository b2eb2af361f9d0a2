"""Decides whether an operator is associative: sympy does the algebra, and z3 the cases and the bits.

Importing this package imports both, which is slow; nothing that the disk cache serves may do so.
"""

from collections.abc import Sequence

from scanfold.dsl import dtypes
from scanfold.dsl.claims import Claim
from scanfold.dsl.ir import Const, Index, Map, Node, Size, walk
from scanfold.dsl.proofs import TIME_LIMIT, Proof
from scanfold.dsl.prover import advice, terms
from scanfold.dsl.prover.budget import Budget, OutOfTime
from scanfold.dsl.prover.counterexamples import explain
from scanfold.dsl.prover.decisions import is_proved
from scanfold.dsl.prover.extended import Extended
from scanfold.dsl.prover.meanings import meanings, unknown
from scanfold.dsl.prover.notes import notes_on
from scanfold.dsl.prover.points import shrink
from scanfold.dsl.prover.questions import LATE, PROVED, Question
from scanfold.dsl.prover.verdicts import commutes, find_leader, judge

__all__ = ["holds", "prove"]

_SECONDS_TO_SHRINK, _SECONDS_TO_ADVISE = 0.5, 1.5


def prove(claim: Claim, time_limit: float = TIME_LIMIT) -> Proof:
    """Proves or refutes a claim within `time_limit` seconds of this thread's CPU time."""
    budget = Budget(time_limit)
    verdict = judge(claim, budget.part(0.9 * time_limit))
    laws, answer, obligation = verdict.laws, verdict.answer, verdict.obligation
    laws.budget = budget
    commutative = commutes(laws, budget.part(budget.left / 3))
    if answer is PROVED:
        leader = find_leader(laws, budget.part(budget.left / 2))
        proof = Proof("proved", commutative, leader, notes=notes_on(laws, leader))
    elif obligation and answer.point is not None:
        point = shrink(obligation.question, answer.point, budget.part(_SECONDS_TO_SHRINK))
        counterexample, culprit = explain(laws, obligation, point)
        mends = advice.on_refuted(laws, obligation.law, point, budget.part(_SECONDS_TO_ADVISE))
        place = None if culprit is None else list(walk(claim.results)).index(culprit)
        proof = Proof("refuted", commutative, None, counterexample, obligation.law, mends, culprit=place)
    else:
        limit = time_limit if answer is LATE else None
        proof = Proof(
            "unknown",
            commutative,
            law=obligation.law if obligation else None,
            advice=advice.on_unknown(claim, limit),
            time_limit=limit,
        )
    return proof.about(claim)


def holds(condition: Node, assuming: Sequence[Node] = (), time_limit: float = TIME_LIMIT) -> bool:
    """Whether `condition` is proved defined and true for all finite values of its leaves that meet `assuming`.

    A leaf is any node but a map or a constant. An int64 leaf is unbounded, and other integers wrap.
    """
    roots = [condition, *assuming]
    nodes = [node for node in walk(roots, lambda node: not isinstance(node, Map)) if not isinstance(node, Map | Const)]
    leaves = {
        node: Extended(unknown(f"x{at:05}", node.dtype, node.dtype in dtypes.INTEGERS and node.dtype != "int64"))
        for at, node in enumerate(nodes)
    }
    known = [node >= 0 for node in nodes if isinstance(node, Index | Size)]
    known += [node < Size(node.axis) for node in nodes if isinstance(node, Index) and Size(node.axis) in leaves]
    budget = Budget(time_limit)
    try:
        values = meanings([*roots, *known], leaves, [node for node in nodes if node.dtype == "int64"], budget)
    except OutOfTime:
        return False
    goal, *given = (~value.undefined & value.value for value in values)
    return is_proved([Question(tuple(given), part) for part in terms.conjuncts(goal)], budget)
