"""Steps that multiply the state by a matrix and add a vector: in ordinary arithmetic, or in max-plus or min-plus."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Merge, Node, Operand, apply, const, is_const, is_map, operands, plain_merge, walk, where
from scanfold.dsl.linear_forms import Extreme, Form, OutsideFamily, combined, linear_form
from scanfold.dsl.polynomials import ONE, ZERO, Polynomial
from scanfold.dsl.recurrence_extremes import outermost_extremes
from scanfold.dsl.recurrence_forms import Block, Composition, Nodes

Place = tuple[int, int]
Matrix = dict[Place, Polynomial]


@dataclass(frozen=True)
class _Semiring:
    name: str
    zero: Node
    one: Node
    plus: Callable[[Node, Node], Node]
    times: Callable[[Node, Node], Node]
    entry: Callable[[Node], Polynomial]  # Equal for entries that are equal.


def affine(block: Block) -> Composition:
    steps = [[linear_form(result, block.variables) for result in leaf] for leaf in block.cases.leaves]
    if len(block.variables) == 1 and not any(None in row for (row,) in steps):
        gains = [row.get(block.variables[0], const(0, block.dtype)) for (row,) in steps]
        return Composition("affine", plain_merge("mul", block.dtype), (block.cases.select(gains),), tuple, tuple)
    entry = _expanded if len(block.variables) > 1 else Polynomial.of
    ring = _Semiring("affine", const(0, block.dtype), const(1, block.dtype), Node.__add__, Node.__mul__, entry)
    return _composition(block, ring, steps)


def tropical(block: Block, primitive: Extreme) -> Composition:
    zero, one = const(-math.inf if primitive == "maximum" else math.inf, block.dtype), const(0, block.dtype)
    name = f"{primitive[:3]}-plus"

    def entry(node: Node) -> Polynomial:
        return ONE if node is one else Polynomial.of(Operand(node.digest, 0, node.dtype))

    def row(node: Node) -> Form:
        if is_map(node, primitive):
            return combined([row(arg) for arg in node.args], partial(apply, primitive))
        form = linear_form(node, block.variables)
        slopes = [(variable, slope) for variable, slope in form.items() if variable is not None]
        if len(slopes) > 1 or not all(is_const(slope, 1) for _, slope in slopes):
            raise OutsideFamily(node)
        return {slopes[0][0] if slopes else None: form.get(None, one)}

    steps = [[row(outermost_extremes(result, block.variables)) for result in leaf] for leaf in block.cases.leaves]
    return _composition(
        block, _Semiring(name, zero, one, partial(block.extreme, primitive), Node.__add__, entry), steps
    )


def _expanded(root: Node) -> Polynomial:
    found: dict[Node, Polynomial] = {}
    for node in walk([root], lambda node: not is_map(node, "add", "sub", "neg", "mul", "div")):
        if is_map(node, "add", "sub", "neg"):
            *firsts, last = (found[arg] for arg in node.args)
            found[node] = sum(firsts, last if is_map(node, "add") else -last)
        elif is_map(node, "mul", "div"):
            factor = found[node.args[1]] if is_map(node, "mul") else Polynomial.of(1 / node.args[1])
            found[node] = found[node.args[0]] * factor
        else:
            found[node] = Polynomial.of(node)
    return found[root]


def _pattern(samples: Sequence[Matrix], side: str) -> tuple[Matrix, list[Place]]:
    """The matrix over the fewest operands that has the zeros, ones and repeated entries that all samples share.

    Also the first place of each operand.
    """
    named: dict[tuple[Polynomial, ...], Polynomial] = {(value,) * len(samples): value for value in (ZERO, ONE)}
    pattern, firsts = {}, list[Place]()
    for place in samples[0]:
        values = tuple(sample[place] for sample in samples)
        if values not in named:
            named[values] = Polynomial.of(Operand(side, len(firsts), "float64"))
            named[tuple(-value for value in values)] = -named[values]
            firsts.append(place)
        pattern[place] = named[values]
    return pattern, firsts


def _closed_pattern(samples: Sequence[Matrix], size: int) -> tuple[Matrix, list[Place]]:
    """The pattern that the samples, the identity and all their products have. A complex number keeps two fields."""
    samples = [{(i, j): ONE if i == j else ZERO for i, j in samples[0]}, *samples]
    while True:
        (left, firsts), (right, _) = _pattern(samples, "left"), _pattern(samples, "right")
        samples.append({(i, j): sum((right[i, k] * left[k, j] for k in range(size)), ZERO) for i, j in left})
        if _pattern(samples, "left")[0] == left:
            return left, firsts


def _composition(block: Block, ring: _Semiring, steps: Sequence[Sequence[Form]]) -> Composition:
    """The fields are the matrix's distinct entries, and then the vector, which is where the loop's state is kept."""
    variables, size = block.variables, len(block.variables)
    places = list(product(range(size), repeat=2))
    samples = [
        {(i, j): ring.entry(step[i][variables[j]]) if variables[j] in step[i] else ZERO for i, j in places}
        for step in steps
    ]
    pattern, firsts = _closed_pattern(samples, size)
    sources: list[tuple[int, Node | None]] = [(i, variables[j]) for i, j in firsts]
    sources += [(i, None) for i in range(size)]
    elements = tuple(block.cases.select([step[i].get(key, ring.zero) for step in steps]) for i, key in sources)
    identity = (*(ring.one if i == j else ring.zero for i, j in firsts), *[ring.zero] * size)
    left, right = (operands(side, [block.dtype] * len(sources)) for side in ("left", "right"))

    # A zero must annihilate by selection where the step forgets a field, NaN and all, and where it is an
    # integer that stands for an infinity.
    may_vanish = [
        start is ring.zero or any(key not in step[i] for step in steps)
        for start, (i, key) in zip(identity, sources, strict=True)
    ]
    forgets = any(all(variable not in row for row in step) for step in steps for variable in variables)
    stands_in = dtypes.kind(block.dtype) == "int" and not is_const(ring.zero, 0)
    guarded = [*zip(right, may_vanish, strict=True)] if forgets or stands_in else []
    guarded += zip(left, may_vanish, strict=True) if stands_in else []

    def times(a: Node, b: Node) -> Node:
        if ring.one in (a, b):
            return b if a is ring.one else a
        vanish = [apply("eq", node, ring.zero) for node in (a, b) if (node, True) in guarded]
        return where(reduce(Node.__or__, vanish), ring.zero, ring.times(a, b)) if vanish else ring.times(a, b)

    def entry(place: Place, fields: Nodes) -> tuple[bool, Node] | None:
        """Whether it is negated, and its field."""
        for monomial, sign in pattern[place].terms:
            return sign < 0, next((fields[node.field] for node in monomial if isinstance(node, Operand)), ring.one)
        return None

    def terms(i: int, column: Sequence[tuple[bool, Node] | None]) -> list[Node]:
        pairs = ((entry((i, k), right), column[k]) for k in range(size))
        return [-times(a[1], b[1]) if a[0] != b[0] else times(a[1], b[1]) for a, b in pairs if a and b]

    count = len(firsts)
    matrix = (reduce(ring.plus, terms(i, [entry((k, j), left) for k in range(size)])) for i, j in firsts)
    carried = [(False, node) for node in left[count:]]
    vector = (reduce(ring.plus, [*terms(i, carried), right[count + i]]) for i in range(size))
    merge = Merge(ring.name, (*matrix, *vector), identity, commutative=not count and block.on_nan == "nan")
    return Composition(
        ring.name, merge, elements, lambda state: (*identity[:count], *state), lambda fields: tuple(fields[count:])
    )
