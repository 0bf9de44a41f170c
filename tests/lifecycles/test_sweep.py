from datetime import timedelta

import pytest

from tests.listings import Listings, quota
from tests.support import MICROSECOND, every_isolation, race, raises

DAY = timedelta(days=1)
EXPIRY = {"ttl": "10 days", "expires_via": "expire"}


def schedule(db):
    return db.row("select status, attempts, last_error from weir.schedules")


@pytest.mark.parametrize(("offset", "state"), [(-1, "active"), (0, "expired"), (1, "expired")])
def test_expiry_comes_after_the_grace(listings, weir_clock, offset, state):
    listings.define(active=EXPIRY | {"grace": "3 days"})
    listings.add(1)
    listings.apply(1, "publish")
    assert listings.status(1).expires_at == weir_clock.advance(10 * DAY)
    weir_clock.advance(3 * DAY + offset * MICROSECOND)
    assert listings.states() == ["active"]
    listings.sweep()
    assert listings.states() == [state]


@every_isolation
def test_rival_sweepers_expire_each_row_once_at_its_own_deadline(
    listings, weir_dsn, weir_clock, isolation
):
    listings.define(active=EXPIRY | {"ttl": {"column": "deadline"}, "warn_before": ["1 hour"]})
    listings.add(*range(30), status="active", deadline=weir_clock.now() + DAY)
    listings.add(30, status="active", deadline=weir_clock.now() + 2 * DAY)
    listings.apply(0, "close")
    weir_clock.advance(DAY)
    race(weir_dsn, 4, lambda db, _: Listings(db).sweep(), isolation)
    assert listings.states() == ["closed"] + ["expired"] * 29 + ["active"]
    assert {tuple(listings.kinds(key)) for key in range(1, 30)} == {("creation", "expiry")}


def test_a_locked_subject_does_not_hold_up_the_sweep(listings, connect, weir_clock):
    listings.define(active=EXPIRY)
    listings.add(1, 2, status="active")
    weir_clock.advance(10 * DAY)
    with (other := connect()).transaction():
        other.run("select from listings where id = 1 for update")
        listings.sweep()
    assert listings.states() == ["active", "expired"]


def test_a_ttl_from_a_function_sees_the_row_as_it_was_written(listings, weir_clock):
    ttl = listings.function("lasts", "interval", "return l.price * interval '1 day'", False)
    listings.define(active=EXPIRY | {"ttl": {"function": ttl}})
    listings.add(1, 2)
    listings.apply(1, "publish", changes={"price": 3})
    listings.apply(2, "publish")
    assert [listings.status(key).expires_at for key in (1, 2)] == [weir_clock.now() + 3 * DAY, None]


def test_each_warning_fires_once_also_across_a_rollback(listings, db, weir_clock):
    listings.define(
        active=EXPIRY | {"warn_before": ["7 days", "1 day"], "enqueues_on_warning": ["remind"]}
    )
    listings.add(1, status="active")
    weir_clock.advance(3 * DAY)
    listings.sweep()
    listings.apply(1, "bump", "close")
    assert listings.undo(1) == []
    listings.sweep()
    assert listings.kinds(1).count("warning") == 1
    for days in (6, 1):
        weir_clock.advance(days * DAY)
        listings.sweep()
    assert listings.kinds(1)[-2:] == ["warning", "expiry"]
    assert db.column("select args ->> 'subject' from weir.jobs where job = 'remind'") == ["1", "1"]


def test_one_stays_expiry_is_moved_or_removed(listings, weir_clock):
    listings.define(active=EXPIRY)
    listings.add(1, 2, status="active")
    listings.call("set_expiry", 1, weir_clock.now() + DAY)
    listings.call("set_expiry", 2, None)
    weir_clock.advance(99 * DAY)
    listings.sweep()
    assert listings.states() == ["expired", "active"]
    with raises("22023", "state_never_expires"):
        listings.call("set_expiry", 1, weir_clock.now())


def test_an_expiry_is_extended_from_where_it_stands(listings, weir_clock):
    listings.define(active=EXPIRY)
    listings.add(1, 2, status="active")
    listings.add(3)
    listings.call("set_expiry", 2, None)
    assert listings.call("extend_expiry", 1, 5 * DAY, "ann") == weir_clock.now() + 15 * DAY
    assert listings.kinds(1) == ["creation", "expiry_moved"]
    for key in (2, 3):
        with raises("22023", "no_expiry"):
            listings.call("extend_expiry", key, DAY)
    with raises("22023", "invalid_duration"):
        listings.call("extend_expiry", 1, -DAY)
    for days, state in [(14, "active"), (1, "expired")]:
        weir_clock.advance(days * DAY)
        listings.sweep()
        assert listings.states()[0] == state


