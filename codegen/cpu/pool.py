"""The thread pool's native half.

TVM's own pool pins the calling thread, spins against torch's, and hangs after a fork. Here each thread starts on its
own share of the units, so data stays in one cache from call to call, and then helps with the others. The caller never
waits for a worker that has not started, and an idle worker sleeps. The lock serves only to sleep and to wake.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.artifacts import COPY_UNIT, Frame, Pool, Row, Share, Table, array_place
from scanfold.codegen.cpu.gate import Entry
from scanfold.codegen.cpu.machine import Machine, Memory, assemble
from scanfold.schedules.cpu_tiling import CACHE_LINE
from scanfold.schedules.targets import Target

_POLL_NANOSECONDS = 100_000  # How long a thread waits before it sleeps: twice the cost of waking it.
_SPIN_NANOSECONDS = 5_000  # After this long it yields between polls, which can take a microsecond each time.
_SERIES_NANOSECONDS = 80_000  # Jobs this close find the workers awake.
_STACK_BYTES = 4096  # Up to this size, memory comes from the stack.
_SLEEPERS = {Pool.POSTED: Pool.IDLE, Pool.FINISHED: Pool.WAITING}


def build(target: Target) -> bytes:
    return assemble([_run(target), _serve(target), _copy(target), _chain(target), Entry(target).emit()], target)[0]


def array_word(arguments: Memory, number: Value | int) -> Value:
    """The address or value of an array, or with -1 of the workspace."""
    return arguments.load(array_place(number))


class Claims:
    """How a routine takes its units: in ever smaller runs, from its own share and then from each other."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._at, self._end, self._emptied = (machine.variable(machine.const(0, "int64"), "claim") for _ in range(3))

    def next(self) -> Value:
        """A unit, or -1 when none is left."""
        machine, at, end, emptied = self.machine, self._at, self._end, self._emptied
        count = machine.words.load(Frame.COUNT)
        with machine.repeat_while((at.value >= end.value) & (emptied.value < count)):
            number = (machine.words.load(Frame.OWN) + emptied.value) % count
            share = machine.memory(machine.words.load(Frame.SHARES) + number * (8 * Share.WORDS), "int64", "share")
            limit = share.load(Share.END)
            left = (limit - share.peek(Share.NEXT)).held("left")
            with machine.when(left > 0):
                grain = machine.memory(machine.words.load(Frame.ROW), "int64", "row").load(Row.GRAIN)
                run = (left >> 2).max(grain).held("run")
                at.set(share.add(Share.NEXT, run))
                end.set((at.value + run).min(limit))
            with machine.otherwise():
                emptied.set(emptied.value + 1)
        unit = machine.select(at.value < end.value, at.value, -1).held("unit")
        at.set(at.value + 1)
        return unit


def _compute(machine: Machine, row: Value, words: Mapping[Frame, Value | int]) -> None:
    frame, result = machine.stack("int64", len(Frame)), machine.stack("int64", 2)
    for word, value in {Frame.ROW: row, **words}.items():
        frame.store(word, machine.operand(value))
    result.store(0, machine.const(0, "int64", 2))
    function, count = machine.memory(row, "int64", "row").load(Row.FUNCTION), machine.const(0, "int32")
    machine.run(machine.call("TVMFFIFunctionCall", "int32", function, frame.address(0), count, result.address(0)))


def _compute_range(machine: Machine, row: Value, start: Value | int, end: Value, words: Mapping[Frame, Value]) -> None:
    """With no other thread."""
    share = machine.stack("int64", Share.WORDS)
    for word, value in ((Share.NEXT, start), (Share.END, end), (Share.TURN, 0)):
        share.store(word, machine.operand(value))
    _compute(machine, row, {**words, Frame.COUNT: 1, Frame.SHARES: share.address(0), Frame.OWN: 0})


