"""A scan of several registers by a tree. Each level merges neighbours, and so halves the number of registers.

On the way down, a merge for each node gives the state between its two halves. That is about two merges an element, in
short chains, and most shuffles stay within 16 bytes.
"""

from collections.abc import Callable, Sequence

from scanfold.codegen.cpu.machine import Machine
from scanfold.codegen.expressions import State as Fields
from scanfold.codegen.lanes import Merger, doublings
from scanfold.dsl.ir import View

_PART_BYTES = 16
VIEWS: tuple[View, ...] = "before", "after"
Views = dict[View, Fields]


class Tree:
    """Over `count` registers of `lanes` positions. A node is known by the first register of its second half."""

    def __init__(self, machine: Machine, merge: Merger, count: int, lanes: int, reverse: bool) -> None:
        self.machine, self.merge, self.lanes = machine, merge, lanes
        # For each level, the lanes of two registers that hold the earlier and the later of each pair of neighbours.
        self._levels: list[list[list[int]]] = []
        self._groups, part = [*range(lanes)], lanes * _PART_BYTES // machine.target.vector_bytes
        for _ in doublings(count):
            both = [*self._groups, *(group + lanes for group in self._groups)]
            firsts = [at for at in range(2 * lanes) if both[at] % 2 == 0]
            if both.index(1) < part:
                firsts.sort(key=lambda at: at % lanes // part)
            self._levels.append([firsts, [both.index(both[at] + 1) for at in firsts]][:: -1 if reverse else 1])
            self._groups = [both[at] // 2 for at in firsts]

    def ascend(self, register: Callable[[int], Fields], keep: Callable[[int, Fields], None]) -> Fields:
        """The total of each `count` consecutive positions. `keep` gets the earlier half of each node."""

        def total(first: int, level: int) -> Fields:
            if not level:
                return register(first)
            middle = first + (1 << level - 1)
            pair = total(first, level - 1), total(middle, level - 1)
            early, late = (picked(self.machine, pair, picks) for picks in self._levels[level - 1])
            keep(middle, early)
            # LLVM would make a horizontal addition, which repeats the shuffles and is slow.
            late = {field: self.machine.opaque(value) for field, value in late.items()}
            return self.merge(early, late)

        return picked(self.machine, [total(0, len(self._levels))], _inverse(self._groups))

    def descend(self, ends: Views, kept: Callable[[int], Fields]) -> list[Views]:
        """The states about each position, by register, from those about each total."""

        def within(first: int, level: int, before: Fields, after: Fields) -> list[Views]:
            if not level:
                return [{"before": before, "after": after}]
            middle, (early, late) = first + (1 << level - 1), self._levels[level - 1]
            between, picks, found = self.merge(before, kept(middle)), _inverse([*early, *late]), []
            for start, own in ((first, picks[: self.lanes]), (middle, picks[self.lanes :])):
                pairs = (before, between), (between, after)
                found += within(start, level - 1, *(picked(self.machine, pair, own) for pair in pairs))
            return found

        before, after = (picked(self.machine, [ends[view]], self._groups) for view in VIEWS)
        return within(0, len(self._levels), before, after)


def picked(machine: Machine, states: Sequence[Fields], picks: Sequence[int]) -> Fields:
    """Lanes of states laid end to end. A field that is a scalar is the same everywhere, and stays one."""
    return {
        field: value if value.lanes == 1 else machine.shuffle([state[field] for state in states], picks)
        for field, value in states[0].items()
    }


def _inverse(picks: Sequence[int]) -> list[int]:
    return [*map(picks.index, range(len(picks)))]
