"""The merges of sums that are measured from their greatest key, and so can be moved when a greater one comes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from scanfold.dsl.claims import Claim, Field
from scanfold.dsl.ir import Leader, Merge, Node, apply, cast, const, is_const, is_map, operands, where
from scanfold.dsl.linear_forms import Extreme


@dataclass(frozen=True)
class Pivot:
    """The extreme of `key`, called m. Each element is z = key - m away from it, or if it `divides`, z = key / m."""

    key: Node
    primitive: Extreme
    divides: bool = False


@dataclass(frozen=True)
class Moment:
    """The sum of data * z ** power * exp(rate * z). `rate` is made of constants, and None stands for 0."""

    data: Node
    power: int = 0
    rate: Node | None = None

    def lower(self, power: int) -> "Moment":
        return replace(self, power=power)


@dataclass(frozen=True)
class Moments:
    """A state: the pivot, and then these sums."""

    pivot: Pivot
    sums: tuple[Moment, ...]

    @classmethod
    def closing(cls, pivot: Pivot, wanted: Sequence[Moment]) -> "Moments":
        """With the lower powers too, which a shift of the pivot mixes in."""
        powers = [(m, power) for m in wanted for power in range(m.power if pivot.divides else 0, m.power + 1)]
        return cls(pivot, tuple(dict.fromkeys(moment.lower(power) for moment, power in powers)))

    def field(self, moment: Moment) -> int:
        return 1 + self.sums.index(moment)

    @property
    def elements(self) -> tuple[Node, ...]:
        """An element alone is its own pivot: z is 0, or 1."""
        vanishing = [moment.power and not self.pivot.divides for moment in self.sums]
        sums = (const(0, m.data.dtype) if gone else m.data for m, gone in zip(self.sums, vanishing, strict=True))
        return self.pivot.key, *sums

    @property
    def merge(self) -> Merge:
        """The empty state has a finite pivot, so that its distance from another, times its sums, is 0.

        No guard makes t * exp(-inf) zero. A NaN in t stays one, as it does in two passes.
        """
        types = [node.dtype for node in self.elements]
        left, right = operands("left", types), operands("right", types)
        top = apply(self.pivot.primitive, left[0], right[0])
        sums = (self._moved(moment, left, top) + self._moved(moment, right, top) for moment in self.sums)
        floor = float(np.finfo(types[0]).max) * (-1 if self.pivot.primitive == "maximum" else 1)
        identity = (const(floor, types[0]), *(const(0, dtype) for dtype in types[1:]))
        return Merge("one_pass", (top, *sums), identity, True, Leader(0, self.pivot.primitive))

    @property
    def claim(self) -> Claim:
        merge = self.merge
        fields = tuple(Field(str(at), (at,)) for at in range(len(merge.results)))
        return Claim(merge.name, tuple(node.dtype for node in merge.left), (), fields, merge.results, None, None, None)

    def _moved(self, moment: Moment, state: Sequence[Node], top: Node) -> Node:
        """One sum of a state, measured from `top`."""
        own, dtype = state[0], moment.data.dtype
        if self.pivot.divides:
            ratio = cast(where(own < top, where(own > 0, own / top, 0), 1), dtype)
            return state[self.field(moment)] * math.prod([ratio] * moment.power, start=const(1, dtype))
        gap = apply("gap", *(cast(node, dtype) if dtype == "float64" else node for node in (own, top)))
        moved = state[self.field(moment.lower(0))]
        for power in range(1, moment.power + 1):  # The binomial theorem, by Horner's rule.
            shifted = cast(gap * moved, dtype)
            if power == 1 and _is_mask(moment.data):  # What the user selected away stays so at a key of -inf.
                shifted = where(apply("eq", moved, 0), 0, shifted)
            moved = math.comb(moment.power, power) * state[self.field(moment.lower(power))] + shifted
        return moved if moment.rate is None else moved * apply("exp", cast(gap, dtype) * moment.rate)


def _is_mask(data: Node) -> bool:
    return is_map(data, "where") and all(is_const(arg, 0) or is_const(arg, 1) for arg in data.args[1:])
