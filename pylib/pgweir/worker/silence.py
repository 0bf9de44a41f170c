"""Notices, from the supervisor's own calls, a failover that has left connections useless."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from psycopg.errors import ReadOnlySqlTransaction

from pgweir.calls.call import Call, Rows
from pgweir.calls.executor import AsyncExecutor
from pgweir.errors import OutcomeUnknown

log = logging.getLogger("pgweir.worker")


class Watchdog(AsyncExecutor):
    """Calls `on_failover` if a call gets no answer, or once the server stops being read-only."""

    def __init__(
        self, inner: AsyncExecutor, seconds: float, on_failover: Callable[[], None]
    ) -> None:
        self._inner, self._seconds, self._on_failover = inner, seconds, on_failover
        self.answered_at = 0.0
        self._read_only_at = math.inf

    async def fetch(self, call: Call[Any]) -> Rows:
        call.timeout = call.timeout or self._seconds
        try:
            rows = await self._inner.fetch(call)
        except ReadOnlySqlTransaction:
            self._read_only_at = time.monotonic()
            raise
        except OutcomeUnknown as error:
            if error.details.get("timed_out"):
                log.warning("the database gave no answer in %g s; reconnecting", self._seconds)
                self._on_failover()
            raise
        self.answered_at = time.monotonic()
        if self.answered_at > self._read_only_at + self._seconds:
            self._read_only_at = math.inf
            self._on_failover()
        return rows
