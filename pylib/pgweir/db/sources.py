"""Where a client's connections come from."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgweir.compat.psycopg_pool import configure_of, pool_of
from pgweir.db import driver, greeting
from pgweir.db.cancellation import finish_cancel_requests
from pgweir.db.dsn import OWN_SETTINGS, checked, unavailable


class ApplicationDsn(str):
    """A DSN that gives way to the test's database while the `weir` fixture is in use."""


@dataclass
class Source:
    """The arguments of a psycopg pool. `conninfo` and `kwargs` may be functions, as they may there.

    With `prepare`, connections that reach the server directly may prepare statements.
    """

    conninfo: Any = field(repr=False)
    kwargs: Any = field(repr=False)
    connection_class: Any = None
    configure: Any = None
    prepare: bool = False
    users_pool: object = None

    test_dsn: ClassVar[str | None] = None
    """Set by the `weir` fixture for the length of a test."""

    @classmethod
    def of_dsn(cls, dsn: str, prepare: bool) -> Self:
        """Connections that are set up as pgweir likes them."""
        return cls(checked(dsn), OWN_SETTINGS, prepare=prepare)

    @classmethod
    def of_parameters(cls, parameters: Mapping[str, str]) -> Self:
        """Connections like the one that has these libpq parameters."""
        return cls(make_conninfo("", **parameters), OWN_SETTINGS)

    @classmethod
    def like(cls, pool: Any, prepare: bool) -> Self:
        """Connections that are set up as those of the user's pool are."""
        hooks = {"connection_class": pool.connection_class, "configure": configure_of(pool)}
        return cls(pool.conninfo, pool.kwargs, prepare=prepare, users_pool=pool, **hooks)

    @property
    def is_redirected(self) -> bool:
        """Whether a test's database stands in for this one."""
        if self.test_dsn is None or not isinstance(self.conninfo, ApplicationDsn):
            return False
        return self._address["dbname"] != conninfo_to_dict(self.test_dsn)["dbname"]

    def covers(self, connection: object, parameters: Mapping[str, str]) -> bool:
        """Whether a connection with these libpq parameters is known to be to the same database."""
        if self.users_pool and pool_of(connection) is self.users_pool:
            return True
        if callable(self.conninfo) or callable(self.kwargs) or self.is_redirected:
            return False
        mine = self._address
        parts = ["host", "port", "hostaddr"] if mine["hostaddr"] else ["host", "port"]
        return parameters.get("dbname") == mine["dbname"] and all(
            parameters.get(part, "") in mine[part].split(",") for part in parts
        )

    @cached_property
    def _address(self) -> dict[str, str]:
        defaults = driver.libpq_options(psycopg.pq.Conninfo.get_defaults())
        given = defaults | conninfo_to_dict(self.conninfo) | (self.kwargs or {})
        address = {part: str(given.get(part) or "") for part in ("host", "hostaddr", "port")}
        return address | {"dbname": str(given.get("dbname") or given.get("user"))}

    def connect(self) -> psycopg.Connection[Any]:
        """A connection that is not yet set up. Unlike a pool, this says why it cannot connect."""
        conninfo = self.test_dsn if self.is_redirected else _called(self.conninfo)
        kind: type[psycopg.Connection[Any]] = self.connection_class or psycopg.Connection
        try:
            return kind.connect(conninfo or "", **(_called(self.kwargs) or {}))
        except psycopg.OperationalError as error:
            raise unavailable(error) from None

    async def connect_async(self) -> psycopg.AsyncConnection[Any]:
        """`connect` for asyncio."""
        conninfo = self.test_dsn if self.is_redirected else await _awaited(self.conninfo)
        kind: type[psycopg.AsyncConnection[Any]] = self.connection_class or psycopg.AsyncConnection
        try:
            return await kind.connect(conninfo or "", **(await _awaited(self.kwargs) or {}))
        except psycopg.OperationalError as error:
            raise unavailable(error) from None

    def set_up(self, connection: psycopg.Connection[Any]) -> None:
        """Makes a new connection ready for use, or closes it and raises."""
        try:
            if self.configure:
                self.configure(connection)
            self._set_preparing(connection, self.prepare and greeting.is_direct(connection))
        except BaseException as error:
            _raise_if_lost(connection, error)
            connection.close()
            raise

    async def set_up_async(self, connection: psycopg.AsyncConnection[Any]) -> None:
        """`set_up` for asyncio."""
        finish_cancel_requests(connection)
        try:
            if self.configure:
                await self.configure(connection)
            allowed = self.prepare and await greeting.is_direct_async(connection)
            self._set_preparing(connection, allowed)
        except BaseException as error:
            _raise_if_lost(connection, error)
            await connection.close()
            raise

    def _set_preparing(self, connection: psycopg.BaseConnection[Any], allowed: bool) -> None:
        greeting.name_statements_uniquely(connection)
        if not allowed:
            connection.prepare_threshold = None
        elif not self.users_pool:
            connection.prepare_threshold = 1


def _raise_if_lost(connection: psycopg.BaseConnection[Any], error: BaseException) -> None:
    # A pooler whose server is down lets a client connect, and hangs up at its first statement.
    if driver.means_lost(connection, error):
        raise unavailable(error) from None


def _called(parameter: Any) -> Any:
    return parameter() if callable(parameter) else parameter


async def _awaited(parameter: Any) -> Any:
    value = _called(parameter)
    return await value if inspect.isawaitable(value) else value
