"""Draws random kernels, as source text that a failing test can print, and random arguments for them.

Values stay near 1 and only exact ones are compared, so float32 stays close to float64 unless the compiler is wrong.

    program = draw_program(seed)
    program.kernel(*draw_arguments(program, seed))
"""

import random
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
from support import operators
from support.layouts import LAYOUTS

import scanfold as sf

EDGE_LENGTHS = (0, 1, 2, *(2**power + step for power in range(3, 13) for step in (-1, 0, 1)))
SMALL_LENGTHS = (1, 2, 3, 3, 4, 5, 8, 9, 16, 17, 33)
MAPS = (
    *("{0}", "{0}", "{0} + {1}", "{0} * sf.tanh({1})", "{0} * sf.tanh({1})", "{0} - 0.5 * {1}", "sf.sigmoid({0})"),
    *("sf.maximum({0}, {1} - 0.25)", "sf.softplus({0})", "sf.silu({0})", "{0} / (1 + {1} * {1})", "sf.cos({0})"),
    *("sf.exp(-{0} * {0})", "sf.log1p({0} * {0})", "sf.rsqrt(1 + {0} * {0})", "sf.where({flag}, {0}, {1})"),
    "{0} + sf.index({axis}) / sf.size({axis})",
)


@dataclass(frozen=True)
class Recipe:
    """How to use an operator: its elements and initial state from values {0} and {1}, and a value from a state {s}."""

    operator: str
    elements: str
    initial: str
    readout: str
    has_identity: bool = True


RECIPES = (
    Recipe("add", "{0}", "{0}", "0.125 * {s}"),
    Recipe("greatest", "{0}", "{0}", "sf.tanh({s})"),
    Recipe("first", "{0}", "{0}", "{s}", has_identity=False),
    Recipe("affine", "(sf.sigmoid({0}), {1})", "(1, {0})", "0.25 * {s}[1]"),
    Recipe("affine", "(sf.exp(-0.01 * sf.sigmoid({0})), {1})", "(0.5, {0})", "{s}[0] + 0.125 * {s}[1]"),
    Recipe("affine", "(0.9 * sf.exp(1j * {0}), {1})", "(1, {0})", "0.25 * (sf.real({s}[1]) - sf.imag({s}[1]))"),
    Recipe("online", "({0}, 1)", "({0}, 2)", "sf.tanh({s}[0]) + 0.25 * sf.log1p({s}[1])"),
    Recipe("online", "(sf.where({flag}, {0}, -sf.inf), 1)", "({0}, 1)", "sf.tanh({s}[0]) * sf.log1p({s}[1])"),
    Recipe("weighted", "({0}, 1, {1})", "({0}, 1, {1})", "{s}[2] / (0.5 + {s}[1])"),
    Recipe("matrix", "(sf.cos({0}), sf.sin({0}), sf.sin({0}), -sf.cos({0}))", "(1, {0}, 0, 1)", "{s}[0] - {s}[3]"),
    Recipe("queue", "(sf.tanh({0}) - 1, {1})", "(0, {0})", "sf.tanh({s}[1])"),
    Recipe("moments", "(1, {0}, 0)", "(2, {0}, 1)", "{s}[1] + {s}[2] / (1 + {s}[0])"),
    Recipe("earliest_maximum", "({exact}, sf.index({axis}))", "(0.5, -1)", "{s}[0] + {s}[1] % 5", has_identity=False),
    Recipe("parity", "sf.index({axis}) * 37 + {flag}", "5", "0.25 * ({s} & 7)"),
    Recipe("polynomial_hash", "(31, sf.cast({flag}, 'int32') + 1)", "(1, 7)", "0.125 * ({s}[1] >> 28)"),
)
TOTALS = (
    *("0.125 * sf.sum({0}, over={over})", "0.125 * sf.sum({0} * sf.tanh({1}), over={over})"),
    *("sf.tanh(sf.max({0}, over={over}))", "sf.tanh(sf.min({0}, over={over}))"),
    "sf.tanh(sf.prod(1 + 0.01 * sf.sin({0}), over={over}))",
)


