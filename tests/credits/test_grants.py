from datetime import timedelta

import pytest

from tests.support import MICROSECOND, raises

DAY = timedelta(days=1)


@pytest.fixture
def grant(db, weir_clock):
    def add(amount, days=None):
        expires_at = days and weir_clock.now() + days * DAY
        return db.call("add_credits", "u", amount, expires_at=expires_at).entry_id

    return add


def remaining(db):
    return db.column("select remaining from weir.credit_grants order by entry_id")


def expiries(db):
    return db.column(
        "select amount from weir.credit_entries where kind = 'expiry' order by entry_id"
    )


def test_what_is_left_leaves_at_its_instant_and_is_recorded_later(db, grant, weir_clock):
    grant(100, days=1), grant(100)
    db.call("deduct_credits", "u", 60)
    weir_clock.advance(DAY - MICROSECOND)
    assert db.call("credit_balance", "u") == 140
    instant = weir_clock.advance(MICROSECOND)
    assert (db.call("credit_balance", "u"), remaining(db), expiries(db)) == (100, [0, 100], [-40])

    weir_clock.advance(DAY)
    db.call("add_credits", "u", 1, bucket="other")
    assert expiries(db) == [-40]
    assert db.call("credit_balance", "u", as_of=instant - MICROSECOND) == 140
    assert db.call("credit_balance", "u", as_of=instant) == 100


def test_spending_takes_what_expires_soonest(db, grant):
    grant(10), grant(10, days=9), grant(10, days=2), grant(10)
    db.call("deduct_credits", "u", 15)
    assert remaining(db) == [10, 5, 0, 10]
    db.call("deduct_credits", "u", 12)
    assert remaining(db) == [3, 0, 0, 10]


def test_a_grant_first_repays_debt_so_expiry_never_overdraws(db, grant, weir_clock):
    db.call("deduct_credits", "u", 30, allow_overdraft=True)
    grant(100, days=1)
    assert remaining(db) == [70]
    weir_clock.advance(DAY)
    assert db.call("credit_balance", "u") == 0


@pytest.mark.parametrize("ending", ["capture", "lapse"])
def test_held_credit_outlives_its_grant_until_the_hold_ends(db, grant, weir_clock, ending):
    grant(100, days=1)
    hold = db.call("hold_credits", "u", 30, "2 days").hold_id
    weir_clock.advance(DAY)
    assert (db.call("credit_balance", "u"), db.call("credit_available", "u")) == (30, 0)
    if ending == "capture":
        assert db.call("capture_hold", "u", hold, 20).balance == 0
        assert expiries(db) == [-70, -10]
    else:
        weir_clock.advance(DAY)
        assert not db.call("try_capture_hold", "u", hold, 20).ok
        assert expiries(db) == [-70, -30]


def test_a_grant_cannot_be_made_in_the_past_but_its_repeat_is_a_replay(db, weir_clock):
    arguments = {"expires_at": weir_clock.now() + DAY, "idempotency_key": "k"}
    db.call("add_credits", "u", 5, **arguments)
    weir_clock.advance(DAY)
    assert db.call("add_credits", "u", 5, **arguments).replayed
    with raises("22023", "already_passed"):
        db.call("add_credits", "u", 5, expires_at=weir_clock.now())


def test_revoking_leaves_the_other_additions_alone(db, grant):
    first, _, monthly = grant(100), grant(100), grant(50, days=30)
    db.call("deduct_credits", "u", 20)
    assert db.call("revoke_grant", "u", first, 40).balance == 190
    assert remaining(db) == [60, 100, 30]
    with raises("22023", "revocation_too_large"):
        db.call("revoke_grant", "u", monthly, 31)
    assert db.call("revoke_grant", "u", monthly).requested == -30
    assert db.call("revoke_grant", "u", monthly).entry_id is None
    assert remaining(db) == [60, 100, 0]


