"""The `async def` jobs that the worker tests run."""

import asyncio
import os

from app import hang, may_go, recorded, sql

from pgweir import Jobs, Timeout, WithoutOverlapping

jobs = Jobs(pool_size=2)


@jobs.job
async def empty():
    pass


@jobs.job(max_attempts=1, middleware=[WithoutOverlapping(key="nap_{n}")])
async def nap(n):
    """Its first run lasts until the test ends it. A second run ends at once."""
    is_first_run = not sql("select from runs where n = %s", n)
    with recorded("nap", n):
        while is_first_run and not may_go():
            await asyncio.sleep(0.02)


@jobs.job(max_attempts=1, middleware=[Timeout(seconds=0.5)])
async def spoil(how):
    if how == "crash":
        os._exit(3)
    hang(how)


@jobs.job(max_attempts=1)
async def stops_the_loop(how):
    async def subtask():
        if how == "stop":
            asyncio.get_running_loop().stop()
        raise {"exit": SystemExit, "interrupt": KeyboardInterrupt, "stop": ValueError}[how]

    await asyncio.gather(subtask())


@jobs.job
async def note(n):
    with recorded("note", n):
        pass
