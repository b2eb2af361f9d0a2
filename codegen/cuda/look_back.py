"""Passes a scan's state from tile to tile within one kernel, in an order that timing cannot change.

Tiles are the leaves of a fixed tree. Each posts its own total, and the last leaf of a subtree posts that subtree's.
What comes before a tile is then its earlier siblings at each level. No tile waits for another's prefix, so waits do
not form a chain. Blocks take their tiles by ticket, so each waits only for blocks that have started.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from scanfold.codegen import launching
from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.cuda.source import C_TYPES
from scanfold.codegen.cuda.teams import Team, select_state
from scanfold.codegen.cuda.tiles import Slots
from scanfold.codegen.expressions import State
from scanfold.codegen.launching import Extent
from scanfold.dsl import dtypes

_POLLED_AT_ONCE = 12  # Messages of a thread.
_NAP = 100  # Nanoseconds between polls.


def take_ticket(block: Block) -> Value:
    """The block's number in the order of starting."""
    builder, shelf = block.builder, block.shared("uint32", 1)
    counter = block.scratch("tickets", "uint32", 1, zeroed=True)
    with builder.when(block.thread.equals(0)):
        block.store(shelf, builder.int(0), builder.call("atomicAdd", "uint32", counter, builder.const(1, "uint32")))
    block.barrier()
    return block.load(shelf, builder.int(0), "uint32").to("int32").held("ticket")


