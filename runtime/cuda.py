"""Runs a solution on CUDA tensors, in process: through the driver API, on torch's current stream for their device."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any, NamedTuple

from scanfold.codegen import launching
from scanfold.codegen.launching import Count, Kernel, Lowered, Pointer, Scalar, Scratch, Stride
from scanfold.codegen.shipping.modules import lowered
from scanfold.codegen.toolchain import Binary, Resources, compile_device
from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.runtime.dispatch import Run
from scanfold.schedules.launches import Sizes
from scanfold.schedules.steps import WORKSPACE_ALIGNMENT, Solution
from scanfold.schedules.targets import CUDA_ARCHITECTURES, Target

_DEFAULT_SHARED_BYTES = 48 * 1024
_SLOT_BYTES = 8
_NO_DEVICE = 'To compile or simulate without a GPU, name an architecture, as in target="sm_90"'


@cache
def _driver() -> Any:
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError:
        raise ToolchainError(f"running on a GPU needs `pip install 'scanfold[cuda]'`. {_NO_DEVICE}") from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise ToolchainError(f"no NVIDIA driver is installed. {_NO_DEVICE}") from None
    if status:
        raise ToolchainError(f"no CUDA device can be used: {status.name}. {_NO_DEVICE}")
    return driver


def _ask(function: str, *arguments: object) -> Any:
    """Calls the driver, and gives its result if there is one."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise _failure(function, status)
    return results[0] if results else None


