"""Emits a transpose: between two buffers, or straight between an array's short rows and a buffer."""

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.machine import Machine
from scanfold.codegen.cpu.nests import Nests
from scanfold.codegen.cpu.places import Point
from scanfold.codegen.lanes import doublings
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Input
from scanfold.schedules.cpu_tiling import CACHE_LINE
from scanfold.schedules.stages import Keep, Stage, Transpose, Write


def transpose(nests: Nests, copy: Transpose) -> None:
    machine, tiling, stage = nests.arithmetic.builder, nests.tiling, nests.tiling.direct.get(copy)
    if stage is None:
        _in_squares(nests, copy)
        return
    with machine.when(nests.extent[tiling.schedule.rows or ""].equals(tiling.schedule.block)):
        _in_strips(nests, copy, stage)
    with machine.otherwise():
        for nest in tiling.pipeline.nests:
            if nest is stage:
                nests.stage(stage)
            elif nest is copy:
                _in_squares(nests, copy)


def _turned(machine: Machine, vectors: list[Value]) -> list[Value]:
    """Each square of the vectors, transposed."""
    for half in doublings(len(vectors)):
        for k in (k for k in range(len(vectors)) if not k & half):
            vectors[k], vectors[k + half] = machine.exchange(vectors[k], vectors[k + half], half)
    return vectors


def _in_squares(nests: Nests, copy: Transpose) -> None:
    machine, side = nests.arithmetic.builder, nests.tiling.side(copy)
    old, new = copy.source.axes[-1], copy.target.axes[-1]
    with (
        nests.loops([axis for axis in copy.source.axes if axis not in (old, new)]) as at,
        machine.loop((nests.extent[new] + (side - 1)) // side) as down,
        machine.loop((nests.extent[old] + (side - 1)) // side) as across,
    ):
        corner = at | {new: down * side, old: across * side}
        source, target = Point(corner, old, side), Point(corner, new, side)
        rows = [nests.scratch.load(copy.source, source.moved(new, corner[new] + k)) for k in range(side)]
        for k, row in enumerate(_turned(machine, rows)):
            nests.scratch.store(copy.target, target.moved(old, corner[old] + k), row)


def _in_strips(nests: Nests, copy: Transpose, stage: Stage) -> None:
    """For a whole block. Vectors are put together from narrow pieces of rows, which leaves fewer lanes to exchange."""
    machine, arrays, tiling = nests.arithmetic.builder, nests.arrays, nests.tiling
    axis, sweep, (lanes, side) = tiling.schedule.rows or "", tiling.launch.sweep, tiling.strips(copy)
    (job,), length = stage.jobs, nests.extent[sweep]

    def turn(first: Value, column: Value, count: Value | None) -> None:
        rows = [Point({axis: first + row, sweep: column}, sweep, side, count) for row in range(lanes)]
        columns = [Point({axis: first, sweep: column + k}, axis, lanes) for k in range(side)]
        if isinstance(job, Keep) and isinstance(job.node, Input):
            prefetch(job.node.array, first, column)
            pieces = [arrays.load(job.node.array, job.node.part, row) for row in rows]
            vectors = [machine.shuffle(pieces[k::side], range(lanes)) for k in range(side)]
            for point, vector in zip(columns, _turned(machine, vectors), strict=True):
                nests.scratch.store(copy.target, point, vector)
        elif isinstance(job, Write):
            prefetch(job.store.array, first, column)
            vectors = _turned(machine, [nests.scratch.load(copy.source, point) for point in columns])
            for row, point in enumerate(rows):
                piece = machine.shuffle([vectors[row % side]], range(row & -side, (row & -side) + side))
                arrays.store(job.store.array, {None: piece.to(job.node.dtype)}, point)

    def prefetch(array: Array, first: Value, column: Value) -> None:
        """As much of the next block, supposing that its rows follow each other."""
        size = lanes * dtypes.itemsize(array.dtype)
        start = (arrays.address(array, Point({axis: first + tiling.schedule.block})) + column * size).held()
        for offset in range(0, side * size, CACHE_LINE):
            machine.prefetch(start + offset)

    with machine.loop(tiling.schedule.block // lanes, "strip") as strip:
        if machine.target.masks_are_free:
            with machine.loop((length + (side - 1)) // side, "column") as number:
                turn(strip * lanes, number * side, (length - number * side).min(side).held("left"))
        else:
            with machine.loop(length // side, "column") as number:
                turn(strip * lanes, number * side, None)
            with machine.when(length % side > 0):
                turn(strip * lanes, length & -side, (length % side).held("left"))
