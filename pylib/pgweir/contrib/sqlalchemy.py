"""pgweir on SQLAlchemy's connections and Sessions, and in Alembic migrations.

Calls go through SQLAlchemy itself, never round it to the driver: a statement that it has not seen
would be lost at `commit()`.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, TextClause, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, scoped_session

from pgweir.db import driver
from pgweir.db.call import Rows
from pgweir.errors import InvalidArgument
from pgweir.schema import install_sql

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession


def install() -> TextClause:
    """For `op.execute(...)`: installs or upgrades pgweir, and does nothing if it is up to date."""
    return text(re.sub(r"(?<![:\w\\]):(?=\w+\b(?!:))", r"\\:", install_sql()))


def fetch(target: object, sql: str, arguments: Sequence[object]) -> Rows:
    connection = _connection_of(target)
    values = arguments if connection.dialect.driver == "asyncpg" else driver.untyped(arguments)
    try:
        return connection.execute(_statement(sql), driver.by_name(values)).scalars().all()
    except DBAPIError as error:
        driver.reraise(error)


async def fetch_async(
    target: "AsyncConnection | AsyncSession", sql: str, arguments: Sequence[object]
) -> Rows:
    return await target.run_sync(fetch, sql, arguments)


def _connection_of(target: Any) -> Connection:
    if isinstance(target, Session | scoped_session):
        if target.autoflush:
            target.flush()  # so that a subject that was only added is there to be found
        return target.connection()
    if not isinstance(target, Connection):
        raise InvalidArgument(f"Weir cannot use a {type(target).__name__} as a connection")
    return target


@lru_cache(maxsize=1024)
def _statement(sql: str) -> TextClause:
    return text(re.sub(r"\$(\d+)", r":p\1", sql))
