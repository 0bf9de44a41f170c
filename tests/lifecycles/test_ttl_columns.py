"""An expiry follows its ttl column, and warnings and schedules belong to their stay."""

from datetime import UTC, datetime, timedelta

import pytest

import pgweir
from tests.support import raises

DAY = timedelta(days=1)
BY_COLUMN = {"ttl": {"column": "deadline"}, "expires_via": "expire"}


@pytest.fixture
def start(listings, weir_clock):
    """Row 1 is active, and expires on day 4."""
    listings.define(
        active=BY_COLUMN | {"warn_before": ["2 days", "1 day"]}, bump={"snapshots": ["deadline"]}
    )
    listings.add(1, status="active", deadline=weir_clock.now() + 4 * DAY)
    listings.sweep()
    return weir_clock.now()


def sweep_after(listings, clock, days):
    clock.advance(days * DAY)
    listings.sweep()
    return listings.states()[0]


@pytest.mark.parametrize("days", [2, 365, None])
@pytest.mark.parametrize("way", ["update", "changes", "detached"])
def test_the_expiry_follows_an_edit(listings, db, weir_clock, start, way, days):
    deadline = days and start + days * DAY
    if way == "changes":
        listings.apply(1, "bump", changes={"deadline": deadline and deadline.isoformat()})
    elif way == "update":
        db.run("update listings set deadline = %s", deadline)
    else:
        db.call("detach_lifecycle", "listing")
        db.run("update listings set deadline = %s", deadline)
        listings.define(active=BY_COLUMN)
        listings.sweep()
    assert listings.status(1).expires_at == deadline
    assert sweep_after(listings, weir_clock, (days or 999) - 1) == "active"
    assert sweep_after(listings, weir_clock, 1) == ("expired" if days else "active")


def test_an_interval_counts_from_the_entry(listings, db, weir_clock):
    db.run("alter table listings add term interval")
    listings.define(active=BY_COLUMN | {"ttl": {"column": "term"}})
    listings.add(1, status="active")
    weir_clock.advance(datetime(2140, 1, 1, tzinfo=UTC) - weir_clock.now())
    listings.apply(1, "close", "reopen")
    entered = weir_clock.now()
    weir_clock.advance(DAY)
    for term, days in [("30 days", 30), ("1 month", 31)]:
        db.run("update listings set term = %s", term)
        assert listings.status(1).expires_at == entered + days * DAY


def test_a_rollback_follows_the_column_as_it_leaves_it(listings, db, start):
    listings.apply(1, "bump", changes={"deadline": None})
    assert listings.undo(1) == []
    assert listings.status(1).expires_at == start + 4 * DAY
    listings.apply(1, "close")
    db.run("update listings set deadline = %s", start + 9 * DAY)
    assert listings.status(1).expires_at is None
    assert listings.undo(1) == []
    assert listings.status(1).expires_at == start + 9 * DAY


def test_an_override_lasts_for_its_stay_and_comes_back_with_it(listings, db, start):
    def edit(days):
        db.run("update listings set deadline = %s", start + days * DAY)
        return (listings.status(1).expires_at - start).days

    listings.call("extend_expiry", 1, DAY)
    listings.apply(1, "bump")
    assert edit(7) == 5
    listings.apply(1, "close", "reopen")
    assert edit(8) == 8
    assert listings.undo(1) == listings.undo(1) == []
    assert edit(9) == 5


def test_an_old_snapshot_cannot_hide_an_edit_from_an_adoption(listings, connect, weir_clock):
    listings.add(1, status="active", deadline=weir_clock.now() + DAY)
    listings.define(active=BY_COLUMN)
    editor = connect()
    with raises("40001"), editor.transaction():
        editor.run("set transaction isolation level repeatable read; select from listings")
        listings.sweep()
        editor.run("update listings set deadline = null")


def test_due_warnings_fire_as_one_and_again_for_a_later_expiry(listings, db, weir_clock, start):
    sweep_after(listings, weir_clock, 3)
    assert listings.kinds(1) == ["creation", "warning"]
    db.run("update listings set deadline = %s", start + 10 * DAY)
    for days in (5, 1, 1):
        sweep_after(listings, weir_clock, days)
    assert listings.kinds(1) == ["creation", *["warning"] * 3, "expiry"]


@pytest.mark.parametrize(("days", "kinds"), [(10, []), (13, ["expiry"])])
def test_no_warning_follows_the_expiry_even_in_its_grace(listings, weir_clock, days, kinds):
    rules = {"ttl": "10 days", "grace": "3 days", "warn_before": ["7 days", "1 day"]}
    listings.define(active=BY_COLUMN | rules)
    listings.add(1, status="active")
    sweep_after(listings, weir_clock, days)
    assert listings.kinds(1) == ["creation", *kinds]


@pytest.mark.parametrize("way", ["transition", "override", "rollback", "detached"])
def test_a_schedule_ends_with_its_stay(listings, db, weir_clock, way):
    listings.define()
    listings.add(1)
    listings.apply(1, "publish")
    listings.call("schedule_transition", 1, "close", weir_clock.now() + DAY)
    if way == "transition":
        listings.apply(1, "close", "reopen")
    elif way == "override":
        for state in ("draft", "active"):
            listings.call("override_state", 1, state)
    elif way == "rollback":
        listings.undo(1)
        listings.apply(1, "publish")
    else:
        db.call("detach_lifecycle", "listing")
        db.run("update listings set status = 'closed'")
        listings.define()
        listings.apply(1, "reopen")
    assert db.rows("select * from weir.schedules") == []
    assert sweep_after(listings, weir_clock, 1) == "active"
    assert db.rows("select * from weir_private.schedules") == []


@pytest.mark.parametrize(("then", "state"), [(["bump"], "closed"), (["close", "reopen"], "active")])
def test_a_rollback_revives_the_schedules_of_its_stay(listings, weir_clock, then, state):
    listings.define()
    listings.add(1, status="active")
    listings.call("schedule_transition", 1, "close", weir_clock.now() + DAY)
    listings.apply(1, "close")
    assert listings.undo(1) == []
    listings.apply(1, *then)
    assert sweep_after(listings, weir_clock, 1) == state


@pytest.mark.parametrize(
    ("deadline", "year"), [("200000-01-01", 9999), ("-infinity", 1), ("0044-03-15 BC", 1)]
)
def test_instants_are_kept_within_the_years_that_clients_read(
    listings, db, weir_dsn, deadline, year
):
    db.run("insert into listings (id, status, deadline) values (1, 'active', %s)", deadline)
    listings.define(
        active=BY_COLUMN | {"warn_before": ["2 days"], "grace": "2 days"},
        close={"not_before": {"column": "deadline"}},
        entered_at={"column": "deadline"},
    )
    db.call("adopt_subjects", "listing")
    listings.add(2, status="active", deadline=deadline)
    with pgweir.Weir(weir_dsn) as weir:
        lifecycle = weir.lifecycle("listing")
        assert [s.expires_at.year for s in lifecycle.statuses([1, 2]).values()] == [year, year]
        assert [s.run_at.year for s in lifecycle.subject(2).schedules()] == [year, year]
        assert lifecycle.subject(2).check("close").ok == (year == 1)
