"""An object kept in a process of its own, which may crash or hang without harm to its owner.

The process starts afresh and never imports the user's script, so that needs no `__main__` guard.
Tuning bundles carry this module, so it imports only the standard library.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

from scanfold.dsl.errors import ScanfoldError

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from scanfold.runtime.workers import serve; serve(int(sys.argv[1]))"


class Failed(Exception):
    """The call raised, or the process died."""


class Worker:
    """Holds `make(*args)`. The process starts on demand, and again after `stop`."""

    def __init__(self, make: Callable[..., object], *args: object) -> None:
        self._recipe = make, args
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def connection(self) -> Connection:
        """Readable when a reply is there, or the process has died."""
        return self.start()

    def start(self) -> Connection:
        if self._running is None:
            ours, theirs = socket.socketpair()
            log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
            with theirs:
                # In a session of its own, it gets no Ctrl-C, and can be ended along with the compilers that it runs.
                process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._running = process, Connection(ours.detach()), log
            with suppress(OSError):
                self._running[1].send(self._recipe)
        return self._running[1]

    def send(self, method: str, *args: object) -> None:
        with suppress(OSError):  # `receive` reports a dead process.
            self.connection.send((method, args))

    def receive(self) -> Any:
        try:
            succeeded, reply = self.connection.recv()
        except (EOFError, OSError):
            raise Failed(f"crashed: {self._cause_of_death()}") from None
        if not succeeded:
            raise Failed(reply)
        return reply

    def _cause_of_death(self) -> str:
        assert self._running is not None
        process, _, log = self._running
        code = process.wait()
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.stop()
        return (signal.strsignal(-code) or str(code)) if code < 0 else f"exit status {code}. {last_words}".strip()

    def stop(self) -> None:
        if self._running is not None:
            (process, connection, log), self._running = self._running, None
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            connection.close()
            log.close()


def serve(descriptor: int) -> None:
    """The main loop of a worker's process."""
    threading.Thread(target=_end_with_owner, daemon=True).start()
    connection, held = Connection(descriptor), None
    make, make_args = connection.recv()
    try:
        held = make(*make_args)
    except Exception as error:
        connection.recv()
        connection.send((False, _explained(error)))
        return
    while True:
        method, args = connection.recv()
        try:
            connection.send((True, getattr(held, method)(*args)))
        except Exception as error:
            connection.send((False, _explained(error)))


def _explained(error: Exception) -> str:
    return str(error) if isinstance(error, ScanfoldError) else f"{type(error).__name__}: {error}"


def _end_with_owner() -> None:
    """Standard input closes when the owner dies, however it does, so a hung candidate never outlives it."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
