"""A client on Django's own connection, and so inside its `atomic()` blocks."""

import re
from functools import lru_cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from psycopg.conninfo import make_conninfo

from pgweir.client import Transaction, Weir
from pgweir.db.executor import Executor

_NOT_FOR_LIBPQ = {"context", "cursor_factory", "prepare_threshold", "row_factory"}


def get_weir(alias: str = DEFAULT_DB_ALIAS) -> Transaction[Executor]:
    """A client on this thread's connection to that database.

    Each side call opens a connection and closes it again, so none is left to keep Django from
    dropping a test database.
    """
    connection = connections[alias]
    parameters = connection.get_connection_params()
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = re.sub(r"([\\ ])", r"\\\1", role)
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}"
    libpq = tuple((key, value) for key, value in parameters.items() if key not in _NOT_FOR_LIBPQ)
    return _unpooled(libpq).using(connection)


@lru_cache(maxsize=64)
def _unpooled(parameters: tuple[tuple[str, Any], ...]) -> Weir:
    return Weir(make_conninfo(**dict(parameters)), pool_size=0, prepare=False)
