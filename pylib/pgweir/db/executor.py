"""What every executor does with a call, wherever the rows come from."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext
from inspect import iscoroutine
from typing import Any, TypeVar

from pgweir.db.call import Call, Dialogue, Rows
from pgweir.errors import InvalidArgument

T = TypeVar("T")


class Executor(ABC):
    """Runs calls, and blocks until each is done. It is the type argument of a plain client."""

    @abstractmethod
    def fetch(self, call: Call[Any]) -> Rows:
        """Sends the call, and raises pgweir's exceptions for the server's errors."""

    def for_side_calls(self) -> "Executor":
        """The executor that side calls go to. Any thread may use it."""
        return self

    def run(self, call: Call[T]) -> T:
        """Sends the call, and any that its decoder asks for, and returns the result."""
        result = call.decode(self.fetch(call))
        return self.converse(result) if isinstance(result, Dialogue) else result

    def converse(self, dialogue: Dialogue[T]) -> T:
        """Runs the calls of a dialogue in turn. Subclasses put one transaction around them."""
        calls, answer = dialogue.start(), None
        try:
            while True:
                answer = self.run(calls.send(answer))
        except StopIteration as end:
            result: T = end.value
            return result


class AsyncExecutor(ABC):
    """Runs calls as coroutines. It is the type argument of an async client."""

    @abstractmethod
    async def fetch(self, call: Call[Any]) -> Rows:
        """Sends the call, and raises pgweir's exceptions for the server's errors."""

    async def for_side_calls(self) -> "AsyncExecutor":
        """The executor that side calls go to. Any task may use it."""
        return self

    async def run(self, call: Call[T]) -> T:
        """Sends the call, and any that its decoder asks for, and returns the result."""
        result = call.decode(await self.fetch(call))
        return await self.converse(result) if isinstance(result, Dialogue) else result

    async def converse(self, dialogue: Dialogue[T]) -> T:
        """Runs the calls of a dialogue in turn. Subclasses put one transaction around them."""
        calls, answer = dialogue.start(), None
        try:
            while True:
                answer = await self.run(calls.send(answer))
        except StopIteration as end:
            result: T = end.value
            return result


def finished(result: T, advice: str) -> T:
    """Refuses a coroutine where nothing would await it, so that its work cannot pass for done."""
    if iscoroutine(result):
        result.close()
        raise InvalidArgument(f"{result.__qualname__} was never run, since it is async; {advice}")
    return result


async def despite_cancellation(work: Coroutine[Any, Any, T]) -> T:
    """Runs to the end even if the task is cancelled meanwhile, and is cancelled afterwards."""
    task = asyncio.create_task(work)
    cancellation: asyncio.CancelledError | None = None
    while not task.done():
        with _anyio_shield() if cancellation else nullcontext():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        raise cancellation from (None if task.cancelled() else task.exception())
    return task.result()


def _anyio_shield() -> AbstractContextManager[object]:
    # anyio cancels a task again on every turn of the loop, so waiting would keep a core busy.
    # Only its own shield stops that. If the program has not imported anyio, none is needed.
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()
