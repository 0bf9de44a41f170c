"""Chooses, call by call, between Django's connection, a TestCase's, and pgweir's own."""

from typing import Any, TypeVar

from django.db import connections

from pgweir.adapters.django import DjangoLink
from pgweir.contrib.django.savepoints import InTestCase
from pgweir.contrib.django.sources import connection_of_test_case
from pgweir.db.borrowed import Borrowed
from pgweir.db.call import Call, Dialogue, Rows
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.links import Link
from pgweir.db.options import Options
from pgweir.db.owned import AsyncOwned, Owned

T = TypeVar("T")


def outside_atomic(alias: str, owned: Owned) -> Executor:
    """The executor for calls that are no part of the application's transaction."""
    connection = connection_of_test_case(alias)
    return InTestCase(connection, owned.options) if connection else owned


def side_in_test_case(link: Link, options: Options) -> Executor | None:
    """Keeps the side calls of any client's `using(connection)` in a TestCase's transaction."""
    connection = isinstance(link, DjangoLink) and connection_of_test_case(link.alias)
    return InTestCase(connection, options) if connection else None


class OnDjangoConnection(Borrowed):
    """Sends calls on this thread's connection."""

    def __init__(self, alias: str, owned: Owned) -> None:
        super().__init__(DjangoLink(connections[alias]), owned.options, lambda _: owned.side)
        self._alias, self._owned = alias, owned

    def for_side_calls(self) -> Executor:
        # Chosen anew each time, since a client may outlive a test.
        return outside_atomic(self._alias, self._owned.side)


class JoiningAtomic(Executor):
    """Joins the calling thread's `atomic()` block if there is one, and otherwise commits."""

    def __init__(self, alias: str, owned: Owned) -> None:
        self._alias, self._owned, self.options = alias, owned, owned.options

    def _current(self) -> Executor:
        # Under a TestCase the other executor reaches the same transaction, from async code too.
        if connections[self._alias].in_atomic_block and not connection_of_test_case(self._alias):
            return OnDjangoConnection(self._alias, self._owned)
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
