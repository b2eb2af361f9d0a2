"""What a call costs besides its arithmetic: `python -m benchmarks.latency`. It reads memory use from Linux's /proc."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import torch

import scanfold as sf
from benchmarks.timing import hardware, interleaved
from scanfold.runtime import pages

FIRST_CALL = """
import sys, time

{before}
import numpy as np
ready = time.perf_counter()
sys.path.insert(0, "examples")
from online_softmax import softmax
softmax(np.ones((4096, 1024), np.float32))
print(time.perf_counter() - ready)
"""


def seconds_in_a_new_process(before: str, cache: str) -> float:
    command = [sys.executable, "-c", FIRST_CALL.format(before=before)]
    environment = os.environ | {"SCANFOLD_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))


def start_up() -> None:
    no_torch, times = "sys.modules['torch'] = None", {}
    for _ in range(3):
        for name, before in (
            ("without torch", no_torch),
            ("torch already imported", "import torch"),
            ("torch installed", ""),
        ):
            with tempfile.TemporaryDirectory() as cache:
                times.setdefault(f"First call on an empty cache, {name}", []).append(
                    seconds_in_a_new_process(before, cache)
                )
                warm = seconds_in_a_new_process(f"{before}\nimport tvm_ffi", cache)
                times.setdefault("First call on a warm cache, after importing tvm_ffi", []).append(warm)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "scanfold", "--help"], check=True, stdout=subprocess.DEVNULL)
        times.setdefault("`scanfold --help`", []).append(time.perf_counter() - start)
    for name, found in times.items():
        print(f"| {name} | {statistics.median(found):.2f} s |")


def overhead() -> None:
    x, cache = np.ones((1, 8), np.float32), np.ones((1, 2, 2048, 64), np.float32)
    tensor, softmax = torch.from_numpy(x), sf.ops.softmax
    keys, shapes = torch.ones(1, 2, 4, 16), ((1, 4, 16), (1, 4), (1, 4), (4, 16), (1, 16), (1, 16), (4,), (1, 4))
    step = [-torch.ones(shape) for shape in shapes]
    runs = {
        "Softmax of 8 numbers, NumPy": partial(softmax, x),
        "The same, torch": partial(softmax, tensor),
        "The same by `torch.softmax`": partial(torch.softmax, tensor, -1),
        "Decoding attention over 4 keys, torch": partial(sf.ops.attention, keys[:, :, :1], keys, keys),
        "A Mamba step of 4 channels, with 8 tensors": partial(sf.ops.selective_state_update, *step, dt_softplus=True),
        "The same, NumPy": partial(sf.ops.selective_state_update, *(x.numpy() for x in step), dt_softplus=True),
    }
    # One call is too short to tell how many make a burst, so each run is a thousand.
    for name, seconds in interleaved(
        {name: partial(timeit, run, number=1000) for name, run in runs.items()}, 4, 15
    ).items():
        print(f"| {name} | {seconds * 1e3:.1f} us |")
    calls = [partial(sf.ops.attention, cache[:, :, :1], cache[:, :, :n], cache[:, :, :n]) for n in range(1100, 1400)]
    calls.pop()()
    first, again = (_mean_seconds(calls) for _ in range(2))
    print(f"| More for a shape that the process has not seen, with no compiling | {(first - again) * 1e6:.0f} us |")


def _mean_seconds(calls: list) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory() -> None:
    x, before = np.ones((2, 64), np.float32), 0
    for call in range(1_001_000):
        sf.ops.softmax(x)
        before = _resident_bytes("VmRSS") if call == 1000 else before
    print(f"| Memory kept by a million calls | {_resident_bytes('VmRSS') - before} bytes |")
    for length in (1024, 10240):
        u, matrix = np.full((2, 1536, length), 0.1, np.float32), np.ones((2, 16, length), np.float32)
        call = partial(sf.ops.selective_scan, u, u.copy(), -np.ones((1536, 16), np.float32), matrix, matrix)
        kept = call()
        pages.release()
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_bytes("VmRSS")
        call()
        peak, seconds = _resident_bytes("VmHWM") - before, interleaved({"scan": call})["scan"]
        print(f"| Selective scan 2x1536x{length} | {seconds * 1e3:.0f} ms, {peak / kept.nbytes:.2f}x its output |")


if __name__ == "__main__":
    print(f"{hardware()}\n\n| What | Cost |\n|---|---|")
    overhead()
    memory()
    start_up()
