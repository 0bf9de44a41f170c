"""Connections of pgweir's own to a database in DATABASES, and what tests change about them."""

from typing import Any
from weakref import WeakSet

from django.db import DEFAULT_DB_ALIAS, connections
from psycopg import sql
from psycopg.conninfo import make_conninfo

from pgweir.compat.django import is_in_test_case, is_testing
from pgweir.db import driver
from pgweir.db.dsn import OWN_SETTINGS
from pgweir.db.sources import Source

_NOT_FOR_LIBPQ = {"context", "cursor_factory", "prepare_threshold", "row_factory"}
_seen_in_tests: WeakSet[Any] = WeakSet()


class DjangoSource(Source):
    """Asks Django for the parameters of each new connection, so a password may change."""

    test_dsn = None  # Django points its own settings at the test database.

    def __init__(self, alias: str, prepare: bool) -> None:
        super().__init__("", self._parameters, configure=self._assume_role, prepare=prepare)
        self._alias = alias

    @property
    def is_redirected(self) -> bool:
        """Tests get no pool, whose connections would keep Django from dropping their database."""
        return is_testing()

    def _parameters(self) -> dict[str, Any]:
        if is_testing() and all(wrapper.alias != self._alias for wrapper in _seen_in_tests):
            # The settings may still name the real database. If so, the test runner refuses this.
            connections[self._alias].ensure_connection()
        given = connections[self._alias].get_connection_params()
        return {key: given[key] for key in given.keys() - _NOT_FOR_LIBPQ} | OWN_SETTINGS

    def _role_statement(self) -> sql.Composed | None:
        # A statement, as in Django, because a pooler refuses a role among the startup options.
        role = connections[self._alias].settings_dict["OPTIONS"].get("assume_role")
        return sql.SQL("set role {}").format(sql.Identifier(role)) if role else None

    def _assume_role(self, connection: Any) -> Any:
        if statement := self._role_statement():
            connection.execute(statement)


class AsyncDjangoSource(DjangoSource):
    """`DjangoSource` for asyncio."""

    async def _assume_role(self, connection: Any) -> None:
        if statement := self._role_statement():
            await connection.execute(statement)


def connection_of_test_case(alias: str) -> Any:
    """The connection that holds a running TestCase's transaction, if any, from any thread."""
    if not is_testing():
        return None
    wrappers: list[Any] = [connections[alias], *_seen_in_tests]
    for wrapper in wrappers:
        if wrapper.alias == alias and is_in_test_case(wrapper):
            return wrapper
    return None


class _TestDsn(str):
    """Tells Django's test database from that of the `weir` fixture, which comes first."""


def follow_test_database(connection: Any, **signal: object) -> None:
    """Hears of each new connection, and in tests keeps other clients off the real database."""
    if not is_testing() or connection.vendor != "postgresql":
        return
    _seen_in_tests.add(connection)
    if connection.alias == DEFAULT_DB_ALIAS and isinstance(Source.test_dsn, _TestDsn | None):
        Source.test_dsn = _TestDsn(make_conninfo("", **driver.parameters(connection.connection)))
