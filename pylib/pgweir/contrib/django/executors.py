"""Chooses, call by call, between Django's connection, a TestCase's, and pgweir's own."""

from typing import Any, TypeVar

import psycopg
from django.db import connections

from pgweir.adapters.django import DjangoLink
from pgweir.contrib.django.sources import connection_of_test_case
from pgweir.db.borrowed import Borrowed
from pgweir.db.call import Call, Dialogue, Rows
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.links import PsycopgLink, send
from pgweir.db.options import Options
from pgweir.db.owned import AsyncOwned, Owned

T = TypeVar("T")


class InTestCase(Executor):
    """Runs what would commit by itself in a savepoint, so that it ends with the test.

    A second connection would leave its writes to the next test, and see none of this test's.
    """

    def __init__(self, connection: psycopg.Connection[Any], options: Options) -> None:
        self._connection, self.options = connection, options

    def fetch(self, call: Call[Any]) -> Rows:
        with self._connection.transaction():
            return send(PsycopgLink(self._connection), call, call.sql, self.options)

    def converse(self, dialogue: Dialogue[T]) -> T:
        with self._connection.transaction():
            return super().converse(dialogue)


def outside_atomic(alias: str, owned: Owned) -> Executor:
    """The executor for calls that are no part of the application's transaction."""
    connection = connection_of_test_case(alias)
    return InTestCase(connection, owned.options) if connection else owned


def on_django_connection(alias: str, owned: Owned) -> Executor:
    """The executor for this thread's connection."""
    link = DjangoLink(connections[alias])
    return Borrowed(link, owned.options, lambda _: outside_atomic(alias, owned.side))


class JoiningAtomic(Executor):
    """Joins the calling thread's `atomic()` block if there is one, and otherwise commits."""

    def __init__(self, alias: str, owned: Owned) -> None:
        self._alias, self._owned, self.options = alias, owned, owned.options

    def _current(self) -> Executor:
        # Under a TestCase the other executor reaches the same transaction, from async code too.
        if connections[self._alias].in_atomic_block and not connection_of_test_case(self._alias):
            return on_django_connection(self._alias, self._owned)
        return outside_atomic(self._alias, self._owned)

    def fetch(self, call: Call[Any]) -> Rows:
        return self._current().fetch(call)

    def converse(self, dialogue: Dialogue[T]) -> T:
        return self._current().converse(dialogue)

    def for_side_calls(self) -> Executor:
        return outside_atomic(self._alias, self._owned.side)

    def is_broken(self) -> bool:
        return self._current().is_broken()


class AsyncJoiningTestCase(AsyncExecutor):
    """Commits each call, since async code has no `atomic()`, except under a TestCase."""

    def __init__(self, alias: str, owned: AsyncOwned) -> None:
        self._alias, self._owned, self.options = alias, owned, owned.options

    async def fetch(self, call: Call[Any]) -> Rows:
        if connection := connection_of_test_case(self._alias):
            return InTestCase(connection, self.options).fetch(call)
        return await self._owned.fetch(call)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        if connection := connection_of_test_case(self._alias):
            return InTestCase(connection, self.options).converse(dialogue)
        return await self._owned.converse(dialogue)

    async def unpooled(self) -> AsyncExecutor:
        return self if connection_of_test_case(self._alias) else await self._owned.unpooled()
