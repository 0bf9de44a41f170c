"""What a block has used reaches the ledger, on either client, whatever kind of day it is."""

import asyncio
import json
import logging
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from pgweir import AsyncWeir, OutcomeUnknown
from pgweir.blocks import keeper
from tests.wrapper.conftest import until

pytestmark = pytest.mark.anyio
KINDS = {
    "ticket": lambda weir: weir.admit(weir.credits("a"), 10, leases={"streams": 99}),
    "hold": lambda weir: weir.credits("a").hold(10),
}
every_kind = pytest.mark.parametrize("take", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def funded(db, monkeypatch):
    monkeypatch.setattr(keeper, "_REPORT_SECONDS", 0.05)
    monkeypatch.setattr(keeper, "_YOUNGEST_REPORTED", 0.05)
    db.call("add_credits", "a", 1000)
    yield
    assert db.call_rows("verify_credits") == []


def spent(db):
    return -db.value("select coalesce(sum(amount), 0) from weir.credit_entries where kind <> 'add'")


def reported(db):
    return db.value("select coalesce(sum(value), 0) from weir.gauges where name = 'reported_usage'")


def slots(db):
    return db.value("select count(*) from weir.leases")


@every_kind
async def test_a_locked_owner_holds_up_neither_reports_nor_the_end(client, db, locked, take):
    async with client() as callers:
        block = callers.block(take)
        taken = await block.__aenter__()
        with locked():
            taken.used = 3
            await until(lambda: reported(db) == 3)
            taken.used = 7
            await block.__aexit__(None, None, None)
            await until(lambda: (reported(db), slots(db)) == (7, 0))
        await until(lambda: spent(db) == 7)
    assert reported(db) == 0


@every_kind
async def test_an_end_that_meets_an_outage_is_sent_afterwards(client, db, relay, take, caplog):
    async with client(relay.dsn) as callers:
        async with callers.block(take) as taken:
            relay.go_away()
            taken.used = 7
        assert spent(db) == 0
        relay.is_away = False
        await until(lambda: spent(db) == 7)
    assert (slots(db), [r for r in caplog.records if r.levelno >= logging.ERROR]) == (0, [])


@every_kind
async def test_an_end_whose_answer_is_lost_is_charged_once(client, db, relay, take, weir_clock):
    def hang_up(sender, data):
        if b"settle_admission" in data or b"finish_hold" in data:
            relay.silence(sender)

    async with client(relay.dsn, timeout=timedelta(seconds=0.5), prepare=False) as callers:  # noqa: SIM117
        async with callers.block(take) as taken:
            relay.on_request, taken.used = hang_up, 7
    assert (spent(db), slots(db)) == (7, 0)
    weir_clock.advance("1 hour")
    db.run("call weir.sweep()")
    assert (spent(db), reported(db)) == (7, 0)


@every_kind
async def test_a_full_pool_loses_nothing(client, db, locked, take):
    async with client(pool_size=1, timeout=timedelta(seconds=0.5)) as callers:
        with locked("select pg_advisory_xact_lock(1)"):
            async with callers.block(take) as taken:
                hog = callers.spawn(
                    callers.run(
                        lambda tx: tx.connection.execute(
                            "set local lock_timeout = 0; select pg_advisory_xact_lock(1)"
                        )
                    )
                )
                await until(lambda: db.value("select count(*) from pg_locks where not granted"))
                taken.used = 7
            await until(lambda: spent(db) == 7)
        await hog


@every_kind
async def test_what_is_used_after_the_end_is_charged_too(client, db, take):
    async with client() as callers:
        async with callers.block(take) as taken:
            taken.used = 7
        for _ in range(5):
            taken.used += 1
    assert spent(db) == 12


@every_kind
async def test_closing_waits_until_open_blocks_have_reported(client, db, take, monkeypatch):
    monkeypatch.setattr(keeper, "_REPORT_SECONDS", 3600)
    async with client() as callers, callers.block(take) as taken:
        taken.used = 7
        await callers.call(lambda weir: weir.close())
        assert reported(db) == 7
        taken.used = 9
    assert spent(db) == 9


@every_kind
@pytest.mark.parametrize("used", [7, 2, 0])
async def test_what_cannot_be_sent_is_logged_so_that_it_can_be_booked(
    client, db, relay, take, caplog, weir, weir_clock, monkeypatch, used
):
    monkeypatch.setattr(keeper, "DRAIN_SECONDS", 0.3)
    async with client(relay.dsn) as callers, callers.block(take) as taken:
        taken.used = 3
        await until(lambda: taken._saved_use == 3)
        relay.go_away()
        taken.used = used
        ended = datetime.now(UTC)
    (error,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert datetime.fromisoformat(error.usage["occurred_at"]) <= ended
    weir.record_lost_usage(error.getMessage())
    weir_clock.advance("1 hour")
    db.run("call weir.sweep()")
    assert spent(db) == used
    assert getattr(taken, "id", "x" * 64)[32:] not in caplog.text


@every_kind
async def test_usage_lowered_below_a_report_that_may_have_arrived_is_logged(take, caplog, weir):
    taken = take(weir)
    taken.used = 7
    taken._reporting()
    taken.used = 0
    taken._give_up("the answer was lost")
    assert [record.usage["used"] for record in caplog.records if hasattr(record, "usage")] == [0]


async def test_a_ticket_as_text_is_booked_by_its_hold(weir):
    admitted = weir.try_admit(weir.credits("a"), 10)
    weir.settle_admission(admitted.ticket, 7)
    usage = {"owner": "a", "used": 7, "idempotency_key": "k", "hold_id": admitted.hold_id}
    assert weir.record_lost_usage(usage).replayed


@every_kind
@pytest.mark.parametrize("arrived", [5, 7])
@pytest.mark.parametrize("is_final", [False, True])
async def test_booking_what_arrived_unconfirmed_charges_it_once(
    db, take, caplog, weir, weir_clock, arrived, is_final
):
    taken = take(weir)
    taken.used = 7
    taken._give_up("the answer was lost")
    if hasattr(taken, "id"):
        db.call("report_usage", taken.id, arrived, final=is_final)
    else:
        db.call("claim_hold", *taken._identity)
        db.call_rows("report_hold", *taken._identity, arrived, final=is_final)
    if arrived == 5:  # Booked after the ticket has been forgotten.
        weir_clock.advance("3 days"), db.run("call weir.sweep()")
    (record,) = [record for record in caplog.records if hasattr(record, "usage")]
    booked = weir.record_lost_usage(record.usage)
    assert (booked.charged, booked.replayed) == (7, is_final and arrived == 7)
    weir_clock.advance("3 days"), db.run("call weir.sweep()")
    assert weir.record_lost_usage(record.usage).replayed
    assert (spent(db), weir.credits("a").available()) == (7, 993)


async def test_past_its_limit_the_keeper_logs_and_keeps_the_earlier_ones(
    client, db, relay, caplog, monkeypatch
):
    async with client(relay.dsn) as callers:
        blocks = [callers.block(KINDS["ticket"]) for _ in range(3)]
        tickets = [await block.__aenter__() for block in blocks]
        relay.go_away()
        for limit, ticket, block in zip([9, 9, 2], tickets, blocks, strict=True):
            monkeypatch.setattr(keeper, "MAX_BLOCKS", limit)
            ticket.used = limit
            await block.__aexit__(None, None, None)
        relay.is_away = False
    assert [r.usage["used"] for r in caplog.records if r.levelno == logging.ERROR] == [2]
    assert spent(db) == 18


async def test_many_blocks_report_in_one_statement(client, db, monkeypatch):
    monkeypatch.setattr(keeper, "_REPORT_SECONDS", 3600)
    async with client() as callers:
        blocks = [callers.block(take) for take in [*KINDS.values()] * 20]
        for taken in await asyncio.gather(*(block.__aenter__() for block in blocks)):
            taken.used = 1
        await callers.call(lambda weir: weir.close())
        written = "select count(*) from weir_private.usage_reports group by xmin::text"
        assert db.column(written) == [40]
        await asyncio.gather(*(block.__aexit__(None, None, None) for block in blocks))


async def test_a_lease_whose_release_fails_keeps_its_blocks_outcome(client, db, relay):
    async with client(relay.dsn) as callers:
        async with callers.block(lambda weir: weir.lease("solo", "1 hour")):
            relay.go_away()
        relay.is_away = False
        await until(lambda: slots(db) == 0)


ENDINGS = {
    "a daemon thread is at work": """
        def work():
            with weir.admit(weir.credits("a"), 10, leases={"streams": 1}) as ticket:
                ticket.used = 7
                started.set()
                threading.Event().wait()
        started = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        started.wait()""",
    "asyncio.run cancels a block": """
        async def work(weir, started):
            async with weir.admit(weir.credits("a"), 10, leases={"streams": 1}) as ticket:
                ticket.used = 7
                started.set()
                await asyncio.Event().wait()
        async def main():
            task = asyncio.create_task(work(pgweir.AsyncWeir(dsn), started := asyncio.Event()))
            await started.wait()
        asyncio.run(main())""",
    "a forked child leaves the block first": """
        with weir.admit(weir.credits("a"), 10, leases={"streams": 1}) as ticket:
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            ticket.used = 7""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_process_settles_its_own_blocks(weir_dsn, db, ending):
    start = f"import asyncio, os, sys, threading, pgweir; dsn = {json.dumps(weir_dsn)}"
    program = f"{start}; weir = pgweir.Weir(dsn)\nif True:{ENDINGS[ending]}"
    command = [sys.executable, "-Wignore:This process", "-c", program]  # has threads, and forks
    ran = subprocess.run(command, capture_output=True, timeout=60)
    assert (ran.returncode, ran.stderr, spent(db), slots(db)) == (0, b"", 7, 0)


@pytest.mark.parametrize("key", [None, "request:1"])
async def test_an_admission_whose_answer_is_lost_is_given_back(client, db, relay, key):
    def hang_up(sender, data):
        if b"try_admit" in data:
            relay.silence(sender)

    def take(weir):
        rates = [weir.rate_limit("r", 1, "1 day")]
        return weir.admit(weir.credits("a"), 10, rates=rates, leases={"s": 1}, idempotency_key=key)

    relay.on_request = hang_up
    async with client(relay.dsn, timeout=timedelta(seconds=0.5), prepare=False) as callers:
        with pytest.raises(OutcomeUnknown):
            await callers.call(take)
        await until(lambda: db.column("select status from weir.tickets") == ["settled"])
    assert (db.call("credit_available", "a"), slots(db)) == (1000, 0)
    async with client() as callers, callers.block(take) as ticket:
        assert not ticket.replayed


@pytest.mark.parametrize(
    ("take", "cancelled_at", "fails_at"),
    [
        (KINDS["hold"], b"hold_credits", b"claim_hold"),
        (KINDS["hold"], b"hold_credits", b"finish_hold"),
        (KINDS["hold"], b"claim_hold", b"claim_hold"),
        (KINDS["ticket"], b"try_admit", b"settle_admission"),
        (lambda weir: weir.lease("k", "1 day"), b"acquire_lease", b"release_lease"),
    ],
)
async def test_what_a_cancelled_task_cannot_give_back_is_given_back_later(
    db, relay, take, cancelled_at, fails_at
):
    def interfere(sender, data):
        if cancelled_at in data:
            loop.call_soon_threadsafe(task.cancel)
        if fails_at in data:
            relay.on_request = lambda *_: None
            relay.go_away()
            raise ConnectionError  # so that this request is not passed on

    async def work():
        async with take(weir):
            pytest.fail("the block ran")

    def kept():
        return 1000 - db.call("credit_available", "a") + slots(db)

    loop, relay.on_request = asyncio.get_running_loop(), interfere
    async with AsyncWeir(relay.dsn, timeout=timedelta(seconds=0.5), prepare=False) as weir:
        with pytest.raises(asyncio.CancelledError):
            await (task := asyncio.create_task(work()))
        assert kept()
        relay.is_away = False
        await until(lambda: not kept())