def test_a_failed_expiry_is_retried(listings, db, weir_clock):
    listings.define(active=EXPIRY, expired=quota(0))
    listings.add(1, 2, status="active")
    schedule_id = db.value("select schedule_id from weir.schedules where subject = '1'")
    assert not listings.call("retry_schedule", 1, schedule_id)
    for _ in range(5):
        weir_clock.advance(10 * DAY)
        listings.sweep()
    listings.define(active=EXPIRY)
    assert not listings.call("retry_schedule", 2, schedule_id)
    assert listings.call("retry_schedule", 1, schedule_id, "ann", "there is room now")
    listings.sweep()
    assert listings.states() == ["expired", "active"]
    assert listings.kinds(1)[-3:] == ["schedule_failed", "schedule_retried", "expiry"]


@pytest.mark.parametrize("obstacle", ["freeze", "timed freeze", "soft delete"])
def test_a_frozen_or_deleted_subject_waits_and_spends_no_attempt(
    listings, db, weir_clock, obstacle
):
    listings.define(active=EXPIRY)
    listings.add(1, status="active")
    if obstacle == "soft delete":
        db.run("update listings set deleted_at = now()")
    else:
        listings.call(
            "freeze_subject", 1, weir_clock.now() + 11 * DAY if "timed" in obstacle else None
        )
    weir_clock.advance(10 * DAY)
    listings.sweep()
    assert schedule(db)[:2] == ("waiting", 0)

    weir_clock.advance(DAY)
    listings.call("unfreeze_subject", 1)
    db.run("update listings set deleted_at = null")
    listings.sweep()
    assert listings.states() == ["expired"]


@pytest.mark.parametrize("obstacle", ["quota", "handler", "deferred constraint"])
def test_a_passing_denial_or_an_error_gets_five_attempts(listings, db, weir_clock, obstacle):
    rules = {"active": quota(0)} if obstacle == "quota" else {}
    if obstacle == "handler":
        rules = {"publish": {"handler": listings.function("f", "void", "raise 'no'")}}
    listings.add(1)
    if obstacle == "deferred constraint":
        listings.add(2, status="active")
        db.run("alter table listings add unique (status) deferrable initially deferred")
    listings.define(enqueues_on_failure=["alert"], **rules)
    listings.call("schedule_transition", 1, "publish", weir_clock.now())
    for attempt in range(1, 7):
        listings.sweep()
        assert schedule(db)[:2] == (("pending", attempt) if attempt < 5 else ("failed", 5))
        weir_clock.advance(DAY)
    assert listings.kinds(1) == ["schedule_failed"]
    assert db.column("select job from weir.jobs") == ["alert"]


def test_schedules_run_in_order_as_system_and_a_lasting_denial_fails_at_once(
    listings, db, weir_clock
):
    listings.define()
    listings.add(1)
    ids = [
        listings.call("schedule_transition", 1, name, weir_clock.now() + day * DAY, "ann")
        for day, name in enumerate(["publish", "close", "close", "reopen"])
    ]
    assert listings.call("cancel_schedule", 1, ids[3])
    weir_clock.advance(9 * DAY)
    listings.sweep()
    assert listings.states() == ["closed"]
    assert schedule(db).last_error.startswith("not_from_current_state")
    assert db.rows(
        "select distinct actor, system from weir.lifecycle_history where kind = 'transition'"
    ) == [("ann", True)]
    with raises("22023", "system_not_allowed"):
        listings.call("schedule_transition", 1, "archive", weir_clock.now())


def test_a_definition_without_the_expiry_cancels_it(listings, db, weir_clock):
    listings.define(active=EXPIRY)
    listings.add(1, status="active")
    listings.define()
    weir_clock.advance(10 * DAY)
    listings.sweep()
    assert (listings.states(), db.rows("select * from weir.schedules")) == (["active"], [])


def test_pruning_goes_by_batch_and_age(listings, db, weir_clock):
    listings.define()
    listings.add(1, 2, 3)
    weir_clock.advance(2 * DAY)
    listings.add(4)
    assert [db.call("prune_history", DAY, 2) for _ in range(3)] == [2, 1, 0]
    assert db.column("select subject from weir.lifecycle_history") == ["4"]
