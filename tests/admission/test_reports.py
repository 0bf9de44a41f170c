"""Usage that is in the database is billed, whatever becomes of the process that served it."""

import random
from datetime import timedelta
from decimal import Decimal

import pytest

from tests.admission.requests import request
from tests.support import Db, collide, every_isolation, race, raises


@pytest.fixture(autouse=True)
def funded(db, weir_clock):
    db.call("add_credits", "org", 1000)
    yield
    assert db.call_rows("verify_credits") == []


@pytest.fixture
def rival(connect):
    """A connection whose transaction has the owner, the rate and the lease key locked."""
    other = connect()

    def lock():
        other.run("begin")
        other.call("admit", request(1))
        return other

    yield lock
    other.close()


def spent(db):
    return 1000 - db.call("credit_balance", "org")


def unpaid(db):
    return db.value("select coalesce(sum(amount), 0) from weir.unpaid_usage")


def sweep(db):
    db.run("call weir.sweep()")


def next_write(db):
    db.call("try_deduct_credits", "org", 10**6)


@pytest.mark.parametrize("reserved", [0, 100])
@pytest.mark.parametrize("finisher", [sweep, next_write])
def test_a_lapsed_ticket_pays_its_last_report_once(db, weir_clock, finisher, reserved):
    ticket = db.call("admit", request(reserved, spender=["key"]), description="chat").ticket
    for used in (10, 30):
        assert db.call("report_usage", ticket, used).pending
    reported_at = weir_clock.now()
    finisher(db)
    assert spent(db) == 0
    weir_clock.advance("15 minutes")
    for _ in range(2):
        finisher(db)
        assert spent(db) == 30
    entry = "select description, spender, occurred_at from weir.credit_entries where amount < 0"
    assert db.row(entry) == ("chat", ["key"], reported_at)
    shown = db.row("select * from weir.tickets")
    assert shown[1:-1] == ("org", "default", ["key"], shown.hold_id, reserved, 30, "lapsed")
    assert ticket[32:] not in db.value("select t::text from weir.tickets t").replace("-", "")


@pytest.mark.parametrize("finisher", ["sweep", "write", "settlement"])
@pytest.mark.parametrize(("source", "left"), [("grant", 0), ("allowance", 100)])
def test_reserved_credit_pays_for_a_report_though_its_date_has_passed(
    db, weir_clock, finisher, source, left
):
    if source == "grant":
        db.call("add_credits", "u", 100, expires_at=weir_clock.now() + timedelta(days=1))
    else:
        db.call("set_allowance", "u", 100, "1 day")
    weir_clock.advance("23 hours 50 minutes")
    asked = {"credits": {"owner": "u", "amount": 50}}
    tickets = [db.call("admit", asked, ttl).ticket for ttl in ("20 minutes", "15 minutes")]
    for ticket in tickets:
        db.call("report_usage", ticket, 30)
    weir_clock.advance("1 hour")
    before = db.call("credit_balance", "u", as_of=weir_clock.now() - timedelta(minutes=1))
    if finisher == "sweep":
        sweep(db)
    elif finisher == "write":
        db.call("try_deduct_credits", "u", 999)
    else:
        assert db.call("settle_admission", tickets[0]).ok
    assert db.value("select sum(captured) from weir.credit_holds") == 60
    assert (db.call("credit_balance", "u"), before, unpaid(db)) == (left, left, 0)


@pytest.mark.one_server
def test_the_sweep_reads_committed_whatever_the_default(weir_dsn):
    with Db.open(weir_dsn, "serializable") as sweeper:
        sweeper.run("""create or replace function weir.sweep_step() returns boolean language sql
                       return set_config('test.level', current_setting('transaction_isolation'),
                                         false) is null""")
        sweep(sweeper)
        assert sweeper.value("show test.level") == "read committed"


def test_reported_credit_cannot_be_spent_on_something_else(db, weir_clock):
    db.call("report_usage", db.call("admit", request(1000)).ticket, 900)
    weir_clock.advance("15 minutes")
    assert not db.call("try_deduct_credits", "org", 101).ok
    assert (spent(db), unpaid(db)) == (900, 0)


def test_a_ticket_that_was_extended_is_not_charged_early(db, weir_clock):
    ticket = db.call("admit", request()).ticket
    db.call("report_usage", ticket, 30, {"tpm": 30})
    db.call("extend_admission", ticket, "1 hour")
    for wait, charged in [("59 minutes", 0), ("1 minute", 30)]:
        weir_clock.advance(wait)
        sweep(db)
        assert spent(db) == charged


