"""Calls in a transaction of someone else's, which pgweir never commits, rolls back or retries."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.db.links import Link
from pgweir.db.options import Options
from pgweir.db.retries import current_attempts

T = TypeVar("T")


class Borrowed(AsyncExecutor):
    """Sends calls on a link. `side` is the executor for side calls, or a function that finds it."""

    def __init__(
        self,
        link: Link,
        options: Options,
        side: AsyncExecutor | Callable[[], Awaitable[AsyncExecutor]],
    ) -> None:
        self._link, self.options, self._side = link, options, side

    async def converse(self, dialogue: Dialogue[T]) -> T:
        async with self._link.transaction_if_none():
            return await super().converse(dialogue)

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.side:
            sending = self._link.send(call.sql, call.arguments, self.options)
            return await self._link.guarded(sending)
        answer = _kept_answer(call)
        if not answer:
            answer += await (await self.for_side_calls()).fetch(call)
        return answer

    async def for_side_calls(self) -> AsyncExecutor:
        """The executor that side calls go to."""
        if own := self._link.own_side(self.options):
            return own
        self._side = await self._side() if callable(self._side) else self._side
        return self._side

    async def for_keeper(self) -> AsyncExecutor | Executor:
        return await (await self.for_side_calls()).for_keeper()

    async def is_broken(self) -> bool:
        return await self._link.is_broken()

    def joins_transaction(self) -> bool:
        return True


def _kept_answer(call: Call[Any]) -> list[str]:
    """The rows that an earlier attempt of this transaction got, or a list to keep them in."""
    attempts = current_attempts.get()
    return attempts.kept_rows((call.sql, *call.arguments)) if attempts and call.once else []
