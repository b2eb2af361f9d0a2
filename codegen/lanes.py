"""The scan and the reduction across lanes, for a warp and a vector register alike."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from scanfold.codegen.builder import Value
from scanfold.codegen.expressions import State

Merger = Callable[[State, State], State]
# A function of the lane's number, written with + - & | ^ alone: a vector gives it ints, and a warp a `Value`.
LaneFunction = Callable[[Any], Any]


class Lanes(Protocol):
    @property
    def width(self) -> int:
        """A power of two."""

    def take(self, value: Value, source: LaneFunction) -> Value:
        """Each lane gets the value of the lane `source(lane)`."""

    def choose(self, test: LaneFunction, if_set: Value, if_zero: Value) -> Value:
        """Each lane selects by whether `test(lane)` is not 0."""


def doublings(width: int) -> Iterator[int]:
    return (1 << step for step in range(width.bit_length() - 1))


def take_state(lanes: Lanes, state: State, source: LaneFunction) -> State:
    return {field: lanes.take(value, source) for field, value in state.items()}


def scan_lanes(lanes: Lanes, merge: Merger, state: State, reverse: bool = False) -> State:
    """Inclusive scan. At each step, the later half of each run of lanes takes in the total of the earlier half."""
    mirror = lanes.width - 1 if reverse else 0

    def step(state: State, half: int) -> State:
        earlier = take_state(lanes, state, lambda lane: (((lane ^ mirror) & -2 * half) + half - 1) ^ mirror)
        merged = merge(earlier, state)
        return {f: lanes.choose(lambda lane: (lane ^ mirror) & half, merged[f], state[f]) for f in state}

    for half in doublings(lanes.width):
        state = step(state, half)
    return state


def shift_lanes(lanes: Lanes, state: State, first: State, reverse: bool = False) -> State:
    """Each lane gets the state of the lane before it, and the first gets `first`."""
    last = lanes.width - 1
    moved = take_state(lanes, state, lambda lane: (lane + (1 if reverse else last)) & last)
    return {f: lanes.choose(lambda lane: lane ^ (last if reverse else 0), moved[f], first[f]) for f in state}


def reduce_lanes(lanes: Lanes, merge: Merger, state: State) -> State:
    """The state of all lanes in order, in the first lane, and in reverse order in the last.

    For a commutative merge every lane has it, though their roundings may differ.
    """

    def step(state: State, distance: int) -> State:
        return merge(state, take_state(lanes, state, lambda lane: lane ^ distance))

    for distance in doublings(lanes.width):
        state = step(state, distance)
    return state
