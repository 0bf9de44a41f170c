"""Gathers the calls of tasks, as `gathering.threads` does those of threads."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pgweir.calls.call import Call, Rows
from pgweir.calls.cancellation import despite_cancellation
from pgweir.calls.executor import AsyncExecutor, Forwarding
from pgweir.errors import OutcomeUnknown
from pgweir.gathering.lines import TICK_SECONDS, Lines, Statement
from pgweir.gathering.waiters import Waiter


class AsyncGathering(Forwarding):
    """`Gathering` for asyncio. Each event loop has lines of its own."""

    def __init__(self, inner: AsyncExecutor, new_lines: Callable[[], Lines]) -> None:
        super().__init__(inner)
        self._new_lines = new_lines
        self._by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, _InLoop] = WeakKeyDictionary()

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.keys:
            return await self._inner.fetch(call)
        loop, waiter = asyncio.get_running_loop(), Waiter(call)
        if (here := self._by_loop.get(loop)) is None:
            here = self._by_loop[loop] = _InLoop(self._inner, self._new_lines())
        try:
            if alone := here.lines.add(waiter):
                await here.send_alone(alone)
            if not waiter.is_done:
                await here.answer_to(waiter, loop)
            return waiter.result()
        except asyncio.CancelledError:
            waiter.is_done = True
            await here.cancel_if_unwanted(waiter)
            raise
        finally:
            here.lines.remove(waiter)


class _InLoop:
    def __init__(self, inner: AsyncExecutor, lines: Lines) -> None:
        self._inner, self.lines = inner, lines
        self._in_flight: dict[asyncio.Task[Rows], Statement] = {}
        self._answered: list[asyncio.Future[None]] = []
        self._is_ticking = False

    async def send_alone(self, statement: Statement) -> None:
        outcome: Rows | BaseException
        try:
            outcome = await self._inner.fetch(statement.call)
        except BaseException as error:
            outcome = error
        self.lines.finish(statement, outcome)
        self._advance()

    def answer_to(self, waiter: Waiter, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        answered = loop.create_future()
        waiter.wake = partial(self._answered.append, answered)
        if not self._is_ticking:
            self._is_ticking = True
            loop.call_later(TICK_SECONDS, self._tick)
        self._advance()
        return answered

    def _tick(self) -> None:
        self.lines.tick()
        self._advance()
        self._is_ticking = bool(self.lines)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _advance(self) -> None:
        for statement in self.lines.next_statements():
            context = statement.waiters[0].context
            task = asyncio.create_task(self._inner.fetch(statement.call), context=context)
            self._in_flight[task] = statement
            task.add_done_callback(self._finish)
        # Last, and a turn later, so that the server has the next batch while these callers run.
        if self._answered:
            asyncio.get_running_loop().call_soon(_wake, self._answered.copy())
            self._answered.clear()

    def _finish(self, task: asyncio.Task[Rows]) -> None:
        outcome: Rows | BaseException
        if task.cancelled():
            outcome = OutcomeUnknown("the statement was cancelled, so the outcome is unknown")
        else:
            outcome = task.exception() or task.result()
        self.lines.finish(self._in_flight.pop(task), outcome)
        self._advance()

    async def cancel_if_unwanted(self, leaving: Waiter) -> None:
        """Cancels the waiter's statement, as it would a lone call's, if nobody else awaits it."""
        for task, statement in list(self._in_flight.items()):
            if leaving in statement.waiters and all(waiter.is_done for waiter in statement.waiters):
                if not task.cancelling():
                    task.cancel()
                await despite_cancellation(asyncio.wait([task]))


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
