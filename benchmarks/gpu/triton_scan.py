"""The linear recurrence as one would write it in Triton: `tl.associative_scan` on each tile, and a carry."""

import torch
import triton
import triton.language as tl


@triton.jit
def _merge(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def recurrence(
    a_data, b_data, h_data, LENGTH: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr
):
    steps = tl.arange(0, STEPS)[:, None]
    channels = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    first = tl.program_id(0).to(tl.int64) * LENGTH * CHANNELS
    carry = tl.zeros((1, LANES), tl.float32)
    for start in range(0, LENGTH, STEPS):
        places, inside = first + (start + steps) * CHANNELS + channels, start + steps < LENGTH
        a = tl.load(a_data + places, inside, 1.0).to(tl.float32)
        b = tl.load(b_data + places, inside, 0.0).to(tl.float32)
        gain, h = tl.associative_scan((a, b), 0, _merge)
        h += gain * carry
        tl.store(h_data + places, h.to(h_data.dtype.element_ty), inside)
        carry = tl.sum(tl.where(steps == STEPS - 1, h, 0.0), 0, keep_dims=True)


def scan(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """For (batch, time) or (batch, time, channels), with a power of two of channels."""
    channels = a.shape[2] if a.ndim == 3 else 1
    lanes, h = min(channels, 32), torch.empty_like(b)
    steps = min(2048 // lanes, triton.next_power_of_2(a.shape[1]))
    recurrence[a.shape[0], channels // lanes](a, b, h, a.shape[1], channels, steps, lanes, num_warps=8)
    return h
