"""The private names of psycopg that pgweir uses."""

from typing import Any


def number_statements_from(connection: Any, start: int) -> None:
    """Sets the number in the name of the next statement that psycopg prepares."""
    connection._prepared._prepared_idx = start
