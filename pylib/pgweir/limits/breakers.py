"""Breakers, which count recent failures."""

from dataclasses import dataclass
from datetime import datetime

from pgweir.db.call import Call, call, one, repeatable, scalar, side_call
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.values import Duration, duration, whole


@dataclass(frozen=True, slots=True)
class BreakerResult:
    ok: bool
    failures: int
    retry_at: datetime | None


class Breaker(CallGroup[E]):
    def __init__(self, executor: E, key: str, max_failures: int, decay: Duration) -> None:
        self._executor = executor
        self.key, self._decay = key, duration(decay)
        self._max_failures = whole("max_failures", max_failures)

    @operation
    def check(self) -> Call[BreakerResult]:
        return repeatable("check_breaker", one(BreakerResult), self.key, self._max_failures)

    @operation
    def record_failure(self) -> Call[int]:
        """Returns the count. It commits by itself, since the work that failed will roll back."""
        return side_call(call("record_failure", scalar, self.key, self._decay))
