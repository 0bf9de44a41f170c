"""Connection pools that open on first use, and survive a fork and a server restart."""

import os
import select
import selectors
import threading
import time
import weakref
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout, TooManyRequests

from pgweir.db import driver, probe
from pgweir.db.deadlines import deadlines
from pgweir.db.dsn import unavailable
from pgweir.db.links import OwnConnection
from pgweir.db.options import ANSWER_SECONDS, Options
from pgweir.db.sources import Source
from pgweir.errors import Unavailable

Connection = psycopg.Connection[Any]
LOOK_SECONDS = 0.75
"""How long a caller waits for the pool, or for a trial connection, before it looks for a cause."""
OUTAGE_SECONDS = 1.5
"""How long a caller waits for a server that is known to be away."""


class BasePool:
    """What the pools for threads and for asyncio decide alike.

    One keeps up to `size` connections, or draws on a `given` pool that stays the user's to close.
    With neither, each use opens a connection and closes it again.
    """

    def __init__(self, source: Source, options: Options, size: int, given: Any = None) -> None:
        self.source, self._options, self._size, self._given = source, options, size, given
        self._failure: Unavailable | None = None  # of the last trial connection
        self._heard_at = 0.0  # when the server last answered, or a trial last failed

    def _is_pooled(self) -> bool:
        return bool(self._given or self._size) and self.source.may_be_pooled()

    def _settings(self, kind: type) -> dict[str, Any]:
        kind = self.source.connection_class or kind
        settings = {"min_size": 0, "max_size": self._size, "connection_class": kind}
        # Left alone, a pool doubles its pause between attempts, and can lag a minute behind a
        # server that is back. So it gives up early, and the next caller has it start again.
        return settings | {"reconnect_timeout": 1}

    def _set_preparing(self, connection: psycopg.BaseConnection[Any], is_direct: bool) -> None:
        probe.name_statements_uniquely(connection)
        if not is_direct:
            connection.prepare_threshold = None
        elif not self.source.users_pool:
            connection.prepare_threshold = 1

    def _gives_up_at(self, deadline: float) -> float:
        own = time.monotonic() + self._given.timeout if self._given else deadline
        return min(own, deadline - ANSWER_SECONDS)

    def _needs_trial(self) -> bool:
        """Whether a new connection must show why the pool gives none. It would hide the cause."""
        return time.monotonic() > self._heard_at + LOOK_SECONDS

    def _heard(self, failure: Unavailable | None = None) -> None:
        self._failure, self._heard_at = failure, time.monotonic()

    def _raise_if_hopeless(self, since: float, gives_up_at: float, cause: Exception) -> None:
        now = time.monotonic()
        if self._failure and now >= min(since + OUTAGE_SECONDS, gives_up_at):
            raise Unavailable(str(self._failure), self._failure.details) from None
        if isinstance(cause, PoolClosed) and self._given:
            raise Unavailable(str(cause)) from None
        if now >= gives_up_at or isinstance(cause, TooManyRequests):
            raise Unavailable(
                f"no connection came free in {now - since:.1f} s; the pool may be too small",
                {"pool_is_full": True},
            ) from None

    def _raise_unless_reached(self, has_answer: bool) -> None:
        if self._failure:
            raise Unavailable(str(self._failure), self._failure.details)
        if not has_answer:
            raise unavailable(TimeoutError("no answer within the call's timeout"))


