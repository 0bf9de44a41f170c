"""Pools for asyncio. They bear one cancellation; the executor keeps further ones from them."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

import psycopg
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout, TooManyRequests

from pgweir.calls.cancellation import despite_cancellation
from pgweir.db import probe
from pgweir.db.deadlines import deadlines
from pgweir.db.dsn import unavailable
from pgweir.db.options import ANSWER_SECONDS, Options
from pgweir.db.pools import (
    LOOK_SECONDS,
    OUTAGE_SECONDS,
    BasePool,
    raise_if_lost_at_once,
    was_hung_up_on,
)
from pgweir.db.sources import Source
from pgweir.errors import Unavailable

Connection = psycopg.AsyncConnection[Any]
Loop = asyncio.AbstractEventLoop


class AsyncPool(BasePool):
    """`Pool` for asyncio, where a pool belongs to an event loop, and so to a process."""

    def __init__(self, source: Source, options: Options, size: int, given: Any = None) -> None:
        super().__init__(source, options, size, given)
        self._by_loop: dict[Loop, AsyncConnectionPool[Any]] = {}
        self._lifetimes: dict[Loop, AsyncGenerator[None, None]] = {}
        self._trials: dict[Loop, asyncio.Task[None]] = {}

    async def connect(self) -> Connection:
        """A new connection outside the pool."""
        kind: type[Connection] = self.source.connection_class or psycopg.AsyncConnection
        try:
            connection = await kind.connect(**await self.source.parameters_async())
        except psycopg.OperationalError as error:
            raise unavailable(error) from None
        await self._set_up(connection)
        return connection

    async def _set_up(self, connection: Connection) -> None:
        try:
            with deadlines(connection, self._options.deadline()):
                if self.source.configure:
                    await self.source.configure(connection)
                is_direct = self._options.prepare and await probe.is_direct_async(connection)
            self._set_preparing(connection, is_direct)
        except BaseException as error:
            raise_if_lost_at_once(connection, error)
            await connection.close()
            raise

    async def take(self, deadline: float) -> tuple[AsyncConnectionPool[Any] | None, Connection]:
        """A live connection, and the pool to pass to `give_back` with it."""
        if not self._is_pooled():
            return None, await self.connect()
        loop = asyncio.get_running_loop()
        since, gives_up_at = time.monotonic(), self._gives_up_at(deadline)
        while True:
            pool = self._given or self._by_loop.get(loop) or await self._open(loop, gives_up_at)
            try:
                connection = await pool.getconn(min(LOOK_SECONDS, gives_up_at - time.monotonic()))
            except (PoolTimeout, PoolClosed, TooManyRequests) as error:
                if self._needs_trial():
                    await self._try_connecting(min(ANSWER_SECONDS, gives_up_at - time.monotonic()))
                self._raise_if_hopeless(since, gives_up_at, error)
                continue
            if not was_hung_up_on(connection):
                return pool, connection
            await connection.close()
            await despite_cancellation(self.give_back(pool, connection, lost=True))

    async def _open(self, loop: Loop, gives_up_at: float) -> AsyncConnectionPool[Any]:
        seconds = OUTAGE_SECONDS if self._failure else gives_up_at - time.monotonic()
        self._raise_unless_reached(await self._try_connecting(min(seconds, 3600)))
        if loop not in self._by_loop:
            self._lifetimes[loop] = self._lifetime(loop)
            await anext(self._lifetimes[loop])
        return self._by_loop[loop]

    async def _lifetime(self, loop: Loop) -> AsyncGenerator[None, None]:
        # A generator, because asyncio.run closes those last of all. A client that outlives its
        # loops, as one in a Celery task does, would otherwise leave connections behind in each.
        settings: Any = {"kwargs": self.source.parameters_async, "configure": self._set_up}
        pool = AsyncConnectionPool(
            open=False, **settings, **self._settings(psycopg.AsyncConnection)
        )
        await pool.open()
        self._by_loop[loop] = pool
        try:
            yield
        finally:
            del self._by_loop[loop], self._lifetimes[loop]
            await pool.close(timeout=0.5)

    async def _try_connecting(self, seconds: float) -> bool:
        """Whether a trial connection ends in time. Callers share one, or they would flood."""

        async def attempt() -> None:
            try:
                await (await self.connect()).close()
                self._heard()
            except Unavailable as error:
                self._heard(error)

        loop = asyncio.get_running_loop()
        if (trial := self._trials.get(loop)) is None:
            trial = self._trials[loop] = loop.create_task(attempt())
            trial.add_done_callback(self._forget_trial)
        await asyncio.wait([trial], timeout=seconds)
        if trial.done():
            trial.result()
        return trial.done()

    def _forget_trial(self, trial: asyncio.Task[None]) -> None:
        del self._trials[trial.get_loop()]
        if not trial.cancelled():
            trial.exception()  # If every caller has left, asyncio would log it as unseen.

    async def give_back(
        self, pool: AsyncConnectionPool[Any] | None, connection: Connection, lost: bool
    ) -> None:
        """Ends a use of the connection, and must not be cancelled. `lost` says that it was cut."""
        if pool is None:
            await connection.close()
            return
        if lost:
            await pool.drain()  # After a restart the others are dead too.
        else:
            self._heard()
        await pool.putconn(connection)

    async def close(self) -> None:
        """Closes this event loop's connections. A later `take` opens new ones."""
        if lifetime := self._lifetimes.get(asyncio.get_running_loop()):
            await lifetime.aclose()
