"""What one rank does in the tests of sharding. It lives here so that other processes can import it."""

import runpy
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from support import programs

import scanfold as sf
from scanfold.runtime.dispatch import Dispatcher


def kernel_named(name):
    """An operation's name, or a random program's seed."""
    return programs.draw_program(name).kernel if isinstance(name, int) else getattr(sf.ops, name)


def cut(array, dimension, lengths, rank):
    """This rank's slice, or all of an array that lacks the axis."""
    if dimension is None:
        return array
    return np.split(array, list(accumulate(lengths))[:-1], dimension)[rank]


def _interpreted(self, args, kwargs, out=None):
    values = self.spec.gather(args, kwargs)
    results = [torch.from_numpy(result) for result in self.spec.problem(values).reference(values)]
    return results[0] if len(results) == 1 else tuple(results)


def _running(compiled):
    """Unless `compiled`, kernels run in the reference loop, which spares the tests most of their time."""
    return nullcontext() if compiled else patch.object(Dispatcher, "__call__", _interpreted)


def run_sharded(rank, group, name, over, slices, cotangents, options, compiled):
    """The results and the gradients of the float arguments."""
    with _running(compiled):
        kernel = kernel_named(name).sharded(over, group)
        tensors = {key: torch.tensor(array) for key, array in slices[rank].items()}
        leaves = {key: x.requires_grad_() for key, x in tensors.items() if x.is_floating_point() or x.is_complex()}
        with torch.set_grad_enabled(cotangents is not None):
            results = kernel(**tensors, **options)
        results = results if isinstance(results, tuple) else (results,)
        if cotangents is not None:
            pairs = [(y, torch.tensor(g)) for y, g in zip(results, cotangents[rank], strict=True) if g is not None]
            torch.autograd.backward(*zip(*pairs, strict=True))
        gradients = {key: x.grad.numpy() for key, x in leaves.items() if x.grad is not None}
        return [result.detach().numpy() for result in results], gradients, kernel.bytes_sent


def refusal(rank, group, name, over, shapes, grad=False):
    """The message with which a call on ones of these shapes is refused."""
    args = [torch.ones(shape, dtype=torch.float64, requires_grad=grad) for shape in shapes[rank]]
    try:
        with _running(compiled=False):
            result = kernel_named(name).sharded(over, group)(*args)
            torch.autograd.grad(result.sum(), args, create_graph=True)
    except sf.ArgumentError as error:
        return str(error)
    return None


def on_numpy_and_into_out(rank, group):
    kernel, out = sf.ops.cumsum.sharded("n", group), torch.zeros(2, dtype=torch.float64)
    kernel(torch.ones(2, dtype=torch.float64), out=out)
    return kernel(np.ones(2)), out.tolist()


def manual_result(rank, group):
    """The first block of the manual's page, in the process group that is there already."""
    code = (Path(__file__).parents[2] / "docs/sharding.md").read_text().split("```")[1].removeprefix("python")
    with _running(compiled=False), patch("torch.distributed.init_process_group"):
        exec(code, names := {})
    return names["y"][0, 0, -1].item()


def example_errors(rank, group, compiled):
    with _running(compiled):
        return [
            error for _, error, _ in runpy.run_path(Path(__file__).parents[2] / "examples/across_ranks.py")["errors"]()
        ]
