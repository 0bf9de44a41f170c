"""What is asked once on each connection: schema version, isolation, and whether it has a pooler.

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

from pgweir.calls.call import Rows
from pgweir.calls.executor import awaited
from pgweir.compat.psycopg import number_statements_from
from pgweir.db import driver
from pgweir.db.options import Options
from pgweir.db.waiting import entered
from pgweir.errors import SchemaMissing

_PID = "select pg_catalog.pg_backend_pid()"
QUESTION = """select pg_catalog.concat_ws(' ', pg_catalog.pg_backend_pid(), weir.schema_version(),
    pg_catalog.current_setting('default_transaction_isolation'))"""


@dataclass(frozen=True, slots=True)
class Answer:
    """What a connection said to QUESTION."""

    is_direct: bool
    schema_version: int
    isolation: str


_answers: WeakKeyDictionary[Any, Answer] = WeakKeyDictionary()


def known(connection: object, options: Options) -> Answer | None:
    """The kept answer to QUESTION. An old schema is asked again, since it may be migrated."""
    answer = _answers.get(connection)
    return answer if answer and answer.schema_version >= options.schema_version else None


def record(connection: object, rows: Rows, options: Options) -> Answer:
    """Keeps the answer to QUESTION, and raises SchemaMissing if the schema is too old."""
    *numbers, isolation = rows[0].split(maxsplit=2)
    pid, version = map(int, numbers)
    if version < options.schema_version:
        raise SchemaMissing(
            f"pgweir's schema is at version {version}, and this package needs version "
            f"{options.schema_version}; run `pgweir migrate`"
        )
    direct = isinstance(connection, psycopg.BaseConnection) and connection.info.backend_pid == pid
    if direct:
        name_statements_uniquely(connection)
    answer = _answers[connection] = Answer(direct, version, isolation)
    return answer


async def is_direct(connection: Any) -> bool:
    """Whether an idle connection reaches the server with no pooler between."""
    async with entered(nullcontext() if connection.autocommit else connection.transaction()):
        cursor = await awaited(driver.cursor(connection).execute(_PID, prepare=False))
        return bool(await awaited(cursor.fetchone()) == connection.info.backend_pid)


def name_statements_uniquely(connection: Any) -> None:
    """Gives the statements that psycopg prepares from now on names that no other client has."""
    # psycopg numbers every connection's statements from 0. With a random start, no two clients
    # share a name, so a pooler that went unnoticed causes an error and never a wrong statement.
    number_statements_from(connection, secrets.randbits(96))