def test_the_sweep_corrects_a_lapsed_tickets_rates_once(db, weir_clock, taken):
    ticket = db.call("admit", request(), "10 seconds").ticket
    db.call("report_usage", ticket, costs={"tpm": 30})
    weir_clock.advance("10 seconds")
    sweep(db)
    assert taken() == (1000, {"rpm": 1, "tpm": 30}, {})
    db.call("settle_admission", ticket, 0, {"tpm": 35})
    assert taken()[1]["tpm"] == 35


@pytest.mark.parametrize("used", [0, 20, 30, 45, None])
def test_a_late_settlement_is_charged_or_given_back_the_difference(db, weir_clock, used):
    ticket = db.call("admit", request()).ticket
    weir_clock.advance("15 minutes")
    for reported in (10, 30):
        db.call("report_usage", ticket, reported)
        sweep(db)
    settled = db.call("settle_admission", ticket, used)
    assert settled.charged == spent(db) == (30 if used is None else used)
    assert db.call("settle_admission", ticket, used) == settled._replace(replayed=True)


def test_what_a_settlement_leaves_out_is_the_last_report(db, taken):
    ticket = db.call("admit", request()).ticket
    db.call("report_usage", ticket, 7, {"tpm": 8}, "so far", {"a": 1})
    db.call("report_usage", ticket, costs={"rpm": 2})
    assert db.call("settle_admission", ticket).charged == 7
    assert taken() == (993, {"rpm": 2, "tpm": 8}, {})
    assert db.row("select description, metadata from weir.credit_entries where amount < 0") == (
        "so far",
        {"a": 1},
    )


def test_a_report_waits_for_no_owner_rate_or_lease(db, rival):
    ticket = db.call("admit", request()).ticket
    hold = db.call("hold_credits", "org", 5).hold_id
    db.call("claim_hold", "org", hold, "me")
    other = rival()
    db.run("set lock_timeout = '1ms'")
    assert db.call("report_usage", ticket, 5, {"tpm": 5}).pending
    assert db.call("report_usage", ticket, 6, {"tpm": 6}, final=True).pending
    assert db.call_rows("report_hold", "org", hold, "me", 3, final=True) == []
    other.run("rollback")
    next_write(db)
    assert spent(db) == 9


@pytest.mark.parametrize("finisher", [sweep, next_write, None])
def test_the_database_finishes_a_settlement_that_met_a_lock(db, rival, taken, weir_clock, finisher):
    ticket = db.call("admit", request()).ticket
    other = rival()
    settled = db.call("settle_admission", ticket, 40, {"tpm": 40})
    assert (settled.pending, settled.charged, taken()[2]) == (True, 0, {})
    with raises("22023", "ticket_settled"):
        db.call("settle_admission", ticket, 41)
    other.run("rollback")
    if finisher:
        finisher(db)
        assert spent(db) == 40
        weir_clock.advance("1 second")
        sweep(db)
        assert taken()[1]["tpm"] == 40
    settled = db.call("settle_admission", ticket, 40)
    assert (settled.pending, settled.charged, settled.balance) == (False, 40, 960)
    assert taken() == (960, {"rpm": 1, "tpm": 40}, {})


def test_after_a_settlement_only_a_higher_final_report_counts(db, weir_clock):
    ticket = db.call("admit", request()).ticket
    db.call("settle_admission", ticket, 10)
    assert db.call("report_usage", ticket, 50).charged == 10
    assert db.call("report_usage", ticket, 5, final=True).charged == 10
    for _ in range(2):
        assert db.call("report_usage", ticket, 25, final=True).charged == 25
    weir_clock.advance("1 hour")
    sweep(db)
    assert spent(db) == 25


def test_a_hold_that_is_settled_by_its_id_drops_its_report(db, weir_clock):
    hold = db.call("hold_credits", "org", 50).hold_id
    db.call_rows("report_hold", "org", hold, "me", 9)  # Not claimed yet, so it is not stored.
    assert db.value("select count(*) from weir.gauges where name = 'reported_usage'") == 0
    db.call("claim_hold", "org", hold, "me")
    db.call_rows("report_hold", "org", hold, "me", 9)
    db.call("release_hold", "org", hold)
    weir_clock.advance("1 hour")
    sweep(db)
    assert (spent(db), db.value("select count(*) from weir_private.usage_reports")) == (0, 0)


