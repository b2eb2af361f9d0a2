"""Kernels under torch's autograd and `torch.func`."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from scanfold.calls import Caller
from scanfold.dsl.errors import ArgumentError
from scanfold.runtime.dispatch import MAX_CALLS
from scanfold.runtime.outputs import listed
from scanfold.runtime.specs import constant_key
from scanfold.tapes import Tape, returned, split
from scanfold.tensors import SYMBOLS, is_opaque, is_transforming, without_symbols


def call(caller: Caller, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any:
    """Any call that torch has to see."""
    if torch._C._get_tracing_state():
        raise ArgumentError(f"torch.jit.trace cannot record `{caller.spec.name}`. Use torch.export or torch.compile")
    items = [*args, *kwargs.values()]
    wanted = _wanted(caller, items)
    tape = _tape(caller, items, tuple(kwargs), wanted)
    if out is None and tape.updated is None:
        return returned(_results(tape, items, wanted))

    outs = list(listed(out))
    if outs and (wanted or torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in outs)):
        fix = "Leave `out` out, or call the kernel under torch.no_grad()."
        raise ArgumentError(f"`{caller.spec.name}` cannot write to `out` where a tensor requires grad. {fix}")
    if tape.updated is not None:
        state = items[tape.updated]
        if not isinstance(state, Tensor) or (wanted and state.requires_grad and state.is_leaf):
            needed = "a tensor, and no leaf that requires grad"
            raise ArgumentError(f"`{caller.spec.updates}` is updated in place, so it must be {needed}. Pass a clone")
        outs.insert(0, state)
        items[tape.updated] = state.clone() if wanted and tape.updated in tape.reads else state
    if out is not None and len(outs) != tape.derivative.count:
        raise ArgumentError(f"`out` does not hold one array for each result of `{caller.spec.name}`")
    results = _results(tape, items, wanted)
    for destination, result in zip(outs, results, strict=False):
        _write(destination, result, exact=tape.updated is None or destination is not outs[0])
    return out if out is not None else returned(results[len(outs) :])


def _wanted(caller: Caller, items: Sequence[Any]) -> list[int]:
    """The places of the items that need gradients."""
    tensors = [(at, item) for at, item in enumerate(items) if isinstance(item, Tensor)]
    if is_transforming():  # A wrapper does not tell whether a level below it wants a gradient.
        return [at for at, tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    if forward_ad._current_level >= 0 and any(_has_tangent(tensor) for _, tensor in tensors):
        _refuse_forward_mode(caller)
    return [at for at, tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []


def _results(tape: Tape, items: Sequence[Any], wanted: Sequence[int]) -> Sequence[Tensor]:
    function: Any = _Transformed if is_transforming() else _Recorded if wanted else None
    outputs: Sequence[Tensor] = function.apply(tape, *items) if function else _run(tape, items)
    return outputs[: tape.derivative.count]


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _refuse_forward_mode(caller: Caller) -> NoReturn:
    raise ArgumentError(
        f"`{caller.spec.name}` has no forward-mode derivative, so its tangents would be lost. "
        "Use reverse mode: backward, torch.func.vjp or torch.func.jacrev"
    )


def _write(destination: Any, result: Tensor, exact: bool) -> None:
    fits = isinstance(destination, Tensor) and (destination.shape, destination.device) == (result.shape, result.device)
    if not fits or (exact and destination.dtype != result.dtype):
        needed = f"a {result.dtype} tensor of shape {tuple(result.shape)} on {result.device}"
        raise ArgumentError(f"the array that a result is written to must be {needed}")
    destination.copy_(result)


def _tape(caller: Caller, items: Sequence[Any], keywords: tuple[str, ...], wanted: Sequence[int]) -> Tape:
    if is_opaque(items):  # Its sizes may be symbols.
        return Tape(caller, without_symbols(items), keywords, wanted)
    key = keywords, *wanted, *map(_key, items, caller.are_arrays(len(items), keywords))
    tape = caller.tapes.get(key)
    if tape is None:
        if len(caller.tapes) >= MAX_CALLS:
            caller.tapes.clear()
        tape = caller.tapes[key] = Tape(caller, items, keywords, wanted)
    return tape


def _key(item: Any, is_array: bool) -> object:
    if not is_array:
        return constant_key(item)
    if isinstance(item, Tensor | np.ndarray):
        return item.dtype, item.shape
    return type(item) if item is None or isinstance(item, int | float) else object()


def _run(tape: Tape, items: Sequence[Any]) -> tuple[Tensor, ...]:
    if is_opaque(items):
        from scanfold.library import through_operator

        return through_operator(tape.forward, items, tape.keywords)
    return tuple(listed(tape.forward.run(*split(items, tape.keywords))))


def _record(ctx: Any, tape: Tape, items: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    """Holds on to a tensor only if the backward reads it."""
    ctx.set_materialize_grads(tape.forward.collective)
    ctx.tape, ctx.items, ctx.saved, ctx.unread = tape, list(items), [], []
    for at, item in enumerate(items):
        if isinstance(item, Tensor):
            ctx.items[at] = None
            if at in tape.reads:
                ctx.saved.append(at)
            else:
                ctx.unread.append((at, item.shape, item.dtype, item.device))
        elif at in tape.reads and not isinstance(item, (int, float, *SYMBOLS)):
            ctx.items[at] = np.array(item)  # Torch would not see it change.
    ctx.save_for_backward(*[items[at] for at in ctx.saved], *[outputs[at] for at in tape.derivative.kept])


def _backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
    tape, items, saved = ctx.tape, list(ctx.items), ctx.saved_tensors
    for at, tensor in zip(ctx.saved, saved, strict=False):
        items[at] = tensor
    for at, shape, dtype, device in ctx.unread:
        items[at] = torch.empty((), dtype=dtype, device=device).expand(shape)
    if tape.forward.collective:  # Every rank must run the same program, whatever its loss.
        given = [
            item.to_dense().contiguous() if at < tape.derivative.count else None for at, item in enumerate(cotangents)
        ]
    else:
        given = [cotangent if cotangent is None else _compact(cotangent) for cotangent in cotangents]
    if all(cotangent is None for cotangent in given):
        return (None,) * (1 + len(items))
    return None, *tape.pull(given, saved[len(ctx.saved) :], items)


def _compact(cotangent: Tensor) -> Tensor:
    """A cotangent that is broadcast, as that of a sum is, gets dimensions of length 1."""
    if torch._C._functorch.is_legacy_batchedtensor(cotangent):
        fix = "Use torch.func.jacrev or torch.func.vmap."
        raise ArgumentError(f"a kernel's backward cannot take `is_grads_batched` or `vectorize`. {fix}")
    if cotangent._is_zerotensor():  # It has no memory.
        return torch.zeros((1,) * cotangent.ndim, dtype=cotangent.dtype, device=cotangent.device)
    if cotangent.layout is not torch.strided:
        return cotangent.to_dense()
    if not cotangent.is_contiguous() and not cotangent.requires_grad and not is_transforming():
        for dimension, stride in enumerate(cotangent.stride()):
            if stride == 0:
                cotangent = cotangent.narrow(dimension, 0, 1)
    return cotangent


class _Recorded(torch.autograd.Function):
    """The form with a context in `forward`, which torch applies several times faster than the other."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, *items: Any) -> tuple[Tensor, ...]:
        outputs = _run(tape, items)
        _record(ctx, tape, items, outputs)
        return outputs

    backward = staticmethod(_backward)


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` needs."""

    @staticmethod
    def forward(tape: Tape, *items: Any) -> tuple[Tensor, ...]:
        return _run(tape, items)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _record(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode(ctx.tape.forward)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], tape: Tape, *items: Any) -> tuple[Any, Any]:
        """A loop, since the kernel may sum over its batch axes."""
        if not info.batch_size:
            raise ArgumentError(f"vmap cannot map `{tape.forward.spec.name}` over nothing. Use a `...` axis instead")
        calls = []
        for index in range(info.batch_size):
            pairs = zip(items, in_dims[1:], strict=True)
            args, kwargs = split([x.select(at, index) if isinstance(at, int) else x for x, at in pairs], tape.keywords)
            calls.append(listed(tape.forward(*args, **kwargs)))
        return tuple(map(torch.stack, zip(*calls, strict=True))), (0,) * len(calls[0])
