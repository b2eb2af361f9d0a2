"""Runs functions on several gloo ranks on the loopback interface, in processes that live for many tests."""

import multiprocessing.connection
import os
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta

SECONDS = 300


def _serve(rank, count, folder, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "SCANFOLD_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    import torch.distributed as dist

    store = dist.FileStore(f"{folder}/store", count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=SECONDS))
    groups = {size: dist.new_group(list(range(size))) for size in range(1, count)} | {count: None}
    while True:
        size, function, args = pipe.recv()
        try:
            pipe.send((function(rank, groups[size], *args), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


@contextmanager
def started(count):
    """Gives `run(size, function, *args)`: what `function(rank, group, *args)` returns on the first `size` ranks."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe() for _ in range(count)]
        workers = [context.Process(target=_serve, args=(at, count, folder, ends[1])) for at, ends in enumerate(pipes)]
        for worker in workers:
            worker.start()

        def run(size, function, *args):
            waiting, results = [ends[0] for ends in pipes[:size]], {}
            for pipe in waiting:
                pipe.send((size, function, args))
            while len(results) < size:
                ready = multiprocessing.connection.wait(waiting, SECONDS)
                assert ready, "a rank hangs"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    assert failure is None, failure
            return [results[pipe] for pipe in waiting]

        try:
            yield run
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
