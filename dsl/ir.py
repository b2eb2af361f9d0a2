"""The IR: immutable, interned, typed nodes over named axes.

Equal nodes are the same object, so `is` and `==` compare structure, and `digest` is the same in every process.
Nodes are real-valued: a complex value is two nodes, and half precision exists only in memory (`Array.dtype`).
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from scanfold.dsl import dtypes
from scanfold.dsl.errors import Line

Number = bool | int | float
View = Literal["before", "after", "final"]
Part = Literal["real", "imag"] | None
PREDICATES = frozenset({"lt", "le", "eq", "ne", "isnan"})
_Made = TypeVar("_Made")


def digest(*parts: object) -> str:
    """A hash of things whose `repr` is the same in every process: nodes, tuples, numbers, frozen dataclasses."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


class _Interned(type):
    table: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def __call__(cls: type[_Made], *args: Any, **kwargs: Any) -> _Made:
        node = type.__call__(cls, *args, **kwargs)
        key = digest(cls.__name__, *(getattr(node, field.name) for field in fields(node)))
        node.__dict__.update({"axes": frozenset(), "args": (), **node.__dict__, "digest": key})
        made: _Made = _Interned.table.setdefault(key, node)
        return made


class Node(metaclass=_Interned):
    """A value at every point of its axes. Python's operators build maps, except `==`, which is identity."""

    digest: str
    dtype: str
    axes: frozenset[str]
    args: tuple[Node, ...]
    line: Line | None = None  # Where the user first wrote it. No part of its identity.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.digest}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]

    def _derive(self, **attributes: object) -> None:
        self.__dict__.update(attributes)

    def rebuild(self, args: Sequence[Node]) -> Node:
        """The same operation on other arguments."""
        return self

    def __add__(self, other: Node | Number) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Node | Number) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Node | Number) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Node | Number) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Node | Number) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Node | Number) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Node | Number) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Node | Number) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Node | Number) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Node | Number) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)


@dataclass(frozen=True)
class Array:
    """Memory that a program reads or writes. `axes` run from the largest stride to the smallest.

    Sizes and strides are run-time values, except that the stride of `unit` is known to be one element.
    A `scalar` is a Python number, passed by value. A `workspace` is dense, in the order of its axes.
    """

    name: str
    dtype: str
    axes: tuple[str, ...]
    unit: str | None
    role: Literal["argument", "scalar", "result", "workspace"]


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    """A number. A float keeps the value that the user wrote, unrounded; make one with `const`."""

    value: Number
    dtype: str


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """The elements of an array, or one part of a complex array's."""

    array: Array
    part: Part = None

    def __post_init__(self) -> None:
        self._derive(dtype=dtypes.computed_in(self.array.dtype), axes=frozenset(self.array.axes))


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    """The position along an axis."""

    axis: str

    def __post_init__(self) -> None:
        self._derive(dtype="int64", axes=frozenset({self.axis}))


@dataclass(frozen=True, eq=False, repr=False)
class Size(Node):
    """The length of an axis."""

    axis: str

    def __post_init__(self) -> None:
        self._derive(dtype="int64")


@dataclass(frozen=True, eq=False, repr=False)
class Operand(Node):
    """A variable: in a merge, one field of the "left" (earlier) or the "right" state."""

    side: str
    field: int
    dtype: str


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """A primitive applied elementwise. Make one with `apply` or `cast`."""

    primitive: str
    args: tuple[Node, ...]
    dtype: str

    def __post_init__(self) -> None:
        self._derive(axes=axes_of(self.args))

    def rebuild(self, args: Sequence[Node]) -> Node:
        return cast(args[0], self.dtype) if self.primitive == "cast" else apply(self.primitive, *args)


@dataclass(frozen=True)
class Leader:
    """A proved fact: `field` merges by `primitive` alone, and where it is equal on both sides, all others add."""

    field: int
    primitive: Literal["maximum", "minimum"]


