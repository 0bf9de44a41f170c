"""Every call is answered in its own time and truly, and what is stuck holds up no other."""

import asyncio
import threading
import time
from datetime import timedelta
from decimal import Decimal

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import pgweir
from pgweir import OutcomeUnknown, Unavailable
from pgweir.gathering import lines
from tests.wrapper.conftest import BLOCKED, blocked, deduct, outcomes, until

pytestmark = pytest.mark.anyio


def silence_at(relay, word):
    def silence(connection, data):
        if word in data:
            silenced.append(relay.silence(connection))

    silenced, relay.on_request = [], silence
    return silenced


async def test_a_silent_connection_costs_only_its_own_caller(client, db, relay):
    db.call("add_credits", "a", 100)
    async with client(relay.dsn, timeout=timedelta(seconds=5)) as callers:
        silenced = silence_at(relay, b"doomed")
        doomed = callers.spawn(deduct(1, description="doomed"))
        await until(lambda: silenced)
        assert all(await asyncio.gather(*[callers.spawn(deduct(1)) for _ in range(20)]))
        assert not doomed.done()
        with pytest.raises(OutcomeUnknown, match="in time"):
            await doomed


@pytest.mark.parametrize("word", [b"lock_timeout", b"credit_balance", b"COMMIT"])
async def test_a_transaction_has_deadlines_too(client, relay, word):
    async with client(relay.dsn, timeout=timedelta(seconds=1)) as callers:
        silence_at(relay, word)
        with pytest.raises(OutcomeUnknown, match="in time"):
            await callers.call(callers.run(lambda tx: tx.credits("a").balance()))


async def test_a_read_that_times_out_needs_no_key_to_be_repeated(client, relay):
    async with client(relay.dsn, timeout=timedelta(seconds=1)) as callers:
        silence_at(relay, b"doomed")
        with pytest.raises(OutcomeUnknown, match="this call is safe to repeat"):
            await callers.call(lambda weir: weir.credits("doomed").balance())
        with pytest.raises(OutcomeUnknown, match="idempotency key"):
            await callers.call(deduct(1, "doomed"))


async def test_without_a_pool_a_silent_server_is_given_up_at_the_timeout(client, relay):
    dsn = make_conninfo(relay.dsn, connect_timeout=8)
    async with client(dsn, pool_size=0, timeout=timedelta(seconds=0.5)) as callers:
        silence_at(relay, b"database")
        for work in (deduct(1), callers.run(deduct(1)), lambda weir: weir.connect()):
            with pytest.raises(Unavailable, match="within the call's timeout"):
                await callers.call(work)


@pytest.mark.parametrize("pool_size", [0, 10])
async def test_slow_parameters_hold_up_no_event_loop_and_no_call(client, weir_dsn, db, pool_size):
    def slow():
        was_let_go.append(let_go.wait(5))
        return weir_dsn

    let_go, was_let_go = threading.Event(), []
    async with client(slow, pool_size=pool_size, timeout=timedelta(seconds=0.5)) as callers:
        with pytest.raises(Unavailable, match="within the call's timeout"):
            await callers.call(lambda weir: weir.credits("a").add(1))
        let_go.set()
        assert await until(lambda: was_let_go) == [True]
    assert db.call("credit_balance", "a") == 0


async def test_a_statement_timeout_answers_a_whole_batch_at_once(client, weir_dsn, db, locked):
    db.call("add_credits", "a", 1)
    async with client(make_conninfo(weir_dsn, options="-c statement_timeout=500")) as callers:
        with locked():
            errors = await outcomes([callers.spawn(deduct(1)) for _ in range(40)])
    assert {type(error) for error in errors} == {psycopg.errors.QueryCanceled}  # not LockTimeout


async def test_a_full_pool_is_reported_within_the_timeout(client, db, locked):
    async with client(pool_size=1, timeout=timedelta(seconds=1)) as callers:
        with locked("select pg_advisory_xact_lock(1)"):
            wait = "set local lock_timeout = 0; select pg_advisory_xact_lock(1)"
            slow = callers.spawn(callers.run(lambda tx: tx.connection.execute(wait)))
            await blocked(db)
            errors = await outcomes([callers.spawn(lambda w: w.credits("a").add(1)) for _ in "123"])
        await slow
    assert [type(error) for error in errors] == [Unavailable] * 3
    assert db.call("credit_balance", "a") == 0


def shared(weir):
    return weir.rate_limit("shared", 1000, "1 hour")


ON_ONE_LOCKED_KEY = {
    "admissions": lambda weir, n: weir.try_admit(weir.credits(n), 1, rates=[shared(weir)]),
    "slots": lambda weir, n: weir.try_admit(weir.credits(n), 1, leases={"slot": 99}),
    "limits": lambda weir, n: weir.spend_rate_limits(weir.rate_limit(n, 9, "1 day"), shared(weir)),
    "payments": lambda weir, n: weir.credits(0).transfer(n, 1),
    "takings": lambda weir, n: weir.credits(n).transfer(0, 1),
    "money": lambda weir, n: weir.money(n, "USD", "usd").transfer(0, Decimal("0.5")),
    "leases": lambda weir, n: weir.lease("slot", "1 hour", 99).acquire(),
}


