"""The kernels that one rank runs between the exchanges of a sharded call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from scanfold.derived import derived_spec, pattern_of, result_nodes, value_of
from scanfold.dsl.ir import Array, Input, Node, Program, const
from scanfold.dsl.signatures import Pattern, Signature
from scanfold.dsl.values import Value
from scanfold.runtime.dispatch import Dispatcher, resolve_target
from scanfold.runtime.outputs import listed
from scanfold.runtime.specs import Problem, Spec
from scanfold.schedules.choice import Choices
from scanfold.schedules.launches import Redo
from scanfold.schedules.shards import DOUBTS, Cut, Place, Slot
from scanfold.schedules.steps import Solution

_PLACE = {"offset": "int64", "length": "int64", "first": "bool", "last": "bool"}
Arrays = dict[Slot, Any]


@dataclass(frozen=True)
class Exchanged:
    """One array that ranks exchange. `starts` and `ends` tell whether its merged states are wanted."""

    slot: Slot
    level: int
    pattern: Pattern
    dtype: str
    reverse: bool
    starts: bool
    ends: bool


@dataclass(frozen=True)
class Outline:
    """What all ranks must agree on. `results` gives each result's position and the stage that computes it."""

    signature: Signature
    exchanged: tuple[Exchanged, ...]
    results: tuple[tuple[int, int], ...]
    shared: tuple[bool, ...]

    @property
    def levels(self) -> int:
        return max((item.level for item in self.exchanged), default=0)


def outline(program: Program, signature: Signature, positions: Sequence[int], axis: str, shares: bool) -> Outline:
    """`program` is traced for a slice that is not empty, and `positions` are those of its results.

    With `shares`, each rank gets a share of a result that lacks the axis, and not the whole.
    """
    place = Place(*(Input(Array(f"place.{name}", dtype, (), None, "scalar")) for name, dtype in _PLACE.items()))
    shared = tuple(shares and axis not in store.array.axes for store in program.stores)
    cut = Cut([store.value for store in program.stores], axis, place, shared)
    levels = max((cut.levels[fold] for fold in cut.folds), default=0)
    exchanged = []
    for level in range(1, levels + 1):
        starts, finals = cut.merge(level, {}, axis)
        for slot, node in cut.sweep(level - 1, {}, {})[0].items():
            found = pattern_of(node.axes), node.dtype, cut.folds[slot[0]].reverse
            exchanged.append(Exchanged(slot, level, *found, slot in starts, slot in finals))
    # Results along the axis are computed together, so that they share their work.
    along = max((cut.levels[root] for root in cut.roots if axis in root.axes), default=levels)
    stages = {array: along for array in program.arrays if array.role == "result"}
    for store, root in zip(program.stores, cut.roots, strict=True):
        stages[store.array] = max(stages[store.array], cut.levels[root])
    return Outline(signature, tuple(exchanged), tuple(zip(positions, stages.values(), strict=True)), shared)


class _InOrder(Dispatcher):
    """Redoes every row as the loop does. A rank cannot see that what it loses to underflow grows back on another."""

    def solve(self, problem: Problem) -> Solution:
        choices = Choices(problem.program, problem.sizes, resolve_target(None, problem.device))
        always = const(True, "bool")
        choices.launches = tuple(replace(launch, redo=Redo(always, launch.stores)) for launch in choices.launches)
        return choices.solve()


