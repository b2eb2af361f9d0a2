"""The CUDA schedules that are worth weighing for a launch: shapes of tile, and ways to cover a row with each."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from scanfold.dsl import dtypes
from scanfold.schedules import algebra
from scanfold.schedules.cuda_devices import MAX_CLUSTER, MAX_THREADS, Device
from scanfold.schedules.cuda_schedules import CudaSchedule, inner_classes, row_axes, streams
from scanfold.schedules.cuda_staging import trips
from scanfold.schedules.cuda_steps import can_chain
from scanfold.schedules.cuda_tilings import WARP, doubled, vector_length
from scanfold.schedules.launches import Launch, Sizes, volume

_MOST_VALUES = 64  # Of one node, that a thread has at once.
_MOST_STATES = 16  # Inner positions of a thread.
_MOST_PARKED = 128  # Items of a thread, which has only a few of them in registers.
_PARKED_TILES = ((128, 8), (128, 16), (128, 32), (256, 32), (256, 64))  # Threads, and KiB of inputs.
_LINE_VECTORS = 8  # In a line of the cache.
_WORTH_PREFETCHING = 1 << 23  # Elements. With fewer, most blocks start at once.
_PLAIN_SERIAL = 1 << 16  # The longest sweep that one thread may carry in float32, as a float32 loop would.


def _powers(least: int, most: int) -> list[int]:
    return [1 << bits for bits in range(most.bit_length()) if least <= 1 << bits]


class Space:
    """`rows` counts all rows; `dense` those that lie side by side in memory, `sharing` those that read the same
    data, and `summed` those that are added up. `inner` is the most inner positions of a value."""

    def __init__(self, launch: Launch, sizes: Sizes, device: Device) -> None:
        self.launch, self.device, self.length = launch, device, doubled(sizes[launch.sweep])
        arrays, buckets = streams(launch, sizes), {axis: doubled(size) for axis, size in sizes.items()}
        lead = next(iter(arrays), None)
        axes = row_axes(launch, sizes, lead)
        self.vector, self.rows = vector_length(lead) if lead else 4, volume(axes, buckets)
        self.dense = buckets[lead.unit] if lead and lead.unit and lead.unit in axes else 1
        self.sharing = volume([axis for axis in axes if lead and axis not in lead.axes], buckets)
        self.summed = buckets[launch.group.axis] if launch.group else 1
        self.inner = volume([max(alike, key=buckets.__getitem__) for alike in inner_classes(launch)], buckets)
        self.inner_is_dense = lead is not None and lead.unit in dict(launch.inner)
        self.replays = any(trip.replayed for trip in trips(launch))  # Each round then leaves a checkpoint.
        self.fields = sum(len(fold.elements) for fold in launch.scans)
        self.mixed = len({array.unit for array in arrays}) > 1
        self.has_gains = any(algebra.gains(fold.merge, launch.used_fields(fold)) for fold in launch.folds)
        # Whether there are rows enough to fill the chip with no threads along the sweep.
        self.crowded = self.rows * self.inner >= 1024 * device.multiprocessors

    def plainest(self) -> CudaSchedule:
        """A serial sweep, which suits any launch."""
        inner = min(max(1, self.inner // _MOST_STATES), 256)
        return CudaSchedule(max(64, inner), items=max(1, min(4, _MOST_STATES * inner // self.inner)), inner=inner)

    def __iter__(self) -> Iterator[CudaSchedule]:
        yield self.plainest()
        direct = self._with_inner() if self.launch.inner else self._across() if self.dense > 1 else self._along()
        shapes = (*direct, *self._staged(), *self._staged_across())
        for schedule in (*(way for shape in shapes for way in self._ways(shape)), *self._parked()):
            yield from self._variants(schedule)

    def _block(self, threads: int, sharers: int, rows: int) -> int:
        """A block no larger than there are rows for, if `sharers` threads have `rows` rows."""
        return max(WARP, sharers, min(threads, sharers * self.rows // rows))

    def _along(self) -> Iterator[CudaSchedule]:
        """Neighbouring threads go along the sweep."""
        least = min(self.vector, self.length, max(1, 32 // doubled(self.fields)))
        for along, items in product(_powers(1, MAX_THREADS), _powers(least, _MOST_VALUES)):
            whole = along * items == self.length
            coalesced = along >= (min(4 if items >= 32 else 8, self.length // least) if whole else WARP)
            if coalesced and along * items <= self.length and (items < _MOST_VALUES or along >= 128):
                for threads in (128, 256) if self.launch.group else (128,):
                    yield CudaSchedule(self._block(threads, along, 1) if along <= WARP else along, along, items)

    def _across(self) -> Iterator[CudaSchedule]:
        """Neighbouring threads take neighbouring rows, a vector of them each if they like."""
        # A replay keeps many values of each position, so its threads may take fewer.
        narrow, sizes = ((self.vector // 4, self.vector // 2), (8, 16, 32)) if self.replays else ((), (16, 32))
        counts = sorted({max(1, min(self.dense, n)) for n in (*narrow, 4, self.vector)})
        for rows, threads in product(counts, (128, 256)):
            widths = {min(self.dense // rows, width) for width in ((8, WARP) if rows > 2 else (16, WARP))}
            for along, values in product(sorted({1, *(threads // width for width in widths)}), sizes):
                items = min(values // rows, self.length)
                along = min(along, self.length // items)
                yield CudaSchedule(self._block(threads, along, rows), along, items, rows=rows)

    def _lanes(self) -> list[int]:
        """The threads across the inner axes."""
        least = max(1, self.inner // _MOST_STATES)
        most = max(least, min(WARP, self.inner // (self.vector if self.inner_is_dense else 2)))
        return _powers(max(least, most // 2) if self.inner_is_dense else least, most)

    def _with_inner(self) -> Iterator[CudaSchedule]:
        """Neighbouring threads take inner positions, and then rows that share their data or lie side by side."""
        together = max(self.sharing, min(self.dense, 8))
        for threads, inner, rows in product((128, 256), self._lanes(), {min(self.sharing, n) for n in (2, 4)}):
            across, states = min(together // rows, max(1, threads // inner)), rows * max(1, self.inner // inner)
            for items in (1, 2, 4, 8) if self.inner_is_dense else (4, 8):
                along = max(1, min(threads // (inner * across), self.length // items))
                values = states * items
                if values <= 2 * _MOST_VALUES and (values >= 16 or along * items >= self.length):
                    yield CudaSchedule(self._block(threads, along * inner, rows), along, items, inner=inner, rows=rows)

    def _staged(self) -> Iterator[CudaSchedule]:
        """A serial sweep of rows that share operands, or that are not side by side in memory."""
        launch, shared = self.launch, self.sharing >= 8 or not self.inner_is_dense
        if not (shared if launch.inner else self.mixed or (launch.scans and self.dense == 1 and self.crowded)):
            return
        for threads, inner, rows in product((64, 128, 256), self._lanes(), (1, 2) if launch.inner else (1,)):
            threads, states = self._block(threads, inner, rows), rows * max(1, self.inner // inner)
            held = threads // inner * rows
            for items in {max(1, min(16, values // states)) for values in (32, _MOST_VALUES, 128)} if held >= 8 else ():
                for tile in (16, 32) if launch.group or self.inner_is_dense else (32, 64):
                    if held * tile <= 32 * threads and (items >= 8 or not self.replays):
                        tile = max(items, min(tile, self.length))
                        yield CudaSchedule(threads, 1, items, inner=inner, rows=rows, staged=tile // items)

    def _staged_across(self) -> Iterator[CudaSchedule]:
        """A vector of narrow rows has more states than suit one thread, so it is dealt out through shared memory."""
        if self.launch.inner or not self.dense >= self.vector > 4 or not can_chain(self.launch):
            return
        for threads in (threads for threads in (128, 256) if 2 * threads <= self.dense):
            yield CudaSchedule(threads, 1, min(16, self.length), rows=2, staged=1)

    def _parked(self) -> Iterator[CudaSchedule]:
        """Chained tiles that wait in shared memory. Rows that lie side by side are taken a cache line at a time."""
        if self.launch.inner or self.crowded or not can_chain(self.launch):
            return
        inputs = [array for array in self.launch.reads if self.launch.sweep in array.axes]
        each, line = sum(dtypes.itemsize(array.dtype) for array in inputs) or 4, _LINE_VECTORS * self.vector
        for (threads, size), across in product(_PARKED_TILES, {min(self.dense, n) for n in (line // 2, line)}):
            along, items = threads // across, min(doubled((size << 10) // threads // each + 1) // 2, _MOST_PARKED)
            if along >= 2 and items >= 4 and along * items < self.length:
                yield CudaSchedule(threads, along, items, "chained", staged=1, prefetch=True)

    def _ways(self, shape: CudaSchedule) -> Iterator[CudaSchedule]:
        launch, tiles, values = self.launch, max(1, self.length // shape.tile), shape.items * shape.rows
        rows = shape.threads // (shape.along * shape.inner) * shape.rows
        blocks, full = max(1, self.rows // rows), self.device.multiprocessors * self.device.threads // shape.threads
        prefetching = sorted({False, self.rows * self.length >= _WORTH_PREFETCHING and shape.along >= 128})
        if tiles == 1 and not shape.staged:
            yield from (replace(shape, row="held", prefetch=prefetch) for prefetch in prefetching)
            return
        clusters = self.device.clusters and bool(launch.folds) and not launch.group and tiles <= MAX_CLUSTER
        if clusters and shape.along == shape.threads >= 128 and values >= 16:
            yield from (replace(shape, row="held", blocks=tiles, prefetch=prefetch) for prefetch in prefetching)
        if values > 32:
            return
        if not launch.folds and not launch.inner:
            yield replace(shape, row="split", blocks=tiles)
            return
        yield replace(shape, prefetch=True)
        if not shape.staged and not launch.inner and values >= 16:
            yield shape
        useful = shape.threads in (128, 256) or (rows == self.rows and shape.along < WARP)
        if not useful or tiles == 1 or blocks >= full // 2 or (self.crowded and launch.inner):
            return
        for parts in sorted({min(tiles, doubled(full // blocks) // fewer) for fewer in (1, 4)} - {0, 1}):
            if not shape.staged or (shape.threads <= 128 and shape.tile <= 32):
                yield replace(shape, row="split", blocks=parts, prefetch=True)
        if can_chain(launch) and not shape.staged and shape.along >= 4 and values >= 8:
            yield replace(shape, row="chained")

    def _variants(self, schedule: CudaSchedule) -> Iterator[CudaSchedule]:
        """Float64 is dropped only where arithmetic may be the limit. A group may take several turns of rows."""
        serial, precisions, repeats = schedule.along == 1, [True], {1}
        if self.launch.inner:
            precisions = [serial and self.length // schedule.blocks > _PLAIN_SERIAL]
        elif self.has_gains and self.device.doubles < WARP and not serial:
            precisions = [True, False]
        if self.launch.group:
            rows = schedule.threads // (schedule.along * schedule.inner) * schedule.rows
            spans = (32,) if schedule.staged else (4, 32, 128) if schedule.row == "held" else (8, 64)
            repeats = {max(1, min(span, self.summed) // rows) for span in (*spans, *([1] if not self.crowded else []))}
        for wide, count in product(precisions, sorted(repeats)):
            yield replace(schedule, wide=wide, repeats=count)
