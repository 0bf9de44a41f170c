"""Executors for a transaction that someone else owns: they never commit, roll back or retry."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import psycopg

from pgweir.db import driver
from pgweir.db.call import Call, Rows
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.retries import current_attempts
from pgweir.errors import InvalidArgument

Send = Callable[[str, Sequence[object]], Rows]
AsyncSend = Callable[[str, Sequence[object]], Awaitable[Rows]]


class Borrowed(Executor):
    def __init__(self, connection: object, apart: Executor) -> None:
        self._send = _sender(connection)
        self._apart = apart

    def fetch(self, call: Call[Any]) -> Rows:
        if not call.apart:
            return self._send(call.sql, call.arguments)
        answer = _kept_answer(call)
        if not answer:
            answer += self._apart.fetch(call)
        return answer


class AsyncBorrowed(AsyncExecutor):
    def __init__(self, connection: object, apart: AsyncExecutor) -> None:
        self._send = _async_sender(connection)
        self._apart = apart

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.apart:
            return await self._send(call.sql, call.arguments)
        answer = _kept_answer(call)
        if not answer:
            answer += await self._apart.fetch(call)
        return answer


def _kept_answer(call: Call[Any]) -> list[str]:
    attempts = current_attempts.get()
    return attempts.kept_rows((call.sql, *call.arguments)) if attempts and call.once else []


def _sender(connection: object) -> Send:
    if isinstance(connection, psycopg.Connection):
        return partial(driver.fetch, connection)
    raise InvalidArgument(f"Weir cannot use a {type(connection).__name__} as a connection")


def _async_sender(connection: object) -> AsyncSend:
    if isinstance(connection, psycopg.AsyncConnection):
        return partial(driver.fetch_async, connection)
    raise InvalidArgument(f"AsyncWeir cannot use a {type(connection).__name__} as a connection")
