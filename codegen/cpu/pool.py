"""The thread pool's native half.

TVM's own pool pins the calling thread, spins against torch's, and hangs after a fork. Here threads claim ranges of
units under a lock, so the caller never waits for a worker that has not started, and an idle worker sleeps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.artifacts import Frame, Pool, Row
from scanfold.codegen.cpu.machine import Machine, assemble
from scanfold.schedules.cpu_tiling import CACHE_LINE
from scanfold.schedules.targets import Target

_POLLS = 400  # How often a thread yields before it sleeps: about 0.1 ms, which is twice the cost of waking it.


def build(target: Target) -> bytes:
    return assemble([_run(target), _serve(target)], target)[0]


class _Thread:
    """Code that runs on one thread of the pool."""

    def __init__(self, machine: Machine, address: Value) -> None:
        self.machine, self.address = machine, address
        self.state = machine.memory(address, "int64", "pool")

    def pthread(self, name: str, *words: Pool) -> None:
        pointers = (self.machine.pointer(self.address + 8 * word) for word in words)
        self.machine.run(self.machine.call(f"pthread_{name}", "int32", *pointers))

    def set(self, word: Pool, value: Value | int) -> None:
        self.state.store(word, self.machine.operand(value))

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        self.pthread("mutex_unlock", Pool.LOCK)
        yield
        self.pthread("mutex_lock", Pool.LOCK)

    def wait(self, condition: Pool, word: Pool, equal: bool, value: Value | int) -> None:
        """With the lock held, waits for as long as a word is `equal`, or not, to `value`."""
        machine = self.machine

        def holds() -> Value:
            same = self.state.load(word).equals(value)
            return same if equal else ~same

        waiting, polls = machine.variable(holds()), machine.variable(machine.const(_POLLS, "int64"))
        with machine.when(waiting.value), self.unlocked(), machine.repeat_while(waiting.value & (polls.value > 0)):
            machine.run(machine.call("sched_yield", "int32"))
            polls.set(polls.value - 1)
            waiting.set(holds())
        waiting.set(holds())
        with machine.repeat_while(waiting.value):
            self.pthread("cond_wait", condition, Pool.LOCK)
            waiting.set(holds())

    @contextmanager
    def scratch(self, row: Value) -> Iterator[Value]:
        """The body runs only if there is memory for it."""
        machine = self.machine
        size = machine.memory(row, "int64", "row").load(Row.SCRATCH_BYTES)
        block = machine.call("malloc", "int64", size + CACHE_LINE).held("block")
        with machine.when(~block.equals(0)):
            yield ((block + (CACHE_LINE - 1)) & -CACHE_LINE).held("scratch")
            machine.run(machine.call("free", "void", block))

    def compute(self, arguments: Value, row: Value, begin: Value | int, end: Value, scratch: Value) -> None:
        machine = self.machine
        frame, result = machine.stack("int64", len(Frame)), machine.stack("int64", 2)
        for word, value in zip(Frame, (arguments, row, begin, end, scratch), strict=True):
            frame.store(word, machine.operand(value))
        result.store(0, machine.const(0, "int64", 2))
        function = machine.memory(row, "int64", "row").load(Row.FUNCTION)
        count = machine.const(0, "int32")
        machine.run(machine.call("TVMFFIFunctionCall", "int32", function, frame.address(0), count, result.address(0)))

    def work(self, from_front: bool) -> None:
        """With the lock held, claims ever smaller ranges until none is left.

        The caller starts at one end and the workers at the other, so that data tends to stay in the same cache.
        """
        machine, state = self.machine, self.state
        arguments, row = state.load(Pool.ARGUMENTS), state.load(Pool.ROW)
        grain = machine.memory(row, "int64", "row").load(Row.GRAIN)
        left = machine.variable(state.load(Pool.BACK) - state.load(Pool.FRONT), "left")
        with self.scratch(row) as scratch, machine.repeat_while(left.value > 0):
            share = (left.value // (3 * state.load(Pool.THREADS).max(1))).max(grain).min(left.value).held("share")
            begin = (state.load(Pool.FRONT) if from_front else state.load(Pool.BACK) - share).held("begin")
            self.set(*((Pool.FRONT, begin + share) if from_front else (Pool.BACK, begin)))
            with self.unlocked():
                self.compute(arguments, row, begin, begin + share, scratch)
            left.set(state.load(Pool.BACK) - state.load(Pool.FRONT))


def _run(target: Target) -> Any:
    """`run(table, workspace, *arrays)`. The table holds the pool's address, the number of rows, and the rows."""
    machine = Machine(target)
    start = machine.words.load(1)
    table = machine.memory(start, "int64", "table")
    thread = _Thread(machine, table.load(0))
    position, failed = machine.variable(start + 16, "position"), machine.variable(machine.const(False, "bool"))
    with machine.loop(table.load(1), "step"), machine.when(~failed.value):
        row = position.get()
        words = machine.memory(row, "int64", "row")
        units, shared = words.load(Row.UNITS), machine.variable(machine.const(False, "bool"), "shared")
        with machine.when((units > words.load(Row.GRAIN)) & (thread.state.load(Pool.THREADS) > 1)):
            thread.pthread("mutex_lock", Pool.LOCK)
            shared.set(thread.state.load(Pool.BUSY).equals(0))  # If another caller has the pool, this one works alone.
            with machine.when(shared.value):
                thread.set(Pool.GENERATION, thread.state.load(Pool.GENERATION) + 1)
                for word, value in ((Pool.BUSY, 1), (Pool.FRONT, 0), (Pool.BACK, units), (Pool.ROW, row)):
                    thread.set(word, value)
                thread.set(Pool.ARGUMENTS, machine.arguments)
                with thread.unlocked():
                    thread.pthread("cond_broadcast", Pool.POSTED)
                thread.work(from_front=True)
                thread.wait(Pool.FINISHED, Pool.ACTIVE, False, 0)
                failed.set(thread.state.load(Pool.FRONT) < thread.state.load(Pool.BACK))
                for word in (Pool.BUSY, Pool.FRONT, Pool.BACK):
                    thread.set(word, 0)
            thread.pthread("mutex_unlock", Pool.LOCK)
        with machine.when(~shared.value):
            failed.set(True)
            with thread.scratch(row) as scratch:
                thread.compute(machine.arguments, row, 0, units, scratch)
                failed.set(False)
        position.set(row + 8 * words.load(Row.LENGTH))
    with machine.when(failed.value):
        machine.fail("MemoryError", "no memory for a kernel's scratch space")
    return machine.function("run")


def _serve(target: Target) -> Any:
    """`serve(pool)`: a worker's life, until the pool has no threads."""
    machine = Machine(target)
    thread = _Thread(machine, machine.words.load(1))
    state = thread.state
    thread.pthread("mutex_lock", Pool.LOCK)
    alive = machine.variable(state.load(Pool.THREADS) > 0, "alive")
    with machine.repeat_while(alive.value):
        seen = state.load(Pool.GENERATION)
        with machine.when(state.load(Pool.FRONT) < state.load(Pool.BACK)):
            thread.set(Pool.ACTIVE, state.load(Pool.ACTIVE) + 1)
            thread.work(from_front=False)
            thread.set(Pool.ACTIVE, state.load(Pool.ACTIVE) - 1)
            thread.pthread("cond_signal", Pool.FINISHED)
        thread.wait(Pool.POSTED, Pool.GENERATION, True, seen)
        alive.set(state.load(Pool.THREADS) > 0)
    thread.pthread("mutex_unlock", Pool.LOCK)
    return machine.function("serve")
