"""The rows of the GPU benchmark, and what each aims at on an H100."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import scanfold as sf

DTYPES = ("float32", "bfloat16")
ELEMENTS = 1 << 27  # Far more than the L2 cache holds.
# What a goal may name besides a peer. Its figure is the least ratio of that one's time to scanfold's.
COPY, EXP_FLOOR, BEST_PYTHON_PEER = "copy", "exp floor", "best Python peer"
TUNED, TUNED_GOAL = "tuned", 1 / 1.15  # Every row has this goal.
OURS = "scanfold"
NOT_FOR_PYTHON = ("CUB",)


@dataclass(frozen=True)
class Input:
    """Uniform between `low` and `high`. Without a `dtype` it takes the row's."""

    axes: str
    low: float = -3
    high: float = 3
    dtype: str = ""


@dataclass(frozen=True)
class Case:
    """`operation` is a name in `sf.ops`. Each letter of an input's axes is a key of `sizes`."""

    operation: str
    sizes: dict[str, int]
    inputs: tuple[Input, ...]
    goals: dict[str, float]
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    backward: bool = False

    @property
    def name(self) -> str:
        sizes = " ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        return f"{self.operation}{' backward' * self.backward} {sizes} {self.dtype}"

    @property
    def tuning_name(self) -> str:
        return f"tuning {self.name}"

    @property
    def kernel(self) -> sf.Kernel:
        kernel: sf.Kernel = getattr(sf.ops, self.operation)
        return kernel

    @property
    def likes(self) -> list[Any]:
        return [sf.like([self.sizes[axis] for axis in item.axes], item.dtype or self.dtype) for item in self.inputs]

    def shrunk(self) -> "Case":
        """Small enough for the simulator."""
        most = {"n": 40, "t": 40, "s": 4, "e": 16, "h": 4}
        return replace(self, sizes={axis: min(size, most.get(axis, 2)) for axis, size in self.sizes.items()})


def _row_wise(operation: str, length: int) -> Case:
    inputs = [Input("rn"), *([Input("r", 0, 32, "int64")] if operation == "cross_entropy" else [])]
    goals = {COPY: 0.9, "torch.compile": 1.5 if length == 262144 else 1.0}
    return Case(operation, {"r": ELEMENTS // length, "n": length}, tuple(inputs), goals)


def _recurrence(**sizes: int) -> Case:
    axes, rows = "".join(sizes), ELEMENTS // sizes["t"]
    goals = {COPY: 0.85} | ({BEST_PYTHON_PEER: 2.0} if rows <= 16 else {})
    return Case("linear_recurrence", sizes, (Input(axes, 0.9, 1), Input(axes)), goals, {"axis": 1})


def _selective_scan() -> Case:
    """As a Mamba layer calls it: with the skip, the gate, and softplus of the biased step."""
    series, per_step, channel = Input("bdt"), Input("bst", -1, 1), Input("d", -1, 1, "float32")
    inputs = (
        series,
        Input("bdt", -4, -1),
        Input("ds", -4, -0.5, "float32"),
        per_step,
        per_step,
        channel,
        series,
        channel,
    )
    goals = {"mamba_ssm": 2.0, EXP_FLOOR: 1 / 1.5}
    return Case("selective_scan", {"b": 8, "d": 2048, "t": 4096, "s": 16}, inputs, goals, {"delta_softplus": True})


def _attention(batch: int, key_heads: int) -> Case:
    sizes = {"b": batch, "h": 32, "g": key_heads, "q": 1, "t": 32768, "e": 128}
    return Case("attention", sizes, (Input("bhqe", -1, 1), Input("bgte"), Input("bgte")), {COPY: 0.85})


def _forward() -> Iterator[Case]:
    for operation in ("softmax", "logsumexp", "cross_entropy"):
        yield from (_row_wise(operation, length) for length in (128, 1024, 8192, 65536, 262144))
    yield from (_recurrence(b=rows, t=ELEMENTS // rows) for rows in (1, 16, 1024, 65536))
    yield from (_recurrence(b=b, t=ELEMENTS // (b * d), d=d) for b, d in ((1, 16), (1, 1024), (16, 4096)))
    yield _selective_scan()
    yield from (_attention(1, 32), _attention(8, 8))


def _backward() -> Iterator[Case]:
    others = _row_wise("softmax", 8192), _row_wise("cross_entropy", 65536), _recurrence(b=16384, t=8192)
    yield from (replace(case, backward=True, goals={}) for case in others)
    yield replace(_selective_scan(), backward=True, goals={"mamba_ssm": 2.0})


def cases(words: str = "") -> list[Case]:
    """Those whose name has each of these words."""
    every = (replace(case, dtype=dtype) for case in (*_forward(), *_backward()) for dtype in DTYPES)
    return [case for case in every if set(words.split()) <= set(case.name.split())]
