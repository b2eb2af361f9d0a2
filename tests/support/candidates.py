"""Stand-ins for compiled schedules of a float32 running sum, some with planted faults. Workers import this module."""

import ctypes
import os
import time
from dataclasses import dataclass

import numpy as np


def _floats(address, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = np.ctypeslib.as_array((ctypes.c_float * span).from_address(address))
    return np.lib.stride_tricks.as_strided(flat, shape, [4 * stride for stride in strides])


@dataclass(frozen=True)
class RunningSum:
    shape: tuple[int, int]
    corner: tuple[int, int]
    fault: str = ""

    def build(self):
        if self.fault == "build raises":
            raise RuntimeError("no such instruction")
        if self.fault == "build crashes":
            os.abort()
        if self.fault == "build hangs":
            time.sleep(1000)

    def bind(self, corner):
        shape, strides = self.corner if corner else self.shape, (self.shape[1], 1)

        def run(source, destination):
            x, y = _floats(source, shape, strides), _floats(destination, shape, strides)
            if self.fault == "crashes":
                ctypes.string_at(8)
            if self.fault == "hangs":
                time.sleep(1000)
            rows = len(x) // 2 if self.fault == "writes half" else len(x)
            kept = y[-1, -1].copy()
            np.cumsum(x[:rows], axis=1, out=y[:rows])
            if self.fault == "skips the last" and not corner:
                y[-1, -1] = kept
            if self.fault == "exclusive" or (self.fault == "wrong when large" and not corner):
                y -= x
            if self.fault == "clobbers":
                x[...] = 0

        return run
