import pytest
from psycopg.types.json import Jsonb

from tests.support import collide, every_isolation, race, raises

TEAM = ["team:1"]
KEY = ["team:1", "key:9"]


@pytest.fixture(autouse=True)
def a_wallet_of_a_thousand(db, on):
    db.call("add_credits", "u", 1000)


def spend(db, amount, spender=KEY, **options):
    return db.call("try_deduct_credits", "u", amount, spender=spender, **options)


def counts(db):
    return db.rows("select used, held from weir.credit_budgets order by spender, every")


@every_isolation
def test_nested_budgets_under_a_burst(db, weir_dsn, isolation):
    def passes(spender):
        return sum(race(weir_dsn, 50, lambda racer, _: spend(racer, 10, spender).ok, isolation))

    db.call("set_budget", "u", TEAM, 100)
    db.call("set_budget", "u", KEY, 30, "1 day")
    assert (passes(KEY), passes(["team:1", "key:8"])) == (3, 7)
    assert spend(db, 900, ["team:2"]).balance == 0


@every_isolation
def test_rivals_for_the_last_of_each_budget(db, weir_dsn, isolation):
    def deduct(racer):
        return spend(racer, 10).ok

    def hold(racer):
        return racer.call("try_hold_credits", "u", 10, spender=KEY).ok

    taken = 0
    for path in [], TEAM, KEY:
        for first in deduct, hold:
            taken += 10
            db.call("set_budget", "u", path, taken)
            assert collide(weir_dsn, first, deduct, isolation) == (True, False)
        db.call("remove_budget", "u", path)


@every_isolation
def test_a_budget_counts_a_spend_that_it_waited_for(db, weir_dsn, isolation):
    def set_budget(racer):
        racer.call("set_budget", "u", TEAM, 10)

    collide(weir_dsn, lambda racer: spend(racer, 7), set_budget, isolation)
    assert counts(db) == [(7, 0)]


def test_a_refusal_lists_all_that_is_in_the_way(db, on):
    db.call("set_budget", "u", KEY, 10, "1 day")
    db.call("set_budget", "u", KEY, 100)
    db.call("set_budget", "u", [], 5000)
    spend(db, 8)
    assert [(d["code"], d.get("max"), d.get("used")) for d in spend(db, 999).denials] == [
        ("budget_exceeded", 10, 8),
        ("budget_exceeded", 100, 8),
        ("insufficient_credits", None, None),
    ]
    with raises("WR006", "budget_exceeded") as error:
        db.call("deduct_credits", "u", 3, spender=KEY, allow_overdraft=True)
    assert error.detail["spender"] == KEY
    assert spend(db, 11).retry_at is None
    assert spend(db, 3).retry_at == on("01-02")
    assert spend(db, 10).ok
    assert counts(db) == [(18, 0), (10, 0), (18, 0)]


def test_periods_are_the_calendars_own(db, on):
    on("03-17 12:00")
    for every in "1 day", "1 week", "1 month":
        db.call("set_budget", "u", [], 1, every, time_zone="Europe/Berlin")
        db.call("set_budget", "u", [], 2, every)
    ends = db.column("select period_end from weir.credit_budgets order by every")
    assert ends == [on("03-17 23:00"), on("03-21 23:00"), on("03-31 22:00")]


def test_a_month_and_thirty_days_are_two_budgets(db):
    db.call("set_budget", "u", [], 1, "1 month")
    db.call("set_budget", "u", [], 2, "30 days")
    assert [db.call("remove_budget", "u", [], "30 days") for _ in range(2)] == [True, False]
    assert not spend(db, 2).ok


def test_a_new_budget_counts_what_its_period_has_spent(db, on):
    spend(db, 100)
    on("02-01")
    db.call("refund_credits", "u", spend(db, 30).entry_id, 5)
    spend(db, 7, ["team:10"])
    db.call("set_budget", "u", TEAM, 20)
    assert counts(db) == [(25, 0)]


