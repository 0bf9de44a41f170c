"""What is asked once on each connection: the schema's version, and whether a pooler is between.

A pooler hands one server connection to many clients, so a statement that one of them prepared may
be missing, or may be another's. It also makes up the process id that it reports on connecting,
which therefore differs from `pg_backend_pid()`. Statements are prepared only where the two agree.
"""

import secrets
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg.rows import scalar_row

from pgweir.calls.call import Rows
from pgweir.compat.psycopg import number_statements_from
from pgweir.db.options import Options
from pgweir.errors import SchemaMissing

_PID = "select pg_catalog.pg_backend_pid()"
QUESTION = "select pg_catalog.concat(pg_catalog.pg_backend_pid(), ' ', weir.schema_version())"


@dataclass(frozen=True, slots=True)
class _Answer:
    is_direct: bool
    schema_version: int


_answers: WeakKeyDictionary[Any, _Answer] = WeakKeyDictionary()


def is_due(connection: object, sql: str, options: Options) -> bool:
    """Whether QUESTION must go first. An old schema is asked again, since it may be migrated."""
    answer = _answers.get(connection)
    if answer and answer.schema_version >= options.schema_version:
        return False
    return "weir.schema_version()" not in sql


def record(connection: object, rows: Rows, options: Options) -> None:
    """Keeps the answer to QUESTION, and raises SchemaMissing if the schema is too old."""
    pid, version = map(int, rows[0].split())
    if version < options.schema_version:
        raise SchemaMissing(
            f"pgweir's schema is at version {version}, and this package needs version "
            f"{options.schema_version}; run `pgweir migrate`"
        )
    direct = isinstance(connection, psycopg.BaseConnection) and connection.info.backend_pid == pid
    if direct:
        name_statements_uniquely(connection)
    _answers[connection] = _Answer(direct, version)


def may_prepare(connection: object, options: Options) -> bool:
    """Whether the driver may prepare our statements on this connection, as its settings say."""
    answer = _answers.get(connection)
    return options.prepare and answer is not None and answer.is_direct


def is_direct(connection: psycopg.Connection[Any]) -> bool:
    """Whether an idle connection reaches the server with no pooler between."""
    with nullcontext() if connection.autocommit else connection.transaction():
        rows = psycopg.Cursor(connection, row_factory=scalar_row).execute(_PID, prepare=False)
        return rows.fetchone() == connection.info.backend_pid


async def is_direct_async(connection: psycopg.AsyncConnection[Any]) -> bool:
    """`is_direct` for asyncio."""
    async with nullcontext() if connection.autocommit else connection.transaction():
        rows = psycopg.AsyncCursor(connection, row_factory=scalar_row)
        await rows.execute(_PID, prepare=False)
        return await rows.fetchone() == connection.info.backend_pid


def name_statements_uniquely(connection: Any) -> None:
    """Gives the statements that psycopg prepares from now on names that no other client has."""
    # psycopg numbers every connection's statements from 0. With a random start, no two clients
    # share a name, so a pooler that went unnoticed causes an error and never a wrong statement.
    number_statements_from(connection, secrets.randbits(96))
