"""The rate limit, lease and breaker methods of a client."""

from typing import Any

from pgweir.db.call import Call, call, scalar
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.values import Duration, document, duration
from pgweir.limits.breakers import Breaker
from pgweir.limits.leases import Lease
from pgweir.limits.rates import RateLimit, RateResult, spending


class LimitCalls(CallGroup[E]):
    def rate_limit(
        self, key: str, max_hits: int, per: Duration, *, durable: bool = True
    ) -> RateLimit[E]:
        """Without `durable`, a hit does not wait for the disk, and a server crash may forget it."""
        return RateLimit(self._executor, key, max_hits, per, durable)

    @operation
    def spend_rate_limits(
        self, *limits: RateLimit[Any] | tuple[RateLimit[Any], int], durable: bool = True
    ) -> Call[RateResult]:
        """Spends from every limit or from none. Pair a limit with its cost if that is not 1."""
        items = [
            {"key": limit.key, "max_hits": limit.max_hits, "per": limit.per, "cost": cost}
            for limit, cost in (item if isinstance(item, tuple) else (item, 1) for item in limits)
        ]
        return spending("try_spend_rate_limits", document(items), durable=durable)

    def lease(self, key: str, ttl: Duration, slots: int = 1) -> Lease[E]:
        return Lease(self._executor, key, ttl, slots)

    def breaker(self, key: str, max_failures: int, decay: Duration) -> Breaker[E]:
        return Breaker(self._executor, key, max_failures, decay)

    @operation
    def reset_rate_limit(self, key: str, per: Duration | None = None) -> Call[bool]:
        return call("reset_rate_limit", scalar, key, per=duration(per))

    @operation
    def reset_breaker(self, key: str) -> Call[bool]:
        return call("reset_breaker", scalar, key)

    @operation
    def break_lease(self, key: str) -> Call[int]:
        """Takes the key from its holders, and returns how many there were."""
        return call("break_lease", scalar, key)
