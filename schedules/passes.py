"""Orders a launch's work into passes along its sweep."""

from collections.abc import Iterable
from dataclasses import dataclass

from scanfold.dsl.ir import Fold, Node, State, Store, walk
from scanfold.schedules.launches import Launch

Goal = Store | Fold


@dataclass(frozen=True)
class Pass:
    """One trip along the sweep, tile by tile. It may read the final state of any fold that an earlier pass finished.

    stores:        the arrays along the sweep that it writes.
    carried:       the folds that it advances from their initial state, each after those that it depends on.
    finished:      those among them whose final state is wanted.
    checkpointed:  those among them whose state it saves at the start of each tile, for a later pass to replay.
    replayed:      scans of the other direction that it reads. Each tile of them is recomputed from its checkpoint.
    """

    reverse: bool
    stores: tuple[Store, ...]
    carried: tuple[Fold, ...]
    finished: tuple[Fold, ...]
    checkpointed: tuple[Fold, ...]
    replayed: tuple[Fold, ...]


def is_final(node: Node, launch: Launch) -> bool:
    """Whether a node is the state of a whole sweep."""
    return isinstance(node, State) and node.view == "final" and node.fold.axis == launch.sweep


def passes(launch: Launch) -> tuple[Pass, ...]:
    """The stores that lack the sweep axis, and the redo's condition, are in no pass: they follow the last."""

    def reads(roots: Iterable[Node]) -> list[Node]:
        return list(walk(roots, lambda node: is_final(node, launch)))

    def finals(nodes: Iterable[Node]) -> list[Fold]:
        return [node.fold for node in nodes if isinstance(node, State) and is_final(node, launch)]

    needs: dict[Goal, list[Fold]] = {}  # The folds that must run alongside a goal; a fold needs itself.
    places: dict[Goal, tuple[int, bool | None]] = {}  # Its level, and its direction if it has one.
    awaited: set[Fold] = set()  # Those that a later pass needs.

    def place(goal: Goal) -> int:
        if goal not in places:
            nodes = reads([goal if isinstance(goal, Fold) else goal.value])
            needs[goal] = [node for node in nodes if isinstance(node, Fold) and node.axis == launch.sweep]
            directed = [fold for fold in needs[goal] if fold in launch.scans or not fold.merge.commutative]
            leading = directed[-1:] if goal in directed else directed
            reverse = any(fold.reverse for fold in leading) if leading else None
            earlier = finals(nodes) + [fold for fold in directed if fold.reverse != reverse]
            awaited.update(earlier)
            places[goal] = max((place(fold) + 1 for fold in earlier), default=0), reverse
        return places[goal][0]

    wanted = finals(launch.nodes)
    goals: list[Goal] = [*wanted, *(store for store in launch.stores if launch.sweep in store.array.axes)]
    for goal in goals:
        place(goal)
    for goal, (_, reverse) in places.items():  # A scan that a later pass makes anyway is not made twice.
        if goal not in awaited and reverse is not None:
            places[goal] = max(other for other in places.values() if other[1] == reverse)
    trips: dict[tuple[int, bool], list[Goal]] = {}
    for goal, (level, reverse) in sorted(places.items(), key=lambda item: item[1][1] is None):
        direction = (level, True) in trips and (level, False) not in trips if reverse is None else reverse
        trips.setdefault((level, direction), []).append(goal)

    result: list[Pass] = []
    replayed_later: set[Fold] = set()
    for (_, reverse), goals in sorted(trips.items(), reverse=True):
        folds = [fold for fold in launch.folds if any(fold in needs[goal] for goal in goals)]
        replayed = tuple(fold for fold in folds if fold in launch.scans and fold.reverse != reverse)
        own = [goal for goal in goals if isinstance(goal, Fold)]
        stores = tuple(goal for goal in goals if isinstance(goal, Store))
        carried = tuple(fold for fold in folds if fold not in replayed)
        finished, saved = (tuple(fold for fold in own if fold in among) for among in (wanted, replayed_later))
        result.insert(0, Pass(reverse, stores, carried, finished, saved, replayed))
        replayed_later.update(replayed)
    return tuple(result)
