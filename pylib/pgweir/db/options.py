"""How a client sends its calls, and runs the transactions that it owns."""

import math
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, get_args

from pgweir.calls.call import Call
from pgweir.errors import InvalidArgument

Isolation = Literal["read committed", "repeatable read", "serializable"]
ISOLATION_LEVELS: tuple[Isolation, ...] = get_args(Isolation)
ANSWER_SECONDS = 0.1
"""How long before its deadline a call stops waiting for a lock or the pool, to hear the answer."""


@dataclass(frozen=True)
class Options:
    """Settings are local to each transaction, so nothing stays behind on a pooled connection.

    Timeouts are in seconds, and may be infinite.
    """

    attempts: int
    lock_timeout: float
    timeout: float
    prepare: bool
    schema_version: int
    """The oldest schema that calls may be sent to."""

    def deadline(self, call: Call[Any] | None = None) -> float:
        """When a call that starts now must have been answered, by the monotonic clock."""
        return time.monotonic() + ((call and call.timeout) or self.timeout)

    def statement(self, call: Call[Any], deadline: float) -> tuple[str, tuple[object, ...]]:
        """The call as a whole transaction, in one round trip, and its arguments."""
        left = deadline - ANSWER_SECONDS - time.monotonic()
        lock_timeout = _milliseconds(min(call.lock_timeout or self.lock_timeout, left))
        sql = _with_settings(call.sql, len(call.arguments) + 1, call.durable)
        return sql, (*call.arguments, lock_timeout)

    def opening(self, isolation: str | None) -> str:
        """The first statements of a longer transaction."""
        seconds = min(self.lock_timeout, self.timeout - ANSWER_SECONDS)
        sql = f"set local lock_timeout = {_milliseconds(seconds)}"
        if isolation is None:
            return sql
        level = isolation.lower().replace("_", " ")
        if level not in ISOLATION_LEVELS:
            raise InvalidArgument(f"isolation must be one of: {', '.join(ISOLATION_LEVELS)}")
        return f"set transaction isolation level {level}; {sql}"


@lru_cache(maxsize=1024)
def _with_settings(sql: str, lock_timeout_place: int, durable: bool) -> str:
    settings = f"pg_catalog.set_config('lock_timeout', ${lock_timeout_place}, true)"
    if not durable:
        settings += " || pg_catalog.set_config('synchronous_commit', 'off', true)"
    # The planner makes this a one-time filter, which runs before the function does.
    return f"{sql} where (select {settings}) is not null"


def _milliseconds(seconds: float) -> str:
    return "0" if seconds == math.inf else str(max(round(seconds * 1000), 1))
