"""Times one row: scanfold, each peer, and a plain stream of the same bytes, interleaved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.cpu import loops
from benchmarks.cpu.rows import Row
from benchmarks.timing import interleaved
from scanfold.runtime.arrays import to_numpy

_SLOW_PEER = 4  # A peer this many times slower than the best one at first sight is not timed again.


@dataclass(frozen=True)
class Result:
    """Times are in seconds. `tuned` is the time with the best schedule that tuning found, if it was run."""

    label: str
    dtype: str
    call: str
    target: float
    ours: float
    peer: str
    theirs: float
    stream: float | None
    tuned: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def met(self) -> bool:
        return self.ratio >= self.target or (self.target == 2 and self.ours <= 1.15 * (self.stream or 0))


def _tensors(row: Row) -> list[torch.Tensor]:
    torch.manual_seed(0)
    makers = {
        "n": torch.randn,
        "u": lambda shape: 0.5 + 0.5 * torch.rand(shape),
        "m": lambda shape: -0.5 - 0.5 * torch.rand(shape),
        "p": lambda shape: 1 + 0.01 * torch.randn(shape),
        "l": lambda shape: torch.randint(row.arguments[0][1][-1], shape),
    }
    made = [(kind, makers[kind.lower()](shape)) for kind, shape in row.arguments]
    typed = [x if kind.isupper() or kind == "l" else x.to(getattr(torch, row.dtype)) for kind, x in made]
    return [_on_numpy_pages(x) for x in typed]


def _on_numpy_pages(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy asks for huge pages, so every library reads memory of the same kind."""
    pages = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return pages.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _like_a_peers(results: object) -> object:
    """scanfold aligns its own results, which would favour it if they were its `out=`."""
    if isinstance(results, tuple):
        return tuple(map(_like_a_peers, results))
    return _on_numpy_pages(results) if isinstance(results, torch.Tensor) else np.empty_like(results)


def _first(results: object) -> np.ndarray:
    first = results[0] if isinstance(results, tuple) else results
    return (to_numpy(first) if isinstance(first, torch.Tensor) else np.asarray(first)).astype(np.float64)


def _jax_run(function: Callable, arrays: list[np.ndarray], fresh: bool) -> Callable:
    """Unless the output is to be fresh, the last one is donated to the next call."""
    data = [jnp.asarray(array) for array in arrays]
    jitted = jax.jit(lambda last, *args: function(*args), donate_argnums=() if fresh else 0, keep_unused=True)
    last = jax.jit(function)(*data)

    def run() -> object:
        nonlocal last
        last = jax.block_until_ready(jitted(None if fresh else last, *data))
        return last

    return run


def _filling(function: Callable, arrays: list[np.ndarray], like: np.ndarray, fresh: bool) -> Callable:
    kept = np.empty_like(like)

    def run() -> np.ndarray:
        out = np.empty_like(like) if fresh else kept
        function(*arrays, out)
        return out

    return run


def _peers(row: Row, tensors: list[torch.Tensor], out: object) -> dict[str, Callable]:
    arrays, runs = [to_numpy(tensor) for tensor in tensors], {}
    if row.torch:
        given = {"out": _on_numpy_pages(row.torch(*tensors))} if row.takes_out and not row.fresh else {}
        runs["torch"] = partial(row.torch, *tensors, **given)
        if not row.loops_in_python:
            torch.compiler.reset()
            runs["torch.compile"] = partial(torch.compile(row.torch, dynamic=False), *tensors)
    for number, function in enumerate(row.jax):
        runs["JAX" + " (tree)" * number] = _jax_run(function, arrays, row.fresh)
    if row.numba:
        runs["Numba"] = _filling(row.numba, arrays, to_numpy(out), row.fresh)
    return runs


def _stream(row: Row, tensors: list[torch.Tensor], out: object) -> Callable | None:
    """For rows whose traffic is one or two like inputs, and at most one like output."""
    large = [to_numpy(x).reshape(-1).view(np.float32) for x in tensors if x.numel() * 8 > tensors[0].numel()]
    if row.target != 2 or row.dtype != "float32":
        return None
    if _first(out).size < large[0].size:
        return partial(loops.read, large[0])
    return _filling(loops.copy if len(large) == 1 else loops.add, large, large[0], fresh=False)


def measure(row: Row, seconds: float, tuning_budget: float) -> Result:
    tensors = _tensors(row)
    data = [tensor.clone() if row.kernel.spec.updates else tensor for tensor in tensors]
    data = data if row.tensors else [to_numpy(tensor) for tensor in data]
    out = row.kernel(*data, **row.options)
    options = row.options | ({} if row.fresh else {"out": _like_a_peers(out)})
    with jax.enable_x64(row.dtype == "float64"):
        runs, expected = _peers(row, tensors, out), _first(out)
        for name, run in runs.items() if not row.kernel.spec.updates else list(runs.items())[:1]:
            error = np.abs(_first(run()) - expected).max() / np.abs(expected).max()
            assert error < (0.25 if row.dtype == "bfloat16" else 2e-3), f"{row.label}: {name} differs by {error:.1e}"
        glance = interleaved(runs, seconds / 8, rounds=2)
        names = [name for name in runs if glance[name] < _SLOW_PEER * min(glance.values())]
        runs = {name: runs[name] for name in names} | {"ours": partial(row.kernel, *data, **options)}
        if stream := _stream(row, tensors, out):
            runs["stream"] = stream
        if tuning_budget:
            runs["ours"] = partial(row.kernel.compile(*data, **row.options), *data, **options)
            runs["ours"]()
            best = row.kernel.tune(*data, **row.options, budget=tuning_budget).best
            runs["tuned"] = partial(row.kernel.compile(*data, **row.options, schedule=best), *data, **options)
        times = interleaved(runs, seconds, rounds=9)
    peer, call = (
        min(names, key=times.__getitem__),
        f"{'torch' if row.tensors else 'NumPy'}, {'fresh' if row.fresh else 'out='}",
    )
    return Result(
        row.label,
        row.dtype,
        call,
        row.target,
        times["ours"],
        peer,
        times[peer],
        times.get("stream"),
        times.get("tuned"),
    )
