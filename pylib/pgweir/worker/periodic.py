"""The supervisor's chores of declaring its jobs, and of enqueuing periodic ones."""

import asyncio
import logging

from pgweir.calls.executor import AsyncExecutor
from pgweir.jobs.registry import Jobs
from pgweir.worker.queue import Queue
from pgweir.worker.waiting import outage_tolerated

log = logging.getLogger("pgweir.worker")
_LONGEST_SLEEP_SECONDS = 1.0
_SHORTEST_SLEEP_SECONDS = 0.02
_DECLARING_SECONDS = 15


async def declare(jobs: Jobs, queue: Queue[AsyncExecutor]) -> None:
    """Records the jobs' options and schedules. It raises for one that the database refuses."""
    turns = None
    while turns is None:
        async with outage_tolerated("declare jobs"):
            await queue.declare_jobs(jobs.registered.values())
            turns = await queue.declare_schedules(jobs.schedules.values(), starting=True)
    for name in sorted(jobs.schedules.keys() - {turn["name"] for turn in turns}):
        log.error("the schedule %r does not tick, since one set at run time has its name", name)


async def declare_forever(jobs: Jobs, queue: Queue[AsyncExecutor]) -> None:
    """Keeps the jobs' options ours, or takes them back from a worker that has come and gone."""
    while True:
        await asyncio.sleep(_DECLARING_SECONDS)
        async with outage_tolerated("declare jobs"):
            await queue.declare_jobs(jobs.registered.values(), starting=False)


async def tick_forever(jobs: Jobs, queue: Queue[AsyncExecutor]) -> None:
    """Has the database enqueue the ticks that are due, and sleeps until the next."""
    while True:
        async with outage_tolerated("enqueue periodic jobs"):
            waits = [_LONGEST_SLEEP_SECONDS]
            if jobs.schedules:
                turns = await queue.declare_schedules(jobs.schedules.values(), starting=False)
                waits += [turn["seconds_left"] for turn in turns]
            if (seconds := await queue.tick()) is not None:
                waits.append(seconds)
            await asyncio.sleep(max(min(waits), _SHORTEST_SLEEP_SECONDS))
