"""Times several ways of doing one job side by side, so that the machine's noise falls on all alike."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import scanfold as sf


def interleaved(runs: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = 7) -> dict[str, float]:
    """The median seconds a call of each run.

    Each round gives every run a burst of calls. A pause before each burst lets the threads of the last run stop
    spinning, so that no library is charged for another's.
    """
    repeats = {}
    for name, run in runs.items():
        run()
        start = time.perf_counter()
        run()
        once = time.perf_counter() - start
        repeats[name] = max(1, int(seconds / len(runs) / rounds / once))
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.02)
            if repeats[name] > 1:
                run()
            start = time.perf_counter()
            for _ in range(repeats[name]):
                run()
            times[name].append((time.perf_counter() - start) / repeats[name])
    return {name: statistics.median(found) for name, found in times.items()}


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {sf.get_num_threads()} threads"
