"""Async jobs whose work is in a thread."""

import asyncio
import time

from app import sql

from pgweir import Jobs, WithoutOverlapping

jobs = Jobs(pool_size=2)


@jobs.job(max_attempts=1, middleware=[WithoutOverlapping("thread")])
async def outlasts_its_task():
    stopped = False

    def work():
        while not stopped:
            time.sleep(0.01)
        time.sleep(0.2)
        sql("insert into runs (pid) select count(*) from weir.leases returning id")

    try:
        await asyncio.to_thread(work)
    finally:
        stopped = True


@jobs.job(max_attempts=1)
async def never_ends():
    sql("insert into runs (pid) values (0) returning id")
    await asyncio.to_thread(time.sleep, 600)
