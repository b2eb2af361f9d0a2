"""Loop bodies as people write them. Each first takes the functions to use: scanfold's, or NumPy's."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np

import scanfold as sf

PLAIN = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "maximum", "minimum", "where", "isnan", "sqrt", "tanh", "abs")},
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
)
DRAWS = {
    "x": lambda random, shape: random.normal(size=shape),
    "u": lambda random, shape: random.uniform(0.1, 0.9, shape),
    "s": lambda random, shape: random.uniform(-0.9, 0.9, shape),
    "z": lambda random, shape: 0.9 * np.exp(1j * random.normal(size=shape)),
    "g": lambda random, shape: random.random(shape) < 0.3,
    "i": lambda random, shape: random.integers(0, 9, shape, dtype=np.int32),
}


@dataclass(frozen=True)
class Loop:
    """`inputs` has a letter of DRAWS for each. `family` is the first that the step's proof names."""

    family: str
    inputs: str
    step: object
    fields: int = 0

    def recurrence(self):
        return sf.recurrence(partial(self.step, sf))

    def data(self, shape, seed=0):
        random = np.random.default_rng(seed)
        return [DRAWS[letter](random, shape) for letter in self.inputs]

    def kernel(self, **options):
        """Over "r t". Its last argument is `reset`, which may be None."""
        derived = self.recurrence()

        def body(*arrays):
            *inputs, reset = arrays
            return derived.scan(*inputs, over="t", reset=reset, **options)

        arguments = ", ".join(f"a{at}" for at in range(len(self.inputs) + 1))
        signature = f"{', '.join(['r t'] * (len(self.inputs) + 1))} -> {', '.join(['r t'] * max(self.fields, 1))}"
        return sf.kernel(signature)(eval(f"lambda {arguments}: body({arguments})", {"body": body}))

    def plain(self, inputs, reset=None, initial=None, reverse=False, exclusive=False):
        """The loop itself, with a leading dimension for the fields."""
        rows, length = inputs[0].shape
        zero = np.zeros((max(self.fields, 1), rows), bool if self.family == "flag" else int)
        state, states = zero if initial is None else zero + np.reshape(initial, (-1, 1)), {}
        for t in range(length)[:: -1 if reverse else 1]:
            before = state if reset is None else np.where(reset[:, t], zero, state)
            with np.errstate(all="ignore"):
                after = self.step(PLAIN, tuple(before) if self.fields else before[0], *(x[:, t] for x in inputs))
            state = np.array(np.broadcast_arrays(*after) if self.fields else [after])
            states[t] = before if exclusive else state
        return np.stack([states[t] for t in range(length)], -1)


def kalman_gain(f, p, q, r):
    predicted = 0.81 * p + q
    gain = predicted / (predicted + r)
    return (1 - gain) * predicted


def kalman_joseph(f, p, q, r, h):
    predicted = p + q
    gain = predicted * h / (h * h * predicted + r)
    return (1 - gain * h) ** 2 * predicted + gain**2 * r


def kalman_filter(f, state, y, q, r):
    mean, p = state
    predicted = p + q
    gain = predicted / (predicted + r)
    return mean + gain * (y - mean), predicted - gain * predicted


def min_gru(f, h, gate, candidate):
    z = f.sigmoid(gate)
    return (1 - z) * h + z * f.tanh(candidate)


def best_subarray(f, state, x):
    ending, best = state
    ending = f.maximum(ending + x, x)
    return ending, f.maximum(best, ending)


def viterbi(f, state, x, y):
    a, b = state
    return f.maximum(a - 1, b - 2) + x, f.maximum(a - 3, b) + y


def welford(f, state, x):
    count, mean, squares = state
    new = mean + (x - mean) / (count + 1)
    return count + 1, new, squares + (x - mean) * (x - new)


def online_softmax(f, state, x):
    m, d = state
    new = f.maximum(m, x)
    return new, d * f.exp(m - new) + f.exp(x - new)


def rotation(f, state, c, s, x):
    return c * state[0] - s * state[1] + x, s * state[0] + c * state[1]


