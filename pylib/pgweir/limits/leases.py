"""Leases. Every call commits by itself, so that no open transaction holds up a renewal."""

from dataclasses import dataclass
from datetime import datetime

from pgweir.db.call import Call, Rows, build, call, repeatable, scalar, side_call
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.values import Duration, duration, whole
from pgweir.errors import Refused


@dataclass(frozen=True, slots=True)
class LeaseResult:
    token: int
    expires_at: datetime


class LeaseHeld(Refused):
    sqlstate = "WR005"
    code = "lease_held"


class Lease(CallGroup[E]):
    def __init__(self, executor: E, key: str, ttl: Duration, slots: int) -> None:
        self._executor = executor
        self.key, self._ttl, self._slots = key, duration(ttl), whole("slots", slots)

    def _acquired(self, rows: Rows) -> LeaseResult:
        row = scalar(rows)
        if not row["ok"]:
            raise LeaseHeld(f"lease {self.key!r} is held until {row['retry_at']}", row)
        return build(LeaseResult, row)

    @operation
    def acquire(self) -> Call[LeaseResult]:
        """Takes a slot, or raises LeaseHeld."""
        return side_call(
            call("try_acquire_lease", self._acquired, self.key, self._ttl, self._slots)
        )

    @operation
    def renew(self, token: int) -> Call[bool]:
        """False if the lease is no longer yours."""
        return side_call(repeatable("renew_lease", scalar, self.key, token, self._ttl))

    @operation
    def release(self, token: int) -> Call[bool]:
        return side_call(repeatable("release_lease", scalar, self.key, token))
