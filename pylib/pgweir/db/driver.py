"""Sends one statement on a psycopg connection, whatever its row factory and cursor class."""

from collections.abc import Sequence
from typing import Any, NoReturn

import psycopg
from psycopg.rows import scalar_row

from pgweir.db.call import Rows
from pgweir.errors import InvalidArgument, from_server


def fetch(connection: psycopg.Connection[Any], sql: str, arguments: Sequence[object]) -> Rows:
    cursor = psycopg.RawCursor(connection, row_factory=scalar_row)
    try:
        return cursor.execute(sql, _untyped(arguments)).fetchall()
    except psycopg.Error as error:
        reraise(error)


async def fetch_async(
    connection: psycopg.AsyncConnection[Any], sql: str, arguments: Sequence[object]
) -> Rows:
    cursor = psycopg.AsyncRawCursor(connection, row_factory=scalar_row)
    try:
        await cursor.execute(sql, _untyped(arguments))
        return await cursor.fetchall()
    except psycopg.Error as error:
        reraise(error)


def _untyped(arguments: Sequence[object]) -> list[object]:
    # psycopg would pick a number's type by its size. As text it takes the parameter's type, so a
    # wrong or oversized value is reported as such, and not as a function that does not exist.
    return [str(value) if isinstance(value, int) else value for value in arguments]


def reraise(error: psycopg.Error) -> NoReturn:
    """Raises our exception for this error if there is one, and else the error itself."""
    if error.sqlstate:
        diag = error.diag
        if ours := from_server(
            error.sqlstate, diag.message_primary or "", diag.message_detail, diag.context
        ):
            raise ours from error
    elif isinstance(error, psycopg.DataError):
        raise InvalidArgument(str(error)) from error
    raise error
