"""Calls that wait for one owner or rate key go together, and no caller can tell."""

import asyncio
import json
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import pgweir
from pgweir.db.options import Options
from pgweir.gathering import lines
from tests.support import every_isolation, waiters_for
from tests.wrapper.conftest import Callers, blocked, deduct, outcomes

pytestmark = pytest.mark.anyio


@pytest.fixture
def sent(monkeypatch):
    """Every call that goes to the server in a transaction of its own, but for repeats."""

    def note(options, call, deadline):
        if not any(call.arguments == earlier.arguments for earlier in calls[-3:]):
            calls.append(call)
        return statement(options, call, deadline)

    calls, statement = [], Options.statement
    monkeypatch.setattr(Options, "statement", note)
    return calls


@pytest.fixture(autouse=True)
def arrivals(monkeypatch):
    """Gives `Callers` a method that starts each call once the one before has reached its line."""

    async def start(callers, *works):
        tasks = []
        for work in works:
            before = len(arrived)
            tasks.append(callers.spawn(work))
            while len(arrived) == before and not tasks[-1].done():
                await asyncio.sleep(0.0005)
        return tasks

    arrived, add = [], lines.Lines.add
    monkeypatch.setattr(lines.Lines, "add", lambda *a: arrived.append(a) or add(*a))
    monkeypatch.setattr(Callers, "start", start, raising=False)


def hit(key, max_hits=5, cost=1):
    return lambda weir: weir.rate_limit(key, max_hits, "1 hour").spend(cost)


