"""Lowers a solution to CUDA: one kernel for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files

from scanfold.codegen import launching
from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.arithmetic import with_quick_functions
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.cuda.grids import Grid
from scanfold.codegen.cuda.places import Window
from scanfold.codegen.cuda.sweeps import Sweep
from scanfold.codegen.cuda.tiles import Tile
from scanfold.codegen.launching import Extent, Kernel, Limit, Lowered, Workspace
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Store
from scanfold.schedules.cuda_staging import summand, with_group_sums
from scanfold.schedules.cuda_tilings import Tiling
from scanfold.schedules.launches import Launch
from scanfold.schedules.plan import NO_AXIS
from scanfold.schedules.steps import Solution

_STREAMED_CHUNKS = 2  # Of a thread, where a row turns out too long to hold.


def lower(solution: Solution, name: str = "kernel", any_size: bool = False) -> Lowered:
    """With `any_size`, a kernel that is right only up to some length gets a fallback for longer ones."""
    extents: dict[str, Extent] = {NO_AXIS: 1, **solution.fixed_sizes}
    kernels = []
    for number, step in enumerate(solution.steps):
        launch, tiling, arch = step.launch, step.schedule, solution.target.arch
        assert isinstance(tiling, Tiling)
        for split in filter(None, (launch.split, launch.group)):
            extents[split.part] = launching.parts(extents.get(split.axis, split.axis), split.span)
        kernel = _kernel(f"{name}_{number}", launch, tiling, extents, arch)
        if any_size and kernel.limits:
            fallback = _kernel(f"{kernel.name}_long", launch, _unlimited(launch, tiling), extents, arch)
            kernel = replace(kernel, fallback=replace(fallback, limits=()))
        kernels.append(kernel)
    workspaces = (
        Workspace(array, launching.product([*(extents.get(a, a) for a in array.axes), dtypes.itemsize(array.dtype)]))
        for array in solution.workspaces
    )
    return Lowered((files(__package__) / "prelude.h").read_text("utf-8"), tuple(kernels), tuple(workspaces))


def _limits(block: Block, launch: Launch, tiling: Tiling) -> tuple[Limit, ...]:
    if tiling.levels and launch.split:
        return (Limit(block.extent(launch.split.part), 1 << tiling.levels * tiling.radix_bits(launch.sweep)),)
    length = block.extent(launch.sweep)
    if tiling.held and not launch.split and not isinstance(length, int):
        return (Limit(length, tiling.tile(launch.sweep) * tiling.cluster),)
    return ()


def _unlimited(launch: Launch, tiling: Tiling) -> Tiling:
    if tiling.levels:
        return replace(tiling, levels=-(-launching.MAX_GRID.bit_length() // tiling.radix_bits(launch.sweep)))
    spread = tiling.layout[launch.sweep]
    layout = tiling.layout.with_spread(replace(spread, chunks=min(spread.chunks, _STREAMED_CHUNKS)))
    return replace(tiling, layout=layout, held=False, cluster=1, twice=False, prefetch=False)


def _kernel(name: str, launch: Launch, tiling: Tiling, extents: Mapping[str, Extent], arch: str) -> Kernel:
    block = Block(launch, tiling.threads, extents)
    grid = Grid(block, launch, tiling)
    windows = grid.windows()
    suspect = _fast(grid, with_group_sums(with_quick_functions(launch)), windows)
    if tiling.cluster > 1:
        block.builder.do("sf_cluster_meet")  # Others may still be reading this block's shared memory.
    if launch.redo:
        _redo(grid, with_group_sums(launch.careful()), windows, suspect)
    parameters = block.parameters
    # Only inputs are restricted: the compiler may move an access through such a pointer across a barrier.
    declarations = (f"    {p.c_type}{' __restrict__' * p.c_type.startswith('const')} {p.name}" for p, _ in parameters)
    cluster = f" __cluster_dims__({tiling.cluster}, 1, 1)" if tiling.cluster > 1 else ""
    bounds = f"{tiling.threads}, {tiling.resident}" if tiling.resident else tiling.threads
    source = "".join(
        [
            f'extern "C" __global__ void __launch_bounds__({bounds}){cluster} {name}(\n',
            ",\n".join(declarations) + ") {\n",
            "  extern __shared__ __align__(16) unsigned char shared[];\n" if block.shared_bytes else "",
            block.builder.print_body([value for _, value in parameters], arch),
            "}\n",
        ]
    )
    blocks, limits = launching.product([grid.blocks, tiling.cluster]), _limits(block, launch, tiling)
    described = tuple(parameter for parameter, _ in parameters)
    return Kernel(name, source, described, blocks, tiling.threads, tiling.cluster, block.shared_bytes, limits)


def _fast(grid: Grid, launch: Launch, windows: Mapping[str, Window]) -> Value:
    """Emits the launch as scheduled, and gives whether any of the thread's rows is suspect."""
    builder, tiling = grid.block.builder, grid.tiling
    suspect = builder.variable(builder.flag(False), "suspect")
    kept = [store for store in launch.stores if launch.sums(store) and tiling.held and grid.repeats > 1]
    kept = [store for store in kept if summand(store.value).axes == store.value.args[0].axes]
    sums = _GroupSums(grid, launch, kept)
    with grid.each_rows(windows) as (rows, adding):
        row = Sweep(grid, launch, tiling, rows, builder.flag(True), adding, exact=False).run(kept)
        sums.add(row)
        if launch.redo:
            condition = launch.redo.condition
            for point in row.layout.points(launch.parallel):
                suspect.set(suspect.value | row.value(condition, point) & row.place.exists(launch.parallel, point))
    sums.write(windows)
    return suspect.value


