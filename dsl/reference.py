"""What a program means: NumPy in float64, with every fold as a plain sequential loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Const, Fold, Index, Input, Map, Node, Size, State, is_map, numpy_scalar, walk
from scanfold.dsl.primitives import PRIMITIVES

Data = NDArray[Any]


def reference_dtype(dtype: str) -> str:
    return {"float": "float64", "complex": "complex128"}.get(dtypes.kind(dtype), dtype)


def _meaning(node: Map) -> Callable[..., Any]:
    if node.primitive == "cast":
        return lambda value: np.asarray(value).astype(reference_dtype(node.dtype))
    return PRIMITIVES[node.primitive].meaning


def _is_passed(node: Node) -> bool:
    return is_map(node, "cast") and isinstance(node.args[0], Input) and node.args[0].array.role == "scalar"


def function_of(roots: Sequence[Node], variables: Sequence[Node]) -> Callable[..., list[Any]]:
    """Elementwise `roots` as a NumPy function of `variables`."""
    order = [node for node in walk(roots, set(variables).__contains__) if node not in variables]
    constants: dict[Node, Any] = {node: numpy_scalar(node) for node in order if isinstance(node, Const)}
    steps = [(node, _meaning(node), node.args) for node in order if isinstance(node, Map)]

    def function(*arguments: Any) -> list[Any]:
        values = constants | dict(zip(variables, arguments, strict=True))
        with np.errstate(all="ignore"):
            for node, meaning, args in steps:
                values[node] = meaning(*[values[arg] for arg in args])
        return [values[root] for root in roots]

    return function


class Reference:
    """Evaluates nodes on data. Each value has one dimension for each of `sizes`, of length 1 where it is absent."""

    def __init__(self, sizes: Mapping[str, int], data: Mapping[str, Data]) -> None:
        """`data` holds each input array by name, with the dimensions of `Array.axes`."""
        self._sizes, self._data = dict(sizes), data
        self._axes = list(sizes)
        self._values: dict[Node, Any] = {}

    def __call__(self, node: Node, axes: Sequence[str]) -> Data:
        """The value of `node`, broadcast to exactly `axes`."""
        with np.errstate(all="ignore"):
            for needed in walk([node], self._values.__contains__):
                if needed not in self._values:
                    self._values[needed] = self._evaluate(needed)
        present = [axis for axis in self._axes if axis in axes]
        spread = np.broadcast_to(self._values[node], self._shape(frozenset(axes)))
        return spread.reshape([self._sizes[axis] for axis in present]).transpose([present.index(a) for a in axes])

    def _shape(self, axes: frozenset[str]) -> list[int]:
        return [size if axis in axes else 1 for axis, size in self._sizes.items()]

    def _evaluate(self, node: Node) -> Any:
        match node:
            case Const():
                return numpy_scalar(node)
            case Size(axis):
                return np.int64(self._sizes[axis])
            case Index(axis):
                return np.arange(self._sizes[axis]).reshape(self._shape(node.axes))
            case Input(array, part):
                data = np.asarray(self._data[array.name]).astype(reference_dtype(array.dtype))
                order = sorted(range(len(array.axes)), key=lambda at: self._axes.index(array.axes[at]))
                return (getattr(data, part) if part else data).transpose(order).reshape(self._shape(node.axes))
            case Map("lt" | "le" | "eq" | "ne", (Input(), _) | (_, Input())) if node.args[0].dtype == "float32":
                # A number that is passed is compared with data as the data would hold it.
                sides = (np.float32(self._values[arg]) if _is_passed(arg) else self._values[arg] for arg in node.args)
                return _meaning(node)(*sides)
            case Map():
                return _meaning(node)(*[self._values[arg] for arg in node.args])
            case Fold():
                return self._sweep(node)
            case State(fold, field, view):
                history = self._values[fold][field]
                chosen = {"before": history[:-1], "after": history[1:], "final": history[-1:]}[view]
                return np.moveaxis(chosen[::-1] if fold.reverse else chosen, 0, self._axes.index(fold.axis))
        raise AssertionError(node)

    def _sweep(self, fold: Fold) -> list[Data]:
        """For each field, the initial state and the state after each element, along a leading dimension."""
        merge, position, length = fold.merge, self._axes.index(fold.axis), self._sizes[fold.axis]

        def along(node: Node, axes: frozenset[str]) -> Data:
            return np.moveaxis(np.broadcast_to(self._values[node], self._shape(axes)), position, 0)

        elements = [along(node, node.axes | {fold.axis})[:: -1 if fold.reverse else 1] for node in fold.elements]
        history = []
        for field, initial in enumerate(fold.initial):
            start = along(initial, fold.field_axes(field) - {fold.axis})
            history.append(np.empty((length + 1, *start.shape[1:]), reference_dtype(initial.dtype)))
            history[field][:1] = start
        first = merge.results[0]
        if len(history) == 1 and isinstance(first, Map) and first.args == (*merge.left, *merge.right):
            meaning = _meaning(first)
            if isinstance(meaning, np.ufunc):  # The same loop, run by NumPy.
                history[0][1:] = elements[0]
                return [meaning.accumulate(history[0], dtype=history[0].dtype)]
        step = function_of(merge.results, (*merge.left, *merge.right))
        for at in range(length):
            state = step(*[field[at] for field in history], *[field[at] for field in elements])
            for field_history, value in zip(history, state, strict=True):
                field_history[at + 1] = value
        return history