def random_work(rng):
    """A function of a client and an owner, which may be refused or have a bad argument."""
    amount, text = rng.randint(0, 40), rng.choice([None, 'é"\\%s\n', "x" * 2000, "plain", ""])
    notes = {
        "idempotency_key": rng.choice([None, None, str(rng.randrange(20))]),
        "metadata": rng.choice([None, {"n": 1.5, "é": [None]}, {}]),
    }
    guarded = notes | {"spender": rng.choice([None, ["t", 1]]), "allow_overdraft": amount == 7}
    expiry, ttl = datetime(2999, 1, 1, tzinfo=UTC), rng.choice([None, "1 hour", timedelta(days=1)])
    return rng.choice(
        [
            lambda weir, owner: weir.credits(owner).deduct(amount, text, **guarded),
            lambda weir, owner: weir.credits(owner).deduct(amount),
            lambda weir, owner: weir.credits(owner, "other").deduct(amount),
            lambda weir, owner: weir.credits(owner).add(amount, text, expires_at=expiry, **notes),
            lambda weir, owner: weir.credits(owner).modify(amount - 20, text, **guarded),
            lambda weir, owner: weir.credits(owner).set(amount * 3, text, **notes),
            lambda weir, owner: weir.credits(owner).hold(amount // 4, ttl, text, **guarded),
            lambda weir, owner: weir.credits(owner).capture(10**9),
            lambda weir, owner: weir.credits(owner).transfer("payee", amount, text, **guarded),
            lambda weir, owner: weir.money(owner, "USD", "usd").add(Decimal(amount) / 4),
            lambda weir, owner: weir.money(owner, "USD", "usd").deduct(
                Decimal(amount) / 8, **notes
            ),
            lambda weir, owner: weir.money(owner, "USD", "usd").release(1),
        ]
    )


def figures(outcome):
    if isinstance(outcome, Exception):
        return type(outcome), outcome.code
    return [getattr(outcome, name, None) for name in ("balance", "amount", "replayed", "available")]


@pytest.mark.parametrize("seed", range(2))
async def test_gathered_calls_get_what_they_would_alone(client, db, locked, sent, seed):
    rng = random.Random(seed)
    works = [random_work(rng) for _ in range(80)]
    db.call("configure_money", "usd", "USD", 2)
    db.call("add_credits", "single", 100)
    async with client(gather=False) as callers:
        alone = [(await outcomes([callers.call(lambda c, w=w: w(c, "single"))]))[0] for w in works]
    async with client() as callers:
        with locked():
            tasks = await callers.start(*[lambda c, w=w: w(c, "a") for w in works])
        gathered = await outcomes(tasks)
    assert list(map(figures, gathered)) == list(map(figures, alone))
    assert [str(e) for e in gathered if isinstance(e, pgweir.InvalidArgument)] == [
        str(e).replace("single", "a") for e in alone if isinstance(e, pgweir.InvalidArgument)
    ]
    ledger = """select bucket, amount, description, metadata from weir.credit_entries
                where owner = %s order by entry_id"""
    assert db.rows(ledger, "a") == db.rows(ledger, "single")
    assert any(call.function == "run_calls" for call in sent)


async def test_a_lone_call_is_sent_as_itself(client, sent):
    async with client() as callers:
        for work in [lambda weir: weir.credits("a").add(5), deduct(1), hit("k"), hit("j")]:
            await callers.call(work)
    functions = ["add_credits", "try_deduct_credits", *["try_spend_rate_limit"] * 2]
    assert [call.function for call in sent] == functions


async def test_a_locked_owner_takes_one_connection_and_stalls_no_other(client, db, locked, sent):
    async with client(pool_size=2) as callers:
        with locked():
            tasks = await callers.start(*[deduct(1)] * 30, deduct(1000), deduct(1))
            assert (await callers.call(lambda weir: weir.credits("b").add(5))).balance == 5
            await blocked(db, 1)
        *first, refused, last = await outcomes(tasks)
    assert [result.balance for result in (*first, last)] == list(range(99, 68, -1))
    assert isinstance(refused, pgweir.InsufficientCredits)
    assert len(sent) < 8


async def test_without_gathering_each_caller_takes_a_connection(client, db, locked):
    async with client(gather=False) as callers:
        with locked():
            tasks = [asyncio.create_task(callers.call(deduct(1))) for _ in range(3)]
            await blocked(db, 3)
        await asyncio.gather(*tasks)


async def test_locked_rate_keys_take_a_connection_each_and_stall_no_other(client, db, locked):
    async with client() as callers:
        with locked(
            "select weir.spend_rate_limit(k, 5, '1 hour') from unnest('{x,y,z}'::text[]) k"
        ):
            stalled = await callers.start(*[hit(key) for key in "xyz" * 6])
            others = await callers.start(
                *[hit(f"k{n % 4}") for n in range(20)], hit("bad", cost=-1)
            )
            *fine, bad = await outcomes(others)
            await blocked(db, 3)
        late = await outcomes(stalled)
    assert [result.remaining for result in fine] == [4 - n // 4 for n in range(20)]
    assert isinstance(bad, pgweir.InvalidArgument)
    assert [result.remaining for result in late[:12]] == [3 - n // 3 for n in range(12)]
    assert all(isinstance(error, pgweir.RateLimitExceeded) for error in late[12:])


async def test_a_lost_batch_is_repeated_only_for_calls_with_a_key(client, db, locked):
    async with client() as callers:
        with locked():
            tasks = await callers.start(deduct(1), deduct(2), deduct(4, idempotency_key="k"))
            for task in tasks[:2]:
                (pid,) = await blocked(db)
                db.run("select pg_terminate_backend(%s, 60000)", pid)
                with pytest.raises(pgweir.OutcomeUnknown):
                    await task
        assert (await tasks[2]).balance == 96


async def test_a_wait_in_line_counts_towards_the_lock_timeout(client, locked, sent):
    async with client(lock_timeout=timedelta(milliseconds=300)) as callers:
        with locked():
            errors = await outcomes(await callers.start(*[deduct(1)] * 5))
        assert all(isinstance(error, pgweir.LockTimeout) for error in errors)
        assert all(call.lock_timeout < 0.3 for call in sent)
        assert (await callers.call(deduct(1))).balance == 99


async def test_a_line_is_bounded(client, locked, monkeypatch):
    monkeypatch.setattr(lines, "MAX_WAITING", 4)
    async with client() as callers:
        with locked():
            *tasks, extra = await callers.start(*[deduct(1)] * 5)
            with pytest.raises(pgweir.Unavailable) as caught:
                await extra
        assert caught.value.code == "too_many_waiting"
        assert [result.balance for result in await outcomes(tasks)] == [99, 98, 97, 96]


async def test_a_cancelled_caller_touches_no_other(weir_dsn, db, locked, sent):
    async with pgweir.AsyncWeir(weir_dsn) as weir:
        with locked():
            tasks = [asyncio.create_task(deduct(2**n)(weir)) for n in range(5)]
            await blocked(db)
            tasks[1].cancel()  # It waits in the line.
            tasks[0].cancel()  # It is in flight alone.
            await outcomes(tasks[:2])
            await blocked(db)
            tasks[4].cancel()  # It is in flight with two others.
            await outcomes(tasks[4:])
        assert [result.balance for result in await outcomes(tasks[2:4])] == [96, 88]
    assert [item["amount"] for item in json.loads(sent[1].arguments[0])] == [4, 8, 16]


async def test_a_batch_that_every_caller_left_is_cancelled(weir_dsn, db, locked):
    async with pgweir.AsyncWeir(weir_dsn) as weir:
        with locked():
            first, *rest = [asyncio.create_task(deduct(1)(weir)) for _ in range(4)]
            for leaving in ([first], rest):
                await blocked(db)
                for task in leaving:
                    task.cancel()
                await outcomes(leaving)
        assert (await deduct(1)(weir)).balance == 99


@pytest.mark.parametrize("kind", ["hold", "admit"])
async def test_gathered_blocks_are_billed_or_given_up(weir_dsn, db, locked, sent, kind):
    async with pgweir.AsyncWeir(weir_dsn) as weir:
        credits = weir.credits("a")

        async def block():
            async with credits.hold(5) if kind == "hold" else weir.admit(credits, 5) as taken:
                taken.used = 2

        with locked():
            tasks = [asyncio.create_task(block()) for _ in range(20)]
            await blocked(db)
            for task in tasks[::2]:
                task.cancel()
        ends = await outcomes(tasks)
        assert ends[1::2] == [None] * 10
        assert (await credits.balance(), await credits.available()) == (80, 80)
    assert len(sent) < 20


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_in_its_parents_line(weir_dsn, db, locked):
    with pgweir.Weir(weir_dsn) as weir, ThreadPoolExecutor(1) as threads:
        child = multiprocessing.get_context("fork").Process(target=deduct(1), args=[weir])
        with locked():
            parent = threads.submit(deduct(1), weir)
            asyncio.run(blocked(db, 1))
            child.start()
            asyncio.run(blocked(db, 2))
        child.join()
        parent.result()
        assert weir.credits("a").balance() == 98


@every_isolation
async def test_two_clients_that_gather_never_overspend(db, client, isolation):
    db.run(f"alter database {db.info.dbname} set default_transaction_isolation = '{isolation}'")
    db.call("set_allowance", "a", 50)
    async with client(attempts=500) as one, client(attempts=500) as other:
        answers = await outcomes(each.call(deduct(1)) for each in [one, other] * 40)
    assert sum(isinstance(answer, pgweir.InsufficientCredits) for answer in answers) == 30
    assert sum(isinstance(answer, pgweir.CreditResult) for answer in answers) == 50
    assert (db.call("credit_balance", "a"), db.call_rows("verify_credits")) == (0, [])


@every_isolation
async def test_one_clients_batches_of_many_owners_hold_a_shared_rate(db, weir_dsn, isolation):
    async def serve(weir, owner):
        try:
            async with weir.admit(weir.credits(owner), 2, rates=[shared]) as ticket:
                ticket.used = 1
        except pgweir.AdmissionDenied:
            return 0
        return 1

    db.run(f"alter database {db.info.dbname} set default_transaction_isolation = '{isolation}'")
    db.run("select weir.add_credits(n::text, 100) from generate_series(0, 99) n")
    async with pgweir.AsyncWeir(weir_dsn) as weir:
        shared = weir.rate_limit("all", 250, "1 hour")
        served = await asyncio.gather(*(serve(weir, n % 100) for n in range(300)))
    charges = "from weir_private.credit_entries where kind = 'capture'"
    assert sum(served) == db.value(f"select count(*) {charges}") == 250
    assert db.value(f"select count(distinct xmin::text) {charges}") < 50


@every_isolation
async def test_two_batches_overlap_and_never_conflict(db, weir_dsn, monkeypatch, isolation):
    async def spend(weir, owner):
        return [(await weir.credits(owner).deduct(1)).balance for _ in range(5)]

    def note(self, statement, outcome):
        in_flight.append(sum(len(each.waiters) > 1 for each in self._in_flight))
        finish(self, statement, outcome)

    in_flight, finish = [], lines.Lines.finish
    monkeypatch.setattr(lines.Lines, "finish", note)
    db.run(f"alter database {db.info.dbname} set default_transaction_isolation = '{isolation}'")
    db.run("select weir.add_credits(n::text, 5) from generate_series(0, 99) n")
    async with pgweir.AsyncWeir(weir_dsn, attempts=2) as weir:
        balances = await asyncio.gather(*(spend(weir, owner) for owner in range(100)))
    assert (balances, max(in_flight)) == ([[4, 3, 2, 1, 0]] * 100, 2)


async def test_locked_owners_do_not_keep_a_shared_rate_from_its_turn(weir_dsn, db, connect):
    owners, rate = connect(), connect()
    db.run("select weir.add_credits(n::text, 5) from generate_series(0, 3) n")
    async with pgweir.AsyncWeir(weir_dsn, pool_size=6) as weir:
        await (limit := weir.rate_limit("all", 9, "1 hour")).spend()
        with owners.transaction():
            owners.run("select weir.add_credits(n::text, 1) from generate_series(0, 3) n")
            stuck = asyncio.gather(*(weir.credits(n).deduct(1) for n in range(4)))
            await asyncio.sleep(0.3)
            with rate.transaction():
                rate.call("spend_rate_limit", "all", 9, "1 hour")
                hit = asyncio.ensure_future(limit.spend())
                await asyncio.sleep(0.3)
                waiting = [waiters_for(db, holder) for holder in (owners, rate)]
        assert (waiting, (await hit).remaining, len(await stuck)) == ([3, 1], 6, 4)