class Stages:
    """Each takes the rank's place, then states by slot, and then the kernel's own arguments."""

    def __init__(self, spec: Spec, outline: Outline, axis: str) -> None:
        self.spec, self.outline, self.axis = spec, outline, axis
        self.states = [item for item in outline.exchanged if item.slot[1] != DOUBTS]
        self.ranks = "rank" + "_" * max(map(len, outline.signature.axes), default=0)
        self._sweeps = [self._sweeping(level) for level in range(outline.levels + 1)]
        self._sweeps_in_order = [_InOrder(sweep.spec) for sweep in self._sweeps]
        self._merges = [self._merging(level) for level in range(1, outline.levels + 1)]

    def at(self, level: int) -> list[Exchanged]:
        return [item for item in self.outline.exchanged if item.level == level]

    def sweep(
        self,
        level: int,
        place: Sequence[Any],
        starts: Arrays,
        finals: Arrays,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        in_order: bool,
    ) -> tuple[Arrays, dict[int, Any]]:
        """The slice's states for the next level, and the results of this stage by position."""
        known = [table.get(item.slot) for table in (starts, finals) for item in self.states]
        run = (self._sweeps_in_order if in_order else self._sweeps)[level]
        outputs = iter(listed(run((*place, *known, *args), kwargs)))
        results = {position: next(outputs) for position, stage in self.outline.results if stage == level}
        return {item.slot: next(outputs) for item in self.at(level + 1)}, results

    def merge(
        self, level: int, place: Sequence[Any], gathered: Arrays, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Arrays, Arrays]:
        """The states before every rank's slice, and the final ones."""
        items = self.at(level)
        known = [gathered[item.slot] for item in items]
        outputs = iter(listed(self._merges[level - 1]((*place, *known, *args), kwargs)))
        starts = {item.slot: next(outputs) for item in items if item.starts}
        return starts, {item.slot: next(outputs) for item in items if item.ends}

    def _cut(self, leading: Sequence[Any], results: list[Value | None]) -> tuple[Cut, list[Node | None]]:
        place = Place(*result_nodes(leading[: len(_PLACE)]))
        known = [None if value is None else value.nodes[0] for value in leading[len(_PLACE) :]]
        return Cut(result_nodes(results), self.axis, place, self.outline.shared), known

    def _dispatcher(
        self, name: str, known: Sequence[Pattern], results: Sequence[Pattern], body: Any, mirrors: Sequence[str]
    ) -> Dispatcher:
        leading: dict[str, Pattern] = dict.fromkeys(_PLACE, ())
        leading |= {f"state{at}": pattern for at, pattern in enumerate(known)}
        arguments = self.outline.signature.arguments
        return Dispatcher(
            derived_spec(self.spec, f"{self.spec.name}_{name}", leading, arguments, results, body, mirrors, self.axis)
        )

    def _sweeping(self, level: int) -> Dispatcher:
        patterns = [*self.outline.signature.results, *(item.pattern for item in self.at(level + 1))]
        known = [item.pattern for item in self.states] * 2
        return self._dispatcher(f"stage{level}", known, patterns, partial(self._swept, level), self.spec.mirrors)

    def _swept(
        self, level: int, leading: Sequence[Any], values: object, results: list[Value | None]
    ) -> list[Value | None]:
        cut, known = self._cut(leading, results)
        starts, finals = (
            {item.slot: node for item, node in zip(self.states, known[at:], strict=False) if node is not None}
            for at in (0, len(self.states))
        )
        totals, roots = cut.sweep(level, starts, finals)
        nodes, stages = iter(roots), dict(self.outline.results)
        whole = [None if value is None else Value([next(nodes) for _ in value.nodes], value.dtype) for value in results]
        now = [value if stages.get(position) == level else None for position, value in enumerate(whole)]
        return [*now, *(value_of(totals[item.slot]) for item in self.at(level + 1))]

    def _merging(self, level: int) -> Dispatcher:
        items = self.at(level)
        by_rank = [((self.ranks,), *item.pattern) for item in items]
        patterns = [pattern for item, pattern in zip(items, by_rank, strict=True) if item.starts]
        patterns += [item.pattern for item in items if item.ends]
        return self._dispatcher(f"merge{level}", by_rank, patterns, partial(self._merged, level), ())

    def _merged(self, level: int, leading: Sequence[Any], values: object, results: list[Value | None]) -> list[Value]:
        (cut, known), items = self._cut(leading, results), self.at(level)
        totals = {item.slot: node for item, node in zip(items, known, strict=True) if node is not None}
        tables = cut.merge(level, totals, self.ranks)
        return [value_of(table[item.slot]) for table in tables for item in items if item.slot in table]


stages = lru_cache(256)(Stages)