def test_a_lapsed_hold_pays_its_report_and_can_still_be_finished(db, weir_clock):
    hold = db.call("hold_credits", "org", 50).hold_id
    db.call("claim_hold", "org", hold, "me")
    db.call_rows("report_hold", "org", hold, "me", 9)
    weir_clock.advance("1 hour")
    sweep(db)
    assert spent(db) == 9
    assert [db.call("finish_hold", "org", hold, "me", 4).replayed for _ in "12"] == [False, True]
    assert spent(db) == 4


def test_unpaid_usage_is_kept_until_it_is_collected_and_can_be_redacted(db, weir_clock):
    db.call("set_budget", "org", ["key"], 10, "1 day")
    ticket = db.call("admit", request(10, spender=["key"]), metadata={"model": "x"}).ticket
    assert db.call("settle_admission", ticket, 500).unpaid == 490
    weir_clock.advance("3 days")
    sweep(db)
    kept = "select amount, spender, metadata from weir.unpaid_usage"
    assert db.row(kept) == (490, ["key"], {"model": "x"})
    assert db.value("select value from weir.gauges where name = 'unpaid_usage'") == 490
    assert db.call("collect_unpaid", "org") == (10, 480, 980)
    db.call("redact_credits", "org")
    assert db.row(kept) == (480, ["key"], None)


def test_a_correction_comes_off_the_unpaid_part_first(db, weir_clock):
    ticket = db.call("admit", request()).ticket
    db.call("report_usage", ticket, 1500)
    weir_clock.advance("1 hour")
    sweep(db)
    assert (spent(db), unpaid(db)) == (1000, 500)
    assert db.call("settle_admission", ticket, 1200)[2:4] == (1000, 200)
    assert (spent(db), unpaid(db)) == (1000, 200)


def test_a_report_too_large_for_the_ledger_blocks_no_later_write(db, weir_clock):
    db.call("configure_credits", allow_overdraft=True)
    for _ in range(2):
        db.call("report_usage", db.call("admit", request(0)).ticket, 2**63 - 1)
    weir_clock.advance("1 hour")
    assert db.call("add_credits", "org", 1).ok
    assert spent(db) + 1 + unpaid(db) == 2 * (2**63 - 1)


def test_usage_is_rounded_up_once_and_not_in_each_report(db, weir_clock):
    ticket = db.call("admit", request()).ticket
    weir_clock.advance("1 hour")
    for used in ("0.1", "0.2", "1.3"):
        db.call("report_usage", ticket, Decimal(used))
        sweep(db)
    assert db.call("settle_admission", ticket, Decimal("1.5")).charged == spent(db) == 2


def test_work_without_a_ticket_is_billed_once_and_never_past_the_guard(db, weir_clock):
    asked, earlier = {"credits": {"owner": "org"}}, weir_clock.now() - timedelta(minutes=5)
    for used, charged in [(10, 10), (10, 10), (4, 10), (1200, 1000)]:
        assert db.call("settle_unadmitted", asked, used, "k", earlier).charged == charged
    assert (spent(db), unpaid(db)) == (1000, 200)
    assert set(db.column("select occurred_at from weir.credit_entries")) == {None, earlier}


def test_a_request_without_an_amount_is_refused_to_an_owner_who_has_nothing(db):
    assert db.call("try_admit", {"credits": {"owner": "org"}}).ok
    assert not db.call("try_admit", {"credits": {"owner": "nobody"}}).ok
    assert db.call("try_admit", {"credits": {"owner": "nobody", "amount": 0}}).ok


@pytest.mark.parametrize(("used", "is_freed"), [(None, False), (0, True), (1, False)])
def test_only_a_ticket_that_charged_nothing_can_free_its_key(db, used, is_freed):
    first = db.call("admit", request(), idempotency_key="k").ticket
    if used is not None:
        db.call("settle_admission", first, used)
    assert db.call("free_idempotency_key", first) == is_freed
    again = db.call("admit", request(), idempotency_key="k")
    assert (again.ticket != first, not again.replayed) == (is_freed, is_freed)
    assert db.call("report_usage", first, 5, final=True).charged == spent(db) == 5


