"""Running a transaction again after a conflict."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import iscoroutine
from typing import Any, TypeVar, overload

from pgweir.db import observers
from pgweir.errors import InvalidArgument, OutcomeUnknown, is_conflict

T = TypeVar("T")
DEFAULT_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


class Attempts:
    """The state of one retry loop."""

    def __init__(self, limit: int, repeatable: bool = False) -> None:
        if limit < 1:
            raise InvalidArgument("attempts must be at least 1")
        self._limit = limit
        self._repeatable = repeatable
        self._failures = 0
        self._kept: dict[object, list[str]] = {}
        self._asked: dict[object, int] = {}

    def kept_rows(self, request: object) -> list[str]:
        """What an earlier attempt got for this request, or an empty list to keep the answer in.

        A request made twice in one attempt is two requests.
        """
        self._asked[request] = self._asked.get(request, 0) + 1
        return self._kept.setdefault((request, self._asked[request]), [])

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next attempt. Raises the error if there is to be none."""
        if observers.current is not None:
            observers.current.attempt_failed(error)
        self._failures += 1
        self._asked.clear()
        lost = self._repeatable and isinstance(error, OutcomeUnknown)
        if self._failures >= self._limit or not (lost or is_conflict(error)):
            raise error
        ceiling = min(
            _FIRST_PAUSE_SECONDS * 3 ** min(self._failures - 1, 8), _LONGEST_PAUSE_SECONDS
        )
        return random.uniform(0, ceiling)

    def run(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it succeeds, or fails in a way that is not to be retried."""
        while True:
            try:
                return attempt()
            except Exception as error:
                time.sleep(self.pause_after(error))

    async def run_async(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """`run` for asyncio."""
        while True:
            try:
                return await attempt()
            except Exception as error:
                await asyncio.sleep(self.pause_after(error))


current_attempts: ContextVar[Attempts | None] = ContextVar("current_attempts", default=None)
"""The loop that is retrying the transaction in progress, if any."""


@contextmanager
def transaction_attempts(limit: int, repeatable: bool = False) -> Iterator[Attempts]:
    """A retry loop for a whole transaction, in which side calls keep their first answers."""
    attempts = Attempts(limit, repeatable)
    token = current_attempts.set(attempts)
    try:
        yield attempts
    finally:
        current_attempts.reset(token)


@overload
def retry(
    transaction: Callable[[], Coroutine[Any, Any, T]], *, attempts: int = ...
) -> Coroutine[Any, Any, T]: ...
@overload
def retry(transaction: Callable[[], T], *, attempts: int = ...) -> T: ...
def retry(transaction: Callable[[], Any], *, attempts: int = DEFAULT_ATTEMPTS) -> Any:
    """Calls a function that runs a whole transaction, and again after a conflict.

    The function must begin and end the transaction itself. If it gives a coroutine, as `async def`
    does, await the result.
    """
    with transaction_attempts(attempts) as loop:
        result = loop.run(transaction)
    if iscoroutine(result):
        result.close()  # It has not started, and must do so inside the loop that can repeat it.
        return _retry_async(transaction, attempts)
    return result


async def _retry_async(transaction: Callable[[], Awaitable[T]], attempts: int) -> T:
    with transaction_attempts(attempts) as loop:
        return await loop.run_async(transaction)