@pytest.mark.parametrize("kind", ON_ONE_LOCKED_KEY)
async def test_a_locked_key_takes_one_connection_and_delays_no_other(client, db, locked, kind):
    db.call("configure_money", "usd", "USD", 2)
    db.run("""select weir.add_credits(n::text, 100) a,
                     weir.add_credits(n::text, 100, bucket => 'usd') b
              from generate_series(0, 14) n""")
    long_waits = f"select count(*) {BLOCKED} and clock_timestamp() > query_start + '0.5 s'"
    async with client(pool_size=3) as callers:
        with locked("""select weir.spend_rate_limit('shared', 9, '1 hour'),
                              weir.add_credits('0', 1),
                              weir.acquire_lease('slot', '1 hour')"""):
            work = ON_ONE_LOCKED_KEY[kind]
            tasks = [callers.spawn(lambda weir, n=n: work(weir, n)) for n in range(1, 15)]
            assert await until(lambda: db.value(long_waits)) == 1
            for n in range(1, 15):
                assert await callers.call(deduct(1, n))
            assert not any(task.done() for task in tasks)
        assert all(await asyncio.gather(*tasks))


async def test_more_locked_owners_than_connections_delay_no_other(client, db, locked):
    db.run("select weir.add_credits(n::text, 100) from generate_series(0, 30) n")
    async with client(pool_size=4) as callers:
        with locked("select weir.add_credits(n::text, 1) from generate_series(1, 30) n"):
            tasks = [callers.spawn(deduct(1, n)) for n in range(1, 31)]
            tasks += [
                callers.spawn(lambda w, n=n: w.credits(n).set_budget([], 9)) for n in (1, 2, 3)
            ]
            await blocked(db, 2)
            for _ in range(20):
                assert await callers.call(deduct(1, 0))
            assert not any(task.done() for task in tasks)
        assert all((await asyncio.gather(*tasks))[:30])


async def test_a_flood_on_some_keys_turns_away_only_their_calls(weir_dsn, monkeypatch):
    monkeypatch.setattr(lines, "MAX_WAITING", 20)
    async with pgweir.AsyncWeir(weir_dsn) as weir:
        keys = [*"abc" * 30, "idle"]
        *flood, idle = await outcomes(weir.rate_limit(k, 99, "1 day").spend() for k in keys)
    assert idle.remaining == 98
    assert [getattr(hit, "code", None) for hit in flood] == [None] * 60 + ["too_many_waiting"] * 30


async def test_a_lost_commit_is_not_reported_as_unsent(client, db, relay):
    db.call("add_credits", "a", 100)
    async with client(relay.dsn) as callers:
        silence_at(relay, b"order")
        paying = callers.spawn(deduct(30, idempotency_key="order"))
        await until(lambda: db.call("credit_balance", "a") == 70)
        relay.go_away()
        with pytest.raises(OutcomeUnknown):
            await paying


async def test_a_server_that_is_away_is_reported_long_before_the_timeout(client, relay):
    async with client(relay.dsn, timeout=timedelta(minutes=10)) as callers:
        await callers.call(lambda weir: weir.credits("a").add(9))
        relay.go_away()
        async with asyncio.timeout(20):
            errors = await outcomes([callers.spawn(deduct(1)) for _ in range(300)])
        assert {type(error) for error in errors} == {Unavailable}
        relay.is_away = False
        while isinstance((answer := (await outcomes([callers.spawn(deduct(1))]))[0]), Unavailable):
            pass
        assert answer.balance == 8


async def test_closing_beside_running_calls_fails_none(client):
    async with client(pool_size=2) as callers:
        for _ in range(5):
            tasks = [callers.spawn(lambda weir: weir.credits("a").balance()) for _ in range(30)]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await callers.call(lambda weir: weir.close())
            assert await outcomes(tasks) == [0] * 30


async def test_every_connection_asks_for_fresh_parameters(client, weir_dsn, db):
    def fresh():
        given.append(f"token {len(given)} {time.monotonic_ns()}")
        return conninfo_to_dict(weir_dsn) | {"application_name": given[-1]}

    given = []
    async with client(fresh) as callers, callers.block(lambda weir: weir.lease("k", "0.6 s")):
        connection = await callers.call(lambda weir: weir.connect())
        await callers.call(lambda weir: shared(weir.using(connection)).spend())
        await until(
            lambda: db.rows("select from weir.leases where expires_at > acquired_at + '0.7'")
        )
        names = db.column("""select application_name from pg_stat_activity
                             where datname = current_database() and pid <> pg_backend_pid()
                               and backend_type = 'client backend'""")
        await callers.call(lambda _: connection.close())
    assert len(set(names)) == len(names) >= 4  # the pool's, the user's, the side's and the keeper's
    assert set(names) <= set(given)


def test_jobs_take_such_a_function_too(weir_dsn, db):
    jobs = pgweir.Jobs(lambda: weir_dsn)
    job = jobs.job(name="greet")(lambda: None)
    job.enqueue(), asyncio.run(job.enqueue_async())
    jobs.close()
    assert db.value("select count(*) from weir.jobs") == 2


async def test_the_users_connection_is_left_as_it_was(weir_dsn):
    async with await psycopg.AsyncConnection.connect(weir_dsn) as connection:
        before = set(vars(connection))
        await pgweir.AsyncWeir(weir_dsn).using(connection).credits("a").add(1)
        assert set(vars(connection)) == before
