"""Running a transaction again after a conflict."""

import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from inspect import iscoroutine
from typing import Any, TypeVar, overload

from pgweir.calls import observers
from pgweir.calls.executor import at_once, ready
from pgweir.db.options import ANSWER_SECONDS
from pgweir.db.waiting import TASKS, THREADS, Waiting
from pgweir.errors import InvalidArgument, OutcomeUnknown, after_lost_attempt, is_conflict

T = TypeVar("T")
DEFAULT_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


class Attempts:
    """The state of one retry loop."""

    def __init__(self, limit: int, repeatable: bool = False, deadline: float = math.inf) -> None:
        if limit < 1:
            raise InvalidArgument("attempts must be at least 1")
        self._limit, self._repeatable, self._deadline = limit, repeatable, deadline
        self._failures = 0
        self._lost: OutcomeUnknown | None = None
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
        is_lost = self._repeatable and isinstance(error, OutcomeUnknown)
        ceiling = _FIRST_PAUSE_SECONDS * 3 ** min(self._failures - 1, 8)
        pause = random.uniform(0, min(ceiling, _LONGEST_PAUSE_SECONDS))
        has_time = time.monotonic() + pause + ANSWER_SECONDS < self._deadline
        if self._failures >= self._limit or not has_time or not (is_lost or is_conflict(error)):
            raise after_lost_attempt(self._lost, error)
        if isinstance(error, OutcomeUnknown):
            self._lost = error
        return pause


current_attempts: ContextVar[Attempts | None] = ContextVar("current_attempts", default=None)
"""The loop that is retrying the transaction in progress, if any."""


async def retried(
    transaction: Callable[[], Awaitable[T]], attempts: Attempts, waiting: Waiting
) -> T:
    """Runs a whole transaction until it succeeds, or fails in a way that is not to be retried.

    Its side calls keep their first answers.
    """
    token = current_attempts.set(attempts)
    try:
        while True:
            try:
                return await transaction()
            except Exception as error:
                await waiting.sleep(attempts.pause_after(error))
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
    result = at_once(retried(lambda: ready(transaction()), Attempts(attempts), THREADS))
    if iscoroutine(result):
        result.close()  # It has not started, and must do so inside the loop that can repeat it.
        return retried(transaction, Attempts(attempts), TASKS)
    return result