@every_isolation
def test_a_lapsed_report_and_its_settlement_are_not_both_charged(
    db, weir_dsn, weir_clock, isolation
):
    ticket = db.call("admit", request()).ticket
    db.call("report_usage", ticket, 30)
    weir_clock.advance("1 hour")
    collide(weir_dsn, next_write, lambda db: db.call("settle_admission", ticket, 45), isolation)
    sweep(db)
    assert spent(db) == 45


@every_isolation
def test_unpaid_usage_is_collected_once(db, weir_dsn, isolation):
    db.call("settle_admission", db.call("admit", request()).ticket, 1300)
    db.call("add_credits", "org", 1000)
    both = collide(
        weir_dsn, *[lambda db: db.call("collect_unpaid", "org").collected] * 2, isolation
    )
    assert both == (300, 0)


@every_isolation
def test_reports_sweeps_and_settlements_race_to_the_right_sum(db, weir_dsn, weir_clock, isolation):
    tickets = [db.call("admit", request(5, slots=9)).ticket for _ in range(4)]
    weir_clock.advance("1 hour")

    def work(db, index):
        if index >= len(tickets):
            return [db.call("sweep_step") if index % 2 else next_write(db) for _ in range(15)]
        for used in range(1, 10):
            db.call("report_usage", tickets[index], used * 50)
        return db.call("settle_admission", tickets[index], 300)

    race(weir_dsn, 6, work, isolation)
    sweep(db)
    assert spent(db) + unpaid(db) == 1200


@pytest.mark.parametrize("seed", range(3))
def test_all_that_is_reported_ends_as_charged_or_unpaid(db, weir_clock, seed):
    dice, used, is_settled, added = random.Random(seed), {}, set(), 0
    db.call("set_budget", "org", ["key"], 200, "1 hour")
    for _ in range(150):
        ticket, amount = dice.choice([*list(used)[-5:], None]), dice.randrange(150)
        step = dice.choice(["report", "report", "final", "settle", "add", "collect", "wait"])
        if ticket is None:
            asked = {"credits": {"owner": "org", "amount": amount % 3 * 9, "spender": ["key"]}}
            if admitted := db.call("try_admit", asked).ticket:
                used[admitted] = 0
        elif step == "add":
            added += db.call("add_credits", "org", 50).requested
        elif step == "collect":
            db.call("collect_unpaid", "org")
        elif step == "wait":
            weir_clock.advance("9 minutes")
        elif ticket in is_settled:
            db.call("report_usage", ticket, amount, final=step == "final")
            used[ticket] = max(used[ticket], amount * (step == "final"))
        else:
            function = "settle_admission" if step == "settle" else "report_usage"
            db.call(function, ticket, amount, **({"final": True} if step == "final" else {}))
            used[ticket] = amount
            is_settled |= set() if step == "report" else {ticket}
        assert db.call("credit_balance", "org") >= 0
    weir_clock.advance("1 hour")
    sweep(db)
    assert spent(db) + added + unpaid(db) == sum(used.values()) > 0


@pytest.mark.parametrize("key", [None, "k"])
def test_an_admission_is_abandoned_by_its_own_holder_once(db, key):
    assert not db.call("abandon_admission", request(10), "me", key)
    db.call("admit", request(10), holder="me", idempotency_key=key)
    assert not db.call("abandon_admission", request(10), "you", key)
    assert [db.call("abandon_admission", request(10), "me", key) for _ in "12"] == [True, False]
    assert db.call("credit_available", "org") == 1000
    assert db.rows("select from weir.leases") == db.rows("select from weir.rate_limits") == []


def test_work_that_has_reported_is_not_abandoned(db):
    db.call("report_usage", db.call("admit", request(10), holder="me").ticket, 3)
    assert not db.call("abandon_admission", request(10), "me")


def test_abandoning_frees_the_slot_while_the_owner_is_locked(db, connect):
    db.call("admit", request(10), holder="me")
    with (other := connect()).transaction():
        other.call("add_credits", "org", 1)
        assert db.call("abandon_admission", request(10), "me")
        assert db.rows("select from weir.leases") == []
    sweep(db)
    assert db.call("credit_available", "org") == 1001


def test_a_holder_without_a_key_gets_a_new_ticket_each_time(db):
    tickets = [db.call("admit", request(10), holder="me").ticket for _ in "12"]
    assert [db.call("settle_admission", ticket).charged for ticket in tickets] == [10, 10]
