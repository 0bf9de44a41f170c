"""What every executor does with a call, wherever the rows come from."""

from abc import ABC, abstractmethod
from inspect import iscoroutine
from typing import Any, TypeVar

from pgweir.calls import observers
from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.errors import InvalidArgument

T = TypeVar("T")


class Executor(ABC):
    """Runs calls, and blocks until each is done. It is the type argument of a plain client."""

    @abstractmethod
    def fetch(self, call: Call[Any]) -> Rows:
        """Sends the call, and raises pgweir's exceptions for the server's errors."""

    def for_keeper(self) -> "Executor":
        """An executor for the same database, on a connection that only the keeper uses."""
        return self

    def is_broken(self) -> bool:
        """Whether an earlier error has left a borrowed connection unable to send anything."""
        return False

    def close(self) -> None:  # noqa: B027
        """Closes the connections that it has opened. A later call opens new ones."""

    def run(self, call: Call[T] | Dialogue[T]) -> T:
        """Sends the call, and any that its decoder asks for, and returns the result."""
        with observers.calling(call) as call:
            result = call.decode(self.fetch(call)) if isinstance(call, Call) else call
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

    async def for_keeper(self) -> "AsyncExecutor | Executor":
        """An executor for the same database, on a connection that only the keeper uses."""
        return self

    async def is_broken(self) -> bool:
        """Whether an earlier error has left a borrowed connection unable to send anything."""
        return False

    async def close(self) -> None:  # noqa: B027
        """Closes the connections that it has opened in this event loop."""

    async def run(self, call: Call[T] | Dialogue[T]) -> T:
        """Sends the call, and any that its decoder asks for, and returns the result."""
        with observers.calling(call) as call:
            result = call.decode(await self.fetch(call)) if isinstance(call, Call) else call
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
