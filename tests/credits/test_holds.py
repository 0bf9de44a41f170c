import psycopg
import pytest

from tests.support import MICROSECOND, Db, collide, every_isolation, raises


def hold(db, balance, amount):
    db.call("add_credits", "u", balance)
    return db.call("hold_credits", "u", amount, "1 minute")


def test_a_hold_lowers_what_is_available_but_not_the_balance(db):
    held = hold(db, 1000, 250)
    assert (db.call("credit_available", "u"), db.call("credit_balance", "u")) == (750, 1000)
    assert db.call("try_deduct_credits", "u", 800).available == 750
    assert db.call("capture_hold", "u", held.hold_id, 180).balance == 820
    assert db.call("credit_available", "u") == 820


def test_an_excess_that_passes_the_guard_is_captured(db):
    assert db.call("capture_hold", "u", hold(db, 100, 20).hold_id, 35).balance == 65


def test_a_refused_excess_leaves_the_hold_as_it_was(db):
    held = hold(db, 25, 20)
    assert not db.call("try_capture_hold", "u", held.hold_id, 35).ok
    with raises("WR001", "insufficient_credits"):
        db.call("capture_hold", "u", held.hold_id, 35)
    assert db.call("credit_available", "u") == 5
    assert db.call("capture_hold", "u", held.hold_id, 35, True).balance == -10


def test_a_hold_settles_once(db):
    held = hold(db, 100, 20)
    first = db.call("capture_hold", "u", held.hold_id, 15)
    assert db.call("capture_hold", "u", held.hold_id, 15) == first._replace(replayed=True)
    for function, arguments in [
        ("capture_hold", [16]),
        ("release_hold", []),
        ("extend_hold", ["1h"]),
    ]:
        with raises("22023", "hold_settled"):
            db.call(function, "u", held.hold_id, *arguments)


def test_capturing_zero_only_frees(db):
    held = hold(db, 100, 20)
    assert db.call("capture_hold", "u", held.hold_id, 0).entry_id is None
    assert db.call("release_hold", "u", held.hold_id).replayed
    assert db.value("select status from weir.credit_holds") == "released"


@pytest.mark.parametrize(("offset", "is_open"), [(-1, True), (0, False), (1, False)])
def test_a_hold_lapses_at_its_instant(db, weir_clock, offset, is_open):
    held = hold(db, 100, 100)
    weir_clock.set(held.expires_at + offset * MICROSECOND)
    assert db.value("select status from weir.credit_holds") == ("open" if is_open else "lapsed")
    assert db.call("try_deduct_credits", "u", 50).ok != is_open
    assert db.call("try_capture_hold", "u", held.hold_id, 60).ok == is_open


def test_only_an_open_hold_can_be_extended(db, weir_clock):
    held = hold(db, 100, 20)
    assert db.call("extend_hold", "u", held.hold_id, "1 second") == held.expires_at
    weir_clock.set(db.call("extend_hold", "u", held.hold_id, "1 hour") - MICROSECOND)
    assert db.call("credit_available", "u") == 80
    weir_clock.advance(MICROSECOND)
    with raises("22023", "hold_lapsed"):
        db.call("extend_hold", "u", held.hold_id, "1 hour")


def test_a_hold_belongs_to_its_owner_and_has_a_key(db):
    db.call("add_credits", "u", 100)
    first = db.call("hold_credits", "u", 20, idempotency_key="k")
    assert db.call("hold_credits", "u", 20, idempotency_key="k") == first._replace(replayed=True)
    with raises("22023", "unknown_hold"):
        db.call("capture_hold", "other", first.hold_id)
    with raises("22023", "invalid_duration"):
        db.call("hold_credits", "u", 1, "0 seconds")


def test_a_replay_shows_what_has_become_of_the_hold(db, weir_clock):
    def replay():
        return db.call("hold_credits", "u", 20, idempotency_key="k")

    db.call("add_credits", "u", 100)
    hold_id = replay().hold_id
    until = db.call("extend_hold", "u", hold_id, "1 hour")
    assert (replay().status, replay().expires_at) == ("open", until)
    weir_clock.set(until)
    assert replay().status == "lapsed"
    db.call("capture_hold", "u", hold_id)
    assert replay().status == "captured"


@pytest.mark.parametrize(
    ("lapsed", "minimum", "overdraft", "used", "taken"),
    [
        (False, 0, None, 0, 0),
        (False, 0, None, 100, 100),
        (False, 0, None, 101, 100),
        (False, 30, None, 80, 70),
        (False, 95, None, 80, 20),
        (False, 95, None, 10, 10),
        (False, 0, True, 150, 150),
        (True, 0, None, 80, 80),
        (True, 95, None, 10, 5),
        (True, 200, None, 10, 0),
    ],
)
def test_finishing_takes_what_can_be_taken(db, weir_clock, lapsed, minimum, overdraft, used, taken):
    held = hold(db, 100, 20)
    db.call("claim_hold", "u", held.hold_id, "me")
    db.call("configure_credits", minimum)
    if lapsed:
        weir_clock.advance("15 minutes")
    first = db.call("finish_hold", "u", held.hold_id, "me", used, overdraft)
    assert (first.ok, first.requested, first.unpaid) == (taken == used, -taken, used - taken)
    assert db.call("credit_available", "u") == 100 - taken
    assert db.call("finish_hold", "u", held.hold_id, "me", used) == first._replace(replayed=True)
    with raises("22023", "hold_settled"):
        db.call("finish_hold", "u", held.hold_id, "me", used + 1)


@every_isolation
def test_only_one_holder_gets_a_hold(db, weir_dsn, isolation):
    hold_id = hold(db, 100, 20).hold_id
    with raises("22023", "hold_in_use"):
        collide(
            weir_dsn,
            lambda first: first.call("claim_hold", "u", hold_id, "first"),
            lambda second: second.call("claim_hold", "u", hold_id, "second"),
            isolation,
        )
    with raises("22023", "hold_not_claimed"):
        db.call("finish_hold", "u", hold_id, "second", 1)


def test_a_renewal_does_not_wait_for_the_transaction_of_its_own_work(db, weir_dsn):
    with Db.open(weir_dsn) as side:
        with db.transaction():
            hold_id = hold(db, 100, 20).hold_id
            db.call("claim_hold", "u", hold_id, "me")
            assert side.call_rows("renew_hold", "u", hold_id, "me") == []
        with db.transaction():
            db.call("deduct_credits", "u", 1)
            with pytest.raises(psycopg.errors.LockNotAvailable):
                side.call("renew_hold", "u", hold_id, "me")
        assert side.call("renew_hold", "u", hold_id, "me", "1 hour").seconds_left == 3600
