"""How a block's positions are dealt to threads and registers: all that CUDA lowering needs to know of a schedule."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import or_

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array
from scanfold.schedules.steps import Schedule

WARP = 32
VECTOR_BYTES = 16
Point = tuple[int, ...]  # Which of a thread's own positions, along each spread of a layout.


def doubled(count: int) -> int:
    """The least power of two that is not below `count`."""
    return 1 << (max(count, 1) - 1).bit_length()


def vector_length(array: Array) -> int:
    return VECTOR_BYTES // dtypes.itemsize(array.dtype)


@dataclass(frozen=True)
class Spread:
    """One axis, dealt to `threads` whose numbers are `stride` apart.

    Each warp has consecutive positions. It deals them to its lanes a `run` at a time, `chunks` times over, so that
    runs can be vectors, and the vectors of a warp lie side by side.
    """

    axis: str
    threads: int = 1
    stride: int = 1
    run: int = 1
    chunks: int = 1

    @property
    def lanes(self) -> int:
        """How many of the threads share a warp."""
        return max(1, min(self.threads, WARP // self.stride))

    @property
    def warps(self) -> int:
        return self.threads // self.lanes

    @property
    def count(self) -> int:
        """The positions of one thread."""
        return self.run * self.chunks

    @property
    def extent(self) -> int:
        return self.threads * self.count

    @property
    def bits(self) -> int:
        """The bits of a thread's number that tell its place along the axis."""
        return (self.threads - 1) * self.stride

    def offset(self, index: int) -> int:
        """How far one of a thread's positions is from its first."""
        return index // self.run * self.lanes * self.run + index % self.run


@dataclass(frozen=True)
class Layout:
    """Along an axis with no spread, a block has one position. Axes that no value has together may share threads."""

    spreads: tuple[Spread, ...]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {spread.axis: at for at, spread in enumerate(self.spreads)}

    def __getitem__(self, axis: str) -> Spread:
        return self.spreads[self._places[axis]] if axis in self._places else Spread(axis)

    def count(self, axes: Collection[str]) -> int:
        """The registers that a value with these axes takes."""
        return math.prod([spread.run * spread.chunks for spread in self.spreads if spread.axis in axes])

    def extent(self, axes: Collection[str]) -> int:
        return math.prod(spread.extent for spread in self.spreads if spread.axis in axes)

    def bits(self, axes: Collection[str]) -> int:
        return reduce(or_, (spread.bits for spread in self.spreads if spread.axis in axes), 0)

    def points(self, axes: Collection[str]) -> list[Point]:
        return list(product(*(range(spread.count if spread.axis in axes else 1) for spread in self.spreads)))

    def restricted(self, point: Point, axes: Collection[str]) -> Point:
        return tuple(index if spread.axis in axes else 0 for spread, index in zip(self.spreads, point, strict=True))

    def index(self, point: Point, axis: str) -> int:
        return point[self._places[axis]] if axis in self._places else 0

    def moved(self, point: Point, axis: str, index: int) -> Point:
        at = self._places.get(axis)
        return point if at is None else (*point[:at], index, *point[at + 1 :])

    def width(self, array: Array) -> int:
        """How many of an array's elements one access moves."""
        return min(self[array.unit].run, vector_length(array)) if array.unit else 1

    def with_spread(self, spread: Spread) -> "Layout":
        return Layout(tuple(spread if old.axis == spread.axis else old for old in self.spreads))


@dataclass(frozen=True)
class Tiling(Schedule):
    """A schedule worked out for one launch.

    grid:      the parallel axes, from that whose block index changes slowest.
    held:      whether one tile, or a cluster's tiles, cover the sweep, so that values stay in registers between passes.
    levels:    of the look-back tree, if the scans of a split launch go on from part to part; else 0.
    rounds:    if not 0, data passes through shared memory, in tiles of this many times the layout's extent.
    prefetch:  whether the next tile is loaded before this one is computed.
    wide:      whether float32 states that hold gains, or that one thread carries, are merged in float64.
    twice:     whether whole tiles have code of their own, which tests no position.
    resident:  the blocks that should fit a multiprocessor. With 0 the compiler chooses, and may spill to fit more.
    ahead:     where a block prefetches another's tile, how many blocks or clusters later that one starts.
    """

    threads: int
    layout: Layout
    grid: tuple[str, ...]
    held: bool = False
    cluster: int = 1
    levels: int = 0
    rounds: int = 0
    prefetch: bool = False
    wide: bool = True
    twice: bool = False
    resident: int = 0
    ahead: int = 0

    @property
    def keeps_rows(self) -> bool:
        return self.held

    @property
    def parked(self) -> bool:
        """Whether a chained tile waits in shared memory, as it is in memory."""
        return bool(self.levels and self.rounds)

    @property
    def prefetches_others(self) -> bool:
        """Whether the next tile is another block's, which can only be brought to the cache."""
        return self.prefetch and (self.held or self.parked)

    def describe(self) -> str:
        shares = (
            f"{s.threads} along {s.axis.partition('.')[0]} with {s.run * s.chunks} each" for s in self.layout.spreads
        )
        return f"{self.threads} threads a block: {', '.join(shares)}"

    def tile(self, sweep: str) -> int:
        """The positions of the sweep that a block loads at once."""
        return self.layout[sweep].extent * max(self.rounds, 1)

    def radix_bits(self, sweep: str) -> int:
        """A node of the look-back tree has 2 ** this many children."""
        threads = self.layout[sweep].threads
        return 3 + (threads >= 16) + (threads >= 128)

    def in_order(self, sweep: str) -> "Tiling":
        """How the same rows are redone: each by one thread, or by one for each inner position."""
        spread = self.layout[sweep]
        if spread.threads == 1 and not self.rounds and not self.held:
            return replace(self, wide=True, twice=False)
        others = self.layout.count([other.axis for other in self.layout.spreads if other is not spread])
        serial = Spread(sweep, run=max(1, 4 // doubled(others)))
        return Tiling(self.threads, self.layout.with_spread(serial), self.grid)
