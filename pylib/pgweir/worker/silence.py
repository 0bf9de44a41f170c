"""Hangs up on connections that a failover has left silent or read-only.

A proxy still answers TCP's keepalives, so only a deadline on each call can notice.
"""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from psycopg_pool import AsyncConnectionPool

from pgweir.client import AsyncWeir
from pgweir.db.async_pools import AsyncPool, Connection

log = logging.getLogger("pgweir.worker")
extra_patience: ContextVar[float] = ContextVar("extra_patience", default=0)
"""More seconds for the calls of a task that runs the application's own SQL."""


class Watchdog:
    """Gives each call of a client `seconds` to be answered. A late one fails as if cut off."""

    def __init__(self, weir: AsyncWeir, seconds: float, on_failover: Callable[[], None]) -> None:
        self._seconds, self._on_failover = seconds, on_failover
        self._due_at: dict[Connection, float] = {}
        self.answered_at = 0.0
        self.read_only_at = math.inf
        """When a call last failed on a read-only server, until that spell is over."""
        for executor in (weir._owned, weir._owned.side):
            executor.pool = _WatchedPool(executor.pool, self)

    def taken(self, connection: Connection) -> None:
        self._due_at[connection] = time.monotonic() + self._seconds + extra_patience.get()

    def given_back(self, connection: Connection) -> None:
        self._due_at.pop(connection, None)
        if not connection.closed:
            self.answered_at = time.monotonic()

    async def watch_forever(self) -> None:
        while True:
            await asyncio.sleep(self._seconds / 10)
            if any(due_at < time.monotonic() for due_at in self._due_at.values()):
                log.warning("the database gave no answer in %g s; reconnecting", self._seconds)
                self.hang_up()
                self._on_failover()
            elif time.monotonic() > self.read_only_at + self._seconds:
                self.read_only_at = math.inf
                self._on_failover()

    def hang_up(self) -> None:
        """Cuts every connection in use. A pool that loses one replaces its idle ones too."""
        while self._due_at:
            connection, _ = self._due_at.popitem()
            if not connection.closed:
                # Closing the socket under the event loop would leave the call waiting for ever.
                with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as line:
                    line.shutdown(socket.SHUT_RDWR)


class _WatchedPool(AsyncPool):
    def __init__(self, pool: AsyncPool, watchdog: Watchdog) -> None:
        super().__init__(pool.source, pool._size, pool._given)
        self._watchdog = watchdog

    async def take(self) -> tuple[AsyncConnectionPool[Any] | None, Connection]:
        pool, connection = await super().take()
        self._watchdog.taken(connection)
        return pool, connection

    async def give_back(
        self, pool: AsyncConnectionPool[Any] | None, connection: Connection, lost: bool = False
    ) -> None:
        self._watchdog.given_back(connection)
        if not connection.closed and connection.pgconn.error_message and _is_read_only(connection):
            await connection.close()  # A new connection may reach the new primary.
            self._watchdog.read_only_at, lost = time.monotonic(), True
        await super().give_back(pool, connection, lost)


def _is_read_only(connection: Connection) -> bool:
    flags = ("in_hot_standby", "default_transaction_read_only")
    return any(connection.info.parameter_status(flag) == "on" for flag in flags)
