"""The CPU's schedule, and what follows from one: stages, vector widths, buffer sizes and units of work."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Fold, Input, Map, const, is_map, plain_merge
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules.algebra import gains, is_plain, is_well_conditioned
from scanfold.schedules.cpu_chunks import CHUNKED_STRIP, CHUNKS, Chunks, chunks_of
from scanfold.schedules.cpu_pivots import SCALES, STRIP, STRIPS, Pivots, running_pivots
from scanfold.schedules.launches import Launch, volume
from scanfold.schedules.plan import bucket
from scanfold.schedules.stages import Buffer, Keep, Pipeline, Reduce, Scan, Stage, Staging, Transpose, Write, pipeline
from scanfold.schedules.steps import Schedule
from scanfold.schedules.targets import Target

CACHE_LINE = 64
_CAREFUL_TILE = 256
_STRIP_BYTES = 16384
_STREAMED_STRIP = 2
_MOST_PARTIALS = 256
_ALIGNED_READS = 1024  # The least tiles for which aligned vectors pay for a second ragged end.
_ALIGNED_WRITES = 4096
_OVERLAPPED_TILE = 64
_CROWDED_TILE = 16384
_HOST_OPERATIONS = 8
LEAST_SIDE = 4
_CHUNKED_TILE = 256
_FEW_REGISTERS = 16
_LEAST_STRIPS = 4
LONGEST_RUN = 176  # Of rows in one lane. Those of all lanes and arrays, and the next, should stay in the first cache.
_OUTLET = "outlet.elements"
BAND = 64  # The length of the parts that hold many columns in cache. Those of the most columns have half of it.
RUN = 64  # How many steps a float32 sum takes before it is added to its float64 total.


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    """
    lanes:      the axis that folds put across the vector lanes: the sweep, `rows`, or an inner axis.
    rows:       the parallel axis along which `block` rows are worked on together.
    tile:       how much of the sweep is on chip at a time.
    unroll:     how many registers make up one vector. It holds several rows, where they are resident and fit.
    resident:   whether the tile holds a whole row, so that it is read once and costly values are kept between passes.
    split:      if not 0, the sweep is cut into parts of this length, which threads share.
    streaming:  whether results are written past the cache.
    channels:   a short parallel axis that each block holds whole, as an inner axis. Its size is then compiled in.
    """

    lanes: str | None
    rows: str | None = None
    block: int = 1
    tile: int = 1024
    unroll: int = 1
    resident: bool = False
    split: int = 0
    streaming: bool = False
    channels: str | None = None

    @property
    def keeps_rows(self) -> bool:
        return self.resident


@dataclass(frozen=True)
class Partials:
    """A stage's reductions across the lanes leave a vector of `side` lanes for each position along `axis`.

    Squares of those are then reduced together, at a third of the shuffles that each would take alone.
    """

    axis: str
    side: int
    buffers: tuple[tuple[Reduce, dict[int, Buffer]], ...]

    @property
    def lane(self) -> str:
        return f"lanes.{self.side}"


@dataclass(frozen=True)
class Overlap:
    """A block's last stage waits for the next block, and runs in the loop of that one's busiest stage, `host`.

    Results then go out to memory while there is arithmetic to do. It reads copies of the small buffers `saved`.
    """

    late: Stage
    host: Stage
    saved: tuple[Buffer, ...]


def _is_deep(launch: Launch, schedule: CpuSchedule) -> bool:
    """Whether the program itself has inner axes."""
    return bool(launch.inner) and not schedule.channels


def has_chunks(launch: Launch, schedule: CpuSchedule, target: Target) -> bool:
    """Whether only the totals of `unroll` consecutive positions cross the lanes. With masks, that is cheap for all."""
    wide = schedule.lanes == launch.sweep and schedule.unroll >= LEAST_SIDE and schedule.tile >= _CHUNKED_TILE
    return wide and not _is_deep(launch, schedule) and not target.masks_are_free


def has_short_columns(launch: Launch, schedule: CpuSchedule) -> bool:
    """Whether sums of rows across the lanes are a single run, which needs no wide total."""
    short = schedule.resident and schedule.lanes == schedule.rows is not None and schedule.tile <= RUN
    plain = short and not (launch.scans or _is_deep(launch, schedule) or launch.group or launch.split or schedule.split)
    merges = ((fold.merge, launch.used_fields(fold)) for fold in launch.folds)
    return plain and all(is_well_conditioned(m, used) and (m.leader or not gains(m, used)) for m, used in merges)


_pipeline = lru_cache(maxsize=256)(pipeline)


@dataclass(frozen=True, eq=False)
class Tiling:
    launch: Launch
    schedule: CpuSchedule
    target: Target

    @cached_property
    def pipeline(self) -> Pipeline:
        schedule = self.schedule
        short = self.rows_a_vector > 1 or bool(self.turned) or has_short_columns(self.launch, schedule)
        lends = bool(schedule.lanes) and not (schedule.resident or schedule.streaming or self.launch.split)
        lends, deep = lends and not self.woven, _is_deep(self.launch, schedule)
        staging = Staging(schedule.rows, schedule.lanes, schedule.resident, short, lends, deep, self.woven)
        return _pipeline(self.launch, staging)

    @cached_property
    def woven(self) -> frozenset[Array]:
        """The arrays whose channels lie between the positions of the lanes' axis. They are copied to and from chip."""
        launch, lanes, channels = self.launch, self.schedule.lanes, self.schedule.channels
        ends = (lanes, channels), (lanes, launch.sweep, channels)

        def is_woven(array: Array) -> bool:
            on_chip = tuple(axis for axis in array.axes if axis in self.extents)
            plain = dtypes.kind(array.dtype) != "complex" and not (array in launch.writes and launch.repeats(array))
            return plain and array.unit == channels and any(on_chip[-len(end) :] == end for end in ends)

        return frozenset(filter(is_woven, (*launch.reads, *launch.writes) if channels else ()))

    def weaves(self, stage: Stage) -> bool:
        return not self.woven.isdisjoint(stage.arrays)

    @cached_property
    def _plain_rows(self) -> bool:
        launch, along = self.launch, self.schedule.lanes == self.launch.sweep
        return along and self.schedule.resident and not (launch.inner or launch.group or launch.split)

    @cached_property
    def rows_a_vector(self) -> int:
        schedule = self.schedule
        fitting = self.register_lanes * schedule.unroll // schedule.tile
        return min(max(fitting, 1), schedule.block) if self._plain_rows and schedule.tile >= LEAST_SIDE else 1

    def has_whole_rows(self, stage: Stage) -> bool:
        """Whether a stage goes along each row of the block from end to end, and has no other axis."""
        along = stage.lane == stage.serial == self.launch.sweep
        return self._plain_rows and along and self.schedule.rows in stage.domain

    def pack(self, stage: Stage) -> int:
        """How many rows each vector of a stage holds."""
        return self.rows_a_vector if self.has_whole_rows(stage) else 1

    def careful(self) -> "Tiling":
        """How a row is redone: by itself, with no vectors."""
        alone = CpuSchedule(None, self.schedule.rows, tile=_CAREFUL_TILE, channels=self.schedule.channels)
        return Tiling(self.launch.careful(), alone, self.target)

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
                    multiples[buffer.axes[-1]] = max(multiples[buffer.axes[-1]], self.side(nest))
            elif nest.lane:
                multiples[nest.lane] = max(multiples[nest.lane], self.width(nest))
        for found in self.partials.values():
            multiples[found.axis] = max(multiples[found.axis], found.side)
        rounded = {axis: -(-extent // multiples[axis]) * multiples[axis] for axis, extent in self.extents.items()}
        if self.pivots:
            rounded[STRIPS] = self.schedule.tile // STRIP
            rounded[SCALES] = (rounded[STRIPS] + 1) * self.width(self.pivots.summing)
        lanes = max(self.register_lanes * self.schedule.unroll, LEAST_SIDE)
        rounded[_OUTLET] = 2 * lanes * max(self.schedule.tile, LONGEST_RUN)
        return rounded | {CHUNKS: CHUNKED_STRIP} | {found.lane: found.side for found in self.partials.values()}

    @cached_property
    def buffers(self) -> list[Buffer]:
        partials = [fields for found in self.partials.values() for _, fields in found.buffers]
        partials += [fields for found in self.chunks.values() for fields in (found.halves, found.totals, found.ends)]
        by_strip = (self.pivots.tops, self.pivots.scales) if self.pivots else ()
        by_field = (buffer for fields in partials for buffer in fields.values())
        return [*self.pipeline.buffers, *by_field, *by_strip, *self.outlets.values(), *self.subtotals.values()]

    @cached_property
    def pivots(self) -> Pivots | None:
        """For long rows, but not where exps of half-precision data are kept: scaling them costs more than it saves."""
        launch, long = self.launch, self.schedule.resident and self.schedule.tile >= _CROWDED_TILE
        if not long or launch.inner or launch.group or launch.split:
            return None
        found = running_pivots(self.pipeline, launch.sweep)
        return None if found and found.weights and any(a.dtype in dtypes.HALVES for a in launch.reads) else found

    @cached_property
    def partials(self) -> dict[Stage, Partials]:
        found = {}
        for stage in (nest for nest in self.pipeline.nests if isinstance(nest, Stage) and nest.lane):
            along, width = stage.lane == stage.serial, self.width(stage)
            axis = next(reversed(self.outer(stage)), None) if along else stage.serial
            if self.pack(stage) > 1 or self.turns(stage):
                continue
            if axis is None or self.strip(stage) or self.extents[stage.lane or ""] > width * (RUN if along else 1):
                continue
            side = min(width, self.register_lanes, bucket(self.extents[axis]))
            jobs = [
                job
                for job in stage.jobs
                if isinstance(job, Reduce)
                and job.fold.axis == stage.lane
                and all(buffer.axes[-1] == axis for buffer in job.carry.values())
            ]
            if jobs and side >= 4 and self.extents[axis] <= _MOST_PARTIALS:
                axes = axis, f"lanes.{side}"
                fields = ({f: Buffer(job.fold.merge.identity[f].dtype, axes) for f in job.carry} for job in jobs)
                found[stage] = Partials(axis, side, tuple(zip(jobs, fields, strict=True)))
        return found

    @cached_property
    def subtotals(self) -> dict[Buffer, Buffer]:
        """For wide totals that each of many strips adds to: a narrow one, which is added to them once a tile."""
        found, sweep, tile = dict[Buffer, Buffer](), self.launch.sweep, self.schedule.tile
        for stage in (nest for nest in self.pipeline.nests if isinstance(nest, Stage) and nest.serial == sweep):
            if (strip := self.strip(stage)) and _LEAST_STRIPS * strip <= tile <= RUN:
                sums = (job for job in stage.jobs if isinstance(job, Reduce) and is_plain(job.fold.merge, "add"))
                narrow = (job for job in sums if job.carry[0].dtype != job.elements[0].dtype)
                found |= {job.carry[0]: Buffer(job.elements[0].dtype, job.carry[0].axes) for job in narrow}
        return found

    @cached_property
    def overlap(self) -> Overlap | None:
        launch, nests = self.launch, self.pipeline.nests
        stages = [nest for nest in nests if isinstance(nest, Stage) and launch.sweep in nest.domain]
        if (
            not (self.schedule.resident and stages and self._can_wait(late := stages.pop()))
            or launch.split
            or launch.group
        ):
            return None
        alike = (s for s in stages if (s.domain, s.lane, s.serial) == (late.domain, late.lane, late.serial))
        host = max((stage for stage in alike if self._can_host(stage)), key=operations, default=None)
        if host is None:
            return None
        # What the host keeps is read just before it is overwritten, and what a later stage keeps is still there.
        later = (stage for stage in stages[stages.index(host) :] if stage.domain == late.domain)
        intact = {job.buffer for stage in later for job in stage.jobs if isinstance(job, Keep)}
        saved = tuple(dict.fromkeys(buffer for buffer in late.sources.values() if buffer not in intact))
        return None if any(launch.sweep in buffer.axes for buffer in saved) else Overlap(late, host, saved)

    @cached_property
    def turned(self) -> frozenset[Array]:
        return frozenset(self.launch.turned)

    @cached_property
    def outlets(self) -> dict[Array, Buffer]:
        """Room for two groups of runs of rows, on their way past the cache."""
        results = (array for array in self.launch.turned if array.role == "result" and self.schedule.streaming)
        return {array: Buffer(array.dtype, (_OUTLET,)) for array in results}

    def turns(self, stage: Stage) -> bool:
        return not self.turned.isdisjoint(stage.arrays)

    def piece(self, stage: Stage) -> int:
        """How many positions of each row a stage turns at a time."""
        return max(min(self.register_lanes // 2, self.width(stage), self.schedule.tile), LEAST_SIDE)

    def in_chunks(self, stage: Stage) -> bool:
        return stage.scans_across_lanes and has_chunks(self.launch, self.schedule, self.target)

    @cached_property
    def chunks(self) -> dict[Fold, Chunks]:
        stages = (nest for nest in self.pipeline.nests if isinstance(nest, Stage) and self.in_chunks(nest))
        return {job.fold: chunks_of(job) for stage in stages for job in stage.jobs if isinstance(job, Scan)}

    def kept_width(self, stage: Stage) -> int:
        """How many lanes the states of a stage's reductions have: one register's, where the rest of it needs more."""
        busy = self.target.vector_registers <= _FEW_REGISTERS and operations(stage) >= _HOST_OPERATIONS
        narrow = self.in_chunks(stage) or (busy and self.pack(stage) == 1 and stage.lane == self.launch.sweep)
        return self.last_width(stage) if narrow else self.width(stage)

    def runs_alone(self, stage: Stage) -> bool:
        return stage not in (self.overlap and self.overlap.late, self.pivots and self.pivots.lead)

    def _can_wait(self, stage: Stage) -> bool:
        writes = all(isinstance(job, Write) and job.store.array.unit == stage.lane for job in stage.jobs)
        short = (
            writes and self.has_whole_rows(stage) and self.pack(stage) == 1 and self.schedule.tile >= _OVERLAPPED_TILE
        )
        return short or self.aligns(stage) is not None

    def _can_host(self, stage: Stage) -> bool:
        """It needs the plain forward loop, and arithmetic to hide stores behind."""
        leads = self.pivots and stage is self.pivots.lead
        return operations(stage) >= _HOST_OPERATIONS and not (stage.reverse or self.aligns(stage) or leads)

    def only_counts(self, stage: Stage) -> bool:
        """A sum of ones needs no loop."""
        counting = plain_merge("add", "float64").results, (const(1, "float64"),)
        return stage.domain == {self.launch.sweep} and all(
            isinstance(job, Reduce) and (job.fold.merge.results, job.fold.elements) == counting for job in stage.jobs
        )

    def aligns(self, stage: Stage) -> Array | None:
        """The array to whose alignment a long stage that only writes may shift its vectors."""
        arrays = [job.store.array for job in stage.jobs if isinstance(job, Write)]
        writes = len(arrays) == len(stage.jobs) > 0 and self.schedule.tile >= _ALIGNED_WRITES
        return arrays[0] if writes and self._goes_along(stage, arrays[0]) else None

    def aligned_input(self, stage: Stage) -> Array | None:
        """Likewise for a stage that only finds an input's quick maximum or minimum, in whatever order."""
        match stage.jobs:
            case [Reduce(Fold(merge, self.launch.sweep, (Input(array, None),)))] if not stage.sources:
                quick = is_map(merge.results[0], "fmax", "fmin") and self.schedule.tile >= _ALIGNED_READS
                return array if quick and self._goes_along(stage, array) else None
        return None

    def _goes_along(self, stage: Stage, array: Array) -> bool:
        return stage.lane == stage.serial == self.launch.sweep == array.unit

    def outer(self, stage: Stage) -> list[str]:
        """The loops around a stage's lanes and its serial axis."""
        return [axis for axis in self.extents if axis in stage.domain - {stage.lane, stage.serial}]

    def side(self, copy: Transpose) -> int:
        """Of the squares that a transpose turns in registers."""
        shorter = min(self.extents[buffer.axes[-1]] for buffer in (copy.source, copy.target))
        return max(
            LEAST_SIDE, min(self.target.vector_bytes // max(dtypes.itemsize(copy.source.dtype), 4), bucket(shorter))
        )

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
        unroll = self.schedule.unroll if self.launch.sweep in stage.domain and not self.weaves(stage) else 1
        least = LEAST_SIDE if self.turned else 1
        return min(max(self.register_lanes * unroll, least), bucket(self.extents[stage.lane]))

    def last_width(self, stage: Stage) -> int:
        """Of the last vectors along the lanes: in the plainest stages one register, so that few lanes stay empty."""
        along = stage.lane == stage.serial == self.launch.sweep
        across = stage.lane == self.schedule.rows and not (self.launch.inner or self.launch.group or self.turned)
        return min(self.width(stage), self.register_lanes) if along or across else self.width(stage)

    def needs_masks(self, stage: Stage) -> bool:
        """Whether lanes past the end would matter. In buffers they do not."""
        loads = any(isinstance(node, Input) and stage.lane in node.axes for node in stage.nodes)
        folds = any(isinstance(job, Scan | Reduce) and job.fold.axis == stage.lane for job in stage.jobs)
        hosts = self.overlap is not None and stage is self.overlap.host
        return loads or folds or hosts or any(isinstance(job, Write) for job in stage.jobs)

    def strip(self, stage: Stage) -> int | None:
        """How much of the sweep a stage takes at a time, if less than the tile.

        Where arrays lie across the sweep, a few positions at a time keep to memory order, and to the first cache.
        """
        sweep = self.launch.sweep
        across = [array for array in stage.arrays if sweep in array.axes and array.unit == stage.lane != sweep]
        if (
            not across
            or self.turned
            or self.schedule.channels
            or stage.lane is None
            or volume(stage.domain - {sweep}, self.extents) <= self.width(stage)
        ):
            return None
        row = sum(
            volume({*array.axes} & self.extents.keys() - {sweep}, self.extents) * dtypes.itemsize(array.dtype)
            for array in across
        )
        written = any(array.role == "result" for array in across)  # Interleaved rows would be written in part lines.
        widens = self.schedule.tile > RUN and any(isinstance(job, Reduce) for job in stage.jobs)  # After each strip.
        # Long rows are often a page apart, and then a set of the first cache holds only a few.
        strip = _STRIP_BYTES // bucket(row) if row < 16 * CACHE_LINE else 1 + widens if written else 4
        if written and self.schedule.streaming:  # A processor gathers only a few lines of such stores at a time.
            strip = min(strip, _STREAMED_STRIP)
        return strip if strip < self.schedule.tile else None

    def streams(self, array: Array) -> bool:
        along = self.launch.sweep in array.axes and array not in self.turned
        return self.schedule.streaming and array.role == "result" and along


def operations(stage: Stage) -> int:
    return sum(PRIMITIVES[node.primitive].cost for node in stage.nodes if isinstance(node, Map))
