"""State-space models with a diagonal state matrix. The state of each step stays on chip."""

from typing import Any

import scanfold as sf
from scanfold.ops.cumulative import affine
from scanfold.ops.precision import typed_as, widened


def _states(a: sf.Value, b: sf.Value, initial: sf.Value | None, reset: sf.Value | None = None) -> Any:
    """Each h[t] = a h[t - 1] + b, and the last."""
    start = None if initial is None else (1, initial)
    (_, h), (_, last) = affine.scan((a, b), over="t", initial=start, reset=reset, return_final=True)
    return h, last


def _held(z: sf.Value) -> sf.Value:
    """(exp(z) - 1) / z. Near 0 it is a series, so that its value and its slope are right there too."""
    small = sf.abs(z) < 1e-3
    series = 1 + z / 2 * (1 + z / 3 * (1 + z / 4 * (1 + z / 5)))
    return sf.where(small, series, sf.expm1(z) / sf.where(small, 1, z))


@sf.kernel("... t, ... n, ... n, ... n, ..., ..., ... n -> ... t, ... n", constants=("return_last_state",))
def ssm(
    x: sf.Value,
    A: sf.Value,
    B: sf.Value,
    C: sf.Value,
    D: sf.Value | None,
    delta: sf.Value,
    initial_state: sf.Value | None = None,
    return_last_state: bool = False,
) -> Any:
    """h' = A h + B x, y = C h + D x, with `x` held over each step of length `delta`.

    `x` is (..., time). `A`, `B`, `C` and the state are (..., state), and `D` and `delta` are (...). The leading
    dimensions broadcast, so (batch, channel, time) goes with (channel, state) and (channel,).
    """
    z = delta * widened(A)
    h, last = _states(sf.exp(z), _held(z) * delta * B * x, initial_state)
    y = sf.sum(h * C, over="n")
    if D is not None:
        y = y + D * x
    return y if y.kind == "complex" else typed_as(y, x), last if return_last_state else None


def _step_size(delta: sf.Value, bias: sf.Value | None, softplus: bool) -> sf.Value:
    step = widened(delta) if bias is None else widened(delta) + bias
    return sf.softplus(step) if softplus else step


def _read_out(h: sf.Value, C: sf.Value, u: sf.Value, D: sf.Value | None, z: sf.Value | None) -> sf.Value:
    """A complex state stands for itself and its conjugate, so its output is twice the real part."""
    terms = h * C
    y = sf.sum(sf.real(terms), over="n") * (2 if terms.kind == "complex" else 1)
    if D is not None:
        y = y + u * D
    return typed_as(y if z is None else y * sf.silu(z), u)


def _paired(value: sf.Value) -> sf.Value:
    """A real array whose last dimension interleaves real and imaginary parts, as complex numbers."""
    if "part" not in value.axes:
        return value
    real, imag = (sf.sum(sf.where(sf.index("part") == at, widened(value), 0), over="part") for at in (0, 1))
    return real + imag * 1j


def _rank(array: Any, usual: int) -> int:
    return usual if array is None else int(array.ndim)


def _scan_signature(u: Any, delta: Any, A: Any, B: Any, C: Any, *rest: Any) -> str:
    d = "(g h)" if any(_rank(matrix, 3) == 4 and matrix.shape[1] != 1 for matrix in (B, C)) else "d"

    def axes(matrix: Any) -> str:
        if _rank(matrix, 3) < 3:
            return f"{d} n"
        pairs = A is not None and "complex" in A.dtype and matrix is not None and "complex" not in matrix.dtype
        time = "(t part)" if pairs and _rank(u, 0) and 0 < matrix.shape[-1] == 2 * u.shape[-1] else "t"
        return f"b n {time}" if _rank(matrix, 3) == 3 else f"b {'1' if d == 'd' else 'g'} n {time}"

    series, state = f"b {d} t", f"b {d} n"
    reset = {1: "t", 3: series}.get(_rank(rest[-1], 2), "b t")
    return f"{series}, {series}, {d} n, {axes(B)}, {axes(C)}, {d}, {series}, {d}, {state}, {reset} -> {series}, {state}"


@sf.kernel(_scan_signature, constants=("delta_softplus", "return_last_state"))
def selective_scan(
    u: sf.Value,
    delta: sf.Value,
    A: sf.Value,
    B: sf.Value,
    C: sf.Value,
    D: sf.Value | None = None,
    z: sf.Value | None = None,
    delta_bias: sf.Value | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    initial_state: sf.Value | None = None,
    reset: sf.Value | None = None,
) -> Any:
    """Mamba's scan, with the arguments of mamba_ssm's `selective_scan_fn`.

    u, delta, z:    (batch, channel, time)
    A:              (channel, state), real or complex
    B, C:           (channel, state), (batch, state, time) or (batch, group, state, time)
    D, delta_bias:  (channel,)
    initial_state:  (batch, channel, state), like the last state
    reset:          (batch, time), true at the first step of each packed sequence
    """
    step = _step_size(delta, delta_bias, delta_softplus)
    h, last = _states(sf.exp(step * A), step * u * _paired(B), initial_state, reset)
    return _read_out(h, _paired(C), u, D, z), last if return_last_state else None


def _update_signature(state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, *rest: Any) -> str:
    grouped = 3 in (_rank(B, 2), _rank(C, 2))
    d = {(False, 3): "d", (True, 3): "(g h)", (False, 4): "h d", (True, 4): "(g h) d"}[
        grouped, 3 + (_rank(state, 3) > 3)
    ]
    b_axes, c_axes = ("b g n" if _rank(matrix, 2) == 3 else "b n" for matrix in (B, C))
    return f"b {d} n, b {d}, b {d}, {d} n, {b_axes}, {c_axes}, {d}, b {d}, {d} -> b {d} n, b {d}"


@sf.kernel(_update_signature, constants=("dt_softplus",), updates="state")
def selective_state_update(
    state: sf.Value,
    x: sf.Value,
    dt: sf.Value,
    A: sf.Value,
    B: sf.Value,
    C: sf.Value,
    D: sf.Value | None = None,
    z: sf.Value | None = None,
    dt_bias: sf.Value | None = None,
    dt_softplus: bool = False,
) -> Any:
    """One step of `selective_scan`, with the arguments of mamba_ssm's function. It updates `state` in place.

    state:       (batch, channel, state), where (head, channel) may stand for channel throughout
    x, dt, z:    (batch, channel)
    A:           (channel, state)
    B, C:        (batch, state) or (batch, group, state)
    D, dt_bias:  (channel,)
    """
    step = _step_size(dt, dt_bias, dt_softplus)
    h = sf.exp(step * A) * state + step * x * B
    return h, _read_out(h, C, x, D, z)
