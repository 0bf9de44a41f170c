from datetime import timedelta
from typing import Any

from pgweir.calls.executor import awaited
from pgweir.client import Calls
from pgweir.limits.rates import RateLimitExceeded
from pgweir.middleware.context import JobContext, Limit
from pgweir.middleware.pipeline import AsyncCallNext, Keyed, KeySpec, at_least_one, seconds


class RateLimited(Keyed):
    """Starts at most `max` jobs in any span of `window` seconds.

    Past that it raises RateLimitExceeded. In the queue the job then waits, and with `spend_attempt`
    loses an attempt. Jobs with the same `key` share the limit: it is a template such as
    "api_{tenant}" or a function of the arguments, and defaults to the job's name.
    """

    def __init__(
        self,
        max: int,
        window: float | timedelta,
        key: KeySpec = None,
        *,
        spend_attempt: bool = False,
    ) -> None:
        super().__init__(key)
        self._max = at_least_one("max", max)
        self._window = timedelta(seconds=seconds("window", window))
        self._spend_attempt = spend_attempt

    def limit(self, key: str) -> Limit | None:
        figures = {"max_hits": self._max, "per": f"{self._window.total_seconds():f} seconds"}
        return Limit("rate", key, figures)

    async def _around(self, job: JobContext, weir: Calls[Any], call_next: AsyncCallNext) -> Any:
        key = self.key_for(job)
        try:
            await awaited(weir.rate_limit(key, self._max, self._window).spend())
        except RateLimitExceeded as refusal:
            job.wait_for(self.limit(key), refusal, self._spend_attempt)
            raise
        return await call_next()
