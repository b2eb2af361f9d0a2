"""Where a chained tile's arrays lie in shared memory while its block looks back.

That wait lasts several trips to memory, so the chip must hold far more data than its registers can. Arrays stay as
they are in memory, and a result takes the place of an input that is like it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array
from scanfold.schedules.cuda_staging import tile_extents
from scanfold.schedules.cuda_tilings import VECTOR_BYTES, Tiling, doubled, vector_length
from scanfold.schedules.launches import Launch

_BANK_BYTES = 128  # Shared memory's banks repeat after so many.


@dataclass(frozen=True)
class Berth:
    """In elements. After each thread's `items` along the sweep comes a `gap`, so that threads use different banks."""

    strides: dict[str, int]
    sweep: str
    items: int
    gap: int
    size: int

    def offset(self, axis: str, position: Any) -> Any:
        """For a number or a generated value. The offsets of a thread's start and of its own positions add up."""
        plain = position * self.strides[axis]
        return (
            plain + (position >> self.items.bit_length() - 1) * self.gap if axis == self.sweep and self.gap else plain
        )


def berth(array: Array, launch: Launch, tiling: Tiling) -> Berth:
    extents, spread = tile_extents(launch, tiling), tiling.layout[launch.sweep]
    vector, strides, size, gap = vector_length(array), {}, 1, 0
    for axis in (axis for axis in reversed(array.axes) if axis in extents):
        strides[axis], step = size, size
        size *= doubled(extents[axis])
        crowded = spread.lanes > 1 and step * dtypes.itemsize(array.dtype) < _BANK_BYTES
        if axis == launch.sweep and crowded and step * spread.count > vector:
            gap = -(-step // vector) * vector
            size += gap * spread.threads
    return Berth(strides, launch.sweep, spread.count, gap, size)


def hosts(inputs: Sequence[Array], results: Sequence[Array], tiling: Tiling) -> dict[Array, Array]:
    """The input that each result may overwrite: one whose every element a single thread both reads and writes."""
    free, found = [array for array in inputs if tiling.layout.bits(array.axes) == tiling.threads - 1], {}
    for result in results:
        alike = (a for a in free if (a.axes, a.unit, a.dtype) == (result.axes, result.unit, result.dtype))
        if (host := next(alike, None)) is not None:
            found[result] = free.pop(free.index(host))
    return found


def parked_bytes(inputs: Sequence[Array], results: Sequence[Array], launch: Launch, tiling: Tiling) -> int:
    guests = hosts(inputs, results, tiling)
    arrays = (array for array in (*inputs, *results) if array not in guests)
    return sum(-(-berth(array, launch, tiling).size // vector_length(array)) * VECTOR_BYTES for array in arrays)
