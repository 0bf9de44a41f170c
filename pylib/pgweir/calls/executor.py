"""What every executor does with a call, wherever the rows come from.

Each executor is written once, as coroutines. Over a plain connection these block where they would
otherwise be suspended, so a thread can run them `at_once`, with no event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import nullcontext
from inspect import iscoroutine
from typing import TYPE_CHECKING, Any, TypeVar

from pgweir.calls import observers
from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.errors import InvalidArgument, OutcomeUnknown

T = TypeVar("T")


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

    def joins_transaction(self) -> bool:
        """Whether a call, unless it is a side call, would be part of a longer transaction."""
        return False

    async def close(self) -> None:  # noqa: B027
        """Closes the connections that it has opened in this process or event loop."""

    async def run(self, call: Call[T] | Dialogue[T]) -> T:
        """Sends the call, and any that its decoder asks for, and returns the result."""
        with observers.current.calling(call) if observers.current else nullcontext(call) as call:
            try:
                result = call.decode(await self.fetch(call)) if isinstance(call, Call) else call
            except OutcomeUnknown:
                if isinstance(call, Call) and call.if_lost:
                    call.if_lost(await self.for_keeper())
                raise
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


class Executor:
    """Runs calls, and blocks until each is done. It is the type argument of a plain client.

    The methods are those of `inner`, an executor over plain connections.
    """

    def __init__(self, inner: AsyncExecutor) -> None:
        self.inner = inner

    def fetch(self, call: Call[Any]) -> Rows:
        return at_once(self.inner.fetch(call))

    def for_keeper(self) -> "Executor":
        keepers = at_once(self.inner.for_keeper())
        assert isinstance(keepers, Executor)
        return keepers

    def joins_transaction(self) -> bool:
        return self.inner.joins_transaction()

    def close(self) -> None:
        at_once(self.inner.close())

    def run(self, call: Call[T] | Dialogue[T]) -> T:
        return at_once(self.inner.run(call))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return getattr(object.__getattribute__(self, "inner"), name)


class Forwarding(AsyncExecutor):
    """Leaves to another executor whatever a subclass does not do itself."""

    def __init__(self, inner: AsyncExecutor) -> None:
        self._inner = inner

    def _current(self) -> AsyncExecutor:
        return self._inner

    async def fetch(self, call: Call[Any]) -> Rows:
        return await self._current().fetch(call)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        return await self._current().converse(dialogue)

    async def for_keeper(self) -> AsyncExecutor | Executor:
        return await self._current().for_keeper()

    async def is_broken(self) -> bool:
        return await self._current().is_broken()

    def joins_transaction(self) -> bool:
        return self._current().joins_transaction()

    async def close(self) -> None:
        await self._inner.close()


def at_once(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that is never suspended, as if it were a plain function."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    except RuntimeError as error:
        if error.args == ("coroutine raised StopIteration",) and error.__cause__:
            raise error.__cause__ from None  # A user's plain function may raise that.
        raise
    work.close()
    raise InvalidArgument("something async was given to a plain client; use AsyncWeir")


async def awaited(result: Any) -> Any:
    """The result of a method that is plain on one kind of connection, and async on the other."""
    return await result if hasattr(result, "__await__") else result


async def ready(result: T) -> T:
    """A plain function's result, for code that would await an async one's."""
    return result


def finished(result: T, advice: str) -> T:
    """Refuses a coroutine where nothing would await it, so that its work cannot pass for done."""
    if iscoroutine(result):
        result.close()
        raise InvalidArgument(f"{result.__qualname__} was never run, since it is async; {advice}")
    return result
