"""A watch enqueues one job for each crossing, whatever its cause, and none for any other."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from psycopg.types.json import Jsonb

from tests.support import collide, every_isolation, race, raises

HALF = Decimal("0.5")


@pytest.fixture(autouse=True)
def noon(weir_clock):
    weir_clock.set(datetime(2040, 3, 1, 12, tzinfo=UTC))


def alerts(db, figure="balance"):
    return db.column("select args -> %s from weir.jobs order by job_id", figure)


def sweep(db):
    db.run("call weir.sweep()")


def watched(db, balance=100, below=50):
    db.call("add_credits", "u", balance)
    db.call("watch_credits", "u", below, "low")


def test_one_job_for_each_fall(db):
    watched(db)
    for change in (-50, -1, -9, 9, -1, 2, -30):
        db.call("modify_credits", "u", change)
        db.call("watch_credits", "u", 50, "low")
    assert alerts(db) == [49, 20]
    assert db.rows("select job, is_below from weir.credit_watches") == [("low", True)]
    assert db.value("select args from weir.jobs order by job_id limit 1") == {
        "owner": "u",
        "bucket": "default",
        "below": 50,
        "balance": 49,
        "at": "2040-03-01T12:00:00.000000+00:00",
    }


@pytest.mark.parametrize(
    "fall",
    [
        lambda db: db.call("set_credits", "u", 10),
        lambda db: db.call("transfer_credits", "u", "v", 90),
        lambda db: db.call("revoke_grant", "u", 1, 90),
        lambda db: db.call("capture_hold", "u", db.call("hold_credits", "u", 90).hold_id),
        lambda db: db.call("modify_credits_batch", Jsonb([{"owner": "u", "amount": -90}])),
    ],
)
def test_any_write_may_be_the_cause(db, fall):
    watched(db)
    fall(db)
    assert alerts(db) == [10]


def test_no_job_if_it_was_below_already_or_the_watch_is_gone(db):
    watched(db, balance=10)
    db.call("deduct_credits", "u", 1)
    db.call("add_credits", "u", 100)
    assert [db.call("unwatch_credits", "u", 50, "low") for _ in range(2)] == [True, False]
    db.call("deduct_credits", "u", 100)
    assert alerts(db) == []


def test_an_undone_batch_leaves_no_job_and_the_watch_ready(db):
    watched(db)
    changes = Jsonb([{"owner": "u", "amount": -60}] * 2)
    db.call_rows("try_modify_credits_batch", changes, atomic=True)
    assert alerts(db) == []
    db.call("deduct_credits", "u", 70)
    assert alerts(db) == [30]


def test_the_sweep_reports_a_dormant_owners_expiry(db, weir_clock):
    db.call("add_credits", "u", 90, expires_at="2040-03-02Z")
    watched(db, balance=10)
    weir_clock.advance("1 day")
    sweep(db)
    assert alerts(db) == [10]


def test_a_fall_is_reported_though_a_renewal_has_since_made_it_good(db, weir_clock):
    db.call("set_allowance", "u", 60, "1 week")
    db.call("deduct_credits", "u", 60)
    db.call("add_credits", "u", 90, expires_at="2040-03-02Z")
    watched(db, balance=10)
    weir_clock.advance("8 days")
    db.call("deduct_credits", "u", 30)
    assert alerts(db) == [10, 40]


def test_a_renewal_is_no_fall_and_costs_the_sweep_nothing(db, weir_clock):
    db.call("set_allowance", "u", 100, "1 day")
    db.call("watch_credits", "u", 50, "low")
    for amount in (10, 10, 60, 70):
        db.call("deduct_credits", "u", amount)
        weir_clock.advance("1 day")
        assert not db.call("sweep_step")
    assert alerts(db) == [40, 30]
    assert db.value("select is_below from weir.credit_watches") is False


@pytest.mark.parametrize("on_change", ["keep_usage", "next_period", "reset"])
def test_a_smaller_allowance_is_reported_for_a_dormant_owner(db, weir_clock, on_change):
    db.call("set_allowance", "u", 100, "1 day")
    db.call("watch_credits", "u", 50, "low")
    db.call("set_allowance", "u", 20, "1 day", on_change=on_change)
    assert alerts(db) == ([] if on_change == "next_period" else [20])
    weir_clock.advance("1 day")
    sweep(db)
    assert alerts(db) == [20]
    weir_clock.advance("1 day")
    assert not db.call("sweep_step")


def test_a_refund_readies_the_watch_unless_it_expires_at_once(db, weir_clock):
    db.call("add_credits", "u", 90, expires_at="2040-03-02Z")
    watched(db, balance=10)
    db.call("refund_credits", "u", db.call("deduct_credits", "u", 80).entry_id)
    spent = db.call("deduct_credits", "u", 90)
    weir_clock.advance("1 day")
    db.call("refund_credits", "u", spent.entry_id)
    assert alerts(db) == [20, 10]


@pytest.fixture
def budget(db):
    db.call("add_credits", "u", 1000)
    db.call("set_budget", "u", ["team"], 100, "1 day")
    db.call("watch_budget", "u", ["team"], HALF, "warn", "1 day")


def spend(db, amount, spender=("team", "key")):
    return db.call("deduct_credits", "u", amount, spender=list(spender))


def test_a_budget_is_reported_once_in_each_period(db, budget, weir_clock):
    spend(db, 90, ["other"]), spend(db, 49), spend(db, 1), spend(db, 20)
    assert db.value("select is_reached from weir.budget_watches") is True
    weir_clock.advance("1 day")
    assert db.value("select is_reached from weir.budget_watches") is False
    spend(db, 60), spend(db, 1)
    assert alerts(db, "used") == [50, 60]


def test_a_refund_or_a_new_max_moves_a_budget_across_its_share(db, budget):
    db.call("refund_credits", "u", spend(db, 55).entry_id)
    spend(db, 60)
    for new_max in (100, 200, 110):
        db.call("set_budget", "u", ["team"], new_max, "1 day")
    assert list(zip(alerts(db, "used"), alerts(db, "max"), strict=True)) == [
        (55, 100),
        (60, 100),
        (60, 110),
    ]


def test_a_budgets_watches_go_one_by_one_or_with_it(db, budget):
    db.call("watch_budget", "u", ["team"], 1, "warn", "1 day")
    assert db.call("unwatch_budget", "u", ["team"], HALF, "warn", "1 day")
    assert not db.call("unwatch_budget", "u", ["team"], HALF, "warn", "1 day")
    spend(db, 60), spend(db, 40)
    assert alerts(db, "used") == [100]
    db.call("remove_budget", "u", ["team"], "1 day")
    db.call("set_budget", "u", ["team"], 100, "1 day")
    assert db.rows("select from weir.budget_watches") == []


def test_bad_input_is_named(db, budget):
    for share in (0, 80, Decimal("NaN")):
        with raises("22023", "invalid_share"):
            db.call("watch_budget", "u", ["team"], share, "warn", "1 day")
    with raises("22023", "unknown_budget"):
        db.call("watch_budget", "u", ["team"], HALF, "warn", "1 week")
    with raises("22023", "name_empty"):
        db.call("watch_credits", "u", 5, "")
    with raises("22023", "missing_argument"):
        db.call("watch_credits", "u", None, "low")


@every_isolation
def test_racing_deductions_enqueue_one_job_for_each_watch(db, budget, weir_dsn, isolation):
    db.call("watch_credits", "u", 975, "low")
    race(weir_dsn, 10, lambda racer, _: spend(racer, 10), isolation)
    assert (alerts(db), alerts(db, "used")) == ([970, None], [None, 50])


@every_isolation
def test_a_deduction_that_waits_for_a_new_watch_is_seen_by_it(db, budget, weir_dsn, isolation):
    collide(
        weir_dsn,
        lambda first: first.call("watch_budget", "u", ["team"], Decimal("0.1"), "warn", "1 day"),
        lambda second: spend(second, 10),
        isolation,
    )
    collide(
        weir_dsn,
        lambda first: first.call("watch_credits", "u", 990, "low"),
        lambda second: spend(second, 10),
        isolation,
    )
    assert (alerts(db, "used"), alerts(db)) == ([10, None], [None, 980])


def test_a_watch_repeats_while_the_balance_stays_below(db, on):
    def jobs_after(time):
        on(time)
        db.run("call weir.sweep()")
        return db.value("select count(*) from weir.jobs where job = 'again'")

    db.call("add_credits", "r", 100)
    db.call("watch_credits", "r", 50, "again", repeat_every="1 hour")
    db.call("deduct_credits", "r", 90), db.call("add_credits", "r", 10)
    assert [jobs_after(time) for time in ("01-01 00:59", "01-01 01:00", "01-05")] == [1, 2, 3]
    db.call("add_credits", "r", 100)
    assert jobs_after("01-09") == 3


def test_an_allowance_is_watched_by_its_share_once_in_each_period(db, on):
    def used_at_jobs():
        return db.column("select args -> 'used' from weir.jobs where job = 'warn' order by job_id")

    db.call("set_allowance", "r", 100), db.call("watch_allowance", "r", "0.8", "warn")
    for amount in (79, 1, 5):
        db.call("deduct_credits", "r", amount)
    db.call("set_allowance", "r", 200), db.call("deduct_credits", "r", 75)
    on("02-01")
    db.call("deduct_credits", "r", 161)
    assert used_at_jobs() == [80, 160, 161]
