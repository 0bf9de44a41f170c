"""How tasks wait and how threads do. The rest of `db` is the same for both."""

import asyncio
import concurrent.futures
import inspect
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import copy_context
from typing import Any

from pgweir.calls import cancellation
from pgweir.calls.executor import AsyncExecutor, Executor, at_once, awaited, finished

Outcome = concurrent.futures.Future[Any]
"""Gets the result of work in the background. An exception is a result too, which none need see."""


class Waiting:
    """The way of tasks, which can be cancelled at any await."""

    despite_cancellation = staticmethod(cancellation.despite_cancellation)
    cancelled_once = staticmethod(cancellation.cancelled_once)
    take_or_give_back = staticmethod(cancellation.take_or_give_back)

    def executor(self, inner: AsyncExecutor) -> AsyncExecutor | Executor:
        """The executor as its callers use it."""
        return inner

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def start(self, work: Coroutine[Any, Any, Any], outcome: Outcome) -> Callable[[], object]:
        """Runs the work in the background, and returns a function that stops it, if any can."""

        def end(task: asyncio.Task[Any]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            outcome.set_result(error or task.result())

        task = cancellation.leave_running(asyncio.create_task(work))
        task.add_done_callback(end)
        return task.cancel

    async def wait(self, outcome: Outcome, seconds: float | None) -> None:
        """Waits for the outcome, but no longer than this."""
        loop = asyncio.get_running_loop()

        def wake(_: Outcome) -> None:
            with suppress(RuntimeError):  # A thread may outlast the loop.
                loop.call_soon_threadsafe(ended.set_result, None)

        ended = loop.create_future()
        outcome.add_done_callback(wake)
        await asyncio.wait([ended], timeout=seconds)

    async def call(self, function: Callable[[], Any]) -> Any:
        """The result of a user's function. A plain one may block, so it gets a thread."""

        async def calling() -> Any:
            return function()

        if inspect.iscoroutinefunction(function):
            return await function()
        THREADS.start(calling(), outcome := Outcome())  # asyncio.run would wait for `to_thread`.
        await self.wait(outcome, None)
        return await awaited(result_of(outcome))


def _as_it_is(*work_and_care: Any, **more_care: Any) -> Any:
    return work_and_care[0]


class _Blocking(Waiting):
    """The way of threads. Nothing suspends their coroutines, so nothing cancels them."""

    despite_cancellation = cancelled_once = take_or_give_back = staticmethod(_as_it_is)

    def executor(self, inner: AsyncExecutor) -> Executor:
        return Executor(inner)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, work: Coroutine[Any, Any, Any], outcome: Outcome) -> Callable[[], object]:
        def run() -> None:
            try:
                outcome.set_result(at_once(work))
            except BaseException as error:
                outcome.set_result(error)

        try:
            threading.Thread(None, copy_context().run, "pgweir-connect", [run], daemon=True).start()
        except RuntimeError:  # Python starts no thread once the main one has ended.
            run()
        return lambda: None

    async def wait(self, outcome: Outcome, seconds: float | None) -> None:
        concurrent.futures.wait([outcome], seconds and min(seconds, threading.TIMEOUT_MAX))

    async def call(self, function: Callable[[], Any]) -> Any:
        return finished(function(), "use AsyncWeir")


TASKS, THREADS = Waiting(), _Blocking()


def result_of(outcome: Outcome) -> Any:
    """Returns what the work returned, or raises what it raised."""
    if isinstance(result := outcome.result(), BaseException):
        raise result
    return result


def entered(manager: Any) -> AbstractAsyncContextManager[object]:
    """A context manager of either kind, for the `async with` that must follow at once."""
    if isinstance(manager, AbstractAsyncContextManager):
        return manager
    stack = AsyncExitStack()
    stack.enter_context(manager)
    return stack
