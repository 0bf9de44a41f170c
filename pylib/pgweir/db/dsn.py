"""Connecting, with errors that never repeat a password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgweir.errors import InvalidArgument, Unavailable

OWN_SETTINGS: dict[str, Any] = {
    "autocommit": True,
    "prepare_threshold": None,
    "client_encoding": "UTF8",
}
"""For pgweir's own connections. They are safe behind a pooler, and in any server encoding."""


def checked(dsn: str) -> str:
    """Refuses a malformed DSN before libpq can quote parts of it in a message."""
    try:
        parts = {name: str(value) for name, value in conninfo_to_dict(dsn).items()}
    except (psycopg.Error, ValueError):
        raise InvalidArgument(
            "the DSN is malformed; expected postgresql://user@host/database or key=value pairs"
        ) from None
    # An unescaped @ or / in a URL's password shifts the rest of it into these parts.
    host = parts.get("host", "")
    if (
        ("@" in host and host[0] not in "/@")
        or not re.fullmatch(r"[\d,]*", parts.get("port", ""))
        or re.match(r"\w+://[^/@]*:[^/@]*/[^?]*@", dsn)
    ):
        raise InvalidArgument(
            "the DSN's host or port is malformed; in a URL, percent-encode @ and / in the password"
        )
    return dsn


def unavailable(error: BaseException) -> Unavailable:
    """Our exception for a failure to connect."""
    cause = str(error).strip().partition("\n")[0]
    return Unavailable(f"cannot connect to PostgreSQL: {cause}")


def connect(dsn: str, **options: Any) -> psycopg.Connection[Any]:
    """A connection outside any pool, in autocommit mode, that prepares no statements."""
    try:
        return psycopg.connect(checked(dsn), **{**OWN_SETTINGS, **options})
    except psycopg.OperationalError as error:
        raise unavailable(error) from None
