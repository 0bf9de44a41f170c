"""A task may be cancelled at any await, and leaves no lease held."""

import asyncio
import random
import time

import anyio
import pytest

from pgweir import Jobs, WithoutOverlapping

ROUNDS = 100


async def under_asyncio(work, delay):
    task = asyncio.create_task(work())
    await asyncio.sleep(delay)
    while task.cancel():  # Again and again, so that the cleanup is cancelled too.
        await asyncio.sleep(0)
    return task.cancelled() or task.result()


async def under_anyio(work, delay):
    with anyio.move_on_after(delay) as scope:
        await work()
    return scope.cancelled_caught


def by_hand(jobs):
    async def work():
        lease = jobs.async_weir.lease("k", "1 hour", slots=ROUNDS)
        held = await lease.acquire()
        try:
            await asyncio.sleep(0)
        finally:
            await lease.release(held.token)

    return work


def by_middleware(jobs):
    @jobs.job(middleware=[WithoutOverlapping("k", renew=False, slots=ROUNDS)])
    async def work():
        await asyncio.sleep(0)

    return work


@pytest.mark.parametrize("cancel", [under_asyncio, under_anyio])
@pytest.mark.parametrize("holder", [by_hand, by_middleware])
def test_cancelling_at_random_moments_leaves_no_lease(weir_dsn, db, holder, cancel):
    async def main():
        chance, jobs = random.Random(1), Jobs(weir_dsn)
        async with jobs.async_weir:
            work = holder(jobs)
            for _ in range(3):  # The last run is warm, and gives the span to cancel within.
                started = time.monotonic()
                await work()
            span = time.monotonic() - started
            return [await cancel(work, chance.uniform(0, span)) for _ in range(ROUNDS)]

    assert any(asyncio.run(main()))
    assert db.rows("select * from weir.leases") == []
