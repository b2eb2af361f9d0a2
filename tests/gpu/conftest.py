"""The tests that a GPU bundle carries. With SCANFOLD_REHEARSE=sm_90 they run on the simulator instead."""

import os
from dataclasses import dataclass

import pytest
import torch
from support.cuda import skip_without_gpu

from benchmarks.gpu.rehearsal import VARIABLE, on_the_simulator
from scanfold.runtime.cuda import device_target


@dataclass(frozen=True)
class Gpu:
    device: str
    arch: str

    @property
    def is_real(self):
        return self.device != "cpu"

    @property
    def target(self):
        return self.device if self.is_real else self.arch

    def uniform(self, shape, low=-2.0, high=2.0, dtype=torch.float32):
        values = torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape) + int(100 * low)))
        return (low + (high - low) * values).to(self.device, dtype)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(tmp_path / "records"))
    if arch := os.environ.get(VARIABLE):
        with on_the_simulator(arch):
            yield Gpu("cpu", arch)
    else:
        skip_without_gpu()
        yield Gpu("cuda", device_target("cuda").arch)
