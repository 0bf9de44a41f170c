"""Connection pools that open on first use, and survive a fork and a server restart."""

import os
import select
import selectors
import threading
import time
import weakref
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from pgweir.db.sources import Source
from pgweir.errors import Unavailable


def was_hung_up_on(connection: psycopg.BaseConnection[Any]) -> bool:
    """Finds a dead connection with no round trip: an idle one has nothing else to read."""
    if not hasattr(select, "poll"):  # Windows and eventlet lack it. A selector is much slower.
        with selectors.DefaultSelector() as selector:
            selector.register(connection.pgconn.socket, selectors.EVENT_READ)
            return bool(selector.select(0))
    poll = select.poll()
    poll.register(connection.pgconn.socket, select.POLLIN)
    return bool(poll.poll(0))


def pool_settings(kind: Any, source: Source, size: int) -> dict[str, Any]:
    """The arguments for a psycopg pool of this class."""
    settings = {"conninfo": source.conninfo, "kwargs": source.kwargs}
    if source.connection_class:
        settings["connection_class"] = source.connection_class
    # Left alone, a pool doubles its pause between attempts, and can lag a minute behind a server
    # that is back. Giving up early and starting again keeps that pause short.
    reconnecting = {"reconnect_timeout": 3, "reconnect_failed": kind.check}
    return {"min_size": 1, "max_size": size, **settings, **reconnecting}


def exhausted(error: PoolTimeout) -> Unavailable:
    """The error for a pool that had no connection to give, though the server is up."""
    return Unavailable(f"{error}; the pool may be too small", {"pool_is_full": True})


def _close_in_process(pool: ConnectionPool[Any], pid: int) -> None:
    if os.getpid() == pid:
        pool.close()


class Pool:
    """Keeps up to `size` connections, or draws on a `given` pool that stays the user's to close.

    With neither, each use opens a connection and closes it again.
    """

    def __init__(self, source: Source, size: int, given: ConnectionPool[Any] | None = None) -> None:
        self.source, self._size, self._given = source, size, given
        # A child keeps its parent's pool here, unused: closing it would hang up on the parent.
        self._by_process: dict[int, ConnectionPool[Any]] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._tried_at = 0.0
        self._failure: str | None = None

    def connect(self) -> psycopg.Connection[Any]:
        """A new connection outside the pool."""
        connection = self.source.connect()
        self.source.set_up(connection)
        return connection

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _open(self) -> ConnectionPool[Any]:
        pid = os.getpid()
        with self._lock():
            if pid not in self._by_process:
                self.connect().close()  # A pool would hide the cause of a failure, and time out.
                settings = pool_settings(ConnectionPool, self.source, self._size)
                pool = ConnectionPool(configure=self.source.set_up, open=True, **settings)
                pool.wait()  # Otherwise the first call would find it empty, and make it grow.
                self._by_process[pid] = pool
                weakref.finalize(self, _close_in_process, pool, pid)
            return self._by_process[pid]

    def take(self) -> tuple[ConnectionPool[Any] | None, psycopg.Connection[Any]]:
        """A live connection, and the pool to pass to `give_back` with it."""
        if not (self._given or self._size) or self.source.is_redirected:
            return None, self.connect()
        try:
            pool = self._given or self._by_process.get(os.getpid()) or self._open()
            while was_hung_up_on(connection := pool.getconn()):
                connection.close()
                self.give_back(pool, connection)
        except PoolTimeout as error:
            self._raise_if_unreachable()
            raise exhausted(error) from None
        return pool, connection

    def _raise_if_unreachable(self) -> None:
        # Waiters time out together, and would flood the server. They share one trial's outcome.
        asked_at = time.monotonic()
        with self._lock():
            if self._tried_at < asked_at:
                self._failure = None
                try:
                    self.connect().close()
                except Unavailable as error:
                    self._failure = str(error)
                self._tried_at = time.monotonic()
            if self._failure:
                raise Unavailable(self._failure) from None

    @staticmethod
    def give_back(pool: ConnectionPool[Any] | None, connection: psycopg.Connection[Any]) -> None:
        """Ends a use of the connection, whatever state it is in."""
        if pool is None:
            connection.close()
            return
        if connection.closed:
            pool.drain()  # After a restart the others are dead too.
        pool.putconn(connection)

    def close(self) -> None:
        """Closes this process's connections. A later `take` opens new ones."""
        if pool := self._by_process.pop(os.getpid(), None):
            pool.close()
