"""Comparisons in which 200 asyncio tasks of one process call at once."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial

from bench.harness import Bench, Side
from bench.python_cases import HITS
from bench.sql_cases import Sides
from pgweir import AsyncWeir

TASKS = 200
Work = Callable[[int], Awaitable[object]]
"""One pass of the task with this number."""
Usage = Callable[[AsyncWeir, int], Awaitable[object]]


def _crowd(bench: Bench, opening: Callable[[], AbstractAsyncContextManager[Work]]) -> Side:
    async def repeat(work: Work, task: int, until: float) -> int:
        passes = 0
        while time.perf_counter() < until:
            await work(task)
            passes += 1
        return passes

    async def measure() -> float:
        async with opening() as work:
            await asyncio.gather(*map(work, range(TASKS)))  # opens the connections
            start = time.perf_counter()
            until = start + bench.options.seconds
            passes = await asyncio.gather(*(repeat(work, task, until) for task in range(TASKS)))
            return sum(passes) / (time.perf_counter() - start)

    return lambda: asyncio.run(measure())


def _ours(bench: Bench, usage: Usage, gather: bool = True) -> Side:
    @asynccontextmanager
    async def opening() -> AsyncIterator[Work]:
        async with AsyncWeir(bench.dsn, gather=gather) as weir:
            yield partial(usage, weir)

    return _crowd(bench, opening)


async def deduct(weir: AsyncWeir, _: int) -> None:
    await weir.credits("hot").deduct(1)


async def hold_and_capture(weir: AsyncWeir, _: int) -> None:
    credits = weir.credits("hot")
    await credits.capture((await credits.hold(100)).hold_id, 7)


async def admit_and_settle(weir: AsyncWeir, _: int) -> None:
    async with weir.admit(weir.credits("hot"), 100) as ticket:
        ticket.used = 7


@contextmanager
def hot_owner(usage: Usage, bench: Bench, commit_microseconds: int = 0) -> Sides:
    bench.run("select weir.set_allowance('hot', 10000000000)")
    bench.set_default("commit_delay", str(commit_microseconds))
    bench.set_default("commit_siblings", "0")
    # At a higher level, callers that are not gathered would run out of attempts.
    bench.set_default("default_transaction_isolation", "read committed")
    yield _ours(bench, usage), _ours(bench, usage, gather=False)


@contextmanager
def rate_limits(keys: int, bench: Bench) -> Sides:
    from bench.peers.redis_limits import hitting_async, redis_server

    def spend(weir: AsyncWeir, task: int) -> Awaitable[object]:
        return weir.rate_limit(f"key:{task % keys}", HITS, "1 second", durable=False).spend()

    @asynccontextmanager
    async def theirs() -> AsyncIterator[Work]:
        async with hitting_async(address, HITS, TASKS) as hit:
            yield lambda task: hit(f"key:{task % keys}")

    with redis_server() as address:
        yield _ours(bench, spend), _crowd(bench, theirs)
