"""Plain loops in float64, which share no code with the compiler."""

import numpy as np


def wide(array):
    array = np.asarray(array)
    return array.astype(complex if np.iscomplexobj(array) else float)


def affine_loop(a, b, axis=-1, initial=0.0, reverse=False, reset=False):
    """Each h[t] = a[t] h[t - 1] + b[t], and the last."""
    a, b, reset = (np.moveaxis(array, axis, 0) for array in np.broadcast_arrays(wide(a), wide(b), reset))
    h = np.broadcast_to(wide(initial), b.shape[1:])
    states = np.empty(b.shape, np.result_type(a, b, h))
    with np.errstate(all="ignore"):
        for t in reversed(range(len(b))) if reverse else range(len(b)):
            states[t] = h = np.where(reset[t], b[t], a[t] * h + b[t])
    return np.moveaxis(states, 0, axis), h


def selective_scan_loop(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, initial_state=None, reset=None
):
    """The output and the last state, by the definition in Mamba's paper and the conventions of its code."""
    u, A = wide(u), wide(A)
    batch, channels, length = u.shape
    step = wide(delta) + (0 if delta_bias is None else wide(delta_bias)[:, None])
    step = np.logaddexp(0, step) if delta_softplus else step

    def spread(matrix):
        """As (batch, channel, state, time)."""
        matrix = wide(matrix)
        if matrix.ndim == 2:
            return matrix[None, :, :, None]
        if matrix.shape[-1] == 2 * length > 0:
            matrix = matrix[..., 0::2] + 1j * matrix[..., 1::2]
        return matrix[:, None] if matrix.ndim == 3 else np.repeat(matrix, channels // matrix.shape[1], axis=1)

    decay, drive = np.exp(step[:, :, None] * A[:, :, None]), (step * u)[:, :, None] * spread(B)
    start, fresh = 0 if initial_state is None else initial_state, False if reset is None else reset[:, None, None]
    h, last = affine_loop(decay, drive, initial=start, reset=fresh)
    y = (h * spread(C)).sum(axis=2)
    y = 2 * y.real if np.iscomplexobj(y) else y
    y = y if D is None else y + wide(D)[:, None] * u
    return y if z is None else y * wide(z) / (1 + np.exp(-wide(z))), last
