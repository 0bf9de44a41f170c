"""Runs calls of either kind of executor from a plain thread."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar

from pgweir.calls.call import Call
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.errors import WeirError

T = TypeVar("T")


class Sender(ExitStack):
    """Has an event loop of its own if it needs one, and closes the executor when it is left."""

    def __init__(self, executor: Executor | AsyncExecutor) -> None:
        super().__init__()
        self._executor, self._loop = executor, None
        if isinstance(executor, AsyncExecutor):
            self._loop = self.enter_context(closing(asyncio.new_event_loop()))
            self._loop.set_default_executor(_InThisThread())
        self.callback(lambda: self._finished(executor.close()))

    def run(self, call: Call[T]) -> T:
        """Sends the call, and returns its result."""
        result: T = self._finished(self._executor.run(call))
        return result

    def _finished(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if self._loop else result


class _InThisThread(ThreadPoolExecutor):
    """Lets a loop look up a host while the process ends, when no pool of threads takes work."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(work(*args, **kwargs))
        return future


def send_from_a_thread(executor: Executor | AsyncExecutor, calls: Sequence[Call[Any]]) -> None:
    """Makes these calls where nothing can be awaited. It blocks, and drops any error."""

    def send() -> None:
        with Sender(executor) as sender, suppress(WeirError):
            for call in calls:
                call.lock_timeout = 1
                sender.run(call)

    thread = threading.Thread(target=send)
    thread.start()
    thread.join()
