"""Roughly the machine instructions that each primitive takes on a GPU."""

from dataclasses import dataclass

from scanfold.dsl.ir import Const, Map, Node, State, is_map


@dataclass(slots=True)
class Work:
    """Instructions in all, and those among them for the special-function, the float64 and the load-store units.

    The last counts the cycles of that unit for a warp: a shuffle is one, and an access one for each 128 bytes.
    """

    issued: float = 0
    special: float = 0
    doubles: float = 0
    moves: float = 0

    def __add__(self, other: "Work") -> "Work":
        issued, special = self.issued + other.issued, self.special + other.special
        return Work(issued, special, self.doubles + other.doubles, self.moves + other.moves)

    def __mul__(self, times: float) -> "Work":
        return Work(self.issued * times, self.special * times, self.doubles * times, self.moves * times)


PLAIN, SHUFFLE, CONVERSION = Work(1), Work(1, moves=1), Work(1, 1)
_FLOAT32 = {
    **{"neg": Work(), "abs": Work(), "gap": Work(3), "div": Work(2), "exp": Work(3, 1), "exp2": Work(4, 1)},
    **{"sigmoid": Work(4, 2), "softplus": Work(13, 1), "sqrt": Work(8, 1), "rsqrt": Work(4, 1), "tanh": Work(16, 2)},
    **{"log": Work(22), "log1p": Work(28), "expm1": Work(22, 1), "sin": Work(30, 1), "cos": Work(30, 1)},
    **dict.fromkeys(("pow", "atan2", "mod", "floordiv", "gcd"), Work(60, 2)),
}


def is_rough_log(node: Node) -> bool:
    """Whether it is the log of a running sum of exps. The hardware's log is then as close as its argument."""
    if not (is_map(node, "log") and node.dtype == "float32" and isinstance(state := node.args[0], State)):
        return False
    adds = state.view != "final" and is_map(state.fold.merge.results[state.field], "add")
    return adds and all(map(_is_exp, state.fold.elements))


def _is_exp(node: Node) -> bool:
    """Or a choice between one and a constant."""
    choices = [arg for arg in node.args[1:] if not isinstance(arg, Const)] if is_map(node, "where") else [node]
    return bool(choices) and all(is_map(choice, "exp", "flushed_exp2") for choice in choices)


def instructions(node: Node, wide: bool = False) -> Work:
    """With `wide`, a float32 map is computed in float64."""
    if not isinstance(node, Map) or (is_map(node, "add") and any(is_map(arg, "mul") for arg in node.args)):
        return Work()  # A sum is fused with its product.
    if is_map(node, "cast"):
        return CONVERSION
    work = Work(5, 1) if is_rough_log(node) else _FLOAT32.get(node.primitive, PLAIN)
    if node.dtype == "float64" or (wide and node.dtype == "float32"):
        count = 20 + work.issued if work.special or work.issued > 3 or is_map(node, "div") else work.issued
        return Work(2) if is_map(node, "where") else Work(count, doubles=count)
    return work * (2 if node.dtype == "int64" else 1)
