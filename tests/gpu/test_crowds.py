"""Grids of many waves, whose blocks start and exit while others run. The simulator has too few at once to show that."""

import pytest
import torch
from support.backends import TARGETS, varied_schedules

import scanfold as sf

pytestmark = pytest.mark.gpu
TWINS = {"cumsum": lambda x: torch.cumsum(x, -1), "softmax": lambda x: torch.softmax(x, -1)}


@pytest.mark.parametrize(
    ("name", "shape"), [("cumsum", (2048, 32768)), ("cumsum", (3, 20_000_003)), ("softmax", (1024, 50257))]
)
def test_every_knob_on_a_full_chip(gpu, name, shape, monkeypatch):
    monkeypatch.setitem(TARGETS, "gpu", gpu.target)
    kernel, like = getattr(sf.ops, name), sf.like(shape)
    clusters = [found for found in kernel.schedules(like, target=gpu.target) if found.row == "held"]
    schedules = dict.fromkeys([*varied_schedules("gpu", kernel, like), *clusters[:4]])
    kernels = [kernel.compile(like, target=gpu.target, schedule=schedule) for schedule in schedules]
    if not gpu.is_real:
        pytest.skip("too large for the simulator")
    x = gpu.uniform(shape)
    expected = TWINS[name](x.double())
    for compiled in kernels:
        first = compiled(x)
        assert (first - expected).abs().max() <= 2e-5 * expected.abs().max(), compiled
        assert all(torch.equal(first, compiled(x)) for _ in range(5)), compiled
