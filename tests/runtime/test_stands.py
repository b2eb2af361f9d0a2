"""The stand's path for a CUDA device, with torch's CPU tensors and stand-in events in the device's place."""

import numpy as np
import torch
from support.candidates import RunningSum

import scanfold as sf
from scanfold.runtime import stands
from scanfold.runtime.workloads import workload


def test_through_torch_it_reads_the_results_and_times_the_call_alone(monkeypatch):
    clock = {"milliseconds": 0}

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = clock["milliseconds"]

        def elapsed_time(self, later):
            return later.at - self.at

    def taking(milliseconds):
        return lambda *args: clock.update(milliseconds=clock["milliseconds"] + milliseconds)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "set_device", taking(0))
    monkeypatch.setattr(torch.cuda, "synchronize", taking(0))
    monkeypatch.setattr(torch.Tensor, "zero_", taking(1000))
    monkeypatch.setattr(stands, "machine", lambda device: stands.Cuda("cpu"))
    values = sf.ops.cumsum.spec.gather([sf.like((3, 7000))], {})
    data, _ = workload(sf.ops.cumsum.spec.problem(values), values, {})
    stand = stands.Stand(data, "cuda:0")
    readings = stand.read(0, RunningSum((3, 7000), (3, 7000)))
    expected = np.cumsum(np.resize(data.arguments[0].pattern.view(np.float32), (3, 7000)), axis=1).ravel()
    assert readings.repeatable
    np.testing.assert_array_equal(readings.corners[0].view(np.float32), expected)
    np.testing.assert_array_equal(readings.samples[0].view(np.float32), expected)
    assert stand.machine.time(taking(2)) == 0.002
    assert clock["milliseconds"] > 3000
