"""A database of each released format, with all that it can hold, through each way to upgrade."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from psycopg.types.json import Jsonb

from pgweir import WeirError
from pgweir.schema import install_sql, latest_version, migrate
from pgweir.schema.scripts import step_files
from pgweir.testing import Clock, new_database
from tests.install.conftest import role_of
from tests.install.load import traffic
from tests.install.releases import COMMITS, every_format
from tests.install.tools import TOOLS, by_migrate, by_yoyo, pgweir
from tests.listings import TABLE, Listings
from tests.support import ROOT, Db, first_always, psql, raises, schema_dump, wait_until

HERE = Path(__file__).parent


@pytest.fixture
def filled_at(old_dsn, old_db, old_format):
    """Fills the database at one instant, which it returns."""
    with Clock(old_dsn) as clock:
        for path in sorted(HERE.glob("fill_*.sql"))[:old_format]:
            old_db.run(path.read_text())
        old_db.run((HERE / "reports.sql").read_text())
        return clock.now()


@pytest.fixture
def logins(old_db, filled_at, new_login):
    """The DSN of a role at each level."""
    logins = {level: new_login() for level in ("read", "use", "manage")}
    for level, dsn in logins.items():
        old_db.run(f"grant all on all tables in schema public to {role_of(dsn)}")
        old_db.call("grant_access", role_of(dsn), level)
    return logins


@pytest.fixture(scope="session")
def current_schema(weir_cluster, format_template):
    """The dump of a database in which the installing role has run sql/."""
    with new_database(weir_cluster) as name, Db.open(weir_cluster.dsn(name)) as db:
        db.run(f"alter database {name} owner to installer")
        psql(weir_cluster, weir_cluster.dsn(name, "installer"), "-f", ROOT / "sql" / "install.sql")
        return our_schema(weir_cluster, weir_cluster.dsn(name))


def our_schema(cluster, dsn):
    return schema_dump(cluster, dsn, "--schema=weir*")


def answers(db, dsn, at):
    """What the user's reports show at this instant, but for the traffic's own rows."""
    rows = "select to_jsonb(v) from reports.{} v where v::text !~ 'traffic' order by 1"
    views = db.column("select viewname from pg_views where schemaname = 'reports'")
    with Clock(dsn) as clock:
        clock.set(at)
        found = {view: db.column(rows.format(view)) for view in views}
    if "gauges" in found:  # Format 3 has one more, and another name for a label.
        gauges = (json.dumps(g, sort_keys=True).replace("job_name", "job") for g in found["gauges"])
        found["gauges"] = sorted(gauge for gauge in gauges if "open_tickets" not in gauge)
    for lifecycle in found["lifecycles"]:
        lifecycle["definition"].pop("insert_states", None)
    return found


def finish_plans(db, clock):
    tickets = dict(db.rows("select * from tickets"))
    assert not db.call("try_acquire_lease", "streams", "1 hour").ok
    with raises("WR006"):
        db.call("deduct_credits", "org", 81, spender=["team", "key"])
    assert db.call("settle_admission", tickets["settled"], 5).replayed
    assert float(db.call("settle_admission", tickets["money"], Decimal("0.34")).balance) == 12
    assert db.call("settle_admission", tickets["open"], 170, {"tokens": 170}).balance == 205
    assert db.call("check_rate_limit", "tokens", 1000, "1 hour").remaining == 830
    assert db.call("try_acquire_lease", "streams", "1 hour").ok
    assert db.call_rows("credit_statement", "org")[-1].description == "chat"

    clock.advance("31 minutes")
    assert db.call("settle_admission", tickets["lapsing"], 155).balance == 50
    assert db.column("select job from weir.jobs where args ->> 'owner' = 'org' order by 1") == [
        "top_up",
        "warn_team",
    ]
    assert db.call("credit_balance", "org", as_of=clock.now() + timedelta(days=1)) == 550
    claimed = db.call("hold_credits", "bob", 3, idempotency_key="claimed")
    assert db.call("finish_hold", "bob", claimed.hold_id, "block", 2).balance == 98


def finish_credits(db, clock):
    assert db.call("add_credits", "ann", 1000, idempotency_key="paid").replayed
    assert db.call("transfer_credits", "ann", "bob", 200, idempotency_key="gift").replayed
    with raises("WR101"):
        db.call("deduct_credits", "ann", 41, idempotency_key="order")
    settled = db.call("hold_credits", "ann", 9, idempotency_key="c")
    assert settled.status == "captured"
    assert db.call("capture_hold", "ann", settled.hold_id, 5).replayed

    held = db.call("hold_credits", "ann", 100, idempotency_key="open hold")
    before = db.call("credit_balance", "ann")
    clock.advance("2 hours")  # the bonus has expired, but its last 30 are reserved for this hold
    assert db.call("capture_hold", "ann", held.hold_id, 20).balance == before - 30
    order = db.call("deduct_credits", "ann", 40, idempotency_key="order")
    assert db.call("refund_credits", "ann", order.entry_id).requested == 30


def complete(db, jobs):
    outcomes = [{"job_id": j.job_id, "claim": j.claim, "outcome": "completed"} for j in jobs]
    assert len(db.call_rows("finish_jobs", Jsonb(outcomes))) == len(jobs) > 0


def finish_running_jobs(db, clock):
    complete(db, db.rows("select * from weir.jobs where status = 'running'"))


def finish_jobs(db, clock):
    assert not db.call("enqueue_job", "later", dedupe_key="once", run_at="2999-01-01Z").created
    db.call("resume_queue", "paused")
    for _ in range(2):
        clock.advance("1 day")
        complete(db, db.call_rows("claim_jobs", "new worker", 1000))
    assert db.column("select job from weir.jobs where status <> 'completed' order by 1") == [
        "buried",
        "skipped",
    ]


def finish_lifecycles(db, clock):
    listings = Listings(db)
    assert listings.apply(1, "publish", idempotency_key="first").replayed
    assert listings.attempt(1, "bump") == ["cooldown_active"]
    assert listings.attempt(2, "close") == ["frozen"]
    assert listings.attempt(3, "publish") == ["quota_exceeded"]
    assert listings.attempt(4, "publish") == ["price_missing"]
    assert listings.attempt(9, "publish") == []
    with raises("WR103"):
        db.run("update listings set status = 'closed' where id = 1")
    with raises("WR104"):
        db.run("update listings set user_id = 1 where id = 6")


def undo_a_paid_transition(db):
    listings = Listings(db)
    balance = db.call("credit_balance", "bob")
    assert listings.undo(5, actor="ann") == listings.undo(5, actor="ann") == []
    assert db.row("select status, price, published_at from listings where id = 5") == (
        "draft",
        5,
        None,
    )
    assert db.call("credit_balance", "bob") == balance + 10


def finish_schedules(db, clock):
    listings = Listings(db)
    for days in (2, 25, 2):
        clock.advance(f"{days} days")
        listings.sweep()
    assert db.column("select id from listings where status = 'active'") == [7]
    assert listings.kinds(1)[-2:] == ["warning", "expiry"]
    assert listings.kinds(6)[-1] == "transition"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_format", "upgrade"),
    first_always(len(COMMITS), [(old, tool) for tool in TOOLS for old in COMMITS]),
)
def test_all_is_kept_under_traffic_and_work_in_flight_finishes(
    weir_cluster, old_dsn, old_db, old_format, old_python, filled_at, logins, new_login, upgrade,
    current_schema,
):  # fmt: skip
    before = answers(old_db, old_dsn, filled_at)
    assert all(before.values())
    with traffic(old_db, logins["manage"], old_format, old_python):
        upgrade(weir_cluster, new_login("in role installer"))
    if upgrade not in (by_migrate, by_yoyo):  # these two clean up by themselves
        old_db.run("select weir_private.drop_leftovers()")

    assert old_db.call("schema_version") == latest_version()
    assert answers(old_db, old_dsn, filled_at) == before
    pgweir("doctor", "--dsn", logins["read"])
    pgweir("credits", "verify", "--dsn", logins["read"])

    with Clock(old_dsn) as clock:
        clock.set(filled_at)
        finish_everything(logins, clock, old_format)
    assert old_db.call_rows("verify_credits") == []

    old_db.run("drop schema reports cascade; drop function has_price, note cascade")
    old_db.run("select weir.drop_lifecycle(lifecycle) from weir.lifecycles")
    old_db.run("select weir.revoke_access(role) from weir.access_levels")
    assert our_schema(weir_cluster, old_dsn) == current_schema


def finish_everything(logins, clock, old_format):
    with Db.open(logins["read"]) as reader, raises("42501"):
        reader.call("deduct_credits", "ann", 1)
    with Db.open(logins["use"]) as app:
        assert not app.call("try_spend_rate_limit", "api", 2, "1 hour").ok
        assert not app.call("try_acquire_lease", "export", "1 hour").ok
        finish_lifecycles(app, clock)
    with Db.open(logins["manage"]) as operator:
        undo_a_paid_transition(operator)
        if old_format > 1:
            finish_plans(operator, clock)
        for finish in (finish_running_jobs, finish_credits, finish_jobs, finish_schedules):
            finish(operator, clock)


@pytest.mark.parametrize("old_format", [2])
def test_allowances_in_every_state_go_on_as_they_would_have(old_dsn, old_db):
    owners = ["ended", "unswept", "cancelled", "used up", "in debt", "dormant", "lowered"]

    def balances():
        times = [start + timedelta(hours=12 * n) for n in range(20)]
        return [[old_db.call("credit_balance", o, as_of=at) for at in times] for o in owners]

    with Clock(old_dsn) as clock:
        start = clock.now()
        for owner in owners:
            old_db.call("set_allowance", owner, 100, "1 day", rollover_max=250)
        old_db.call("deduct_credits", "in debt", 450, allow_overdraft=True)
        old_db.call("cancel_allowance", "ended"), old_db.call("cancel_allowance", "unswept")
        now = clock.advance("36 hours")
        old_db.call("add_credits", "ended", 1), old_db.call("deduct_credits", "used up", 200)
        old_db.call("hold_credits", "lowered", 150, "6 hours")
        old_db.call("set_allowance", "lowered", 10, "1 day", rollover_max=250)
        old_db.call("cancel_allowance", "cancelled"), old_db.call("cancel_allowance", "used up")
        before = balances()
    ledger = "select pg_relation_filenode(tableoid), xmin, ctid from weir_private.credit_entries"
    stored = old_db.rows(ledger)
    migrate(old_dsn)
    assert old_db.rows(ledger) == stored

    with Clock(old_dsn) as clock:
        for at in (now, now + timedelta(days=2), now + timedelta(days=9)):
            clock.set(at)
            assert (balances(), old_db.call_rows("verify_credits")) == (before, [])
            old_db.run("call weir.close_books(%s)", at)


@pytest.mark.parametrize("old_format", [1])
@pytest.mark.parametrize("fault", ["calls were waiting", "a member ran it"])
def test_what_the_second_release_left_wrong_is_mended(
    weir_cluster, old_dsn, old_db, new_login, current_schema, fault
):
    dsn = new_login("in role installer") if fault == "a member ran it" else old_dsn
    with Db.open(dsn) as db, ThreadPoolExecutor(1) as pool, db.transaction():
        db.run("lock table weir_private.jobs")
        if fault == "calls were waiting":
            pool.submit(old_db.call, "enqueue_job", "a")
            wait_until(lambda: db.rows("select from pg_locks where not granted"))
        db.run(step_files()[2].read_text())

    if fault == "a member ran it":
        with pytest.raises(WeirError, match=f"reassign owned by {role_of(dsn)} to installer"):
            migrate(new_login("in role installer"))
    else:
        assert old_db.value("select to_regproc('weir_private.wake_workers')")
    migrate(dsn)
    assert our_schema(weir_cluster, old_dsn) == current_schema


@every_format
@pytest.mark.parametrize(
    "options", first_always(1, ["noinherit in role installer", "in role installer", "superuser"])
)
def test_whoever_upgrades_owns_nothing_afterwards(weir_cluster, old_db, logins, new_login, options):
    dsn = new_login(options)
    assert migrate(dsn)
    assert migrate(new_login("in role installer")) == []
    with Db.open(weir_cluster.dsn()) as server:
        server.run(f"drop role {role_of(dsn)}")
    assert old_db.call("deduct_credits", "ann", 1).ok


def test_a_missing_right_is_named(old_dsn, old_db):
    old_db.run(f"revoke create on database {old_db.info.dbname} from installer")
    with pytest.raises(WeirError, match="needs the right to CREATE on database"):
        migrate(old_dsn)


def test_a_stranger_is_told_who_can_upgrade(old_db, logins):
    with pytest.raises(WeirError, match="only the installing role installer, or a member"):
        migrate(logins["manage"])


@pytest.mark.parametrize("old_format", [1])
def test_a_stricter_rule_starts_when_the_lifecycle_is_next_defined(old_dsn, old_db):
    old_db.run(TABLE)
    listings = Listings(old_db)
    rules = {"archive": {"costs": {"amount": 1, "owner": "u"}}}
    listings.define(**rules)
    migrate(old_dsn)
    listings.add(1, status="expired")  # which only the system can reach
    with raises("WR103"):
        listings.add(2, status="archived")
    assert listings.define(**rules).changed
    with raises("WR103"):
        listings.add(3, status="expired")


@every_format
def test_the_ledger_is_not_rewritten_and_is_read_only_to_index_it(old_db, filled_at):
    ledger = """
        select relname, pg_relation_filenode(relid), seq_tup_read + idx_tup_fetch
        from pg_stat_xact_user_tables
        where relname in ('credit_entries', 'credit_draws', 'credit_requests', 'credit_holds',
                          'credit_subtotals', 'history') order by 1"""
    unsettled = old_db.value("select count(*) from weir.credit_holds where captured is null")
    assert 0 < unsettled < old_db.value("select count(*) from weir.credit_holds")
    old_db.run("vacuum weir_private.credit_entries")  # An index is built from dead rows too.
    reads = {"credit_holds": unsettled}
    reads["credit_entries"] = old_db.value("select count(*) from weir_private.credit_entries")
    with old_db.transaction():
        old_db.run("set local enable_seqscan = off")  # as the planner chooses for a large table
        before = old_db.rows(ledger)
        old_db.run(install_sql())
        for (table, file, read), after in zip(before, old_db.rows(ledger), strict=True):
            assert after[1] == file
            assert after[2] <= read + reads.get(table, 0), table


@pytest.mark.parametrize("old_format", [1])
@pytest.mark.parametrize(
    "obstacle",
    [
        "function charge() returns bigint return (weir.deduct_credits('u', 1)).balance",
        "view charge as select * from weir.try_spend_rate_limit('k', 1, '1 hour')",
    ],
)
def test_an_object_in_the_way_is_named_and_nothing_changes(weir_cluster, old_dsn, old_db, obstacle):
    old_db.run(f"create {obstacle}")
    before = schema_dump(weir_cluster, old_dsn)
    with pytest.raises(
        WeirError, match=f"{obstacle.split()[0]} .*charge.* uses function"
    ) as caught:
        migrate(old_dsn)
    assert caught.value.code == "upgrade_blocked"
    assert schema_dump(weir_cluster, old_dsn) == before


@every_format
def test_a_lifecycle_whose_table_is_gone_is_named_and_stops_nothing(
    old_dsn, old_db, filled_at, caplog
):
    old_db.run("drop table listings cascade")
    assert migrate(old_dsn)
    assert '"listing"' in caplog.text


@every_format
def test_a_schema_only_copy_upgrades(weir_cluster, old_dsn, empty_dsn, old_format):
    dump = [weir_cluster.binaries / "pg_dump", "--schema-only", "--no-owner", old_dsn]
    psql(weir_cluster, empty_dsn, input=subprocess.check_output(dump))
    assert len(migrate(empty_dsn)) == latest_version() - old_format
    pgweir("doctor", "--dsn", empty_dsn)


@pytest.mark.parametrize("old_format", [2])
def test_an_open_ticket_that_reserved_nothing_can_report_and_settle(old_db, old_dsn):
    old_db.call("add_credits", "org", 100)
    asked = {"credits": {"owner": "org", "amount": 0, "spender": ["key"]}}
    tickets = [old_db.call("admit", asked, description="chat").ticket for _ in range(2)]
    migrate(old_dsn)
    assert old_db.call("settle_admission", tickets[0], 7).balance == 93
    old_db.call("report_usage", tickets[1], 3)
    with Clock(old_dsn) as clock:
        clock.advance("1 hour")
        assert old_db.call("deduct_credits", "org", 1).balance == 89
    paid = "select description, spender from weir.credit_entries where kind = 'capture'"
    assert old_db.rows(paid) == [("chat", ["key"])] * 2
    assert old_db.call_rows("verify_credits") == []
