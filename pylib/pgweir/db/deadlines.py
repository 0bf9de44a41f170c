"""Hangs up on a connection whose statement is past its deadline.

A proxy still answers TCP's keepalives after its server has gone, so only a deadline can notice.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import psycopg

from pgweir.forks import after_fork

Connection = psycopg.BaseConnection[Any]
_LOOK_SECONDS = 0.05
_IDLE_LOOKS = 40


class Deadlines:
    """One thread watches every statement of the process, for threads and tasks alike."""

    def __init__(self) -> None:
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._due: dict[Connection, float] = {}
        self._cut: WeakSet[Connection] = WeakSet()
        self._lock = threading.Lock()
        self._is_watching = False

    def start(self, connection: Connection, deadline: float) -> None:
        """From now until `stop`, the connection is cut at this instant of the monotonic clock."""
        with self._lock:
            self._due[connection] = deadline
            if not self._is_watching:
                with suppress(RuntimeError):  # Python starts no thread once the main one has ended.
                    threading.Thread(target=self._watch, name="pgweir-timer", daemon=True).start()
                    self._is_watching = True

    def stop(self, connection: Connection) -> None:
        """Once this returns, the connection will not be cut."""
        with self._lock:
            self._due.pop(connection, None)

    def has_cut(self, connection: Connection) -> bool:
        """Whether this is why the connection was lost."""
        return connection in self._cut

    @contextmanager
    def __call__(self, connection: Connection, deadline: float) -> Iterator[None]:
        self.start(connection, deadline)
        try:
            yield
        finally:
            self.stop(connection)

    def _watch(self) -> None:
        idle_looks = 0
        while idle_looks < _IDLE_LOOKS:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                now = time.monotonic()
                for connection in [late for late, due in self._due.items() if due <= now]:
                    del self._due[connection]
                    self._cut.add(connection)
                    _hang_up(connection)
                idle_looks = 0 if self._due else idle_looks + 1
                self._is_watching = idle_looks < _IDLE_LOOKS


def _hang_up(connection: Connection) -> None:
    # Closing the socket would leave whoever waits on it waiting for ever.
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


deadlines = Deadlines()
