"""The two clients. They offer the same calls, and differ in who waits."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import psycopg
from psycopg import sql
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from pgweir.adapters import async_link_to, link_to
from pgweir.admission.calls import AdmissionCalls
from pgweir.blocks.keeper import Keeper
from pgweir.calls.cancellation import despite_cancellation
from pgweir.calls.executor import AsyncExecutor, Executor, at_once, awaited, finished, ready
from pgweir.calls.group import E
from pgweir.calls.values import flag, unfit, wrong_type
from pgweir.credits.books import BookCalls
from pgweir.credits.calls import CreditCalls
from pgweir.credits.subscriptions import SubscriptionCalls
from pgweir.db.borrowed import Borrowed
from pgweir.db.links import Link
from pgweir.db.options import Isolation, Options
from pgweir.db.owned import InTransaction, Owned
from pgweir.db.pools import AsyncPool, Connection, Pool, ThreadPool
from pgweir.db.retries import DEFAULT_ATTEMPTS, Attempts, retried
from pgweir.db.sources import Database, DefaultSource, NodeSource, Source
from pgweir.errors import InvalidArgument
from pgweir.gathering.lines import Lines
from pgweir.gathering.tasks import AsyncGathering
from pgweir.gathering.threads import Gathering
from pgweir.gathering.workers import Node, ToWorkers
from pgweir.jobs.calls import JobCalls
from pgweir.jobs.groups import JobGroupCalls
from pgweir.jobs.periodic import PeriodicCalls
from pgweir.lifecycles.calls import LifecycleCalls
from pgweir.limits.calls import LimitCalls
from pgweir.operations.calls import OperationCalls
from pgweir.redactions import RedactionCalls
from pgweir.schema import latest_version

T = TypeVar("T")
UsersPool = TypeVar("UsersPool")
_SIDE_POOL_SIZE = 4
_SET_ROLE = sql.SQL("set role {}")
_DEFAULT_LOCK_TIMEOUT = timedelta(seconds=10)


class Calls(
    CreditCalls[E],
    SubscriptionCalls[E],
    BookCalls[E],
    RedactionCalls[E],
    LimitCalls[E],
    AdmissionCalls[E],
    JobCalls[E],
    JobGroupCalls[E],
    PeriodicCalls[E],
    LifecycleCalls[E],
    OperationCalls[E],
):
    """Everything that can be asked of pgweir."""


class Transaction(Calls[E]):
    """The same calls inside one transaction."""

    def __init__(self, executor: E, connection: Any) -> None:
        super().__init__(executor)
        self._connection = connection

    @property
    def connection(self) -> Any:
        """The transaction's connection, for your own SQL."""
        given = self._connection
        return given.connection if isinstance(given, InTransaction) else given


