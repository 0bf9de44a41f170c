"""Connections of pgweir's own to a database in DATABASES, and what tests change about them."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from psycopg.conninfo import make_conninfo

from pgweir.adapters.django_test_case import seen_in_tests
from pgweir.compat.django import is_testing
from pgweir.db import driver
from pgweir.db.sources import DefaultSource, Source

_NOT_FOR_LIBPQ = {"context", "cursor_factory", "prepare_threshold", "row_factory"}


class DjangoSource(Source):
    """Asks Django for the parameters of each new connection, so a password may change."""

    def __init__(self, alias: str) -> None:
        super().__init__(self._from_settings)
        self._alias = alias

    def may_be_pooled(self) -> bool:
        """Tests get no pool, whose connections would keep Django from dropping their database."""
        return not is_testing()

    def role(self) -> str | None:
        role: str | None = connections.settings[self._alias]["OPTIONS"].get("assume_role")
        return role

    def _parts(self) -> tuple[Any, Any]:
        if is_testing() and all(wrapper.alias != self._alias for wrapper in seen_in_tests):
            # The settings may still name the real database. If so, the test runner refuses this.
            connections[self._alias].ensure_connection()
        return super()._parts()

    def _from_settings(self) -> dict[str, Any]:
        given = connections[self._alias].get_connection_params()
        return {key: given[key] for key in given.keys() - _NOT_FOR_LIBPQ}


class _TestDsn(str):
    """Tells Django's test database from that of the `weir` fixture, which comes first."""


def follow_test_database(connection: Any, **signal: object) -> None:
    """Hears of each new connection, and in tests keeps other clients off the real database."""
    if not is_testing() or connection.vendor != "postgresql":
        return
    seen_in_tests.add(connection)
    if connection.alias == DEFAULT_DB_ALIAS and isinstance(DefaultSource.stand_in, _TestDsn | None):
        dsn = make_conninfo("", **driver.parameters(connection.connection))
        DefaultSource.stand_in = _TestDsn(dsn)


def expects_test_database() -> bool:
    """Whether tests are running in a project whose test database pgweir would share."""
    return is_testing() and connections[DEFAULT_DB_ALIAS].vendor == "postgresql"
