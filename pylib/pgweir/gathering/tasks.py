"""Gathers the calls of tasks, as `gathering.threads` does those of threads."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.cancellation import despite_cancellation
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.errors import OutcomeUnknown
from pgweir.gathering.lines import TICK_SECONDS, Lines, Statement
from pgweir.gathering.waiters import Waiter

T = TypeVar("T")


class AsyncGathering(AsyncExecutor):
    """`Gathering` for asyncio. Each event loop has lines of its own."""

    def __init__(self, inner: AsyncExecutor, new_lines: Callable[[], Lines]) -> None:
        self._inner, self._new_lines = inner, new_lines
        self._by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, Lines] = WeakKeyDictionary()
        self._in_flight: dict[asyncio.Task[Rows], Statement] = {}
        self._ticking: set[Lines] = set()

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.keys:
            return await self._inner.fetch(call)
        loop, waiter = asyncio.get_running_loop(), Waiter(call)
        if (lines := self._by_loop.get(loop)) is None:
            lines = self._by_loop[loop] = self._new_lines()
        try:
            if alone := lines.add(waiter):
                await self._send_alone(lines, alone)
            if not waiter.is_done:
                await self._wait(lines, waiter)
            return waiter.result()
        finally:
            lines.remove(waiter)

    async def _send_alone(self, lines: Lines, statement: Statement) -> None:
        outcome: Rows | BaseException
        try:
            outcome = await self._inner.fetch(statement.call)
        except BaseException as error:
            outcome = error
        lines.finish(statement, outcome)
        self._advance(lines)

    async def _wait(self, lines: Lines, waiter: Waiter) -> None:
        woken = asyncio.get_running_loop().create_future()
        waiter.wake = lambda: None if woken.done() else woken.set_result(None)
        if lines not in self._ticking:
            self._ticking.add(lines)
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, lines)
        self._advance(lines)
        try:
            await woken
        except asyncio.CancelledError:
            waiter.is_done = True
            await self._cancel_if_unwanted(waiter)
            raise

    def _tick(self, lines: Lines) -> None:
        lines.tick()
        self._advance(lines)
        if lines:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, lines)
        else:
            self._ticking.discard(lines)

    def _advance(self, lines: Lines) -> None:
        for statement in lines.next_statements():
            context = statement.waiters[0].context
            task = asyncio.create_task(self._inner.fetch(statement.call), context=context)
            self._in_flight[task] = statement
            task.add_done_callback(partial(self._finish, lines))

    def _finish(self, lines: Lines, task: asyncio.Task[Rows]) -> None:
        outcome: Rows | BaseException
        if task.cancelled():
            outcome = OutcomeUnknown("the statement was cancelled, so the outcome is unknown")
        else:
            outcome = task.exception() or task.result()
        lines.finish(self._in_flight.pop(task), outcome)
        self._advance(lines)

    async def _cancel_if_unwanted(self, leaving: Waiter) -> None:
        """Cancels the waiter's statement, as it would a lone call's, if nobody else awaits it."""
        for task, statement in list(self._in_flight.items()):
            if leaving in statement.waiters and all(waiter.is_done for waiter in statement.waiters):
                if not task.cancelling():
                    task.cancel()
                await despite_cancellation(asyncio.wait([task]))

    async def converse(self, dialogue: Dialogue[T]) -> T:
        return await self._inner.converse(dialogue)

    async def for_keeper(self) -> AsyncExecutor | Executor:
        return await self._inner.for_keeper()

    async def close(self) -> None:
        await self._inner.close()