@dataclass(frozen=True)
class RandomProgram:
    """`arguments` gives each parameter's axes: those named x... hold floats, and `flags` holds bools."""

    source: str
    axes: tuple[str, ...]
    arguments: dict[str, tuple[str, ...]]
    allows_empty: bool

    @cached_property
    def kernel(self):
        names = {"sf": sf, **{name: value for name, value in vars(operators).items() if not name.startswith("_")}}
        exec(self.source, names)
        return names["drawn"]


class _Writer:
    """Writes a kernel's body. It knows of each value the axes that it may vary along."""

    def __init__(self, rng, axes, arguments):
        self.rng, self.axes, self.arguments = rng, axes, arguments
        self.values = {name: set(own) for name, own in arguments.items() if name != "flags"}
        self.lines, self.allows_empty = [], True

    def value(self, without=()):
        """Recent values are the likelier, so that folds chain."""
        names = [name for name, axes in self.values.items() if not axes & set(without)]
        return self.rng.choices(names, [1 + at for at in range(len(names))])[0] if names else "0.5"

    def fill(self, template, axis, without=(), **known):
        """The text with random values in it, and its axes."""
        first, second = self.value(without), self.value(without)
        exact = self.rng.choice([name for name in self.arguments if name != "flags"])
        flag, flag_axes = self.rng.choice(
            [("flags", self.arguments.get("flags")), (f"({exact} > -0.5)", self.arguments[exact])]
            if "flags" in self.arguments
            else [(f"({exact} > -0.5)", self.arguments[exact]), (f"(sf.index('{axis}') % 5 != 3)", (axis,))]
        )
        slots = {"{0}": self.values.get(first, ()), "{1}": self.values.get(second, ()), "{axis}": (axis,)}
        slots |= {"{flag}": flag_axes, "{exact}": self.arguments[exact]}
        axes = {axis for slot, own in slots.items() if slot in template for axis in own}
        return template.format(first, second, flag=flag, exact=exact, axis=repr(axis), **known), axes

    def define(self, text, axes):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.values[name] = set(axes)
        return name

    def map(self):
        return self.define(*self.fill(self.rng.choice(MAPS), self.rng.choice(self.axes)))

    def reduced_axes(self, axis):
        return list(dict.fromkeys([axis, *([self.rng.choice(self.axes)] if self.rng.random() < 0.15 else [])]))

    def total(self, axis):
        over = self.reduced_axes(axis)
        text, axes = self.fill(self.rng.choice(TOTALS), axis, over=repr(" ".join(over)))
        return [self.define(text, axes - set(over))]

    def fold(self, axis):
        rng, recipe, state = self.rng, self.rng.choice(RECIPES), f"s{len(self.lines)}"
        scanning = rng.random() < 0.65
        over = [axis] if scanning else self.reduced_axes(axis)
        elements, axes = self.fill(recipe.elements, axis)
        options = [elements, f"over={' '.join(over)!r}"]
        if anchored := rng.random() < 0.3:
            initial, initial_axes = self.fill(recipe.initial, axis, without=over)
            options.append(f"initial={initial}")
            axes |= initial_axes
        self.allows_empty &= anchored or recipe.has_identity
        if not scanning:
            self.lines.append(f"{state} = {recipe.operator}.reduce({', '.join(options)})")
            return [self.define(recipe.readout.format(s=state), axes - set(over))]
        if resets := rng.random() < 0.25:
            reset, reset_axes = self.fill("reset=~{flag}", axis)
            options.append(reset)
            axes |= reset_axes
        if rng.random() < 0.3:
            options.append("reverse=True")
        if rng.random() < 0.3 and (recipe.has_identity or (anchored and not resets)):
            options.append("exclusive=True")
        final = f"{state}_final" if rng.random() < 0.25 else None
        names, options = (f"{state}, {final}", [*options, "return_final=True"]) if final else (state, options)
        self.lines.append(f"{names} = {recipe.operator}.scan({', '.join(options)})")
        finals = [self.define(recipe.readout.format(s=final), axes - {axis})] if final else []
        return [*finals, self.define(recipe.readout.format(s=state), axes | {axis})]


def _shuffled(rng, axes, all_axes):
    """Mostly in the kernel's own order, as users write them."""
    ordered = [axis for axis in all_axes if axis in axes]
    return tuple(rng.sample(ordered, len(ordered)) if rng.random() < 0.25 else ordered)


