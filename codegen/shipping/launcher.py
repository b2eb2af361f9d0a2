"""Writes the body of a module's `.cu`: its kernels, and the host code that chooses among them and launches them."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template

from scanfold.codegen import launching
from scanfold.codegen.launching import Count, Kernel, Lowered, Parameter, Pointer, Scalar, Stride
from scanfold.codegen.shipping.interface import ERRORS, Interface, c_type, dense_order
from scanfold.codegen.shipping.names import comment
from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array
from scanfold.schedules.launches import Sizes
from scanfold.schedules.plan import bucket
from scanfold.schedules.steps import Solution

_SWEEP_WEIGHT = 4  # How much more the length of the sweep says about the best schedule than another size does.


@dataclass(frozen=True)
class Variant:
    """A solution for sizes near `sizes`, or else for calls whose empty axes are exactly `empty`.

    `origin` says where its schedule comes from, such as "tuned".
    """

    solution: Solution
    lowered: Lowered
    sizes: Sizes
    origin: str
    empty: frozenset[str] = frozenset()


def fill(template: str, **values: object) -> str:
    """One of this folder's templates, filled in."""
    return Template(files(__package__).joinpath(f"{template}.in").read_text(encoding="utf-8")).substitute(values)


def _namespaces(variants: Sequence[Variant]) -> dict[str, tuple[str, Variant]]:
    """A namespace for each distinct solution, by its digest."""
    spaces: dict[str, tuple[str, Variant]] = {}
    for variant in variants:
        spaces.setdefault(variant.solution.digest, (f"schedule_{len(spaces)}", variant))
    return spaces


def _prelude(variants: Sequence[Variant]) -> str:
    return "\n".join(dict.fromkeys(variant.lowered.prelude for variant in variants)).strip()


def _kernels(variant: Variant) -> str:
    kernels = [each for kernel in variant.lowered.kernels for each in (kernel, kernel.fallback) if each]
    return "\n".join(kernel.source.replace('extern "C" ', "", 1).strip() + "\n" for kernel in kernels)


def device_source(name: str, variants: Sequence[Variant]) -> str:
    """The kernels alone, under the names that they have in the module."""
    spaces = (f"namespace {space} {{\n{_kernels(variant)}}}\n" for space, variant in _namespaces(variants).values())
    return f"namespace {name}_module {{\n{_prelude(variants)}\n{''.join(spaces)}}}\n"


def implementation(interface: Interface, variants: Sequence[Variant]) -> str:
    spaces = _namespaces(variants)
    writer = _Writer(interface)
    arrays = [(array, interface.array_names[array.name]) for array in interface.arrays]
    return fill(
        "launcher.cu",
        name=interface.name,
        prelude=_prelude(variants),
        members="".join(f"  {c_type(array)} {name};\n" for array, name in arrays),
        schedules="\n".join(writer.schedule(space, variant) for space, variant in spaces.values()),
        axes=", ".join([*map(interface.size_of, interface.axes), "1"]),
        choice=_indented(writer.choice(variants, [spaces[variant.solution.digest][0] for variant in variants])),
        dense=",\n          ".join(writer.dense_stride(array, axis) for array, axis in interface.strided),
        checks=_indented(writer.checks()),
        unpacked=", ".join(_unpacked(array, at) for at, array in enumerate(interface.arrays)),
        packed=", ".join(f"(void*){'&' if array.role == 'scalar' else ''}{name}" for array, name in arrays),
        launch_signature=interface.launch_signature(),
        call_signature=interface.call_signature(),
        messages=_indented(f'case {interface.constant(word)}: return "{text}";' for word, (_, text) in ERRORS.items()),
    )


def _unpacked(array: Array, at: int) -> str:
    return f"*({c_type(array)}*)arrays[{at}]" if array.role == "scalar" else f"({c_type(array)})arrays[{at}]"


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


