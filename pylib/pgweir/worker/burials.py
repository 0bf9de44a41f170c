"""Announces jobs that have failed for good: once in the log, and to the application's hooks.

A child logs the exception that it saw, frames and all. The supervisor logs the other burials, such
as that of a job whose process or worker died.
"""

import asyncio
import inspect
import logging
from functools import partial
from typing import Any

from pgweir.calls.executor import AsyncExecutor
from pgweir.client import Calls
from pgweir.jobs.handles import JobLost
from pgweir.jobs.hooks import await_inside, run_inside
from pgweir.jobs.records import JobRecord
from pgweir.jobs.registry import Jobs
from pgweir.middleware.pipeline import best_effort
from pgweir.middleware.timeout import JobTimeout
from pgweir.text import printable
from pgweir.worker.outcomes import log_burial
from pgweir.worker.queue import Queue
from pgweir.worker.waiting import outage_tolerated, wait_for

log = logging.getLogger("pgweir.worker")
_LOOK_SECONDS = 1.0


class Announcer:
    """Polls for burials of the registered jobs, and looks once more when it is stopped."""

    def __init__(self, jobs: Jobs, queue: Queue[AsyncExecutor], weir: Calls[AsyncExecutor]) -> None:
        self._jobs, self._queue, self._weir = jobs, queue, weir
        self._last_look = asyncio.Event()

    async def announce_until_stopped(self) -> None:
        is_last = False
        while not is_last:
            is_last = await wait_for(self._last_look, _LOOK_SECONDS)
            async with outage_tolerated("look for buried jobs"):
                while job_ids := await self._queue.take_burials(list(self._jobs.registered)):
                    for job_id in job_ids:
                        with best_effort(f"announce that job {job_id} was buried"):
                            await self._announce(await self._weir.get_job(job_id))

    def stop(self) -> None:
        self._last_look.set()

    async def _announce(self, job: JobRecord) -> None:
        if "exception" not in job.errors[-1]:
            cause = printable(job.last_error or "")
            kind = JobTimeout if cause.startswith("JobTimeout: ") else JobLost
            error = kind(cause.removeprefix("JobTimeout: "))
            log_burial(job.job_id, job.job, job.attempts, error)
        for hook in self._jobs.burial_hooks:
            # No middleware and no context, but Django's connections are renewed.
            call: Any = (), None, partial(hook, job)
            try:
                if inspect.iscoroutinefunction(hook):
                    await await_inside(*call)
                else:
                    await asyncio.to_thread(run_inside, *call)
            except Exception:
                log.exception("a hook raised at the burial of job %s", job.job_id)
