"""Reads a kernel's PTX as a graph of basic blocks, to count instructions on its main path."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter

from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

_BRANCH = re.compile(r"(@!?%\w+\s+)?bra(?:\.uni)?\s+(\S+);")
_VECTOR = re.compile(r"\b(ld|st)\.global\S*\.v([24])\.[bfsu](\d+)")
_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global [^;]*, (8|16);")
_REDO = re.compile(r"bar(?:rier)?(?:\.cta)?\.red\.or")  # All that follows this vote redoes suspect rows.
Edges = set[tuple[int, int]]


def entry(ptx: str, name: str) -> str:
    """The text of one kernel."""
    return ptx.partition(f".entry {name}(")[2].partition(".entry ")[0]


def vector_bytes(text: str, verb: str) -> list[int]:
    """The width of each global vector access; `verb` is "ld" or "st". A copy to shared memory is a load."""
    copies = map(int, _COPY.findall(text)) if verb == "ld" else ()
    return [*copies, *(int(count) * int(bits) // 8 for found, count, bits in _VECTOR.findall(text) if found == verb)]


@dataclass(frozen=True)
class MainPath:
    """The blocks that a kernel can reach before any redo."""

    blocks: dict[int, str]
    edges: Edges

    @classmethod
    def of(cls, text: str) -> "MainPath":
        pieces = re.split(r"\n(?=\$\w+:)", text)
        blocks = [block for piece in pieces for block in _cut_after_branches(piece)]
        labels = {found[1]: at for at, block in enumerate(blocks) if (found := re.match(r"\s*(\$\w+):", block))}
        edges: Edges = set()
        for at, block in enumerate(blocks):
            branch = _BRANCH.search(block)
            if _REDO.search(block):
                continue
            if branch:
                edges.add((at, labels[branch[2]]))
            if (branch[1] if branch else not re.search(r"\bret;", block)) and at + 1 < len(blocks):
                edges.add((at, at + 1))
        reached = set(breadth_first_order(_matrix(edges, len(blocks)), 0, return_predecessors=False).tolist())
        return cls({at: blocks[at] for at in reached}, {edge for edge in edges if edge[0] in reached})

    @property
    def text(self) -> str:
        return "\n".join(self.blocks.values())

    def count(self, weight: Callable[[str], float]) -> float:
        """The most weight in one trip round each innermost loop that has any, or with no such loop in the kernel."""
        inside = sum(loop.count(weight) for loop in self._loops())
        return inside or self._heaviest_path(weight)

    def _loops(self) -> Iterator["MainPath"]:
        """The outermost loops, each without the edges back to its head."""
        _, labels = connected_components(_matrix(self.edges, max(self.blocks) + 1), connection="strong")
        for label in {labels[a] for a, b in self.edges if labels[a] == labels[b]}:
            members = {at for at in self.blocks if labels[at] == label}
            heads = {b for a, b in self.edges if b in members and a not in members}
            edges = {(a, b) for a, b in self.edges if a in members and b in members - heads}
            yield MainPath({at: self.blocks[at] for at in members}, edges)

    def _heaviest_path(self, weight: Callable[[str], float]) -> float:
        """Its loops have no weight, so each counts as one block."""
        _, labels = connected_components(_matrix(self.edges, max(self.blocks) + 1), connection="strong")
        before: dict[int, set[int]] = {labels[at]: set() for at in self.blocks}
        for a, b in self.edges:
            before[labels[b]] |= {labels[a]} - {labels[b]}
        totals = {labels[at]: weight(block) for at, block in self.blocks.items()}
        for label in TopologicalSorter(before).static_order():
            totals[label] += max((totals[earlier] for earlier in before[label]), default=0)
        return max(totals.values())


def _cut_after_branches(text: str) -> list[str]:
    ends = [found.end() for found in _BRANCH.finditer(text)]
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def _matrix(edges: Edges, size: int) -> coo_array:
    return coo_array(([1] * len(edges), ([a for a, _ in edges], [b for _, b in edges])), shape=(size, size)).tocsr()
