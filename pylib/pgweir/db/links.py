"""A link is the way to send a statement on a connection that someone else owns."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, Protocol

import psycopg

from pgweir.db import driver, greeting
from pgweir.db.call import Call, Rows
from pgweir.db.cancellation import finish_cancel_requests
from pgweir.db.options import Options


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


class AsyncLink(Protocol):
    """`Link` for asyncio."""

    async def driver_connection(self) -> object: ...
    async def parameters(self) -> dict[str, str]: ...
    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows: ...
    def transaction_if_none(self) -> AbstractAsyncContextManager[object]: ...
    async def is_broken(self) -> bool: ...


def send(link: Link, call: Call[Any], sql: str, options: Options) -> Rows:
    """Sends the call as `sql`, after the greeting if this connection has had none."""
    connection = link.driver_connection()
    if greeting.is_due(connection, call, options):
        greeting.record(connection, link.fetch(greeting.QUESTION, (), False), options)
    return link.fetch(sql, call.arguments, greeting.may_prepare(connection, options))


async def send_async(link: AsyncLink, call: Call[Any], sql: str, options: Options) -> Rows:
    """`send` for asyncio."""
    connection = await link.driver_connection()
    finish_cancel_requests(connection)
    if greeting.is_due(connection, call, options):
        greeting.record(connection, await link.fetch(greeting.QUESTION, (), False), options)
    return await link.fetch(sql, call.arguments, greeting.may_prepare(connection, options))


class PsycopgLink(Link):
    """A psycopg connection."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection

    def driver_connection(self) -> object:
        return self._connection

    def parameters(self) -> dict[str, str]:
        return driver.parameters(self._connection)

    def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        return driver.fetch(self._connection, sql, arguments, prepare)

    def transaction_if_none(self) -> AbstractContextManager[object]:
        return self._connection.transaction() if _autocommits(self._connection) else nullcontext()

    def is_broken(self) -> bool:
        return self._connection.closed


class AsyncPsycopgLink(AsyncLink):
    """An async psycopg connection."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        finish_cancel_requests(connection)
        self._connection = connection

    async def driver_connection(self) -> object:
        return self._connection

    async def parameters(self) -> dict[str, str]:
        return driver.parameters(self._connection)

    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        return await driver.fetch_async(self._connection, sql, arguments, prepare)

    def transaction_if_none(self) -> AbstractAsyncContextManager[object]:
        return self._connection.transaction() if _autocommits(self._connection) else nullcontext()

    async def is_broken(self) -> bool:
        return self._connection.closed


def _autocommits(connection: psycopg.BaseConnection[Any]) -> bool:
    is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    return connection.autocommit and is_idle
