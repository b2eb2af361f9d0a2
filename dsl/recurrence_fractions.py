"""Fractional linear steps, h -> (a h + b) / (c h + d), such as a Kalman filter's variance."""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from scanfold.dsl.ir import Const, Merge, Node, apply, cast, const, is_const, is_map, operands, substitute, walk, where
from scanfold.dsl.lemmas import Lemma
from scanfold.dsl.linear_forms import OutsideFamily, all_equal, dependents, is_widening
from scanfold.dsl.polynomials import ONE, ZERO, Polynomial
from scanfold.dsl.recurrence_forms import Block, Composition, Nodes

Factors = dict[Polynomial, int]  # A ratio as a product of powers. Kept apart, a common factor is seen to cancel.
# What stands for an infinite input, such as the noise of a missing observation.
_HUGE = {"float32": 2.0**127, "float64": 2.0**200}


def fractional(block: Block) -> Composition:
    """The fields are a, b, c and d, in float64: they are products of inputs, and may leave the inputs' range.

    Each merge divides by a scale, which changes no step, so that long products stay in range. Dividing by d leaves
    the loop's state in b, and a serial sweep is then the loop itself.
    """
    variable, *others = block.variables
    if others or not block.dtype.startswith("float"):
        raise OutsideFamily(variable)
    matrices = [_matrix(result, variable) for (result,) in block.cases.leaves]
    elements = tuple(block.cases.select(values) for values in zip(*matrices, strict=True))
    left, right = (operands(side, ["float64"] * 4) for side in ("left", "right"))
    a, b, c, d = _composed(left, right)
    zero, one = const(0, "float64"), const(1, "float64")
    fixes_zero = is_const(elements[1], 0)
    if fixes_zero:  # Where 0 repels, as in logistic growth, a / d has no bound.
        scale = reduce(partial(apply, "maximum"), (apply("abs", entry) for entry in (a, b, c, d)))
        results = tuple(entry * (1 / scale) for entry in (a, b, c, d))
    else:
        scale = where(apply("eq", d, 0), apply("abs", b), d)
        results = (a / scale, b / scale, c / scale, where(apply("eq", d, 0), zero, one))

    def start(state: Sequence[Node]) -> Nodes:
        value = cast(state[0], "float64")
        infinite = apply("eq", apply("abs", value), math.inf)
        return zero, where(infinite, where(value < 0, -one, one), value), zero, where(infinite, zero, one)

    def read(fields: Sequence[Node]) -> Nodes:
        _, top, _, bottom = fields
        value = top / bottom if fixes_zero else top * where(apply("eq", bottom, 0), math.inf, one)
        return (cast(value, block.dtype),)

    merge = Merge("fractional linear", results, (one, zero, zero, one))
    return Composition(merge.name, merge, elements, start, read, laws=_laws(merge, scale))


def _composed(first: Sequence[Node], second: Sequence[Node]) -> Nodes:
    (a1, b1, c1, d1), (a2, b2, c2, d2) = first, second
    return a2 * a1 + b2 * c1, a2 * b1 + b2 * d1, c2 * a1 + d2 * c1, c2 * b1 + d2 * d1


def _laws(merge: Merge, scale: Node) -> tuple[Lemma, ...]:
    """The merge is the product of the matrices up to a scale, and that product is associative up to any scales."""
    left, right, (*third, factor) = merge.left, merge.right, operands("third", ["float64"] * 5)
    unscaled = all_equal([entry * scale for entry in merge.results], _composed(left, right))
    early = _composed([entry * factor for entry in _composed(left, right)], third)
    late = _composed(left, [entry * factor for entry in _composed(right, third)])
    unscaled, nonzero = substitute([unscaled, apply("ne", scale, 0)], {} if is_map(scale, "where") else {scale: factor})
    return Lemma(unscaled, (nonzero,)), Lemma(all_equal(early, late))


def _finite(node: Node) -> Node:
    if isinstance(node, Const):
        return const(math.copysign(_HUGE["float64"], node.value) if math.isinf(node.value) else node.value, "float64")
    for sign in (1, -1) if node.dtype in _HUGE else ():
        node = where(apply("eq", node, sign * math.inf), sign * _HUGE[node.dtype], node)
    return cast(node, "float64")


def _matrix(root: Node, variable: Node) -> Nodes:
    factors = _factors(root, variable)
    top, bottom = (_product((factor, side * power) for factor, power in factors.items()) for side in (1, -1))
    if max(top.degree(variable), bottom.degree(variable)) > 1:
        raise OutsideFamily(root)
    whole = math.lcm(*(coefficient.denominator for _, coefficient in (*top.terms, *bottom.terms)))
    scale = Polynomial.of(const(whole, "int64"))
    return tuple(
        (scale * part.coefficient(variable, power)).node(_finite) for part in (top, bottom) for power in (1, 0)
    )


def _product(factors: Iterable[tuple[Polynomial, int]]) -> Polynomial:
    """Of those with a positive power."""
    return reduce(Polynomial.__mul__, (factor for factor, power in factors for _ in range(power)), ONE)


def _factors(root: Node, variable: Node) -> Factors:
    def is_arithmetic(node: Node) -> bool:
        return is_map(node, "add", "sub", "neg", "mul", "div") or is_widening(node)

    inside, found = dependents([root], [variable]), dict[Node, Factors]()
    for node in walk([root], lambda node: not is_arithmetic(node)):
        if not is_arithmetic(node):
            if node in inside and node is not variable:
                raise OutsideFamily(node)
            found[node] = {Polynomial.of(node): 1}
            continue
        first, last = found[node.args[0]], found[node.args[-1]]
        if is_map(node, "mul", "div"):
            found[node] = _times(first, last, 1 if is_map(node, "mul") else -1)
        else:
            last = _times(last, {-ONE: 1}, 1) if is_map(node, "sub", "neg") else last
            found[node] = _sum(first, last) if len(node.args) == 2 else last
        if any(abs(power) > 64 or (factor == ZERO and power < 0) for factor, power in found[node].items()):
            raise OutsideFamily(node)
    return found[root]


def _times(first: Factors, second: Factors, exponent: int) -> Factors:
    powers = {factor: first.get(factor, 0) + exponent * second.get(factor, 0) for factor in first | second}
    return _cancelled({factor: power for factor, power in powers.items() if power})


def _sum(first: Factors, second: Factors) -> Factors:
    common = {factor: min(first.get(factor, 0), second.get(factor, 0)) for factor in first | second}
    rests = (_product((f, side.get(f, 0) - power) for f, power in common.items()) for side in (first, second))
    return _times(common, {sum(rests, ZERO): 1}, 1)


def _cancelled(factors: Factors) -> Factors:
    """Where a factor on one side of the bar divides one on the other, their quotient takes their place."""
    varying = [factor for factor in factors if factor.terms and factor.terms[-1][0]]
    for multiple in varying:
        for divisor in (factor for factor in varying if factors[factor] * factors[multiple] < 0):
            if (quotient := multiple.divided(divisor)) is not None:
                power = factors[multiple]
                rest = {factor: kept for factor, kept in factors.items() if factor != multiple}
                rest[divisor] += power
                return _times(rest, {quotient: power}, 1)
    return factors