class Pool(BasePool):
    """A pool for threads. A forked child gets connections of its own."""

    def __init__(self, source: Source, options: Options, size: int, given: Any = None) -> None:
        super().__init__(source, options, size, given)
        # A child keeps its parent's pool here, unused: closing it would hang up on the parent.
        self._by_process: dict[int, ConnectionPool[Any]] = {}
        self._trials: dict[int, Future[None]] = {}

    def connect(self) -> Connection:
        """A new connection outside the pool."""
        kind: type[Connection] = self.source.connection_class or psycopg.Connection
        try:
            connection = kind.connect(**self.source())
        except psycopg.OperationalError as error:
            raise unavailable(error) from None
        self._set_up(connection)
        return connection

    def _set_up(self, connection: Connection) -> None:
        try:
            with deadlines(connection, self._options.deadline()):
                if self.source.configure:
                    self.source.configure(connection)
                is_direct = self._options.prepare and probe.is_direct(connection)
            self._set_preparing(connection, is_direct)
        except BaseException as error:
            raise_if_lost_at_once(connection, error)
            connection.close()
            raise

    def take(self, deadline: float) -> tuple[ConnectionPool[Any] | None, Connection]:
        """A live connection, and the pool to pass to `give_back` with it."""
        if not self._is_pooled():
            return None, self.connect()
        since, gives_up_at = time.monotonic(), self._gives_up_at(deadline)
        while True:
            pool = self._given or self._by_process.get(os.getpid()) or self._open(gives_up_at)
            try:
                connection = pool.getconn(min(LOOK_SECONDS, gives_up_at - time.monotonic()))
            except (PoolTimeout, PoolClosed, TooManyRequests) as error:
                if self._needs_trial():
                    self._try_connecting(min(ANSWER_SECONDS, gives_up_at - time.monotonic()))
                self._raise_if_hopeless(since, gives_up_at, error)
                continue
            if not was_hung_up_on(connection):
                return pool, connection
            connection.close()
            self.give_back(pool, connection)

    def _open(self, gives_up_at: float) -> ConnectionPool[Any]:
        seconds = OUTAGE_SECONDS if self._failure else gives_up_at - time.monotonic()
        self._raise_unless_reached(self._try_connecting(min(seconds, threading.TIMEOUT_MAX)))
        settings: Any = {"kwargs": self.source, "configure": self._set_up}
        new = ConnectionPool(open=False, **settings, **self._settings(OwnConnection))
        pool = self._by_process.setdefault(os.getpid(), new)
        if pool is new:
            weakref.finalize(self, _close_in_process, pool, os.getpid())
        with suppress(psycopg.OperationalError):  # It has just been closed, as `take` will find.
            pool.open()
        return pool

    def _try_connecting(self, seconds: float) -> bool:
        """Whether a trial connection ends in time. Callers share one, or they would flood."""

        def attempt() -> None:
            try:
                self.connect().close()
                self._heard()
            except Unavailable as error:
                self._heard(error)
            except Exception as error:
                new.set_exception(error)
            finally:
                del self._trials[os.getpid()]
                if not new.done():
                    new.set_result(None)

        new: Future[None] = Future()
        if (trial := self._trials.setdefault(os.getpid(), new)) is new:
            try:
                threading.Thread(target=attempt, name="pgweir-trial", daemon=True).start()
            except RuntimeError:  # Python starts no thread once the main one has ended.
                attempt()
        if has_ended := bool(wait([trial], seconds).done):
            trial.result()
        return has_ended

    def give_back(self, pool: ConnectionPool[Any] | None, connection: Connection) -> None:
        """Ends a use of the connection, whatever state it is in."""
        if pool is None:
            connection.close()
            return
        if connection.closed:
            pool.drain()  # After a restart the others are dead too.
        else:
            self._heard()
        pool.putconn(connection)

    def close(self) -> None:
        """Closes this process's connections. A later `take` opens new ones."""
        if pool := self._by_process.pop(os.getpid(), None):
            pool.close(timeout=0.5)


def was_hung_up_on(connection: psycopg.BaseConnection[Any]) -> bool:
    """Finds a dead connection with no round trip: an idle one has nothing else to read."""
    if not hasattr(select, "poll"):  # Windows and eventlet lack it. A selector is much slower.
        with selectors.DefaultSelector() as selector:
            selector.register(connection.pgconn.socket, selectors.EVENT_READ)
            return bool(selector.select(0))
    poll = select.poll()
    poll.register(connection.pgconn.socket, select.POLLIN)
    return bool(poll.poll(0))


def raise_if_lost_at_once(connection: psycopg.BaseConnection[Any], error: BaseException) -> None:
    """A pooler whose server is down lets a client connect, and hangs up at its first statement."""
    if driver.means_lost(connection, error):
        raise unavailable(error) from None


def _close_in_process(pool: ConnectionPool[Any], pid: int) -> None:
    if os.getpid() == pid:
        pool.close()
