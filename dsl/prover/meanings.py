"""What IR nodes mean to the prover: exact reals, flags, and integers that are unbounded or wrap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Const, Map, Node, walk
from scanfold.dsl.primitives import PRIMITIVES
from scanfold.dsl.prover import extended, terms
from scanfold.dsl.prover.budget import Budget
from scanfold.dsl.prover.extended import Extended
from scanfold.dsl.prover.terms import NOUGHT, ONE, Sort, Term, any_of, function, number

_ARITHMETIC: dict[str, Callable[..., Extended]] = {
    "add": extended.add,
    "sub": extended.subtract,
    "gap": extended.gap,
    "mul": extended.multiply,
    "div": extended.divide,
    "pow": extended.power,
    "neg": extended.negate,
    "abs": extended.absolute,
    "maximum": extended.maximum,
    "minimum": extended.minimum,
    "exp": extended.exp,
    "log": extended.log,
    "sqrt": extended.sqrt,
    "sin": partial(extended.periodic, "sin"),
    "cos": partial(extended.periodic, "cos"),
    "isnan": lambda x: Extended(x.nan),
    "lt": lambda a, b: Extended(extended.less(a, b)),
    "le": lambda a, b: Extended(~a.nan & ~b.nan & ~extended.less(b, a)),
    "eq": lambda a, b: Extended(extended.equal(a, b)),
    "ne": lambda a, b: Extended(~extended.equal(a, b)),
}
_MAY_OVERFLOW = frozenset({"add", "sub", "mul", "neg", "abs", "floordiv", "shl", "gcd", "not"})
_SORTS: dict[str, Sort] = {"bool": "flag", "int": "whole", "float": "real"}


def limits_of(dtype: str) -> tuple[int, int]:
    low, high = dtypes.limits(dtype)
    return int(low), int(high)


def unknown(name: str, dtype: str, wraps: bool) -> Term:
    """A variable of a dtype."""
    return terms.variable(name, _SORTS[dtypes.kind(dtype)], limits_of(dtype) if wraps else None)


def meanings(
    roots: Sequence[Node], leaves: Mapping[Node, Extended], unbounded: Iterable[Node], budget: Budget
) -> list[Extended]:
    """The roots, given their leaves. An int64 computed from an `unbounded` leaf does not wrap; other integers do."""
    values, exact = dict(leaves), set(unbounded)

    def evaluate(root: Node) -> Extended:
        for node in walk([root], values.__contains__):
            budget.check()
            if isinstance(node, Const):
                values[node] = extended.literal(node.value)
            elif node not in values:
                assert isinstance(node, Map)
                algebra = PRIMITIVES[node.primitive].algebra
                if algebra and node.primitive not in _ARITHMETIC:
                    values[node] = evaluate(algebra(*node.args))
                    continue
                if node.dtype == "int64" and any(a in exact or dtypes.kind(a.dtype) == "float" for a in node.args):
                    exact.add(node)
                values[node] = _apply(node, [values[arg] for arg in node.args], node not in exact)
        return values[root]

    return [evaluate(root) for root in roots]


def _apply(node: Map, args: list[Extended], bounded: bool) -> Extended:
    primitive, wraps = node.primitive, bounded and dtypes.kind(node.dtype) == "int"
    inherited = any_of(arg.undefined for arg in args)
    if primitive == "where":
        result, inherited = extended.select(args[0].value, *args[1:]), args[0].undefined
    elif primitive == "cast":
        result = _cast(args[0], node.args[0].dtype, node.dtype, wraps)
    elif primitive in _ARITHMETIC:
        result = _ARITHMETIC[primitive](*args)
    elif node.dtype == "bool":
        result = Extended(_logic(primitive, [arg.value for arg in args]))
        if primitive in ("and", "or"):  # One side may decide alone, as in (n > 0) & (x / n > 1).
            inherited &= ~any_of(~arg.undefined & (arg.value if primitive == "or" else ~arg.value) for arg in args)
    else:
        result = _on_finite(primitive, [arg.value for arg in args], node.dtype if wraps else None)
        inherited |= any_of(~arg.finite for arg in args)
    if wraps and primitive in _MAY_OVERFLOW:
        result = replace(result, value=terms.wrapped(result.value, *limits_of(node.dtype)))
    return replace(result, undefined=inherited | result.undefined)


def _logic(primitive: str, args: list[Term]) -> Term:
    a, b = args[0], args[-1]
    return {"not": ~a, "and": a & b, "or": a | b, "xor": ~terms.equal(a, b)}[primitive]


def _on_finite(primitive: str, args: list[Term], wrapping: str | None) -> Extended:
    a, b = args[0], args[-1]
    match primitive:
        case "floordiv" | "mod":
            value = terms.floordiv(a, b) if primitive == "floordiv" else terms.modulo(a, b)
            return Extended(value, undefined=terms.equal(b, NOUGHT))
        case "not":
            return Extended(-a - ONE)
        case "and" if _is_mask(a) or _is_mask(b):  # The algebra knows a modulus, and no bits.
            value, mask = (a, b) if _is_mask(b) else (b, a)
            return Extended(terms.modulo(value, mask + ONE))
        case "and" | "or" | "xor":
            return Extended(function(f"bit{primitive}", a, b))
        case "shl" | "shr":
            return _shift(primitive, a, b, wrapping)
    return Extended(function(primitive, *args))


def _is_mask(term: Term) -> bool:
    return term.op == "number" and term.value > 0 and (term.value + 1).bit_count() == 1


def _shift(primitive: str, x: Term, by: Term, wrapping: str | None) -> Extended:
    """As in NumPy, a wrapping type loses all its bits to a shift that is negative or as long as itself."""
    if by.op == "number" and 0 <= by.value < 64:
        scale = number(2**by.value)
        return Extended(x * scale if primitive == "shl" else terms.floordiv(x, scale))
    if wrapping is None:
        return Extended(function(primitive, x, by), undefined=terms.less(by, NOUGHT))
    within = ~terms.less(by, NOUGHT) & terms.less(by, number(8 * dtypes.itemsize(wrapping)))
    emptied = NOUGHT if primitive == "shl" else terms.where(terms.less(x, NOUGHT), -ONE, NOUGHT)
    return Extended(terms.where(within, function(primitive, x, by), emptied))


def _cast(x: Extended, source: str, target: str, wraps: bool) -> Extended:
    if source == "bool":
        return Extended(terms.where(x.value, ONE, NOUGHT))
    if target == "bool":
        return Extended(~x.zero)
    if dtypes.kind(target) == "float":
        return x
    (least, greatest), (low, high) = dtypes.limits(source), limits_of(target)
    if dtypes.kind(source) == "float":
        truncated = terms.where(x.negative, -terms.floordiv(-x.value, ONE), terms.floordiv(x.value, ONE))
        x = Extended(truncated, undefined=~x.finite)
    fits = low <= least and greatest <= high
    return replace(x, value=terms.wrapped(x.value, low, high)) if wraps and not fits else x
