"""Forward plus backward on the CPU, beside torch, torch.compile and JAX; its memory; and a Mamba model end to end.

python -m benchmarks.training [NAME ...]
"""

import copy
import multiprocessing
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax

from benchmarks.cpu import peers
from benchmarks.timing import hardware, interleaved
from scanfold import ops

SLOW_PEER = 3  # A peer this many times slower than the best one at first sight is not timed again.


class TorchRecurrence(torch.autograd.Function):
    """Along axis 1, with the backward that one writes by hand."""

    @staticmethod
    def forward(ctx, a, b):
        h = peers.torch_recurrence_in_the_middle(a, b)
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx, g):
        (a, h), db = ctx.saved_tensors, g.clone()
        gates, slots = a.unbind(1), db.unbind(1)
        for t in range(len(slots) - 1, 0, -1):
            slots[t - 1].addcmul_(gates[t], slots[t])
        da = torch.zeros_like(a)
        torch.mul(db[:, 1:], h[:, :-1], out=da[:, 1:])
        return da, db


def torch_recurrence(a, b):
    """Time is last, so it is moved to the front and back."""
    return TorchRecurrence.apply(a.T.contiguous()[None], b.T.contiguous()[None])[0].T


def jax_selective_scan(u, delta, A, B, C, D, z):
    """Each step is recomputed in the backward, so that only the states are stored."""

    @jax.checkpoint
    def step(h, inputs):
        u_t, delta_t, b_t, c_t = inputs
        h = jnp.exp(delta_t[:, None] * A.T) * h + (delta_t * u_t)[:, None] * b_t[..., None]
        return h, (h * c_t[..., None]).sum(1)

    series = [jnp.moveaxis(x, -1, 0) for x in (u, jax.nn.softplus(delta), B, C)]
    _, y = lax.scan(step, jnp.zeros((u.shape[0], *A.T.shape)), series)
    return (jnp.moveaxis(y, 0, -1) + u * D[:, None]) * jax.nn.silu(z)


def selective_steps(h, u, delta, A, B, C):
    ys = []
    for u_t, delta_t, b_t, c_t in zip(u, delta, B, C, strict=True):
        h = (delta_t[:, None] * A).exp() * h + (delta_t * u_t)[:, None] * b_t[..., None]
        ys.append((h * c_t[..., None]).sum(1))
    return h, torch.stack(ys)


def torch_selective_scan(steps, u, delta, A, B, C, D, z):
    """In chunks of 8 steps, which is what torch.compile can unroll in reasonable time."""
    h, A, ys = torch.zeros(len(u), *A.T.shape, requires_grad=True), A.T.contiguous(), []
    chunks = (x.permute(2, 0, 1).contiguous().split(8) for x in (u, F.softplus(delta), B, C))
    for u_t, delta_t, b_t, c_t in zip(*chunks, strict=True):
        h, y = steps(h, u_t, delta_t, A, b_t, c_t)
        ys.append(y)
    return (torch.cat(ys).permute(1, 2, 0) + u * D[:, None]) * F.silu(z)


@dataclass(frozen=True)
class Row:
    name: str
    target: float
    make: Callable[[], list[torch.Tensor]]
    ours: Callable
    torch: dict[str, Callable]
    jax: dict[str, Callable] = field(default_factory=dict)


def both(function):
    return {"torch": function, "torch.compile": torch.compile(function, dynamic=False)}


def mamba_arguments(b, d, t, n):
    u, delta, z = torch.randn(3, b, d, t).unbind()
    return [u, delta, -0.5 - torch.rand(d, n), torch.randn(b, n, t), torch.randn(b, n, t), torch.randn(d), z]


def recurrence(*shape):
    axis = 1 if len(shape) == 3 else -1
    on_jax = {"JAX scan": peers.jax_recurrence, "JAX associative_scan": peers.jax_tree_recurrence}
    return Row(
        f"linear_recurrence {'x'.join(map(str, shape))}, axis {axis}",
        3,
        lambda: [0.5 + 0.5 * torch.rand(shape), torch.randn(shape)],
        partial(ops.linear_recurrence, axis=axis),
        {"torch": TorchRecurrence.apply if axis == 1 else torch_recurrence},
        {name: partial(peer, axis=axis) for name, peer in on_jax.items()},
    )


def softmax(*shape):
    name, on_torch = f"softmax {shape[0]}x{shape[1]}", both(lambda x: x.softmax(-1))
    return Row(name, 1.5, lambda: [torch.randn(shape)], ops.softmax, on_torch, {"JAX": jax.nn.softmax})


def cross_entropy(rows, classes):
    return Row(
        f"cross_entropy {rows}x{classes}",
        1.5,
        lambda: [torch.randn(rows, classes), torch.randint(classes, (rows,))],
        ops.cross_entropy,
        both(lambda logits, labels: F.cross_entropy(logits, labels, reduction="none")),
        {"JAX": peers.jax_cross_entropy},
    )


