"""Blocks stay alive whatever else the client does, and say so when they cannot."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack

import psycopg
import pytest
from psycopg_pool import ConnectionPool

from pgweir import AsyncWeir, InvalidArgument
from tests.wrapper.conftest import blocked, outcomes, until

pytestmark = pytest.mark.anyio
TTL = "1.5 seconds"


def lease(key):
    return lambda weir: weir.lease(key, TTL)


def is_free(db, key):
    return not db.rows("select from weir.leases where key = %s", key)


async def outlast_the_ttl(db, key):
    """Waits until the lease has been kept for longer than it was first given."""
    kept = "select from weir.leases where key = %s and clock_timestamp() > acquired_at + '2 s'"
    await until(lambda: db.rows(kept, key) or is_free(db, key))


async def test_a_full_pool_costs_no_lease(client, db, locked):
    async with client(pool_size=3) as callers, AsyncExitStack() as blocks:
        held = [await blocks.enter_async_context(callers.block(lease(n))) for n in "abc"]
        with locked("select pg_advisory_xact_lock(1)"):
            slow = callers.run(lambda tx: tx.connection.execute("select pg_advisory_xact_lock(1)"))
            tasks = [callers.spawn(slow) for _ in held]
            await blocked(db, 3)
            await outlast_the_ttl(db, "c")
            assert [(is_free(db, n), h.lost) for n, h in zip("abc", held, strict=True)] == [
                (False, False)
            ] * 3
        await asyncio.gather(*tasks)


async def test_locked_owners_cost_no_other_block(client, db, locked):
    db.run("select weir.add_credits(n::text, 100) from generate_series(0, 20) n")
    async with client() as callers, AsyncExitStack() as blocks:
        stuck = [
            await blocks.enter_async_context(
                callers.block(lambda weir, n=n: weir.admit(weir.credits(1 + n % 20), 1, ttl=TTL))
            )
            for n in range(40)
        ]
        calm = [
            await blocks.enter_async_context(callers.block(take))
            for take in (
                lambda weir: weir.admit(weir.credits(0), 60, ttl=TTL, leases={"slot": 1}),
                lambda weir: weir.credits(0).hold(40, TTL),
                lease("k"),
            )
        ]
        with locked("select weir.add_credits(n::text, 1) from generate_series(1, 20) n"):
            await outlast_the_ttl(db, "k")
            assert [block.lost for block in calm] == [False] * 3
            assert all(ticket.lost for ticket in stuck)
            assert db.call("credit_available", "0") == 0
            assert not is_free(db, "k") and not is_free(db, "slot")


async def test_an_owner_that_is_always_busy_keeps_its_hold(client, db, connect):
    def keep_busy(other):
        while not done.is_set():
            other.run("select weir.add_credits('a', 1), pg_sleep(0.01)")

    db.call("add_credits", "a", 5)
    done = threading.Event()
    rivals = [asyncio.create_task(asyncio.to_thread(keep_busy, connect())) for _ in range(2)]
    async with (
        client() as callers,
        callers.block(lambda weir: weir.credits("a").hold(5, TTL)) as hold,
        callers.block(lease("k")),
    ):
        await outlast_the_ttl(db, "k")
        done.set()
        assert await outcomes(rivals) == [None, None]
        assert (hold.lost, db.value("select status from weir.credit_holds")) == (False, "open")


async def test_a_silent_connection_is_replaced_in_time(client, db, relay):
    def silence_once(connection, data):
        if b"renew_lease" in data and not silenced:
            silenced.append(relay.silence(connection))

    silenced, relay.on_request = [], silence_once
    async with client(relay.dsn) as callers, callers.block(lambda w: w.lease("k", "3 s")) as held:
        renewed = "select from weir.leases where expires_at > acquired_at + '5 s'"
        await until(lambda: db.rows(renewed) or is_free(db, "k"))
        assert (len(silenced), held.lost, is_free(db, "k")) == (1, False, False)


async def test_a_block_says_lost_before_anyone_else_can_have_its_lease(client, db, relay):
    async with client(relay.dsn) as callers, callers.block(lease("k")) as held:
        relay.go_away()
        await until(lambda: db.call("try_acquire_lease", "k", TTL).ok)
        assert held.lost
        relay.is_away = False
    assert held.lost


async def test_a_lease_that_is_broken_is_lost_and_the_others_go_on(client, db):
    db.call("add_credits", "a", 5)
    async with (
        client() as callers,
        callers.block(lease("broken")) as broken,
        callers.block(lease("kept")) as kept,
    ):
        with pytest.raises(InvalidArgument, match="already"):
            async with callers.block(lambda weir: weir.credits("a").hold(5, TTL)) as hold:
                db.call("break_lease", "broken"), db.call("capture_hold", "a", hold.hold_id, 1)
                await outlast_the_ttl(db, "kept")
                assert (broken.lost, hold.lost, kept.lost) == (True, True, False)


async def test_a_blocked_event_loop_costs_no_lease(weir_dsn, db):
    async with AsyncWeir(weir_dsn) as weir, weir.lease("k", TTL) as held:
        while not db.rows("select from weir.leases where expires_at > acquired_at + '3 s'"):
            assert not is_free(db, "k")
            time.sleep(0.01)
        assert not held.lost


async def test_a_hold_that_outlives_its_transaction_commits_by_itself(client, db):
    def stranger(tx):
        inside.set()
        return tx.connection.execute("select pg_advisory_xact_lock(1); select 1 / 0")

    db.run("select weir.add_credits('a', 100); select pg_advisory_lock(1)")
    inside = threading.Event()
    async with client(pool_size=1) as callers:
        hold = await callers.call(callers.run(lambda tx: tx.credits("a").hold(40)))
        failing = callers.spawn(callers.run(stranger))
        await until(inside.is_set)
        async with callers.block(lambda _: hold):
            hold.used = 30
        db.run("select pg_advisory_unlock(1)")
        with pytest.raises(psycopg.DataError):
            await failing
    assert hold.captured.balance == db.call("credit_balance", "a") == 70


async def test_what_a_failed_transaction_gave_is_of_no_more_use(client):
    def fail(tx):
        kept.extend([tx, tx.credits("a")])
        raise LookupError

    kept = []
    async with client() as callers:
        with pytest.raises(LookupError):
            await callers.call(callers.run(fail))
        for use in (lambda _: kept[0].connection, lambda _: kept[1].add(1)):
            with pytest.raises(InvalidArgument, match="has ended"):
                await callers.call(use)


def test_a_connection_that_is_back_in_the_users_pool_is_not_used(weir, weir_dsn):
    with ConnectionPool(weir_dsn, min_size=1, open=True) as pool:
        with pool.connection() as connection:
            credits = weir.using(connection).credits("a")
        with pytest.raises(InvalidArgument, match="back in its pool"):
            credits.add(1)