def test_refunded_credit_keeps_its_first_expiry(db, grant, weir_clock):
    grant(50, days=1), grant(50)
    spent = db.call("deduct_credits", "u", 80).entry_id
    db.call("refund_credits", "u", spent, 40)
    assert remaining(db) == [10, 50]
    weir_clock.advance(DAY)
    assert db.call("refund_credits", "u", spent).balance == 50
    assert expiries(db) == [-10, -40]
    with raises("22023", "refund_too_large"):
        db.call("refund_credits", "u", spent, 1)


def test_only_a_deduction_is_refunded_and_only_an_addition_revoked(db, grant):
    added = grant(50)
    sent = db.call("transfer_credits", "u", "v", 10).entry_id
    for entry in (added, sent):
        with raises("22023", "not_a_deduction"):
            db.call("refund_credits", "u", entry)
    with raises("22023", "not_an_addition"):
        db.call("revoke_grant", "u", sent)
    with raises("22023", "unknown_entry"):
        db.call("refund_credits", "u", 999)


def test_only_credit_that_does_not_expire_is_transferred(db, grant):
    grant(100, days=1), grant(30)
    refused = db.call("try_transfer_credits", "u", "v", 31, allow_overdraft=True)
    assert (refused.ok, refused.available) == (False, 30)
    moved = db.call("transfer_credits", "u", "v", 30)
    assert db.row(
        "select entry_id, refers_to, other_owner from weir.credit_entries where owner = 'v'"
    ) == (moved.to_entry_id, moved.entry_id, "u")
    assert db.column("select remaining from weir.credit_grants order by owner, entry_id") == [
        100,
        0,
        30,
    ]
    with raises("22023", "same_owner"):
        db.call("transfer_credits", "u", "u", 1)


def test_spending_goes_by_priority_and_credit_with_no_terms_is_last_of_fifty(db, grant):
    for terms in [{"priority": 90}, {}, {"category": "paid"}, {"priority": 0}]:
        db.call("add_credits", "u", 10, **terms)
    grant(10, days=1)
    left = []
    for _ in range(4):
        db.call("deduct_credits", "u", 11)
        left.append(remaining(db))
    assert left == [[10, 10, 10, 0, 9], [10, 10, 8, 0, 0], [10, 7, 0, 0, 0], [6, 0, 0, 0, 0]]


def test_a_transfer_takes_lasting_grants_and_leaves_those_that_expire(db, grant):
    grant(10, days=1), db.call("add_credits", "u", 10, category="paid")
    assert [db.call("try_transfer_credits", "u", "v", n).ok for n in (11, 10)] == [False, True]
    assert db.column("select remaining from weir.list_grants('u') order by entry_id") == [10, 0]


def test_an_addition_starts_later_repays_debt_and_can_be_revoked_by_its_first_id(db, weir_clock):
    now = weir_clock.now()
    terms = {"starts_at": now + DAY, "expires_at": now + 3 * DAY, "idempotency_key": "k"}
    added = db.call("add_credits", "u", 100, **terms)
    db.call("deduct_credits", "u", 30, allow_overdraft=True)
    assert (added.balance, db.call("revoke_grant", "u", added.entry_id, 10).balance) == (0, -30)
    days = [db.call("credit_balance", "u", as_of=now + n * DAY) for n in range(4)]
    assert days == [-30, 60, 60, 0]
    weir_clock.advance(DAY)
    assert db.call("revoke_grant", "u", added.entry_id).requested == -60


@pytest.mark.parametrize("days", [None, 1])
def test_a_chargeback_reverses_the_whole_payment_once(db, grant, days):
    grant(100, days=days)
    db.call("deduct_credits", "u", 70)
    grant(20, days=5)
    assert db.call("revoke_grant", "u", 1, into_debt=True).balance == -50
    assert db.call("revoke_grant", "u", 1, into_debt=True).requested == 0
    assert remaining(db) == [0, 0]


@pytest.mark.parametrize(
    "bad",
    [
        {"priority": 101},
        {"category": "overage"},
        {"starts_at": "2999-01-02Z", "expires_at": "2999-01-01Z"},
    ],
)
def test_bad_terms_add_nothing(db, bad):
    with raises("22023"):
        db.call("add_credits", "u", 1, **bad)
    assert remaining(db) == []
