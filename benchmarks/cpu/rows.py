"""The rows of the benchmark: each operation, at each kind of shape, with its peers and its target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.cpu import kernels, loops, peers
from scanfold import ops


@dataclass(frozen=True)
class Row:
    """
    arguments:  a letter and a shape for each: n is normal, u is uniform in (0.5, 1), m is its negative, p is near 1,
                and l is a label. Capitals stay float32 in a half-precision row.
    target:     the least ratio to the fastest peer. Those of 2 are also met within 15% of the stream.
    """

    name: str
    kernel: Callable
    arguments: tuple[tuple[str, tuple[int, ...]], ...]
    torch: Callable | None = None
    jax: tuple[Callable, ...] = ()
    numba: Callable | None = None
    options: dict = field(default_factory=dict)
    target: float = 1
    dtype: str = "float32"
    tensors: bool = False
    fresh: bool = False
    takes_out: bool = False  # Whether the torch peer can write into a given tensor.
    loops_in_python: bool = False  # Whether it would take torch.compile minutes to unroll.

    @property
    def label(self) -> str:
        shape = max((shape for _, shape in self.arguments), key=np.prod)
        axis = f", axis {self.options['axis']}" if "axis" in self.options else ""
        return f"{self.name} {'x'.join(map(str, shape))}{axis}{', reverse' * ('reverse' in self.options)}"

    def like(self, dtype: str) -> "Row":
        return replace(self, dtype=dtype, target=1, tensors=True, numba=self.numba if dtype == "float64" else None)


def _along(name, torch_function, jax_function, shape, axis=-1, numba=None, data="n", **more) -> Row:
    options, numba = ({}, numba) if axis == -1 else ({"axis": axis}, None)
    on_torch, on_jax = partial(torch_function, dim=axis), partial(jax_function, axis=axis % len(shape))
    return Row(name, getattr(ops, name), ((data, shape),), on_torch, (on_jax,), numba, options, **more)


softmax = partial(_along, "softmax", torch.softmax, jax.nn.softmax, numba=loops.softmax, target=2, takes_out=True)
log_softmax = partial(_along, "log_softmax", torch.log_softmax, jax.nn.log_softmax, target=2, takes_out=True)
logsumexp = partial(_along, "logsumexp", torch.logsumexp, jax.nn.logsumexp, target=2)
cumsum = partial(_along, "cumsum", torch.cumsum, jnp.cumsum, numba=loops.cumsum, target=2, takes_out=True)
logcumsumexp = partial(
    _along, "logcumsumexp", torch.logcumsumexp, jax.lax.cumlogsumexp, numba=loops.logcumsumexp, target=4, takes_out=True
)


def cumsum_in_the_middle(*shape: int) -> Row:
    return replace(cumsum(shape, axis=1), numba=loops.cumsum_in_the_middle)


def cross_entropy(rows: int, classes: int) -> Row:
    arguments, on_torch = (("n", (rows, classes)), ("l", (rows,))), partial(F.cross_entropy, reduction="none")
    return Row("cross_entropy", ops.cross_entropy, arguments, on_torch, (peers.jax_cross_entropy,), target=2)


def recurrence(*shape: int) -> Row:
    axis = 1 if len(shape) == 3 else -1
    on_jax = tuple(partial(peer, axis=axis) for peer in (peers.jax_recurrence, peers.jax_tree_recurrence))
    row = Row("linear_recurrence", ops.linear_recurrence, (("u", shape), ("n", shape)), None, on_jax, loops.recurrence)
    if axis == 1:
        row = replace(row, torch=peers.torch_recurrence_in_the_middle, numba=loops.recurrence_in_the_middle)
    return replace(row, options={"axis": 1} if axis == 1 else {}, target=2, loops_in_python=True)


def reverse_recurrence(rows: int, length: int) -> Row:
    def flipped(peer: Callable) -> Callable:
        return lambda a, b: peer(a[:, ::-1], b[:, ::-1])[:, ::-1]

    row = recurrence(rows, length)
    return replace(row, jax=tuple(map(flipped, row.jax)), numba=loops.reverse_recurrence, options={"reverse": True})


def selective_scan(b: int, d: int, t: int, n: int) -> Row:
    series, matrix = ("n", (b, d, t)), ("n", (b, n, t))
    arguments = (series, series, ("M", (d, n)), matrix, matrix, ("N", (d,)), series)
    on = (peers.torch_selective_scan, (peers.jax_selective_scan,), loops.selective_scan)
    return Row("selective_scan", ops.selective_scan, arguments, *on, {"delta_softplus": True}, 7, loops_in_python=True)


def decoding(batch: int, heads: int, groups: int, keys: int, width: int) -> Row:
    arguments = (("n", (batch, heads, 1, width)), *[("n", (batch, groups, keys, width))] * 2)
    return Row("attention", ops.attention, arguments, peers.torch_decode, (peers.jax_decode,))


def _other_operations() -> Iterator[Row]:
    wide, vector, state, channels = ("n", (4096, 1024)), ("n", (1024,)), ("n", (256, 16)), ("u", (256,))
    yield _along("cumprod", torch.cumprod, jnp.cumprod, wide[1], numba=loops.cumprod, data="p", takes_out=True)
    yield Row("cummax", ops.cummax, (wide,), partial(torch.cummax, dim=-1))
    yield _along("argmax", torch.argmax, jnp.argmax, wide[1])
    yield _along("var_mean", torch.var_mean, lambda x, axis: (x.var(axis, ddof=1), x.mean(axis)), wide[1])
    norms = {"layer_norm": (F.layer_norm, peers.jax_layer_norm, 2), "rms_norm": (F.rms_norm, peers.jax_rms_norm, 1)}
    for name, (on_torch, on_jax, count) in norms.items():
        bound = partial(lambda norm, x, *rest: norm(x, x.shape[-1:], *rest), on_torch)
        yield Row(name, getattr(ops, name), (wide, *[vector] * count), bound, (on_jax,))
    arguments = (("n", (4, 256, 2048)), ("m", (256, 16)), state, state, channels, channels)
    yield Row("ssm", ops.ssm, arguments, peers.torch_ssm, (peers.jax_ssm,))
    yield decoding(1, 32, 8, 8192, 128)
    yield replace(decoding(4, 12, 12, 1000, 64), tensors=True, fresh=True)
    yield Row(
        "merge_attention_states",
        ops.merge_attention_states,
        (("n", (8192, 128)), ("n", (8192,))) * 2,
        peers.torch_merge,
    )
    token, step = ("n", (1, 1536)), ("n", (1, 16))
    arguments = (("n", (1, 1536, 16)), token, token, ("m", (1536, 16)), step, step, ("n", (1536,)), token)
    update = Row("selective_state_update", ops.selective_state_update, arguments, peers.torch_state_update)
    yield replace(update, options={"dt_softplus": True}, tensors=True, fresh=True)


def _users_kernels() -> Iterator[Row]:
    yield replace(softmax((4096, 1024)), name="user's softmax", kernel=kernels.own_softmax)
    yield Row(
        "user's entropy", kernels.entropy, (("n", (4096, 1024)),), peers.torch_entropy, (peers.jax_entropy,), target=2
    )
    on = (peers.torch_min_gru, (peers.jax_min_gru,), loops.min_gru)
    yield Row("user's minGRU", kernels.min_gru, (("n", (8, 1024, 512)),) * 2, *on, target=2, loops_in_python=True)
    yield Row("user's queue", kernels.queue, (("n", (1024, 4096)),), numba=loops.queue, target=2)


def rows(seed: int) -> Iterator[Row]:
    """`seed` draws the last few shapes."""
    yield selective_scan(2, 1536, 1024, 16)
    yield replace(selective_scan(1, 768, 517, 16), tensors=True, fresh=True)
    yield logcumsumexp((1024, 8192))
    yield logcumsumexp((64, 1001), tensors=True, fresh=True)
    for shape in ((4096, 1024), (64, 131072), (32, 128_256), (128, 1000), (100_000, 21), (1, 1 << 23)):
        yield softmax(shape)
    yield softmax((4096, 1024), tensors=True, fresh=True)
    yield softmax((8, 512, 1024), axis=1)
    yield softmax((100_000, 3, 2), axis=1)
    yield softmax((5000, 8, 8), axis=1)
    yield softmax((32, 128), target=1, tensors=True, fresh=True)
    yield log_softmax((4096, 1024))
    yield log_softmax((6000, 65))
    yield log_softmax((256, 50257), tensors=True, fresh=True)
    yield logsumexp((4096, 1024))
    yield logsumexp((2048, 2048), axis=0)
    yield cross_entropy(256, 50257)
    for shape in ((1024, 8192), (128, 1000), (200_000, 12), (10_000, 17), (1, 1 << 24)):
        yield cumsum(shape)
    yield cumsum((4096, 2048), axis=0, fresh=True)
    yield cumsum_in_the_middle(16, 20_000, 3)
    yield cumsum_in_the_middle(192, 4, 2048)
    for shape in ((4096, 4096), (64, 2049), (200_000, 12), (100_000, 21), (1, 1 << 24), (8, 2048, 1024)):
        yield recurrence(*shape)
    yield replace(recurrence(2048, 2048), tensors=True, fresh=True)
    yield reverse_recurrence(10_000, 300)
    yield from _users_kernels()
    draw = np.random.default_rng(seed)
    for make in (softmax, logsumexp, cumsum, lambda shape: recurrence(*shape)):
        length = int(2 ** draw.uniform(6, 16))
        row = make((int(2 ** draw.uniform(20, 23)) // length, length))
        yield replace(row, name=f"{row.name} (drawn)")
    yield from _other_operations()
    for row in (softmax((4096, 1024)), logcumsumexp((512, 4096)), cumsum((1024, 4096)), recurrence(1024, 4096)):
        yield from (row.like(dtype) for dtype in ("bfloat16", "float64"))
    yield selective_scan(1, 1536, 1024, 16).like("bfloat16")
    yield decoding(1, 32, 8, 8192, 128).like("bfloat16")
