"""Turns a launch and its schedule into kernels: the launch rewritten, checked and split, each with its tiling."""

from dataclasses import replace
from functools import lru_cache

from scanfold.dsl.ir import Fold, Input, Node, State, Store, digest, substitute
from scanfold.schedules import algebra, hazards, rewrites
from scanfold.schedules.cuda_schedules import CudaSchedule, row_axes, streams, tiling_of
from scanfold.schedules.cuda_staging import trips
from scanfold.schedules.cuda_tilings import WARP, Tiling, doubled
from scanfold.schedules.launches import Launch, Redo, Sizes, Split, volume, with_parts, workspace_array
from scanfold.schedules.splitting import split_sweep

_SMALL_BLOCK = 256  # The most threads of a kernel that only merges the states of parts.


def can_chain(launch: Launch) -> bool:
    return bool(launch.scans) and launch.group is None and len(trips(launch)) == 1


def steps_of(launch: Launch, sizes: Sizes, schedule: CudaSchedule) -> list[tuple[Launch, Tiling]]:
    return _steps_of(launch, tuple(sizes.items()), schedule)


@lru_cache(maxsize=1024)
def _steps_of(
    launch: Launch, items: tuple[tuple[str, int], ...], schedule: CudaSchedule
) -> list[tuple[Launch, Tiling]]:
    sizes = dict(items)
    if launch.group:
        extent = tiling_of(launch, sizes, schedule).layout[launch.group.axis].extent
        launch = replace(launch, group=replace(launch.group, span=extent * schedule.repeats))
    span = 0
    if schedule.row in ("split", "chained"):
        span = max(doubled(sizes[launch.sweep]) // schedule.blocks if schedule.row == "split" else 0, schedule.tile)
    apart = 1 if schedule.along == 1 else schedule.along * schedule.items
    launches = _launches(launch, schedule.row, span, None if span or schedule.blocks > 1 else apart, schedule.wide)
    known = with_parts(sizes, launches)
    return [(part, _tiling(part, launch, known, schedule)) for part in launches]


def _tiling(part: Launch, whole: Launch, sizes: Sizes, schedule: CudaSchedule) -> Tiling:
    most_summed = part.group.span // schedule.repeats if part.group else None
    if part.sweep != whole.sweep or not part.stores:
        return tiling_of(part, sizes, _plain(part, sizes, schedule), most_summed)
    tiling = tiling_of(part, sizes, schedule, most_summed)
    # Masks matter where there is little else to do for an element. A second copy of a scan costs many registers.
    long = doubled(part.length(sizes)) >= 4 * schedule.along * schedule.items
    tiling = replace(tiling, twice=long and (bool(part.inner) or not part.scans))
    if part.split and part.split.span == schedule.tile and not schedule.staged:
        tiling = replace(tiling, held=True, prefetch=False, twice=False)
    if part.split and schedule.row == "chained":
        bits = (doubled(sizes[part.split.part]) - 1).bit_length()
        levels = max(1, -(-bits // tiling.radix_bits(part.sweep)))
        tiling = replace(tiling, levels=levels, twice=bool(schedule.staged))
    return tiling


def _plain(launch: Launch, sizes: Sizes, main: CudaSchedule) -> CudaSchedule:
    """The kernels that merge parts, or only redo rows, are small, and need no choice."""
    inner, rows = main.inner if launch.inner else 1, doubled(volume(launch.parallel, sizes))
    threads, spread = max(_SMALL_BLOCK, inner), volume(dict(launch.inner), sizes) // inner
    items = max(1, 8 // doubled(spread))
    along = min(threads // inner, max(1, doubled(sizes[launch.sweep]) // items)) if launch.stores else 1
    lead = next(iter(streams(launch, sizes)), None)
    axes = row_axes(launch, sizes, lead)
    if lead and axes and lead.unit == axes[0]:
        along = min(along, max(1, threads // inner // min(8, doubled(sizes[axes[0]]))))
    threads = max(WARP, min(threads if launch.stores else WARP, along * inner * rows), inner)
    return CudaSchedule(threads, along, items, inner=inner, prefetch=True, wide=main.wide)


@lru_cache(maxsize=1024)
def _launches(launch: Launch, row: str, span: int, apart: int | None, wide: bool) -> tuple[Launch, ...]:
    """`apart` is the most elements whose product is formed apart from the carry; None for any number."""
    fast = launch
    if row in ("streamed", "split") and apart != 1 and len(trips(launch)) > 1:
        from scanfold.schedules.one_pass import one_pass

        fast = one_pass(launch)
    if apart != 1:
        fast = rewrites.field_by_field(rewrites.without_scan_leaders(hazards.checked(fast, launch, apart, wide)))
        # States keep their own precision in a workspace, so there they are widened as a whole.
        fast = rewrites.widen_where(
            fast, lambda fold: algebra.needs_wide_tree(fold.merge) or (row == "split" and wide and _has_gains(fold))
        )
    else:
        fast = hazards.checked(rewrites.with_serial_adjoints(fast), launch, 1)
    fast = rewrites.leader_first(fast) if row == "held" else fast
    return tuple(_chained(fast, span) if row == "chained" else split_sweep(fast, span) if span else [fast])


@lru_cache(maxsize=256)
def _has_gains(fold: Fold) -> bool:
    return bool(algebra.gains(fold.merge, range(len(fold.elements))))


def _chained(launch: Launch, span: int) -> list[Launch]:
    """A split launch whose scans go on from part to part, and then what finishes its reductions and redoes rows."""
    tag = digest(launch.writes)[:6]
    split, given = Split(launch.sweep, span, f"part.{tag}"), dict[Node, Node]()
    sweeping = [store for store in launch.stores if launch.sweep in store.array.axes]
    merging = [store for store in launch.stores if store not in sweeping]

    def spill(stores: list[Store], node: Node, by_part: bool) -> Node:
        axes = [axis for axis in (*launch.parallel, *dict(launch.inner)) if axis in node.axes]
        axes.insert(len(node.axes & {*launch.parallel}), split.part) if by_part else None
        stores.append(Store(workspace_array(f"workspace.{tag}.{len(sweeping) + len(merging)}", node.dtype, axes), node))
        return Input(stores[-1].array)

    for fold in launch.folds:
        finals = [state for state in fold.states("final") if state in launch.nodes]
        if fold in launch.scans:
            given |= {state: spill(sweeping, state, False) for state in finals}
            continue
        live, parts = fold.merge.closure(launch.used_fields(fold)), replace(fold, initial=fold.merge.identity)
        totals = [
            spill(sweeping, State(parts, field, "final"), True) if field in live else identity
            for field, identity in enumerate(fold.merge.identity)
        ]
        across = replace(fold, axis=split.part, elements=tuple(totals))
        given |= dict(zip(fold.states("final"), across.states("final"), strict=True))
    last = []
    if launch.redo:
        last.append(
            replace(launch, stores=(), redo=Redo(spill(merging, launch.redo.condition, False), launch.redo.stores))
        )
    merged = tuple(replace(store, value=substitute([store.value], given)[0]) for store in merging)
    first = Launch(launch.sweep, (*launch.parallel, split.part), launch.inner, tuple(sweeping), split)
    return [first, *([Launch(split.part, launch.parallel, launch.inner, merged)] if merged else []), *last]
