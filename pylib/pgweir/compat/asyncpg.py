"""The private names of asyncpg that pgweir uses."""

from pathlib import PurePath
from typing import Any


def parameters(connection: Any) -> dict[str, str]:
    """The libpq parameters that lead to the same database as this connection, as the same user."""
    address, given = connection._addr, connection._params
    if isinstance(address, str):
        socket = PurePath(address)
        address = socket.parent, socket.suffix.removeprefix(".")
    found = {
        "host": str(address[0]),
        "port": str(address[1]),
        "dbname": given.database,
        "user": given.user,
        "password": given.password,
        "sslmode": given.sslmode and given.sslmode.name.replace("_", "-"),
    }
    return {name: value for name, value in found.items() if isinstance(value, str)}
