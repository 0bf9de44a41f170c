"""Breakers, which count recent failures."""

from dataclasses import dataclass
from datetime import datetime

from pgweir.calls.call import Call, call, one, repeatable, scalar, side_call
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import Duration, duration, whole


@dataclass(frozen=True, slots=True)
class BreakerResult:
    """The state of a breaker. It is as true as its `ok`."""

    ok: bool
    """False once the key has `max_failures` failures."""
    failures: int
    """How many failures count now."""
    retry_at: datetime | None
    """When the count returns to zero, unless another failure comes; None while `ok`."""

    def __bool__(self) -> bool:
        return self.ok


class Breaker(CallGroup[E]):
    """The failures of one key. Get one from `weir.breaker(...)`."""

    key: str
    """The key, as it is stored."""

    def __init__(self, executor: E, key: Key, max_failures: int, decay: Duration) -> None:
        self._executor = executor
        self.key, self._decay = key_text("key", key), duration(decay, "decay")
        self._max_failures = whole("max_failures", max_failures)

    @operation
    def check(self) -> Call[BreakerResult]:
        """Whether work may go ahead. The result is false if there were too many failures."""
        return repeatable("check_breaker", one(BreakerResult), self.key, self._max_failures)

    @operation
    def record_failure(self) -> Call[int]:
        """Returns the count. It commits by itself, since the work that failed will roll back."""
        return side_call(call("record_failure", scalar, self.key, self._decay, self._max_failures))