@dataclass(frozen=True)
class Chain:
    """This block has tile number `tile` of `tiles`, in chain number `number` of `chains`."""

    team: Team
    tile: Value
    tiles: Extent
    number: Value
    chains: Extent
    levels: int
    radix_bits: int
    _boards: dict[Slots, "_Board"] = field(default_factory=dict)  # The code of whole and of ragged tiles shares them.

    def __call__(self, slots: Slots, total: State) -> State:
        """Posts the tile's total, and gives that of all tiles before it."""
        builder, last = self.team.block.builder, (1 << self.radix_bits) - 1
        builder.comment("Look back at the earlier tiles.")
        board = self._boards[slots] = self._boards.get(slots) or _Board(self, total)
        board.post(builder.int(0), self.tile, total)
        closes = builder.variable(builder.int(0), "subtrees_closed")
        with builder.repeat_while(((self.tile.to("int64") >> closes.value * self.radix_bits) & last).equals(last)):
            closes.set(closes.value + 1)
        earlier = {slot: builder.variable(value, "earlier") for slot, value in total.items()}
        with builder.loop(closes.value + 1, "level") as level:
            closing = (level < closes.value).held("closing")
            found = self._siblings(slots, board, builder.select(closing, level, self.levels))
            for slot, variable in earlier.items():
                variable.set(found[slot])
            with builder.when(closing):
                board.post(level + 1, self.tile >> (level + 1) * self.radix_bits, slots.merge(found, total))
        return {slot: variable.value for slot, variable in earlier.items()}

    def _siblings(self, slots: Slots, board: "_Board", highest: Value) -> State:
        """The earlier siblings up to a level, merged. Each thread waits for a few, and the highest come first."""
        builder, team, radix = self.team.block.builder, self.team, 1 << self.radix_bits
        each = -(-self.levels * radix // team.spread.threads)
        turns = -(-each // max(1, _POLLED_AT_ONCE // board.count))
        at_once, identity = -(-each // turns), slots.widened(slots.identity())
        own = {slot: builder.variable(value, "siblings") for slot, value in identity.items()}
        with builder.loop(builder.int(turns), "turn") as turn:
            nodes = []
            for number in range(at_once):
                place = ((team.member * turns + turn) * at_once + number).held("place")
                level, child = (self.levels - 1 - (place >> self.radix_bits)).held("depth"), place & radix - 1
                ancestor = (self.tile >> level.max(0) * self.radix_bits).held("ancestor")
                wanted = (level >= 0) & (level <= highest) & (child < (ancestor & radix - 1))
                nodes.append((level, (ancestor & -radix) + child, wanted.held("wanted")))
            states = board.wait(nodes, identity)
            state = reduce(slots.merge, [{slot: own[slot].get() for slot in own}] * (turns > 1) + states)
            for slot, variable in own.items():
                variable.set(state[slot])
        return team.reduce(slots.merge, {slot: variable.value for slot, variable in own.items()})


class _Board:
    """The totals of the tree's nodes in global memory. Each is `count` messages; a 64-bit integer takes two."""

    def __init__(self, chain: Chain, like: State) -> None:
        self.chain, self.block = chain, chain.team.block
        self.types = {slot: value.dtype for slot, value in like.items()}
        self.count, radix = sum(len(_carriers(dtype)) for dtype in self.types.values()), 1 << chain.radix_bits
        self.nodes = launching.parts(launching.product([chain.tiles, radix + 2]), radix)
        size = launching.product([chain.chains, self.nodes, self.count, chain.team.teams])
        self.messages = self.block.scratch("totals", "uint64", size, zeroed=True)

    def _addresses(self, level: Value, node: Value) -> list[Value]:
        """The leaves come first. After them, a node's place is an odd number doubled once for each level above 1."""
        team, leaves = self.chain.team, self.block.count("count_tiles", self.chain.tiles)
        first = self.block.count("count_nodes", self.nodes) * self.chain.number
        above = leaves + ((2 * node + 1).to("int64") << (level - 1).max(0))
        place = first + self.block.builder.select(level.equals(0), node, above)
        start = place * (self.count * team.teams) + team.number
        start = self.block.builder.call("sf_afresh", "int64", start).held("message")
        return [start + number * team.teams for number in range(self.count)]

    def post(self, level: Value, node: Value, state: State) -> None:
        builder = self.block.builder
        with builder.when(self.block.is_first_of(self.chain.team.spread.bits)):
            pieces = (piece for slot in self.types for piece in _pieces(state[slot]))
            for address, piece in zip(self._addresses(level, node), pieces, strict=True):
                message = builder.call(f"sf_message<{C_TYPES[piece.dtype]}>", "uint64", piece)
                builder.do("sf_post", self.messages, address, message)

    def wait(self, nodes: Sequence[tuple[Value, Value, Value]], identity: State) -> list[State]:
        """Takes the level and number of some nodes, and whether each is wanted. Their loads overlap."""
        builder = self.block.builder
        places = [(address, wanted) for level, node, wanted in nodes for address in self._addresses(level, node)]
        polled = [builder.variable((~wanted).to("uint64"), "polled") for _, wanted in places]
        missing = reduce(or_, (message.value.equals(0) for message in polled))
        waiting = builder.variable(builder.flag(True), "waiting")
        with builder.repeat_while(waiting.value):
            for message, (address, _) in zip(polled, places, strict=True):
                message.set(builder.call("sf_poll", "uint64", self.messages, address, message.value))
            # The warp stays together, or the shuffles that follow would take a slow path.
            waiting.set(builder.call("__any_sync", "int32", builder.verbatim("0xffffffffu", "uint32"), missing))
            with builder.when(waiting.value):
                builder.do("__nanosleep", builder.int(_NAP))
        messages = (message.value for message in polled)
        return [
            select_state(wanted, {slot: _joined(messages, dtype) for slot, dtype in self.types.items()}, identity)
            for _, _, wanted in nodes
        ]


def _carriers(dtype: str) -> tuple[str, ...]:
    """The types of the messages that carry a value."""
    return (dtype,) if dtypes.kind(dtype) == "float" else ("uint32",) * -(-dtypes.itemsize(dtype) // 4)


def _pieces(value: Value) -> list[Value]:
    return [(value >> 32 if at else value).to(dtype) for at, dtype in enumerate(_carriers(value.dtype))]


def _joined(messages: Iterator[Value], dtype: str) -> Value:
    """Takes as many messages as the value has."""
    pairs = zip(_carriers(dtype), messages, strict=False)
    low, *high = (message.builder.call(f"sf_content<{C_TYPES[kind]}>", kind, message) for kind, message in pairs)
    return (high[0].to("uint64") << 32 | low.to("uint64") if high else low).to(dtype)
