"""The `async def` jobs that the worker tests run."""

import asyncio
import os

from app import hang, recorded

from pgweir import Jobs, Timeout, WithoutOverlapping

jobs = Jobs(pool_size=2)


@jobs.job
async def empty():
    pass


@jobs.job(max_attempts=1, middleware=[WithoutOverlapping(key="nap_{n}")])
async def nap(n):
    with recorded("nap", n):
        await asyncio.sleep(1.5)


@jobs.job(max_attempts=1, middleware=[Timeout(seconds=0.5)])
async def spoil(how):
    await asyncio.sleep(0.2)
    if how == "crash":
        os._exit(3)
    hang(how)
