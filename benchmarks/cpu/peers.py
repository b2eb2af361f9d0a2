"""The torch and JAX peers that are more than one library call."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax


def jax_recurrence(a, b, axis=-1):
    def step(h, inputs):
        h = (inputs[0] * h + inputs[1]).astype(h.dtype)
        return h, h

    a, b = jnp.moveaxis(a, axis, 0), jnp.moveaxis(b, axis, 0)
    return jnp.moveaxis(lax.scan(step, jnp.zeros_like(b[0]), (a, b))[1], 0, axis)


def jax_tree_recurrence(a, b, axis=-1):
    return lax.associative_scan(lambda x, y: (y[0] * x[0], y[0] * x[1] + y[1]), (a, b), axis=axis % a.ndim)[1]


def torch_recurrence_in_the_middle(a, b):
    out, h = torch.empty_like(b), torch.zeros_like(b[:, 0])
    for gate, value, slot in zip(a.unbind(1), b.unbind(1), out.unbind(1), strict=True):
        h = torch.addcmul(value, gate, h, out=slot)
    return out


def torch_min_gru(gate, value):
    z = gate.sigmoid()
    return torch_recurrence_in_the_middle(1 - z, z * value)


def jax_min_gru(gate, value):
    z = jax.nn.sigmoid(gate)
    return jax_recurrence(1 - z, z * value, 1)


def jax_selective_scan(u, delta, A, B, C, D, z):
    def step(h, inputs):
        u_t, delta_t, b_t, c_t = inputs
        h = jnp.exp(delta_t[:, None] * A.T) * h + (delta_t * u_t)[:, None] * b_t[..., None]
        return h, (h * c_t[..., None]).sum(1)

    series = [jnp.moveaxis(x, -1, 0).astype(A.dtype) for x in (u, jax.nn.softplus(delta.astype(A.dtype)), B, C)]
    _, y = lax.scan(step, jnp.zeros((u.shape[0], *A.T.shape), A.dtype), series)
    return ((jnp.moveaxis(y, 0, -1) + u * D[:, None]) * jax.nn.silu(z)).astype(u.dtype)


def torch_selective_scan(u, delta, A, B, C, D, z):
    h, ys = torch.zeros(*u.shape[:2], A.shape[1]), []
    series = (x.float().permute(2, 0, 1).contiguous() for x in (u, F.softplus(delta.float()), B, C))
    for u_t, delta_t, b_t, c_t in zip(*series, strict=True):
        h = torch.addcmul((delta_t * u_t)[..., None] * b_t[:, None], (delta_t[..., None] * A).exp_(), h)
        ys.append((h @ c_t[..., None])[..., 0])
    return ((torch.stack(ys, -1) + u * D[:, None]) * F.silu(z)).to(u.dtype)


def torch_state_update(state, x, dt, A, B, C, D, z):
    dt = F.softplus(dt)
    state.copy_(state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[:, None])
    return ((state * C[:, None]).sum(-1) + x * D) * F.silu(z)


def torch_ssm(x, A, B, C, D, delta):
    """As a convolution, by FFT."""
    length, z = x.shape[-1], delta[:, None] * A
    taps = torch.einsum("dn,dnt->dt", C * B * z.expm1() / A, (z[..., None] * torch.arange(length)).exp())
    spectrum = torch.fft.rfft(x, 2 * length) * torch.fft.rfft(taps, 2 * length)
    return torch.fft.irfft(spectrum)[..., :length] + D[:, None] * x


def jax_ssm(x, A, B, C, D, delta):
    z = (delta[:, None] * A).T
    decay, drive = jnp.exp(z), B.T * jnp.expm1(z) / A.T

    def step(h, x_t):
        h = decay * h + drive * x_t[:, None]
        return h, (h * C.T).sum(1)

    _, y = lax.scan(step, jnp.zeros((x.shape[0], *z.shape), x.dtype), jnp.moveaxis(x, -1, 0))
    return jnp.moveaxis(y, 0, -1) + D[:, None] * x


def torch_decode(q, k, v):
    """The heads that share a key are taken as its queries, so that the cache is read once."""
    return F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[-1]), k, v).view(q.shape)


def jax_decode(q, k, v):
    scores = q.reshape(*k.shape[:2], -1, q.shape[-1]) @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    return (jax.nn.softmax(scores) @ v).reshape(q.shape)


def torch_merge(out1, lse1, out2, lse2):
    return torch.lerp(out2, out1, (lse1 - lse2).sigmoid()[..., None]), torch.logaddexp(lse1, lse2)


def jax_cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


def torch_entropy(x):
    logs = x.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def jax_entropy(x):
    logs = jax.nn.log_softmax(x)
    return -(jnp.exp(logs) * logs).sum(-1)


def jax_layer_norm(x, weight, bias):
    return jax.nn.standardize(x, epsilon=1e-5) * weight + bias


def jax_rms_norm(x, weight):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
