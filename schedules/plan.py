"""Cuts a program into launches. What does not fit one launch goes through a workspace, so every program runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from scanfold.dsl.ir import Fold, Input, Node, Program, State, Store, plain_merge, rewrite, substitute, total, walk
from scanfold.schedules.algebra import is_plain, with_wide_nests
from scanfold.schedules.launches import Launch, Sizes, Split, volume, workspace_array

INNER_LIMIT = 512  # The longest axis that may stay on chip.
INNER_VOLUME_LIMIT = 4096  # The most inner positions that one value may have.
NO_AXIS = "_"  # The sweep, of length 1, of a launch whose arrays have no axes.
_GROUP_SPAN = 64  # Stands until a schedule chooses.
GRADED = 128
FEW_CHANNELS = 32  # Up to so many, their number may be compiled in.


def bucket(size: int) -> int:
    """Plans and tuning records see lengths only as the next power of two, so that nearby lengths share code."""
    return size and 1 << (size - 1).bit_length()


def grades(program: Program, sizes: Sizes) -> dict[str, int]:
    """For each axis, a typical length of those that the CPU's model treats like this one.

    How full a bucket is matters to short rows, and to channels, of which the threads share only a few blocks.
    """
    return {axis: _grade(size, axis in program.channels) for axis, size in sizes.items()}


def _grade(size: int, always: bool) -> int:
    whole = bucket(size)
    if size == whole or (always and size <= FEW_CHANNELS):
        return size
    if whole > GRADED and not always:
        return whole
    return whole * (7 if 4 * size > 3 * whole or whole == 4 else 5) // 8


def plan(program: Program, sizes: Sizes) -> tuple[Launch, ...]:
    planner = _Planner(program, sizes)
    values = with_wide_nests([store.value for store in program.stores])
    planner.place([replace(store, value=value) for store, value in zip(program.stores, values, strict=True)])
    few = {axis for axis in program.channels if 1 < sizes[axis] <= FEW_CHANNELS}
    return tuple(_with_channels(launch, few) for launch in planner.launches)


def _with_channels(launch: Launch, few: set[str]) -> Launch:
    if not launch.folds or launch.inner or launch.group:
        return launch
    units = (array.unit for array in (*launch.reads, *launch.writes) if launch.sweep in array.axes)
    return replace(launch, channels=next((axis for axis in units if axis in few and axis in launch.parallel), None))


def is_sum(node: Node) -> bool:
    if not isinstance(node, Fold):
        return False
    return is_plain(node.merge, "add") and node.initial == plain_merge("add", node.merge.identity[0].dtype).identity


def _above(roots: Iterable[Node], marked: Callable[[Node], bool]) -> set[Node]:
    """The marked nodes, and all that depend on one."""
    found: set[Node] = set()
    for node in walk(roots):
        if marked(node) or any(arg in found for arg in node.args):
            found.add(node)
    return found


@dataclass(frozen=True)
class _Roles:
    sweep: str
    parallel: frozenset[str]
    inner: frozenset[str]

    @property
    def domain(self) -> frozenset[str]:
        return self.parallel | self.inner | {self.sweep}


class _Planner:
    def __init__(self, program: Program, sizes: Sizes) -> None:
        self.exact = sizes
        self.sizes = {NO_AXIS: 1} | {axis: bucket(size) for axis, size in sizes.items()}
        self.arrays = sorted(program.arrays, key=lambda array: -volume(array.axes, self.sizes))
        self.launches: list[Launch] = []
        self.names = 0

    def place(self, stores: Sequence[Store]) -> None:
        while any(isinstance(node, Fold) for node in walk(store.value for store in stores)):
            stores = self._place_some(stores)
        for axes in dict.fromkeys(frozenset(store.array.axes) for store in stores):
            alike = tuple(store for store in stores if frozenset(store.array.axes) == axes)
            order = sorted(alike[0].array.axes, key=lambda axis: self.sizes[axis] > 1) or [NO_AXIS]
            self.launches.append(Launch(order[-1], tuple(order[:-1]), (), alike))

    def _ordered(self, axes: Iterable[str]) -> list[str]:
        """As in the largest array that has them all, or else as near to the arrays' orders as may be."""
        wanted = set(axes)
        arrays = sorted(self.arrays, key=lambda array: not wanted <= set(array.axes))
        order = list(dict.fromkeys(axis for array in arrays for axis in array.axes if axis in wanted))
        return sorted(wanted - set(order)) + order

    def _name(self, kind: str) -> str:
        self.names += 1
        return f"{kind}.{self.names}"

    def _spill(self, node: Node) -> Store:
        return Store(workspace_array(self._name("workspace"), node.dtype, self._ordered(node.axes)), node)

    def _roles(self, stores: Sequence[Store]) -> _Roles:
        nodes = list(walk(store.value for store in stores))
        folds = [node for node in nodes if isinstance(node, Fold)]
        ordered = {
            n.fold for n in nodes if isinstance(n, State) and (n.view != "final" or not n.fold.merge.commutative)
        }
        # A sum that is stored, or only summed again, is as well done from partial sums.
        reused = {
            arg.fold for node in nodes if not is_sum(node) for arg in node.args if isinstance(arg, State) and node.axes
        }
        weight = Counter(fold.axis for fold in reused)
        # A short sum that makes something larger than any array, as a dot product makes scores, belongs on chip.
        spreading = {fold for fold in folds if not any(fold.axes <= set(array.axes) for array in self.arrays)}
        longest = max(self.sizes[fold.axis] for fold in folds)
        short = {f.axis for f in spreading & reused if self.sizes[f.axis] <= min(INNER_LIMIT, longest - 1)}

        def rank(fold: Fold) -> tuple[int, ...]:
            size = self.sizes[fold.axis], volume(fold.axes, self.sizes)
            return fold in ordered, not is_sum(fold), fold.axis not in short, weight[fold.axis], *size

        anchor = max(folds, key=rank)
        sweep = anchor.axis
        anchor = max((f for f in folds if f.axis == sweep), key=lambda f: (volume(f.axes, self.sizes), len(f.axes)))
        across = [fold for fold in folds if fold.axis != sweep and sweep in fold.axes and fold not in ordered]
        written = {axis for store in stores if sweep in store.array.axes for axis in store.array.axes}
        expanding = [fold for fold in across if fold in spreading]
        wanted = {fold.axis for fold in across if fold.axis not in written}
        wanted |= {fold.axis for fold in expanding if fold in reused}
        if len(summed := {fold.axis for fold in expanding}) > 1 and not summed & wanted:
            wanted.add(min(sorted(summed), key=self.sizes.__getitem__))
        # Costly values that lack an axis of the anchor would be computed again at each point of it.
        for fold in set(across) & set(walk([anchor])):
            if fold.axis in wanted and not any(fold.axes - {fold.axis} <= set(a.axes) for a in self.arrays):
                wanted |= anchor.axes - fold.axes
        if anchor.merge.leader:
            wanted |= anchor.axes - anchor.field_axes(anchor.merge.leader.field) - {sweep}
        inner: set[str] = set()
        for axis in sorted(wanted & set(self.exact), key=lambda axis: (self.sizes[axis], axis)):
            largest = max(volume(node.axes & (inner | {axis}), self.sizes) for node in nodes)
            if self.sizes[axis] <= INNER_LIMIT and largest <= INNER_VOLUME_LIMIT:
                inner.add(axis)
        return _Roles(sweep, anchor.axes - inner - {sweep}, frozenset(inner))

    def _place_some(self, stores: Sequence[Store]) -> list[Store]:
        """Adds one launch, after those that it needs, and returns the stores that are left."""
        roles = self._roles(stores)
        values = rewrite((store.value for store in stores), lambda node: _sum_rows_last(node, roles))
        scanned = {node.fold for node in walk(values) if isinstance(node, State) and node.view != "final"}
        busy = {axis for axis in roles.parallel if self.sizes[axis] > 1}

        def fits(axes: frozenset[str]) -> bool:
            return busy <= axes <= roles.domain

        def native(node: Node) -> bool:
            if not isinstance(node, Fold) or not fits(node.axes):
                return False
            return node.axis == roles.sweep or (
                node.axis in roles.inner and node.merge.commutative and node not in scanned
            )

        def foreign(node: Node) -> bool:
            return isinstance(node, Fold) and not native(node)

        def groupable(node: Node) -> bool:
            along = isinstance(node, Fold) and node.axis in roles.parallel and roles.sweep in node.axes
            return along and is_sum(node) and node not in scanned and fits(node.axes)

        def swept(node: Node) -> bool:
            return native(node) and isinstance(node, Fold) and node.axis == roles.sweep

        # Foreign folds that this launch's own work reads, and that read none of it, run first.
        tainted = _above(values, swept)
        needed = set(walk(node for node in tainted if swept(node)))
        wanted = set(walk(value for value in values if value in tainted))
        blocked = _above(values, foreign)

        def is_early(node: Node) -> bool:
            if not isinstance(node, State) or not foreign(node.fold) or node in tainted:
                return False
            summed_here = groupable(node.fold) and node not in needed and blocked.isdisjoint(node.fold.args)
            return node in wanted and not summed_here

        early = list(filter(is_early, walk(values, is_early)))
        if early:
            spills = [self._spill(node) for node in early]
            self.place(spills)
            return _with_values(stores, substitute(values, {spill.value: Input(spill.array) for spill in spills}))

        here: list[Store] = []
        replacements: dict[Node, Node] = {}
        group: Split | None = None

        def export(roots: Iterable[Node]) -> None:
            def topmost(node: Node) -> bool:
                return isinstance(node, State) and node in tainted and node not in blocked

            for node in walk(roots, topmost):
                if topmost(node) and node not in replacements:
                    here.append(self._spill(node))
                    replacements[node] = Input(here[-1].array)

        for node in walk(values):
            if not isinstance(node, Fold) or not foreign(node) or any(arg in blocked for arg in node.args):
                continue
            if not groupable(node):
                export(node.args)
                continue
            if group is None:
                group = Split(node.axis, _GROUP_SPAN, self._name("part"))
                self.sizes[group.part] = bucket(group.count(self.sizes))
            if group.axis == node.axis:
                axes = (group.part, *self._ordered(node.axes - {node.axis}))
                array = workspace_array(self._name("workspace"), node.elements[0].dtype, axes)
                here.append(Store(array, node.elements[0]))
                replacements[State(node, 0, "final")] = total("add", Input(array), [group.part])

        later = []
        for store in _with_values(stores, values):
            if store.value not in blocked and fits(frozenset(store.array.axes)):
                here.append(store)
            else:
                later.append(store)
                export([] if store.value in blocked else [store.value])
        here = _with_values(here, rewrite((store.value for store in here), partial(_apart, roles.sweep)))
        used = {axis for node in walk(store.value for store in here) for axis in node.axes}
        used |= {axis for store in here for axis in store.array.axes}
        inner = tuple((axis, self.exact[axis]) for axis in self._ordered(roles.inner & used))
        self.launches.append(Launch(roles.sweep, tuple(self._ordered(roles.parallel)), inner, tuple(here), group=group))
        return _with_values(later, substitute((store.value for store in later), replacements))


