"""A link is the way to send a statement on a connection that someone else owns."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from typing import Any

import psycopg

from pgweir.calls.call import Rows
from pgweir.calls.cancellation import cancelled_once
from pgweir.calls.executor import AsyncExecutor
from pgweir.compat.psycopg_pool import pool_of
from pgweir.db import driver, probe
from pgweir.db.options import Options
from pgweir.db.waiting import entered
from pgweir.errors import InvalidArgument


class Link(ABC):
    """One kind of connection, such as a driver's or a framework's. A plain one's methods block."""

    @abstractmethod
    async def driver_connection(self) -> object:
        """The driver's own connection, on which the next statement will go."""

    @abstractmethod
    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        """Sends one statement. Unless `prepare` is true, the driver must not prepare it."""

    @abstractmethod
    def transaction_if_none(self) -> AbstractAsyncContextManager[object]:
        """Opens a transaction in autocommit mode, where locks would end with each statement."""

    @abstractmethod
    async def is_broken(self) -> bool:
        """Whether the connection is lost, or its framework will send nothing until a rollback."""

    async def parameters(self) -> dict[str, str]:
        """The libpq parameters that open another connection to the same database."""
        return driver.parameters(await self.driver_connection())

    def own_side(self, options: Options) -> AsyncExecutor | None:
        """Where side calls must go just now, if not to a second connection."""
        return None

    def guarded(self, sending: Coroutine[Any, Any, Rows]) -> Awaitable[Rows]:
        """A statement, with whatever care for cancellation the connection needs."""
        return sending

    async def send(self, sql: str, arguments: Sequence[object], options: Options) -> Rows:
        """Sends the statement, after the probe if this connection has had none."""
        answer = probe.known(connection := await self.driver_connection(), options)
        if not answer and "weir.schema_version()" not in sql:
            answer = probe.record(connection, await self.fetch(probe.QUESTION, (), False), options)
        may_prepare = options.prepare and answer is not None and answer.is_direct
        return await self.fetch(sql, arguments, may_prepare)


class PsycopgLink(Link):
    """A psycopg connection, plain or async, whatever its row factory and cursor class."""

    def __init__(self, connection: Any, cursor: Any = None) -> None:
        self._connection, self._pool, self._cursor = connection, pool_of(connection), cursor
        self._is_async = isinstance(connection, psycopg.AsyncConnection)

    def _still_lent(self) -> Any:
        if self._pool is not pool_of(self._connection):
            raise InvalidArgument(
                "the connection that this came from is back in its pool; use the client itself",
                {"code": "transaction_ended"},
            )
        return self._connection

    async def driver_connection(self) -> object:
        return self._still_lent()

    async def parameters(self) -> dict[str, str]:
        return driver.parameters(self._connection)

    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        cursor = self._cursor or driver.cursor(self._connection)
        try:
            sent = cursor.execute(
                sql, driver.untyped(arguments), prepare=None if prepare else False
            )
            rows = await (await sent).fetchall() if self._is_async else sent.fetchall()
            return driver.as_text(rows)
        except (psycopg.Error, UnicodeEncodeError) as error:
            driver.reraise(error)

    def transaction_if_none(self) -> AbstractAsyncContextManager[object]:
        connection = self._still_lent()
        is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        autocommits = connection.autocommit and is_idle
        return entered(connection.transaction()) if autocommits else nullcontext()

    async def is_broken(self) -> bool:
        return bool(self._connection.closed)

    def guarded(self, sending: Coroutine[Any, Any, Rows]) -> Awaitable[Rows]:
        return cancelled_once(sending) if self._is_async else sending


class OwnConnection(psycopg.Connection[Any]):
    """A connection of pgweir's pool. It keeps a cursor, which spares a tenth of a call's time."""

    @cached_property
    def link(self) -> PsycopgLink:
        """The link for whoever has taken the connection from the pool."""
        return PsycopgLink(self, driver.cursor(self))
