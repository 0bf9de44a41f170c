"""The supervisor's chore of enqueuing periodic jobs."""

import asyncio

from pgweir.calls.executor import AsyncExecutor
from pgweir.jobs.periodic import Ticks
from pgweir.jobs.registry import Jobs
from pgweir.worker.waiting import outage_tolerated

_LONGEST_SLEEP_SECONDS = 1.0
_SHORTEST_SLEEP_SECONDS = 0.02


async def tick_forever(jobs: Jobs, executor: AsyncExecutor) -> None:
    """Offers each tick to the database, which lets one worker enqueue it."""
    ticks, starting = Ticks(executor), True
    while jobs.schedules:
        async with outage_tolerated("enqueue periodic jobs"):
            turns = await ticks.declare(jobs.schedules.values(), starting)
            starting = False
            for turn in turns:
                if turn.tick_after:
                    await ticks.tick(jobs.schedules[turn.name], turn.tick_after)
            seconds = min([_LONGEST_SLEEP_SECONDS, *(turn.seconds_left for turn in turns)])
            await asyncio.sleep(max(seconds, _SHORTEST_SLEEP_SECONDS))
