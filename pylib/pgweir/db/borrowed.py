"""Executors for a transaction that someone else owns: they never commit, roll back or retry."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import psycopg

from pgweir.db import driver
from pgweir.db.call import Call, Dialogue, Rows
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.retries import current_attempts
from pgweir.errors import InvalidArgument

T = TypeVar("T")
_IDLE = psycopg.pq.TransactionStatus.IDLE
Send = Callable[[str, Sequence[object]], Rows]
AsyncSend = Callable[[str, Sequence[object]], Awaitable[Rows]]


class Borrowed(Executor):
    def __init__(self, connection: object, apart: Executor) -> None:
        self._send, self._together = _adapter(connection)
        self._apart = apart

    def converse(self, dialogue: Dialogue[T]) -> T:
        with self._together():
            return super().converse(dialogue)

    def fetch(self, call: Call[Any]) -> Rows:
        if not call.side:
            return self._send(call.sql, call.arguments)
        answer = _kept_answer(call)
        if not answer:
            answer += self._apart.fetch(call)
        return answer


class AsyncBorrowed(AsyncExecutor):
    def __init__(self, connection: object, apart: AsyncExecutor) -> None:
        self._send = _async_sender(connection)
        self._connection, self._apart = connection, apart

    async def converse(self, dialogue: Dialogue[T]) -> T:
        async with _transaction_if_none(self._connection):
            return await super().converse(dialogue)

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.side:
            return await self._send(call.sql, call.arguments)
        answer = _kept_answer(call)
        if not answer:
            answer += await self._apart.fetch(call)
        return answer


def _kept_answer(call: Call[Any]) -> list[str]:
    attempts = current_attempts.get()
    return attempts.kept_rows((call.sql, *call.arguments)) if attempts and call.once else []


def _transaction_if_none(connection: Any) -> Any:
    """In autocommit mode, a dialogue's locks would be gone after its first call."""
    is_psycopg = isinstance(connection, psycopg.BaseConnection)
    if is_psycopg and connection.autocommit and connection.info.transaction_status == _IDLE:
        return connection.transaction()
    return nullcontext()


def _adapter(connection: object) -> tuple[Send, Callable[[], AbstractContextManager[object]]]:
    if isinstance(connection, psycopg.Connection):
        return partial(driver.fetch, connection), partial(_transaction_if_none, connection)
    # A framework is imported only once one of its objects has turned up.
    if "sqlalchemy" in (packages := _packages_of(connection)):
        return partial(import_module("pgweir.contrib.sqlalchemy").fetch, connection), nullcontext
    if "django" in packages and getattr(connection, "vendor", None) == "postgresql":
        django = import_module("pgweir.contrib.django.connection")
        return partial(django.fetch, connection), partial(django.transaction_if_none, connection)
    raise InvalidArgument(f"Weir cannot use a {type(connection).__name__} as a connection")


def _async_sender(connection: object) -> AsyncSend:
    if isinstance(connection, psycopg.AsyncConnection):
        return partial(driver.fetch_async, connection)
    if "sqlalchemy" in _packages_of(connection) and hasattr(connection, "run_sync"):
        return partial(import_module("pgweir.contrib.sqlalchemy").fetch_async, connection)
    raise InvalidArgument(f"AsyncWeir cannot use a {type(connection).__name__} as a connection")


def _packages_of(value: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
