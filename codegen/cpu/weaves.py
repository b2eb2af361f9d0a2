"""Copies between an array that has a few channels side by side, and a buffer that has another axis across its lanes.

Copying twice does no harm, so a ragged end is a whole vector that overlaps the one before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.places import Point
from scanfold.dsl import dtypes
from scanfold.schedules.cpu_tiling import CACHE_LINE, LEAST_SIDE
from scanfold.schedules.stages import Keep, Stage, Sweep

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests

_AHEAD = 8192  # Bytes.


def weave(nests: Nests, stage: Stage, by_lanes: Callable[[], None]) -> None:
    """`by_lanes` is for arrays with gaps, and for less than a vector."""
    weaver, machine = _Weaver(nests, stage), nests.arithmetic.builder
    if weaver.deep and weaver.width < LEAST_SIDE:
        by_lanes()
        return
    with machine.when(weaver.fits()), nests.loops(weaver.outer) as at:
        weaver.run(at)
    with machine.otherwise():
        by_lanes()


class _Weaver:
    """Each lane has a run of the array: its channels, or with `deep` those of each position of the sweep."""

    def __init__(self, nests: Nests, stage: Stage) -> None:
        tiling, (self.array,), (job,) = nests.tiling, stage.arrays, stage.jobs
        self.nests, self.machine, self.reads = nests, nests.arithmetic.builder, isinstance(job, Keep)
        self.buffer = job.buffer if isinstance(job, Keep) else next(iter(stage.sources.values()))
        self.lane, self.width, self.sweep = stage.lane or "", tiling.width(stage), tiling.launch.sweep
        self.streams = tiling.streams(self.array)
        sweeps = (item for item in tiling.pipeline.items if isinstance(item, Sweep) and stage in item.body)
        self.backward = not tiling.schedule.resident and any(sweep.reverse for sweep in sweeps)
        ((self.channel, self.channels),) = tiling.launch.inner
        later = self.array.axes[self.array.axes.index(self.lane) + 1 :]
        self.deep = self.sweep in later
        self.outer = [axis for axis in self.buffer.axes[:-1] if axis not in later]

    def fits(self) -> Value:
        extent, step = self.nests.extent, self.nests.arrays.stride(self.array, self.sweep if self.deep else self.lane)
        fits = step.equals(self.channels) & (extent[self.lane] >= self.width)
        if self.deep:
            return fits & (extent[self.sweep] * self.channels >= LEAST_SIDE)
        return fits

    def run(self, at: dict[str, Value]) -> None:
        with self._overlapping(self.nests.extent[self.lane], self.width) as first:
            if self.deep:
                with self._overlapping((self.nests.extent[self.sweep] * self.channels).held(), LEAST_SIDE) as start:
                    self._turn(at | {self.lane: first}, start)
            else:
                self._shuffle(at | {self.lane: first})

    @contextmanager
    def _overlapping(self, length: Value, step: int) -> Iterator[Value]:
        with self.machine.loop(((length + (step - 1)) // step).held()) as number:
            yield (number * step).min(length - step).held("start")

    def _kept(self, at: dict[str, Value], channel: Value | int) -> Point:
        """In the buffer. Channels past the last are those of the next positions, as they are in the array."""
        place = {self.channel: self.machine.operand(channel)}
        if self.deep and self.nests.scratch.capacity[self.channel] > self.channels:
            place = {
                self.sweep: place[self.channel] // self.channels,
                self.channel: place[self.channel] % self.channels,
            }
        return Point(at | place, self.lane, self.width)

    def _fetch(self, point: Point, count: int) -> None:
        """Asks for so many elements, about a block ahead of a point."""
        if not self.streams:
            start = self.nests.arrays.address(self.array, point).held() + (-_AHEAD if self.backward else _AHEAD)
            for line in range(0, count * dtypes.itemsize(self.array.dtype), CACHE_LINE):
                self.machine.prefetch(start + line)

    def _shuffle(self, at: dict[str, Value]) -> None:
        """The runs of all lanes make a few whole vectors."""
        machine, arrays, scratch, width, count = (
            self.machine,
            self.nests.arrays,
            self.nests.scratch,
            self.width,
            self.channels,
        )
        places = [Point(at | {self.channel: machine.operand(k * width)}, self.channel, width) for k in range(count)]
        self._fetch(places[0], count * width)
        if self.reads:
            loaded = [arrays.load(self.array, None, place) for place in places]
            for k in range(count):
                scratch.store(self.buffer, self._kept(at, k), machine.shuffle(loaded, range(k, count * width, count)))
            return
        kept = [scratch.load(self.buffer, self._kept(at, k)) for k in range(count)]
        for k, place in enumerate(places):
            picks = [at % count * width + at // count for at in range(k * width, (k + 1) * width)]
            arrays.joined().store(self.array, {None: machine.shuffle(kept, picks)}, place, self.streams)

    def _turn(self, at: dict[str, Value], start: Value) -> None:
        """A piece of each lane's run."""
        machine, arrays, scratch = self.machine, self.nests.arrays, self.nests.scratch
        lanes = ({self.lane: at[self.lane] + lane, self.channel: start} for lane in range(self.width))
        places = [Point(at | own, self.channel, LEAST_SIDE) for own in lanes]
        kept = [self._kept(at, start + k) for k in range(LEAST_SIDE)]
        self._fetch(Point(at | {self.channel: start * self.width}), LEAST_SIDE * self.width)
        if self.reads:
            columns = machine.columns([arrays.load(self.array, None, place) for place in places])
            for place, column in zip(kept, columns, strict=True):
                scratch.store(self.buffer, place, column)
            return
        pieces = machine.pieces([scratch.load(self.buffer, place) for place in kept], self.width)
        for place, piece in zip(places, pieces, strict=True):
            arrays.store(self.array, {None: piece}, place)
