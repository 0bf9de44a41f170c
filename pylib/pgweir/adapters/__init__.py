"""Finds the link for a connection that was passed to `using`.

A framework is imported only once one of its objects has turned up.
"""

import psycopg

from pgweir.db.links import Link, PsycopgLink
from pgweir.errors import InvalidArgument


def link_to(connection: object) -> Link:
    """The link for a connection of psycopg, SQLAlchemy or Django, or for a Session."""
    if isinstance(connection, psycopg.Connection):
        return PsycopgLink(connection)
    if "sqlalchemy" in (packages := _packages_of(connection)):
        from pgweir.adapters.sqlalchemy import SqlAlchemyLink

        if isinstance(connection, SqlAlchemyLink.TARGETS):
            return SqlAlchemyLink(connection)
    if "django" in packages and getattr(connection, "vendor", None) == "postgresql":
        from pgweir.adapters.django import DjangoLink

        return DjangoLink(connection)
    raise InvalidArgument(f"Weir cannot use a {type(connection).__name__} as a connection")


def async_link_to(connection: object) -> Link:
    """The link for an async connection of psycopg or SQLAlchemy, or for an AsyncSession."""
    if isinstance(connection, psycopg.AsyncConnection):
        return PsycopgLink(connection)
    if "sqlalchemy" in _packages_of(connection):
        from pgweir.adapters.sqlalchemy_async import AsyncSqlAlchemyLink

        if isinstance(connection, AsyncSqlAlchemyLink.TARGETS):
            return AsyncSqlAlchemyLink(connection)
    raise InvalidArgument(f"AsyncWeir cannot use a {type(connection).__name__} as a connection")


def _packages_of(value: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
