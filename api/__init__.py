"""scanfold: declare an associative operator; get a proof, and fused kernels for the CPU and CUDA.

Names are imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scanfold import ops as ops
    from scanfold.exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in ("ops", "exports"):
            return import_module(f"scanfold.{name}")
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module 'scanfold' has no attribute {name!r}")
        exports = import_module("scanfold.exports")
        globals().update({public: getattr(exports, public) for public in exports.__all__}, __all__=exports.__all__)
        if name not in globals():
            raise AttributeError(f"module 'scanfold' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted([*import_module("scanfold.exports").__all__, "ops"])


__version__ = "0.1.0"
