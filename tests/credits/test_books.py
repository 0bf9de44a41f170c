"""What was true of a past instant stays true, and the roll-forward adds up."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

from tests.support import MICROSECOND, Db, every_isolation, raises, wait_until, waiters_for

pytestmark = pytest.mark.usefixtures("on")
JANUARY = "2021-01-01Z", "2021-02-01Z"


def export(db, owner="u"):
    return db.rows("select * from weir.credit_entries where owner = %s order by entry_id", owner)


def movements(db, since, until, **options):
    rows = db.call_rows("credit_movements", since, until, **options)
    assert sum(row.amount for row in rows[:-1]) == rows[-1].amount
    return {(row.movement, row.source): row.amount for row in rows if row.amount}


def usage(db, **options):
    rows = db.call_rows("credit_usage", "u", "2020-01-01Z", every="1 month", **options)
    return {row.period_start.month: row.amount for row in rows}


def close(db, until):
    db.run(f"call weir.close_books('{until}')")


def test_an_idle_owners_entries_are_shown_as_they_will_be_stored(db, on):
    db.call("set_allowance", "u", 100, rollover_max=150)
    db.call("set_allowance", "u", 7, "20 days", bucket="other", rollover_max=10)
    db.call("add_credits", "u", 9, "later", starts_at="2021-02-15Z", expires_at="2021-03-15Z")
    db.call("deduct_credits", "u", 10)
    on("05-02")

    def shown():
        grants = db.rows("select * from weir.credit_grants order by entry_id")
        return export(db), db.call_rows("credit_statement", "u"), grants

    before = entries, statement, grants = shown()
    assert statement[-1].balance == db.call("credit_balance", "u") == 250
    assert [line.amount for line in statement] == [100, -10, -90, 190, 9, -190, 250, -9]
    assert all(grant.remaining <= grant.amount for grant in grants)
    assert sum(grant.remaining for grant in grants) == sum(entry.amount for entry in entries)
    for newest_first in (False, True):
        lines = statement[::-1] if newest_first else statement
        for place, line in enumerate(lines):
            page = db.call_rows("credit_statement", "u", "default", line.entry_id, 2, newest_first)
            assert page == lines[place + 1 : place + 3]

    db.call("set_minimum_balance", "u", 0)
    assert not db.call("try_deduct_credits", "u", 999).ok
    assert db.value("select count(*) from weir_private.credit_entries") == len(entries)
    assert shown() == before


def test_lowering_the_terms_after_a_hold_has_lapsed_is_not_backdated(db, on):
    db.call("set_allowance", "u", 1000)
    db.call("hold_credits", "u", 1, "1 minute")
    day_10, day_20 = on("01-10"), on("01-20")
    db.call("set_allowance", "u", 100)
    assert (db.call("credit_balance", "u", as_of=day_10), export(db)[-1].created_at) == (
        1000,
        day_20,
    )


def test_a_lapsed_hold_is_paid_by_the_credit_that_it_kept_and_no_past_balance_changes(db, on):
    db.call("add_credits", "u", 50, expires_at="2021-01-02Z")
    db.call("add_credits", "u", 100)
    hold = db.call("hold_credits", "u", 50, "2 days").hold_id
    db.call("claim_hold", "u", hold, "me")
    db.call_rows("report_hold", "u", hold, "me", 70)
    past, _ = on("01-04"), on("01-05")
    db.run("call weir.sweep()")
    assert (db.call("credit_balance", "u", as_of=past), db.call("credit_balance", "u")) == (100, 80)


def test_the_roll_forward_has_every_kind_of_movement(db, on):
    db.call("set_allowance", "u", 100, rollover_max=30)
    paid = db.call("add_credits", "u", 50, category="paid").entry_id
    db.call("add_credits", "u", 20, category="promotional", priority=0)
    db.call("refund_credits", "u", db.call("deduct_credits", "u", 45).entry_id, 5)
    db.call("revoke_grant", "u", paid, 4)
    db.call("transfer_credits", "u", "v", 6)
    db.call("set_credits", "v", 7)
    db.call("add_credits", "v", 3, bucket="other")
    on("03-01")
    assert movements(db, JANUARY[0], "2021-02-02Z", owner="u") == {
        ("added", "paid"): 50,
        ("added", "promotional"): 20,
        ("allowances", None): 200,
        ("spent", "promotional"): -20,
        ("spent", "allowance"): -25,
        ("refunded", None): 5,
        ("revoked", None): -4,
        ("transferred", None): -6,
        ("expired", None): -50,
        ("closing", None): 170,
    }
    everyone = movements(db, *JANUARY)
    assert (everyone["adjusted", None], ("transferred", None) in everyone) == (1, False)
    assert movements(db, JANUARY[1], "2999-01-01Z")["opening", None] == everyone["closing", None]


def test_a_refund_or_late_usage_for_closed_books_goes_to_the_first_open_period(db, on):
    db.call("add_credits", "u", 100)
    entry = db.call("deduct_credits", "u", 30, metadata={"model": "m"}).entry_id
    on("03-05")
    db.call("refund_credits", "u", entry, 1)
    db.call("record_usage", "u", 4, "2021-01-20Z")
    assert usage(db) == {1: 33}
    close(db, JANUARY[1])
    january = movements(db, *JANUARY)

    db.call("refund_credits", "u", entry, 10)
    late = db.call("record_usage", "u", 7, "2021-01-20Z", metadata={"model": "m"}).entry_id
    db.call("refund_credits", "u", late, 2)
    assert (usage(db), movements(db, *JANUARY)) == ({1: 33, 2: -5}, january)
    by_model = db.call("credit_usage", "u", JANUARY[1], by="model")
    assert (by_model.value, by_model.amount, by_model.entries) == ("m", -5, 1)


def test_closing_stores_what_is_due_and_cannot_go_back_or_ahead(db, on):
    for owner in range(45):
        db.call("add_credits", str(owner), 1, expires_at="2021-01-15Z")
    now = on("02-02")
    for _ in range(2):
        close(db, JANUARY[1])
    assert db.value("select sum(amount) from weir_private.credit_entries") == 0
    assert db.column("select finished_at from weir.closings") == [now]
    with raises("22023", "books_closed"):
        close(db, "2021-01-31Z")
    with raises("22023", "invalid_instant"):
        close(db, now + MICROSECOND)


@pytest.mark.parametrize("owner", ["u", "new"])
def test_closing_waits_for_a_write_from_before_and_holds_up_no_other(db, weir_dsn, topology, owner):
    if topology != "plain" and owner == "new":
        pytest.skip("the coordinator cannot see an owner that a worker has not committed")
    db.call("add_credits", "u", 1), db.call("add_credits", "a", 1)
    with ThreadPoolExecutor(1) as pool, Db.open(weir_dsn) as closer, Db.open(weir_dsn) as slow:
        with slow.transaction():
            slow.call("add_credits", owner, 5)
            closer.run("set lock_timeout = '50ms'")
            with raises("55P03"):
                close(closer, JANUARY[0])
            assert "books" in db.column("select topic from weir.check_health()")
            closer.run("reset lock_timeout")
            closing = pool.submit(close, closer, JANUARY[0])
            sleeping = "select from pg_stat_activity where pid = %s and wait_event = 'PgSleep'"
            wait_until(lambda: waiters_for(db, slow) or db.rows(sleeping, closer.info.backend_pid))
            assert db.call("add_credits", "a", 1).ok and not closing.done()
        closing.result()
    assert movements(db, *JANUARY)["closing", None] == 8


@pytest.mark.one_server("there is no snapshot across nodes")
@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
def test_a_snapshot_from_before_the_closing_cannot_book_into_it(db, weir_dsn, on, isolation):
    on("02-02")
    with Db.open(weir_dsn, isolation) as old, raises("40001"), old.transaction():
        old.run("select")
        close(db, JANUARY[1])
        old.call("record_usage", "new", 1, "2021-01-20Z")


@pytest.mark.parametrize("writes_between", [False, True])
def test_late_usage_is_paid_by_what_its_own_period_left_unused(db, on, writes_between):
    db.call("set_allowance", "u", 100)
    db.call("set_budget", "u", [], 500)
    for month in ("02-10", "03-10", "04-10"):
        on(month)
        if writes_between:
            db.call("add_credits", "u", 1, bucket="other")

    def record(amount, day):
        return db.call("record_usage", "u", amount, f"2021-{day}Z")

    days = [(60, "02-03"), (50, "02-28"), (100, "01-31"), (100, "03-01"), (1, "03-02")]
    assert [record(*each).balance for each in days] == [100, 90, 90, 90, 89]
    assert (usage(db), db.value("select used from weir.credit_budgets")) == (
        {1: 100, 2: 110, 3: 101},
        0,
    )
    assert movements(db, JANUARY[0], "2021-05-01Z")["spent", "expired"] == -300
    revived = db.value("select min(entry_id) from weir.credit_entries where kind = 'deduct'")
    assert db.call("refund_credits", "u", revived).balance == 89


def test_late_usage_gets_nothing_that_rolled_over_or_came_later(db, on):
    db.call("set_allowance", "u", 100, rollover_max=70)
    on("01-20")
    db.call("add_credits", "u", 500, expires_at="2021-01-25Z")
    on("02-10")
    assert db.call("record_usage", "u", 50, "2021-01-10Z").balance == 170 - 20


def test_a_batch_of_usage_is_booked_in_order_or_not_at_all(db):
    def book(*usages):
        return db.call_rows("record_usage_batch", Jsonb(usages))

    once = {"owner": "v", "amount": 2, "idempotency_key": "k"}
    answers = book(once, {"owner": "u", "amount": 1, "occurred_at": "2020-12-01T00:00Z"}, once)
    assert [(a["balance"], a["replayed"]) for (a,) in answers] == [(-2, 0), (-1, 0), (-2, 1)]
    with raises("22023", "invalid_instant") as error:
        book({"owner": "u", "amount": 1}, {"owner": "u", "amount": 1, "occurred_at": "2020-12-01"})
    assert (error.detail["position"], db.call("credit_balance", "u")) == (2, -1)


def test_usage_by_several_keys_with_sums_outlasts_a_redaction_that_keeps_them(db):
    db.call("add_credits", "u", 100)
    for model, tokens in [("a", 5), ("a", 1.5), ("b", "many")]:
        notes = {"model": model, "tokens": tokens, "calls": 1, "email": "ann@example.com"}
        db.call("deduct_credits", "u", 2, metadata=notes, spender=["k"])
    assert db.call("redact_credits", "u", keep=["model", "tokens", "calls"]) == 3
    options = {"by": "{spender,model,email}", "sums": ["tokens", "calls"]}
    assert [row[2:] for row in db.call_rows("credit_usage", "u", JANUARY[0], **options)] == [
        (["k"], "a", 4, 2, {"model": "a", "email": None}, {"tokens": 6.5, "calls": 2}),
        (["k"], "b", 2, 1, {"model": "b", "email": None}, {"tokens": 0, "calls": 1}),
    ]


def test_a_clock_that_was_ahead_blocks_no_rate_and_no_budget(db, on, weir_clock):
    db.call("add_credits", "u", 10_000), db.call("set_budget", "u", [], 100, "1 day")
    on("01-31")
    db.call("deduct_credits", "u", 1)
    db.call("spend_rate_limit", "one", 1, "1 minute"), db.call("spend_rate_limit", "set", 1, "1m")
    on("01-01")

    def hit():
        several = Jsonb([{"key": "set", "max_hits": 1, "per": "1 minute"}])
        alone = db.call("try_spend_rate_limit", "one", 1, "1 minute")
        return alone.ok, db.call("try_spend_rate_limits", several).ok

    assert hit() == (False, False)
    for _ in range(3):
        weir_clock.advance(timedelta(days=1))
        assert [hit(), hit()] == [(True, True), (False, False)]
        assert [db.call("try_deduct_credits", "u", 60).ok for _ in range(2)] == [True, False]
        assert db.value("select used from weir.credit_budgets") == 60
    assert "clock" in db.column("select topic from weir.check_health()")


def test_late_usage_can_be_booked_again_rightly_and_a_chargeback_takes_what_it_spent(db, on):
    paid = db.call("add_credits", "u", 10, expires_at="2021-01-07Z").entry_id
    on("01-08")
    db.call("refund_credits", "u", db.call("record_usage", "u", 10, "2021-01-06Z").entry_id)
    assert db.call("record_usage", "u", 8, "2021-01-06Z").balance == 0
    assert db.call("revoke_grant", "u", paid, into_debt=True).balance == -8
    assert db.call("record_usage", "u", 2, "2021-01-06Z").balance == -10


def test_what_a_reset_at_a_boundary_loses_does_not_pay_for_the_idle_periods_before(db, on):
    db.call("set_allowance", "u", 3, "12 hours")
    on("01-05 12:00")
    db.call("set_allowance", "u", 8, "1 day"), db.call("set_allowance", "u", 0, on_change="reset")
    assert db.call("record_usage", "u", 11, "2021-01-02Z").balance == -8


@every_isolation
def test_late_usage_is_booked_at_every_level(db, weir_dsn, isolation):
    with Db.open(weir_dsn, isolation) as booker:
        for owner in "uvwx":
            assert booker.call("record_usage", owner, 1, "2020-12-01Z").balance == -1
