"""The prover's verdict on an operator."""

from dataclasses import dataclass
from typing import Literal

from scanfold.dsl.ir import Leader


@dataclass(frozen=True)
class Proof:
    status: Literal["proved", "refuted", "unknown"]
    commutative: bool | None
    leader: Leader | None = None
    counterexample: object = None
