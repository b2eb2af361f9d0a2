"""Saves a scan's carry at the start of each round, for a pass in the other direction to replay the round from."""

from scanfold.codegen import launching
from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.folds import Running
from scanfold.codegen.cuda.grids import Grid
from scanfold.codegen.cuda.teams import Team
from scanfold.codegen.expressions import State

_AHEAD = 2  # Rounds.
_SECTOR_SLOTS = 4  # A prefetch brings 32 bytes, so one for so many slots misses none.


class Checkpoints:
    """One scratch array for each dtype, by block, round, slot and thread, so that a warp's accesses are coalesced."""

    def __init__(self, grid: Grid, run: Running) -> None:
        self.run, self.block, layout = run, grid.block, run.slots.tile.layout
        axes = run.fold.axes - {run.fold.axis}
        self.owner, self.owners, seen = self.block.builder.int(0), 1, 0
        for spread in sorted(layout.spreads, key=lambda spread: (spread.stride, -spread.threads)):
            if spread.axis in axes and spread.bits & ~seen:
                self.owner = self.owner + Team(self.block, spread).member * self.owners
                self.owners, seen = self.owners * spread.threads, seen | spread.bits
        self.writes = self.block.is_first_of(~seen)
        rounds = launching.parts(grid.longest, run.team.spread.extent)
        self.rounds = self.block.count("count_rounds", rounds)
        self.first = (self.rounds * grid.number).held("first_checkpoint")
        self.types = {slot: value.dtype for slot, value in run.slots.narrowed(run.first_carry()).items()}
        self.alike = {dtype: [s for s in self.types if self.types[s] == dtype] for dtype in self.types.values()}
        self.pointers = {
            dtype: self.block.scratch(
                "checkpoints", dtype, launching.product([grid.blocks, rounds, len(slots), self.owners])
            )
            for dtype, slots in self.alike.items()
        }

    def _address(self, slot: int, number: Value) -> tuple[Value, Value]:
        alike = self.alike[self.types[slot]]
        start = (self.first + number) * (len(alike) * self.owners) + self.owner
        return self.pointers[self.types[slot]], start + alike.index(slot) * self.owners

    def save(self, number: Value, carry: State) -> None:
        for slot, value in self.run.slots.narrowed(carry).items():
            self.block.store(*self._address(slot, number), value, self.writes)

    def load(self, number: Value, reverse: bool) -> State:
        """A round can do nothing without its checkpoint, so the cache is asked for one that is wanted soon."""
        soon = (number + (-_AHEAD if reverse else _AHEAD)).held("soon")
        for dtype, slots in self.alike.items():
            start, step = (self.first + soon) * (len(slots) * self.owners), min(len(slots), _SECTOR_SLOTS)
            for at in range(0, len(slots) - step + 1, step):
                offset = start + (self.owner * step + at * self.owners)
                self.block.builder.do("sf_prefetch", self.pointers[dtype], offset, (soon >= 0) & (soon < self.rounds))
        loads = {slot: self.block.load(*self._address(slot, number), dtype) for slot, dtype in self.types.items()}
        return self.run.working({slot: value.held("checkpoint") for slot, value in loads.items()})
