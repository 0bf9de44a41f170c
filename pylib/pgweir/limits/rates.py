"""The sliding rate limiter."""

from dataclasses import dataclass
from datetime import datetime

from pgweir.db.call import Call, Rows, build, call, one, repeatable, scalar, side_call
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.values import Duration, duration, whole
from pgweir.errors import Refused


@dataclass(frozen=True, slots=True)
class RateResult:
    ok: bool
    remaining: int
    retry_at: datetime | None
    reset_at: datetime


class RateLimitExceeded(Refused):
    sqlstate = "WR004"
    code = "rate_limited"


def _spent(rows: Rows) -> RateResult:
    row = scalar(rows)
    if row["ok"]:
        return build(RateResult, row)
    if row["retry_at"] is None:
        raise RateLimitExceeded("the cost is more than the rate limit ever allows", row)
    raise RateLimitExceeded(f"rate limit reached; try again at {row['retry_at']}", row)


def spending(function: str, *arguments: object, durable: bool) -> Call[RateResult]:
    """Hits commit by themselves, so a rollback never gives them back."""
    spend = side_call(call(function, _spent, *arguments), once=True)
    spend.durable = durable
    return spend


class RateLimit(CallGroup[E]):
    def __init__(self, executor: E, key: str, max_hits: int, per: Duration, durable: bool) -> None:
        self._executor = executor
        self.key, self.max_hits, self.per = key, whole("max_hits", max_hits), duration(per)
        self._durable = durable

    @operation
    def spend(self, cost: int = 1) -> Call[RateResult]:
        """Counts hits, or raises RateLimitExceeded and counts none."""
        arguments = self.key, self.max_hits, self.per, whole("cost", cost)
        return spending("try_spend_rate_limit", *arguments, durable=self._durable)

    @operation
    def check(self, cost: int = 1) -> Call[RateResult]:
        arguments = self.key, self.max_hits, self.per, whole("cost", cost)
        return repeatable("check_rate_limit", one(RateResult), *arguments)