SCAN = Row(
    "selective_scan 2x1536x1024, state 16",
    5,
    partial(mamba_arguments, 2, 1536, 1024, 16),
    partial(ops.selective_scan, delta_softplus=True),
    {name: partial(torch_selective_scan, steps) for name, steps in both(selective_steps).items()},
    {"JAX scan": peers.jax_selective_scan, "JAX scan, checkpointed": jax_selective_scan},
)
ROWS = (
    *(SCAN, recurrence(4096, 4096), recurrence(8, 2048, 1024)),
    *(softmax(4096, 1024), softmax(256, 50257), cross_entropy(256, 50257), cross_entropy(4096, 1024)),
)


def torch_step(function, args, cotangent):
    result = function(*args)
    return result, *torch.autograd.grad(result, [x for x in args if x.requires_grad], cotangent)


def jax_step(function, args, cotangent):
    """Forward and backward are compiled apart, as they are when other layers lie between."""
    arrays, cotangent = [jnp.asarray(x.detach().numpy()) for x in args], jnp.asarray(cotangent.numpy())
    count = sum(x.requires_grad for x in args)
    forward = jax.jit(lambda *arrays: jax.vjp(lambda *floats: function(*floats, *arrays[count:]), *arrays[:count]))
    backward = jax.jit(lambda pull_back, cotangent: pull_back(cotangent))

    def step():
        result, pull_back = forward(*arrays)
        return jax.block_until_ready((result, *backward(pull_back, cotangent)))

    return step


def data_of(row):
    torch.manual_seed(0)
    args = [x.requires_grad_(x.is_floating_point()) for x in row.make()]
    return args, torch.randn(args[0].shape if args[-1].is_floating_point() else args[-1].shape)


def measure(row):
    args, cotangent = data_of(row)
    ours = partial(torch_step, row.ours, args, cotangent)
    others = {name: partial(torch_step, peer, args, cotangent) for name, peer in row.torch.items()}
    others |= {name: jax_step(peer, args, cotangent) for name, peer in row.jax.items()}
    for name, peer in others.items():
        for got, expected in zip(ours(), peer(), strict=True):
            error = (got - torch.from_dlpack(expected.detach() if torch.is_tensor(expected) else expected)).abs().max()
            assert error <= 1e-3 * got.abs().max(), f"{row.name}: scanfold and {name} disagree"
    glance = interleaved(others, seconds=0, rounds=1)
    quick = {name: peer for name, peer in others.items() if glance[name] < SLOW_PEER * min(glance.values())}
    times = interleaved({"scanfold": ours, **quick}, seconds=3)
    mine, peer = times.pop("scanfold"), min(times, key=times.get)
    ratio = times[peer] / mine
    verdict = f"{ratio:.2f} | {row.target:g}x {'met' if ratio >= row.target else '**missed**'}"
    print(
        f"| {row.name} | {mine * 1e3:.3g} | {peer} {times[peer] * 1e3:.3g} | {verdict} |",
        flush=True,
    )


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_ratio():
    """The peak of one step in a fresh process, over its inputs, outputs and their gradients. For Linux."""
    small = [x.requires_grad_() for x in mamba_arguments(2, 8, 8, 16)]
    torch_step(SCAN.ours, small, torch.ones(2, 8, 8))
    args, cotangent = data_of(SCAN)
    given, before = sum(x.nbytes for x in (*args, cotangent)), resident("VmRSS")
    made = sum(x.nbytes for x in torch_step(SCAN.ours, args, cotangent))
    return (given + resident("VmHWM") - before) / (given + made)


def mamba():
    """Four layers of mamba-130m's width, with a vocabulary that leaves the layers their share of the whole model."""
    from transformers import MambaConfig, MambaForCausalLM

    from scanfold.mamba import accelerate

    torch.manual_seed(0)
    plain = MambaForCausalLM(MambaConfig(vocab_size=8380, hidden_size=768, num_hidden_layers=4))
    fast, tokens = accelerate(copy.deepcopy(plain)), torch.randint(1, 8380, (1, 256))

    def train(model):
        torch.autograd.grad(model.train()(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))

    @torch.no_grad()
    def prefill(model):
        model.eval()(tokens, use_cache=True, logits_to_keep=1)

    def decode(model):
        model.eval().generate(tokens[:, :2], max_new_tokens=32, min_new_tokens=32, do_sample=False)

    print("\n| Mamba, 4 layers of width 768 | scanfold, ms | transformers, ms | Ratio |\n|---|---:|---:|---:|")
    for name, job in {
        "Training step, 256 tokens": train,
        "Prefill, 256 tokens": prefill,
        "Generating 32 tokens": decode,
    }.items():
        ours, theirs = interleaved({"ours": partial(job, fast), "theirs": partial(job, plain)}, rounds=5).values()
        print(f"| {name} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {theirs / ours:.2f} |", flush=True)


def main(words):
    def wanted(name):
        return not words or any(word in name for word in words)

    print(hardware())
    print("\n| Forward and backward | scanfold, ms | Fastest peer, ms | Ratio | Target |\n|---|---:|---|---:|---|")
    for row in ROWS:
        if wanted(row.name):
            measure(row)
    if wanted("memory"):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            pool.apply(memory_ratio)  # Fills the cache, so that the compiler's memory is not counted.
            ratio = pool.apply(memory_ratio)
        print(f"\nThe selective scan's peak memory is {ratio:.2f}x its inputs, outputs and gradients (target: 1.5x).")
    if wanted("mamba"):
        mamba()


if __name__ == "__main__":
    main(sys.argv[1:])
