"""Recording usage after the fact, and listing and collecting what is unpaid."""

import asyncio
import json
from datetime import timedelta
from decimal import Decimal

import pytest

from pgweir import AccessDenied, AsyncWeir, Collection, IdempotencyConflict, InvalidArgument, Weir
from tests.support import every_isolation, race

CENT = Decimal("0.01")
LOST = {"owner": "u", "used": 5, "idempotency_key": "lost:1"}


@pytest.fixture
def weir(weir_dsn):
    with Weir(weir_dsn) as weir:
        weir.configure_money("usd", "USD", 2)
        yield weir


@pytest.fixture(params=[1, CENT], ids=["credits", "money"])
def unit(request):
    return request.param


@pytest.fixture
def bucket(weir, unit):
    return weir.credits("u") if unit == 1 else weir.money("u", "USD", "usd")


def overrun(weir, bucket, used, **options):
    weir.settle_admission(weir.try_admit(bucket, 0, **options).ticket, used)


def owed(bucket, **page):
    return [usage.amount for usage in bucket.unpaid_usage(**page)]


def occurrences(db):
    query = "select occurred_at from weir_private.credit_entries where amount < 0 order by entry_id"
    return db.column(query)


def test_recorded_usage_is_never_refused_and_leaves_a_debt(bucket, unit, db, on):
    then, _ = on("01-02"), on("01-03")
    bucket.add(10 * unit)
    bucket.set_budget(["key:1"], 5 * unit)
    result = bucket.record_usage(25 * unit, then, "batch", metadata={"n": 1}, spender=["key:1"])
    assert (result.ok, result.requested, result.balance) == (True, -25 * unit, -15 * unit)
    assert type(result.balance) is type(unit)
    line = bucket.statement()[-1]
    assert (line.description, line.metadata, line.spender) == ("batch", {"n": 1}, ["key:1"])
    assert (bucket.budgets()[0].used, owed(bucket), occurrences(db)) == (25 * unit, [], [then])


def test_a_key_records_once(bucket, unit):
    first = bucket.record_usage(unit, idempotency_key="k")
    again = bucket.record_usage(unit, idempotency_key="k")
    assert (again.replayed, again.entry_id) == (True, first.entry_id)
    with pytest.raises(IdempotencyConflict):
        bucket.record_usage(2 * unit, idempotency_key="k")
    with pytest.raises(IdempotencyConflict):
        bucket.deduct(unit, idempotency_key="k")
    assert bucket.balance() == -unit


def test_a_time_to_come_is_now_or_an_error(weir, db, on):
    now = on("01-02")
    weir.credits("u").record_usage(1, now + timedelta(hours=24))
    for wrong in now + timedelta(hours=25), now.replace(tzinfo=None):
        with pytest.raises(InvalidArgument, match="occurred_at"):
            weir.credits("u").record_usage(1, wrong)
    assert occurrences(db) == [now]


def test_bad_arguments_record_nothing(bucket, unit):
    for amount in 0, -unit, 1.5, None, Decimal("0.001"):
        with pytest.raises(InvalidArgument):
            bucket.record_usage(amount)
    with pytest.raises(InvalidArgument, match="allow_overdraft"):
        bucket.record_usage(unit, allow_overdraft=True)
    with pytest.raises(InvalidArgument, match="status"):
        bucket.tickets(status="closed")
    assert bucket.statement() == []


@pytest.mark.one_server
def test_writing_needs_the_manage_level(weir, login):
    user, manager, reader = (weir.using(login(n)).credits("u") for n in ("use", "manage", "read"))
    for write in lambda: user.record_usage(1), user.collect_unpaid:
        with pytest.raises(AccessDenied):
            write()
    assert (manager.record_usage(1).balance, manager.collect_unpaid().balance) == (-1, -1)
    assert reader.tickets() == reader.unpaid_usage() == []


def test_collecting_takes_what_it_can_oldest_first(weir, bucket, unit, db, on):
    then = on("01-02")
    overrun(weir, bucket, 30 * unit, description="first", metadata={"n": 1}, spender=["key:1"])
    overrun(weir, bucket, 20 * unit, description="second")
    overrun(weir, weir.credits("u", "other"), 7)
    on("01-03")
    (first,) = bucket.unpaid_usage(limit=1)
    assert (first.amount, first.metadata, first.occurred_at) == (30 * unit, {"n": 1}, then)
    assert owed(bucket, after=first.hold_id) == [20 * unit]
    assert bucket.collect_unpaid() == Collection(0, 50 * unit, 0)

    bucket.add(35 * unit)
    assert bucket.collect_unpaid() == Collection(35 * unit, 15 * unit, 0)
    assert [(line.amount, line.description, line.spender) for line in bucket.statement()[1:]] == [
        (-30 * unit, "first", ["key:1"]),
        (-5 * unit, "second", None),
    ]
    bucket.add(100 * unit)
    assert bucket.collect_unpaid() == Collection(15 * unit, 0, 85 * unit)
    assert bucket.collect_unpaid() == Collection(0, 0, 85 * unit)
    assert (owed(bucket), owed(weir.credits("u", "other"))) == ([], [7])
    assert occurrences(db) == [then] * 3


