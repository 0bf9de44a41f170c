"""Calls on SQLAlchemy's connections and Sessions.

They go through SQLAlchemy itself, never round it to the driver: a statement that it has not seen
would be lost at `commit()`.
"""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

from sqlalchemy import Connection, Engine, TextClause, text
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from pgweir.calls.call import Rows
from pgweir.compat import asyncpg
from pgweir.compat.sqlalchemy import binds_of, is_flushing
from pgweir.db import driver
from pgweir.db.links import Link
from pgweir.errors import InvalidArgument

T = TypeVar("T")


class SqlAlchemyLink(Link):
    """A Connection, a Session or a scoped_session."""

    TARGETS: ClassVar[tuple[type, ...]] = (Connection, Session, scoped_session)

    def __init__(self, target: Any) -> None:
        self._target = target

    async def _run(self, step: Callable[..., T], *arguments: object) -> T:
        """Calls `step` with the Connection or Session, and then these arguments."""
        target = self._target() if isinstance(self._target, scoped_session) else self._target
        return step(target, *arguments)

    async def driver_connection(self) -> object:
        return await self._run(lambda target: _flushed(target).connection.driver_connection)

    async def parameters(self) -> dict[str, str]:
        return await self._run(_parameters_of)

    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        return await self._run(_fetch, sql, arguments, prepare)

    @asynccontextmanager
    async def transaction_if_none(self) -> AsyncIterator[None]:
        connection = await self._run(_flushed)
        if not await self._run(lambda _: _autocommits(connection)):
            yield
            return
        try:
            await self._run(lambda _: connection.exec_driver_sql("begin"))
            yield
            await self._run(lambda _: connection.exec_driver_sql("commit"))
        finally:
            await self._clean_up(lambda _: _roll_back_if_open(connection))

    async def _clean_up(self, step: Callable[..., None]) -> None:
        await self._run(step)

    async def is_broken(self) -> bool:
        return await self._run(_is_broken)


def _flushed(target: Connection | Session) -> Connection:
    """The connection, with every pending edit written to it, since rules read the rows."""
    if isinstance(target, Connection):
        return target
    if not is_flushing(target):  # A flush event may make calls, and cannot start another flush.
        target.flush()
    return _connection_of(target)


def _parameters_of(target: Connection | Session) -> dict[str, str]:
    if isinstance(target, Connection):
        return _parameters(target)
    if target.in_transaction():
        return _parameters(_connection_of(target))
    # Asking the Session would begin its transaction, and the user's own begin() would fail.
    if isinstance(bind := _bind_of(target), Connection):
        return _parameters(bind)
    with bind.connect() as connection:
        return _parameters(connection)


def _fetch(target: Connection | Session, sql: str, given: Sequence[object], prepare: bool) -> Rows:
    connection = _flushed(target)
    values = given if connection.dialect.driver == "asyncpg" else driver.untyped(given)
    try:
        with driver.preparing(connection.connection.driver_connection, prepare):
            result = connection.execute(_statement(sql), driver.by_name(values))
        return driver.as_text(result.scalars().all())
    except (DBAPIError, UnicodeEncodeError) as error:
        driver.reraise(error)


def _is_broken(target: Connection | Session) -> bool:
    if isinstance(target, Connection):
        return target.invalidated
    return not target.is_active or (target.in_transaction() and _connection_of(target).invalidated)


def _autocommits(connection: Connection) -> bool:
    """Whether each statement would commit by itself, as in the AUTOCOMMIT isolation level."""
    dbapi_connection: Any = connection.connection.dbapi_connection
    return bool(dbapi_connection.autocommit) and not _in_transaction(connection)


def _roll_back_if_open(connection: Connection) -> None:
    """Ends a transaction that was begun in SQL, which SQLAlchemy does not know of."""
    if not connection.invalidated and _in_transaction(connection):
        connection.exec_driver_sql("rollback")


def _in_transaction(connection: Connection) -> bool:
    raw: Any = connection.connection.driver_connection
    if connection.dialect.driver == "asyncpg":
        return bool(raw.is_in_transaction())
    return bool(raw.info.transaction_status)


def _connection_of(session: Session) -> Connection:
    return session.connection(bind_arguments={"bind": _bind_of(session)})


def _bind_of(session: Session) -> Engine | Connection:
    """The Session's default bind, or else the only PostgreSQL one among its `binds`."""
    try:
        return session.get_bind()
    except UnboundExecutionError:
        found = {bind for bind in binds_of(session) if bind.dialect.name == "postgresql"}
    if len(found) != 1:
        raise InvalidArgument(
            f"this Session is bound to {len(found)} PostgreSQL databases; flush it, and pass "
            'session.connection(bind_arguments={"mapper": YourModel}) to say which one'
        )
    return found.pop()


def _parameters(connection: Connection) -> dict[str, str]:
    raw: Any = connection.connection.driver_connection
    if connection.dialect.driver == "asyncpg":
        return asyncpg.parameters(raw)  # The engine's URL may not be the whole truth.
    if connection.dialect.driver == "psycopg2":
        return {**raw.info.dsn_parameters, "password": raw.info.password or ""}
    return driver.parameters(raw)


@lru_cache(maxsize=1024)
def _statement(sql: str) -> TextClause:
    return text(re.sub(r"\$(\d+)", r":p\1", sql))
