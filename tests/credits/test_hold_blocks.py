"""`with` and `async with` on a hold: no work runs unpaid, and no hold is left open."""

import asyncio
import random
import threading
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import anyio
import psycopg
import pytest

from pgweir import AsyncWeir, InsufficientCredits, InvalidArgument
from tests.support import Db, wait_until


@pytest.fixture
def credits(weir, weir_clock):
    weir.credits("u").add(100)
    return weir.credits("u")


@pytest.fixture
def run_async(weir_dsn, credits):
    """Runs `work(credits)` for the same owner, on an AsyncWeir."""

    async def main(work):
        async with AsyncWeir(weir_dsn) as weir:
            return await work(weir.credits("u"))

    return lambda work: asyncio.run(main(work))


@contextmanager
def refused(code):
    with pytest.raises(InvalidArgument) as caught:
        yield
    assert caught.value.code == code


def statuses(db):
    return db.column("select status from weir.credit_holds order by hold_id")


def outlive_the_ttl(clock, hold):
    """Moves the clock far past a ttl of 0.3 s, in steps that each wait for a renewal."""
    for _ in range(3):
        clock.advance(timedelta(seconds=0.2))
        renewed = clock.now() + timedelta(seconds=0.3)
        wait_until(lambda at=renewed: hold.expires_at == at)


def test_a_hold_bills_what_was_used_when_its_block_fails(weir):
    credits = weir.credits("u")
    credits.add(1000)
    with pytest.raises(InvalidArgument), credits.hold(500, timedelta(minutes=1)) as hold:
        hold.used += 120
        assert credits.available() == 500
        hold.used += 0.5
    assert credits.available() == hold.captured.balance == 880


def test_a_task_that_is_cancelled_again_and_again_still_pays(weir_dsn):
    async def main():
        async with AsyncWeir(weir_dsn) as weir:
            credits, streaming = weir.credits("u"), asyncio.Event()

            async def stream():
                async with credits.hold(500) as hold:
                    hold.used = 120
                    streaming.set()
                    await asyncio.Future()

            await credits.add(1000)
            task = asyncio.create_task(stream())
            await streaming.wait()
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled()
            await credits.release((await credits.hold(1)).hold_id)
            return await credits.available()

    assert asyncio.run(main()) == 880


def test_a_refused_overrun_takes_what_can_be_taken_and_raises(credits):
    hold = credits.hold(20)
    with pytest.raises(InsufficientCredits, match="take 135, but 100") as caught, hold:
        hold.used = 135
    assert (caught.value.details["unpaid"], hold.captured.requested) == (35, -100)
    assert (credits.balance(), hold.status) == (0, "captured")


def test_a_hold_that_lapsed_all_the_same_takes_what_is_left(credits, weir_clock):
    with pytest.raises(InsufficientCredits), credits.hold(100) as hold:
        hold.used = 80
        weir_clock.advance("1 hour")
        credits.deduct(30)
    assert (credits.balance(), hold.captured.requested) == (0, -70)


def test_the_wrong_kind_of_with_fails_first_and_leaves_no_hold_open(db, credits, run_async):
    async def awaited(async_credits):
        with await async_credits.hold(50):
            pytest.fail("the body ran")

    async def not_awaited(async_credits):
        with async_credits.hold(50):
            pytest.fail("the body ran")

    async def on_the_sync_client(_):
        async with credits.hold(50):
            pytest.fail("the body ran")

    for mistake in (awaited, not_awaited, on_the_sync_client):
        with refused("wrong_kind_of_with"):
            run_async(mistake)
    assert statuses(db) == ["released", "released"]


@pytest.mark.parametrize("closed", [False, True])
def test_that_release_survives_the_end_of_the_loop_at_any_moment(db, credits, weir_dsn, closed):
    async def main(turns):
        weir = AsyncWeir(weir_dsn)
        with refused("wrong_kind_of_with"), await weir.credits("u").hold(50):
            pytest.fail("the body ran")
        for _ in range(turns):
            await asyncio.sleep(0.001)
        if closed:
            await weir.close()

    for turns in range(0, 24, 3):
        asyncio.run(main(turns))
        assert set(statuses(db)) == {"released"}


def test_a_conflict_in_a_block_is_retried(weir, db, credits):
    def work(tx):
        with tx.credits("u").hold(5) as hold:
            hold.used = 2
            if conflicts:
                tx.connection.execute(conflicts.pop())

    conflicts = ["do $$ begin raise serialization_failure; end $$"]
    weir.run(work)
    assert (conflicts, credits.available()) == ([], 98)


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("select 1 / 0", psycopg.errors.DivisionByZero),
        ("select pg_terminate_backend(pg_backend_pid())", psycopg.errors.AdminShutdown),
    ],
)
def test_a_block_raises_the_error_that_aborted_its_transaction(weir, weir_dsn, credits, sql, error):
    with psycopg.connect(weir_dsn) as connection:
        with pytest.raises(error), weir.using(connection).credits("u").hold(5):
            connection.execute(sql)
        connection.close()


