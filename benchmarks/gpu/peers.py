"""What scanfold is timed against. Each peer takes the same tensors as the operation, and gives the same result."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.cases import Case

Peer = Callable[..., Tensor]


def peers(case: Case, device: str) -> dict[str, Peer]:
    """One that is not installed raises `ImportError` when it is called. On the CPU, only torch's can run."""
    found = _every_peer(case, "eager" if device == "cpu" else "inductor")
    return {name: peer for name, peer in found.items() if device != "cpu" or name.startswith("torch")}


def _every_peer(case: Case, compiler: str) -> dict[str, Peer]:
    torch.compiler.reset()  # Each row gets code specialised to its own shape.
    torch._functorch.config.donated_buffer = False  # The same backward runs many times.
    compiled = partial(torch.compile, backend=compiler, dynamic=False, fullgraph=True)
    if case.operation == "linear_recurrence":
        found: dict[str, Peer] = {"torch": _doubling_scan}
        time_last = len(case.sizes) == 2
        if not case.backward:  # The compiled backward of torch 2.11's scan does not finish in 90 s.
            found |= {"torch.compile": compiled(_associative_scan), "Triton": _triton_scan}
            found |= {"CUB": _cub_scan} if time_last else {}
        return found | ({"accelerated-scan": _accelerated_scan} if time_last else {})
    if case.operation == "selective_scan":
        return {"torch": _selective_loop, "mamba_ssm": _mamba_scan}
    if case.operation == "attention":
        fused = partial(functional.scaled_dot_product_attention, enable_gqa=case.sizes["g"] != case.sizes["h"])
        return {"torch": fused, "torch.compile": compiled(_attention)}
    plain: Peer = {
        "softmax": lambda x: torch.softmax(x, -1),
        "logsumexp": lambda x: torch.logsumexp(x, -1),
        "cross_entropy": lambda logits, labels: functional.cross_entropy(logits, labels, reduction="none"),
    }[case.operation]
    return {"torch": plain, "torch.compile": compiled(plain)}


def _doubling_scan(a: Tensor, b: Tensor) -> Tensor:
    """torch has no such scan, so this is the usual one in log2(length) steps."""
    gain, h, distance = a.float(), b.float(), 1
    while distance < a.shape[1]:
        h = torch.cat([h[:, :distance], torch.addcmul(h[:, distance:], gain[:, distance:], h[:, :-distance])], 1)
        gain = torch.cat([gain[:, :distance], gain[:, distance:] * gain[:, :-distance]], 1)
        distance *= 2
    return h.to(b.dtype)


def _associative_scan(a: Tensor, b: Tensor) -> Tensor:
    def merge(left: Any, right: Any) -> tuple[Tensor, Tensor]:
        return left[0] * right[0], left[1] * right[0] + right[1]

    mode = "pointwise" if a.is_cuda else "generic"
    _, h = torch._higher_order_ops.associative_scan(merge, (a.float(), b.float()), 1, combine_mode=mode)
    return h.to(b.dtype)


def _triton_scan(a: Tensor, b: Tensor) -> Tensor:
    from benchmarks.gpu.triton_scan import scan

    return scan(a, b)


def _accelerated_scan(a: Tensor, b: Tensor) -> Tensor:
    """Its Triton kernel takes any length. In 0.3.1, its CUDA one overruns half-precision rows of more than 2,048."""
    fits = a.shape[1] <= (65536 if a.dtype == torch.float32 else 2048)
    scan: Peer = import_module("accelerated_scan.warp" if fits else "accelerated_scan.scalar").scan
    return scan(a.unsqueeze(1), b.unsqueeze(1)).squeeze(1)


def _selective_loop(*inputs: Tensor) -> Tensor:
    u, delta, A, B, C, D, z, bias = (item.float() for item in inputs)
    delta = functional.softplus(delta + bias[:, None])
    h, outputs = u.new_zeros((*u.shape[:2], A.shape[1])), []
    for step, driven, b, c in zip(*(item.unbind(-1) for item in (delta, delta * u, B, C)), strict=True):
        h = torch.exp(step[..., None] * A) * h + driven[..., None] * b[:, None]
        outputs.append((h * c[:, None]).sum(-1))
    return ((torch.stack(outputs, -1) + D[:, None] * u) * functional.silu(z)).to(inputs[0].dtype)


def _mamba_scan(*inputs: Tensor) -> Tensor:
    scan: Peer = import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
    return scan(*inputs, delta_softplus=True)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.reshape(q.shape[0], k.shape[1], -1, q.shape[-1])
    weights = torch.softmax((grouped @ k.mT).float() * q.shape[-1] ** -0.5, -1)
    return (weights.to(v.dtype) @ v).reshape(q.shape)


def build_native(arch: str, output: Path) -> None:
    source = Path(__file__).with_name("native.cu")
    command = ["nvcc", "-O3", "-std=c++17", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", source, "-o", output]
    subprocess.run(command, check=True)


@cache
def _native() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        build_native("sm_{}{}".format(*torch.cuda.get_device_capability()), Path(folder) / "native.so")
        return ctypes.CDLL(str(Path(folder) / "native.so"))


def _call_native(name: str, *args: Any) -> None:
    passed = (ctypes.c_void_p(item.data_ptr()) if isinstance(item, Tensor) else item for item in args)
    if error := getattr(_native(), name)(*passed, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
        raise RuntimeError(f"{name} failed with CUDA error {error}")


def _cub_scan(a: Tensor, b: Tensor) -> Tensor:
    h, scratch = torch.empty_like(b), torch.empty(a.numel() // 8 + 4096, dtype=torch.uint8, device=a.device)
    name = f"recurrence_{str(a.dtype).removeprefix('torch.')}"
    _call_native(name, a, b, h, a.numel(), a.shape[1], scratch, ctypes.c_size_t(scratch.numel()))
    return h


def exponentials(count: int) -> Callable[[], None]:
    """A call that takes as long as `count` of the hardware's exps, and does nothing else."""
    sink = torch.empty(1, device="cuda")
    return partial(_call_native, "exponentials", sink, ctypes.c_int64(count))
