"""The buffers of scans that first find the total of each chunk of consecutive positions."""

from collections.abc import Iterable
from dataclasses import dataclass

from scanfold.schedules.stages import Buffer, Scan

CHUNKS = "chunks.strip"  # Their axis. No user's axis has a dot.
CHUNKED_STRIP = 512


@dataclass(frozen=True)
class Chunks:
    """For a strip, by field: the earlier half of each node of the trees, the chunks' totals, and the states after them.

    Those states start a register in, so that there is room on either side for the one that the strip starts from.
    """

    halves: dict[int, Buffer]
    totals: dict[int, Buffer]
    ends: dict[int, Buffer]


def chunks_of(job: Scan) -> Chunks:
    def buffers(fields: Iterable[int]) -> dict[int, Buffer]:
        return {field: Buffer(job.fold.merge.identity[field].dtype, (CHUNKS,)) for field in fields}

    return Chunks(buffers(job.elements), buffers(job.elements), buffers(job.carry))
