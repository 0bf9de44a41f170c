"""Claims jobs for a group of children, but only as many as can start at once.

Nothing is fetched ahead, so a worker that is killed costs no attempt of a job that never started.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from pgweir.calls.executor import AsyncExecutor
from pgweir.calls.values import document
from pgweir.errors import OutcomeUnknown
from pgweir.jobs.job import Job
from pgweir.worker.children import ChildProcess
from pgweir.worker.queue import Queue
from pgweir.worker.reporter import Reporter
from pgweir.worker.runs import RELEASED, Run
from pgweir.worker.settings import Settings
from pgweir.worker.waiting import outage_tolerated, wait_for

log = logging.getLogger("pgweir.worker")


class Feeder:
    """A worker has two: one for plain jobs, and a concurrent one for `async def` jobs."""

    def __init__(
        self,
        settings: Settings,
        jobs: list[Job[..., object]],
        queue: Queue[AsyncExecutor],
        reporter: Reporter,
        in_hand: Callable[[], list[Run]],
        concurrent: bool,
    ) -> None:
        self._settings, self._queue, self._reporter = settings, queue, reporter
        self._in_hand, self.concurrent = in_hand, concurrent
        self._capacity = settings.processes * (settings.concurrency if concurrent else 1)
        self._timeouts = {job.name: job.timeout or settings.timeout for job in jobs}
        self.defaults = document({job.name: job.declared_options for job in jobs})
        self.names = list(self._timeouts)
        self._missing: set[str] = set()
        self.children: list[ChildProcess] = []
        self.waiting: deque[Run] = deque()
        """Claimed, but not started: jobs that must run alone, or whose child died meanwhile."""
        self.wake = asyncio.Event()
        self.stopping = self.is_idle = self._lost_an_answer = False

    def runs(self) -> list[Run]:
        return [*self.waiting, *(run for child in self.children for run in child.runs.values())]

    async def feed(self) -> None:
        while not self.stopping:
            async with outage_tolerated("claim jobs"):
                await self._feed_once()

    async def _feed_once(self) -> None:
        self._start_waiting()
        # A child that is being replaced still has jobs, and they count against the capacity.
        free = max(self._capacity - sum(len(child.runs) for child in self.children), 0)
        count = min(sum(child.room for child in self.children), free, self._settings.batch_size)
        if not count or not self.names or self._reporter.is_behind:
            await wait_for(self.wake)
            return
        self.wake.clear()
        self.is_idle = await self._claim(count) < count
        self._start_waiting()
        if self.is_idle:
            await wait_for(self.wake, self._settings.poll)

    async def _claim(self, count: int) -> int:
        if self._lost_an_answer:
            await self._release_unknown_claims()
        if not (names := self._runnable_names()):
            return 0
        asked_at = time.monotonic()
        try:
            claims = await self._queue.claim(count, names, self.defaults)
        except OutcomeUnknown:
            self._lost_an_answer = True
            raise
        for claim in claims:
            claim["timeout"] = self._timeouts[claim["job"]]
            self.waiting.append(Run(claim, self._settings.lease, asked_at))
        return len(claims)

    def _runnable_names(self) -> list[str]:
        """The jobs that a free child can run. A replacement may have imported other code."""
        free = [child for child in self.children if child.room]
        names = [name for name in self.names if any(name in child.names for child in free)]
        if free and (missing := set(self.names).difference(names, self._missing)):
            self._missing |= missing
            log.warning(
                "these jobs have changed or are gone in the code on disk, so new children leave "
                "them to other workers; restart this worker: %s",
                ", ".join(sorted(missing)),
            )
        return names

    async def _release_unknown_claims(self) -> None:
        """Puts back the jobs that this worker has claimed without knowing it.

        A claim can commit though its answer is lost. Its jobs would then lapse, and each lose an
        attempt without having started.
        """
        known = {run.job_id for run in self._in_hand()}
        claims = await self._queue.own_claims(self.names)
        await self._queue.finish([c | RELEASED for c in claims if c["job_id"] not in known])
        self._lost_an_answer = False

    def _start_waiting(self) -> None:
        now = time.monotonic()
        for child in sorted(self.children, key=lambda child: -child.room):
            runs: list[Run] = []
            while self.waiting and len(runs) < child.room:
                run = self.waiting.popleft()
                if self.stopping or run.is_slipping(now):
                    self._reporter.add(run, RELEASED)
                else:
                    runs.append(run)
            if runs:
                child.start(runs)
