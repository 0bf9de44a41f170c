"""A link is the way to send a statement on a connection that someone else owns."""

from collections.abc import Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Protocol

import psycopg
from psycopg.rows import scalar_row

from pgweir.calls.call import Rows
from pgweir.calls.cancellation import cancelled_once
from pgweir.calls.executor import Executor
from pgweir.compat.psycopg_pool import pool_of
from pgweir.db import driver, probe
from pgweir.db.options import Options
from pgweir.errors import InvalidArgument


class Link(Protocol):
    """One kind of connection, such as a driver's or a framework's."""

    def driver_connection(self) -> object:
        """The driver's own connection, on which the next statement will go."""

    def parameters(self) -> dict[str, str]:
        """The libpq parameters that open another connection to the same database."""

    def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        """Sends one statement. Unless `prepare` is true, the driver must not prepare it."""

    def transaction_if_none(self) -> AbstractContextManager[object]:
        """Opens a transaction in autocommit mode, where locks would end with each statement."""

    def is_broken(self) -> bool:
        """Whether the connection is lost, or its framework will send nothing until a rollback."""

    def own_side(self, options: Options) -> Executor | None:
        """Where side calls must go just now, if not to a second connection."""
        return None


class AsyncLink(Protocol):
    """`Link` for asyncio."""

    async def driver_connection(self) -> object: ...
    async def parameters(self) -> dict[str, str]: ...
    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows: ...
    def transaction_if_none(self) -> AbstractAsyncContextManager[object]: ...
    async def is_broken(self) -> bool: ...

    async def guarded(self, sending: Coroutine[Any, Any, Rows]) -> Rows:
        """Awaits a statement, with whatever care for cancellation the connection needs."""
        return await sending


def send(link: Link, sql: str, arguments: Sequence[object], options: Options) -> Rows:
    """Sends the statement, after the probe if this connection has had none."""
    connection = link.driver_connection()
    if probe.is_due(connection, sql, options):
        probe.record(connection, link.fetch(probe.QUESTION, (), False), options)
    return link.fetch(sql, arguments, probe.may_prepare(connection, options))


async def send_async(
    link: AsyncLink, sql: str, arguments: Sequence[object], options: Options
) -> Rows:
    """`send` for asyncio."""
    connection = await link.driver_connection()
    if probe.is_due(connection, sql, options):
        probe.record(connection, await link.fetch(probe.QUESTION, (), False), options)
    return await link.fetch(sql, arguments, probe.may_prepare(connection, options))


class PsycopgLink(Link):
    """A psycopg connection, whatever its row factory and cursor class."""

    def __init__(
        self, connection: psycopg.Connection[Any], cursor: psycopg.RawCursor[Any] | None = None
    ) -> None:
        self._connection, self._pool, self._cursor = connection, pool_of(connection), cursor

    def driver_connection(self) -> object:
        return _still_lent(self._connection, self._pool)

    def parameters(self) -> dict[str, str]:
        return driver.parameters(self._connection)

    def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        cursor = self._cursor or psycopg.RawCursor(self._connection, row_factory=scalar_row)
        try:
            cursor.execute(sql, driver.untyped(arguments), prepare=None if prepare else False)
            return driver.as_text(cursor.fetchall())
        except (psycopg.Error, UnicodeEncodeError) as error:
            driver.reraise(error)

    def transaction_if_none(self) -> AbstractContextManager[object]:
        connection = _still_lent(self._connection, self._pool)
        return self._connection.transaction() if _autocommits(connection) else nullcontext()

    def is_broken(self) -> bool:
        return self._connection.closed


class OwnConnection(psycopg.Connection[Any]):
    """A connection of pgweir's pool. It keeps a cursor, which spares a tenth of a call's time."""

    @cached_property
    def link(self) -> PsycopgLink:
        """The link for whoever has taken the connection from the pool."""
        return PsycopgLink(self, psycopg.RawCursor(self, row_factory=scalar_row))


class AsyncPsycopgLink(AsyncLink):
    """An async psycopg connection."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection, self._pool = connection, pool_of(connection)

    async def driver_connection(self) -> object:
        return _still_lent(self._connection, self._pool)

    async def parameters(self) -> dict[str, str]:
        return driver.parameters(self._connection)

    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        cursor = psycopg.AsyncRawCursor(self._connection, row_factory=scalar_row)
        try:
            await cursor.execute(sql, driver.untyped(arguments), prepare=None if prepare else False)
            return driver.as_text(await cursor.fetchall())
        except (psycopg.Error, UnicodeEncodeError) as error:
            driver.reraise(error)

    def transaction_if_none(self) -> AbstractAsyncContextManager[object]:
        connection = _still_lent(self._connection, self._pool)
        return self._connection.transaction() if _autocommits(connection) else nullcontext()

    async def is_broken(self) -> bool:
        return self._connection.closed

    async def guarded(self, sending: Coroutine[Any, Any, Rows]) -> Rows:
        return await cancelled_once(sending)


def _still_lent(
    connection: psycopg.BaseConnection[Any], pool: object
) -> psycopg.BaseConnection[Any]:
    if pool is not pool_of(connection):
        raise InvalidArgument(
            "the connection that this came from is back in its pool; use the client itself",
            {"code": "transaction_ended"},
        )
    return connection


def _autocommits(connection: psycopg.BaseConnection[Any]) -> bool:
    is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    return connection.autocommit and is_idle
