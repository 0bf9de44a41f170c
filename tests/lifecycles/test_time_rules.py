from datetime import UTC, datetime, timedelta

import pytest

from tests.listings import Listings, codes
from tests.support import MICROSECOND, collide, every_isolation, raises

START = datetime(2026, 3, 28, 11, tzinfo=UTC)
INSTANT = START + timedelta(days=1)  # the clocks in Berlin go forward in between
DEADLINE = {"column": "deadline"}


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize(
    ("rules", "code", "denied_at"),
    [
        ({"active": {"min_dwell": "1 day"}}, "min_dwell_not_reached", [-1]),
        ({"bump": {"cooldown": "1 day"}}, "cooldown_active", [-1]),
        ({"bump": {"not_before": DEADLINE}}, "not_yet_available", [-1]),
        ({"bump": {"not_before": INSTANT.isoformat()}}, "not_yet_available", [-1]),
        ({"bump": {"not_after": DEADLINE}}, "deadline_passed", [1]),
        ({"active": {"sealed_after": "1 day"}}, "sealed", [0, 1]),
        ({}, "frozen", [-1]),
    ],
)
def test_each_limit_around_its_instant(listings, db, weir_clock, rules, code, denied_at, offset):
    db.run("set timezone = 'Europe/Berlin'")
    weir_clock.set(START)
    listings.define()
    listings.add(1, status="active", deadline=INSTANT)
    listings.apply(1, "bump")
    listings.define(**rules)
    if code == "frozen":
        listings.call("freeze_subject", 1, INSTANT)

    weir_clock.set(INSTANT + offset * MICROSECOND)
    waits = offset == -1 and offset in denied_at
    assert listings.call("check_transition", 1, "bump").retry_at == (INSTANT if waits else None)
    assert listings.attempt(1, "bump") == ([code] if offset in denied_at else [])


@every_isolation
@pytest.mark.parametrize(
    ("rule", "denial"),
    [
        ({"cooldown": "1 day"}, "cooldown_active"),
        ({"max_occurrences": 1}, "max_occurrences_reached"),
    ],
)
def test_two_callers_for_the_last_turn(listings, weir_dsn, isolation, rule, denial):
    def bump(db):  # keeps its state, so only the counters can stop the second
        return codes(Listings(db).call("try_apply_transition", 1, "bump"))

    listings.define(bump=rule)
    listings.add(1, status="active")
    assert collide(weir_dsn, bump, bump, isolation) == ([], [denial])


def test_system_calls_skip_dwell_and_cooldown_and_nothing_else(listings, weir_clock):
    limits = {"cooldown": "1 day", "max_occurrences": 2, "run_by": "any"}
    listings.define(active={"min_dwell": "1 day", "sealed_after": "1 hour"}, bump=limits)
    listings.add(1, status="active")
    listings.apply(1, "bump", "bump", system=True)
    listings.call("freeze_subject", 1)
    weir_clock.advance("1 hour")
    assert listings.attempt(1, "bump", system=True) == [
        "frozen",
        "sealed",
        "max_occurrences_reached",
    ]


def test_a_transition_may_ignore_a_freeze_a_seal_and_the_dwell(listings, weir_clock):
    listings.define(
        active={"min_dwell": "1 day", "sealed_after": "1 hour"},
        close={"ignores": ["freeze", "seal", "min_dwell"]},
    )
    listings.add(1, status="active")
    listings.call("freeze_subject", 1)
    weir_clock.advance("1 hour")
    assert listings.attempt(1, "close") == []


def test_no_retry_time_is_given_if_the_deadline_comes_first(listings, weir_clock):
    listings.define(draft={"min_dwell": "2 days"}, publish={"not_after": DEADLINE})
    listings.add(1, deadline=weir_clock.now() + timedelta(days=1))
    listings.add(2, deadline=None)
    assert listings.call("check_transition", 1, "publish").retry_at is None
    assert listings.call("check_transition", 2, "publish").retry_at == weir_clock.advance("2 days")


def test_freezing_and_unfreezing(listings, db, weir_clock):
    listings.define()
    listings.add(1)
    listings.call("freeze_subject", 1, None, "ann", "Under review")
    assert listings.status(1)[3:6] == (True, None, "Under review")
    assert db.column("select subject from weir.freezes") == ["1"]
    assert [listings.call("unfreeze_subject", 1) for _ in range(2)] == [True, False]
    assert listings.kinds(1) == ["creation", "freeze", "unfreeze"]

    db.call("configure", max_reason_length=5)
    with raises("22023", "text_too_long"):
        listings.call("freeze_subject", 1, reason="too long")
    with raises("22023", "already_passed"):
        listings.call("freeze_subject", 1, weir_clock.now())
