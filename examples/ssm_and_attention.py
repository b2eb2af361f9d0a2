"""One discretised state-space model run three ways, beside attention with its cache.

As a loop, as a parallel scan and one token at a time, the model gives the same output, in time that grows linearly,
from a state of fixed size. Attention's cache grows with the length, and its time with the square of it.

python examples/ssm_and_attention.py --plot scaling.png     (the plot needs matplotlib)
"""

import argparse
import timeit
from functools import partial

import numpy as np

import scanfold as sf

HEADS, WIDTH, STATE = 4, 64, 16
CHANNELS = HEADS * WIDTH


def draw_model(rng):
    """A, B, C, D and the step size of h' = A h + B x, y = C h + D x, for each channel."""
    A = -np.tile(np.arange(1, STATE + 1, dtype=np.float32), (CHANNELS, 1))
    B, C = rng.standard_normal((2, CHANNELS, STATE), np.float32)
    return A, B, C, np.ones(CHANNELS, np.float32), np.geomspace(0.001, 0.1, CHANNELS, dtype=np.float32)


# Each way takes x as (time, channel), and returns the output and the bytes that it keeps between tokens.


def as_a_loop(model, x):
    A, B, C, D, delta = model
    decay, drive = np.exp(delta[:, None] * A), np.expm1(delta[:, None] * A) / A * B
    h, y = np.zeros_like(A), np.empty_like(x)
    for t, token in enumerate(x):
        h = decay * h + drive * token[:, None]
        y[t] = (C * h).sum(-1) + D * token
    return y, h.nbytes


def as_a_scan(model, x):
    y, h = sf.ops.ssm(x.T, *model, return_last_state=True)
    return y.T, h.nbytes


def token_by_token(model, x):
    h, y = np.zeros_like(model[0]), np.empty_like(x)
    for t in range(len(x)):
        y[t : t + 1].T[...], h = sf.ops.ssm(x[t : t + 1].T, *model, initial_state=h, return_last_state=True)
    return y, h.nbytes


def cached_attention(x):
    """Each token is its own query, key and value."""
    keys, values = np.empty((2, 1, HEADS, len(x), WIDTH), x.dtype)
    y = np.empty_like(x)
    for t, token in enumerate(x.reshape(-1, 1, HEADS, 1, WIDTH)):
        keys[:, :, t : t + 1] = values[:, :, t : t + 1] = token
        y[t] = sf.ops.attention(token, keys[:, :, : t + 1], values[:, :, : t + 1]).ravel()
    return y, keys.nbytes + values.nbytes


def measure(lengths):
    """For each way, the seconds and the bytes at each length."""
    rng = np.random.default_rng(0)
    model, x = draw_model(rng), rng.standard_normal((max(lengths), CHANNELS), np.float32)
    ways = {
        "SSM, NumPy loop": partial(as_a_loop, model),
        "SSM, parallel scan": partial(as_a_scan, model),
        "SSM, token by token": partial(token_by_token, model),
        "attention, token by token": cached_attention,
    }
    results = {name: [] for name in ways}
    for name, way in ways.items():
        for length in lengths:
            _, kept = way(x[:length])  # This run compiles, and is not timed.
            results[name].append((timeit.timeit(partial(way, x[:length]), number=1), kept))
    return results


def plot(lengths, results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    labels = ("seconds for the whole sequence", "bytes kept between tokens")
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), labels, strict=True)):
        for (name, points), marker in zip(results.items(), "ox+s", strict=True):
            axes.loglog(lengths, [point[column] for point in points], marker=marker, label=name)
        axes.set(xlabel="sequence length", ylabel=label)
        axes.legend()
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 256, 512, 1024, 2048, 4096])
    parser.add_argument("--plot", metavar="FILE", help="draw time and memory against length")
    options = parser.parse_args(argv)
    results = measure(options.lengths)
    for name, points in results.items():
        print(name)
        for length, (seconds, kept) in zip(options.lengths, points, strict=True):
            print(f"  {length:6} tokens {1000 * seconds:10.2f} ms {kept / 1024:8.0f} KiB kept")
    if options.plot:
        plot(options.lengths, results, options.plot)


if __name__ == "__main__":
    main()
