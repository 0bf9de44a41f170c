"""Calls on Django's own connection, and so inside its `atomic()` blocks."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction
from psycopg.conninfo import make_conninfo

from pgweir.client import Transaction, Weir
from pgweir.db import driver
from pgweir.db.call import Rows
from pgweir.db.executor import Executor

_NOT_FOR_LIBPQ = {"context", "cursor_factory", "prepare_threshold", "row_factory"}


def get_weir(alias: str = DEFAULT_DB_ALIAS) -> Transaction[Executor]:
    """A client on this thread's connection to that database.

    The few calls that must commit by themselves open a connection and close it again, so none is
    left to keep Django from dropping a test database.
    """
    connection = connections[alias]
    parameters = connection.get_connection_params()
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = re.sub(r"([\\ ])", r"\\\1", role)
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}"
    libpq = tuple((key, value) for key, value in parameters.items() if key not in _NOT_FOR_LIBPQ)
    return _unpooled(libpq).using(connection)


@cache
def _unpooled(parameters: tuple[tuple[str, Any], ...]) -> Weir:
    return Weir(make_conninfo(**dict(parameters)), pool_size=0, prepare=False)


def fetch(connection: Any, sql: str, arguments: Sequence[object]) -> Rows:
    try:
        with connection.cursor() as cursor:
            cursor.execute(
                re.sub(r"\$(\d+)", r"%(p\1)s", sql), driver.by_name(driver.untyped(arguments))
            )
            return [row[0] for row in cursor.fetchall()]
    except Error as error:
        driver.reraise(error)


def transaction_if_none(connection: Any) -> AbstractContextManager[object]:
    return transaction.atomic(connection.alias) if connection.get_autocommit() else nullcontext()
