"""Executors for the transactions that the wrapper owns, and so may retry."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from pgweir.db.async_pools import AsyncPool
from pgweir.db.borrowed import AsyncBorrowed, Borrowed
from pgweir.db.call import Call, Dialogue, Rows
from pgweir.db.cancellation import despite_cancellation
from pgweir.db.driver import means_lost
from pgweir.db.executor import AsyncExecutor, Executor, finished
from pgweir.db.gathering import AsyncGatherer, Gatherer
from pgweir.db.links import AsyncLink, AsyncPsycopgLink, Link, PsycopgLink, send, send_async
from pgweir.db.options import Options
from pgweir.db.pools import Pool
from pgweir.db.retries import Attempts, transaction_attempts
from pgweir.db.sources import Source
from pgweir.errors import OutcomeUnknown, WeirError

T = TypeVar("T")


class Owned(Executor):
    """Runs each call in a transaction of its own.

    `side` serves side calls. It has its own pool, because transactions that each hold one of this
    pool's connections would otherwise wait for ever for a second.
    """

    def __init__(self, pool: Pool, options: Options, side: "Owned | None" = None) -> None:
        self.pool, self.options, self.side = pool, options, side or self
        self._gatherer = Gatherer(options.lock_timeout_ms)

    def fetch(self, call: Call[Any]) -> Rows:
        if call.line and self.options.gather:
            return self._gatherer.fetch(call, call.line, self._send)
        return self._send(call)

    def _send(self, call: Call[Any]) -> Rows:
        return Attempts(self.options.attempts, call.repeatable).run(lambda: self._fetch_once(call))

    def _fetch_once(self, call: Call[Any]) -> Rows:
        sql = self.options.statement(call)
        pool, connection = self.pool.take()
        try:
            if connection.autocommit:
                return send(PsycopgLink(connection), call, sql, self.options)
            with connection.transaction():
                return send(PsycopgLink(connection), call, sql, self.options)
        except psycopg.Error as error:
            _raise_if_lost(connection, error)
            raise
        finally:
            Pool.give_back(pool, connection)

    def converse(self, dialogue: Dialogue[T]) -> T:
        with transaction_attempts(self.options.attempts, dialogue.repeatable) as attempts:
            return attempts.run(lambda: self.transact(lambda inner, _: inner.converse(dialogue)))

    def transact(
        self, work: Callable[[Executor, psycopg.Connection[Any]], T], isolation: str | None = None
    ) -> T:
        """Calls `work` once in a transaction, with an executor for it and with its connection."""
        opening = self.options.opening(isolation)
        pool, connection = self.pool.take()
        try:
            inner = Borrowed(PsycopgLink(connection), self.options, lambda _: self.side)
            with connection.transaction():
                connection.execute(opening, prepare=False)
                result = finished(work(inner, connection), "use AsyncWeir")
                _raise_if_aborted(connection)
            return result
        except psycopg.Error as error:
            _raise_if_lost(connection, error)
            raise
        finally:
            Pool.give_back(pool, connection)

    def borrow(self, link: Link, connection: object) -> Executor:
        """An executor for the user's connection, whose side calls go to that same database."""

        def side_for(parameters: dict[str, str]) -> Executor:
            if self.pool.source.covers(connection, parameters):
                return self.side
            return Owned(Pool(Source.of_parameters(parameters), 0), self.options)

        return Borrowed(link, self.options, side_for)

    def close(self) -> None:
        """Closes both pools."""
        self.pool.close()
        self.side.pool.close()


class AsyncOwned(AsyncExecutor):
    """`Owned` for asyncio."""

    def __init__(self, pool: AsyncPool, options: Options, side: "AsyncOwned | None" = None) -> None:
        self.pool, self.options, self.side = pool, options, side or self
        self._gatherer = AsyncGatherer(options.lock_timeout_ms)

    async def fetch(self, call: Call[Any]) -> Rows:
        if call.line and self.options.gather:
            return await self._gatherer.fetch(call, call.line, self._send)
        return await self._send(call)

    async def _send(self, call: Call[Any]) -> Rows:
        attempts = Attempts(self.options.attempts, call.repeatable)
        return await attempts.run_async(lambda: self._fetch_once(call))

    async def _fetch_once(self, call: Call[Any]) -> Rows:
        sql, lost = self.options.statement(call), False
        pool, connection = await self.pool.take()
        try:
            if connection.autocommit:
                return await send_async(AsyncPsycopgLink(connection), call, sql, self.options)
            async with connection.transaction():
                return await send_async(AsyncPsycopgLink(connection), call, sql, self.options)
        except psycopg.Error as error:
            lost = connection.closed
            _raise_if_lost(connection, error)
            raise
        finally:
            await self.pool.give_back(pool, connection, lost)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        with transaction_attempts(self.options.attempts, dialogue.repeatable) as attempts:
            return await attempts.run_async(
                lambda: self.transact(lambda inner, _: inner.converse(dialogue))
            )

    async def transact(
        self,
        work: Callable[[AsyncExecutor, psycopg.AsyncConnection[Any]], Awaitable[T]],
        isolation: str | None = None,
    ) -> T:
        """Calls `work` once in a transaction, with an executor for it and with its connection."""
        opening, lost = self.options.opening(isolation), False
        pool, connection = await self.pool.take()
        try:
            inner = AsyncBorrowed(AsyncPsycopgLink(connection), self.options, lambda _: self.side)
            async with connection.transaction():
                await connection.execute(opening, prepare=False)
                result = await work(inner, connection)
                _raise_if_aborted(connection)
            return result
        except psycopg.Error as error:
            lost = connection.closed
            _raise_if_lost(connection, error)
            raise
        finally:
            await self.pool.give_back(pool, connection, lost)

    async def unpooled(self) -> AsyncExecutor:
        return AsyncOwned(AsyncPool(self.pool.source, 0), self.options)

    def borrow(self, link: AsyncLink, connection: object) -> AsyncExecutor:
        """An executor for the user's connection, whose side calls go to that same database."""

        def side_for(parameters: dict[str, str]) -> AsyncExecutor:
            if self.pool.source.covers(connection, parameters):
                return self.side
            return AsyncOwned(AsyncPool(Source.of_parameters(parameters), 0), self.options)

        return AsyncBorrowed(link, self.options, side_for)

    async def close(self) -> None:
        """Closes both pools, even if the task is cancelled meanwhile."""
        try:
            await despite_cancellation(self.pool.close())
        finally:
            await despite_cancellation(self.side.pool.close())


def _raise_if_lost(connection: psycopg.BaseConnection[Any], error: Exception) -> None:
    if means_lost(connection, error):
        raise OutcomeUnknown(
            "the connection was lost in mid-call, so the outcome is unknown; "
            "a call with an idempotency key is safe to repeat"
        ) from error


def _raise_if_aborted(connection: psycopg.BaseConnection[Any]) -> None:
    # COMMIT would roll such a transaction back and report success.
    if connection.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise WeirError(
            "the function caught a database error and carried on, so nothing was committed",
            {"code": "transaction_aborted"},
        )
