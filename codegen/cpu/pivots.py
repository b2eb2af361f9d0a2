"""Emits a row's maximum and the sums that follow it, strip by strip, as `schedules.cpu_pivots` describes."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.places import Point
from scanfold.schedules.cpu_pivots import SCALES, STRIP, STRIPS, Pivots

if TYPE_CHECKING:
    from scanfold.codegen.cpu.nests import Nests


def in_strips(nests: "Nests", pivots: Pivots, row: Point, work: Callable[["Nests", Value], None]) -> None:
    """`work` does the summing stage for as much as it is given, from a position on."""
    machine, scratch, sweep = nests.arithmetic.builder, nests.scratch, nests.tiling.launch.sweep
    length, width = nests.extent[sweep], nests.tiling.width(pivots.summing)
    strips = ((length + (STRIP - 1)) // STRIP).held("strips")

    def scale(pivot: Value) -> Value:
        return nests.arithmetic.function("fexp", pivot.to("float64") - scratch.load(pivots.top, row).to("float64"))

    with machine.loop(strips, "strip") as strip:
        start, before = (strip * STRIP).held("start"), scratch.load(pivots.top, row)
        part = replace(nests, extent={**nests.extent, sweep: (length - start).min(STRIP).held("extent")})
        origin = {**nests.arrays.origin, sweep: (nests.arrays.origin[sweep] + start).held()}
        replace(part, arrays=nests.arrays.at(origin)).line(pivots.lead, row)
        pivot = scratch.load(pivots.top, row)
        scratch.store(pivots.tops, row.moved(STRIPS, strip), pivot)
        with machine.when(pivot > before):
            shrink = scale(before).held()
            for total in pivots.sums:
                scratch.store(total, row, scratch.load(total, row) * shrink)
        work(part, start)
    if pivots.weights:
        with machine.loop(strips, "strip") as strip:
            value = scale(scratch.load(pivots.tops, row.moved(STRIPS, strip))).to(pivots.scales.dtype).held()
            scratch.store(pivots.scales, Point({**row.at, SCALES: strip * width}, SCALES, width), value)


def scales_at(nests: "Nests", pivots: Pivots, point: Point) -> Value:
    """Each strip's scale fills a vector, so a vector that crosses into the next strip needs only a shifted load."""
    position, width = point.at[nests.tiling.launch.sweep], nests.tiling.width(pivots.summing)
    beyond = ((position & STRIP - 1) - (STRIP - width)).max(0)
    offset = (position >> STRIP.bit_length() - 1) * width + beyond
    return nests.scratch.load(pivots.scales, Point({**point.at, SCALES: offset}, SCALES, point.width))
