import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import pytest

import pgweir
from tests.relay import Relay

BLOCKED = "from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Callers:
    """Uses either client from a coroutine. Each call of the plain one gets a thread."""

    def __init__(self, weir, threads):
        self.weir, self._threads = weir, threads
        self.is_async = isinstance(weir, pgweir.AsyncWeir)

    async def call(self, work):
        if self.is_async:
            return await work(self.weir)
        return await asyncio.wrap_future(self._threads.submit(work, self.weir))

    def spawn(self, work):
        return asyncio.create_task(self.call(work))

    @asynccontextmanager
    async def block(self, take):
        """The `with` block of what `take(weir)` gives."""
        if self.is_async:
            async with take(self.weir) as taken:
                yield taken
            return
        manager = await self.call(take)
        taken = await self.call(lambda _: manager.__enter__())
        try:
            yield taken
        finally:
            await self.call(lambda _: manager.__exit__(None, None, None))

    def run(self, work):
        """A function of the client that runs `work(tx)` in a transaction."""

        async def awaiting(tx):
            result = work(tx)
            return await result if inspect.isawaitable(result) else result

        return lambda weir: weir.run(awaiting if self.is_async else work)


@pytest.fixture(params=[pgweir.Weir, pgweir.AsyncWeir])
def client(request, weir_dsn):
    @asynccontextmanager
    async def opened(database=weir_dsn, **options):
        with ThreadPoolExecutor(200) as threads:
            callers = Callers(request.param(database, **options), threads)
            try:
                yield callers
            finally:
                await callers.call(lambda weir: weir.close())

    return opened


@pytest.fixture
def locked(connect):
    """Keeps the locks of a statement for the length of a block."""

    @contextmanager
    def holding(statement="select weir.add_credits('a', 100)"):
        other = connect()
        other.run("begin")
        other.run(statement)
        try:
            yield
        finally:
            other.run("commit")

    return holding


@pytest.fixture
def relay(weir_cluster, weir_dsn):
    with Relay(weir_cluster, weir_dsn) as relay:
        yield relay


async def until(condition):
    async with asyncio.timeout(60):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


async def blocked(db, count=1):
    """The processes that wait for a lock, once there are this many."""
    return await until(lambda: len(pids := db.column(f"select pid {BLOCKED}")) == count and pids)


async def outcomes(tasks):
    return await asyncio.gather(*tasks, return_exceptions=True)


def deduct(amount, owner="a", **notes):
    return lambda weir: weir.credits(owner).deduct(amount, **notes)
