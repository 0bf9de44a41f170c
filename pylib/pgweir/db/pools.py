"""Connection pools that open on first use, and survive a fork and a server restart."""

import asyncio
import os
import select
import selectors
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import psycopg
from psycopg_pool import (
    AsyncConnectionPool,
    ConnectionPool,
    PoolClosed,
    PoolTimeout,
    TooManyRequests,
)

from pgweir.calls.executor import at_once, awaited
from pgweir.db import driver, probe
from pgweir.db.deadlines import deadlines
from pgweir.db.dsn import unavailable
from pgweir.db.links import OwnConnection
from pgweir.db.options import ANSWER_SECONDS, Options
from pgweir.db.sources import Source
from pgweir.db.waiting import TASKS, THREADS, Outcome, Waiting, result_of
from pgweir.errors import Unavailable

Connection = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]
LOOK_SECONDS = 0.75
"""How long a caller waits for the pool, or for a trial connection, before it looks for a cause."""
OUTAGE_SECONDS = 1.5
"""How long a caller waits for a server that is known to be away."""
_TOO_LATE = "cannot connect to PostgreSQL: no answer within the call's timeout"


class Pool(ABC):
    """Keeps up to `size` connections, or draws on a `given` pool that stays the user's to close.

    With neither, each use opens a connection and closes it again. In asyncio it bears one
    cancellation; the executor keeps further ones from it.
    """

    waiting: ClassVar[Waiting]
    psycopg_pool: ClassVar[type[Any]]
    _psycopg_connection: ClassVar[type[Connection]]

    def __init__(self, source: Source, options: Options, size: int, given: Any = None) -> None:
        self.source, self.options, self._size, self._given = source, options, size, given
        self._failure: Unavailable | None = None  # of the last trial connection
        self._heard_at = 0.0  # when the server last answered, or a trial last failed
        self._pools: dict[Hashable, Any] = {}
        self._trials: dict[Hashable, Outcome] = {}

    @abstractmethod
    def _here(self) -> Hashable:
        """The process or event loop, each of which has a psycopg pool of its own."""

    @abstractmethod
    async def _open(self) -> Any:
        """Opens the psycopg pool for here, unless another caller has, and returns it."""

    @abstractmethod
    async def close(self) -> None:
        """Closes the connections that were opened here. A later `take` opens new ones."""

    def _new_pool(self, kind: type, **hooks: Any) -> Any:
        kind = self.source.connection_class or kind
        settings = {"min_size": 0, "max_size": self._size, "connection_class": kind}
        # Left alone, a pool doubles its pause between attempts, and can lag a minute behind a
        # server that is back. So it gives up early, and the next caller has it start again.
        return self.psycopg_pool(open=False, reconnect_timeout=1, **settings, **hooks)

    async def connect(self, deadline: float) -> Connection:
        """A new connection outside the pool. libpq's own timeout would cover only a part of it."""
        outcome = Outcome()
        stop = self.waiting.start(self._connect(self.source.parameters(self.waiting)), outcome)
        try:
            await self.waiting.wait(outcome, deadline - ANSWER_SECONDS - time.monotonic())
            if not outcome.done() or time.monotonic() >= deadline:
                raise Unavailable(_TOO_LATE, {"timed_out": True})
        except BaseException:
            outcome.add_done_callback(_close_unwanted)
            stop()
            raise
        connection: Connection = result_of(outcome)
        return connection

    async def _connect(self, parameters: Awaitable[dict[str, Any]]) -> Connection:
        kind = self.source.connection_class or self._psycopg_connection
        try:
            connection: Connection = await awaited(kind.connect(**await parameters))
        except psycopg.OperationalError as error:
            raise unavailable(error) from None
        await self._set_up(connection)
        return connection

    async def _set_up(self, connection: Connection) -> None:
        try:
            with deadlines(connection, self.options.deadline()):
                if self.source.configure:
                    await awaited(self.source.configure(connection))
                is_direct = self.options.prepare and await probe.is_direct(connection)
        except BaseException as error:
            # A pooler whose server is down lets a client in, and hangs up at its first statement.
            if driver.means_lost(connection, error):
                raise unavailable(error) from None
            await awaited(connection.close())
            raise
        probe.name_statements_uniquely(connection)
        if not is_direct:
            connection.prepare_threshold = None
        elif not self.source.users_pool:
            connection.prepare_threshold = 1

    async def take(self, deadline: float) -> tuple[Any, Connection]:
        """A live connection, and the pool to pass to `give_back` with it."""
        if not ((self._given or self._size) and self.source.may_be_pooled()):
            return None, await self.connect(deadline)
        since, gives_up_at = time.monotonic(), deadline - ANSWER_SECONDS
        if self._given:
            gives_up_at = min(gives_up_at, since + self._given.timeout)
        while True:
            pool = self._given or self._pools.get(self._here()) or await self._reach(gives_up_at)
            try:
                seconds = min(LOOK_SECONDS, gives_up_at - time.monotonic())
                connection = await awaited(pool.getconn(seconds))
            except (PoolTimeout, PoolClosed, TooManyRequests) as error:
                # The pool would hide why it gives no connection, so a new one must show it.
                if time.monotonic() > self._heard_at + LOOK_SECONDS:
                    await self._try_connecting(min(ANSWER_SECONDS, gives_up_at - time.monotonic()))
                self._raise_if_hopeless(since, gives_up_at, error)
                continue
            if not was_hung_up_on(connection):
                return pool, connection
            await awaited(connection.close())
            await self.waiting.despite_cancellation(self.give_back(pool, connection, was_cut=True))

    async def _reach(self, gives_up_at: float) -> Any:
        """Opens the pool, once a trial connection has reached the server."""
        seconds = OUTAGE_SECONDS if self._failure else gives_up_at - time.monotonic()
        has_answer = await self._try_connecting(seconds)
        if self._failure:
            raise Unavailable(str(self._failure), self._failure.details)
        if not has_answer:
            raise Unavailable(_TOO_LATE)
        return await self._open()

    async def _try_connecting(self, seconds: float) -> bool:
        """Whether a trial connection ends in time. Callers share one, or they would flood."""

        async def attempt() -> None:
            try:
                await awaited((await self._connect(self.source.parameters(self.waiting))).close())
                self._heard()
            except Unavailable as error:
                self._heard(error)

        here, new = self._here(), Outcome()
        if (trial := self._trials.setdefault(here, new)) is new:
            new.add_done_callback(lambda _: self._trials.pop(here))
            self.waiting.start(attempt(), new)
        await self.waiting.wait(trial, seconds)
        if has_ended := trial.done():
            result_of(trial)
        return has_ended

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

    async def give_back(self, pool: Any, connection: Connection, was_cut: bool) -> None:
        """Ends a use of the connection, whatever state it is in. It must not be cancelled."""
        if pool is None:
            await awaited(connection.close())
            return
        if was_cut:
            await awaited(pool.drain())  # After a restart the others are dead too.
        else:
            self._heard()
        await awaited(pool.putconn(connection))


