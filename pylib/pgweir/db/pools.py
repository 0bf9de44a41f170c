"""Connection pools that open on first use, and survive a fork and a server restart."""

import asyncio
import os
import select
import threading
import weakref
from collections.abc import AsyncGenerator
from typing import Any

import psycopg
from psycopg_pool import (
    AsyncConnectionPool,
    AsyncNullConnectionPool,
    ConnectionPool,
    NullConnectionPool,
    PoolTimeout,
)

from pgweir.db.dsn import unavailable
from pgweir.errors import Unavailable


def _was_hung_up_on(connection: psycopg.BaseConnection[Any]) -> bool:
    # An idle connection has nothing to read unless the server said goodbye. No round trip needed.
    poll = select.poll()
    poll.register(connection.pgconn.socket, select.POLLIN)
    return bool(poll.poll(0))


def _settings(kind: Any, size: int) -> dict[str, Any]:
    # Left alone, a pool doubles its pause between attempts, and can lag a minute behind a server
    # that is back. Giving up early and starting again keeps that pause short.
    reconnecting = {"reconnect_timeout": 3, "reconnect_failed": kind.check}
    return {"min_size": min(size, 1), "max_size": size, **reconnecting}


def _close_in_process(pool: ConnectionPool[Any], pid: int) -> None:
    if os.getpid() == pid:
        pool.close()


def _exhausted(error: PoolTimeout) -> Unavailable:
    return Unavailable(f"{error}; the pool may be too small")


class Pool:
    """Takes the arguments of psycopg's pool, or an existing pool that stays the user's to close."""

    def __init__(
        self, conninfo: Any, kwargs: Any, size: int, given: ConnectionPool[Any] | None = None
    ) -> None:
        self._conninfo, self._kwargs, self._size, self._given = conninfo, kwargs, size, given
        # A child keeps its parent's pool here, unused: closing it would hang up on the parent.
        self._by_process: dict[int, ConnectionPool[Any]] = {}
        self._locks: dict[int, threading.Lock] = {}

    def connect(self) -> psycopg.Connection[Any]:
        """A connection outside the pool. Unlike the pool, this says why it cannot connect."""
        conninfo = self._conninfo() if callable(self._conninfo) else self._conninfo
        kwargs = self._kwargs() if callable(self._kwargs) else self._kwargs
        try:
            return psycopg.connect(conninfo, **(kwargs or {}))
        except psycopg.OperationalError as error:
            raise unavailable(error) from None

    def _open(self) -> ConnectionPool[Any]:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._by_process:
                self.connect().close()
                kind = ConnectionPool if self._size else NullConnectionPool
                pool = kind(
                    self._conninfo, kwargs=self._kwargs, open=True, **_settings(kind, self._size)
                )
                pool.wait()  # or the first call would make it grow
                self._by_process[pid] = pool
                weakref.finalize(self, _close_in_process, pool, pid)
            return self._by_process[pid]

    def take(self) -> tuple[ConnectionPool[Any], psycopg.Connection[Any]]:
        try:
            pool = self._given or self._by_process.get(os.getpid()) or self._open()
            connection = pool.getconn()
            while _was_hung_up_on(connection):
                connection.close()
                self.give_back(pool, connection)
                connection = pool.getconn()
        except PoolTimeout as error:
            self.connect().close()
            raise _exhausted(error) from None
        return pool, connection

    @staticmethod
    def give_back(pool: ConnectionPool[Any], connection: psycopg.Connection[Any]) -> None:
        if connection.closed:
            pool.drain()  # after a restart the others are dead too
        pool.putconn(connection)

    def close(self) -> None:
        if pool := self._by_process.pop(os.getpid(), None):
            pool.close()


class AsyncPool:
    """The same for asyncio, where a pool belongs to an event loop, and so to a process."""

    def __init__(
        self, conninfo: Any, kwargs: Any, size: int, given: AsyncConnectionPool[Any] | None = None
    ) -> None:
        self._conninfo, self._kwargs, self._size, self._given = conninfo, kwargs, size, given
        self._by_loop: dict[asyncio.AbstractEventLoop, AsyncConnectionPool[Any]] = {}
        self._lifetimes: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        conninfo, kwargs = await _resolved(self._conninfo), await _resolved(self._kwargs)
        try:
            return await psycopg.AsyncConnection.connect(conninfo, **(kwargs or {}))
        except psycopg.OperationalError as error:
            raise unavailable(error) from None

    async def _open(self) -> AsyncConnectionPool[Any]:
        await (await self.connect()).close()
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._lifetimes[loop] = self._lifetime(loop)
            await anext(self._lifetimes[loop])
        return self._by_loop[loop]

    async def _lifetime(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        # A generator, because asyncio.run closes those last of all. A client that outlives its
        # loops, as one in a Celery task does, would otherwise leave connections behind in each.
        kind = AsyncConnectionPool if self._size else AsyncNullConnectionPool
        settings = _settings(kind, self._size)
        async with kind(self._conninfo, kwargs=self._kwargs, open=False, **settings) as pool:
            self._by_loop[loop] = pool
            try:
                yield
            finally:
                del self._by_loop[loop], self._lifetimes[loop]

    async def take(self) -> tuple[AsyncConnectionPool[Any], psycopg.AsyncConnection[Any]]:
        pool = self._given or self._by_loop.get(asyncio.get_running_loop()) or await self._open()
        try:
            connection = await pool.getconn()
            while _was_hung_up_on(connection):
                await connection.close()
                await self.give_back(pool, connection)
                connection = await pool.getconn()
        except PoolTimeout as error:
            await (await self.connect()).close()
            raise _exhausted(error) from None
        return pool, connection

    @staticmethod
    async def give_back(
        pool: AsyncConnectionPool[Any], connection: psycopg.AsyncConnection[Any]
    ) -> None:
        if connection.closed:
            await pool.drain()
        await pool.putconn(connection)

    async def close(self) -> None:
        if lifetime := self._lifetimes.get(asyncio.get_running_loop()):
            await lifetime.aclose()


async def _resolved(parameter: Any) -> Any:
    # psycopg's pools also take a function for these, to serve credentials that change.
    value = parameter() if callable(parameter) else parameter
    return await value if asyncio.iscoroutine(value) else value
