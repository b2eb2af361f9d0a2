"""The CPU's schedule, and what follows from one: stages, vector widths, buffer sizes and units of work."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input, Map
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.launches import Launch, volume
from scanfold.schedules.plan import bucket
from scanfold.schedules.stages import Pipeline, Reduce, Scan, Stage, Sweep, Transpose, Write, pipeline
from scanfold.schedules.steps import Schedule
from scanfold.schedules.targets import Target

TRANSPOSE_SIDE = 8
CACHE_LINE = 64
_CAREFUL_TILE = 256
_STRIP_BYTES = 16384
_STREAM_AHEAD = 2048  # Bytes.


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    """
    lanes:      the axis that folds put across the vector lanes: the sweep, `rows`, or an inner axis.
    rows:       the parallel axis along which `block` rows are worked on together.
    tile:       how much of the sweep is on chip at a time.
    unroll:     how many registers make up one vector.
    resident:   whether the tile holds a whole row, so that it is read once and costly values are kept between passes.
    split:      if not 0, the sweep is cut into parts of this length, which threads share.
    streaming:  whether results are written past the cache.
    """

    lanes: str | None
    rows: str | None = None
    block: int = 1
    tile: int = 1024
    unroll: int = 1
    resident: bool = False
    split: int = 0
    streaming: bool = False


@dataclass(frozen=True)
class Prefetch:
    """At each step, asks for `lines` cache lines of an array, `distance` positions ahead along `axis`."""

    array: Array
    axis: str
    distance: int
    lines: int


_pipeline = lru_cache(maxsize=256)(pipeline)


@dataclass(frozen=True, eq=False)
class Tiling:
    launch: Launch
    schedule: CpuSchedule
    target: Target

    @cached_property
    def pipeline(self) -> Pipeline:
        return _pipeline(self.launch, self.schedule.rows, self.schedule.lanes, self.schedule.resident)

    def careful(self) -> "Tiling":
        """How a row is redone: by itself, with no vectors."""
        return Tiling(self.launch.careful(), CpuSchedule(None, self.schedule.rows, tile=_CAREFUL_TILE), self.target)

    @cached_property
    def extents(self) -> dict[str, int]:
        """The most of each axis that is on chip, outermost loop first."""
        rows = {self.schedule.rows: self.schedule.block} if self.schedule.rows else {}
        return rows | dict(self.launch.inner) | {self.launch.sweep: self.schedule.tile}

    @cached_property
    def capacity(self) -> dict[str, int]:
        """`extents`, rounded up so that buffers hold whole vectors."""
        multiples = dict.fromkeys(self.extents, 1)
        for nest in self.pipeline.nests:
            if isinstance(nest, Transpose):
                for buffer in (nest.source, nest.target):
                    multiples[buffer.axes[-1]] = max(multiples[buffer.axes[-1]], TRANSPOSE_SIDE)
            elif nest.lane:
                multiples[nest.lane] = max(multiples[nest.lane], self.width(nest))
        return {axis: -(-extent // multiples[axis]) * multiples[axis] for axis, extent in self.extents.items()}

    @cached_property
    def units(self) -> tuple[tuple[str, int], ...]:
        """Each parallel axis, and how many of its positions one unit of work takes."""
        span = self.launch.group.span if self.launch.group else self.schedule.block
        return tuple((axis, span if axis == self.schedule.rows else 1) for axis in self.launch.parallel)

    @cached_property
    def register_lanes(self) -> int:
        """Registers are sized for the narrowest float that is computed with."""
        sizes = [dtypes.itemsize(node.dtype) for node in self.launch.nodes if node.axes and node.dtype[:5] == "float"]
        return self.target.vector_bytes // min(sizes, default=4)

    def width(self, stage: Stage) -> int:
        if stage.lane is None:
            return 1
        unroll = self.schedule.unroll if self.launch.sweep in stage.domain else 1
        return min(self.register_lanes * unroll, bucket(self.extents[stage.lane]))

    def needs_masks(self, stage: Stage) -> bool:
        """Whether lanes past the end would matter. In buffers they do not."""
        loads = any(isinstance(node, Input) and stage.lane in node.axes for node in stage.nodes)
        folds = any(isinstance(job, Scan | Reduce) and job.fold.axis == stage.lane for job in stage.jobs)
        return loads or folds or any(isinstance(job, Write) for job in stage.jobs)

    def strip(self, stage: Stage) -> int | None:
        """How much of the sweep a stage takes at a time, if less than the tile.

        Where arrays lie across the sweep, a few positions at a time keep to memory order, and to the first cache.
        """
        sweep = self.launch.sweep
        arrays = [node.array for node in stage.nodes if isinstance(node, Input)]
        arrays += [job.store.array for job in stage.jobs if isinstance(job, Write)]
        across = [array for array in arrays if sweep in array.axes and array.unit == stage.lane != sweep]
        if not across or stage.lane is None or volume(stage.domain - {sweep}, self.extents) <= self.width(stage):
            return None
        row = sum(
            volume({*array.axes} & self.extents.keys() - {sweep}, self.extents) * dtypes.itemsize(array.dtype)
            for array in across
        )
        written = any(array.role == "result" for array in across)  # Interleaved rows would be written in part lines.
        strip = 1 if written and row >= 16 * CACHE_LINE else max(_STRIP_BYTES // bucket(row), 4)
        return strip if strip < self.schedule.tile else None

    def streams(self, array: Array) -> bool:
        return self.schedule.streaming and array.role == "result" and self.launch.sweep in array.axes

    @cached_property
    def prefetches(self) -> dict[Stage, list[Prefetch]]:
        """The next tile or block of each input is fetched by the busiest stage that walks it in memory order.

        Memory then works while that stage computes, instead of idling until the stage that reads the input.
        """
        launch, schedule, found = self.launch, self.schedule, dict[Stage, list[Prefetch]]()
        fetched: set[Array] = set()
        for sweep in (item for item in self.pipeline.items if isinstance(item, Sweep) and schedule.lanes):
            stages = [nest for nest in sweep.body if isinstance(nest, Stage)]
            if schedule.resident:
                stages = [nest for nest in self.pipeline.nests if isinstance(nest, Stage)]
            arrays = (node.array for stage in stages for node in stage.nodes if isinstance(node, Input))
            for array in dict.fromkeys(
                array for array in arrays if launch.sweep in array.axes and array not in fetched
            ):
                chip = self.extents.keys() & array.axes
                walkers = [stage for stage in stages if stage.lane == array.unit and chip <= stage.domain]
                axis, distance = launch.sweep, -schedule.tile if sweep.reverse else schedule.tile
                if schedule.resident:
                    axis, distance = (
                        (launch.sweep, launch.split.span) if launch.split else (self.units or [("", 0)])[-1]
                    )
                    distance = schedule.block if axis == schedule.rows else distance
                    fetched.add(array)
                if walkers and axis in array.axes:
                    stage = max(walkers, key=lambda stage: (len(stage.domain), operations(stage)))
                    if axis == launch.sweep == stage.lane and len(stages) == 1:
                        distance = _STREAM_AHEAD // dtypes.itemsize(array.dtype) * (-1 if sweep.reverse else 1)
                    elif axis == launch.sweep and stage.reverse is not None and (strip := self.strip(stage)):
                        distance = max(strip, 2) * (-1 if stage.reverse else 1)
                    lines = -(-self.width(stage) * dtypes.itemsize(array.dtype) // CACHE_LINE)
                    found.setdefault(stage, []).append(Prefetch(array, axis, distance, lines))
        return found


def operations(stage: Stage) -> int:
    return sum(PRIMITIVES[node.primitive].cost for node in stage.nodes if isinstance(node, Map))
