"""The buffers of scans in which each lane first takes a chunk of consecutive positions by itself."""

from collections.abc import Iterable
from dataclasses import dataclass

from scanfold.schedules.stages import Buffer, Scan

CHUNKS = "chunks.strip"  # Their axis. No user's axis has a dot.
CHUNKED_STRIP = 512


@dataclass(frozen=True)
class Chunks:
    """For a strip: each field's states from the starts of the chunks, and those that the chunks start from."""

    within: dict[int, Buffer]
    before: dict[int, Buffer]


def chunks_of(job: Scan) -> Chunks:
    def buffers(fields: Iterable[int]) -> dict[int, Buffer]:
        return {field: Buffer(job.fold.merge.identity[field].dtype, (CHUNKS,)) for field in fields}

    return Chunks(buffers(job.elements), buffers(job.carry))
