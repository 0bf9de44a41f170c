"""Calls that would commit by themselves, run inside a TestCase's transaction instead.

A second connection would leave its writes to the next test, and see none of this test's.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

from django.db import connections

from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.executor import AsyncExecutor, Executor, at_once
from pgweir.compat.django import is_in_test_case, is_testing, savepoints_of_test
from pgweir.db.links import PsycopgLink
from pgweir.db.options import Options
from pgweir.errors import WeirError

T = TypeVar("T")

# A lease or a ticket cannot be taken again, since it would get an id that its holder never sees.
_TAKING = {"try_acquire_lease", "try_admit"}
seen_in_tests: WeakSet[Any] = WeakSet()
"""Django's connections of every thread, once tests have opened them."""


def in_test_case(alias: str, options: Options) -> "InTestCase | None":
    """An executor on the transaction of a running TestCase, if there is one, from any thread."""
    wrappers: list[Any] = [connections[alias], *seen_in_tests] if is_testing() else []
    found = [wrapper for wrapper in wrappers if wrapper.alias == alias and is_in_test_case(wrapper)]
    return InTestCase(found[0], options) if found else None


class InTestCase(AsyncExecutor):
    """Runs each call in a savepoint on the test's connection, so that an error aborts nothing."""

    def __init__(self, connection: Any, options: Options) -> None:
        self._django, self.options = connection, options

    async def fetch(self, call: Call[Any]) -> Rows:
        with (connection := self._django.connection).transaction():
            rows = await PsycopgLink(connection).send(call.sql, call.arguments, self.options)
        if call.side and call.function not in _TAKING:
            _Replays.of(self._django).keep(lambda: at_once(self.fetch(call)))
        return rows

    async def converse(self, dialogue: Dialogue[T]) -> T:
        with self._django.connection.transaction():
            return await super().converse(dialogue)

    async def for_keeper(self) -> Executor:
        return Executor(self)

    def joins_transaction(self) -> bool:
        return True


class _Replays:
    """Sends side calls again after an `atomic()` block undoes them, as it could not in life."""

    def __init__(self, connection: Any) -> None:
        self._django = connection
        self._kept: list[tuple[set[str], Callable[[], object]]] = []

    @classmethod
    def of(cls, connection: Any) -> "_Replays":
        wrappers = connection.execute_wrappers
        if not (wrappers and isinstance(wrappers[0], cls)):
            wrappers.insert(0, cls(connection))  # Django removes other wrappers from the end.
        replays: _Replays = wrappers[0]
        return replays

    def keep(self, replay: Callable[[], object]) -> None:
        undoing = self._rollbacks()
        self._kept = [kept for kept in self._kept if kept[0] & undoing] + [(undoing, replay)]

    def _rollbacks(self) -> set[str]:
        """The statements that would roll back a block which the test itself has open."""
        return set(map(self._django.ops.savepoint_rollback_sql, savepoints_of_test(self._django)))

    def __call__(self, execute: Callable[..., T], sql: object, *arguments: object) -> T:
        result = execute(sql, *arguments)
        if isinstance(sql, str) and (undone := [kept for kept in self._kept if sql in kept[0]]):
            self._kept = [kept for kept in self._kept if sql not in kept[0]]
            for _, replay in undone:
                with suppress(WeirError):  # What it was about may have gone with the block.
                    replay()
        return result
