"""Passes a scan's state from tile to tile within one kernel, in an order that timing cannot change.

Tiles are the leaves of a fixed tree. Each posts its own total, and the last leaf of a subtree posts that subtree's.
What comes before a tile is then its earlier siblings at each level. No tile waits for another's prefix, so waits do
not form a chain. Blocks take their tiles by ticket, so each waits only for blocks that have started.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from scanfold.codegen import launching
from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.cuda.memory import element, set_element
from scanfold.codegen.cuda.teams import Team
from scanfold.codegen.cuda.tiles import Slots
from scanfold.codegen.expressions import State
from scanfold.codegen.launching import Extent
from scanfold.dsl import dtypes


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

    def __call__(self, slots: Slots, total: State) -> State:
        """Posts the tile's total, and gives that of all tiles before it."""
        builder, last = self.team.block.builder, (1 << self.radix_bits) - 1
        builder.comment("Look back at the earlier tiles.")
        board = _Board(self, total)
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
        identity = slots.widened(slots.identity())
        own = {slot: builder.variable(value, "siblings") for slot, value in identity.items()}
        with builder.loop(builder.int(each), "turn") as turn:
            place = (team.member * each + turn).held("place")
            level, child = (self.levels - 1 - (place >> self.radix_bits)).held("depth"), place & radix - 1
            ancestor = (self.tile >> level.max(0) * self.radix_bits).held("ancestor")
            with builder.when((level >= 0) & (level <= highest) & (child < (ancestor & radix - 1))):
                state = board.wait(level, (ancestor & -radix) + child)
                state = slots.merge({slot: own[slot].get() for slot in own}, state) if each > 1 else state
                for slot, variable in own.items():
                    variable.set(state[slot])
        return team.reduce(slots.merge, {slot: variable.value for slot, variable in own.items()})


class _Board:
    """The totals of the tree's nodes in global memory, as messages of one word."""

    def __init__(self, chain: Chain, like: State) -> None:
        self.chain, self.block, team = chain, chain.team.block, chain.team
        self.types = {slot: value.dtype for slot, value in like.items()}
        # The longest first, so that each is aligned among the words.
        order = sorted(like, key=lambda slot: -dtypes.itemsize(self._carrier(slot)))
        sizes = [dtypes.itemsize(self._carrier(slot)) for slot in order]
        self.indices = {slot: end // size - 1 for slot, size, end in zip(order, sizes, accumulate(sizes), strict=True)}
        self.words, radix = sum(sizes) // 4, 1 << chain.radix_bits
        nodes = launching.parts(launching.product([chain.tiles, radix + 2]), radix)
        count = launching.product([chain.chains, nodes, self.words, team.teams])
        self.messages = self.block.scratch("totals", "uint64", count, zeroed=True)
        self.first = (self.block.count("count_nodes", nodes) * chain.number).held("first_node")

    def _carrier(self, slot: int) -> str:
        return self.types[slot] if dtypes.itemsize(self.types[slot]) >= 4 else "int32"

    def _addresses(self, level: Value, node: Value) -> list[Value]:
        """The leaves come first. After them, a node's place is an odd number doubled once for each level above 1."""
        team, leaves = self.chain.team, self.block.count("count_tiles", self.chain.tiles)
        above = leaves + ((2 * node + 1).to("int64") << (level - 1).max(0))
        place = self.first + self.block.builder.select(level.equals(0), node, above)
        start = (place * (self.words * team.teams) + team.number).held("message")
        return [start + word * team.teams for word in range(self.words)]

    def post(self, level: Value, node: Value, state: State) -> None:
        builder = self.block.builder
        with builder.when(self.block.is_first_of(self.chain.team.spread.bits)):
            words = builder.registers("uint32", self.words, "posted")
            for slot, index in self.indices.items():
                set_element(words, index, state[slot].to(self._carrier(slot)))
            for word, address in enumerate(self._addresses(level, node)):
                builder.do("sf_post", self.messages, address, words[word])

    def wait(self, level: Value, node: Value) -> State:
        builder = self.block.builder
        words, addresses = builder.registers("uint32", self.words, "polled"), self._addresses(level, node)
        ready = builder.variable(builder.flag(False), "ready")
        with builder.repeat_while(~ready.value):
            polls = (
                builder.call("sf_poll", "bool", words.pointer, builder.int(word), self.messages, address).held("posted")
                for word, address in enumerate(addresses)
            )
            ready.set(reduce(Value.__and__, polls))
            with builder.when(~ready.value):
                builder.do("__nanosleep", builder.int(20))
        return {
            s: element(words, self.indices[s], self._carrier(s)).to(t).held("sibling") for s, t in self.types.items()
        }