def _failure(function: str, status: Any) -> ToolchainError:
    problem = f"the CUDA driver failed in {function}: {status.name}"
    if function == "cuModuleLoadData" and (major := _ask("cuDriverGetVersion") // 1000) < 13:
        problem += f". It is a driver for CUDA {major}, and code from CUDA 13's compiler needs release 580 or later"
    return ToolchainError(problem)


def _ordinal(name: str) -> int:
    """Of "cuda:1"; or of "cuda", which is torch's current device."""
    number, torch = name.partition(":")[2].strip(), sys.modules.get("torch")
    if number and not number.isdecimal():
        raise ArgumentError(f'unknown target {name!r}. A device is "cuda", or has a number as in "cuda:1"')
    return int(number or (torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0))


def device_target(name: str) -> Target:
    return _target(_ordinal(name))


@cache
def _target(ordinal: int) -> Target:
    if ordinal >= (count := _ask("cuDeviceGetCount")):
        raise ArgumentError(f"there is no cuda:{ordinal}: this machine has {count} CUDA devices")
    device, attributes = _ask("cuDeviceGet", ordinal), _driver().CUdevice_attribute
    major = _ask("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _ask("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    target = Target("cuda", f"sm_{major}{minor}", _ask("cuDeviceGetName", 256, device).split(b"\0")[0].decode())
    if target.arch not in CUDA_ARCHITECTURES:
        raise ToolchainError(f"cuda:{ordinal} is {target}, but scanfold supports {', '.join(CUDA_ARCHITECTURES)}")
    return target


@cache
def _context(ordinal: int) -> Any:
    """The primary context, which is the one that torch uses."""
    return _ask("cuDevicePrimaryCtxRetain", _ask("cuDeviceGet", ordinal))


class _Launch(NamedTuple):
    """`cleared` is the part of the workspace to zero first, and `parameters` lists the addresses of their values."""

    function: Any
    geometry: tuple[int, ...]
    parameters: ctypes.Array[ctypes.c_void_p]
    cleared: range


class CudaExecutable:
    """It needs a compiler only for `binary`, and a device only for `bind`."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution
        self.lowered: Lowered = lowered(solution)
        self._functions: dict[int, list[Any]] = {}

    @property
    def source(self) -> str:
        """The device code alone."""
        return self.lowered.source

    @cached_property
    def binary(self) -> Binary:
        return compile_device(self.source, self.solution.target.arch)

    @property
    def resources(self) -> list[Resources]:
        """Of each kernel, in the order of their launches."""
        return [self.binary.resources[kernel.name] for kernel in self.lowered.kernels]

    def _loaded(self, ordinal: int) -> list[Any]:
        """The kernels on a device. They are never unloaded, since a captured graph may still name them."""
        if ordinal not in self._functions:
            cubin, modes = self.binary.cubin, _driver().CUstreamCaptureMode
            _ask("cuCtxPushCurrent", _context(ordinal))
            # A first call may come while a graph is captured, when strict modes refuse calls that allocate.
            mode = _ask("cuThreadExchangeStreamCaptureMode", modes.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                module = _ask("cuModuleLoadData", cubin)
                self._functions[ordinal] = [_function(module, kernel) for kernel in self.lowered.kernels]
            finally:
                _ask("cuThreadExchangeStreamCaptureMode", mode)
                _ask("cuCtxPopCurrent")
        return self._functions[ordinal]

    def bind(self, sizes: Sizes, strides: Mapping[str, Mapping[str, int]], device: str) -> Run:
        """Works out all that does not depend on addresses. A call then fills one table, and launches."""
        ordinal, kernels = _ordinal(device), self.lowered.kernels
        if (found := _target(ordinal)).arch != self.solution.target.arch:
            problem = f"this kernel is compiled for {self.solution.target.arch}, but {device} is {found}"
            raise ArgumentError(f'{problem}. Compile it with target="{device}"')
        grids = [launching.evaluate(kernel.grid, sizes) for kernel in kernels]
        if max(grids, default=0) > launching.MAX_GRID or not all(kernel.fits(sizes) for kernel in kernels):
            raise ArgumentError("these arrays are too large for one launch. Split the batch")
        table = _Table(self.solution, self.lowered, sizes, strides)
        launches = [
            _Launch(function, (grid, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes), *table.parameters(kernel))
            for kernel, function, grid in zip(kernels, self._loaded(ordinal), grids, strict=True)
        ]
        return _runner(table, [launch for launch in launches if launch.geometry[0]], ordinal)


def _function(module: Any, kernel: Kernel) -> Any:
    function, names = _ask("cuModuleGetFunction", module, kernel.name.encode()), _driver().CUfunction_attribute
    if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
        _ask("cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes)
    return function


class _Table:
    """All kernels' parameters, in 8-byte slots: the arrays, the parts of the workspace, then constants."""

    def __init__(
        self, solution: Solution, code: Lowered, sizes: Sizes, strides: Mapping[str, Mapping[str, int]]
    ) -> None:
        arrays = solution.program.arrays
        self.sizes, self.strides = sizes, strides
        regions = len(code.workspaces) + sum(len(kernel.scratch) for kernel in code.kernels)
        formats = [launching.scalar_format(array) or "Q" for array in arrays] + ["Q"] * regions
        padded = "".join(f"{kind}{_SLOT_BYTES - struct.calcsize(kind)}x" for kind in formats)
        self.slots = (
            ctypes.c_int64 * (len(arrays) + regions + sum(len(kernel.parameters) for kernel in code.kernels))
        )()
        self.fill: Callable[..., None] = partial(struct.Struct(f"={padded}").pack_into, self.slots, 0)
        self.offsets, self.workspace_bytes = list[int](), 0
        self._first_region, self._constants = len(arrays), len(arrays) + regions
        self._arrays = {array.name: at for at, array in enumerate(arrays)}
        self._arrays |= {place.array.name: self._reserve(place.size) for place in code.workspaces}

    def _reserve(self, size: launching.Extent) -> int:
        self.offsets.append(self.workspace_bytes)
        self.workspace_bytes += -(-launching.evaluate(size, self.sizes) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        return self._first_region + len(self.offsets) - 1

    def _constant(self, value: int) -> int:
        self.slots[self._constants] = value
        self._constants += 1
        return self._constants - 1

    def parameters(self, kernel: Kernel) -> tuple[ctypes.Array[ctypes.c_void_p], range]:
        """The addresses of a kernel's slots, as cuLaunchKernel takes them, and what to clear before it."""
        slots, cleared = [], range(0)
        for parameter in kernel.parameters:
            match parameter.value:
                case Pointer(array) | Scalar(array):
                    slots.append(self._arrays[array.name])
                case Stride(array, axis):
                    slots.append(self._constant(1 if axis == array.unit else self.strides[array.name][axis]))
                case Count(extent):
                    slots.append(self._constant(launching.evaluate(extent, self.sizes)))
                case Scratch(size, clear):
                    slots.append(self._reserve(size))
                    if clear:
                        start = cleared.start if cleared else self.offsets[-1]
                        cleared = range(start, self.offsets[-1] + launching.evaluate(size, self.sizes))
        addresses = [ctypes.addressof(self.slots) + slot * _SLOT_BYTES for slot in slots]
        return (ctypes.c_void_p * len(slots))(*addresses), cleared


def _runner(table: _Table, launches: list[_Launch], ordinal: int) -> Run:
    driver, torch, context, fill = _driver(), sys.modules["torch"], _context(ordinal), table.fill
    push, pop = driver.cuCtxPushCurrent, driver.cuCtxPopCurrent
    start, clear = driver.cuLaunchKernel, driver.cuMemsetD8Async
    current_stream = torch._C._cuda_getCurrentRawStream  # The public call builds an object, at several times the cost.
    # torch's allocator reuses a block in stream order, and keeps it for a graph that is being captured.
    allocate = partial(torch.empty, table.workspace_bytes, dtype=torch.uint8, device=torch.device("cuda", ordinal))
    lock = threading.Lock()  # The driver reads the table while other threads run.

    def run(*addresses: int | float) -> None:
        workspace = allocate() if table.workspace_bytes else None
        base, stream = 0 if workspace is None else workspace.data_ptr(), current_stream(ordinal)
        if status := push(context)[0]:
            raise _failure("cuCtxPushCurrent", status)
        try:
            with lock:
                fill(*addresses, *[base + offset for offset in table.offsets])
                for function, geometry, parameters, cleared in launches:
                    if cleared and (status := clear(base + cleared.start, 0, len(cleared), stream)[0]):
                        raise _failure("cuMemsetD8Async", status)
                    if status := start(function, *geometry, stream, ctypes.addressof(parameters), 0)[0]:
                        raise _failure("cuLaunchKernel", status)
        finally:
            pop()

    return run


_executables: dict[tuple[str, str], CudaExecutable] = {}


def load(solution: Solution) -> CudaExecutable:
    key = solution.digest, solution.program.name
    if key not in _executables:
        _executables[key] = CudaExecutable(solution)
    return _executables[key]