def test_a_full_budget_holds_up_only_its_own_usage(weir, bucket, unit, on):
    bucket.set_budget(["key:1"], 10 * unit, "1 day")
    overrun(weir, bucket, 25 * unit, spender=["key:1"])
    overrun(weir, bucket, 5 * unit, spender=["key:2"])
    bucket.add(100 * unit)
    assert bucket.collect_unpaid() == Collection(15 * unit, 15 * unit, 85 * unit)
    on("01-02")
    assert bucket.collect_unpaid() == Collection(10 * unit, 5 * unit, 75 * unit)


def test_collecting_leaves_held_credit_alone(weir, bucket, unit):
    overrun(weir, bucket, 30 * unit)
    bucket.add(30 * unit)
    bucket.hold(20 * unit)
    assert bucket.collect_unpaid() == Collection(10 * unit, 20 * unit, 20 * unit)


@every_isolation
def test_rivals_collect_and_record_once(weir, weir_dsn, isolation):
    def work(db, _):
        db.call("record_usage", "u", 5, idempotency_key="k")
        return db.call("collect_unpaid", "u").collected

    overrun(weir, weir.credits("u"), 30)
    weir.credits("u").add(100)
    assert sum(race(weir_dsn, 4, work, isolation)) == 30
    assert weir.credits("u").balance() == 65


def test_tickets_come_in_pages_without_their_secrets(weir, bucket, unit, db, weir_clock):
    bucket.add(100 * unit)
    weir.try_admit(weir.credits("other"), 0)
    weir.try_admit(bucket, 5 * unit, ttl="1 minute")
    overrun(weir, bucket, 2 * unit)
    secret = weir.try_admit(bucket, 9 * unit, spender=["key:1"]).ticket
    db.call("report_usage", secret, 3 * unit)
    weir_clock.advance("2 minutes")

    page = bucket.tickets(limit=2)
    page += bucket.tickets(before=page[-1].hold_id)
    assert [(t.status, t.reserved, t.reported, t.spender) for t in page] == [
        ("open", 9 * unit, 3 * unit, ["key:1"]),
        ("settled", 0, 2 * unit, None),
        ("lapsed", 5 * unit, None, None),
    ]
    assert bucket.tickets(status="lapsed") == page[2:]
    assert page[0].ticket_id == secret[:32]


def test_the_async_client_has_the_same_calls(weir, weir_dsn):
    async def work():
        async with AsyncWeir(weir_dsn) as client:
            wallet = client.money("u", "USD", "usd")
            assert (await wallet.record_usage(CENT)).balance == -CENT
            lost = LOST | {"bucket": "usd", "currency": "USD", "used": "1E-7"}
            assert (await client.record_lost_usage(lost)).unpaid == CENT
            assert (await wallet.tickets())[0].reported == (await wallet.unpaid_usage())[0].amount
            assert await wallet.collect_unpaid() == Collection(0, 1 + CENT, -CENT)

    overrun(weir, weir.money("u", "USD", "usd"), Decimal(1))
    asyncio.run(work())


@pytest.mark.parametrize(("captured", "hold_id"), [(0, 2), (3, 2), (9, 2), (0, 99)])
def test_lost_usage_of_a_hold_that_was_settled_by_hand_or_is_gone(weir, captured, hold_id):
    account = weir.credits("u")
    account.add(20)
    assert account.hold(10).hold_id == 2
    account.capture(2, captured) if captured else account.release(2)
    for _ in range(2):
        weir.record_lost_usage(LOST | {"hold_id": hold_id})
        assert account.available() == 20 - max(captured, 5)
    assert weir.verify_credits() == []


@pytest.mark.parametrize(
    "usage",
    [
        "not JSON",
        "[]",
        {"owner": "u", "used": 5},
        LOST | {"used": -5},
        LOST | {"currency": "USD"},
        LOST | {"used": 0.5, "bucket": "usd", "currency": "USD"},
        LOST | {"used": "NaN", "bucket": "usd", "currency": "USD"},
        LOST | {"used": "much"},
        LOST | {"hold_id": "first"},
        LOST | {"occurred_at": "yesterday"},
        LOST | {"spender": "key:1"},
        LOST | {"colour": "red"},
    ],
)
def test_a_mangled_log_entry_books_nothing(weir, usage):
    with pytest.raises(InvalidArgument):
        weir.record_lost_usage(usage if isinstance(usage, str) else json.dumps(usage))
    assert weir.credits("u").buckets() == []