def test_a_block_that_swallowed_such_an_error_does_not_pass_for_billed(weir, credits):
    def work(tx):
        with tx.credits("u").hold(5), suppress(psycopg.DataError):
            tx.connection.execute("select 1 / 0")

    with pytest.raises(psycopg.errors.InFailedSqlTransaction):
        weir.run(work)


def test_a_hold_that_was_never_awaited_takes_no_usage(weir_dsn):
    with pytest.raises(AttributeError, match="used"):
        AsyncWeir(weir_dsn).credits("u").hold(50).used = 40


def test_one_key_pays_for_one_block(credits):
    with credits.hold(60, idempotency_key="k") as hold:
        hold.used = 60
        with refused("hold_in_use"), credits.hold(60, idempotency_key="k"):
            pytest.fail("the body ran")
        assert credits.available() == 40
    again = credits.hold(60, idempotency_key="k")
    assert (again.replayed, again.status) == (True, "captured")
    with refused("hold_settled"), again:
        pytest.fail("the body ran")
    assert credits.balance() == 40


def test_a_hold_that_ended_after_it_was_placed_cannot_be_entered(credits, weir_clock):
    released, lapsed = credits.hold(1), credits.hold(1)
    credits.release(released.hold_id)
    weir_clock.advance("15 minutes")
    for hold, code in [(released, "hold_settled"), (lapsed, "hold_lapsed")]:
        with refused(code), hold:
            pytest.fail("the body ran")


def test_a_hold_is_entered_once(credits, run_async):
    async def twice(async_credits):
        pending = async_credits.hold(10)
        async with pending as hold:
            hold.used = 3
            for again in (pending, hold):
                with refused("hold_in_use"):
                    await again.__aenter__()

    run_async(twice)
    with credits.hold(10) as hold:
        hold.used = 4
        with refused("hold_in_use"), hold:
            pytest.fail("the body ran")
    with refused("hold_settled"), hold:
        pytest.fail("the body ran")
    assert credits.available() == 93


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_block_keeps_its_hold_alive(weir, weir_dsn, credits, weir_clock, borrowed):
    with Db.open(weir_dsn) as connection, credits.hold(1, "1000 years") as far_off:
        client = weir.using(connection) if borrowed else weir
        with client.credits("u").hold(99, "0.3 seconds") as hold:
            outlive_the_ttl(weir_clock, hold)
            assert not credits.check(1)
            hold.used = 80
    assert (credits.available(), far_off.status) == (20, "released")


def test_an_async_block_keeps_its_hold_alive(credits, run_async, weir_clock):
    async def work(async_credits):
        async with async_credits.hold(100, "0.3 seconds") as hold:
            await asyncio.to_thread(outlive_the_ttl, weir_clock, hold)
            assert not credits.check(1)
            hold.used = 80

    run_async(work)
    assert credits.available() == 20


def test_blocks_share_one_thread(credits):
    before = set(threading.enumerate())
    with ExitStack() as blocks:
        for _ in range(20):
            blocks.enter_context(credits.hold(1))
        started = [thread.name for thread in set(threading.enumerate()) - before]
        assert started.count("pgweir-keeper") == 1


@pytest.mark.parametrize("how", ["asyncio", "anyio"])
def test_cancelling_at_random_moments_leaves_no_hold_open(db, credits, run_async, how):
    dice, served = random.Random(12), []

    async def block(async_credits, key):
        async with async_credits.hold(5, idempotency_key=key) as hold:
            hold.used = 1
            served.append(key)
            await asyncio.sleep(0)

    async def bare(async_credits, key):
        returned.append(await async_credits.hold(1, idempotency_key=key))

    async def cancel_after(steps, work):
        """Counts turns of the loop and not time, so that every await is met on any machine."""
        scope = anyio.CancelScope()

        async def scoped():
            with scope:
                await work

        task = asyncio.create_task(scoped())
        for _ in range(steps):
            if not task.done():
                await asyncio.sleep(dice.choice([0, 0, 0.0005]))
        scope.cancel() if how == "anyio" else task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def storm(async_credits):
        await async_credits.add(1000)
        for number in range(120):
            work = dice.choice([block, block, bare])(async_credits, dice.choice([None, number]))
            await cancel_after(dice.randint(1, 30), work)

    returned = []
    run_async(storm)
    for hold in returned:
        credits.release(hold.hold_id)
    assert "open" not in statuses(db)
    assert statuses(db).count("released") > len(returned)  # some were cancelled on their way in
    assert credits.balance() == 1100 - len(served)
