"""Merges the states of the threads along one axis: by shuffles in a warp, through shared memory in a block, and
through the blocks' shared memory in a cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.expressions import State
from scanfold.codegen.lanes import LaneFunction, Merger, reduce_lanes, scan_lanes, shift_lanes, take_state
from scanfold.dsl import dtypes
from scanfold.schedules.cuda_tilings import WARP, Spread

_FEW = 4  # Up to this many states are merged one by one, by each thread.


def select_state(condition: Value, if_true: State, if_false: State) -> State:
    select = condition.builder.select
    return {slot: select(condition, if_true[slot], value).held("chosen") for slot, value in if_false.items()}


@dataclass(frozen=True)
class WarpLanes:
    """`width` lanes of a warp, `stride` apart."""

    block: Block
    width: int
    stride: int

    @property
    def index(self) -> Value:
        return self.block.digit(self.stride, self.width)

    def take(self, value: Value, source: LaneFunction) -> Value:
        if self.width == 1 or value.known is not None:
            return value
        builder, distance = self.block.builder, source(0)
        if isinstance(distance, int) and all(source(lane) == lane ^ distance for lane in range(self.width)):
            function, lane = "__shfl_xor_sync", builder.int(distance * self.stride)
        else:
            function, lane = "__shfl_sync", builder.int(source(self.index)) * self.stride
            if self.width < WARP:
                lane = lane + (self.block.lane & (WARP - 1 ^ (self.width - 1) * self.stride))
        moved = value if dtypes.itemsize(value.dtype) >= 4 else value.to("int32")
        everyone = builder.verbatim("0xffffffffu", "uint32")
        return builder.call(function, moved.dtype, everyone, moved, lane).to(value.dtype).held("shuffled")

    def choose(self, test: LaneFunction, if_set: Value, if_zero: Value) -> Value:
        if self.width == 1:
            return if_set if test(0) else if_zero
        return self.block.builder.select(test(self.index).equals(0), if_zero, if_set).held("chosen")


class Team:
    """The threads of a spread, in each of the `blocks` of a cluster, of which this one is number `rank`."""

    def __init__(self, block: Block, spread: Spread, blocks: int = 1, rank: Value | None = None) -> None:
        self.block, self.spread, self.blocks, self.rank = block, spread, blocks, rank
        self.lanes = WarpLanes(block, spread.lanes, spread.stride)

    @property
    def member(self) -> Value:
        return self.block.digit(self.spread.stride, self.spread.threads)

    @property
    def warp(self) -> Value:
        return self.block.digit(self.spread.stride * self.spread.lanes, self.spread.warps)

    @property
    def teams(self) -> int:
        """How many such teams a block has."""
        return self.block.threads // self.spread.threads

    @property
    def number(self) -> Value:
        """Which of them this is."""
        digit, stride = self.block.digit, self.spread.stride
        return digit(1, stride) + digit(stride * self.spread.threads, self.teams // stride) * stride

    def reduce(self, merge: Merger, state: State, symmetric: bool = False) -> State:
        """All the threads' states in order, with the same bits in each. A `symmetric` merge gives that by itself."""
        return self.across_warps(merge, _reduced(self.lanes, merge, state, symmetric), symmetric=symmetric)[1]

    def across_warps(
        self, merge: Merger, total: State, identity: State | None = None, reverse: bool = False, symmetric: bool = False
    ) -> tuple[State | None, State]:
        """Given each warp's total: that of the warps before it, if an `identity` is given, and that of all."""
        block, earlier = self.block, None
        if self.spread.warps > 1:
            if block.builder.depth:
                block.barrier()  # The last time round, others may still be reading.
            read = self._reader(self._shelve(total, self.spread.warps, self.warp, self.spread.lanes), total)
            earlier, total = self._gather(merge, read, self.spread.warps, self.warp, identity, reverse, symmetric)
        if self.blocks > 1:
            assert self.rank is not None
            read = self._reader(self._collect(total), total)
            before, total = self._gather(merge, read, self.blocks, self.rank, identity, reverse, symmetric)
            earlier = merge(before, earlier) if before and earlier else before
        return earlier, total

    def _reader(self, shelves: Mapping[int, Value], like: State) -> Callable[[Value], State]:
        """Waits until the shelves are filled. The result reads one copy of the state."""
        block = self.block
        block.barrier()

        def read(copy: Value) -> State:
            at = copy * self.teams + self.number
            return {slot: block.load(shelf, at, like[slot].dtype).held("shelved") for slot, shelf in shelves.items()}

        return read

    def _collect(self, total: State) -> dict[int, Value]:
        """Copies the total of each of the cluster's blocks to shelves of this one.

        A load that is on its way when its block has exited is a fault. These stores show that the loads have landed.
        """
        block, builder = self.block, self.block.builder
        posts = self._shelve(total, 1, builder.int(0), self.spread.threads)
        shelves = {slot: block.shared(value.dtype, self.blocks * self.teams) for slot, value in total.items()}
        builder.do("sf_cluster_share")
        for first in range(0, self.blocks, self.spread.threads):
            rank = (self.member + first).held("other")
            with builder.when(rank < self.blocks):
                loads = {
                    s: builder.call("sf_load_from_block", total[s].dtype, posts[s], self.number, rank) for s in posts
                }
                for slot, value in [(slot, load.held("of_block")) for slot, load in loads.items()]:
                    block.store(shelves[slot], rank * self.teams + self.number, value)
        return shelves

    def _shelve(self, state: State, copies: int, copy: Value, sharers: int) -> dict[int, Value]:
        shelves = {slot: self.block.shared(value.dtype, copies * self.teams) for slot, value in state.items()}
        with self.block.builder.when(self.block.is_first_of((sharers - 1) * self.spread.stride)):
            for slot, value in state.items():
                self.block.store(shelves[slot], copy * self.teams + self.number, value)
        return shelves

    def _gather(
        self,
        merge: Merger,
        read: Callable[[Value], State],
        count: int,
        own: Value,
        identity: State | None,
        reverse: bool,
        symmetric: bool,
    ) -> tuple[State | None, State]:
        """Of `count` states: the merge of those before number `own`, and of all."""
        builder, mirror = self.block.builder, count - 1 if reverse else 0
        own = own ^ mirror if reverse else own
        if _FEW < count <= self.lanes.width:
            lanes = WarpLanes(self.block, count, self.lanes.stride)
            state = read(lanes.index ^ mirror if reverse else lanes.index)
            if identity is None:
                return None, _reduced(lanes, merge, state, symmetric)
            state = scan_lanes(lanes, merge, state)
            before = take_state(lanes, shift_lanes(lanes, state, identity), lambda _: own)
            return before, take_state(lanes, state, lambda _: count - 1)
        earlier, total = identity, read(builder.int(mirror))
        for at in range(1, count):
            earlier = earlier and select_state(own.equals(at), total, earlier)
            total = merge(total, read(builder.int(at ^ mirror)))
        return earlier, total


def _reduced(lanes: WarpLanes, merge: Merger, state: State, symmetric: bool) -> State:
    state = reduce_lanes(lanes, merge, state)
    return state if symmetric else take_state(lanes, state, lambda _: 0)
