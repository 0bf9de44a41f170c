"""The two clients. They offer the same calls, and differ in who waits."""

import os
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from pgweir.credits.calls import CreditCalls
from pgweir.db.borrowed import AsyncBorrowed, Borrowed
from pgweir.db.dsn import checked
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.group import E
from pgweir.db.options import Isolation, Options
from pgweir.db.owned import AsyncOwned, Owned
from pgweir.db.pools import AsyncPool, Pool
from pgweir.db.retries import DEFAULT_ATTEMPTS, transaction_attempts
from pgweir.errors import InvalidArgument
from pgweir.jobs.calls import JobCalls
from pgweir.lifecycles.calls import LifecycleCalls
from pgweir.limits.calls import LimitCalls
from pgweir.operations.calls import OperationCalls

T = TypeVar("T")
_APART_POOL_SIZE = 4
_DEFAULT_LOCK_TIMEOUT = timedelta(seconds=10)


class Calls(CreditCalls[E], LimitCalls[E], JobCalls[E], LifecycleCalls[E], OperationCalls[E]):
    """Everything that can be asked of pgweir."""


class Transaction(Calls[E]):
    """The same calls inside one transaction. `connection` is there for your own SQL."""

    def __init__(self, executor: E, connection: Any) -> None:
        super().__init__(executor)
        self.connection = connection


class Weir(Calls[Executor]):
    """A client whose calls each run in a transaction of their own, retried after a conflict.

    `database` is a libpq string or a psycopg pool of yours; the default is PGWEIR_DSN, then the PG*
    variables. Nothing connects before the first call. With `pool_size=0` no connection is kept.
    Pass `prepare=False` behind a pooler that lacks prepared statements.
    """

    def __init__(
        self,
        database: str | ConnectionPool[Any] | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        prepare: bool = True,
    ) -> None:
        target = _target(database, ConnectionPool, prepare)
        options = _options(attempts, lock_timeout)
        given = database if isinstance(database, ConnectionPool) else None
        apart = Owned(Pool(*target, pool_size and _APART_POOL_SIZE), options)
        self._owned = Owned(Pool(*target, pool_size, given), options, apart)
        super().__init__(self._owned)

    def using(self, connection: object) -> Transaction[Executor]:
        """Calls inside your transaction, which pgweir never commits, rolls back or retries."""
        return Transaction(Borrowed(connection, self._owned.apart), connection)

    def run(
        self,
        work: Callable[[Transaction[Executor]], T],
        *,
        isolation: Isolation | None = None,
        attempts: int | None = None,
    ) -> T:
        """Runs `work` in one transaction, and again from the start after a conflict."""
        limit = self._owned.options.attempts if attempts is None else attempts
        with transaction_attempts(limit) as loop:
            return loop.run(lambda: self._owned.transact(lambda c: work(self.using(c)), isolation))

    def connect(self) -> psycopg.Connection[Any]:
        """A new connection to the same database, outside the pool. It is yours to close."""
        return self._owned.pool.connect()

    def close(self) -> None:
        """Closes the connections that pgweir opened. A later call opens new ones."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncWeir(Calls[AsyncExecutor]):
    """`Weir` for asyncio."""

    def __init__(
        self,
        database: str | AsyncConnectionPool[Any] | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        prepare: bool = True,
    ) -> None:
        target = _target(database, AsyncConnectionPool, prepare)
        options = _options(attempts, lock_timeout)
        given = database if isinstance(database, AsyncConnectionPool) else None
        apart = AsyncOwned(AsyncPool(*target, pool_size and _APART_POOL_SIZE), options)
        self._owned = AsyncOwned(AsyncPool(*target, pool_size, given), options, apart)
        super().__init__(self._owned)

    def using(self, connection: object) -> Transaction[AsyncExecutor]:
        return Transaction(AsyncBorrowed(connection, self._owned.apart), connection)

    async def run(
        self,
        work: Callable[[Transaction[AsyncExecutor]], Awaitable[T]],
        *,
        isolation: Isolation | None = None,
        attempts: int | None = None,
    ) -> T:
        limit = self._owned.options.attempts if attempts is None else attempts
        with transaction_attempts(limit) as loop:
            return await loop.run_async(
                lambda: self._owned.transact(lambda c: work(self.using(c)), isolation)
            )

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        return await self._owned.pool.connect()

    async def close(self) -> None:
        await self._owned.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _target(database: Any, pool_class: type, prepare: bool) -> tuple[Any, Any]:
    """The connection string and keyword arguments that reach this database."""
    if database is None:
        database = os.environ.get("PGWEIR_DSN", "")
    if isinstance(database, str):
        return checked(database), {"autocommit": True, "prepare_threshold": 1 if prepare else None}
    if not isinstance(database, pool_class):
        raise InvalidArgument(
            f"expected a DSN or a {pool_class.__name__}, not {type(database).__name__}"
        )
    pool: Any = database
    return pool.conninfo, pool.kwargs


def _options(attempts: int, lock_timeout: timedelta) -> Options:
    return Options(attempts, lock_timeout // timedelta(milliseconds=1))
