"""What tests ask of a process that has the fake driver."""

import sys
from functools import cache
from importlib import import_module

import numpy as np
from support import fake_driver, shipped

from scanfold.runtime import cuda
from scanfold.runtime.dispatch import Dispatcher, resolve_target
from scanfold.schedules.parsing import as_schedule

device_target = cuda.device_target


def start(compiles=True):
    global driver, torch
    if compiles:  # TVM takes what it finds under this name for the real torch.
        sys.modules["torch"] = None
        import_module("tvm")
    driver, torch = fake_driver.install()
    sys.modules["torch"] = torch


@cache
def _dispatcher(kernel, target, schedule):
    return Dispatcher(getattr(shipped, kernel).spec, target, schedule and as_schedule(schedule, target))


def call(kernel, arguments, device, stream, schedule=None, target=None, failure=0, version=13000):
    """A shared kernel's results, and what the driver saw."""
    driver.events, driver.failure, driver.version, torch.streams[device] = [], failure, version, stream
    tensors = [torch.Tensor(item, f"cuda:{device}") if isinstance(item, np.ndarray) else item for item in arguments]
    named = resolve_target(target, f"cuda:{device}") if target or schedule else None
    try:
        results = _dispatcher(kernel, named, schedule)(tensors, {})
    finally:
        assert not driver.contexts and driver.mode == 0
    return (tuple(item.array for item in results) if isinstance(results, tuple) else results.array), driver.events


def imported():
    return list(sys.modules)