class ThreadPool(Pool):
    """A pool for threads. A forked child gets connections of its own.

    It keeps its parent's pool, unused: closing that would hang up on the parent.
    """

    waiting, psycopg_pool, _psycopg_connection = THREADS, ConnectionPool, psycopg.Connection
    _here = staticmethod(os.getpid)

    async def _open(self) -> Any:
        new = self._new_pool(
            OwnConnection, kwargs=self.source, configure=lambda made: at_once(self._set_up(made))
        )
        if (pool := self._pools.setdefault(os.getpid(), new)) is new:
            weakref.finalize(self, _close_in_process, pool, os.getpid())
        with suppress(psycopg.OperationalError):  # It has just been closed, as `take` will find.
            pool.open()
        return pool

    async def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.close(timeout=0.5)


class AsyncPool(Pool):
    """A pool for asyncio, where connections belong to an event loop, and so to a process."""

    waiting, psycopg_pool, _psycopg_connection = TASKS, AsyncConnectionPool, psycopg.AsyncConnection
    _here = staticmethod(asyncio.get_running_loop)

    def __init__(self, source: Source, options: Options, size: int, given: Any = None) -> None:
        super().__init__(source, options, size, given)
        self._lifetimes: dict[Hashable, AsyncGenerator[None, None]] = {}

    async def _open(self) -> Any:
        if (loop := self._here()) not in self._pools:
            self._lifetimes[loop] = self._lifetime(loop)
            await anext(self._lifetimes[loop])
        return self._pools[loop]

    async def _lifetime(self, loop: Hashable) -> AsyncGenerator[None, None]:
        # A generator, because asyncio.run closes those last of all. A client that outlives its
        # loops, as one in a Celery task does, would otherwise leave connections behind in each.
        parameters = partial(self.source.parameters, TASKS)
        pool = self._new_pool(psycopg.AsyncConnection, kwargs=parameters, configure=self._set_up)
        await pool.open()
        self._pools[loop] = pool
        try:
            yield
        finally:
            del self._pools[loop], self._lifetimes[loop]
            await pool.close(timeout=0.5)

    async def close(self) -> None:
        if lifetime := self._lifetimes.get(self._here()):
            await lifetime.aclose()


def was_hung_up_on(connection: Connection) -> bool:
    """Finds a dead connection with no round trip: an idle one has nothing else to read."""
    if not hasattr(select, "poll"):  # Windows and eventlet lack it. A selector is much slower.
        with selectors.DefaultSelector() as selector:
            selector.register(connection.pgconn.socket, selectors.EVENT_READ)
            return bool(selector.select(0))
    poll = select.poll()
    poll.register(connection.pgconn.socket, select.POLLIN)
    return bool(poll.poll(0))


def _close_unwanted(outcome: Outcome) -> None:
    if not isinstance(connection := outcome.result(), BaseException):
        connection.pgconn.finish()


def _close_in_process(pool: ConnectionPool[Any], pid: int) -> None:
    if os.getpid() == pid:
        pool.close()