class _GroupSums:
    """Where rows are held, their sums over a group stay in registers too, until the group's last row."""

    def __init__(self, grid: Grid, launch: Launch, stores: Sequence[Store]) -> None:
        self.grid, self.launch, self.stores, builder = grid, launch, stores, grid.block.builder
        self.totals = {
            (term, point): builder.variable(builder.const(0, term.dtype), "group_sum")
            for term in dict.fromkeys(summand(store.value) for store in stores)
            for point in grid.tiling.layout.points(term.axes)
        }

    def add(self, row: Tile) -> None:
        for (term, point), total in self.totals.items():
            value = row.block.builder.select(
                row.place.exists(term.axes - {self.launch.sweep}, point), row.value(term, point), 0
            )
            total.set(row.block.arithmetic.apply("add", [total.value, value], term.dtype))

    def write(self, windows: Mapping[str, Window]) -> None:
        if not self.stores:
            return
        assert self.launch.group is not None
        grid, axis = self.grid, self.launch.group.axis
        writes, unmasked = grid.block.builder.flag(True), {**windows, axis: replace(windows[axis], high=None)}
        sweep = Sweep(grid, self.launch, grid.tiling, unmasked, writes, None, exact=False)
        sweep.row.values |= {key: total.value for key, total in self.totals.items()}
        sweep.write(sweep.row, self.stores)


def _redo(grid: Grid, careful: Launch, windows: Mapping[str, Window], suspect: Value) -> None:
    """The barrier puts these stores after the ones that they replace."""
    block, builder, tiling = grid.block, grid.block.builder, grid.tiling
    builder.comment("Redo in order any row where merging in another order may have changed more than rounding.")
    with builder.when(builder.call("__syncthreads_or", "int32", suspect.to("int32")).to("bool")):
        if tiling.cluster > 1:
            builder.do("sf_cluster_sync")
        block.shared_in_use = 0
        writes = builder.flag(True) if careful.group else suspect
        with builder.when(grid.rank.equals(0)), grid.each_rows(windows) as (rows, adding):
            Sweep(grid, careful, tiling.in_order(careful.sweep), rows, writes, adding, exact=True).run()