@dataclass(frozen=True)
class Merge:
    """An associative operator on tuples of real fields: `results` in terms of the operands `left` and `right`.

    `identity` is neutral on either side, and merged with itself gives itself.
    """

    name: str
    results: tuple[Node, ...]
    identity: tuple[Node, ...]
    commutative: bool = False
    leader: Leader | None = None
    wrapping: tuple[int, ...] = ()  # The integer fields that are declared to wrap.

    @cached_property
    def left(self) -> tuple[Node, ...]:
        return operands("left", [node.dtype for node in self.identity])

    @cached_property
    def right(self) -> tuple[Node, ...]:
        return operands("right", [node.dtype for node in self.identity])

    def __call__(self, left: Sequence[Node], right: Sequence[Node]) -> tuple[Node, ...]:
        return substitute(self.results, dict(zip((*self.left, *self.right), (*left, *right), strict=True)))

    @cached_property
    def reads(self) -> tuple[frozenset[Operand], ...]:
        """The operands that each field's result depends on."""
        return tuple(frozenset(n for n in walk([result]) if isinstance(n, Operand)) for result in self.results)

    def closure(self, wanted: Iterable[int], sides: tuple[str, ...] = ("left", "right")) -> tuple[int, ...]:
        """The fields needed to compute `wanted`. A serial loop carries only those of the side "left"."""
        found = set(wanted)
        while more := {read.field for field in found for read in self.reads[field] if read.side in sides} - found:
            found |= more
        return tuple(sorted(found))


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Node):
    """Merges `elements` along `axis`, starting from `initial`. It is no value itself: `State` reads it."""

    merge: Merge
    axis: str
    elements: tuple[Node, ...]
    initial: tuple[Node, ...]
    reverse: bool = False

    def __post_init__(self) -> None:
        args = (*self.elements, *self.initial)
        self._derive(dtype="state", args=args, axes=axes_of(args) | {self.axis})

    def rebuild(self, args: Sequence[Node]) -> Node:
        count = len(self.elements)
        return Fold(self.merge, self.axis, tuple(args[:count]), tuple(args[count:]), self.reverse)

    def states(self, view: View) -> tuple[Node, ...]:
        return tuple(State(self, field, view) for field in range(len(self.elements)))

    def field_axes(self, field: int) -> frozenset[str]:
        """A field has the axes of the fields that it depends on, which may be fewer than the fold's."""
        needed = self.merge.closure([field])
        return axes_of(node for index in needed for node in (self.elements[index], self.initial[index]))


@dataclass(frozen=True, eq=False, repr=False)
class State(Node):
    """One field of a fold's state: before each element, after it, or after the whole axis."""

    fold: Fold
    field: int
    view: View

    def __post_init__(self) -> None:
        axes, along = self.fold.field_axes(self.field), {self.fold.axis}
        dtype = self.fold.merge.identity[self.field].dtype
        self._derive(dtype=dtype, args=(self.fold,), axes=axes - along if self.view == "final" else axes | along)

    def rebuild(self, args: Sequence[Node]) -> Node:
        assert isinstance(args[0], Fold)
        return State(args[0], self.field, self.view)


@dataclass(frozen=True)
class Store:
    """Writes `value`, converted to the array's dtype and broadcast to its axes."""

    array: Array
    value: Node
    part: Part = None


@dataclass(frozen=True)
class Program:
    """A traced kernel. `arrays` are its arguments and then its results, in the order that they are passed.

    `conditions` are the invariants that the data must meet, each with the name of its operator.
    `proofs` has the name of each declared operator, the status of its proof, and whether it is commutative.
    `orders_batch` says that the results depend on the order in which the batch axes are taken.
    """

    name: str
    arrays: tuple[Array, ...]
    stores: tuple[Store, ...]
    conditions: tuple[tuple[str, Node], ...] = ()
    proofs: tuple[tuple[str, str, bool], ...] = ()
    orders_batch: bool = False

    @cached_property
    def digest(self) -> str:
        return digest(self.arrays, self.stores)

    @cached_property
    def channels(self) -> frozenset[str]:
        """The axes whose positions lie side by side in an array that is folded along others."""
        folded = {node.axis for node in walk(store.value for store in self.stores) if isinstance(node, Fold)}
        return frozenset(array.unit for array in self.arrays if array.unit and folded & {*array.axes}) - folded


