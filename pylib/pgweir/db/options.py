"""How a client sends its calls, and runs the transactions that it owns."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pgweir.db.call import Call
from pgweir.errors import InvalidArgument

Isolation = Literal["read committed", "repeatable read", "serializable"]
ISOLATION_LEVELS: tuple[Isolation, ...] = get_args(Isolation)


@dataclass(frozen=True)
class Options:
    """Settings are local to each transaction, so nothing stays behind on a pooled connection."""

    attempts: int
    lock_timeout_ms: int
    prepare: bool
    schema_version: int
    """The oldest schema that calls may be sent to."""
    gather: bool = False
    """Whether concurrent calls on one owner or rate key are sent together."""
    hitless: set[tuple[str, str]] = field(default_factory=set, compare=False)
    """The lifecycles' transitions that had no rate limits when the client last applied them."""

    def statement(self, call: Call[Any]) -> str:
        """The call as a whole transaction, in one round trip."""
        timeout_ms = call.lock_timeout_ms or self.lock_timeout_ms
        settings = f"pg_catalog.set_config('lock_timeout', '{timeout_ms:d}', true)"
        if not call.durable:
            settings += " || pg_catalog.set_config('synchronous_commit', 'off', true)"
        # The planner makes this a one-time filter, which runs before the function does.
        return f"{call.sql} where (select {settings}) is not null"

    def opening(self, isolation: str | None) -> bytes:
        """The first statements of a longer transaction."""
        sql = f"set local lock_timeout = {self.lock_timeout_ms:d}"
        if isolation is None:
            return sql.encode()
        level = isolation.lower().replace("_", " ")
        if level not in ISOLATION_LEVELS:
            raise InvalidArgument(f"isolation must be one of: {', '.join(ISOLATION_LEVELS)}")
        return f"set transaction isolation level {level}; {sql}".encode()
