"""The knobs of a CUDA schedule, and the tiling that they come to for a launch."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Literal

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array
from scanfold.schedules.cuda_tilings import VECTOR_BYTES, Layout, Spread, Tiling, doubled, vector_length
from scanfold.schedules.launches import Launch, Sizes, volume
from scanfold.schedules.steps import Schedule

_ALWAYS_SHOWN = ("threads", "along", "items", "row")


@dataclass(frozen=True, repr=False)
class CudaSchedule(Schedule):
    """All numbers are powers of two. A block's threads that are neither `along` nor `inner` take other rows.

    threads:   of a block.
    along:     the threads that share a row's sweep. With 1, a thread sweeps its rows serially.
    items:     the positions of the sweep that a thread has at once.
    row:       "held": the row is in the registers of a block, or of a cluster of `blocks`, and is read once.
               "streamed": a block goes along it tile by tile, once for each pass.
               "split": `blocks` each reduce a part, their states are merged, and each finishes its part.
               "chained": a block for each tile, in one pass, which looks back for the state before it.
    inner:     the threads that share a row's inner positions.
    rows:      the rows that a thread has at once.
    staged:    if not 0, data passes through shared memory, this many times `along * items` positions at once.
    prefetch:  whether the next tile is loaded before this one is computed. A block with one tile, which is held or
               chained and staged, brings that of a later block to the cache.
    wide:      whether float32 states that hold gains, or that one thread carries, are merged in float64.
    repeats:   where rows are summed, how many times over a block takes rows before it leaves its partial sums.
    """

    threads: int = 128
    along: int = 1
    items: int = 4
    row: Literal["held", "streamed", "split", "chained"] = "streamed"
    blocks: int = 1
    inner: int = 1
    rows: int = 1
    staged: int = 0
    prefetch: bool = False
    wide: bool = True
    repeats: int = 1

    def __repr__(self) -> str:
        shown = (f.name for f in fields(self) if f.name in _ALWAYS_SHOWN or getattr(self, f.name) != f.default)
        return f"CudaSchedule({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @property
    def tile(self) -> int:
        return self.along * self.items * max(self.staged, 1)

    def describe(self) -> str:
        cluster = f" of a cluster of {self.blocks} blocks" if self.blocks > 1 else ""
        how = {
            "held": f"is held in the registers{cluster}, and read once",
            "streamed": f"is streamed in tiles of {self.tile}",
            "split": f"is split over up to {self.blocks} blocks, whose states a second kernel merges",
            "chained": f"is cut into tiles of {self.tile}, a block each, which look back for the state before them",
        }[self.row]
        who = f"{self.along} threads go along it" if self.along > 1 else "one thread goes along it"
        who += f" for each of {self.inner} shares of the inner axes" if self.inner > 1 else ""
        staged = "; operands and results pass through shared memory" if self.staged else ""
        return f"Each row {how}; {who}, with {self.items} items each{staged}."


def streams(launch: Launch, sizes: Sizes) -> dict[Array, int]:
    """The arrays along the sweep with their buckets' sizes: the largest first, and of equal ones those written."""
    buckets = {axis: doubled(size) for axis, size in sizes.items()}
    arrays = (array for array in (*launch.writes, *launch.reads) if launch.sweep in array.axes)
    counts = {array: 0 if launch.sums(array) else volume(array.axes, buckets) for array in arrays}
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def row_axes(launch: Launch, sizes: Sizes, lead: Array | None) -> list[str]:
    """The parallel axes, from the one of which a block most wants several rows.

    First is the one that is dense in memory, then the one that is summed, then those whose rows share their data.
    """
    part = launch.split and launch.split.part
    order, unit = (lead.axes, lead.unit) if lead else (launch.parallel, None)
    summed = launch.group and launch.group.axis
    axes = [axis for axis in reversed(launch.parallel) if axis != part and sizes[axis] > 1]
    return sorted(axes, key=lambda a: (a != unit, a != summed, order.index(a) * -1 if a in order else -len(order)))


