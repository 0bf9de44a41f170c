"""The rate limit, lease and breaker methods of a client."""

from typing import Any

from pgweir.calls.call import Call, call, scalar
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, whole, wrong_type
from pgweir.limits.breakers import Breaker
from pgweir.limits.leases import Lease
from pgweir.limits.rates import RateLimit, RateResult, spending


class LimitCalls(CallGroup[E]):
    """Rate limits, leases and breakers. Each key is text, an int, a UUID or a model instance."""

    def rate_limit(
        self, key: Key, max_hits: int, per: Duration, *, durable: bool = True
    ) -> RateLimit[E]:
        """A limit of `max_hits` in any span of `per`, to `spend` from or to `check`.

        Without `durable`, a hit does not wait for the disk, and a server crash may forget it.
        """
        return RateLimit(self._executor, key, max_hits, per, durable)

    @operation
    def spend_rate_limits(
        self, *limits: RateLimit[Any] | tuple[RateLimit[Any], int], durable: bool = True
    ) -> Call[RateResult]:
        """Spends from every limit, or raises RateLimitExceeded and spends from none.

        Pair a limit with its cost if that is not 1. Returns the figures of the limit that has the
        least room left.
        """
        items = [rate_item(limit) for limit in limits]
        spend = spending("try_spend_rate_limits", items, durable=durable)
        spend.keys = tuple(("rate", str(item["key"])) for item in items)
        return spend

    def lease(self, key: Key, ttl: Duration, slots: int = 1) -> Lease[E]:
        """A key that `slots` callers may hold at once, each for `ttl` unless it renews.

        Use it in a `with` block, or `acquire` and `release` it yourself.
        """
        return Lease(self._executor, key, ttl, slots)

    def breaker(self, key: Key, max_failures: int, decay: Duration) -> Breaker[E]:
        """A breaker that opens at `max_failures`, until `decay` passes without another."""
        return Breaker(self._executor, key, max_failures, decay)

    @operation
    def reset_rate_limit(self, key: Key, per: Duration | None = None) -> Call[bool]:
        """Forgets a key's hits, for one `per` or for all. Returns whether it had any."""
        return call("reset_rate_limit", scalar, key, per=per)

    @operation
    def reset_breaker(self, key: Key) -> Call[bool]:
        """Forgets a key's failures. Returns whether it had any."""
        return call("reset_breaker", scalar, key)

    @operation
    def break_lease(self, key: Key) -> Call[int]:
        """Takes the key from its holders, and returns how many there were."""
        return call("break_lease", scalar, key)


def rate_item(given: RateLimit[Any] | tuple[RateLimit[Any], int]) -> dict[str, object]:
    """A limit, alone or paired with its cost, as SQL takes it in a list."""
    limit, cost = given if isinstance(given, tuple) else (given, 1)
    if not isinstance(limit, RateLimit):
        raise wrong_type("each of limits", "a RateLimit", limit)
    cost = whole("cost", cost)
    return {"key": limit.key, "max_hits": limit.max_hits, "per": limit.per, "cost": cost}
