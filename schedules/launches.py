"""A launch: the part of a program that runs as one fused kernel. Both back ends compile these."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from scanfold.dsl.ir import Array, Fold, Input, Node, State, Store, walk

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Split:
    """Cuts `axis` into consecutive parts of `span` positions, the last maybe shorter. `part` numbers them."""

    axis: str
    span: int
    part: str

    def count(self, sizes: Sizes) -> int:
        return -(-sizes[self.axis] // self.span)


@dataclass(frozen=True)
class Redo:
    """Where `condition` holds for a row, `stores` are computed for it afresh, and replace what was written.

    They run in order along the sweep with their merges exactly as given, as the reference does. The condition has
    parallel axes only. In a launch with a `group`, one suspect row has its whole group redone.
    """

    condition: Node
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Launch:
    """Computes `stores` for each *row*: each point of the `parallel` axes, which run from slowest to fastest.

    Every fold is along `sweep`, or is a commutative reduction over one of the small `inner` axes, whose sizes are
    compiled in. Where an array lacks a parallel axis, only the first row along it writes (see `repeats`).

    With `split`, a row covers one part of the sweep: `split.part` is among the parallel axes, folds start and end
    with the part, and arrays and `Index` still take the position in the whole axis.

    With `group`, an array that has the axis `group.part` receives the sum of its value over the rows of that part
    of the parallel axis `group.axis`, in a fixed order. One worker owns a part, so no atomics are needed.

    One that is `linked` does each unit of work as soon as the launch before it has done the same unit.

    The `turned` arrays have short rows, which a CPU transposes in registers. Carries are then no wider than elements.

    `channels` is a short parallel axis that arrays are contiguous in, such as x, y and z. A CPU may hold it whole.
    """

    sweep: str
    parallel: tuple[str, ...]
    inner: tuple[tuple[str, int], ...]
    stores: tuple[Store, ...]
    split: Split | None = None
    group: Split | None = None
    redo: Redo | None = None
    linked: bool = False
    turned: tuple[Array, ...] = ()
    channels: str | None = None

    @cached_property
    def roots(self) -> tuple[Node, ...]:
        """All that the launch computes before any redo."""
        return (*(store.value for store in self.stores), *([self.redo.condition] if self.redo else []))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(walk(self.roots))

    @cached_property
    def folds(self) -> tuple[Fold, ...]:
        """The folds along the sweep, each after those that it depends on."""
        return tuple(node for node in self.nodes if isinstance(node, Fold) and node.axis == self.sweep)

    @cached_property
    def scans(self) -> frozenset[Fold]:
        """The folds whose state is read along the way, and not only at the end."""
        return frozenset(node.fold for node in self.nodes if isinstance(node, State) and node.view != "final")

    @cached_property
    def reads(self) -> tuple[Array, ...]:
        again = walk(store.value for store in self.redo.stores) if self.redo else ()
        return tuple(dict.fromkeys(node.array for node in (*self.nodes, *again) if isinstance(node, Input)))

    @cached_property
    def writes(self) -> tuple[Array, ...]:
        return tuple(dict.fromkeys(store.array for store in (*self.stores, *(self.redo.stores if self.redo else ()))))

    @cached_property
    def _used_fields(self) -> dict[Fold, set[int]]:
        used: dict[Fold, set[int]] = {}
        for state in (node for node in self.nodes if isinstance(node, State)):
            used.setdefault(state.fold, set()).add(state.field)
        return used

    def used_fields(self, fold: Fold) -> tuple[int, ...]:
        return tuple(sorted(self._used_fields.get(fold, ())))

    def sums(self, written: Store | Array) -> bool:
        """Whether a store adds over the rows of a group."""
        array = written.array if isinstance(written, Store) else written
        return self.group is not None and self.group.part in array.axes

    def repeats(self, array: Array) -> tuple[str, ...]:
        """The parallel axes along which rows compute the same for an array. Only the first of them writes it."""
        covered = {*array.axes, self.split and self.split.part, self.group and self.sums(array) and self.group.axis}
        return tuple(axis for axis in self.parallel if axis not in covered)

    def length(self, sizes: Sizes) -> int:
        """The longest sweep that one row makes."""
        return min(sizes[self.sweep], self.split.span) if self.split else sizes[self.sweep]

    def with_roots(self, roots: Iterable[Node]) -> "Launch":
        """The same launch with other nodes in place of `roots`."""
        values = list(roots)
        stores = tuple(replace(store, value=value) for store, value in zip(self.stores, values, strict=False))
        return replace(self, stores=stores, redo=self.redo and replace(self.redo, condition=values[-1]))

    def holding(self, channels: str | None, sizes: Sizes) -> "Launch":
        """The same launch with that parallel axis, if any, as its inner one."""
        inner = ((channels, sizes[channels]),) if channels else self.inner
        return replace(self, parallel=tuple(a for a in self.parallel if a != channels), inner=inner, channels=None)

    def careful(self) -> "Launch":
        """The launch that redoes a row."""
        assert self.redo is not None
        return replace(self, stores=self.redo.stores, redo=None, turned=())


def volume(axes: Iterable[str], sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def with_parts(sizes: Sizes, launches: Iterable[Launch]) -> dict[str, int]:
    """`sizes`, and those of the axes that these launches add."""
    known = dict(sizes)
    for launch in launches:
        known |= {split.part: split.count(known) for split in (launch.split, launch.group) if split}
    return known


def workspace_array(name: str, dtype: str, axes: Iterable[str]) -> Array:
    order = tuple(axes)
    return Array(name, dtype, order, order[-1] if order else None, "workspace")