class _Thread:
    """Code that runs on one thread of the pool."""

    def __init__(self, machine: Machine, address: Value) -> None:
        self.machine, self.address = machine, address
        self.state = machine.memory(address, "int64", "pool")

    def pthread(self, name: str, *words: Pool) -> None:
        pointers = (self.machine.pointer(self.address + 8 * word) for word in words)
        self.machine.run(self.machine.call(f"pthread_{name}", "int32", *pointers))

    def now(self) -> Value:
        """By the one clock that has the same number on every system. A jump in it costs one waking."""
        machine, time = self.machine, self.machine.stack("int64", 2)
        machine.run(machine.call("clock_gettime", "int32", machine.const(0, "int32"), time.address(0)))
        return time.load(0) * 1_000_000_000 + time.load(1)

    def wait(self, condition: Pool, holds: Callable[[], Value]) -> None:
        """Returns when `holds` is false. Whoever makes it so must then call `wake`."""
        machine = self.machine
        waiting, waited = machine.variable(holds()), machine.variable(machine.const(0, "uint64"), "waited")
        start = self.now().held("start")
        with machine.repeat_while(waiting.value & (waited.value < _POLL_NANOSECONDS)):
            with machine.when(waited.value > _SPIN_NANOSECONDS):
                machine.run(machine.call("sched_yield", "int32"))
            waited.set(self.now() - start)
            waiting.set(holds())
        with machine.when(waiting.value):
            self.pthread("mutex_lock", Pool.LOCK)
            self.state.add(_SLEEPERS[condition], 1)
            waiting.set(holds())
            with machine.repeat_while(waiting.value):
                self.pthread("cond_wait", condition, Pool.LOCK)
                waiting.set(holds())
            self.state.add(_SLEEPERS[condition], -1)
            self.pthread("mutex_unlock", Pool.LOCK)

    def wake(self, condition: Pool) -> None:
        with self.machine.when(self.state.peek(_SLEEPERS[condition]) > 0):
            self.pthread("mutex_lock", Pool.LOCK)  # Once it is free, each of them is really asleep.
            self.pthread("mutex_unlock", Pool.LOCK)
            self.pthread("cond_broadcast", condition)

    @contextmanager
    def allocated(self, size: Value) -> Iterator[Value]:
        """The body runs only if there is memory for it."""
        machine = self.machine
        block = machine.variable(machine.stack("uint8", _STACK_BYTES + CACHE_LINE).address(0), "block")
        with machine.when(size > _STACK_BYTES):
            block.set(machine.call("malloc", "int64", size + CACHE_LINE))
        with machine.when(~block.value.equals(0)):
            yield ((block.value + (CACHE_LINE - 1)) & -CACHE_LINE).held("aligned")
            with machine.when(size > _STACK_BYTES):
                machine.run(machine.call("free", "void", block.value))

    @contextmanager
    def unlocked(self, wanted: Value) -> Iterator[None]:
        """Lets other Python threads go on during the body."""
        machine, state = self.machine, self.state
        saved = machine.variable(machine.const(0, "int64"), "saved")
        with machine.when(wanted & state.peek(Pool.EXITING).equals(0)):
            state.add(Pool.EXPOSED, 1)
            saved.set(machine.call("PyEval_SaveThread", "int64"))
        yield
        with machine.when(~saved.value.equals(0)):
            machine.run(machine.call("PyEval_RestoreThread", "void", saved.value))
            state.add(Pool.EXPOSED, -1)

    def scratch(self, row: Value) -> AbstractContextManager[Value]:
        return self.allocated(self.machine.memory(row, "int64", "row").load(Row.SCRATCH_BYTES))

    def take_part(self, own: Value | int, scratch: Value) -> None:
        state = self.state
        job = {Frame.ARGUMENTS: state.load(Pool.ARGUMENTS), Frame.COUNT: state.load(Pool.COUNT)}
        place = {Frame.SHARES: state.address(Pool.SHARES), Frame.OWN: own, Frame.SCRATCH: scratch}
        _compute(self.machine, state.load(Pool.ROW), {**job, **place})

    def lead(self, row: Value, units: Value, count: Value, scratch: Value) -> None:
        """Posts a job for `count` threads, and returns when it is done."""
        machine, state = self.machine, self.state
        with machine.loop(count, "share") as number:
            state.store(number * Share.WORDS + (Pool.SHARES + Share.NEXT), units * number // count)
            state.store(number * Share.WORDS + (Pool.SHARES + Share.END), units * (number + 1) // count)
        state.store(Pool.SHARES + Share.TURN, machine.const(0, "int64"))
        for word, value in ((Pool.ARGUMENTS, machine.arguments), (Pool.ROW, row), (Pool.COUNT, count)):
            state.store(word, value)
        state.add(Pool.OPEN, 1)
        state.add(Pool.GENERATION, 1)
        self.wake(Pool.POSTED)
        self.take_part(0, scratch)
        state.add(Pool.OPEN, -1)
        self.wait(Pool.FINISHED, lambda: state.peek(Pool.ACTIVE) > 0)

    def do(self, row: Value, scratch: Value) -> None:
        """With the workers if that pays, and no other caller has them."""
        machine, state, words = self.machine, self.state, self.machine.memory(row, "int64", "row")
        units, count = words.load(Row.UNITS), words.load(Row.THREADS).min(state.peek(Pool.THREADS)).held("count")
        alone = machine.variable(machine.const(True, "bool"), "alone")
        with machine.when(count > 1):
            with machine.when(state.add(Pool.CALLERS, 1).equals(0)):
                # Small jobs wake the workers only where they come in a series, which then keeps them awake.
                in_series = self.now() - state.load(Pool.ENDED) < _SERIES_NANOSECONDS
                alone.set(words.load(Row.WAKES).equals(0) & ~in_series)
                with machine.when(~alone.value):
                    self.lead(row, units, count, scratch)
                state.store(Pool.ENDED, self.now())
            state.add(Pool.CALLERS, -1)
        with machine.when(alone.value):
            _compute_range(machine, row, 0, units, {Frame.ARGUMENTS: machine.arguments, Frame.SCRATCH: scratch})


def _run(target: Target) -> Any:
    """`run(table, workspace, *arrays)`, where a workspace of 0 is allocated here."""
    machine = Machine(target)
    start = machine.words.load(1)
    table = machine.memory(start, "int64", "table")
    thread = _Thread(machine, table.load(Table.POOL))
    position, failed = (
        machine.variable(table.address(Table.ROWS), "position"),
        machine.variable(machine.const(True, "bool")),
    )
    with (
        thread.unlocked(table.load(Table.RELEASES) > 0),
        thread.allocated(table.load(Table.WORKSPACE_BYTES)) as workspace,
    ):
        failed.set(False)
        with machine.when(machine.words.load(3).equals(0)):
            machine.words.store(3, workspace)
        with machine.loop(table.load(Table.COUNT), "step"), machine.when(~failed.value):
            row = position.get()
            failed.set(True)
            with thread.scratch(row) as scratch:
                failed.set(False)
                thread.do(row, scratch)
            position.set(row + 8 * machine.memory(row, "int64", "row").load(Row.LENGTH))
    with machine.when(failed.value):
        machine.fail("MemoryError", "no memory for a kernel's scratch space")
    return machine.function("run")


def _copy(target: Target) -> Any:
    """A routine that fills an array from the workspace. It takes the array's number, an offset and a size."""
    machine = Machine(target)
    arguments = machine.memory(machine.words.load(Frame.ARGUMENTS), "int64", "arguments")
    row = machine.memory(machine.words.load(Frame.ROW), "int64", "row")
    array, offset, size = (row.load(Row.PARAMETERS + at) for at in range(3))
    claims = Claims(machine)
    start = machine.variable(claims.next() * COPY_UNIT, "start")
    with machine.repeat_while(start.value >= 0):
        destination, source = (
            at + start.value for at in (array_word(arguments, array), array_word(arguments, -1) + offset)
        )
        machine.copy(destination, source, (size - start.value).min(COPY_UNIT))
        start.set(claims.next() * COPY_UNIT)
    return machine.function("copy")


def _chain(target: Target) -> Any:
    """A routine that takes each unit through three others, of which the second takes its units strictly in order.

    Its parameters are the number of parts in a row, whether they go backward, and the three rows. A thread waits only
    for units that running threads have claimed.
    """
    machine = Machine(target)
    frame = machine.words
    share, own = (machine.memory(frame.load(word), "int64", "chain") for word in (Frame.SHARES, Frame.ROW))
    parts, backward = own.load(Row.PARAMETERS), own.load(Row.PARAMETERS + 1) > 0
    rows = [own.address(Row.PARAMETERS + 2).held("row")]
    for _ in range(2):
        rows.append((rows[-1] + 8 * machine.memory(rows[-1], "int64", "row").load(Row.LENGTH)).held("row"))
    words = {word: frame.load(word) for word in (Frame.ARGUMENTS, Frame.SCRATCH)}
    words[Frame.AHEAD] = machine.select(backward, -frame.load(Frame.COUNT), frame.load(Frame.COUNT))
    ticket = machine.variable(share.add(Share.NEXT, 1), "ticket")
    with machine.repeat_while(ticket.value < own.load(Row.UNITS)):
        number = ticket.get()
        unit = machine.select(backward, number + parts - 1 - 2 * (number % parts), number).held("unit")
        _compute_range(machine, rows[0], unit, unit + 1, words)
        turn = machine.variable(share.peek(Share.TURN), "turn")
        with machine.repeat_while(turn.value < number):
            machine.run(machine.call("sched_yield", "int32"))
            turn.set(share.peek(Share.TURN))
        _compute_range(machine, rows[1], unit, unit + 1, words)
        share.add(Share.TURN, 1)
        _compute_range(machine, rows[2], unit, unit + 1, words)
        ticket.set(share.add(Share.NEXT, 1))
    return machine.function("chain")


def _serve(target: Target) -> Any:
    """`serve(pool, number)`: a worker's life, until the pool has no threads."""
    machine = Machine(target)
    thread, number = _Thread(machine, machine.words.load(1)), machine.words.load(3)
    state = thread.state
    alive = machine.variable(machine.const(True, "bool"), "alive")
    with machine.repeat_while(alive.value):
        seen = state.peek(Pool.GENERATION)
        # It counts itself before it looks, and the caller closes before it counts: so no job ends under a worker.
        state.add(Pool.ACTIVE, 1)
        wanted = (state.peek(Pool.OPEN) > 0) & (number < state.peek(Pool.COUNT))
        with machine.when(wanted), thread.scratch(state.load(Pool.ROW)) as scratch:
            thread.take_part(number, scratch)
        state.add(Pool.ACTIVE, -1)
        thread.wake(Pool.FINISHED)
        thread.wait(Pool.POSTED, lambda: state.peek(Pool.GENERATION).equals(seen) & (state.peek(Pool.THREADS) > 0))
        alive.set(state.peek(Pool.THREADS) > 0)
    return machine.function("serve")
