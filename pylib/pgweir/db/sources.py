"""Where a client's connections come from. Every connection that pgweir opens asks its source."""

import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, ClassVar, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgweir.calls.executor import at_once
from pgweir.compat.psycopg_pool import configure_of, pool_of
from pgweir.db import driver
from pgweir.db.dsn import OWN_SETTINGS, checked
from pgweir.db.waiting import THREADS, Waiting
from pgweir.errors import InvalidArgument

Parameters = str | Mapping[str, Any]
"""A libpq string, or the keyword arguments of `psycopg.connect`."""
Database = Parameters | Callable[[], Parameters] | Callable[[], Awaitable[Parameters]]
"""Parameters, or a function that gives fresh ones for each new connection."""


class Source:
    """The parameters of each new connection, and how it is set up, as in a psycopg pool."""

    def __init__(
        self,
        database: Database,
        settings: Any = OWN_SETTINGS,
        connection_class: Any = None,
        configure: Any = None,
    ) -> None:
        self._database = checked(database) if isinstance(database, str) else database
        self._settings = settings
        self.connection_class, self.configure = connection_class, configure
        self.users_pool: Any = None
        self._address: dict[str, str] = {}

    @classmethod
    def like(cls, pool: Any) -> Self:
        """Connections that are set up as those of the user's pool are."""
        source = cls(pool.conninfo, pool.kwargs, pool.connection_class, configure_of(pool))
        source.users_pool = pool
        return source

    def may_be_pooled(self) -> bool:
        """Whether a connection may be kept for later calls."""
        return True

    def role(self) -> str | None:
        """A role that every transaction must take up. A pooler would lose a session's."""
        return None

    def __call__(self) -> dict[str, Any]:
        """The keyword arguments for a new connection. So a source is a `Database` too."""
        return at_once(self.parameters(THREADS))

    def parameters(self, waiting: Waiting) -> Coroutine[Any, Any, dict[str, Any]]:
        """The same as a coroutine, for any thread. `_parts` is asked now, in the caller's."""
        return self._merged(self._parts(), waiting)

    def _parts(self) -> tuple[Any, Any]:
        return self._database, self._settings

    async def _merged(self, parts: tuple[Any, Any], waiting: Waiting) -> dict[str, Any]:
        database, settings = [await waiting.call(p) if callable(p) else p for p in parts]
        given = conninfo_to_dict(checked(database)) if isinstance(database, str) else database
        merged = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 10), **given}
        merged |= settings or {}
        whole = driver.libpq_options(psycopg.pq.Conninfo.get_defaults()) | merged
        self._address = {part: str(whole.get(part) or "") for part in ("host", "hostaddr", "port")}
        self._address["dbname"] = str(whole.get("dbname") or whole.get("user"))
        return merged

    @property
    def knows_address(self) -> bool:
        """Whether parameters have been asked for, which `covers` needs."""
        return bool(self._address)

    def covers(self, connection: object, parameters: Mapping[str, str]) -> bool:
        """Whether a connection with these libpq parameters is known to be to the same database."""
        if self.users_pool and pool_of(connection) is self.users_pool:
            return True
        mine = self._address
        parts = ["host", "port", "hostaddr"] if mine["hostaddr"] else ["host", "port"]
        return parameters.get("dbname") == mine["dbname"] and all(
            parameters.get(part, "") in mine[part].split(",") for part in parts
        )


class NodeSource(Source):
    """The same database and login on another node of a cluster."""

    def __init__(self, source: Source, host: str, port: int) -> None:
        super().__init__({}, None, source.connection_class, source.configure)
        self._source, self._node = source, {"host": host, "hostaddr": None, "port": port}

    def role(self) -> str | None:
        return self._source.role()

    async def parameters(self, waiting: Waiting) -> dict[str, Any]:
        return await self._source.parameters(waiting) | self._node


class DefaultSource(Source):
    """The application's own database: that of `Jobs`, and of a client that is given none."""

    stand_in: ClassVar[str | None] = None
    """A DSN that takes its place in the whole process, as a test's database does."""

    needs_stand_in: ClassVar[Callable[[], bool]] = bool
    """Whether tests are running, which must not reach the real database."""

    def may_be_pooled(self) -> bool:
        if self.stand_in is None:
            return not DefaultSource.needs_stand_in()
        return self.stand_in == self._database

    def _parts(self) -> tuple[Any, Any]:
        if self.stand_in is None and DefaultSource.needs_stand_in():
            raise InvalidArgument(
                "this test has no test database, so the call would reach the real one; use a "
                "TestCase, or pytest-django's `db`",
                {"code": "no_test_database"},
            )
        return self.stand_in or self._database, self._settings

    def covers(self, connection: object, parameters: Mapping[str, str]) -> bool:
        return self.may_be_pooled() and super().covers(connection, parameters)
