"""The two clients. They offer the same calls, and differ in who waits."""

import os
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from pgweir.adapters import async_link_to, link_to
from pgweir.admission.calls import AdmissionCalls
from pgweir.credits.calls import CreditCalls
from pgweir.db.async_pools import AsyncPool
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.group import E
from pgweir.db.options import Isolation, Options
from pgweir.db.owned import AsyncOwned, Owned
from pgweir.db.pools import Pool
from pgweir.db.retries import DEFAULT_ATTEMPTS, transaction_attempts
from pgweir.db.sources import ApplicationDsn, Source
from pgweir.db.values import flag, wrong_type
from pgweir.errors import InvalidArgument
from pgweir.jobs.calls import JobCalls
from pgweir.lifecycles.calls import LifecycleCalls
from pgweir.limits.calls import LimitCalls
from pgweir.operations.calls import OperationCalls
from pgweir.redactions import RedactionCalls
from pgweir.schema import latest_version

T = TypeVar("T")
_SIDE_POOL_SIZE = 4
_DEFAULT_LOCK_TIMEOUT = timedelta(seconds=10)


class Calls(
    CreditCalls[E],
    RedactionCalls[E],
    LimitCalls[E],
    AdmissionCalls[E],
    JobCalls[E],
    LifecycleCalls[E],
    OperationCalls[E],
):
    """Everything that can be asked of pgweir."""


class Transaction(Calls[E]):
    """The same calls inside one transaction. `connection` is there for your own SQL."""

    def __init__(self, executor: E, connection: Any) -> None:
        super().__init__(executor)
        self.connection = connection


class Weir(Calls[Executor]):
    """A client whose calls each run in a transaction of their own, retried after a conflict.

    Nothing connects before the first call, which raises SchemaMissing if the database needs
    `pgweir migrate`. One client serves a whole process, across threads and forks.

    Args:
        database: A libpq string or a psycopg pool of yours. The default is PGWEIR_DSN, and then
            the PG* variables.
        pool_size: The most connections to keep. With 0, each call opens one and closes it.
        attempts: How many times a transaction is tried in all, if it meets conflicts.
        lock_timeout: How long a call waits for a lock before it raises LockTimeout.
        prepare: Whether to prepare statements on direct connections. Behind a pooler they never
            are.
        gather: Whether calls that wait for the same owner or rate key are sent together, on one
            connection. Each still gets its own result, after the commit.
    """

    def __init__(
        self,
        database: str | ConnectionPool[Any] | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        prepare: bool = True,
        gather: bool = True,
    ) -> None:
        source = _source(database, ConnectionPool, prepare)
        options = _options(attempts, lock_timeout, prepare, gather)
        given = database if isinstance(database, ConnectionPool) else None
        side = Owned(Pool(source, pool_size and _SIDE_POOL_SIZE), options)
        self._owned = Owned(Pool(source, pool_size, given), options, side)
        super().__init__(self._owned)

    def using(self, connection: object) -> Transaction[Executor]:
        """Calls inside your transaction, which pgweir never commits, rolls back or retries.

        It takes a connection of psycopg, Django or SQLAlchemy, or a Session, and raises
        InvalidArgument for anything else. Side calls, such as rate limit hits, commit by
        themselves on a second connection to that same database.
        """
        return Transaction(self._owned.borrow(link_to(connection), connection), connection)

    def run(
        self,
        work: Callable[[Transaction[Executor]], T],
        *,
        isolation: Isolation | None = None,
        attempts: int | None = None,
    ) -> T:
        """Runs `work(tx)` in one transaction, and again from the start after a conflict.

        Returns what `work` returns. If it raises, the transaction is rolled back. `isolation`
        defaults to the database's level, and `attempts` to the client's.
        """
        limit = self._owned.options.attempts if attempts is None else attempts
        with transaction_attempts(limit) as loop:
            return loop.run(
                lambda: self._owned.transact(lambda *tx: work(Transaction(*tx)), isolation)
            )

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
    """`Weir` for asyncio: the same arguments and calls, awaited.

    It keeps a pool for each event loop. A call may be cancelled at any await without losing a
    connection, but one that had already reached the server may still have been committed.
    """

    def __init__(
        self,
        database: str | AsyncConnectionPool[Any] | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        prepare: bool = True,
        gather: bool = True,
    ) -> None:
        source = _source(database, AsyncConnectionPool, prepare)
        options = _options(attempts, lock_timeout, prepare, gather)
        given = database if isinstance(database, AsyncConnectionPool) else None
        side = AsyncOwned(AsyncPool(source, pool_size and _SIDE_POOL_SIZE), options)
        self._owned = AsyncOwned(AsyncPool(source, pool_size, given), options, side)
        super().__init__(self._owned)

    def using(self, connection: object) -> Transaction[AsyncExecutor]:
        """As `Weir.using`, for an async connection of psycopg or SQLAlchemy, or an AsyncSession."""
        return Transaction(self._owned.borrow(async_link_to(connection), connection), connection)

    async def run(
        self,
        work: Callable[[Transaction[AsyncExecutor]], Awaitable[T]],
        *,
        isolation: Isolation | None = None,
        attempts: int | None = None,
    ) -> T:
        """Awaits `work(tx)` in one transaction, and again from the start after a conflict."""
        limit = self._owned.options.attempts if attempts is None else attempts
        with transaction_attempts(limit) as loop:
            return await loop.run_async(
                lambda: self._owned.transact(lambda *tx: work(Transaction(*tx)), isolation)
            )

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        """A new connection to the same database, outside the pool. It is yours to close."""
        return await self._owned.pool.connect()

    async def close(self) -> None:
        """Closes the connections that pgweir opened in this event loop."""
        await self._owned.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _source(database: object, pool_class: type, prepare: bool) -> Source:
    if database is None:
        database = ApplicationDsn(os.environ.get("PGWEIR_DSN", ""))
    if isinstance(database, str):
        return Source.of_dsn(database, prepare)
    if not isinstance(database, pool_class):
        raise InvalidArgument(
            f"expected a DSN or a {pool_class.__name__}, not {type(database).__name__}"
        )
    return Source.like(database, prepare)


def _options(attempts: int, lock_timeout: timedelta, prepare: bool, gather: bool) -> Options:
    if not isinstance(lock_timeout, timedelta):
        raise wrong_type("lock_timeout", "a timedelta", lock_timeout)
    timeout_ms = lock_timeout // timedelta(milliseconds=1)
    return Options(attempts, timeout_ms, prepare, latest_version(), flag("gather", gather))
