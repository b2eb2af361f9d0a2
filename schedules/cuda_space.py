"""The CUDA schedules that are worth weighing for a launch."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from scanfold.schedules import algebra
from scanfold.schedules.cuda_devices import MAX_CLUSTER, MAX_THREADS, Device
from scanfold.schedules.cuda_schedules import CudaSchedule, inner_classes, row_axes, streams
from scanfold.schedules.cuda_staging import trips
from scanfold.schedules.cuda_steps import can_chain
from scanfold.schedules.cuda_tilings import WARP, doubled, vector_length
from scanfold.schedules.launches import Launch, Sizes, volume

MOST_VALUES = 64  # Of one node that a thread has at once.
_PLAIN_SERIAL = 1 << 16  # The longest sweep that one thread may carry in float32, as a float32 loop would.


def _powers(least: int, most: int) -> list[int]:
    return [1 << bits for bits in range(most.bit_length()) if least <= 1 << bits]


class Space:
    def __init__(self, launch: Launch, sizes: Sizes, device: Device) -> None:
        self.launch, self.device, self.length = launch, device, doubled(sizes[launch.sweep])
        self.arrays, axes = streams(launch, sizes), row_axes(launch, sizes)
        lead = self.arrays[0] if self.arrays else None
        self.vector = vector_length(lead) if lead else 4
        self.rows = volume(axes, {axis: doubled(sizes[axis]) for axis in axes})
        # The rows that lie side by side in memory, and those that read the same data.
        self.dense = doubled(sizes[lead.unit]) if lead and lead.unit and lead.unit in axes else 1
        self.sharing = doubled(volume([axis for axis in axes if lead and axis not in lead.axes], sizes))
        self.summed = doubled(sizes[launch.group.axis]) if launch.group else 1
        inner = dict(launch.inner)
        self.inner = doubled(volume([max(axes, key=inner.__getitem__) for axes in inner_classes(launch)], inner))
        self.lanes_inside = lead is not None and lead.unit in inner
        self.has_gains = any(algebra.gains(fold.merge, launch.used_fields(fold)) for fold in launch.folds)

    def plainest(self) -> CudaSchedule:
        """One thread a row, or one for each few inner positions. It suits any launch."""
        inner = min(max(1, self.inner // 16), 256)
        return CudaSchedule(max(64, inner), items=max(1, min(4, 16 * inner // self.inner)), inner=inner)

    def __iter__(self) -> Iterator[CudaSchedule]:
        yield self.plainest()
        for shape in (*self._direct(), *self._staged()):
            for schedule in self._ways(shape):
                yield from self._variants(schedule)

    def _lanes(self) -> list[int]:
        """The threads across the inner axes."""
        if self.lanes_inside:
            most = min(WARP, max(1, self.inner // self.vector))
            return _powers(max(1, most // 2), most) if self.inner <= 32 * WARP else [self.inner // 16]
        return _powers(self.inner // 16, max(min(self.inner, WARP), self.inner // 16))

    def _direct(self) -> Iterator[CudaSchedule]:
        """Threads load their own positions, so neighbours must lie along the axis that is dense in memory."""
        row_counts = (
            {min(self.dense, rows) for rows in (1, self.vector)} if self.dense > 1 else _powers(1, min(self.sharing, 4))
        )
        for threads, inner, rows in product(_powers(WARP, MAX_THREADS), self._lanes(), sorted(row_counts)):
            each = rows * max(1, self.inner // inner)
            least = 1 if each >= 16 else 2 if each > 1 else min(self.vector, self.length)
            for along, items in product(
                _powers(1, threads // inner),
                _powers(least, max(1, MOST_VALUES * (2 if self.lanes_inside else 1) // each)),
            ):
                across = threads // (along * inner)
                if along * items <= max(self.length, least) and self._suits(threads, along, across, rows, items):
                    yield CudaSchedule(threads, along, items, inner=inner, rows=rows)

    def _suits(self, threads: int, along: int, across: int, rows: int, items: int) -> bool:
        if across * rows > self.rows and threads > WARP:
            return False
        if threads < 128 and across > 1 and self.rows * threads // across >= 128 * self.device.multiprocessors * 8:
            return False
        if self.dense > 1:
            wanted = min(self.dense // rows, 8 if rows > 1 else WARP)
            return (
                threads <= 256
                and items * rows >= 4
                and items <= 32
                and wanted <= across
                and (along == 1 or across <= min(WARP, self.dense // rows))
            )
        if self.launch.inner:
            return (
                threads <= 256
                and items <= 16
                and (across * rows <= max(self.sharing, self.summed) or threads <= 128 and along * items == self.length)
            )
        coalesced = along >= min(8, self.length // items) and (along * items == self.length or along >= WARP)
        return coalesced and (across == 1 or threads <= (256 if self.launch.group else 128))

    def _staged(self) -> Iterator[CudaSchedule]:
        """For a serial sweep of rows that share operands, or that are not side by side in memory."""
        mixed = len({array.unit for array in self.arrays}) > 1
        if not (self.launch.inner or mixed or (self.launch.scans and self.dense == 1)):
            return
        plain = not self.launch.inner
        for threads, inner, rows, items in product(
            (64, 128, 256), self._lanes(), (1,) if plain else (1, 2), (4, 8, 16)
        ):
            each, across = items * rows * max(1, self.inner // inner), threads // inner
            if across < 4 or across * rows > self.rows or each > MOST_VALUES or (each < 16 and items < 16):
                continue
            for tile in (16, 32, 64):
                if items <= tile <= max(self.length, 16) and across * rows * tile <= 32 * threads:
                    yield CudaSchedule(threads, 1, items, inner=inner, rows=rows, staged=tile // items)

    def _ways(self, shape: CudaSchedule) -> Iterator[CudaSchedule]:
        """The ways to cover a row with tiles of this shape."""
        launch, tiles = self.launch, max(1, self.length // shape.tile)
        rows = shape.threads // (shape.along * shape.inner) * shape.rows
        blocks, full = max(1, self.rows // rows), self.device.multiprocessors * self.device.threads // shape.threads
        if tiles == 1 and not shape.staged:
            yield replace(shape, row="held")
            return
        several_passes, values = len(trips(launch)) > 1, shape.items * shape.rows
        whole_block = shape.along == shape.threads >= 128
        if tiles <= MAX_CLUSTER and self.device.clusters and whole_block and launch.folds and not launch.group:
            if values >= 16 and (several_passes or blocks < full):
                yield replace(shape, row="held", blocks=tiles)
        if values > 32 or (shape.threads > 512 and blocks >= self.device.multiprocessors):
            return
        if launch.folds or launch.inner:
            yield replace(shape, prefetch=True)
            if not shape.staged and values >= 16:
                yield shape
        if shape.threads > 256 or tiles == 1 or (shape.threads < 128 and rows < self.rows):
            return
        if not launch.folds and not shape.staged:
            yield replace(shape, row="split", blocks=tiles)
        elif blocks < full:
            for parts in sorted({min(tiles, doubled(full // blocks) * scale // 4) for scale in (1, 2, 8)} - {0, 1}):
                yield replace(shape, row="split", blocks=parts, prefetch=True)
            if can_chain(launch) and not shape.staged and shape.along >= 4 and values >= 8:
                yield replace(shape, row="chained")

    def _variants(self, schedule: CudaSchedule) -> Iterator[CudaSchedule]:
        """Float64 is dropped only where arithmetic may be the limit, and a group is made large enough to matter."""
        serial, precisions = schedule.along == 1, [True]
        if self.launch.inner:
            precisions = [serial and self.length // schedule.blocks > _PLAIN_SERIAL]
        elif self.has_gains and self.device.doubles < WARP and not serial:
            precisions = [True, False]
        rows = min(self.summed, schedule.threads // (schedule.along * schedule.inner) * schedule.rows)
        repeats = {max(1, min(span, self.summed) // rows) for span in (1, 8, 32, 128)}
        if not self.launch.group or schedule.blocks > 1 and schedule.row == "held":
            repeats = {1}
        for wide, count in product(precisions, sorted(repeats if not schedule.staged else {1, min(2, max(repeats))})):
            yield replace(schedule, wide=wide, repeats=count)
