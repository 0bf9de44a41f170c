"""Calls that are cancelled at random moments, once by asyncio or again and again by anyio."""

import asyncio
import random

import anyio
import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from pgweir import AsyncWeir
from pgweir.calls.cancellation import despite_cancellation
from tests.support import Db, wait_until

SIZE = 3
OTHERS = """select state from pg_stat_activity where datname = current_database()
            and backend_type = 'client backend' and pid <> pg_backend_pid()"""


class UnhurriedPool(AsyncConnectionPool):
    """Waits before it takes a connection back, as the stock pool does only now and then."""

    async def putconn(self, conn):
        await asyncio.sleep(0.002)
        await super().putconn(conn)


async def by_asyncio(call, seconds):
    task = asyncio.create_task(call())
    await asyncio.sleep(seconds)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled() or task.result() is None


async def by_anyio(call, seconds):
    with anyio.move_on_after(seconds) as scope:
        await call()
    return scope.cancelled_caught


async def transaction(tx):
    await tx.rate_limit("k", 10**6, "1 hour").spend()
    return await tx.credits("u").add(1)


async def storm(weir, cancel, chance, rounds):
    calls = [lambda: weir.credits("u").add(1), lambda: weir.run(transaction)]
    cancelled = 0
    for _ in range(rounds):
        moments = [(chance.choice(calls), chance.random() ** 2 * 0.03) for _ in range(8)]
        cancelled += sum(await asyncio.gather(*(cancel(*moment) for moment in moments)))
    return cancelled


async def use_every_connection(weir):
    """Hangs, or times out, unless the pool can still give all its connections at once."""
    together = asyncio.Barrier(SIZE)

    async def meet(tx):
        await asyncio.wait_for(together.wait(), 30)
        return await tx.credits("u").balance()

    await asyncio.gather(*(weir.run(meet) for _ in range(SIZE)))


@pytest.mark.parametrize("cancel", [by_asyncio, by_anyio])
@pytest.mark.parametrize("pool", ["own", "users"])
def test_no_connection_is_lost_or_left_in_a_transaction(weir_dsn, db, cancel, pool):
    async def main():
        async with (
            UnhurriedPool(weir_dsn, min_size=0, max_size=SIZE, open=False) as users,
            AsyncWeir(users if pool == "users" else weir_dsn, pool_size=SIZE) as weir,
        ):
            chance = random.Random(1)
            for _ in range(6):
                await use_every_connection(weir)
                assert await storm(weir, cancel, chance, 10)
            await use_every_connection(weir)
            await asyncio.to_thread(wait_until, lambda: set(db.column(OTHERS)) == {"idle"})

    asyncio.run(main())
    wait_until(lambda: not db.column(OTHERS))


@pytest.mark.parametrize("cancel", [by_asyncio, by_anyio])
def test_a_cold_pool_survives_cancellation(weir_dsn, db, cancel):
    async def main(seed):
        async with AsyncWeir(weir_dsn, pool_size=SIZE) as weir:
            await storm(weir, cancel, random.Random(seed), 2)
            await use_every_connection(weir)

    for seed in range(6):
        asyncio.run(main(seed))
    wait_until(lambda: not db.column(OTHERS))


def test_first_calls_on_a_cold_pool_do_not_each_connect(weir_dsn, db):
    async def main():
        async with AsyncWeir(weir_dsn, pool_size=SIZE) as weir:
            return await asyncio.gather(*(weir.credits("u").balance() for _ in range(300)))

    sessions = "select sessions from pg_stat_database where datname = current_database()"
    assert asyncio.run(main()) == [0] * 300
    wait_until(lambda: not db.column(OTHERS))
    assert db.value(sessions) <= SIZE + 2  # The others are one trial, and `db`.


def test_cleanup_under_anyio_is_not_woken_on_every_turn_of_the_loop():
    async def main():
        caller = asyncio.current_task()

        async def cleanup():
            for _ in range(100):
                await asyncio.sleep(0)
            cancellations.append(caller.cancelling())

        with anyio.CancelScope() as scope:
            scope.cancel()
            await despite_cancellation(cleanup())
        return scope.cancelled_caught

    cancellations = []
    assert asyncio.run(main())
    assert cancellations == [1]


@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("how", ["asyncio", "anyio"])
def test_a_cancel_request_finishes_and_keeps_the_connection(weir_dsn, db, borrowed, how):
    async def main():
        async with (
            AsyncWeir(weir_dsn, pool_size=1) as weir,
            await psycopg.AsyncConnection.connect(weir_dsn, autocommit=True) as connection,
        ):
            credits = (weir.using(connection) if borrowed else weir).credits("u")
            scope = anyio.CancelScope()

            async def add():
                with scope:
                    await credits.add(1)

            await credits.add(1)
            with Db.open(weir_dsn) as rival, rival.transaction():
                rival.call("add_credits", "u", 1)
                task = asyncio.create_task(add())
                await asyncio.to_thread(wait_until, lambda: db.column(waiting))
                (pid,) = db.column(waiting)
                while not task.done():
                    scope.cancel() if how == "anyio" else task.cancel()
                    await asyncio.sleep(0)
                assert scope.cancelled_caught if how == "anyio" else task.cancelled()
                assert db.value(f"select state from pg_stat_activity where pid = {pid}") == "idle"
            assert await credits.balance() == 2

    waiting = """select pid from pg_stat_activity
                 where datname = current_database() and wait_event_type = 'Lock'"""
    asyncio.run(main())


@pytest.mark.parametrize("cancel", [by_asyncio, by_anyio])
def test_without_a_pool_cancelled_calls_leave_no_connection(weir_dsn, db, cancel):
    async def main():
        assert await storm(AsyncWeir(lambda: weir_dsn, pool_size=0), cancel, random.Random(1), 10)
        await asyncio.to_thread(wait_until, lambda: not db.column(OTHERS))

    asyncio.run(main())
