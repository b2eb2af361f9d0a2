"""Imports TVM for the rest of `codegen`: sooner than a plain import does, and without its hook on exceptions.

TVM's import raises and catches errors of its own. The first backtrace reads the symbols of every library that is loaded
by then, which takes a second once `tvm_ffi` has brought in torch. So one is taken before that. The hook would kill the
process's children at any uncaught exception.
"""

import ctypes
import sys
from importlib import metadata

for _file in metadata.files("apache-tvm-ffi") or ():
    if _file.stem == "libtvm_ffi":
        ctypes.CDLL(str(_file.locate()), ctypes.RTLD_GLOBAL).TVMFFIBacktrace(None, 0, None, 0)
_hook = sys.excepthook
try:
    import tvm
    import tvm_ffi
    from tvm import tirx
    from tvm.ir import PointerType, PrimType
    from tvm.tirx import expr as nodes
finally:
    sys.excepthook = _hook

__all__ = ["PointerType", "PrimType", "nodes", "tirx", "tvm", "tvm_ffi"]