def test_a_hold_counts_and_its_capture_counts_in_its_own_period(db, on):
    db.call("set_budget", "u", TEAM, 50, "1 day")
    hold = db.call("hold_credits", "u", 40, "2 days", spender=KEY).hold_id
    assert (spend(db, 11).ok, spend(db, 10).ok) == (False, True)
    on("01-02")
    assert counts(db) == [(0, 40)]
    db.call("set_budget", "u", TEAM, 0, "1 day")
    assert not db.call("try_capture_hold", "u", hold, 41).ok
    assert db.call("capture_hold", "u", hold, 35).ok
    assert counts(db) == [(35, 0)]


def test_finishing_a_hold_takes_what_the_budgets_allow(db):
    db.call("set_budget", "u", TEAM, 50)
    hold = db.call("hold_credits", "u", 10, spender=KEY).hold_id
    db.call("hold_credits", "u", 5, spender=TEAM)
    db.call("claim_hold", "u", hold, "me", "1 minute")
    assert db.call("finish_hold", "u", hold, "me", 70).unpaid == 25
    assert counts(db) == [(45, 5)]


def test_a_refund_goes_to_the_period_that_paid(db, on):
    db.call("set_budget", "u", TEAM, 50, "1 day")
    db.call("set_budget", "u", TEAM, 100)
    entry = spend(db, 40).entry_id
    on("01-02")
    spend(db, 20)
    db.call("refund_credits", "u", entry)
    assert counts(db) == [(20, 0), (20, 0)]


def test_expiries_revocations_and_sets_are_not_spending(db, on):
    db.call("set_budget", "u", [], 0)
    db.call("add_credits", "u", 5, expires_at="2021-01-02Z")
    db.call("revoke_grant", "u", db.call("add_credits", "u", 5).entry_id)
    on("01-03")
    db.call("set_credits", "u", 1)
    assert counts(db) == [(0, 0)]


def test_an_atomic_batch_over_its_budget_takes_nothing(db):
    db.call("set_budget", "u", TEAM, 25)
    changes = Jsonb([{"owner": "u", "amount": -10, "spender": KEY}] * 3)
    with raises("WR006", "budget_exceeded"):
        db.call_rows("modify_credits_batch", changes, True)
    assert counts(db) == [(0, 0)]
    assert [row.ok for row in db.call_rows("modify_credits_batch", changes)] == [True, True, False]


def test_keys_stay_text_however_long_or_odd(db):
    longest = [chr(0x4E00 + number) * 250 for number in range(8)]
    paths = [["a,b"], ["a", "b"], ['"a"', "b"], ["NULL"], ["{}"], longest]
    for path in paths:
        db.call("set_budget", "u", path, 1)
    assert [spend(db, 1, path).ok for path in paths * 2] == [True] * 6 + [False] * 6


@pytest.mark.parametrize("spender", [list("123456789"), [["a"], ["b"]], ["a", None], [""]])
def test_a_bad_spender_is_refused_and_takes_nothing(db, spender):
    for function, *arguments in [
        ("try_deduct_credits", 1),
        ("try_modify_credits", -1),
        ("try_hold_credits", 1),
        ("try_transfer_credits", "v", 1),
        ("check_deduction", 1),
        ("remove_budget",),
    ]:
        with raises("22023"):
            db.call(function, "u", *arguments, spender=spender)
    with raises("22023"):
        db.call("set_budget", "u", spender, 1)
    with raises("22023"):
        db.call("modify_credits_batch", Jsonb([{"owner": "u", "amount": -1, "spender": spender}]))
    assert (db.call("credit_available", "u"), counts(db)) == (1000, [])


def test_a_cleared_budget_forgets_its_period_and_gets_no_refund_of_it(db):
    db.call("add_credits", "c", 100), db.call("set_budget", "c", [], 30)
    entry = db.call("deduct_credits", "c", 30).entry_id
    assert [db.call("clear_budget", "c", path) for path in ([], ["other"])] == [True, False]
    db.call("deduct_credits", "c", 20), db.call("refund_credits", "c", entry)
    assert db.call("list_budgets", "c").used == 20
