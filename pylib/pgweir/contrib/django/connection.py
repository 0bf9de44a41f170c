"""Clients for a database in DATABASES."""

from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from pgweir.calls.executor import Executor
from pgweir.client import AsyncWeir, Transaction, Weir
from pgweir.contrib.django.executors import JoiningAtomic, JoiningTestCase
from pgweir.contrib.django.sources import DjangoSource
from pgweir.errors import InvalidArgument


def get_weir(alias: str = DEFAULT_DB_ALIAS) -> Transaction[Executor]:
    """A client on this thread's connection to that database, and so inside its `atomic()` blocks.

    Side calls share a few connections in each process. Raises InvalidArgument if the database is
    not PostgreSQL.
    """
    connection = connections[alias]
    if connection.vendor != "postgresql":
        raise InvalidArgument(f"the database {alias!r} is {connection.vendor}, not PostgreSQL")
    address = (connection.settings_dict[part] for part in ("NAME", "HOST", "PORT"))
    return Transaction(Executor(_shared(alias, *address)._joining.on_connection()), connection)


class DjangoWeir(Weir):
    """A `Weir` on a database in DATABASES. Its calls join the open `atomic()`, if there is one."""

    def __init__(self, alias: str = DEFAULT_DB_ALIAS, **options: Any) -> None:
        super().__init__(DjangoSource(alias), **options)
        self._joining = JoiningAtomic(alias, self._executor.inner, self._core)
        self._executor = Executor(self._joining)


class AsyncDjangoWeir(AsyncWeir):
    """An `AsyncWeir` on a database in DATABASES."""

    def __init__(self, alias: str = DEFAULT_DB_ALIAS, **options: Any) -> None:
        super().__init__(DjangoSource(alias), **options)
        self._executor = JoiningTestCase(alias, self._executor, self._core)


@cache
def _shared(alias: str, *address: object) -> DjangoWeir:
    """One client for each address, since a project may point an alias at another database."""
    return DjangoWeir(alias, prepare=False)
