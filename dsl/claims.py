"""What the prover is asked about an operator."""

from dataclasses import dataclass
from functools import cached_property

from scanfold.dsl.errors import Line
from scanfold.dsl.ir import Node, Number, digest, operands


@dataclass(frozen=True)
class Field:
    """A field as the user sees it. `parts` are its places among the real fields: two if it is complex."""

    name: str
    parts: tuple[int, ...]


@dataclass(frozen=True)
class Claim:
    """That `results` is associative, with `identity`, on the states that meet `invariant`.

    `results` are as written, with no guards, over the operands "left" and "right"; `invariant` is over "left".
    `types` has one entry for each real field. float64 stands for the reals. An integer type stands for the
    unbounded integers, unless the field is in `wrapping`. An integer field's identity may be infinite.
    """

    name: str
    types: tuple[str, ...]
    wrapping: tuple[int, ...]
    fields: tuple[Field, ...]
    results: tuple[Node, ...]
    identity: tuple[Number, ...] | None
    invariant: Node | None
    line: Line | None

    @cached_property
    def left(self) -> tuple[Node, ...]:
        return operands("left", self.types)

    @cached_property
    def right(self) -> tuple[Node, ...]:
        return operands("right", self.types)

    @cached_property
    def digest(self) -> str:
        """Covers the mathematics, and not the name or the line."""
        return digest(self.types, self.wrapping, self.fields, self.results, self.identity, self.invariant)
