"""The CUDA back end's schedules: which are legal, what each is expected to cost, and the kernels that it comes to."""

from collections.abc import Sequence
from dataclasses import replace

from scanfold.dsl.errors import ArgumentError
from scanfold.schedules import cuda_costs, cuda_steps
from scanfold.schedules.cuda_devices import MAX_CLUSTER, MAX_THREADS, Device, device_of, most_registers
from scanfold.schedules.cuda_schedules import CudaSchedule
from scanfold.schedules.cuda_space import Space
from scanfold.schedules.cuda_tilings import WARP, doubled
from scanfold.schedules.launches import Launch, Sizes
from scanfold.schedules.steps import Estimate, Schedule, Step
from scanfold.schedules.targets import Target

__all__ = ["CudaSchedule", "adapt", "estimate", "expand", "space"]

_MOST = {"threads": MAX_THREADS, "along": MAX_THREADS, "inner": MAX_THREADS, "items": 128, "rows": 16}
_MOST |= {"staged": 64, "repeats": 1024, "blocks": 1 << 30}
_MOST_UNROLLED = 512  # The values of one node that a thread may have, however many of them spill.
_STREAMED_ITEMS = 16
_MOST_HELD = 230  # The model counts too few registers for the largest held rows.


def space(launch: Launch, sizes: Sizes, target: Target) -> list[Schedule]:
    """A schedule that is expected to spill registers is left out, unless all are."""
    device = device_of(target)
    plainest, *others = dict.fromkeys(Space(launch, sizes, device))
    spills = {
        found: _spills(launch, sizes, found, device) for found in others if not _excess(launch, sizes, found, device)
    }
    lean = not all(spills.values())
    return [plainest, *(schedule for schedule in spills if not spills[schedule] or not lean)]


def adapt(launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> Schedule:
    if not isinstance(schedule, CudaSchedule):
        raise ArgumentError(f"{schedule!r} is not a schedule for {target}. Take one from `k.schedules(...)`")
    device = device_of(target)
    problem = _mistake(schedule, device)
    nearest = schedule if problem else _nearest(launch, sizes, schedule)
    if problem := problem or _excess(launch, sizes, nearest, device):
        raise ArgumentError(f"{schedule!r} cannot run on {target}: {problem}. Take one from `k.schedules(...)`")
    return nearest


def estimate(
    launch: Launch, sizes: Sizes, schedule: Schedule, target: Target, registers: Sequence[tuple[int, int]] | None = None
) -> Estimate:
    """`registers` is the compiler's count of registers and of spilled bytes, for each step."""
    assert isinstance(schedule, CudaSchedule)
    steps, device = cuda_steps.steps_of(launch, sizes, schedule), device_of(target)
    return cuda_costs.estimate_of(launch, steps, cuda_costs.costs_of(steps, sizes, device, registers), sizes, device)


def expand(launch: Launch, sizes: Sizes, schedule: Schedule, target: Target) -> list[Step]:
    assert isinstance(schedule, CudaSchedule)
    steps, device = cuda_steps.steps_of(launch, sizes, schedule), device_of(target)
    costs = zip(steps, cuda_costs.costs_of(steps, sizes, device), strict=True)
    return [Step(part, cuda_costs.fitted(tiling, cost.demand, device)) for (part, tiling), cost in costs]


def _mistake(schedule: CudaSchedule, device: Device) -> str | None:
    """What makes a schedule illegal for any launch."""
    for knob, most in _MOST.items():
        value = getattr(schedule, knob)
        if (value != doubled(value) or value > most) and (knob, value) != ("staged", 0):
            return f"`{knob}` must be a power of two, up to {most}"
    if schedule.threads < max(WARP, schedule.along * schedule.inner):
        return f"`threads` must be at least {WARP}, and at least `along` times `inner`"
    if schedule.staged and schedule.row == "held":
        return "a held row cannot be staged"
    if schedule.staged > 1 and schedule.row == "chained":
        return "a chained tile is staged all at once, so `staged` is 0 or 1"
    if schedule.blocks > 1 and schedule.row not in ("held", "split"):
        return "`blocks` is only for a held or a split row"
    if schedule.row == "held" and schedule.blocks > (MAX_CLUSTER if device.clusters else 1):
        return f"a cluster has at most {MAX_CLUSTER} blocks, and needs sm_90 or later"
    return None


def _nearest(launch: Launch, sizes: Sizes, schedule: CudaSchedule) -> CudaSchedule:
    schedule = schedule if launch.group else replace(schedule, repeats=1)
    if schedule.row == "held":
        too_long = sizes[launch.sweep] > schedule.tile * schedule.blocks
        if too_long or (launch.group and schedule.blocks > 1):
            return replace(schedule, row="streamed", blocks=1, items=min(schedule.items, _STREAMED_ITEMS))
        return schedule
    if schedule.row == "chained" and not cuda_steps.can_chain(launch):
        return replace(schedule, row="split", blocks=doubled(sizes[launch.sweep] // schedule.tile))
    return schedule


def _spills(launch: Launch, sizes: Sizes, schedule: CudaSchedule, device: Device) -> bool:
    steps = cuda_steps.steps_of(launch, sizes, schedule)
    costs = zip(steps, cuda_costs.costs_of(steps, sizes, device), strict=True)
    return any(
        cost.demand.registers > most_registers(tiling.threads) or (tiling.held and cost.demand.registers > _MOST_HELD)
        for (_, tiling), cost in costs
    )


def _excess(launch: Launch, sizes: Sizes, schedule: CudaSchedule, device: Device) -> str | None:
    """What a schedule needs more of than there is."""
    steps = cuda_steps.steps_of(launch, sizes, schedule)
    for (part, tiling), cost in zip(steps, cuda_costs.costs_of(steps, sizes, device), strict=True):
        if cost.demand.shared_bytes > device.shared_bytes:
            return (
                f"it needs {cost.demand.shared_bytes:,} bytes of shared memory, and a block has {device.shared_bytes:,}"
            )
        if max(map(tiling.layout.count, {node.axes for node in part.nodes})) > _MOST_UNROLLED:
            return f"a thread would have more than {_MOST_UNROLLED} values at once; raise `inner` or lower `items`"
    return None
