"""What sharding costs on the CPU: each rank's time beside the plain kernel on its own slice, and the bytes it sends.

torchrun --nproc-per-node 2 -m benchmarks.sharding
"""

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist

import scanfold as sf
from benchmarks.timing import hardware


def jobs():
    """Each with its kernel, the axis, and one rank's arguments."""
    normal = torch.randn
    yield "cumsum 1x16", sf.ops.cumsum, "n", [normal(1, 16)]
    for t in (1024, 8192):
        arguments = [normal(1, 768, t), torch.rand(1, 768, t), -torch.rand(768, 16), normal(1, 16, t), normal(1, 16, t)]
        yield f"selective_scan 1x768x{t}, state 16", sf.ops.selective_scan, "t", arguments
    yield "cross_entropy 256x25000", sf.ops.cross_entropy, "n", [normal(256, 25000), torch.arange(256)]
    keys = normal(2, 1, 8, 4096, 128).unbind()
    yield "attention, 32 heads of 128, 4096 keys", sf.ops.attention, "k", [normal(1, 32, 1, 128), *keys]


def step(kernel, args, backward):
    with torch.set_grad_enabled(backward):
        result = kernel(*args)
    if backward:
        torch.autograd.grad(result, [x for x in args if x.requires_grad], result.detach())


def medians(runs, rounds=15):
    """All ranks make the same calls, so the number of rounds is fixed."""
    times = [[] for _ in runs]
    for _ in range(rounds):
        for run, found in zip(runs, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            run()
            found.append(time.perf_counter() - start)
    return map(statistics.median, times)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    sf.set_num_threads(1)
    lines = [f"{hardware()} a rank, {dist.get_world_size()} ranks\n"]
    lines += [
        "| One rank's slice | Pass | Alone, ms | Sharded, ms | Ratio | Bytes sent |",
        "|---|---|---:|---:|---:|---:|",
    ]
    for name, kernel, axis, args in jobs():
        args, sharded = [x.requires_grad_(x.is_floating_point()) for x in args], kernel.sharded(axis)
        for backward in (False, True):
            before = sharded.bytes_sent
            step(sharded, args, backward)
            sent = sharded.bytes_sent - before
            alone, together = medians([partial(step, each, args, backward) for each in (kernel, sharded)])
            times = f"{alone * 1e3:.3g} | {together * 1e3:.3g} | {together / alone:.2f}"
            lines.append(f"| {name} | {'both' if backward else 'forward'} | {times} | {sent:,} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
