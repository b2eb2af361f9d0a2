"""Checks, times and tunes one row of the benchmark."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu import peers
from benchmarks.gpu.cases import COPY, EXP_FLOOR, OURS, Case
from benchmarks.gpu.rehearsal import on_the_simulator
from scanfold import tuning
from scanfold.backward import backward_call
from scanfold.runtime import dispatch, stands
from scanfold.runtime.specs import Spec
from scanfold.schedules.costs import traffic

ROUNDS = 3
TUNED_CANDIDATES, TUNING_SECONDS = 12, 60
TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2}  # Of the norm of the difference, as a share of the result's.
Results = Callable[[], Sequence[Tensor]]


def empty_inputs(case: Case, device: str) -> list[Tensor]:
    return [torch.empty(item.shape, dtype=getattr(torch, item.dtype), device=device) for item in case.likes]


def _inputs(case: Case, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    tensors = empty_inputs(case, device)
    for tensor, item in zip(tensors, case.inputs, strict=True):
        (tensor.uniform_ if tensor.is_floating_point() else tensor.random_)(item.low, item.high)
    return tensors


def prepared(
    case: Case, function: Callable[..., Tensor], inputs: Sequence[Tensor], make_cotangent: Callable[[Tensor], Tensor]
) -> Results:
    """What the row times: the forward, or the backward alone, through autograd."""
    if not case.backward:
        return lambda: [function(*inputs)]
    leaves = [item.detach().requires_grad_(item.is_floating_point()) for item in inputs]
    result = function(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return partial(torch.autograd.grad, result, wanted, make_cotangent(result), retain_graph=True)


def _cotangent(result: Tensor) -> Tensor:
    torch.manual_seed(1)
    return torch.randn(result.shape, dtype=result.dtype, device=result.device)


def call_of(case: Case) -> tuple[Spec, Mapping[str, Any]]:
    spec = case.kernel.spec
    values = spec.gather(case.likes, case.options)
    return backward_call(spec, values) if case.backward else (spec, values)


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    errors = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]
    return max(math.inf if math.isnan(error) else error for error in errors)


class Session:
    """Lives in a worker process, so that a fault on the device costs one row. `rehearse` names an architecture."""

    def __init__(self, rehearse: str | None) -> None:
        self.rehearse, self.device = rehearse, "cpu" if rehearse else "cuda:0"
        self.machine = stands.machine(self.device)

    def measure(self, case: Case) -> dict[str, Any]:
        """The seconds of scanfold's untuned call and of each peer, timed in turn; and why a peer is missing."""
        case = case.shrunk() if self.rehearse else case
        with on_the_simulator(self.rehearse) if self.rehearse else nullcontext():
            calls, notes, differences = self._contestants(case)
            spec, values = call_of(case)
            problem = spec.problem(values)
            size = traffic(problem.program, problem.sizes)
            calls[COPY] = partial(self._bytes(size // 2).copy_, self._bytes(size // 2))
            if EXP_FLOOR in case.goals and not self.rehearse:
                calls[EXP_FLOOR] = peers.exponentials(math.prod(case.sizes.values()))
            rounds = [{name: self.machine.time(call) for name, call in calls.items()} for _ in range(ROUNDS)]
        seconds = {name: median(times[name] for times in rounds) for name in calls}
        differing = {name: error for name, error in differences.items() if error > TOLERANCES[case.dtype]}
        notes |= {name: f"differs by {error:.2g}" for name, error in differing.items()}
        agrees = len(differing) < len(differences)
        return {"seconds": seconds, "bytes": size, "notes": notes, "differences": differences, "agrees": agrees}

    def _bytes(self, count: int) -> Tensor:
        return torch.randint(256, (count,), dtype=torch.uint8, device=self.device)

    def _contestants(self, case: Case) -> tuple[dict[str, Callable[[], object]], dict[str, str], dict[str, float]]:
        torch.cuda.empty_cache()
        inputs = _inputs(case, self.device)
        ours = prepared(case, partial(case.kernel, **case.options), inputs, _cotangent)
        calls: dict[str, Callable[[], object]] = {OURS: ours}
        results, notes, differences = ours(), {}, {}
        for name, peer in peers.peers(case, self.device).items():
            try:
                call = prepared(case, peer, inputs, _cotangent)
                differences[name], calls[name] = _difference(results, call()), call
            except ImportError:
                notes[name] = "not installed"
            except Exception as error:
                notes[name] = f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        return calls, notes, differences

    def tune(self, case: Case, records: str) -> dict[str, Any]:
        """The records go to a folder of their own, so that the other rows stay untuned."""
        torch.cuda.empty_cache()
        spec, values = call_of(case)
        with patch.dict(os.environ, SCANFOLD_RECORDS_DIR=records):
            report = tuning.tune(spec, values, self.rehearse or self.device, TUNING_SECONDS, TUNED_CANDIDATES)
        dispatch.forget_choices()
        return report.as_json()
