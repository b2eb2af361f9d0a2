"""Derived gradients as the reference loop evaluates them, and finite differences to hold them against."""

import numpy as np

from scanfold.backward import differentiate


def evaluated(spec, *args, **kwargs):
    values = spec.gather(args, kwargs)
    return spec.problem(values).reference(values)


def float_names(kernel, values):
    arrays = {name: values[name] for name in kernel.spec.array_names}
    return [name for name, item in arrays.items() if isinstance(item, np.ndarray) and item.dtype.kind in "fc"]


def derived(kernel, cotangents, *args, saving=True, **kwargs):
    """The gradient of each float array, by name, with nothing compiled. Arguments that are not read become NaN."""
    values = kernel.spec.gather(args, kwargs)
    names = float_names(kernel, values)
    derivative = differentiate(kernel.spec, values, names, saving)
    outputs = evaluated(derivative.forward, *args, **kwargs)
    given = [*cotangents, *[None] * (len(outputs) - len(cotangents))]
    leading = [*(given[at] for at in derivative.seeded), *(outputs[at] for at in derivative.kept)]
    values |= {
        name: np.broadcast_to(values[name].dtype.type(np.nan), values[name].shape)
        for name in names
        if name not in derivative.reads
    }
    found = kernel.spec.call_function(
        lambda *args, **kwargs: evaluated(derivative.backward, *leading, *args, **kwargs), values
    )
    return dict(zip(names, found, strict=True))


def noise_like(rng, array):
    noise = rng.standard_normal(array.shape)
    return np.asarray(noise + 1j * rng.standard_normal(array.shape) if array.dtype.kind == "c" else noise)


def assert_matches_differences(kernel, *args, saving=True, used=None, **kwargs):
    """Along a random direction for each argument. `used` lists the results that get a cotangent."""
    rng, step = np.random.default_rng(0), 1e-6
    values = kernel.spec.gather(args, kwargs)
    results = evaluated(kernel.spec, *args, **kwargs)
    cotangents = [
        noise_like(rng, result) if result.dtype.kind in "fc" and (used is None or at in used) else None
        for at, result in enumerate(results)
    ]

    def loss(changed):
        moved = values | changed
        pairs = zip(cotangents, kernel.spec.problem(moved).reference(moved), strict=True)
        return sum(np.vdot(cotangent, result).real for cotangent, result in pairs if cotangent is not None)

    for name, gradient in derived(kernel, cotangents, *args, saving=saving, **kwargs).items():
        assert gradient.shape == values[name].shape
        # The ties in a broadcast argument are kinks, unless the direction keeps them.
        direction = noise_like(rng, values[name][tuple(slice(None if gap else 1) for gap in values[name].strides)])
        direction = np.broadcast_to(direction, gradient.shape)
        ahead, behind = (loss({name: np.asarray(values[name] + sign * step * direction)}) for sign in (1, -1))
        expected = (ahead - behind) / (2 * step)
        np.testing.assert_allclose(
            np.vdot(gradient, direction).real, expected, rtol=1e-5, atol=1e-6, equal_nan=False, err_msg=name
        )