def draw_program(seed, most_folds=4, layered=False):
    """Chained, side-by-side and different-axis folds, with every option, over one to four axes.

    A `layered` one is shaped like Mamba or attention: folds along "t" between totals over other axes, which fuse.
    """
    rng = random.Random(seed)
    count = rng.choice([2, 3, 3, 4] if layered else [1, 2, 2, 2, 3, 3, 3, 4])
    axes = tuple(rng.sample(("t", "b", "d", "n")[:count], count))
    subsets = [{axis for axis in axes if rng.random() < 0.7} for _ in range(rng.randint(1, 4))]
    subsets[0] |= set(axes) - set().union(*subsets) | ({"t"} if layered else set())
    arguments = {f"x{at}": _shuffled(rng, subset, axes) for at, subset in enumerate(subsets)}
    if rng.random() < 0.4:
        arguments["flags"] = _shuffled(rng, {"t", *(axis for axis in axes if rng.random() < 0.5)}, axes)
    writer, made = _Writer(rng, axes, arguments), []
    for _ in range(most_folds if layered else rng.randint(1, most_folds)):
        for _ in range(rng.randint(0, 2)):
            writer.map()
        if layered:
            across = rng.choice([axis for axis in axes if axis != "t"])
            made += (
                rng.choice([writer.fold, writer.fold, writer.total])("t")
                if rng.random() < 0.6
                else writer.total(across)
            )
            continue
        axis = "t" if rng.random() < 0.6 else rng.choice(axes)
        made += writer.total(axis) if rng.random() < 0.25 else writer.fold(axis)
    if rng.random() < 0.6:
        other = writer.value()
        made[-1] = writer.define(f"{made[-1]} + sf.tanh({other})", writer.values[made[-1]] | writer.values[other])
    unread = [name for name in made[:-1] if sum(name in line for line in writer.lines) == 1 or rng.random() < 0.2]
    results = [*unread[-2:], made[-1]]
    spread = [writer.values[name] | ({rng.choice(axes)} if rng.random() < 0.1 else set()) for name in results]
    sides = (arguments.values(), [_shuffled(rng, own, axes) for own in spread])
    signature = " -> ".join(", ".join(" ".join(own) or "()" for own in side) for side in sides)
    body = "".join(f"    {line}\n" for line in (*writer.lines, f"return {', '.join(results)}"))
    source = f'@sf.kernel("{signature}")\ndef drawn({", ".join(arguments)}):\n{body}'
    return RandomProgram(source, axes, arguments, writer.allows_empty)


def draw_sizes(program, seed, most_elements=20_000):
    """One axis, mostly "t", has a length at an edge of lanes, warps or tiles."""
    rng = random.Random(seed)
    while True:
        long = "t" if rng.random() < 0.8 else rng.choice(program.axes)
        sizes = {axis: rng.choice(EDGE_LENGTHS if axis == long else SMALL_LENGTHS) for axis in program.axes}
        if (not program.allows_empty) <= np.prod(list(sizes.values())) <= most_elements:
            return sizes


def draw_dtype(seed):
    return random.Random(seed).choices([np.float32, np.float64, np.float16, ml_dtypes.bfloat16], [6, 2, 1, 1])[0]


def draw_arguments(program, seed, sizes=None, dtype=np.float64, layouts=False, specials=()):
    """NumPy arrays. With `layouts` they have random strides; a few elements take values from `specials`."""
    rng, sizes = np.random.default_rng(seed), sizes or draw_sizes(program, seed)
    arrays = []
    for name, axes in program.arguments.items():
        shape = [sizes[axis] for axis in axes]
        array = np.asarray(rng.random(shape) < 0.9 if name == "flags" else rng.normal(size=shape))
        if name != "flags":
            if specials and array.size > 8:
                array.flat[rng.integers(array.size, size=2)] = rng.choice(specials, size=2)
            array = array.astype(dtype)
        if layouts and array.ndim and rng.random() < 0.5:
            layout = rng.choice([*LAYOUTS, "broadcast"])
            array = np.broadcast_to(array[:1], shape) if layout == "broadcast" else LAYOUTS[layout](array)
        arrays.append(array)
    return arrays
