"""Middleware that keeps jobs of one key from running at the same time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from pgweir.errors import WeirError
from pgweir.limits.leases import LeaseHeld
from pgweir.middleware.context import JobContext, Limit
from pgweir.middleware.pipeline import (
    AsyncCallNext,
    CallNext,
    Keyed,
    KeySpec,
    at_least_one,
    best_effort,
    seconds,
)

RENEWALS_PER_TTL = 5


class LeaseLost(WeirError):
    """The function ran to its end, but lost its key on the way, so another may have overlapped."""

    code = "lease_lost"


class WithoutOverlapping(Keyed):
    """Runs at most `slots` jobs of a key at a time. The others skip, or with `wait`, wait.

    The key is renewed while the job runs, and frees itself at most `release_after` seconds after
    its holder died. With `renew=False` that is its whole lifetime.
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

    def handle(self, job: JobContext, call_next: CallNext) -> Any:
        """Runs the job while it holds the key. Raises LeaseLost if it lost the key meanwhile."""
        lease = job.weir.lease(self.key_for(job), self._ttl(job), self._slots)
        since = time.monotonic()
        try:
            token = lease.acquire().token
        except LeaseHeld as refusal:
            return self._turn_away(job, lease.key, refusal)
        try:
            with self._renewed(job, lease.key, token, since):
                return call_next()
        finally:
            with best_effort("release the key"):
                lease.release(token)

    async def handle_async(self, job: JobContext, call_next: AsyncCallNext) -> Any:
        """`handle` for `async def`. The key is freed wherever the task is cancelled."""
        lease = job.async_weir.lease(self.key_for(job), self._ttl(job), self._slots)
        since = time.monotonic()
        try:
            token = (await lease.acquire()).token
        except LeaseHeld as refusal:
            return self._turn_away(job, lease.key, refusal)
        try:
            with self._renewed(job, lease.key, token, since):
                return await call_next()
        finally:
            with best_effort("release the key"):
                await lease.release(token)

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

    def _renewed(
        self, job: JobContext, key: str, token: int, since: float
    ) -> AbstractContextManager[None]:
        if not self._renew:
            return nullcontext()
        ttl = self._ttl(job)
        if job.supervisor:
            return job.supervisor.renewing(job.job_id, key, token, ttl.total_seconds(), since)
        lease = job.weir.lease(key, ttl)
        return _renewing_in_a_thread(key, lambda: lease.renew(token), ttl.total_seconds(), since)


class UniqueJob(WithoutOverlapping):
    """One at a time for the whole job, on a short lease, so that a crash soon frees the key."""

    def __init__(
        self, key: KeySpec = None, release_after: float | timedelta = 30, *, wait: bool = False
    ) -> None:
        super().__init__(key, release_after, wait=wait)


@contextmanager
def _renewing_in_a_thread(
    key: str, renew: Callable[[], bool], ttl: float, since: float
) -> Iterator[None]:
    """A thread, also for `async def`, since a blocked event loop must not cost the job its key."""
    done, held_until = threading.Event(), since + ttl

    def keep_renewing() -> None:
        nonlocal held_until
        while held_until and not done.wait(ttl / RENEWALS_PER_TTL):
            with best_effort("renew the key"):
                asked_at = time.monotonic()
                still_held = renew()
                if not done.is_set():
                    held_until = asked_at + ttl if still_held else 0

    threading.Thread(target=keep_renewing, name="pgweir-lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
    if time.monotonic() >= held_until:
        raise LeaseLost(f"the lease on {key!r} was lost while the function ran")
