from datetime import timedelta

import pytest

from tests.listings import Listings, codes, quota
from tests.support import MICROSECOND, collide, every_isolation, raises


def test_a_rollback_restores_time_counters_stamps_and_snapshots(listings, db, weir_clock):
    listings.define(
        active={"stamps": ["published_at"]},
        publish={"snapshots": ["price"], "max_occurrences": 1, "cooldown": "9 days"},
    )
    listings.add(1, price=10)
    before = listings.status(1)
    weir_clock.advance("1 day")
    listings.apply(1, "publish", changes={"price": 20, "title": "kept"})
    assert listings.undo(1) == []
    assert listings.status(1) == before._replace(version=2)
    assert db.row("select price, title, published_at from listings") == (10, "kept", None)
    assert listings.attempt(1, "publish") == []
    assert listings.kinds(1) == ["creation", "transition", "rollback", "transition"]


def test_rollbacks_go_further_back_and_never_forward(listings):
    listings.define()
    listings.add(1)
    listings.apply(1, "publish", "close")
    assert [listings.undo(1) for _ in range(3)] == [[], [], ["not_a_transition"]]
    assert listings.states() == ["draft"]
    with raises("WR003", "rollback_denied"):
        listings.call("rollback_transition", 1)


def test_many_steps_are_undone_all_or_nothing(listings, db):
    listings.define(bump={"snapshots": ["price"]}, publish={"irreversible": True})
    listings.add(1, 2, price=1)
    created = db.value("select min(history_id) from weir.lifecycle_history")
    published = listings.apply(1, "publish").history_id
    for price in (2, 3):
        undone = listings.apply(1, "bump", changes={"price": price}).history_id
    listings.apply(1, "close")
    assert listings.undo(1, to_history_id=created) == ["irreversible"]
    assert listings.undo(1, to_history_id=created + 1) == ["unknown_history"]  # another subject's
    assert listings.undo(1, to_history_id=published) == []
    assert db.row("select status, price from listings where id = 1") == ("active", 1)
    listings.apply(1, "close")
    assert listings.undo(1, to_history_id=undone) == ["unknown_history"]


def test_a_rollback_can_end_at_a_row_that_was_no_move(listings, db):
    listings.define()
    listings.add(1)
    listings.apply(1, "publish")
    listings.call("freeze_subject", 1)
    listings.call("unfreeze_subject", 1)
    unfrozen = db.value("select max(history_id) from weir.lifecycle_history")
    listings.apply(1, "bump", "close")
    assert listings.undo(1, to_history_id=unfrozen) == []
    assert listings.states() == ["active"]
    assert listings.undo(1) == []
    listings.apply(1, "publish")
    assert listings.undo(1, to_history_id=unfrozen) == ["unknown_history"]  # of an undone stay


def test_a_snapshot_that_changed_since_stops_it(listings, db):
    listings.define(publish={"snapshots": ["price"]})
    listings.add(1, price=1)
    listings.apply(1, "publish")
    db.run("update listings set price = 2")
    assert listings.undo(1) == ["snapshot_changed"]


def test_a_handler_needs_a_compensation_and_a_failed_one_undoes_nothing(listings, db):
    handler = {
        "handler": listings.function("take", "void", "update listings set price = price - 1")
    }
    body = "update listings set price = price + 1; if c.reason = 'fail' then raise 'no'; end if"
    listings.define(publish=handler)
    listings.add(1, price=5)
    listings.apply(1, "publish")
    assert listings.undo(1) == ["no_compensation"]
    listings.define(publish=handler | {"compensation": listings.function("give", "void", body)})
    assert codes(listings.call("try_rollback_transition", 1, reason="fail")) == ["handler_failed"]
    assert listings.undo(1) == []
    assert db.row("select status, price from listings") == ("draft", 5)


@pytest.mark.parametrize(
    ("offset", "denials"),
    [(-1, []), (0, ["rollback_window_passed"]), (1, ["rollback_window_passed"])],
)
def test_the_window_around_its_instant(listings, weir_clock, offset, denials):
    listings.define(publish={"rollback_within": "1 hour"})
    listings.add(1)
    listings.apply(1, "publish")
    weir_clock.advance(timedelta(hours=1) + offset * MICROSECOND)
    assert listings.undo(1) == denials


