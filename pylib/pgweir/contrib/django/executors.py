"""Chooses, call by call, between Django's connection, a TestCase's, and pgweir's own."""

from typing import Any, TypeVar

from django.db import connections

from pgweir.adapters.django import DjangoLink
from pgweir.adapters.django_test_case import in_test_case
from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.db.borrowed import Borrowed
from pgweir.db.options import Options

T = TypeVar("T")


class JoiningAtomic(Executor):
    """Joins the calling thread's `atomic()` block if there is one, and otherwise commits."""

    def __init__(self, alias: str, options: Options, own: Executor, side: Executor) -> None:
        self._alias, self._options, self._own, self._side = alias, options, own, side

    def on_connection(self) -> Executor:
        """An executor on this thread's connection."""
        return Borrowed(DjangoLink(connections[self._alias]), self._options, self._side)

    def _current(self) -> Executor:
        # Under a TestCase the first executor reaches the same transaction, from async code too.
        return in_test_case(self._alias, self._options) or (
            self.on_connection() if connections[self._alias].in_atomic_block else self._own
        )

    def fetch(self, call: Call[Any]) -> Rows:
        return self._current().fetch(call)

    def converse(self, dialogue: Dialogue[T]) -> T:
        return self._current().converse(dialogue)

    def for_keeper(self) -> Executor:
        return self._current().for_keeper()

    def is_broken(self) -> bool:
        return self._current().is_broken()


class AsyncJoiningTestCase(AsyncExecutor):
    """Commits each call, since async code has no `atomic()`, except under a TestCase."""

    def __init__(self, alias: str, options: Options, own: AsyncExecutor) -> None:
        self._alias, self._options, self._own = alias, options, own

    async def fetch(self, call: Call[Any]) -> Rows:
        test = in_test_case(self._alias, self._options)
        return test.fetch(call) if test else await self._own.fetch(call)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        test = in_test_case(self._alias, self._options)
        return test.converse(dialogue) if test else await self._own.converse(dialogue)

    async def for_keeper(self) -> AsyncExecutor | Executor:
        return in_test_case(self._alias, self._options) or await self._own.for_keeper()
