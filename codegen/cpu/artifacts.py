"""Compiled CPU code, and what its caller must know. Nothing here imports TVM."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

# A run-time value that a routine reads: ("size", axis), ("stride", array, axis), ("offset", array) or ("eighths",),
# which is how much of the results to stream.
Parameter = tuple[Literal["size", "stride", "offset", "eighths"], str, str]
COPY_UNIT = 4096  # The bytes in a unit of the pool's own routine `copy`.
MOST_SLOTS = 64  # A program with more arrays has no gate.


def array_place(number: Any) -> Any:
    """Which word of `run`'s arguments holds an array: -1 is the workspace, and -2 the table. A tag precedes each."""
    return 2 * (number + 2) + 1


def in_order(words: Mapping[Any, int], count: int) -> list[int]:
    """The first `count` words of a table, from some of them by their places. The others are 0."""
    return [words.get(place, 0) for place in range(count)]


class Table(IntEnum):
    """The first words of what describes a call to the pool. Its rows follow."""

    POOL = 0
    COUNT = 1
    WORKSPACE_BYTES = 2  # 0 where the caller brings the workspace.
    RELEASES = 3  # Whether other Python threads go on meanwhile.
    ROWS = 4


class Row(IntEnum):
    """The words that describe one routine of a call to the pool. Its parameters follow."""

    FUNCTION = 0
    UNITS = 1
    THREADS = 2  # The most that the work is worth.
    WAKES = 3  # Whether it is worth waking them.
    GRAIN = 4  # The fewest units worth a claim.
    SCRATCH_BYTES = 5
    LENGTH = 6  # Of the whole row, in words.
    PARAMETERS = 7


class Frame(IntEnum):
    """The words that a routine is called with."""

    ARGUMENTS = 0  # The address of the call's tvm-ffi arguments: the table of rows, the workspace, then each array.
    ROW = 1
    SHARES = 2  # The address of the first.
    COUNT = 3  # Of the shares.
    OWN = 4  # Which of them this thread starts with.
    SCRATCH = 5
    AHEAD = 6  # In a chain: how many units on this thread's next is likely to be.


class Share(IntEnum):
    """The words of one thread's range of units. They have a cache line to themselves."""

    NEXT = 0
    END = 1
    TURN = 2  # In the first share of a chain: the unit that may take the link.
    WORDS = 8


class Pool(IntEnum):
    """The words of the thread pool's state. Each multiple of 8 starts a cache line."""

    LOCK = 0
    POSTED = 8
    FINISHED = 16
    THREADS = 24  # How many may work, the caller among them. 0 tells the workers to leave.
    GENERATION = 25  # How many jobs have been posted.
    OPEN = 26  # Whether workers may join the last one.
    ARGUMENTS = 27
    ROW = 28
    COUNT = 29
    ACTIVE = 32  # How many workers are looking at it, or working on it.
    CALLERS = 40  # Only one that finds no other gets the workers.
    ENDED = 41  # When the last job was done with them, in nanoseconds.
    # Python ends a daemon thread that asks for its lock at exit, and that aborts the process if it is within tvm-ffi.
    EXITING = 42  # From then on, no call gives up that lock.
    EXPOSED = 43  # How many calls may have yet to take it again.
    IDLE = 48  # How many sleep on POSTED.
    WAITING = 49  # How many sleep on FINISHED.
    SHARES = 56


class Gate(IntEnum):
    """The first words of what describes a call to a gate. Its slots follow, and then its pairs."""

    STEPS = 0  # The address of a `Table`.
    THREADS = 1  # 1 if the pool must have been started.
    READER = 2
    SLOTS = 3
    PAIRS = 4
    FIRST_PAIR = 5
    FIRST_SLOT = 6


class Holder(IntEnum):
    FLOAT = 0
    INT = 1
    NUMPY = 2
    TENSOR = 3


class Slot(IntEnum):
    """What a gate expects of one of the program's arrays. The size and the stride of each axis follow."""

    HOLDER = 0
    FRESH = 1  # Whether its item allocates it.
    WRITTEN = 2
    TYPE = 3
    DTYPE = 4
    MISALIGNED = 5  # The bits that an array's address must not have.
    KEYS = 6  # A tensor's dispatch keys.
    REQUIRES_GRAD = 7
    RANK = 8
    AXES = 9


class Pair(IntEnum):
    """Two slots, which overlap if the second's address less the first's is between the bounds."""

    FIRST = 0
    SECOND = 1
    LOW = 2
    HIGH = 3


class Reader(IntEnum):
    """The addresses of torch's functions of a tensor, and two offsets."""

    DATA_PTR = 0
    DTYPE = 1
    DIM = 2
    SIZES = 3
    STRIDES = 4
    REQUIRES_GRAD = 5
    VERSION_COUNTER = 6
    BUMP_VERSION = 7
    HANDLE = 8  # From a Python tensor to its pointer to a `TensorImpl`.
    KEYS = 9  # From that to its dispatch keys.


@dataclass(frozen=True)
class Routine:
    """One launch. It computes the units that it claims, each a block or a group of rows.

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
