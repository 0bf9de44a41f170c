"""Keeps an `async def` job from failing or stopping while threads that it started still run.

Cancelling a task does not stop its `asyncio.to_thread` work. That work would go on after the job's
keys were freed, and overlap its next run.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pgweir.middleware.alarm import Interrupt

P = ParamSpec("P")
T = TypeVar("T")

_LOOK_SECONDS = 0.01
_unfinished: ContextVar[set[Future[Any]]] = ContextVar("pgweir_unfinished_threads")


class JobExecutor(ThreadPoolExecutor):
    """The loop's default executor, which notes the job that each piece of work belongs to."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        if (unfinished := _unfinished.get(None)) is not None:
            unfinished.add(future)
            future.add_done_callback(unfinished.discard)
        return future


def awaiting_threads(function: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """Has a job's function wait for its threads, inside its middleware, if it raises or is stopped.

    Nothing ends the wait but the threads' end, or the supervisor's killing of the process.
    """

    @wraps(function)
    async def call(*args: Any, **kwargs: Any) -> T:
        task: Any = asyncio.current_task()
        unfinished: set[Future[Any]] = set()
        token, must_wait = _unfinished.set(unfinished), True
        try:
            result = await function(*args, **kwargs)
            must_wait = task.cancelling() > 0  # It may have caught its cancellation.
            return result
        finally:
            while must_wait and unfinished:
                with suppress(asyncio.CancelledError, Interrupt):
                    await asyncio.sleep(_LOOK_SECONDS)
            _unfinished.reset(token)

    return call
