"""Sends one statement on a psycopg connection, whatever its row factory and cursor class."""

from collections.abc import Sequence
from typing import Any, NoReturn

import psycopg
from psycopg.rows import scalar_row

from pgweir.db.call import Rows
from pgweir.errors import InvalidArgument, WeirError, from_server


def fetch(connection: psycopg.Connection[Any], sql: str, arguments: Sequence[object]) -> Rows:
    cursor = psycopg.RawCursor(connection, row_factory=scalar_row)
    try:
        return cursor.execute(sql, untyped(arguments)).fetchall()
    except psycopg.Error as error:
        reraise(error)


async def fetch_async(
    connection: psycopg.AsyncConnection[Any], sql: str, arguments: Sequence[object]
) -> Rows:
    cursor = psycopg.AsyncRawCursor(connection, row_factory=scalar_row)
    try:
        await cursor.execute(sql, untyped(arguments))
        return await cursor.fetchall()
    except psycopg.Error as error:
        reraise(error)


def untyped(arguments: Sequence[object]) -> list[object]:
    # psycopg would pick a number's type by its size. As text it takes the parameter's type, so a
    # wrong or oversized value is reported as such, and not as a function that does not exist.
    return [str(value) if isinstance(value, int) else value for value in arguments]


def by_name(arguments: Sequence[object]) -> dict[str, object]:
    """For frameworks, which want $1 written as a parameter named p1."""
    return {f"p{position}": value for position, value in enumerate(arguments, start=1)}


def translated(error: BaseException) -> WeirError | None:
    """Our exception for an error of psycopg or asyncpg, also from under a framework's wrapper."""
    cause: Any = error
    while cause is not None:
        if (diag := getattr(cause, "diag", None)) and diag.sqlstate:
            return from_server(
                diag.sqlstate, diag.message_primary, diag.message_detail, diag.context
            )
        if hasattr(cause, "sqlstate") and hasattr(cause, "context"):
            return from_server(cause.sqlstate, cause.args[0], cause.detail, cause.context)
        if isinstance(cause, psycopg.DataError):
            return InvalidArgument(str(cause))
        cause = cause.__cause__
    return None


def reraise(error: Exception) -> NoReturn:
    if ours := translated(error):
        raise ours from error
    raise error
