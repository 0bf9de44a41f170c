"""Executors for a transaction that someone else owns: they never commit, roll back or retry."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from pgweir.db.call import Call, Dialogue, Rows
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.links import AsyncLink, Link, send, send_async
from pgweir.db.options import Options
from pgweir.db.retries import current_attempts

T = TypeVar("T")


class Borrowed(Executor):
    """Sends calls on a link. `side_for` gives the executor for side calls to a link's database."""

    side_in_tests: ClassVar[Callable[[Link, Options], Executor | None] | None] = None
    """Set by a framework's tests, whose transaction must take the side calls on its links too."""

    def __init__(
        self, link: Link, options: Options, side_for: Callable[[dict[str, str]], Executor]
    ) -> None:
        self._link, self.options, self._side_for = link, options, side_for
        self._side: Executor | None = None

    def converse(self, dialogue: Dialogue[T]) -> T:
        with self._link.transaction_if_none():
            return super().converse(dialogue)

    def fetch(self, call: Call[Any]) -> Rows:
        if not call.side:
            return send(self._link, call, call.sql, self.options)
        answer = _kept_answer(call)
        if not answer:
            answer += self.for_side_calls().fetch(call)
        return answer

    def for_side_calls(self) -> Executor:
        if Borrowed.side_in_tests and (side := Borrowed.side_in_tests(self._link, self.options)):
            return side
        self._side = self._side or self._side_for(self._link.parameters())
        return self._side

    def is_broken(self) -> bool:
        return self._link.is_broken()


class AsyncBorrowed(AsyncExecutor):
    """`Borrowed` for asyncio."""

    def __init__(
        self, link: AsyncLink, options: Options, side_for: Callable[[dict[str, str]], AsyncExecutor]
    ) -> None:
        self._link, self.options, self._side_for = link, options, side_for
        self._side: AsyncExecutor | None = None

    async def converse(self, dialogue: Dialogue[T]) -> T:
        async with self._link.transaction_if_none():
            return await super().converse(dialogue)

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.side:
            return await send_async(self._link, call, call.sql, self.options)
        answer = _kept_answer(call)
        if not answer:
            answer += await (await self.for_side_calls()).fetch(call)
        return answer

    async def for_side_calls(self) -> AsyncExecutor:
        self._side = self._side or self._side_for(await self._link.parameters())
        return self._side

    async def unpooled(self) -> AsyncExecutor:
        return await (await self.for_side_calls()).unpooled()

    async def is_broken(self) -> bool:
        return await self._link.is_broken()


def _kept_answer(call: Call[Any]) -> list[str]:
    """The rows that an earlier attempt of this transaction got, or a list to keep them in."""
    attempts = current_attempts.get()
    return attempts.kept_rows((call.sql, *call.arguments)) if attempts and call.once else []
