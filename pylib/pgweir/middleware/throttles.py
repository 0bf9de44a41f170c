from datetime import timedelta
from typing import Any

from pgweir.calls.executor import awaited
from pgweir.client import Calls
from pgweir.errors import Refused
from pgweir.limits.breakers import BreakerResult
from pgweir.middleware.context import Defer, JobContext, Limit
from pgweir.middleware.failures import Exceptions, causes, matcher
from pgweir.middleware.pipeline import (
    AsyncCallNext,
    Keyed,
    KeySpec,
    at_least_one,
    best_effort,
    seconds,
)


class Throttled(Refused):
    """ThrottlesExceptions turned the call away. `retry_at` says when it lets calls in again."""

    code = "throttled"


class ThrottlesExceptions(Keyed):
    """A circuit breaker: it stops calling a function that keeps raising.

    It counts the function's exceptions, and lets them through. At `max_attempts` of them it raises
    Throttled without calling the function, until `decay_minutes` pass without another. In the queue
    the job then waits, and with `spend_attempt` loses an attempt. Jobs with the same `key` share
    the count; it defaults to the job's name. `on` says which exceptions count: a class, a tuple of
    them, or a function of the exception.
    """

    def __init__(
        self,
        max_attempts: int = 10,
        decay_minutes: float = 10,
        key: KeySpec = None,
        *,
        on: Exceptions = Exception,
        spend_attempt: bool = False,
    ) -> None:
        super().__init__(key)
        self._max = at_least_one("max_attempts", max_attempts)
        self._decay = timedelta(seconds=seconds("decay_minutes", decay_minutes * 60))
        self._spend_attempt = spend_attempt
        self._matches = matcher("on", on)

    def limit(self, key: str) -> Limit | None:
        return Limit("breaker", key, {"max_failures": self._max})

    def _admit(self, job: JobContext, key: str, state: BreakerResult) -> None:
        if state.retry_at:
            until = state.retry_at.isoformat()
            refusal = Throttled(
                f"{key!r} has failed {state.failures} times; throttled until {until}",
                {"retry_at": until, "failures": state.failures},
            )
            job.wait_for(self.limit(key), refusal, self._spend_attempt)
            raise refusal

    async def _around(self, job: JobContext, weir: Calls[Any], call_next: AsyncCallNext) -> Any:
        breaker = weir.breaker(self.key_for(job), self._max, self._decay)
        self._admit(job, breaker.key, await awaited(breaker.check()))
        try:
            return await call_next()
        except Exception as error:
            if self._counts(job, error):
                with best_effort("count the failure"):
                    await awaited(breaker.record_failure())
            raise

    def _counts(self, job: JobContext, error: Exception) -> bool:
        # What inner middleware raises before the function starts says nothing about the service.
        deferred = all(isinstance(cause, Defer) for cause in causes(error))
        return job.started and not deferred and self._matches(error)
