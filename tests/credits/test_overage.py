import pytest
from psycopg.types.json import Jsonb

from tests.support import collide, every_isolation, race, raises


@pytest.fixture(autouse=True)
def terms(db, on):
    db.call("set_allowance", "u", 100, overage_max=50)


def state(db):
    used, overage = db.row("select used, overage from weir.credit_allowances")
    return db.call("credit_balance", "u"), used, overage


def test_it_funds_a_spend_up_to_its_max_and_the_next_period_starts_whole(db, on):
    assert db.call("check_deduction", "u", 130).balance == 0
    spent = db.call("deduct_credits", "u", 130)
    lines = db.call_rows("credit_statement", "u")
    assert [(line.kind, line.balance) for line in lines[1:]] == [("overage", 130), ("deduct", 0)]
    assert (spent.entry_id, spent.balance) == (lines[-1].entry_id, 0)
    refusal = db.call("try_deduct_credits", "u", 21)
    assert (refusal.denials[0]["overage_left"], refusal.retry_at) == (20, on("02-01"))
    assert state(db) == (100, 0, 0)
    assert db.call("deduct_credits", "u", 150).balance == 0


def test_a_refund_lowers_it_first_and_in_a_later_period_makes_no_credit(db, on):
    entry = db.call("deduct_credits", "u", 140).entry_id
    db.call("refund_credits", "u", entry, 30)
    assert state(db) == (0, 100, 10)
    on("02-01")
    db.call("refund_credits", "u", entry)
    assert state(db) == (100, 0, -10)


def test_none_is_billed_for_credit_that_a_hold_leaves_unused(db):
    hold = db.call("hold_credits", "u", 120).hold_id
    assert not db.call("try_deduct_credits", "u", 31).ok
    db.call("deduct_credits", "u", 30)
    db.call("capture_hold", "u", hold, 75)
    assert state(db) == (0, 100, 5)


def test_an_overrun_takes_it_before_anything_is_unpaid(db):
    ticket = db.call("admit", {"credits": {"owner": "u", "amount": 1}}).ticket
    settled = db.call("settle_admission", ticket, 170)
    assert (settled.charged, settled.unpaid, settled.balance) == (150, 20, 0)


def test_it_cannot_be_transferred_and_comes_before_a_line_of_credit(db):
    db.call("deduct_credits", "u", 100)
    with raises("WR001"):
        db.call("transfer_credits", "u", "v", 1)
    db.call("set_minimum_balance", "u", -10)
    db.call("deduct_credits", "u", 60)
    assert state(db) == (-10, 100, 50)


def test_it_outlasts_changes_of_terms_and_waits_with_them(db, on):
    db.call("deduct_credits", "u", 120)
    on("01-10")
    for amount, every in [(1000, "1 month"), (5, "1 day"), (100, "1 month")]:
        db.call("set_allowance", "u", amount, every)
    db.call("set_allowance", "u", 100, overage_max=0, on_change="next_period")
    db.call("deduct_credits", "u", 30)
    assert state(db) == (0, 100, 50)
    on("02-01")
    assert not db.call("check_deduction", "u", 101).ok


def test_a_batch_gives_each_deduction_its_own_entry(db):
    calls = [{"call": "try_deduct_credits", "owner": "u", "amount": 40}] * 4
    answers = [answer for (answer,) in db.call_rows("run_calls", Jsonb(calls))]
    deductions = db.column("select entry_id from weir.credit_entries where kind = 'deduct'")
    assert [answer["entry_id"] for answer in answers] == [*deductions, None]
    assert db.call("add_credits", "u", 1).entry_id > deductions[-1]
    assert state(db) == (1, 100, 20)


@every_isolation
def test_no_race_passes_its_max(db, weir_dsn, on, isolation):
    def take(racer, _=None):
        return racer.call("try_deduct_credits", "u", 30).ok

    db.call("deduct_credits", "u", 100)
    assert collide(weir_dsn, take, take, isolation) == (True, False)
    on("02-01")
    assert sum(race(weir_dsn, 10, take, isolation)) == 5
    assert state(db) == (0, 100, 50)
