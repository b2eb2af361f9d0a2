"""A CUDA driver of two devices that hands launches to the simulator, and the little of torch that a launch needs.

The real cuda-bindings load it as libcuda.so.1, so how they pass each argument is tested too. `install` changes the
process for good: call it in one of its own.
"""

import ctypes
import sys
import tempfile
from collections import namedtuple
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from scanfold.codegen.simulator.building import build, compiler
from scanfold.codegen.tools import run_tool
from scanfold.runtime import cuda

DEVICES = [(b"First GPU", 8, 0), (b"Second GPU", 9, 0)]
INVALID_VALUE, INVALID_IMAGE, INVALID_CONTEXT, INVALID_HANDLE, CAPTURE_UNSUPPORTED, RELAXED = 1, 200, 201, 400, 900, 2
Event = namedtuple("Event", "what device stream")

LIBCUDA = """
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, int* status) {
  *function = find(name);
  return 0;
}
"""
ENTRIES = """
template <size_t... At> struct Indices {};
template <class... Types, size_t... At>
int unpack(void (*kernel)(Types...), cudaLaunchConfig_t config, void** values, Indices<At...>) {
  return cudaLaunchKernelEx(&config, kernel, *(Types*)values[At]...);
}
template <class... Types>
int unpack(void (*kernel)(Types...), cudaLaunchConfig_t config, void** values) {
  return unpack(kernel, config, values, Indices<__integer_pack(sizeof...(Types))...>());
}
#define ENTRIES(name) \\
  extern "C" int launch_##name(unsigned* n, void** values) { \\
    return unpack(name, {{n[0], n[1], n[2]}, {n[3], n[4], n[5]}, n[6]}, values); \\
  } \\
  extern "C" int set_##name(cudaFuncAttribute which, int value) { return cudaFuncSetAttribute(name, which, value); }
"""
OUT = POINTER(c_void_p)
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [OUT, c_int],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [OUT],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuModuleLoadData": [OUT, c_void_p],
    "cuModuleGetFunction": [OUT, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuMemsetD8Async": [c_void_p, c_ubyte, c_size_t, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}


class Driver:
    """A context is its device's number plus one. It acts as if a graph were always being captured."""

    def __init__(self):
        self.events, self.contexts, self.handles, self.mode, self.failure = [], [], [None], 0, 0
        self.version = 13000
        self.callbacks = {name: CFUNCTYPE(c_int, *types)(self.guarded(name)) for name, types in SIGNATURES.items()}

    def guarded(self, name):
        def call(*arguments):
            try:
                return getattr(self, name)(*arguments) or 0
            except Exception as error:
                print(f"{name}: {error!r}", file=sys.stderr)
                return INVALID_VALUE

        return call

    def handle(self, thing):
        self.handles.append(thing)
        return len(self.handles) - 1

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuDeviceGetCount(self, count):
        count[0] = len(DEVICES)

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = DEVICES[device][{75: 1, 76: 2}[attribute]]

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, DEVICES[device][0] + b"\0", len(DEVICES[device][0]) + 1)

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = device + 1

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context - 1)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop() + 1

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, mode[0] = mode[0], self.mode

    def cuModuleLoadData(self, module, image):
        if self.mode != RELAXED:
            return CAPTURE_UNSUPPORTED
        if self.version < 13000:
            return INVALID_IMAGE
        _, major, minor = DEVICES[self.contexts[-1]]
        built = (each for each in cuda._executables.values() if "binary" in vars(each))
        found = next(each for each in built if ctypes.string_at(image, len(each.binary.cubin)) == each.binary.cubin)
        assert f".target sm_{major}{minor}" in found.binary.ptx
        entries = "".join(f"ENTRIES({name})\n" for name in found.binary.resources)
        library = build({"module.cu": found.source + ENTRIES + entries}, f"sm_{major}{minor}", "library")
        module[0] = self.handle((self.contexts[-1], ctypes.CDLL(library)))
        self.events.append(Event("load", self.contexts[-1], None))

    def cuModuleGetFunction(self, function, module, name):
        device, library = self.handles[module]
        function[0] = self.handle((device, library[f"launch_{name.decode()}"], library[f"set_{name.decode()}"]))

    def cuFuncSetAttribute(self, function, attribute, value):
        return self.handles[function][2](attribute, value)

    def cuMemsetD8Async(self, address, value, count, stream):
        self.events.append(Event("clear", self.contexts[-1], stream))
        ctypes.memset(address, value, count)

    def cuLaunchKernel(self, function, *rest):
        (*numbers, stream, parameters, extra), (device, launch, _) = rest, self.handles[function]
        if self.contexts[-1:] != [device] or extra:
            return INVALID_HANDLE if self.contexts else INVALID_CONTEXT
        self.events.append(Event("launch", device, stream))
        return self.failure or launch((c_uint * 7)(*numbers), c_void_p(parameters))


class Tensor:
    """A NumPy array that claims to be on a device."""

    layout, is_nested, requires_grad = "torch.strided", False, False

    def __init__(self, array, device):
        self.array, self.device, self.shape, self.dtype = array, device, array.shape, array.dtype

    def stride(self):
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    def data_ptr(self):
        return self.array.ctypes.data

    def numel(self):
        return self.array.size

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: self.array.nbytes)

    def _is_zerotensor(self):
        return False

    def resolve_conj(self):
        return self

    resolve_neg = resolve_conj


def guard(*tensors, **options):
    def facts(tensor):
        return type(tensor) is Tensor and (tensor.device, tensor.dtype, tensor.shape, tensor.stride())

    expected = [*map(facts, tensors)]
    return SimpleNamespace(check=lambda *others: [*map(facts, others)] == expected)


def poisoned(shape, strides, dtype, device):
    size = np.dtype(dtype).itemsize
    memory = np.full(int(np.prod(shape)) * size + 256, 0xFF, np.uint8)
    return Tensor(np.ndarray(shape, dtype, memory, -memory.ctypes.data % 256, [s * size for s in strides]), device)


def install():
    """Gives the driver, and torch, whose `streams` holds each device's current stream."""
    driver, torch = Driver(), ModuleType("torch")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "driver.c").write_text(LIBCUDA)
        options = ["-x", "c", "-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1"]
        run_tool([compiler(), *options, "driver.c", "-o", "libcuda.so.1"], Path(folder))
        library = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    addresses = {name.encode(): ctypes.cast(call, c_void_p).value for name, call in driver.callbacks.items()}
    driver.find = CFUNCTYPE(c_void_p, c_char_p)(addresses.get)
    c_void_p.in_dll(library, "find").value = ctypes.cast(driver.find, c_void_p).value

    torch.Tensor, torch.strided, torch.streams = Tensor, Tensor.layout, [0, 0]
    torch.nn = SimpleNamespace(Parameter=Tensor)
    torch.float32, torch.uint8, torch.empty_strided = np.float32, np.uint8, poisoned
    torch.empty = lambda count, dtype, device: poisoned((count,), (1,), dtype, device)
    torch.device = lambda *words: ":".join(map(str, words))
    torch._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: torch.streams[device])
    torch._C._dynamo = SimpleNamespace(guards=SimpleNamespace(TensorGuards=guard))
    torch.cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 1)
    return driver, torch