def test_only_an_actor_who_could_have_made_the_move(listings):
    guard = listings.function(
        "staff", "boolean", "return c.actor like 'staff:%' and l.status = 'draft'"
    )
    listings.define(publish={"guards": [guard], "requires_actor": True})
    listings.add(1)
    listings.apply(1, "publish", actor="staff:1")
    listings.apply(1, "expire", system=True)
    assert listings.undo(1, actor="staff:1") == ["system_only"]
    assert listings.undo(1, system=True) == []
    assert listings.undo(1) == ["actor_required", "guard_failed"]
    assert listings.undo(1, actor="user:1") == ["guard_failed"]
    assert listings.undo(1, actor="staff:2") == []


def test_freezes_and_seals(listings, weir_clock):
    listings.define(close={"ignores": ["freeze", "seal"]}, closed={"sealed_after": "1 day"})
    listings.add(1)
    published = listings.apply(1, "publish").history_id
    listings.apply(1, "bump")
    listings.call("freeze_subject", 1)
    listings.apply(1, "close")
    assert listings.undo(1, to_history_id=published) == ["frozen"]
    assert listings.undo(1) == []
    listings.apply(1, "close")
    weir_clock.advance("1 day")
    assert listings.undo(1, system=True) == ["sealed"]


@pytest.mark.parametrize("checked", ["always", "on_entry"])
@pytest.mark.parametrize("transition", ["close", "bump"])
def test_the_quota_is_that_of_the_restored_scope(listings, db, checked, transition):
    listings.define(
        active=quota(1, "user_id", checked=checked), **{transition: {"snapshots": ["user_id"]}}
    )
    listings.add(1, status="active")
    listings.apply(1, transition, changes={"user_id": 2})
    listings.add(2, status="active")
    assert listings.undo(1) == ["quota_exceeded"]
    listings.apply(2, "archive")
    assert listings.undo(1) == []
    assert db.row("select status, user_id from listings where id = 1") == ("active", 1)


@every_isolation
def test_a_rollback_races_a_transition_for_the_last_place(listings, weir_dsn, isolation):
    listings.define(active=quota(1, "user_id"))
    listings.add(1, 2)
    listings.apply(1, "publish", "close")
    _, second = collide(
        weir_dsn,
        lambda db: Listings(db).apply(2, "publish"),
        lambda db: Listings(db).call("try_rollback_transition", 1),
        isolation,
    )
    assert codes(second) == ["quota_exceeded"]


def test_what_cannot_be_undone(listings, db, weir_clock):
    listings.add(4)
    listings.define(active={"ttl": "1 day", "expires_via": "expire"})
    listings.add(1, 2, 3)
    listings.apply(1, "publish")
    listings.call("override_state", 2, "closed")
    weir_clock.advance("1 day")
    listings.sweep()
    assert [listings.undo(key, system=True) for key in (1, 2, 3)] == [["not_a_transition"]] * 3
    assert listings.undo(4) == ["nothing_to_roll_back"]


@pytest.mark.parametrize(
    ("edit", "denials"),
    [
        ({"from": ["expired"]}, []),
        ({"to": "expired"}, []),
        ({"from": ["expired"], "to": "archived"}, ["unknown_transition"]),
    ],
)
def test_another_transition_by_the_same_name_undoes_nothing(listings, edit, denials):
    listings.define()
    listings.add(1)
    listings.apply(1, "publish", "close")
    listings.define(close=edit)
    assert listings.undo(1) == denials


def test_a_repeated_key_undoes_only_once(listings):
    listings.define()
    listings.add(1)
    listings.apply(1, "publish", "close")
    repeats = [listings.call("rollback_transition", 1, idempotency_key="k") for _ in range(2)]
    assert ([r.replayed for r in repeats], listings.states()) == ([False, True], ["active"])
