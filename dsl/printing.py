"""Prints IR as the formulas that a user would write."""

from collections import Counter
from collections.abc import Mapping, Sequence

from scanfold.dsl.ir import Const, Index, Input, Map, Merge, Node, Operand, Size, State, is_map, walk

_ATOM = 9
_INFIX = {
    **{"lt": ("<", 0), "le": ("<=", 0), "eq": ("==", 0), "ne": ("!=", 0), "or": ("|", 1), "and": ("&", 2)},
    **{"add": ("+", 3), "sub": ("-", 3), "gap": ("-", 3), "mul": ("*", 4), "div": ("/", 4)},
}
_PREFIX = {"neg": "-", "not": "~"}
_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}
_LONGEST_REPEAT = 24  # A longer formula that is used twice gets a name.


def formulas(assignments: Sequence[tuple[str, Node]], names: Mapping[Node, str]) -> list[str]:
    """Lines of `name = formula`. A later formula uses the earlier names, and `names` for those nodes."""
    texts = {node: (name, _ATOM) for node, name in names.items()}
    nodes = walk((node for _, node in assignments), texts.__contains__)
    uses = Counter(arg for node in nodes if node not in texts for arg in node.args)
    lines: list[str] = []
    temporaries = 0
    for name, root in assignments:
        for node in list(walk([root], texts.__contains__)):
            if node not in texts:
                text, _ = texts[node] = _spell(node, texts)
                if uses[node] > 1 and len(text) > _LONGEST_REPEAT and node is not root and node.dtype != "state":
                    temporaries += 1
                    lines.append(f"t{temporaries} = {text}")
                    texts[node] = f"t{temporaries}", _ATOM
        lines.append(f"{name} = {texts[root][0]}")
        if texts[root][1] < _ATOM or isinstance(root, Map):
            texts[root] = name, _ATOM
    return lines


def merge_formulas(merge: Merge, fields: Sequence[str]) -> list[str]:
    """A merge, with 1 after the names of the earlier state's fields and 2 after those of the later."""
    sides = ((merge.left, "1"), (merge.right, "2"))
    names = {
        node: f"{field}_{mark}" if field[-1].isdigit() else field + mark
        for state, mark in sides
        for node, field in zip(state, fields, strict=True)
    }
    return formulas(list(zip(fields, merge.results, strict=True)), names)


def _spell(node: Node, texts: Mapping[Node, tuple[str, int]]) -> tuple[str, int]:
    """A node's text and how tightly it binds, given those of its arguments."""

    def argument(at: int, tighter_than: int = -1) -> str:
        text, binding = texts[node.args[at]]
        return text if binding > tighter_than else f"({text})"

    match node:
        case Const(value):
            return f"{value:.9g}" if isinstance(value, float) else str(value), _ATOM
        case Input(array, part):
            return f"{part}({array.name})" if part else array.name, _ATOM
        case Index(axis) | Size(axis):
            return f"{type(node).__name__.lower()}({axis})", _ATOM
        case Operand(side, field):
            return f"{side}[{field}]", _ATOM
        case Map("cast"):
            return texts[node.args[0]]
        case Map(primitive) if primitive in _INFIX:
            symbol, binding = _INFIX[primitive]
            return f"{argument(0, binding - (binding > 0))} {symbol} {argument(1, binding)}", binding
        case Map(primitive) if primitive in _PREFIX:
            return f"{_PREFIX[primitive]}{argument(0, 4)}", 5
        case Map(primitive):
            return f"{primitive}({', '.join(argument(at) for at in range(len(node.args)))})", _ATOM
        case State(fold, field, view):
            elements, several = ", ".join(texts[element][0] for element in fold.elements), len(fold.elements) > 1
            result = fold.merge.results[0]
            plain = isinstance(result, Map) and is_map(result, *_REDUCTIONS) and not several and view == "final"
            method = f"{fold.merge.name}.{'reduce' if view == 'final' else 'scan'}"
            name = _REDUCTIONS[result.primitive] if plain and isinstance(result, Map) else method
            call = f"{name}(({elements}), over={fold.axis})[{field}]"
            return call if several else f"{name}({elements}, over={fold.axis})", _ATOM
    return "", _ATOM  # A fold, which only its states show.
