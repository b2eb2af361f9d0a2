"""`sf.operator`: declares an associative merge, proves it, and scans and reduces with it."""

from collections.abc import Callable
from numbers import Real
from typing import Any, overload

from scanfold.dsl import folds
from scanfold.dsl.claims import Claim
from scanfold.dsl.declarations import Declaration, declare
from scanfold.dsl.errors import ArgumentError, ProofError
from scanfold.dsl.functions import Axes
from scanfold.dsl.proofs import TIME_LIMIT, Proof
from scanfold.proving import stored_proof

MergeFunction = Callable[[Any, Any], Any]


class Operator:
    """An associative merge of two states, the earlier on the left."""

    def __init__(self, declaration: Declaration, assume: bool = False) -> None:
        self.declaration, self.assume = declaration, assume
        self.__name__, self.__doc__ = declaration.name, declaration.function.__doc__
        self._proofs: dict[str, Proof] = {}

    def __repr__(self) -> str:
        return f"<scanfold operator {self.__name__}>"

    def __call__(self, left: Any, right: Any) -> Any:
        """Merges two states, of traced values or of numbers, with the guards that a scan's merges have."""
        return folds.merge_once(self.declaration, self._establish, left, right)

    def check(self, time_limit: float = TIME_LIMIT) -> Proof:
        """Proves or refutes the operator for its declared fields, in at most `time_limit` seconds of CPU time."""
        if not isinstance(time_limit, Real) or not time_limit > 0:
            raise ArgumentError(f"`time_limit` is a positive number of seconds, not {time_limit!r}")
        return self._prove(self.declaration.claim(), float(time_limit), retry=True)

    def reduce(self, elements: Any, over: Axes, initial: Any = None) -> Any:
        """The state of the whole axis, in order."""
        return folds.reduce(self.declaration, self._establish, elements, over, initial)

    def scan(
        self,
        elements: Any,
        over: str,
        initial: Any = None,
        reverse: bool = False,
        exclusive: bool = False,
        reset: Any = None,
        return_final: bool = False,
    ) -> Any:
        """The state at each position; with `return_final`, also the state after the last."""
        options = (initial, reverse, exclusive, reset, return_final)
        return folds.scan(self.declaration, self._establish, elements, over, *options)

    def _prove(self, claim: Claim, time_limit: float, retry: bool) -> Proof:
        known = self._proofs.get(claim.digest)
        if known is None or (known.time_limit is not None and retry):
            known = self._proofs[claim.digest] = stored_proof(claim, time_limit, retry)
        return known

    def _establish(self, claim: Claim) -> Proof:
        proof = self._prove(claim, TIME_LIMIT, retry=not self.assume)
        if proof.status == "refuted" or (proof.status == "unknown" and not self.assume):
            raise ProofError(str(proof))
        return proof


@overload
def operator(identity: MergeFunction, /) -> Operator: ...
@overload
def operator(
    identity: Any = None, fields: Any = None, invariant: Callable[[Any], Any] | None = None, assume: bool = False
) -> Callable[[MergeFunction], Operator]: ...
def operator(
    identity: Any = None, fields: Any = None, invariant: Callable[[Any], Any] | None = None, assume: bool = False
) -> Operator | Callable[[MergeFunction], Operator]:
    """Declares an operator. It is proved when first used.

    >>> @operator(identity=(1, 0))
    ... def affine(left, right):
    ...     (a1, b1), (a2, b2) = left, right
    ...     return a2 * a1, a2 * b1 + b2
    >>> affine.check().status
    'proved'
    """
    if callable(identity) and not isinstance(identity, type):
        return Operator(declare(identity, None, fields, invariant), assume)
    return lambda function: Operator(declare(function, identity, fields, invariant), assume)
