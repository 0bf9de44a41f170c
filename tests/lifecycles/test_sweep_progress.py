"""The sweep adopts old rows, and one lifecycle's fault holds up no other."""

from datetime import timedelta

import pytest

from tests.listings import Listings, definition, problems
from tests.support import every_isolation, race

DAY = timedelta(days=1)
EXPIRY = {"ttl": "1 day", "expires_via": "expire"}


def add_rows(db, count):
    db.run(f"insert into listings (id, status) select generate_series(1, {count}), 'active'")


def adopted(db):
    return db.value("select count(*) from weir_private.records")


def findings(db):
    return [(f.severity, f.message) for f in db.call_rows("check_health") if f.topic == "sweep"]


def test_adoption_goes_by_steps_after_due_schedules_and_then_stops(listings, db, weir_clock):
    add_rows(db, 120)
    listings.define()
    assert db.call("sweep_step")
    assert adopted(db) == 50
    listings.call("schedule_transition", 1, "close", weir_clock.now())
    assert db.call("sweep_step")
    assert (listings.states()[0], adopted(db)) == ("closed", 50)
    assert [db.call("sweep_step") for _ in range(3)] == [True, True, False]
    assert adopted(db) == 120


@every_isolation
def test_rival_sweepers_expire_each_old_row_once(listings, db, weir_dsn, weir_clock, isolation):
    add_rows(db, 70)
    listings.define(active=EXPIRY)
    weir_clock.advance(DAY)
    race(weir_dsn, 3, lambda db, _: Listings(db).sweep(), isolation)
    assert db.column("select kind from weir.lifecycle_history") == ["expiry"] * 70


@pytest.mark.parametrize("change", ["new ttl", "attached again"])
def test_adoption_starts_anew(listings, db, weir_clock, change):
    listings.define(active={} if change == "new ttl" else EXPIRY)
    listings.sweep()
    if change == "attached again":
        db.call("detach_lifecycle", "listing")
    add_rows(db, 2)
    listings.define(active=EXPIRY)
    weir_clock.advance(DAY)
    assert [severity for severity, _ in findings(db)] == ["problem"]
    listings.sweep()
    assert (listings.states(), findings(db)) == (["expired"] * 2, [])


def test_a_locked_or_failing_row_is_adopted_later(listings, db, connect, weir_clock):
    add_rows(db, 3)
    db.run("update listings set price = id - 1")
    ttl = listings.function("lasts", "interval", "return interval '1 day' / l.price", False)
    listings.define(active=EXPIRY | {"ttl": {"function": ttl}})
    weir_clock.advance(DAY)
    with (other := connect()).transaction():
        other.run("select from listings where id = 2 for update")
        listings.sweep()
    assert listings.states() == ["active", "active", "expired"]
    assert '"1": division by zero' in findings(db)[0][1]
    db.run("update listings set price = 1")
    weir_clock.advance("1 minute")
    listings.sweep()
    assert (listings.states(), findings(db)) == (["expired"] * 3, [])


@pytest.fixture
def other_work(listings, db, weir_clock):
    """Gives a listing, then an ad, then a rate limit something due. Tells if the last two ran."""
    db.run("create table ads (like listings including all); create table rates (n integer)")
    guard = listings.function("allows", "boolean", "perform from rates; return l.title is null")
    listings.define(active=EXPIRY, expire={"guards": [guard]})
    db.call("define_lifecycle", definition(name="ad", table="ads", active=EXPIRY))
    listings.add(1, status="active")
    weir_clock.advance("1 second")
    db.run("insert into ads (id, status) values (1, 'active')")
    db.call("spend_rate_limit", "k", 1, "1 second")
    weir_clock.advance(DAY)
    done = "select status, (select count(*) from weir_private.rate_buckets) from ads"
    return lambda: db.row(done) == ("expired", 0)


@pytest.mark.parametrize(
    "fault",
    [
        "alter table listings rename {} to {}|status|phase",
        "alter table listings rename {} to {}|deleted_at|gone_at",
        "alter table listings rename {} to {}|title|name",
        "alter table {} rename to {}|listings|offers",
        "alter table {} rename to {}|rates|prices",
    ],
)
def test_a_broken_lifecycle_stops_no_other(listings, db, weir_clock, other_work, fault):
    statement, old, new = fault.split("|")
    db.run(statement.format(old, new))
    for _ in range(6):
        listings.sweep()
        weir_clock.advance("2 minutes")
    assert other_work()
    assert [s for s, message in findings(db) if "passed over" in message] == ["problem"]
    assert db.column("select attempts from weir.schedules") == [0]
    db.run(statement.format(new, old))
    listings.sweep()
    assert (listings.states(), findings(db)) == (["expired"], [])


@pytest.mark.parametrize("lock", ["listings", "listings in share mode", "rates"])
def test_a_locked_table_stalls_no_other(listings, db, connect, weir_clock, other_work, lock):
    with (other := connect()).transaction():
        other.run(f"lock table {lock}")
        listings.sweep()
        assert other_work()
        assert any("passed over" in message for _, message in findings(db))
    assert db.column("select attempts from weir.schedules") == [0]
    weir_clock.advance("1 minute")
    listings.sweep()
    assert (listings.states(), findings(db)) == (["expired"], [])


@pytest.mark.parametrize("error", ["raise 'no'", "assert false"])
def test_a_guard_that_raises_spends_an_attempt(listings, db, other_work, error):
    listings.function("allows", "boolean", error)
    listings.sweep()
    assert other_work()
    assert db.column("select attempts from weir.schedules") == [1]


def test_many_locked_rows_are_not_read_at_every_step(listings, db, connect, weir_clock):
    listings.define(active=EXPIRY)
    assert not db.call("sweep_step")
    add_rows(db, 100)
    weir_clock.advance(DAY)
    scans = "select seq_scan + idx_scan from pg_stat_xact_user_tables where relname = 'listings'"
    with (other := connect()).transaction():
        other.run("select from listings for update")
        listings.sweep()
        with db.transaction():
            before = db.value(scans)
            assert not db.call("sweep_step")
            assert db.value(scans) == before
    weir_clock.advance("1 minute")
    listings.sweep()
    assert set(listings.states()) == {"expired"}


def test_the_rows_of_an_attached_partition_are_adopted(listings, db, weir_clock):
    db.run("""alter table listings rename to model;
              create table listings (like model including all) partition by range (id)""")
    listings.define(active=EXPIRY)
    listings.sweep()
    db.run("""insert into model (id, status) values (1, 'active');
              alter table listings attach partition model default""")
    weir_clock.advance(DAY)
    listings.sweep()
    assert listings.states() == ["expired"]


def test_a_sweeper_that_cannot_see_a_row_spends_none_of_its_attempts(
    listings, db, login, weir_clock
):
    listings.define(active={"ttl": "1 day", "expires_via": "expire"})
    listings.add(1, status="active")
    blind = login("manage")
    db.run(f"""grant select, update on listings to {blind.info.user};
               alter table listings enable row level security""")
    for _ in range(6):
        weir_clock.advance("1 day")
        blind.run("call weir.sweep()")
    assert db.rows("select status, attempts from weir.schedules") == [("pending", 0)]
    assert any("row-level security hides rows" in problem for problem in problems(db))
    weir_clock.advance("1 day")
    listings.sweep()
    assert listings.states() == ["expired"]