def _apart(sweep: str, node: Node) -> Node:
    """A field that lacks the sweep, such as a count, may be needed before the sweep. So it gets a fold of its own."""
    if not isinstance(node, State) or sweep in node.axes or sweep not in node.fold.axes - {node.fold.axis}:
        return node
    fold, needed = node.fold, node.fold.merge.closure([node.field])
    elements, initial = (
        tuple(value if field in needed else fold.merge.identity[field] for field, value in enumerate(values))
        for values in (fold.elements, fold.initial)
    )
    return State(replace(fold, elements=elements, initial=initial), node.field, node.view)


def _with_values(stores: Sequence[Store], values: Sequence[Node]) -> list[Store]:
    return [replace(store, value=value) for store, value in zip(stores, values, strict=True)]


def _sum_rows_last(node: Node, roles: _Roles) -> Node:
    """Of two nested sums, the one that a launch can do by itself goes inside."""
    if not (isinstance(node, State) and node.view == "final" and is_sum(node.fold)):
        return node
    (inside,) = node.fold.elements
    if not (isinstance(inside, State) and inside.view == "final" and is_sum(inside.fold)):
        return node
    if inside.fold.axis not in roles.parallel or node.fold.axis not in roles.domain - roles.parallel:
        return node
    return total(
        "add", _sum_rows_last(total("add", inside.fold.elements[0], [node.fold.axis]), roles), [inside.fold.axis]
    )