def axes_of(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset().union(*(node.axes for node in nodes))


def operands(side: str, types: Sequence[str]) -> tuple[Node, ...]:
    return tuple(Operand(side, field, dtype) for field, dtype in enumerate(types))


def const(value: Number, dtype: str) -> Const:
    """A constant of a real dtype. In an integer or flag, infinities become the limits; other integers wrap."""
    if dtypes.kind(dtype) != "int":
        return Const(bool(value) and value != -math.inf if dtype == "bool" else float(value), dtype)
    low, high = dtypes.limits(dtype)
    if isinstance(value, float) and not math.isfinite(value):
        return Const(high if value > 0 else low, dtype)
    return Const((int(value) - low) % (high - low + 1) + low, dtype)


def cast(node: Node, dtype: str) -> Node:
    if node.dtype == dtype:
        return node
    return const(node.value, dtype) if isinstance(node, Const) else Map("cast", (node,), dtype)


def apply(primitive: str, *args: Node | Number) -> Node:
    """A map. Its operands are brought to one dtype, which Python numbers adopt."""
    condition, values = (args[:1], args[1:]) if primitive == "where" else ((), args)
    dtype = reduce(dtypes.promote, (value.dtype for value in values if isinstance(value, Node)))
    nodes = [cast(value, dtype) if isinstance(value, Node) else const(value, dtype) for value in values]
    if condition:
        (flag,) = condition
        assert isinstance(flag, Node)
        if isinstance(flag, Const) or nodes[0] is nodes[1]:
            return nodes[0 if not isinstance(flag, Const) or flag.value else 1]
        return Map("where", (flag, *nodes), dtype)
    return _exactly_simpler(primitive, nodes) or Map(
        primitive, tuple(nodes), "bool" if primitive in PREDICATES else dtype
    )


def _exactly_simpler(primitive: str, args: Sequence[Node]) -> Node | None:
    """Rewrites that hold for every float, so that common spellings are one node."""
    first, last = args[0], args[-1]
    if primitive in ("mul", "div") and is_const(last, 1):
        return first
    if primitive == "mul" and is_const(first, 1):
        return last
    if primitive == "neg" and isinstance(first, Const):
        return const(-first.value, first.dtype)
    if primitive in ("add", "sub") and is_map(last, "neg"):
        return apply("sub" if primitive == "add" else "add", first, last.args[0])
    if primitive == "add" and is_map(first, "neg"):
        return apply("sub", last, first.args[0])
    if primitive in ("and", "or") and first.dtype == "bool":
        for flag, other in ((first, last), (last, first)):
            if isinstance(flag, Const):
                return other if flag.value == (primitive == "and") else flag
    return None


def where(condition: Node, if_true: Node | Number, if_false: Node | Number) -> Node:
    return apply("where", condition, if_true, if_false)


def is_const(node: Node, value: Number) -> bool:
    return isinstance(node, Const) and node.value == value


def is_map(node: Node, *primitives: str) -> bool:
    return isinstance(node, Map) and node.primitive in primitives


def plain_merge(primitive: Literal["add", "mul", "maximum", "minimum", "or"], dtype: str) -> Merge:
    """The merge of one field by a commutative primitive."""
    low, high = dtypes.limits(dtype)
    identity = const({"add": 0, "mul": 1, "maximum": low, "minimum": high, "or": 0}[primitive], dtype)
    result = apply(primitive, Operand("left", 0, dtype), Operand("right", 0, dtype))
    return Merge(primitive, (result,), (identity,), commutative=True)


def total(primitive: Literal["add", "mul", "maximum", "minimum", "or"], value: Node, axes: Iterable[str]) -> Node:
    """Reduces `value` by a primitive over each of `axes` in turn."""
    merge = plain_merge(primitive, value.dtype)
    for axis in axes:
        value = State(Fold(merge, axis, (value,), merge.identity), 0, "final")
    return value


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each node once, after its arguments. A node where `stop` holds is given, but not entered."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not (stop and stop(node)):
                stack.extend((arg, False) for arg in reversed(node.args))


def rewrite(
    roots: Iterable[Node], rule: Callable[[Node], Node], given: Mapping[Node, Node] | None = None
) -> tuple[Node, ...]:
    """Rebuilds the graph from the leaves up, passing each rebuilt node through `rule`; `given` nodes are replaced."""
    roots = list(roots)
    done = dict(given or {})
    for node in walk(roots, done.__contains__):
        if node not in done:
            args = tuple(done[arg] for arg in node.args)
            done[node] = rule(node if args == node.args else node.rebuild(args))
    return tuple(done[root] for root in roots)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    return rewrite(roots, lambda node: node, replacements)


def numpy_scalar(node: Const) -> np.generic:
    """A constant at the reference's precision."""
    scalar: np.generic = np.dtype("float64" if dtypes.kind(node.dtype) == "float" else node.dtype).type(node.value)
    return scalar
