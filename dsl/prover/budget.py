"""The time limit. It counts the thread's CPU time, so it needs no signal, and a busy machine does not shorten it."""

from __future__ import annotations

from time import thread_time


class OutOfTime(Exception):
    """The budget is spent."""


class OutOfReach(Exception):
    """A method cannot express or evaluate this question, however long it is given."""


class Budget:
    def __init__(self, seconds: float) -> None:
        self.renew(seconds)

    @property
    def left(self) -> float:
        return self._end - thread_time()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    def renew(self, seconds: float) -> None:
        self._end = thread_time() + seconds

    def part(self, seconds: float) -> Budget:
        return Budget(min(seconds, self.left))
