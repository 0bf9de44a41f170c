"""Pools for asyncio, which lose no connection wherever a task is cancelled."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from pgweir.db.cancellation import despite_cancellation, eagerly_despite_cancellation
from pgweir.db.pools import exhausted, pool_settings, was_hung_up_on
from pgweir.db.sources import Source

Connection = psycopg.AsyncConnection[Any]
Loop = asyncio.AbstractEventLoop
_IDLE = TransactionStatus.IDLE


class AsyncPool:
    """`Pool` for asyncio, where a pool belongs to an event loop, and so to a process."""

    def __init__(
        self, source: Source, size: int, given: AsyncConnectionPool[Any] | None = None
    ) -> None:
        self.source, self._size, self._given = source, size, given
        self._by_loop: dict[Loop, AsyncConnectionPool[Any]] = {}
        self._lifetimes: dict[Loop, AsyncGenerator[None, None]] = {}
        self._trials: dict[Loop, asyncio.Task[None]] = {}

    async def connect(self) -> Connection:
        """A new connection outside the pool."""
        connection = await self.source.connect_async()
        await self.source.set_up_async(connection)
        return connection

    async def _raise_if_unreachable(self) -> None:
        """Finds the cause that a pool would hide. Callers share one trial, or they would flood."""
        loop = asyncio.get_running_loop()
        if loop not in self._trials:
            self._trials[loop] = loop.create_task(self._try_connecting())
            self._trials[loop].add_done_callback(self._forget_trial)
        await asyncio.shield(self._trials[loop])

    async def _try_connecting(self) -> None:
        await (await self.connect()).close()

    def _forget_trial(self, trial: asyncio.Task[None]) -> None:
        del self._trials[trial.get_loop()]
        if not trial.cancelled():
            trial.exception()  # If every caller has left, asyncio would log it as unseen.

    async def _open(self) -> AsyncConnectionPool[Any]:
        await self._raise_if_unreachable()
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._lifetimes[loop] = self._lifetime(loop)
            await anext(self._lifetimes[loop])
        return self._by_loop[loop]

    async def _lifetime(self, loop: Loop) -> AsyncGenerator[None, None]:
        # A generator, because asyncio.run closes those last of all. A client that outlives its
        # loops, as one in a Celery task does, would otherwise leave connections behind in each.
        settings = pool_settings(AsyncConnectionPool, self.source, self._size)
        pool = AsyncConnectionPool(configure=self.source.set_up_async, open=False, **settings)
        async with pool:
            self._by_loop[loop] = pool
            try:
                yield
            finally:
                del self._by_loop[loop], self._lifetimes[loop]

    async def take(self) -> tuple[AsyncConnectionPool[Any] | None, Connection]:
        """A live connection, and the pool to pass to `give_back` with it."""
        if not (self._given or self._size) or self.source.is_redirected:
            return None, await self.connect()
        pool = self._given or self._by_loop.get(asyncio.get_running_loop()) or await self._open()
        try:
            while was_hung_up_on(connection := await self._get(pool)):
                await connection.close()
                await self.give_back(pool, connection, lost=True)
        except PoolTimeout as error:
            await self._raise_if_unreachable()
            raise exhausted(error) from None
        return pool, connection

    async def _get(self, pool: AsyncConnectionPool[Connection]) -> Connection:
        # Our own pool hands over an idle connection without waiting, so nothing can cut in.
        if pool is not self._given and pool.get_stats()["pool_available"]:
            return await pool.getconn()
        # A wait in psycopg's pool survives one cancellation, but anyio sends one at every await.
        # So a task of its own does the waiting, and is cancelled just once.
        waiting = asyncio.create_task(pool.getconn())
        try:
            return await asyncio.shield(waiting)
        except asyncio.CancelledError:
            waiting.cancel()
            await despite_cancellation(_return_unwanted(pool, waiting))
            raise

    async def give_back(
        self, pool: AsyncConnectionPool[Any] | None, connection: Connection, lost: bool = False
    ) -> None:
        """Ends a use of the connection. `lost` says that the server hung up on it."""
        if pool is None:
            await connection.close()
        elif pool is not self._given and connection.pgconn.transaction_status == _IDLE:
            await eagerly_despite_cancellation(pool.putconn(connection))
        else:
            await despite_cancellation(_put(pool, connection, lost))

    async def close(self) -> None:
        """Closes this event loop's connections. A later `take` opens new ones."""
        if lifetime := self._lifetimes.get(asyncio.get_running_loop()):
            await lifetime.aclose()


async def _put(pool: AsyncConnectionPool[Any], connection: Connection, lost: bool) -> None:
    if lost:
        await pool.drain()  # After a restart the others are dead too.
    await pool.putconn(connection)


async def _return_unwanted(
    pool: AsyncConnectionPool[Any], waiting: asyncio.Task[Connection]
) -> None:
    (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
    if not isinstance(outcome, BaseException):
        await pool.putconn(outcome)
