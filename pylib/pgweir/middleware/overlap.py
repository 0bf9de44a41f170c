"""Middleware that keeps jobs of one key from running at the same time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from pgweir.calls.executor import awaited
from pgweir.client import Calls
from pgweir.errors import WeirError
from pgweir.limits.leases import LeaseHeld
from pgweir.middleware.context import JobContext, Limit
from pgweir.middleware.pipeline import (
    AsyncCallNext,
    Keyed,
    KeySpec,
    at_least_one,
    best_effort,
    seconds,
)


class LeaseLost(WeirError):
    """The function ran to its end, but lost its key on the way, so another may have overlapped."""

    code = "lease_lost"


class WithoutOverlapping(Keyed):
    """Runs at most `slots` jobs of a key at a time. The others skip, or with `wait`, wait.

    The key is renewed while the job runs, and frees itself at most `release_after` seconds after
    its holder died. With `renew=False` that is its whole lifetime. Raises LeaseLost if the
    key was lost while the function ran.
    """

    def __init__(
        self,
        key: KeySpec,
        release_after: float | timedelta = 300,
        *,
        renew: bool = True,
        wait: bool = False,
        slots: int = 1,
    ) -> None:
        super().__init__(key)
        self._release_after = seconds("release_after", release_after)
        self._renew, self._wait, self._slots = renew, wait, at_least_one("slots", slots)

    def limit(self, key: str) -> Limit | None:
        """The lease that queued jobs wait for; None if they skip instead."""
        return self._lease_limit(key) if self._wait else None

    def _lease_limit(self, key: str) -> Limit:
        return Limit("lease", key, {"slots": self._slots})

    async def _around(self, job: JobContext, weir: Calls[Any], call_next: AsyncCallNext) -> Any:
        """The key is freed wherever a task is cancelled."""
        lease = weir.lease(self.key_for(job), self._ttl(job), self._slots)
        since = time.monotonic()
        try:
            token = (await awaited(lease.acquire())).token
        except LeaseHeld as refusal:
            return self._turn_away(job, lease.key, refusal)
        try:
            with self._renewed(job, lease.key, token, since):
                return await call_next()
        finally:
            with best_effort("release the key"):
                await awaited(lease.release(token))

    def _ttl(self, job: JobContext) -> timedelta:
        # A dead worker's key should come free with its job, not minutes after it.
        if job.supervisor and self._renew:
            return timedelta(seconds=min(self._release_after, job.supervisor.claim_seconds))
        return timedelta(seconds=self._release_after)

    def _turn_away(self, job: JobContext, key: str, refusal: LeaseHeld) -> None:
        # The holder may be this job's own dead run, and skipping would then lose the job.
        if self._wait or job.recovered:
            job.wait_for(self._lease_limit(key), refusal)
            raise refusal
        job.skip(f"another job holds the key {key!r}")

    @contextmanager
    def _renewed(self, job: JobContext, key: str, token: int, since: float) -> Iterator[None]:
        ttl = self._ttl(job)
        if not self._renew:
            yield
        elif job.supervisor:
            with job.supervisor.renewing(job.job_id, key, token, ttl.total_seconds(), since):
                yield
        else:
            with job.weir.lease(key, ttl).keeping(token, ttl.total_seconds(), since) as held:
                yield
            if held.lost:
                raise LeaseLost(f"the lease on {key!r} was lost while the function ran")


class UniqueJob(WithoutOverlapping):
    """One at a time for the whole job, on a short lease, so that a crash soon frees the key."""

    def __init__(
        self, key: KeySpec = None, release_after: float | timedelta = 30, *, wait: bool = False
    ) -> None:
        super().__init__(key, release_after, wait=wait)
