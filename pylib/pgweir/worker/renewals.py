"""Keeps a worker's claims, and its jobs' leases, from lapsing."""

import asyncio
import time
from collections.abc import Callable

from pgweir.calls.executor import AsyncExecutor
from pgweir.client import Calls
from pgweir.worker.queue import Queue
from pgweir.worker.runs import JobLease, Run
from pgweir.worker.waiting import outage_tolerated

RENEWALS_PER_TTL = 5
_TICK_SECONDS = 0.05


class Renewer:
    """A claim whose row is locked is waited for apart, so that it costs no other job its own."""

    def __init__(
        self,
        queue: Queue[AsyncExecutor],
        weir: Calls[AsyncExecutor],
        in_hand: Callable[[], list[Run]],
        on_renewed: Callable[[float], None],
    ) -> None:
        self._queue, self._weir = queue, weir
        self._in_hand, self._on_renewed = in_hand, on_renewed
        self._missed: list[Run] = []

    async def renew_forever(self) -> None:
        renewed_at = 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            runs, now = [run for run in self._in_hand() if not run.lost], time.monotonic()
            leases = [lease for run in runs for lease in run.leases.values() if not lease.lost_at]
            held: list[Run | JobLease] = [*runs, *leases]
            if any(now > max(i.since, renewed_at) + i.ttl / RENEWALS_PER_TTL for i in held):
                async with outage_tolerated("renew claims"):
                    self._missed = await self._renew(runs, skip_locked=True)
                    await asyncio.gather(*(self._renew_lease(lease, now) for lease in leases))
                    self._on_renewed(renewed_at := now)

    async def wait_for_missed_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._missed:
                async with outage_tolerated("renew the claims of locked jobs"):
                    runs, self._missed = self._missed, []
                    for run in await self._renew(runs, skip_locked=False):
                        run.lost = True

    async def _renew(self, runs: list[Run], skip_locked: bool) -> list[Run]:
        """Returns the runs that it could not renew."""
        sent_at = time.monotonic()
        kept = set(await self._queue.renew([run.fence for run in runs], skip_locked))
        for run in runs:
            if run.job_id in kept:
                run.since = max(run.since, sent_at)
        return [run for run in runs if run.job_id not in kept]

    async def _renew_lease(self, lease: JobLease, now: float) -> None:
        if await self._weir.lease(lease.key, f"{lease.ttl:f} seconds").renew(lease.token):
            lease.since = now
        else:
            lease.lost_at = time.monotonic()
