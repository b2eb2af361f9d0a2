"""Compiled CPU code, and what its caller must know. Nothing here imports TVM."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

# A run-time value that a routine reads: ("size", axis), ("stride", array, axis) or ("offset", workspace array).
Parameter = tuple[Literal["size", "stride", "offset"], str, str]


class Row(IntEnum):
    """The words that describe one routine of a call to the pool. Its parameters follow."""

    FUNCTION = 0
    UNITS = 1
    GRAIN = 2  # The fewest units worth giving to a thread.
    SCRATCH_BYTES = 3
    LENGTH = 4  # Of the whole row, in words.
    PARAMETERS = 5


class Frame(IntEnum):
    """The words that a routine is called with."""

    ARGUMENTS = 0  # The address of the call's tvm-ffi arguments: the table of rows, the workspace, then each array.
    ROW = 1
    BEGIN = 2
    END = 3
    SCRATCH = 4


class Pool(IntEnum):
    """The words of the thread pool's state. The lock and the conditions have 64 bytes each."""

    LOCK = 0
    POSTED = 8
    FINISHED = 16
    THREADS = 24  # How many may work, the caller among them. 0 tells the workers to leave.
    BUSY = 25
    GENERATION = 26
    ARGUMENTS = 27
    ROW = 28
    FRONT = 29
    BACK = 30
    ACTIVE = 31
    WORDS = 32


@dataclass(frozen=True)
class Routine:
    """One launch. It computes a range of units, each a block or a group of rows.

    units:    each parallel axis, and how many of its positions a unit takes.
    scratch:  the bytes that a thread needs, and the more that it needs for each `tile` positions of `sweep`.
    """

    name: str
    parameters: tuple[Parameter, ...]
    units: tuple[tuple[str, int], ...]
    scratch: tuple[int, int]
    tile: int


@dataclass(frozen=True)
class Artifact:
    code: bytes
    source: str
    routines: tuple[Routine, ...]
