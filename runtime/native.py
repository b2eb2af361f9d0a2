"""Loads object files into this process."""

from functools import cache
from typing import Any


@cache
def _session() -> Any:
    """`tvm_ffi` imports torch wherever that is installed, so it is imported only when code is about to run."""
    from tvm_ffi_orcjit import ExecutionSession

    return ExecutionSession(orc_rt=None)


def load_object(code: bytes) -> Any:
    """The module stays for the life of the process."""
    return _session().load_module(code, keep_module_alive=True)
