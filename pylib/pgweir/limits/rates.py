"""The sliding rate limiter."""

from dataclasses import dataclass
from datetime import datetime

from pgweir.calls.call import Call, Rows, build, call, one, repeatable, scalar, side_call
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import Duration, duration, flag, whole
from pgweir.errors import Refused


@dataclass(frozen=True, slots=True)
class RateResult:
    """The figures of one rate limit. It is as true as its `ok`."""

    ok: bool
    """Whether the cost fits."""
    remaining: int
    """The hits that are left: after the cost if it was spent, and otherwise before it."""
    retry_at: datetime | None
    """When a refused cost will fit; None if it fits now, or never will."""
    reset_at: datetime
    """When every hit so far will have left the window."""
    key: str
    """The key of the limit that these figures belong to."""
    max_hits: int
    """That limit's maximum, which tells two limits on one key apart."""

    def __bool__(self) -> bool:
        return self.ok


class RateLimitExceeded(Refused):
    """A rate limit refused, and nothing was spent.

    `details` has the `key`, `max_hits` and `remaining` of the limit that refuses for longest.
    """

    sqlstate = "WR004"
    code = "rate_limited"

    @property
    def key(self) -> str | None:
        """The key of the limit that refused."""
        return self.details.get("key")


def _spent(rows: Rows) -> RateResult:
    row = scalar(rows)
    if row["ok"]:
        return build(RateResult, row)
    del row["per"]  # Its text follows the connection's IntervalStyle.
    key, retry_at = row["key"], row["retry_at"]
    if retry_at is None:
        raise RateLimitExceeded(
            f"the cost is more than the rate limit ever allows for {key!r}", row
        )
    raise RateLimitExceeded(f"rate limit reached for {key!r}; try again at {retry_at}", row)


def spending(function: str, *arguments: object, durable: bool) -> Call[RateResult]:
    """Hits commit by themselves, so a rollback never gives them back."""
    spend = side_call(call(function, _spent, *arguments), once=True)
    spend.durable = flag("durable", durable)
    return spend


class RateLimit(CallGroup[E]):
    """At most `max_hits` in any span of `per`. Get one from `weir.rate_limit(...)`."""

    key: str
    """The key, as it is stored."""
    max_hits: int
    """The most hits that any span of `per` may have."""
    per: str | None
    """The length of the window, as interval text."""

    def __init__(self, executor: E, key: Key, max_hits: int, per: Duration, durable: bool) -> None:
        self._executor = executor
        self.key, self.max_hits = key_text("key", key), whole("max_hits", max_hits)
        self.per, self._durable = duration(per, "per"), durable

    @operation
    def spend(self, cost: int = 1) -> Call[RateResult]:
        """Counts `cost` hits, or raises RateLimitExceeded and counts none."""
        arguments = self.key, self.max_hits, self.per, cost
        return spending("try_spend_rate_limit", *arguments, durable=self._durable)

    @operation
    def check(self, cost: int = 1) -> Call[RateResult]:
        """Whether `cost` hits would fit now. Spends nothing; the result is false if not."""
        arguments = self.key, self.max_hits, self.per, cost
        return repeatable("check_rate_limit", one(RateResult), *arguments)
