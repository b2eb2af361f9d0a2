"""What the cost model knows of each architecture. Rates are the published ones of a well-known device of it."""

import math
from dataclasses import dataclass

from scanfold.schedules.targets import Target

REGISTERS = 65536  # Of a multiprocessor.
MAX_THREADS = 1024
MAX_CLUSTER = 8  # The largest that every device with clusters can launch.
MAX_RESIDENT = 32  # Blocks of a multiprocessor.
_KIB, _MIB = 1 << 10, 1 << 20


def most_registers(threads: int) -> int:
    return min(255, REGISTERS // threads)


@dataclass(frozen=True)
class Device:
    """`bandwidth` is that of a copy, in bytes a second. `threads`, `shared_bytes` and `doubles` (float64 operations
    a cycle) are for one multiprocessor."""

    name: str
    multiprocessors: int
    hertz: float
    bandwidth: float
    cache_bytes: int
    threads: int
    shared_bytes: int
    doubles: int
    clusters: bool

    def resident(self, threads: int, registers: float, shared_bytes: int) -> int:
        """How many such blocks fit a multiprocessor. The system keeps 1 KiB of shared memory for each."""
        by_memory = (self.shared_bytes + _KIB) // (shared_bytes + _KIB)
        by_registers = REGISTERS // (threads * math.ceil(registers / 8) * 8)
        return max(1, min(by_registers, self.threads // threads, by_memory, MAX_RESIDENT))


_DEVICES = {
    75: Device("T4", 40, 1.5e9, 0.28e12, 4 * _MIB, 1024, 64 * _KIB, 2, False),
    80: Device("A100", 108, 1.41e9, 1.75e12, 40 * _MIB, 2048, 163 * _KIB, 32, False),
    86: Device("RTX 3090", 82, 1.7e9, 0.84e12, 6 * _MIB, 1536, 99 * _KIB, 2, False),
    89: Device("RTX 4090", 128, 2.5e9, 0.92e12, 72 * _MIB, 1536, 99 * _KIB, 2, False),
    90: Device("H100", 132, 1.75e9, 3.0e12, 50 * _MIB, 2048, 227 * _KIB, 64, True),
    100: Device("B200", 148, 1.9e9, 7.0e12, 126 * _MIB, 2048, 227 * _KIB, 64, True),
    120: Device("RTX 5090", 170, 2.4e9, 1.55e12, 96 * _MIB, 1536, 99 * _KIB, 2, True),
}


def device_of(target: Target) -> Device:
    """An architecture that is not listed takes the one before it."""
    number = int(target.arch.removeprefix("sm_"))
    return _DEVICES[max(known for known in _DEVICES if known <= number)]
