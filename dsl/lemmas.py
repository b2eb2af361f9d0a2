"""The statements that a derivation rests on. They are plain IR, so stating one does not import the prover."""

from collections.abc import Callable
from dataclasses import dataclass

from scanfold.dsl.ir import Node


@dataclass(frozen=True)
class Lemma:
    """That `condition` holds for all real values of its operands that meet `assuming`."""

    condition: Node
    assuming: tuple[Node, ...] = ()


Settle = Callable[[Lemma], bool]  # Whether a lemma is proved.