class _Client(Calls[E], Generic[E, UsersPool]):
    """What the two clients do alike."""

    _pool_class: ClassVar[type[Pool]]
    _gathering: ClassVar[type[Gathering | AsyncGathering]]
    _link_to: ClassVar[Callable[[object], Link]]

    def __init__(
        self,
        database: Database | UsersPool | None = None,
        *,
        pool_size: int = 10,
        attempts: int = DEFAULT_ATTEMPTS,
        lock_timeout: timedelta = _DEFAULT_LOCK_TIMEOUT,
        timeout: timedelta | None = None,
        prepare: bool = True,
        gather: bool = True,
        route: bool = False,
    ) -> None:
        def gathered(owned: Owned, size: int) -> AsyncExecutor:
            return (
                self._gathering(owned, _lines(options, size)) if flag("gather", gather) else owned
            )

        def on_worker(node: Node) -> AsyncExecutor:
            worker = Owned(self._pool_class(NodeSource(source, *node), options, pool_size))
            return gathered(worker, pool_size)

        source = _source(database, self._pool_class.psycopg_pool)
        options = _options(attempts, lock_timeout, timeout, prepare)
        side = Owned(self._pool_class(source, options, pool_size and _SIDE_POOL_SIZE))
        pool = self._pool_class(source, options, pool_size, source.users_pool)
        self._core = Owned(pool, gathered(side, _SIDE_POOL_SIZE))
        self._owned = self._faced(self._core)
        size = getattr(source.users_pool, "max_size", pool_size)
        executor = gathered(self._core, size)
        if flag("route", route):
            executor = ToWorkers(executor, on_worker)
        super().__init__(self._faced(executor))
        self._closing = self._executor

    def _faced(self, inner: AsyncExecutor) -> E:
        return cast(E, self._pool_class.waiting.executor(inner))

    def using(self, connection: object) -> Transaction[E]:
        """Calls inside your transaction, which pgweir never commits, rolls back or retries.

        `Weir` takes a connection of psycopg, Django or SQLAlchemy, or a Session. `AsyncWeir` takes
        an async connection of psycopg or SQLAlchemy, or an AsyncSession. Anything else raises
        InvalidArgument. Side calls, such as rate limit hits, commit by themselves on a second
        connection to that same database.
        """

        async def side() -> AsyncExecutor:
            pool, parameters = self._core.pool, await link.parameters()
            if not pool.source.knows_address:
                await pool.source.parameters(pool.waiting)
            if pool.source.covers(connection, parameters):
                return self._core.side
            return _elsewhere(type(pool), pool.options, **parameters)

        link = type(self)._link_to(connection)
        return Transaction(self._faced(Borrowed(link, self._core.options, side)), connection)

    async def _run(
        self,
        work: Callable[[Transaction[E]], Awaitable[T]],
        isolation: Isolation | None,
        attempts: int | None,
    ) -> T:
        def inside(inner: InTransaction) -> Awaitable[T]:
            return work(Transaction(self._faced(inner), inner))

        core = self._core
        loop = Attempts(core.options.attempts if attempts is None else attempts)
        return await retried(lambda: core.transact(inside, isolation), loop, core.pool.waiting)

    async def _connect(self) -> Connection:
        connection = await self._core.pool.connect(self._core.options.deadline())
        if role := self._core.pool.source.role():
            await awaited(connection.execute(_SET_ROLE.format(sql.Identifier(role))))
        return connection


class Weir(_Client[Executor, ConnectionPool[Any]]):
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
        route: On Citus, whether to send each credit, limit and admission call straight to its
            key's worker, with a pool for each.
    """

    _pool_class, _gathering, _link_to = ThreadPool, Gathering, link_to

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
        run = self._run(lambda tx: ready(finished(work(tx), "use AsyncWeir")), isolation, attempts)
        return at_once(run)

    def connect(self) -> psycopg.Connection[Any]:
        """A new connection to the same database, outside the pool. It is yours to close."""
        return cast("psycopg.Connection[Any]", at_once(self._connect()))

    def close(self) -> None:
        """Closes the connections that pgweir opened. A later call opens new ones.

        It first waits up to five seconds for the server to have all that blocks have used.
        """
        Keeper.of(self._owned.for_keeper()).drain()
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncWeir(_Client[AsyncExecutor, AsyncConnectionPool[Any]]):
    """`Weir` for asyncio: the same arguments and calls, awaited.

    It keeps a pool for each event loop. A call may be cancelled at any await without losing a
    connection, but one that had already reached the server may still have been committed.
    """

    _pool_class, _gathering, _link_to = AsyncPool, AsyncGathering, async_link_to

    async def run(
        self,
        work: Callable[[Transaction[AsyncExecutor]], Awaitable[T]],
        *,
        isolation: Isolation | None = None,
        attempts: int | None = None,
    ) -> T:
        """Awaits `work(tx)` in one transaction, and again from the start after a conflict."""
        return await self._run(work, isolation, attempts)

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        """A new connection to the same database, outside the pool. It is yours to close."""
        return cast("psycopg.AsyncConnection[Any]", await self._connect())

    async def close(self) -> None:
        """As `Weir.close`, for the connections that pgweir opened in this event loop."""
        try:
            await despite_cancellation(self._drain())
        finally:
            await despite_cancellation(self._closing.close())

    async def _drain(self) -> None:
        if keeper := Keeper.of(await self._owned.for_keeper()):
            await asyncio.to_thread(keeper.drain)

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
def _elsewhere(pool_class: type[Pool], options: Options, /, **parameters: str) -> Owned:
    """For side calls to another database than the client's. Each opens a connection."""
    return Owned(pool_class(Source(parameters), options, 0))
