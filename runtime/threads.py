"""The threads that CPU kernels run on. They start at the first call that is large enough to share."""

import atexit
import ctypes
import math
import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from scanfold.codegen.cpu.artifacts import Pool, Share
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.cache import cached
from scanfold.runtime.native import load_object
from scanfold.schedules.cpu_tiling import CACHE_LINE
from scanfold.schedules.targets import host

MAX_THREADS = 1024


@cache
def native() -> Any:
    """The module with `run`, `enter`, `serve` and the routines `copy` and `chain`."""

    def build() -> bytes:
        from scanfold.codegen.cpu import pool

        return pool.build(host())

    return load_object(cached("cpu", ("pool", host().arch), build))


def _allowed() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return min(cores, MAX_THREADS)


class ThreadPool:
    """Its state has one address for the life of the process, and of any fork of it."""

    def __init__(self) -> None:
        words = np.zeros(Pool.SHARES + (MAX_THREADS + 1) * Share.WORDS, np.int64)
        self.state = words[-words.ctypes.data % CACHE_LINE // 8 :]
        self.address = self.state.ctypes.data
        self.wanted: int | None = None
        self._reset()
        atexit.register(self._exit)
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.running, self._workers, self._lock = False, list[threading.Thread](), threading.RLock()
        self.state[:] = 0
        self._pthread("mutex_init", Pool.LOCK, None)
        self._pthread("cond_init", Pool.POSTED, None)
        self._pthread("cond_init", Pool.FINISHED, None)

    def _pthread(self, name: str, word: Pool, *more: None) -> None:
        getattr(ctypes.CDLL(None), f"pthread_{name}")(ctypes.c_void_p(self.address + 8 * word), *more)

    def _announce(self, threads: int) -> None:
        self._pthread("mutex_lock", Pool.LOCK)
        self.state[Pool.THREADS] = threads
        self._pthread("cond_broadcast", Pool.POSTED)
        self._pthread("mutex_unlock", Pool.LOCK)

    def start(self) -> None:
        with self._lock:
            if self.running:
                return
            count, serve = get_num_threads(), native()["serve"]
            self._announce(count)
            self.running = True
            with suppress(RuntimeError):  # No thread can start at exit, or past a limit; the caller does the work.
                for number in range(1, count):
                    worker = threading.Thread(target=serve, args=(self.address, number), name="scanfold", daemon=True)
                    worker.start()
                    self._workers.append(worker)

    def _exit(self) -> None:
        self.state[Pool.EXITING] = 1
        while self.state[Pool.EXPOSED]:
            time.sleep(0.001)
        self.stop()

    def stop(self) -> None:
        with self._lock:
            self._announce(0)
            while self._workers:
                self._workers.pop().join()
            self.running = False


pool = ThreadPool()


def _checked(count: object, name: str) -> int:
    if not str(count).strip().isdecimal() or not 1 <= int(str(count)) <= MAX_THREADS:
        raise ArgumentError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {count!r}")
    return int(str(count))


def set_num_threads(count: int) -> None:
    """Sets how many threads CPU kernels use, the caller's among them. Results do not depend on it."""
    pool.wanted = _checked(count, "the number of threads")
    pool.stop()


def get_num_threads() -> int:
    """By default SCANFOLD_NUM_THREADS, or else the cores that the process is allowed."""
    chosen = os.environ.get("SCANFOLD_NUM_THREADS")
    return pool.wanted or (_checked(chosen, "SCANFOLD_NUM_THREADS") if chosen else _allowed())
