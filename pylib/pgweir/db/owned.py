"""Executors for the transactions that the wrapper owns, and so may retry."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from pgweir.db import driver
from pgweir.db.borrowed import AsyncBorrowed, Borrowed
from pgweir.db.call import Call, Dialogue, Rows
from pgweir.db.executor import AsyncExecutor, Executor, finished
from pgweir.db.options import Options
from pgweir.db.pools import AsyncPool, Pool
from pgweir.db.retries import Attempts, transaction_attempts
from pgweir.errors import OutcomeUnknown, WeirError

T = TypeVar("T")


class Owned(Executor):
    """`apart` serves calls that must commit while a transaction of this pool is still open."""

    def __init__(self, pool: Pool, options: Options, apart: "Owned | None" = None) -> None:
        self.pool, self.options, self.apart = pool, options, apart or self

    def fetch(self, call: Call[Any]) -> Rows:
        return Attempts(self.options.attempts, call.repeatable).run(lambda: self._fetch_once(call))

    def _fetch_once(self, call: Call[Any]) -> Rows:
        pool, connection = self.pool.take()
        try:
            if connection.autocommit:
                return driver.fetch(connection, self.options.statement(call), call.arguments)
            with connection.transaction():
                return driver.fetch(connection, self.options.statement(call), call.arguments)
        except psycopg.OperationalError as error:
            _raise_if_lost(connection, error)
            raise
        finally:
            Pool.give_back(pool, connection)

    def converse(self, dialogue: Dialogue[T]) -> T:
        with transaction_attempts(self.options.attempts, dialogue.repeatable) as attempts:
            return attempts.run(
                lambda: self.transact(lambda c: Borrowed(c, self.apart).converse(dialogue))
            )

    def transact(
        self, work: Callable[[psycopg.Connection[Any]], T], isolation: str | None = None
    ) -> T:
        opening = self.options.opening(isolation)
        pool, connection = self.pool.take()
        try:
            with connection.transaction():
                connection.execute(opening, prepare=False)
                result = finished(work(connection), "use AsyncWeir")
                _raise_if_aborted(connection)
            return result
        except psycopg.OperationalError as error:
            _raise_if_lost(connection, error)
            raise
        finally:
            Pool.give_back(pool, connection)

    def close(self) -> None:
        self.pool.close()
        self.apart.pool.close()


class AsyncOwned(AsyncExecutor):
    def __init__(
        self, pool: AsyncPool, options: Options, apart: "AsyncOwned | None" = None
    ) -> None:
        self.pool, self.options, self.apart = pool, options, apart or self

    async def fetch(self, call: Call[Any]) -> Rows:
        attempts = Attempts(self.options.attempts, call.repeatable)
        return await attempts.run_async(lambda: self._fetch_once(call))

    async def _fetch_once(self, call: Call[Any]) -> Rows:
        sql = self.options.statement(call)
        pool, connection = await self.pool.take()
        try:
            if connection.autocommit:
                return await driver.fetch_async(connection, sql, call.arguments)
            async with connection.transaction():
                return await driver.fetch_async(connection, sql, call.arguments)
        except psycopg.OperationalError as error:
            _raise_if_lost(connection, error)
            raise
        finally:
            await AsyncPool.give_back(pool, connection)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        with transaction_attempts(self.options.attempts, dialogue.repeatable) as attempts:
            return await attempts.run_async(
                lambda: self.transact(lambda c: AsyncBorrowed(c, self.apart).converse(dialogue))
            )

    async def transact(
        self,
        work: Callable[[psycopg.AsyncConnection[Any]], Awaitable[T]],
        isolation: str | None = None,
    ) -> T:
        opening = self.options.opening(isolation)
        pool, connection = await self.pool.take()
        try:
            async with connection.transaction():
                await connection.execute(opening, prepare=False)
                result = await work(connection)
                _raise_if_aborted(connection)
            return result
        except psycopg.OperationalError as error:
            _raise_if_lost(connection, error)
            raise
        finally:
            await AsyncPool.give_back(pool, connection)

    async def close(self) -> None:
        await self.pool.close()
        await self.apart.pool.close()


def _raise_if_lost(connection: psycopg.BaseConnection[Any], error: Exception) -> None:
    if connection.closed:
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
