"""The private names of psycopg-pool that pgweir uses."""

from typing import Any


def configure_of(pool: Any) -> Any:
    """The function that the pool was given as `configure`, or None."""
    return pool._configure


def pool_of(connection: object) -> object:
    """The pool that has lent this connection, or None."""
    return getattr(connection, "_pool", None)
