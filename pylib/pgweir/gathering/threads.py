"""Gathers the calls of threads.

A lone call is sent by its own caller. Any other statement gets a thread of its own, so that
interrupting one caller does nothing to the others.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

from pgweir.calls.call import Call, Rows
from pgweir.calls.executor import AsyncExecutor, Forwarding, at_once
from pgweir.gathering.lines import TICK_SECONDS, Lines, Statement
from pgweir.gathering.waiters import Waiter


class Gathering(Forwarding):
    """Wraps an executor whose calls commit by themselves. A forked child starts with no lines."""

    def __init__(self, inner: AsyncExecutor, new_lines: Callable[[], Lines]) -> None:
        super().__init__(inner)
        self._new_lines = new_lines
        self._by_process: dict[int, tuple[Lines, threading.Lock]] = {}

    def _lines(self) -> tuple[Lines, threading.Lock]:
        return self._by_process.get(os.getpid()) or self._by_process.setdefault(
            os.getpid(), (self._new_lines(), threading.Lock())
        )

    async def fetch(self, call: Call[Any]) -> Rows:
        if not call.keys:
            return await self._inner.fetch(call)
        (lines, lock), waiter = self._lines(), Waiter(call)
        try:
            with lock:
                alone = lines.add(waiter)
            if alone and (following := await self._send(alone, lines, lock)):
                self._start(following)
            if not waiter.is_done:
                self._wait(waiter)
            return waiter.result()
        finally:
            with lock:
                lines.remove(waiter)

    def _wait(self, waiter: Waiter) -> None:
        (lines, lock), woken = self._lines(), threading.Lock()
        woken.acquire()
        waiter.wake = woken.release
        while not waiter.is_done:
            with lock:
                lines.tick()
                statements = lines.next_statements()
            self._start(statements)
            if not waiter.is_done:
                woken.acquire(timeout=TICK_SECONDS)

    async def _send(
        self, statement: Statement, lines: Lines, lock: threading.Lock
    ) -> list[Statement]:
        """Sends it, and returns what is to be sent next."""
        outcome: Rows | BaseException
        try:
            outcome = await self._inner.fetch(statement.call)
        except BaseException as error:
            outcome = error
        with lock:
            lines.finish(statement, outcome)
            return lines.next_statements()

    def _start(self, statements: list[Statement]) -> None:
        for statement in statements:
            sender = threading.Thread(None, self._keep_sending, "pgweir-line", [statement])
            sender.daemon = True
            try:
                sender.start()
            except RuntimeError:  # Python starts no thread once the main one has ended.
                self._keep_sending(statement)

    def _keep_sending(self, statement: Statement) -> None:
        def send(statement: Statement) -> list[Statement]:
            return at_once(self._send(statement, *self._lines()))

        while following := statement.waiters[0].context.copy().run(send, statement):
            statement = following.pop()
            self._start(following)
