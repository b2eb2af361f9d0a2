"""Memory for large results on the CPU. Faults on fresh pages cost more than a kernel does, so freed ones are reused."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

LARGE_BYTES = 1 << 20  # For anything smaller, malloc does as well.
SPARE_BYTES = 256 << 20  # The most that is kept.
_PAGE = 4096
# A finalizer may run in any thread, and in the middle of `borrow`. So there is no lock, only single steps on a deque.
_spare: deque[memoryview] = deque()


def borrow(size: int) -> NDArray[np.uint8]:
    """Aligned bytes, which come back here when the array and all its views are gone."""
    step = 1 << max(size.bit_length() - 5, 0)  # Lengths that are within a few percent share their regions.
    region = _region(-(-size // step) * step)
    # A view of an array refers to the first array in its chain. Since `region` is none, that is `block`.
    block = np.frombuffer(region, np.uint8, size)
    weakref.finalize(block, _give_back, region).atexit = False
    return block


def release() -> None:
    """Gives up all that is spare."""
    _spare.clear()


def _region(size: int) -> memoryview:
    others: list[memoryview] = []
    with suppress(IndexError):
        while not others or len(others[-1]) != size:
            others.append(_spare.pop())
        _spare.extend(reversed(others[:-1]))
        return others[-1]
    freed = 0
    while others and freed < size:  # So the spare and the used together stay within the most ever used at once.
        freed += len(others.pop())
    _spare.extend(reversed(others))
    pages = np.empty(size + _PAGE, np.uint8)  # NumPy asks for huge pages.
    # Large inputs start near the start of a page, and a load waits for an earlier store at the same place in another.
    start = (_PAGE // 2 - pages.ctypes.data) % _PAGE
    return pages[start : start + size].data


def _give_back(region: memoryview) -> None:
    if len(region) <= SPARE_BYTES:
        _spare.append(region)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > SPARE_BYTES:
            _spare.popleft()
