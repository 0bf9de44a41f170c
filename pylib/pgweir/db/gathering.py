"""Sends the turns of `db.lines`, for threads and for asyncio.

A lone call is sent by its own caller. A turn is sent by a thread or a task of its own, so that
interrupting one caller does nothing to the others.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pgweir.db.call import Call, Line, Rows
from pgweir.db.cancellation import despite_cancellation
from pgweir.db.lines import Lines, Turn, Waiter
from pgweir.errors import OutcomeUnknown

Send = Callable[[Call[Any]], Rows]
AsyncSend = Callable[[Call[Any]], Coroutine[Any, Any, Rows]]


class Gatherer:
    """Gathers the calls of threads. A forked child starts with no lines."""

    def __init__(self, lock_timeout_ms: int) -> None:
        self._lock_timeout_ms = lock_timeout_ms
        self._by_process: dict[int, _ThreadLines] = {}

    def fetch(self, call: Call[Any], line: Line, send: Send) -> Rows:
        """The rows that `send(call)` would give, once it is the call's turn in the line."""
        pid = os.getpid()
        if pid not in self._by_process:
            self._by_process.setdefault(pid, _ThreadLines(self._lock_timeout_ms))
        return self._by_process[pid].fetch(call, line, send)


class _ThreadLines:
    def __init__(self, lock_timeout_ms: int) -> None:
        self._lines, self._lock = Lines(lock_timeout_ms), threading.Lock()

    def fetch(self, call: Call[Any], line: Line, send: Send) -> Rows:
        opened: list[Line] = []
        future: Future[Rows] | None = None
        try:
            with self._lock:
                if self._lines.start_alone(line):
                    opened = [line]
                else:
                    future = Future()
                    opened = self._lines.join(line, Waiter(call, future))
            if future is None:
                return send(call)
            self._advance(opened, send)
            return future.result()
        finally:
            if future is not None:
                with self._lock:
                    future.cancel()
            self._advance(opened, send)

    def _advance(self, lines: list[Line], send: Send) -> None:
        """Empties the list, and starts a thread for each of its lines in which calls wait."""
        while lines:
            with self._lock:
                turn = self._lines.next_turn(lines.pop())
            if turn:
                try:
                    threading.Thread(
                        target=self._drain, args=(turn, send), name="pgweir-line", daemon=True
                    ).start()
                except RuntimeError:  # Python starts no thread once the main one has ended.
                    self._drain(turn, send)

    def _drain(self, turn: Turn | None, send: Send) -> None:
        while turn:
            outcome: Rows | BaseException
            try:
                outcome = turn.waiters[0].context.run(send, turn.call)
            except BaseException as error:
                outcome = error
            with self._lock:
                opened = self._lines.finish(turn, outcome)
                turn.deliver()
                turn = self._lines.next_turn(turn.line)
            self._advance(opened, send)


class AsyncGatherer:
    """Gathers the calls of tasks. Each event loop has lines of its own."""

    def __init__(self, lock_timeout_ms: int) -> None:
        self._lock_timeout_ms = lock_timeout_ms
        self._by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, Lines] = WeakKeyDictionary()
        self._in_flight: dict[asyncio.Task[Rows], Turn] = {}

    async def fetch(self, call: Call[Any], line: Line, send: AsyncSend) -> Rows:
        """The rows that `send(call)` would give, once it is the call's turn in the line."""
        loop = asyncio.get_running_loop()
        if (lines := self._by_loop.get(loop)) is None:
            lines = self._by_loop[loop] = Lines(self._lock_timeout_ms)
        if lines.start_alone(line):
            try:
                return await send(call)
            finally:
                self._advance(lines, [line], send)
        future: asyncio.Future[Rows] = loop.create_future()
        waiter = Waiter(call, future)
        if opened := lines.join(line, waiter):
            self._advance(lines, opened, send)
        try:
            return await future
        except asyncio.CancelledError:
            await self._cancel_if_unwanted(waiter)
            raise

    def _advance(self, lines: Lines, due: list[Line], send: AsyncSend) -> None:
        for line in due:
            if turn := lines.next_turn(line):
                task = asyncio.create_task(send(turn.call), context=turn.waiters[0].context)
                self._in_flight[task] = turn
                task.add_done_callback(partial(self._finish, lines, send))

    def _finish(self, lines: Lines, send: AsyncSend, task: asyncio.Task[Rows]) -> None:
        turn = self._in_flight.pop(task)
        outcome: Rows | BaseException
        if task.cancelled():
            outcome = OutcomeUnknown("the statement was cancelled, so the outcome is unknown")
        else:
            outcome = task.exception() or task.result()
        self._advance(lines, [turn.line, *lines.finish(turn, outcome)], send)
        turn.deliver()  # Last, so that the server has the next batch while these callers run.

    async def _cancel_if_unwanted(self, leaving: Waiter) -> None:
        """Cancels the waiter's statement, as it would a lone call's, if nobody else awaits it."""
        for task, turn in list(self._in_flight.items()):
            if leaving in turn.waiters and all(waiter.future.done() for waiter in turn.waiters):
                if not task.cancelling():
                    task.cancel()
                await despite_cancellation(asyncio.wait([task]))