@dataclass(frozen=True)
class _Writer:
    interface: Interface

    def extent(self, extent: launching.Extent) -> str:
        return launching.in_c(extent, self.interface.size_of)

    def schedule(self, space: str, variant: Variant) -> str:
        """A namespace with the kernels of one solution and the function that launches them.

        A kernel's name ends in `_0` or the like, so no variable's does.
        """
        places = {place.array.name: f"workspace{at}" for at, place in enumerate(variant.lowered.workspaces)}
        reserved = [
            f"void* {places[place.array.name]} = queue.reserve({self.extent(place.size)});"
            for place in variant.lowered.workspaces
        ]
        launches = [line for kernel in variant.lowered.kernels for line in self.guarded(kernel, places)]
        return (
            f"{comment(repr(variant.solution.schedule))}\nnamespace {space} {{\n\n{_kernels(variant)}\n"
            "void run(Queue& queue, const Shape& shape, [[maybe_unused]] const Strides& strides,\n"
            "         const Arrays& arrays) {\n"
            f"{_indented((*reserved, *launches))}\n}}\n\n}}  // namespace {space}\n"
        )

    def within(self, kernel: Kernel) -> list[str]:
        return [f"{self.extent(limit.extent)} <= {limit.most}" for limit in kernel.limits]

    def guarded(self, kernel: Kernel, places: dict[str, str]) -> Iterator[str]:
        yield f"if ({' && '.join(self.within(kernel))}) {{" if kernel.limits else "{"
        yield _indented(self.launch(kernel, places))
        if kernel.limits:
            refusal = f"  queue.status = {self.interface.constant('TOO_LARGE')};"
            yield "} else {"
            yield _indented(self.launch(kernel.fallback, places)) if kernel.fallback else refusal
        yield "}"

    def launch(self, kernel: Kernel, places: dict[str, str]) -> Iterator[str]:
        arguments = []
        for at, parameter in enumerate(kernel.parameters):
            if isinstance(parameter.value, launching.Scratch):
                how = "reserve_zeroed" if parameter.value.zeroed else "reserve"
                yield f"void* scratch{at} = queue.{how}({self.extent(parameter.value.size)});"
            arguments.append(f"({parameter.c_type})({self.argument(parameter, places) or f'scratch{at}'})")
        geometry = f"{self.extent(kernel.grid)}, {kernel.threads}, {kernel.shared_bytes}"
        yield f"queue.launch({kernel.name}, {{{geometry}}},\n    " + ",\n    ".join(arguments) + ");"

    def argument(self, parameter: Parameter, places: dict[str, str]) -> str | None:
        match parameter.value:
            case Pointer(array) | Scalar(array):
                return places.get(array.name) or f"arrays.{self.interface.array_names[array.name]}"
            case Stride(array, axis):
                field = self.interface.stride_names.get((array.name, axis))
                return f"strides.{field}" if field else "1"
            case Count(extent):
                return self.extent(extent)
        return None

    def fits(self, variant: Variant, strictly: bool) -> list[str]:
        """The conditions under which a variant is right; `strictly`, those under which it needs no fallback."""
        sizes = variant.solution.fixed_sizes.items()
        same = [f"{self.interface.size_of(axis)} == {size}" for axis, size in sizes if axis in self.interface.axes]
        kernels = (kernel for kernel in variant.lowered.kernels if strictly or not kernel.fallback)
        return list(dict.fromkeys([*same, *(condition for kernel in kernels for condition in self.within(kernel))]))

    def choice(self, variants: Sequence[Variant], spaces: Sequence[str]) -> Iterator[str]:
        interface, pairs = self.interface, list(zip(variants, spaces, strict=True))
        results = (array for array in interface.arrays if array.role == "result")
        yield f"if ({' && '.join(f'{self.count(array)} == 0' for array in results)}) return nothing;"
        if interface.axes:
            yield f"if ({' || '.join(f'{interface.size_of(axis)} == 0' for axis in interface.axes)}) {{"
            for variant, space in pairs:
                if variant.empty:
                    empty = (f"{interface.size_of(a)} {'==' if a in variant.empty else '>'} 0" for a in interface.axes)
                    yield f"  if ({' && '.join([*empty, *self.fits(variant, False)])}) return {space}::run;"
            yield "  return nullptr;\n}"
        tuned = [(variant, space) for variant, space in pairs if not variant.empty]
        if len({space for _, space in tuned}) == 1:
            yield f"return {spaces[0]}::run;"
            return
        yield f"Nearest nearest{{{spaces[0]}::run}};"
        for variant, space in tuned:
            sweeps = {step.launch.sweep for step in variant.solution.steps[:1]}
            distance = " + ".join(
                f"{f'{_SWEEP_WEIGHT} * ' if axis in sweeps else ''}"
                f"doublings({interface.size_of(axis)}, {bucket(variant.sizes[axis])})"
                for axis in interface.axes
            )
            conditions = " && ".join(self.fits(variant, True))
            yield f"{f'if ({conditions}) ' if conditions else ''}nearest.consider({space}::run, {distance or 0});"
        yield "return nearest.run;"

    def count(self, array: Array) -> str:
        return self.extent(launching.product(array.axes))

    def dense_stride(self, array: Array, axis: str) -> str:
        order = dense_order(array)
        return self.extent(launching.product(order[order.index(axis) + 1 :]))

    def checks(self) -> Iterator[str]:
        for array in self.interface.arrays:
            if array.role != "scalar":
                pointer = f"arrays.{self.interface.array_names[array.name]}"
                usable = f"usable({pointer}, {dtypes.itemsize(dtypes.component(array.dtype))}, {self.count(array)})"
                yield f"if (!{usable}) return {self.interface.constant('BAD_POINTER')};"
