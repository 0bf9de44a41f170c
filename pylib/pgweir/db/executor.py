"""What every executor does with a call, wherever the rows come from."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from inspect import iscoroutine
from typing import Any, TypeVar

from pgweir.db.call import Call, Dialogue, Rows
from pgweir.errors import InvalidArgument

T = TypeVar("T")


class Executor(ABC):
    @abstractmethod
    def fetch(self, call: Call[Any]) -> Rows:
        """Sends the call, and raises pgweir's exceptions for the server's errors."""

    def run(self, call: Call[T]) -> T:
        result = call.decode(self.fetch(call))
        return self.converse(result) if isinstance(result, Dialogue) else result

    def converse(self, dialogue: Dialogue[T]) -> T:
        calls, answer = dialogue.start(), None
        try:
            while True:
                answer = self.run(calls.send(answer))
        except StopIteration as end:
            result: T = end.value
            return result


class AsyncExecutor(ABC):
    @abstractmethod
    async def fetch(self, call: Call[Any]) -> Rows:
        """Sends the call, and raises pgweir's exceptions for the server's errors."""

    async def run(self, call: Call[T]) -> T:
        result = call.decode(await self.fetch(call))
        return await self.converse(result) if isinstance(result, Dialogue) else result

    async def converse(self, dialogue: Dialogue[T]) -> T:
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


async def despite_cancellation(cleanup: Coroutine[Any, Any, object]) -> None:
    """Runs to the end even if the task is cancelled meanwhile, and is cancelled afterwards."""
    task, cancellation = asyncio.create_task(cleanup), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from task.exception()
    task.result()