def tiling_of(launch: Launch, sizes: Sizes, schedule: CudaSchedule, most_summed: int | None = None) -> Tiling:
    """`most_summed` bounds a block's rows along the axis of a group."""
    arrays, sweep = streams(launch, sizes), launch.sweep
    largest = next(iter(arrays), None)
    wanted, lead = row_axes(launch, sizes, largest), largest.axes if largest else ()
    room = {axis: doubled(sizes[axis]) for axis in wanted}
    if launch.group and most_summed and launch.group.axis in room:
        room[launch.group.axis] = min(room[launch.group.axis], most_summed)
    threads, counts = {sweep: schedule.along}, {sweep: schedule.items}
    spare, rows = schedule.threads // (schedule.along * schedule.inner), schedule.rows
    for axis in wanted:
        counts[axis] = min(rows, room[axis])
        threads[axis] = min(spare, room[axis] // counts[axis])
        rows, spare = rows // counts[axis], spare // threads[axis]

    def speed(axis: str) -> int:
        """Neighbouring threads take the axis for which this is least."""
        if schedule.staged:
            return axis == sweep
        return -lead.index(axis) if axis in lead else 1

    spreads, stride = list(_inner_spreads(launch, schedule.inner)), schedule.inner
    for axis in sorted(threads, key=speed):
        dense = [array for array in arrays if array.unit == axis]
        run = min(counts[axis], _run({array: arrays[array] for array in dense})) if dense and not schedule.staged else 1
        if axis == sweep and (schedule.staged or not dense or Spread(axis, threads[axis], stride).lanes == 1):
            run = counts[axis]
        if axis == sweep or threads[axis] * counts[axis] > 1:
            spreads.insert(0, Spread(axis, threads[axis], stride, run, counts[axis] // run))
        stride *= threads[axis]
    # Blocks that read the same data, or neighbouring data, run at about the same time.
    part = launch.split and launch.split.part
    places = {
        axis: lead.index(sweep if axis == part else axis)
        for axis in launch.parallel
        if axis in lead or (lead and axis == part)
    }
    grid = sorted(launch.parallel, key=lambda axis: places.get(axis, len(lead)))
    held = schedule.row == "held"
    cluster = schedule.blocks if held else 1
    layout = Layout(tuple(spreads))
    return Tiling(
        schedule.threads, layout, tuple(grid), held, cluster, 0, schedule.staged, schedule.prefetch, schedule.wide
    )


def _run(arrays: dict[Array, int]) -> int:
    """A whole vector of the narrowest large array, but at most two of the widest."""
    large = [array for array, count in arrays.items() if count == max(arrays.values())]
    return min(max(map(vector_length, large)), 2 * min(map(vector_length, large)))


@lru_cache(maxsize=256)
def inner_classes(launch: Launch) -> tuple[tuple[str, ...], ...]:
    """Sets of inner axes of which no value has two, so that they can share threads."""
    again = launch.careful().nodes if launch.redo else ()
    together = {node.axes for node in (*launch.nodes, *again)} | {frozenset(array.axes) for array in launch.writes}
    classes: list[list[str]] = []
    for axis, _ in reversed(launch.inner):
        apart = (found for found in classes if not any({axis, other} <= axes for other in found for axes in together))
        if (found := next(apart, None)) is None:
            classes.append([axis])
        else:
            found.append(axis)
    return tuple(map(tuple, classes))


@lru_cache(maxsize=1024)
def _inner_spreads(launch: Launch, available: int) -> tuple[Spread, ...]:
    sizes, classes = dict(launch.inner), inner_classes(launch)
    threads = dict.fromkeys(classes, 1)
    for _ in range(available.bit_length() - 1 if classes else 0):
        threads[max(classes, key=lambda axes: max(sizes[axis] for axis in axes) / threads[axes])] *= 2
    spreads, stride = [], 1
    for axes in classes:
        for axis in axes:
            own = min(threads[axes], doubled(sizes[axis]))
            count = -(-sizes[axis] // own)
            dense = [
                array.dtype
                for array in (*launch.reads, *launch.writes)
                if array.unit == axis and launch.sweep in array.axes
            ]
            run = min(count & -count, VECTOR_BYTES // min(map(dtypes.itemsize, dense), default=4))
            spreads.append(Spread(axis, own, stride, run, count // run))
        stride *= threads[axes]
    return tuple(reversed(spreads))
