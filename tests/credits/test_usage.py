"""Usage reports, the views beside them, and one owner's minimum balance."""

from datetime import UTC, datetime

import pytest
from psycopg.types.json import Jsonb

from tests.support import raises


def day(number, hour=0):
    return datetime(2040, 3, number, hour, tzinfo=UTC)


def usage(db, since=None, **options):
    return db.call_rows("credit_usage", "u", since or day(1), **options)


@pytest.fixture
def spent(db, weir_clock):
    weir_clock.set(day(1, 12))
    db.call("add_credits", "u", 1000)
    db.call("deduct_credits", "u", 10, spender=["a", "b"], metadata=Jsonb({"model": "x"}))
    weir_clock.set(day(1, 23))
    refunded = db.call("deduct_credits", "u", 20, spender=["a"], metadata=Jsonb({"model": "y"}))
    weir_clock.set(day(3))
    db.call("refund_credits", "u", refunded.entry_id, 5)
    db.call("capture_hold", "u", db.call("hold_credits", "u", 50).hold_id, 40)
    db.call("set_credits", "u", 500)
    db.call("deduct_credits", "u", 7, bucket="other", allow_overdraft=True)


def test_usage_is_summed_by_day_less_refunds(db, spent):
    assert [(r.period_start, r.period_end, r.amount, r.entries) for r in usage(db)] == [
        (day(1), day(2), 25, 2),
        (day(3), day(4), 40, 1),
    ]


def test_the_range_includes_its_start_and_not_its_end(db, spent):
    assert [r.amount for r in usage(db, day(1, 23), until=day(3))] == [15]
    assert usage(db, day(3), until=day(3)) == usage(db, day(9)) == []


def test_days_are_those_of_the_zone(db, spent):
    lines = usage(db, time_zone="Europe/Berlin")
    assert [(r.period_end, r.amount) for r in lines] == [
        (day(1, 23), 10),
        (day(2, 23), 15),
        (day(3, 23), 40),
    ]


def test_usage_by_spender_and_by_metadata(db, spent):
    by_spender = usage(db, every="1 month", by="spender")
    assert [(r.spender, r.amount) for r in by_spender] == [([], 40), (["a"], 15), (["a", "b"], 10)]
    by_model = usage(db, every="1 month", by="model")
    assert [(r.value, r.amount) for r in by_model] == [("x", 10), ("y", 15), (None, 40)]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"until": "2039-01-01Z"}, "invalid_range"),
        ({"until": "infinity"}, "invalid_instant"),
        ({"until": "2050-01-01Z", "every": "1 minute"}, "too_many_periods"),
        ({"every": "0"}, "invalid_duration"),
        ({"time_zone": "Mars/Olympus"}, "unknown_time_zone"),
        ({"by": ""}, "key_empty"),
    ],
)
def test_bad_input_is_named(db, options, code):
    with raises("22023", code):
        usage(db, **options)


def test_a_key_leads_to_its_entry_and_the_grants_that_paid(db):
    soon = db.call("add_credits", "u", 5, expires_at="2998-01-01Z").entry_id
    late = db.call("add_credits", "u", 5, expires_at="2999-01-01Z").entry_id
    db.call("deduct_credits", "u", 7, idempotency_key="order:1")
    hold = db.call("hold_credits", "u", 1, idempotency_key="order:2")
    paid = db.rows("""
        select d.grant_id, d.amount from weir.credit_requests r
        join weir.credit_draws d using (owner, entry_id)
        where owner = 'u' and idempotency_key = 'order:1' order by 1""")
    assert paid == [(soon, -5), (late, -2)]
    held = "select hold_id from weir.credit_requests where idempotency_key = 'order:2'"
    assert db.value(held) == hold.hold_id


def test_the_manage_level_gives_one_owner_a_line_of_credit(db, login):
    manager = login("manage")
    manager.call("set_minimum_balance", "u", -10)
    assert [db.call("check_deduction", "u", amount).ok for amount in (10, 11)] == [True, False]
    assert not db.call("check_deduction", "v", 1).ok
    with raises("22023", "missing_argument"):
        manager.call("set_minimum_balance", None, -10)
    manager.call("set_minimum_balance", "u", None)
    assert not db.call("check_deduction", "u", 1).ok
