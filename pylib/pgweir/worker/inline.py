"""Runs queued jobs in the test's own process, where its patches and breakpoints apply."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pgweir import JobRecord, Jobs
from pgweir.calls.group import executor_of
from pgweir.calls.values import document
from pgweir.worker import outcomes
from pgweir.worker.outcomes import Claim, Outcome
from pgweir.worker.queue import Queue
from pgweir.worker.settings import Settings

_MOST_RUNS = 10_000


def run_due_jobs(jobs: Jobs) -> list[JobRecord]:
    """Runs the jobs that are due, and those that they enqueue, and returns each as its run left it.

    They go through their hooks and middleware as in a worker, so an exception is in the record's
    `last_error` and is not raised. A schedule counts from the first call: move the clock and call
    again for its ticks, or for a retry.
    """
    worker = _InlineWorker(jobs)
    with asyncio.Runner() as runner:
        try:
            for claim in worker.claims():
                if jobs.registered[claim["job"]].pipeline.is_async:
                    worker.finish(claim, runner.run(outcomes.run_async(jobs, claim, worker)))
                else:
                    worker.finish(claim, outcomes.run(jobs, claim, worker))
                for awaitable in worker.announce_burials():
                    runner.run(awaitable)
        finally:
            runner.run(jobs.async_weir.close())
    return worker.records


async def run_due_jobs_async(jobs: Jobs) -> list[JobRecord]:
    """`run_due_jobs` for an `async def` test. Async jobs run on the test's event loop."""
    worker = _InlineWorker(jobs)
    for claim in worker.claims():
        worker.finish(claim, await outcomes.run_async(jobs, claim, worker))
        for awaitable in worker.announce_burials():
            await awaitable
    return worker.records


class _InlineWorker:
    """Stands in for the supervisor. Its claims outlast any test, so it has nothing to renew."""

    claim_seconds: float = 10 * 365 * 86400

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._queue = Queue(executor_of(jobs.weir), "test", self.claim_seconds, None)
        self._fence: dict[str, int] = {}
        self.records: list[JobRecord] = []

    def claims(self) -> Iterator[Claim]:
        self._tick()
        registered = self._jobs.registered
        defaults = document({name: job.declared_options for name, job in registered.items()})
        for _ in range(_MOST_RUNS):
            if not (claims := self._queue.claim(1, [*registered], defaults)):
                return
            (claim,) = claims
            self._fence = {"job_id": claim["job_id"], "claim": claim["claim"]}
            yield claim | {"timeout": registered[claim["job"]].timeout or Settings.timeout}
        raise RuntimeError(f"jobs are still due after {_MOST_RUNS} runs; does one enqueue itself?")

    def _tick(self) -> None:
        self._queue.declare_jobs(self._jobs.registered.values())
        self._queue.declare_schedules(self._jobs.schedules.values(), starting=True)
        while self._queue.tick() == 0:
            pass

    def finish(self, claim: Claim, outcome: Outcome) -> None:
        self._queue.finish([self._fence | outcomes.for_the_queue(claim, outcome)])
        self.records.append(self._jobs.weir.get_job(self._fence["job_id"]))

    def announce_burials(self) -> list[Any]:
        """Calls the hooks, and returns what the `async def` ones need awaited."""
        job_ids = self._queue.take_burials(list(self._jobs.registered))
        buried = [self._jobs.weir.get_job(job_id) for job_id in job_ids]
        returned = [hook(job) for job in buried for hook in self._jobs.burial_hooks]
        return list(filter(asyncio.iscoroutine, returned))

    def progress(self, job_id: int, value: Any) -> None:
        self._queue.report_progress([self._fence | {"progress": document(value)}])

    def renewing(
        self, job_id: int, key: str, token: int, ttl: float, since: float
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def killing_after(self, job_id: int, seconds: float) -> AbstractContextManager[None]:
        return nullcontext()