LOOPS = {
    "ema": Loop("affine", "ux", lambda f, h, a, x: a * h + (1 - a) * x),
    "ema as an update": Loop("affine", "ux", lambda f, h, a, x: h + a * (x - h)),
    "ema over a divisor": Loop("affine", "x", lambda f, h, x: (x - (-9 * h)) / 10),
    "sum": Loop("affine", "x", lambda f, h, x: x + h),
    "product": Loop("affine", "u", lambda f, h, a: h * (a + 0.5)),
    "minGRU": Loop("affine", "xx", min_gru),
    "SSM": Loop("affine", "uux", lambda f, h, dt, a, x: f.exp(-dt * a) * h + dt * x),
    "complex": Loop("affine", "zx", lambda f, h, a, x: a * h * 0.5 + x),
    "integer": Loop("affine", "ii", lambda f, h, a, x: (a % 3 - 1) * h + x),
    "gated": Loop("affine", "gux", lambda f, h, g, a, x: f.where(g, x, a * h + x)),
    "gated inside": Loop("affine", "gux", lambda f, h, g, a, x: a * f.where(~g, h, 0) + x),
    "skipping": Loop("affine", "gx", lambda f, h, g, x: f.where(g, h, 0.9 * h + x)),
    "AR(2)": Loop("affine", "x", lambda f, y, x: (1.2 * y[0] - 0.5 * y[1] + x, y[0]), 2),
    "rotation": Loop("affine", "ssx", rotation, 2),
    "position and speed": Loop("affine", "ux", lambda f, s, dt, a: (s[0] + dt * s[1], s[1] + dt * a), 2),
    "swap or forget": Loop("affine", "gx", lambda f, s, g, x: (f.where(g, x, s[1]), 0.5 * s[0] + x), 2),
    "forward fill": Loop("latest value", "gx", lambda f, h, g, x: f.where(g, x, h)),
    "moving sum": Loop("latest value", "x", lambda f, s, x: (x, s[0], x + s[0] + s[1]), 3),
    "Kalman variance": Loop("fractional linear", "uu", kalman_gain),
    "Kalman, Joseph form": Loop("fractional linear", "uuu", kalman_joseph),
    "Kalman, information form": Loop("fractional linear", "uu", lambda f, p, q, r: 1 / (1 / (p + q) + 1 / r)),
    "Kalman, with gaps": Loop(
        "fractional linear", "guu", lambda f, p, g, q, r: f.where(g, p + q, (p + q) * r / (p + q + r))
    ),
    "Kalman filter": Loop("fractional linear", "xuu", kalman_filter, 2),
    "continued fraction": Loop("fractional linear", "u", lambda f, h, x: x + 1 / h),
    "logistic growth": Loop("fractional linear", "u", lambda f, h, r: (1 + r) * h / (1 + h)),
    "queue": Loop("max-plus", "uu", lambda f, q, a, s: f.maximum(q + a - s, 0)),
    "queue of integers": Loop("max-plus", "ii", lambda f, q, a, s: f.maximum(0, q - s) + a),
    "queue, less those served": Loop("max-plus", "ii", lambda f, q, a, s: q + a - f.minimum(q + a, s)),
    "queue by where": Loop("max-plus", "uu", lambda f, q, a, s: f.where(q + a > s, q + a - s, 0)),
    "best subarray": Loop("max-plus", "x", best_subarray, 2),
    "subarray by where": Loop("max-plus", "x", lambda f, h, x: f.where(h > 0, h + x, x)),
    "running maximum": Loop("max-plus", "x", lambda f, h, x: f.where(x > h, x, h)),
    "Viterbi": Loop("max-plus", "xx", viterbi, 2),
    "Viterbi on integers": Loop("max-plus", "ii", viterbi, 2),
    "distance": Loop("min-plus", "ux", lambda f, d, step, x: f.minimum(d + step, x)),
    "decaying maximum": Loop("clamped affine", "x", lambda f, h, x: f.maximum(0.9 * h, x)),
    "maximum under a gate": Loop("clamped affine", "xx", lambda f, h, g, x: f.sigmoid(g) * f.maximum(h, x)),
    "decay that may be zero": Loop("clamped affine", "gx", lambda f, h, g, x: f.maximum(h * ~g, x)),
    "decay of either sign": Loop("clamped affine", "sx", lambda f, h, a, x: f.maximum(a * h, x)),
    "decay of either sign, outside": Loop("clamped affine", "sx", lambda f, h, a, x: a * f.maximum(h, x)),
    "leaky ReLU unit": Loop("clamped affine", "sx", lambda f, h, a, x: f.maximum(a * h + x, 0)),
    "battery": Loop("clamped affine", "x", lambda f, h, x: f.minimum(f.maximum(h + x, -1), 2)),
    "battery by where": Loop(
        "clamped affine", "x", lambda f, h, x: f.where(h + x > 2, 2, f.where(h + x < -1, -1, h + x))
    ),
    "saturating counter": Loop("clamped affine", "ii", lambda f, h, a, b: f.maximum(f.minimum(h + a - b, 7), 0)),
    "thermostat": Loop("flag", "x", lambda f, on, x: f.where(on, x < 1, x < -1)),
    "Welford": Loop("affine", "x", welford, 3),
    "online softmax": Loop("max-plus", "x", online_softmax, 2),
    "drawdown": Loop("max-plus", "x", lambda f, s, x: (f.maximum(s[0], x), f.maximum(s[1], s[0] - x)), 2),
    "value at the peak": Loop("max-plus", "xx", lambda f, s, x, y: (f.maximum(s[0], x), f.where(x > s[0], y, s[1])), 2),
}
