import multiprocessing
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import scanfold as sf
from scanfold.runtime import threads

X = np.random.default_rng(0).standard_normal((512, 1000), np.float32)


@pytest.fixture(autouse=True)
def three_threads():
    before = threads.pool.wanted
    sf.set_num_threads(3)
    yield
    threads.pool.stop()
    threads.pool.wanted = before


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "scanfold"]


def test_the_bits_do_not_depend_on_the_number_of_threads():
    results = []
    for count in (1, 2, 5):
        sf.set_num_threads(count)
        results.append(sf.ops.softmax(X).tobytes() + sf.ops.cumsum(X.ravel()).tobytes())
        assert len(workers()) == count - 1
    assert len(set(results)) == 1


@pytest.mark.parametrize("count", [0, -1, 1.5, "many", 10**6])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(sf.ArgumentError, match="whole number"):
        sf.set_num_threads(count)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_sleep_and_the_caller_is_left_alone():
    before = os.sched_getaffinity(0), dict(os.environ)
    sf.ops.softmax(X)
    assert (os.sched_getaffinity(0), dict(os.environ)) == before

    def states():
        return {Path(f"/proc/self/task/{w.native_id}/stat").read_text().rsplit(") ")[1][0] for w in workers()}

    deadline = time.monotonic() + 60
    while states() != {"S"} and time.monotonic() < deadline:
        time.sleep(0.01)
    assert states() == {"S"}


def test_several_python_threads_call_at_once():
    expected = special.softmax(X, -1)
    with ThreadPoolExecutor(6) as executor:
        for rows, got in executor.map(lambda rows: (rows, sf.ops.softmax(X[:rows])), [512, 300, 400] * 40):
            np.testing.assert_allclose(got, expected[:rows], rtol=1e-5)


def test_a_long_series_of_small_calls_loses_no_rows_while_the_workers_change():
    x, calling = np.arange(96_000, dtype=np.int32).reshape(96, 1000), threading.Event()
    expected, out = x.cumsum(-1), np.empty(x.shape, np.int64)

    def resize():
        while calling.is_set():
            for count in (2, 7, 1, 3):
                sf.set_num_threads(count)
                time.sleep(0.003)

    calling.set()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(resize)
        try:
            for _ in range(3000):
                sf.ops.cumsum(x, out=out)
                out[:, -1] = 0
                assert (sf.ops.cumsum(x, out=out)[:, -1] == expected[:, -1]).all()
        finally:
            calling.clear()


def _in_a_child(queue):
    queue.put((sf.ops.softmax(X).tobytes(), len(workers())))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_workers():
    expected, context = sf.ops.softmax(X).tobytes(), multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=_in_a_child, args=(queue,))
    child.start()
    assert queue.get(timeout=120) == (expected, 2)
    child.join()


def test_calls_keep_no_memory():
    x = X[:2, :64]
    sf.ops.softmax(x)
    tracemalloc.start()
    for _ in range(20_000):
        sf.ops.softmax(x)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20_000


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_the_default_is_the_cores_that_are_allowed():
    code = "import os, scanfold as sf; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    code += "; print(sf.get_num_threads())"
    environment = {name: value for name, value in os.environ.items() if name != "SCANFOLD_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"


@pytest.mark.parametrize("rows", [16, 128], ids=["small results", "borrowed results"])
def test_the_process_exits_cleanly_while_daemon_threads_are_in_calls(rows):
    script = f"""
import threading, time, numpy as np, scanfold as sf
x = np.ones(({rows}, 4096), np.float32)
sf.ops.cumsum(x)
def work():
    while True:
        sf.ops.cumsum(x)
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_other_python_threads_go_on_during_a_long_call():
    x, seen, done = np.ones((64, 65536), np.float32), [], threading.Event()
    out = sf.ops.logcumsumexp(x)

    def call_until_seen():
        for _ in range(2000):
            if not done.is_set():
                sf.ops.logcumsumexp(x, out=out)

    (caller := threading.Thread(target=call_until_seen)).start()
    while caller.is_alive() and not done.is_set():
        if threads.pool.state[threads.Pool.EXPOSED]:
            seen.append(True)
            done.set()
    caller.join()
    assert seen
