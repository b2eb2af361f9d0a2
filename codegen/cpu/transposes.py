"""Emits a transpose between two buffers, a square at a time."""

from scanfold.codegen.cpu.nests import Nests
from scanfold.codegen.cpu.places import Point
from scanfold.schedules.stages import Transpose


def transpose(nests: Nests, copy: Transpose) -> None:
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
        for k, row in enumerate(machine.transposed(rows)):
            nests.scratch.store(copy.target, target.moved(old, corner[old] + k), row)
