"""The two clients. They offer the same calls, and differ in who waits."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, Self, TypeVar

import psycopg
from psycopg import sql
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from pgweir.adapters import async_link_to, link_to
from pgweir.admission.calls import AdmissionCalls
from pgweir.blocks.keeper import Keeper
from pgweir.calls.cancellation import despite_cancellation
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.group import E
from pgweir.calls.values import flag, unfit, wrong_type
from pgweir.credits.calls import CreditCalls
from pgweir.db.async_owned import AsyncOwned
from pgweir.db.async_pools import AsyncPool
from pgweir.db.borrowed import AsyncBorrowed, Borrowed
from pgweir.db.options import Isolation, Options
from pgweir.db.owned import Lent, Owned
from pgweir.db.pools import Pool
from pgweir.db.retries import DEFAULT_ATTEMPTS, transaction_attempts
from pgweir.db.sources import Database, DefaultSource, Source
from pgweir.errors import InvalidArgument
from pgweir.gathering.lines import Lines
from pgweir.gathering.tasks import AsyncGathering
from pgweir.gathering.threads import Gathering
from pgweir.jobs.calls import JobCalls
from pgweir.lifecycles.calls import LifecycleCalls
from pgweir.limits.calls import LimitCalls
from pgweir.operations.calls import OperationCalls
from pgweir.redactions import RedactionCalls
from pgweir.schema import latest_version

T = TypeVar("T")
_SIDE_POOL_SIZE = 4
_SET_ROLE = sql.SQL("set role {}")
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
    """The same calls inside one transaction."""

    def __init__(self, executor: E, connection: Any = None) -> None:
        super().__init__(executor)
        self._connection = connection

    @property
    def connection(self) -> Any:
        """The transaction's connection, for your own SQL."""
        return self._executor.connection if isinstance(self._executor, Lent) else self._connection


