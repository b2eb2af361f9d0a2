"""The CPU's schedule space, and the launches that a schedule makes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import lru_cache

from scanfold.dsl import dtypes
from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.ir import Input, Map, rewrite
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.schedules import algebra, cpu_costs, cpu_rewrites, hazards, rewrites
from scanfold.schedules.cpu_chains import chained
from scanfold.schedules.cpu_loans import with_loan_by_parts
from scanfold.schedules.cpu_tiling import BAND, CpuSchedule, Tiling, has_chunks, has_short_columns
from scanfold.schedules.cpu_turns import turned_arrays
from scanfold.schedules.launches import Launch, Sizes, volume, with_parts
from scanfold.schedules.one_pass import one_pass
from scanfold.schedules.passes import passes
from scanfold.schedules.plan import bucket
from scanfold.schedules.splitting import split_sweep
from scanfold.schedules.steps import Estimate, Schedule, Step
from scanfold.schedules.targets import Target

__all__ = ["CpuSchedule", "adapt", "estimate", "expand", "space"]
_UNROLLS = (1, 2, 4, 8)
_RESIDENT_TILES = (*(2**k for k in range(2, 10)), *(4**k for k in range(5, 11)))  # Few, so that lengths share code.
_MOST_POSITIONS = 1 << 18  # In a block of several rows.
_BLOCKS = ((64, (1, 16, 64, 256)), (256, (1, 4, 16, 64)), (1024, (1, 2, 4, 8, 16)), (math.inf, (1, 4, 16)))  # By tile.
_JOINED_TILE, _JOINED_BLOCK = 32, 1024  # One pass over such short rows keeps nothing on chip.
_TURNED_BLOCKS = (32, 64, 128, 256, 1024)
_MOST_TURNED = 1 << 16  # Positions in such a block.
_ON_CHIP_LIMIT = 1 << 24  # The most positions in a block's tile.
_LEAST_CHAINED = 1 << 14  # The positions in a part that pay for taking turns.
_CHUNKED_SPAN = 16  # Float32 products have at most 8 gains there. The rest of the range is left to the state.
_BAND_COLUMNS = 1024  # The most for which a whole band stays in the second cache.
_CHANNELS_TILE = 2048  # The positions of a block that holds all its channels.
_MOST_WOVEN = 8  # More channels fill enough lanes by themselves.
_STREAMING_BYTES = 1 << 22


def _positions(launch: Launch, schedule: CpuSchedule) -> int:
    extents = dict(launch.inner) | {launch.sweep: schedule.tile} | {schedule.rows or "": schedule.block}
    return max(volume(axes & set(extents), extents) for axes in {node.axes for node in launch.nodes})


def _row_axes(launch: Launch, sizes: Sizes) -> list[str | None]:
    """A block pays along the axis that arrays are contiguous in, and along any that some operand is shared by."""
    if launch.group:
        return [launch.group.axis]
    axes = [axis for axis in launch.parallel if not (launch.split and axis == launch.split.part)]
    busy = [axis for axis in axes if sizes[axis] > 1]
    arrays = [array for array in (*launch.reads, *launch.writes) if launch.sweep in array.axes]
    useful = [axis for axis in busy if any(axis == array.unit or axis not in array.axes for array in arrays)]
    return list(dict.fromkeys([*useful[-3:], *(busy or axes)[-1:]])) or [None]


def _whole_tile(length: int) -> int:
    """Or 0, if none holds it."""
    return next((tile for tile in _RESIDENT_TILES if tile >= length), 0)


def _has_passes(launch: Launch) -> bool:
    return len(passes(launch)) > 1 or any(fold.merge.leader for fold in launch.folds)


def _shapes(launch: Launch, sizes: Sizes, target: Target) -> Iterator[CpuSchedule]:
    """Schedules with every choice made but for splitting and streaming."""
    register, length = target.vector_bytes // 4, sizes[launch.sweep]
    whole, several = _whole_tile(length), _has_passes(launch)
    # Only a resident sweep is known to be short, and going backward that decides what to fetch ahead.
    stays = length <= BAND and not launch.inner and any(fold.reverse for fold in launch.scans)

    def tiles(candidates: tuple[int, ...]) -> list[tuple[int, bool]]:
        shorter = [(tile, False) for tile in candidates if tile < length and not stays]
        return shorter + ([(whole, True)] if whole and (several or whole <= 4 * max(candidates)) else [])

    for rows in _row_axes(launch, sizes):
        count = bucket(sizes[rows]) if rows else 1
        for unroll in _UNROLLS:
            width = register * unroll
            for tile, resident in tiles((64, 256, 1024) if launch.inner else (1024, 4096, 16384)):
                blocks = (1, 4, 16) if launch.inner else next(found for most, found in _BLOCKS if tile <= most)
                larger = [_JOINED_BLOCK] * (tile <= _JOINED_TILE and not (several or launch.inner))
                for block in sorted({min(block, count) for block in (*blocks, *larger)}):
                    fits = block == 1 or tile * block <= _MOST_POSITIONS
                    lanes = [tile * block if resident and not launch.inner and not launch.group else tile]
                    if width <= max(register, *lanes, *(size for _, size in launch.inner)) and fits:
                        yield CpuSchedule(launch.sweep, rows, block, tile, unroll, resident)
            for axis, size in launch.inner:
                if width <= max(register, size):
                    for tile, resident in tiles((64, 256)):
                        yield CpuSchedule(axis, rows, min(4, count), tile, unroll, resident)
            if rows and count > 1 and width <= max(register, count):
                if whole and turned_arrays(launch, turning := CpuSchedule(rows, rows, count, whole, unroll, True)):
                    small = (block for block in _TURNED_BLOCKS if block * whole <= _MOST_TURNED)
                    fitting = {min(block, count) for block in small if unroll <= 2}
                    yield from (replace(turning, block=block) for block in sorted(fitting))
                    continue
                contiguous = any(array.unit == rows and launch.sweep in array.axes for array in launch.reads)
                wide = (256, 1024, 4096) if contiguous else (2 * width,)
                for block in sorted({min(block, count) for block in (width, *wide)}):
                    for tile, resident in tiles((4, 16, 64) if contiguous else (32, 64, 128, 256)):
                        if tile * block <= _MOST_POSITIONS:
                            yield CpuSchedule(rows, rows, block, tile, unroll, resident)


def _bands(sizes: Sizes, schedules: list[CpuSchedule]) -> Iterator[CpuSchedule]:
    """Parts of many columns, short enough to stay in the second cache while the next is fetched."""
    for own in schedules:
        if own.rows and own.lanes == own.rows and own.tile == BAND and not (own.resident or own.split):
            tile = BAND if own.block <= _BAND_COLUMNS else BAND // 2
            if own.block >= max(min(sizes[own.rows], _BAND_COLUMNS), BAND):
                yield replace(own, tile=tile, split=tile, resident=True)


def _of_few_channels(launch: Launch, sizes: Sizes, target: Target, channels: str) -> Iterator[CpuSchedule]:
    """Likewise for a launch that has them as its inner axis. Its blocks fit the first cache."""
    rows, length, size = _row_axes(launch, sizes)[0], sizes[launch.sweep], bucket(sizes[channels])
    count, whole = bucket(sizes[rows]) if rows else 1, _whole_tile(length)
    register = Tiling(launch, CpuSchedule(None), target).register_lanes
    choices = [(channels, unroll) for unroll in sorted({1, min(max(size // register, 1), _UNROLLS[-1])})]
    for axis, unrolls in ((launch.sweep, _UNROLLS), (rows, _UNROLLS[:-1])):
        choices += [(axis, u) for u in unrolls if axis and size <= _MOST_WOVEN and register * u <= sizes[axis]]
    for lanes, unroll in choices:
        least = register * unroll if lanes == rows else 1
        tile = _CHANNELS_TILE * (2 if lanes == channels else 1) // size // least
        stays = whole and (whole <= 2 * tile or (_has_passes(launch) and lanes != rows))
        for own, resident in [(whole, True)] * bool(stays) + [(tile, False)] * (tile < length and lanes != rows):
            block = min(max(_CHANNELS_TILE // size // own, least), count)
            yield CpuSchedule(lanes, rows, block, own, unroll, resident, channels=channels)


def space(launch: Launch, sizes: Sizes, target: Target) -> list[Schedule]:
    found = _variants(launch, sizes, _shapes(launch, sizes, target))
    if channels := launch.channels:
        holding = launch.holding(channels, sizes)
        own = _variants(holding, sizes, _of_few_channels(holding, sizes, target, channels))
        found += [schedule for schedule in own if not schedule.streaming or schedule.lanes == launch.sweep]
    return [*found] or [CpuSchedule(launch.sweep, _row_axes(launch, sizes)[0], tile=8)]


def _variants(launch: Launch, sizes: Sizes, shapes: Iterable[CpuSchedule]) -> list[CpuSchedule]:
    """Those that fit on chip, each also split and streaming where that might pay."""
    length, rows = sizes[launch.sweep], volume(launch.parallel, sizes)
    found = [schedule for schedule in shapes if _positions(launch, schedule) <= _ON_CHIP_LIMIT]
    several = _has_passes(launch)
    for schedule in [schedule for schedule in found if not schedule.resident]:
        few = rows < 4 * cpu_costs.CORES * schedule.block
        deep, by_parts = launch.inner and not schedule.channels, (launch.sweep, schedule.channels)
        if several and schedule.lanes in by_parts and (few or deep or length > _MOST_POSITIONS):
            found.append(replace(schedule, split=schedule.tile, resident=True))
        elif few and length >= 64 * schedule.tile:
            found.append(replace(schedule, split=max(schedule.tile, min(length // 16, 1 << 15))))
    if several and not (launch.inner or launch.group):
        found += [*_bands(sizes, found)]
    written = [array for array in launch.writes if launch.sweep in array.axes and array.role == "result"]
    if sum(cpu_costs.bytes_of(array, sizes) for array in written) >= _STREAMING_BYTES:
        able = [schedule for schedule in found if not (several and turned_arrays(launch, schedule))]
        found += [replace(schedule, streaming=True) for schedule in able]
    return found


def adapt(launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> Schedule:
    if not isinstance(schedule, CpuSchedule):
        raise ArgumentError(f"{schedule!r} is not a schedule for the CPU. Take one from `schedules` for this target")

    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise ArgumentError(f"{schedule!r} does not fit this kernel: {rule}")

    for name in (found.name for found in fields(schedule) if found.type is int):
        value = getattr(schedule, name)
        require(
            type(value) is int and value == bucket(value) and (value > 0 or name == "split"),
            f"`{name}` must be a power of two",
        )
    require(schedule.unroll in _UNROLLS, f"`unroll` must be one of {_UNROLLS}")
    if (named := schedule.channels) is not None:
        known = named in launch.parallel or str(named).startswith("_")
        require(known, f"`channels` must be one of {[None, *launch.parallel]}")
        channels = launch.channels  # Other arguments may have them elsewhere, or have too many.
        rows = named if channels and schedule.rows == channels else schedule.rows
        along = {schedule.rows: rows, named: channels or launch.sweep}.get(schedule.lanes, schedule.lanes)
        schedule = replace(schedule, lanes=along, rows=rows, channels=channels)
        launch = launch.holding(channels, sizes)
    allowed = [launch.group.axis] if launch.group else [None, *launch.parallel]
    if schedule.rows not in allowed and (schedule.rows is None or schedule.rows.startswith("_")):
        # Batch axes are numbered, and other arguments may have fewer.
        moved = _row_axes(launch, sizes)[0]
        schedule = replace(schedule, rows=moved, lanes=moved if schedule.lanes == schedule.rows else schedule.lanes)
    require(schedule.rows in allowed, f"`rows` must be one of {allowed}")
    lanes = [launch.sweep, schedule.rows, *(axis for axis, _ in launch.inner)]
    if schedule.lanes not in lanes and str(schedule.lanes).startswith("_"):
        schedule = replace(schedule, lanes=launch.sweep)
    require(schedule.lanes is None or schedule.lanes in lanes, f"`lanes` must be one of {lanes}")
    require(_positions(launch, schedule) <= _ON_CHIP_LIMIT, f"a block's tile may have {_ON_CHIP_LIMIT:,} positions")
    length = min(sizes[launch.sweep], schedule.split or sizes[launch.sweep])
    return replace(
        schedule, resident=schedule.resident and length <= schedule.tile, block=schedule.block if schedule.rows else 1
    )


def estimate(launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> Estimate:
    assert isinstance(schedule, CpuSchedule)
    launches = _launches(launch, sizes, schedule, target)
    known = with_parts(sizes, launches)
    tilings = [Tiling(part, _schedule_of(part, launch, known, schedule, target), target) for part in launches]
    return cpu_costs.estimate(launch, tilings, known)


def expand(launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> list[Step]:
    assert isinstance(schedule, CpuSchedule)
    launches = _launches(launch, sizes, schedule, target)
    known = with_parts(sizes, launches)
    return [Step(part, _schedule_of(part, launch, known, schedule, target)) for part in launches]


def _schedule_of(part: Launch, whole: Launch, sizes: Sizes, schedule: CpuSchedule, target: Target) -> CpuSchedule:
    """The launches that merge the parts of a split sweep are small, and need no choice."""
    if part.sweep == whole.sweep:
        return replace(schedule, split=0)
    across = schedule.lanes != whole.sweep
    lanes, block = schedule.lanes if across else part.sweep, schedule.block if across or part.linked else 1
    return CpuSchedule(schedule.channels or lanes, schedule.rows, block, 64, channels=schedule.channels)


def _launches(launch: Launch, sizes: Sizes, schedule: CpuSchedule, target: Target) -> tuple[Launch, ...]:
    launch = launch.holding(schedule.channels, sizes)
    if launch.group:
        others = volume(launch.parallel, sizes) // sizes[launch.group.axis]
        groups = bucket(-(-4 * cpu_costs.CORES // others))
        launch = replace(
            launch, group=replace(launch.group, span=max(sizes[launch.group.axis] // groups, schedule.block))
        )
    lanes = target.vector_bytes // 4 * schedule.unroll if schedule.lanes == launch.sweep else 1
    lanes = min(lanes, schedule.tile)
    if has_chunks(launch, schedule, target) and not any(n.dtype == "float64" and n.axes for n in launch.nodes):
        lanes = min(lanes, _CHUNKED_SPAN)
    narrow = schedule.tile if has_short_columns(launch, schedule) else 0
    if turned := turned_arrays(launch, schedule):
        launch, narrow = replace(launch, turned=turned), schedule.tile
    across = schedule.rows if schedule.split and schedule.lanes == schedule.rows else None
    launches = _rewritten(launch, lanes, schedule.split, max(sizes.values()) < 2**30, narrow, across)
    part = _positions(launch, replace(schedule, tile=schedule.split)) if schedule.split else 0
    if not schedule.streaming:
        return _lent(launches)
    return _chained(launches) if part >= _LEAST_CHAINED else launches


@lru_cache(maxsize=256)
def _lent(launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
    return tuple(with_loan_by_parts(launches))


@lru_cache(maxsize=256)
def _chained(launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
    return tuple(chained(launches))


@lru_cache(maxsize=256)
def _rewritten(
    launch: Launch, lanes: int, split: int, short: bool, narrow: int, across: str | None
) -> tuple[Launch, ...]:
    """`lanes` is how many elements of the sweep are merged apart from the carry. `short` is for axes below 2^30.

    `narrow` is as for `hazards.checked`. `across` is the parallel axis that a split sweep has across its lanes.
    """
    fast, reorders = launch, lanes > 1 or split > 0
    if split or (lanes > 1 and _derivation_pays(launch)):
        fast = one_pass(launch)
    if reorders:
        fast = rewrites.widen_where(fast, lambda fold: algebra.needs_wide_tree(fold.merge))
    else:
        fast = rewrites.with_serial_adjoints(fast)
    fast = cpu_rewrites.with_bounded_exps(fast, launch)
    fast = cpu_rewrites.with_narrow_positions(fast) if short else fast
    # The float64 states of parts have far more range than float32 data needs, but no more than float64 data.
    unbounded = split and any(
        isinstance(node, Input) and node.dtype == "float64" and node.axes for node in launch.nodes
    )
    fast = hazards.checked(
        fast, launch, None if unbounded else max(lanes, 2 if split else 1), narrow=narrow, split=split > 0
    )
    fast = fast if reorders or narrow else hazards.with_checked_sums(fast, launch)
    fast = _with_quicker_exps(fast) if split else fast  # The parts do not show where a maximum came from.
    parts = split_sweep(rewrites.without_scan_leaders(fast), split, wide=True, lanes=across) if split else [fast]
    return tuple(_cheapened(part, reorders) for part in parts)


def _derivation_pays(launch: Launch) -> bool:
    """A row on chip is read once either way, but derived sums get the quick maximum, and may need no division."""
    if len(passes(launch)) < 3:
        return False
    plain, derived = (rewrites.leader_first(form) for form in (launch, one_pass(launch)))
    return _operations(derived) <= _operations(plain)


def _operations(launch: Launch) -> int:
    maps = (node for node in launch.nodes if isinstance(node, Map) and launch.sweep in node.axes)
    return sum(PRIMITIVES[node.primitive].cost * dtypes.itemsize(node.dtype) for node in maps)


def _cheapened(launch: Launch, reorders: bool) -> Launch:
    launch = rewrites.leader_first(launch)
    launch = rewrites.field_by_field(launch) if reorders else launch
    return _with_quicker_exps(rewrites.with_quick_merges(launch, cpu_rewrites.quicker_exp))


def _with_quicker_exps(launch: Launch) -> Launch:
    return launch.with_roots(rewrite(launch.roots, cpu_rewrites.quicker_exp))
