"""Steps with a maximum or a minimum on the way from the state: their normal form, and the clamped affine family."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Const, Merge, Node, apply, const, is_const, is_map, operands, where
from scanfold.dsl.linear_forms import EXTREMES, OutsideFamily, dependents, is_widening, linear_form
from scanfold.dsl.recurrence_forms import Block, Composition, Nodes

_MOST_BRANCHES = 256


def _is_infinite(node: Node) -> Node:
    if dtypes.kind(node.dtype) == "float":
        return apply("eq", apply("abs", node), math.inf)
    return apply("eq", node, -math.inf) | apply("eq", node, math.inf)


def with_signs_apart(results: Nodes, variables: Nodes, is_true: Callable[[Node], bool]) -> Nodes:
    """An equal step that scales a maximum or a minimum only by what is not negative."""
    inside = dependents(results, variables)
    bent = dependents(results, [node for node in inside if is_map(node, *EXTREMES)])
    done: dict[Node, Node] = {}
    for node in bent:
        args = [done.get(arg, arg) for arg in node.args]
        done[node] = node.rebuild(args)
        free = [at for at, arg in enumerate(node.args) if arg not in inside]
        if is_map(node, "mul", "div") and free and not is_true((factor := args[free[0]]) >= 0):
            args[free[0]] = -factor if isinstance(factor, Const) else apply("abs", factor)
            scaled = node.rebuild(args)
            done[node] = -scaled if isinstance(factor, Const) else where(factor < 0, -scaled, scaled)
    return tuple(done.get(result, result) for result in results)


def outermost_extremes(root: Node, variables: Nodes) -> Node:
    """The same value with sums and scalings moved inside the maxima and minima that depend on the state."""
    inside = dependents([root], variables)
    extremes: set[Node] = set()
    bounds: set[Node] = set()  # The arguments of those that do not depend on the state.

    def moved(node: Node, args: Sequence[Node]) -> Node:
        at = next((at for at, arg in enumerate(args) if arg in extremes), None)
        if at is None:
            return _bound_after(node, args) if is_map(node, "mul") and bounds.intersection(args) else node.rebuild(args)
        scaling = is_map(node, "mul", "div") and node.args[1 - at] not in inside and not (is_map(node, "div") and at)
        if not (scaling or is_map(node, "add", "sub", "neg") or is_widening(node)) or len(extremes) > _MOST_BRANCHES:
            raise OutsideFamily(node)
        flips = is_map(node, "neg") or (is_map(node, "sub") and at == 1)
        primitive = EXTREMES[is_map(args[at], "minimum") != flips]
        return noted(apply(primitive, *(moved(node, [*args[:at], arg, *args[at + 1 :]]) for arg in args[at].args)))

    def _bound_after(node: Node, args: Sequence[Node]) -> Node:
        """0 * max(h, -inf) is no NaN."""
        bound = next(arg for arg in args if arg in bounds)
        plain = any(isinstance(arg, Const) for arg in args) or dependents(args, variables)
        return node.rebuild(args) if plain else where(_is_infinite(bound), bound, node.rebuild(args))

    def noted(extreme: Node) -> Node:
        extremes.add(extreme)
        bounds.update(arg for arg in extreme.args if not dependents([arg], variables))
        return extreme

    done: dict[Node, Node] = {}
    for node in inside:
        args = [done.get(arg, arg) for arg in node.args]
        done[node] = noted(node.rebuild(args)) if is_map(node, *EXTREMES) else moved(node, args)
    return done.get(root, root)


@dataclass(frozen=True)
class _Clamp:
    """h -> min(max(slope * h + shift, low), high), with low <= high. With no slope, it is `shift`."""

    slope: Node | None
    shift: Node
    low: Node
    high: Node


def _as_clamp(node: Node, variable: Node) -> _Clamp:
    unbounded = const(-math.inf, node.dtype), const(math.inf, node.dtype)
    if not is_map(node, *EXTREMES):
        form = linear_form(node, [variable])
        return _Clamp(form.get(variable), form.get(None, const(0, node.dtype)), *unbounded)
    inner, bound = sorted((_as_clamp(arg, variable) for arg in node.args), key=lambda clamp: clamp.slope is None)
    if bound.slope is not None:
        raise OutsideFamily(node)
    if inner.slope is None:
        return replace(inner, shift=node.rebuild([inner.shift, bound.shift]))
    neutral, absorbing = unbounded if is_map(node, "maximum") else unbounded[::-1]
    low, high = (
        end if end is absorbing else bound.shift if end is neutral else node.rebuild([end, bound.shift])
        for end in (inner.low, inner.high)
    )
    return replace(inner, low=low, high=high)


def clamped(block: Block) -> Composition:
    """An affine step that is held between bounds. The loop's state is kept in the bounds, which are then equal.

    A negative slope swaps the bounds, so where the sign is not known they are kept in either order.
    """
    variable, *others = block.variables
    if others:
        raise OutsideFamily(variable)
    steps = [_as_clamp(outermost_extremes(result, (variable,)), variable) for (result,) in block.cases.leaves]
    neutral = [const(value, block.dtype) for value in (1, 0, -math.inf, math.inf)]
    columns = [(step.slope or neutral[1], step.shift, step.low, step.high) for step in steps]
    parts = [block.cases.select(values) for values in zip(*columns, strict=True)]
    if dtypes.kind(block.dtype) == "int" and not is_const(parts[0], 1):  # A product of slopes would overflow.
        raise OutsideFamily(parts[0])
    decays = all(block.is_true((slope > 0) & (slope <= 1)) for slope, *_ in columns)
    ordered = decays or all(block.is_true(slope >= 0) for slope, *_ in columns)
    kept = [at for at in range(4) if parts[at] is not neutral[at] or (at > 1 and not ordered)]
    first_bound = sum(at < 2 for at in kept)
    if first_bound == len(kept):
        raise OutsideFamily(variable)
    left, right = (
        dict(zip(kept, operands(side, [block.dtype] * len(kept)), strict=True)) for side in ("left", "right")
    )

    def line(value: Node) -> Node:
        scaled = right[0] * value if 0 in kept else value
        return scaled + right[1] if 1 in kept else scaled

    def after(bound: Node) -> Node:
        """An infinite bound stays so, though the slope is 0 or the infinity is an integer."""
        value = line(bound)
        if not decays or dtypes.kind(block.dtype) == "int":
            value = where(_is_infinite(bound), bound if ordered else where(right[0] < 0, -bound, bound), value)
        if not ordered:
            low, high = (apply(primitive, right[2], right[3]) for primitive in EXTREMES[::-1])
            return apply("minimum", apply("maximum", value, low), high)
        limits = [(EXTREMES[at - 2], right[at]) for at in kept[first_bound:]]
        return reduce(lambda held, limit: block.extreme(limit[0], held, limit[1]), limits, value)

    results = tuple(right[0] * left[0] if at == 0 else line(left[1]) if at == 1 else after(left[at]) for at in kept)
    merge = Merge("clamped affine", results, tuple(neutral[at] for at in kept))
    return Composition(
        merge.name,
        merge,
        tuple(parts[at] for at in kept),
        lambda state: (*merge.identity[:first_bound], *[state[0]] * (len(kept) - first_bound)),
        lambda fields: (fields[first_bound],),
        lambda fields: (fields[0] >= 0,) if ordered and 0 in kept else (),
        positive=(0,) if decays and 0 in kept else (),
    )