class Weir(Calls[Executor]):
    """A client whose calls each run in a transaction of their own, retried after a conflict.

    Nothing connects before the first call, which raises SchemaMissing if the database needs
    `pgweir migrate`. One client serves a whole process, across threads and forks.

    Args:
        database: A libpq string, a function that gives one or the keyword arguments of
            `psycopg.connect` for each new connection, or a psycopg pool of yours. The default is
            PGWEIR_DSN, and then the PG* variables.
        pool_size: The most connections to keep. With 0, each call opens one and closes it.
        attempts: How many times a transaction is tried in all, if it meets conflicts.
        lock_timeout: How long a call waits for a lock before it raises LockTimeout.
        timeout: How long a call may take in all; by default 20 seconds more than `lock_timeout`.
        prepare: Whether to prepare statements on direct connections. Behind a pooler they never
            are.
        gather: Whether concurrent calls are sent together, on one connection. Each still gets its
            own result, after the commit.
    """

    def __init__(
        self,
        database: Database | ConnectionPool[Any] | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        timeout: timedelta | None = None,
        prepare: bool = True,
        gather: bool = True,
    ) -> None:
        def gathered(owned: Owned, size: int) -> Executor:
            return Gathering(owned, _lines(options, size)) if flag("gather", gather) else owned

        source = _source(database, ConnectionPool)
        options = _options(attempts, lock_timeout, timeout, prepare)
        side = Owned(Pool(source, options, pool_size and _SIDE_POOL_SIZE), options)
        pool = Pool(source, options, pool_size, source.users_pool)
        self._owned = Owned(pool, options, gathered(side, _SIDE_POOL_SIZE))
        super().__init__(gathered(self._owned, getattr(source.users_pool, "max_size", pool_size)))

    def using(self, connection: object) -> Transaction[Executor]:
        """Calls inside your transaction, which pgweir never commits, rolls back or retries.

        It takes a connection of psycopg, Django or SQLAlchemy, or a Session, and raises
        InvalidArgument for anything else. Side calls, such as rate limit hits, commit by
        themselves on a second connection to that same database.
        """

        def side() -> Executor:
            source, parameters = self._owned.pool.source, link.parameters()
            if not source.knows_address:
                source()
            if source.covers(connection, parameters):
                return self._owned.side
            return _elsewhere(self._owned.options, **parameters)

        link = link_to(connection)
        return Transaction(Borrowed(link, self._owned.options, side), connection)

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
                lambda: self._owned.transact(lambda inner: work(Transaction(inner)), isolation)
            )

    def connect(self) -> psycopg.Connection[Any]:
        """A new connection to the same database, outside the pool. It is yours to close."""
        connection = self._owned.pool.connect()
        if role := self._owned.pool.source.role():
            connection.execute(_SET_ROLE.format(sql.Identifier(role)))
        return connection

    def close(self) -> None:
        """Closes the connections that pgweir opened. A later call opens new ones.

        It first waits up to five seconds for the server to have all that blocks have used.
        """
        Keeper.of(self._owned.for_keeper()).drain()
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
        database: Database | AsyncConnectionPool[Any] | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        timeout: timedelta | None = None,
        prepare: bool = True,
        gather: bool = True,
    ) -> None:
        def gathered(owned: AsyncOwned, size: int) -> AsyncExecutor:
            return AsyncGathering(owned, _lines(options, size)) if flag("gather", gather) else owned

        source = _source(database, AsyncConnectionPool)
        options = _options(attempts, lock_timeout, timeout, prepare)
        side = AsyncOwned(AsyncPool(source, options, pool_size and _SIDE_POOL_SIZE), options)
        pool = AsyncPool(source, options, pool_size, source.users_pool)
        self._owned = AsyncOwned(pool, options, gathered(side, _SIDE_POOL_SIZE))
        super().__init__(gathered(self._owned, getattr(source.users_pool, "max_size", pool_size)))

    def using(self, connection: object) -> Transaction[AsyncExecutor]:
        """As `Weir.using`, for an async connection of psycopg or SQLAlchemy, or an AsyncSession."""

        async def side() -> AsyncExecutor:
            source, parameters = self._owned.pool.source, await link.parameters()
            if not source.knows_address:
                await source.parameters_async()
            if source.covers(connection, parameters):
                return self._owned.side
            return _async_elsewhere(self._owned.options, **parameters)

        link = async_link_to(connection)
        return Transaction(AsyncBorrowed(link, self._owned.options, side), connection)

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
                lambda: self._owned.transact(lambda inner: work(Transaction(inner)), isolation)
            )

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        """A new connection to the same database, outside the pool. It is yours to close."""
        connection = await self._owned.pool.connect()
        if role := self._owned.pool.source.role():
            await connection.execute(_SET_ROLE.format(sql.Identifier(role)))
        return connection

    async def close(self) -> None:
        """As `Weir.close`, for the connections that pgweir opened in this event loop."""
        try:
            await despite_cancellation(self._drain())
        finally:
            await despite_cancellation(self._owned.close())

    async def _drain(self, process_ends: bool = False) -> None:
        if keeper := Keeper.of(await self._owned.for_keeper()):
            await asyncio.to_thread(keeper.drain, process_ends)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _source(database: Any, pool_class: type) -> Source:
    if database is None:
        return DefaultSource(os.environ.get("PGWEIR_DSN", ""))
    if isinstance(database, pool_class):
        return Source.like(database)
    if isinstance(database, Source):
        return database
    if not (isinstance(database, str | Mapping) or callable(database)):
        raise InvalidArgument(
            f"expected a DSN, a function or a {pool_class.__name__}, not {type(database).__name__}"
        )
    return Source(database)


def _options(
    attempts: int, lock_timeout: timedelta, timeout: timedelta | None, prepare: bool
) -> Options:
    lock_seconds = _seconds("lock_timeout", lock_timeout)
    seconds = lock_seconds + 20 if timeout is None else _seconds("timeout", timeout)
    return Options(attempts, lock_seconds, seconds, prepare, latest_version())


def _seconds(name: str, timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta):
        raise wrong_type(name, "a timedelta", timeout)
    if timeout < timedelta(0):
        raise unfit(name, "must not be negative")
    return timeout.total_seconds() or math.inf


def _lines(options: Options, pool_size: int) -> Callable[[], Lines]:
    """Locked keys get up to half of a pool."""
    return partial(Lines, options.lock_timeout, options.timeout, max((pool_size or 10) // 2, 1))


@lru_cache(maxsize=32)
def _elsewhere(options: Options, /, **parameters: str) -> Executor:
    """For side calls to another database than the client's. Each opens a connection."""
    return Owned(Pool(Source(parameters), options, 0), options)


@lru_cache(maxsize=32)
def _async_elsewhere(options: Options, /, **parameters: str) -> AsyncExecutor:
    return AsyncOwned(AsyncPool(Source(parameters), options, 0), options)
