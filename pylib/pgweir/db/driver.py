"""What every link needs to send a statement, and to read its rows and errors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import psycopg
from psycopg.rows import scalar_row

from pgweir.calls.call import Rows
from pgweir.errors import InvalidArgument, WeirError, from_server


@contextmanager
def preparing(connection: object, allowed: bool) -> Iterator[None]:
    """Unless allowed, keeps psycopg from preparing the statements that a framework sends."""
    if allowed or not isinstance(connection, psycopg.BaseConnection):
        yield
        return
    threshold, connection.prepare_threshold = connection.prepare_threshold, None
    try:
        yield
    finally:
        connection.prepare_threshold = threshold


def cursor(connection: Any) -> Any:
    """A cursor of the connection's kind, plain or async, for $1 parameters and one column."""
    is_async = isinstance(connection, psycopg.AsyncConnection)
    kind = psycopg.AsyncRawCursor if is_async else psycopg.RawCursor
    return kind(connection, row_factory=scalar_row)


def as_text(rows: Sequence[Any]) -> Rows:
    """Under the SQL_ASCII encoding, psycopg sends text as UTF-8 but gives it back as bytes."""
    return [row.decode(errors="replace") if isinstance(row, bytes) else row for row in rows]


def parameters(connection: Any) -> dict[str, str]:
    """The libpq parameters of a psycopg connection, with its password."""
    return libpq_options(connection.pgconn.info)


def libpq_options(options: Iterable[psycopg.pq.ConninfoOption]) -> dict[str, str]:
    """The options that have a value, by name."""
    return {option.keyword.decode(): option.val.decode() for option in options if option.val}


def untyped(arguments: Sequence[object]) -> list[object]:
    """The arguments, with whole numbers as text."""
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
        if isinstance(cause, UnicodeEncodeError):
            character = cause.object[cause.start]
            return InvalidArgument(f"the connection's encoding cannot hold {character!a}")
        cause = cause.__cause__
    return None


def means_lost(connection: psycopg.BaseConnection[Any], error: BaseException) -> bool:
    """Whether this error says no more than that the connection has been lost."""
    # If the server hangs up just after it has answered BEGIN or COMMIT, psycopg sees two answers
    # to one command, and raises a bare InternalError.
    return connection.closed and (
        isinstance(error, psycopg.OperationalError) or type(error) is psycopg.InternalError
    )


def reraise(error: Exception) -> NoReturn:
    """Raises our exception for this error if there is one, or else the error itself."""
    if ours := translated(error):
        raise ours from error
    raise error
