"""A format 1 database, with everything that it can hold, through each way to upgrade."""

import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from psycopg.types.json import Jsonb
from sqlalchemy import NullPool, create_engine

from pgweir import WeirError
from pgweir.contrib.sqlalchemy import install
from pgweir.schema import install_sql, latest_version, migrate
from pgweir.testing import Clock
from tests.listings import Listings
from tests.support import Db, psql, raises, schema_dump

HERE = Path(__file__).parent
DJANGO = """
import sys, django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict
dsn = conninfo_to_dict(sys.argv[1])
engine = "django.db.backends.postgresql"
settings.configure(DATABASES={"default": dict(ENGINE=engine, NAME=dsn.pop("dbname"), OPTIONS=dsn)})
django.setup()
from django.db import connection
from pgweir.contrib.django.operations import InstallWeir
with connection.schema_editor() as editor:
    InstallWeir().database_forwards("shop", editor, None, None)
"""


def command(dsn, *arguments):
    return subprocess.check_output([sys.executable, "-m", "pgweir", *arguments, "--dsn", dsn])


def by_migrate(cluster, dsn):
    assert command(dsn, "migrate").startswith(b"Applied pgweir_0002")


def by_printed_sql(cluster, dsn):
    script = subprocess.check_output([sys.executable, "-m", "pgweir", "sql", "--after", "1"])
    psql(cluster, dsn, input=script)


def by_django(cluster, dsn):
    subprocess.run([sys.executable, "-c", DJANGO, dsn], check=True)


def by_alembic(cluster, dsn):
    url = dsn.replace("postgresql", "postgresql+psycopg", 1)
    with create_engine(url, poolclass=NullPool).begin() as connection:
        Operations(MigrationContext.configure(connection)).execute(install())


@pytest.fixture
def clock(old_dsn):
    with Clock(old_dsn) as clock:
        yield clock


@pytest.fixture
def roles(old_db, clock):
    """Fills the database, and returns the name of a role at each level."""
    old_db.run((HERE / "format_1.sql").read_text())
    roles = {level: f"{level}_{secrets.token_hex(4)}" for level in ("read", "use", "manage")}
    for level, role in roles.items():
        old_db.run(f"create role {role} login; grant all on listings to {role}")
        old_db.call("grant_access", role, level)
    return roles


def answers(db):
    views = db.column("select viewname from pg_views where schemaname = 'reports'")
    return {
        view: db.column(f"select to_jsonb(v) from reports.{view} v order by 1") for view in views
    }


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
        complete(db, db.call_rows("claim_jobs", "new worker", 100))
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


@pytest.mark.parametrize("upgrade", [by_migrate, by_printed_sql, by_django, by_alembic])
def test_all_is_kept_and_work_in_flight_finishes(
    weir_cluster, old_dsn, old_db, clock, roles, upgrade
):
    before = answers(old_db)
    assert all(before.values())
    upgrade(weir_cluster, old_dsn)

    assert old_db.call("schema_version") == latest_version()
    assert answers(old_db) == before
    command(old_dsn, "doctor")
    command(old_dsn, "credits", "verify")

    with Db.open(old_dsn, user=roles["read"]) as reader, raises("42501"):
        reader.call("deduct_credits", "ann", 1)
    with Db.open(old_dsn, user=roles["use"]) as app:
        assert not app.call("try_spend_rate_limit", "api", 2, "1 hour").ok
        assert not app.call("try_acquire_lease", "export", "1 hour").ok
        finish_lifecycles(app, clock)
    with Db.open(old_dsn, user=roles["manage"]) as operator:
        for finish in (finish_running_jobs, finish_credits, finish_jobs, finish_schedules):
            finish(operator, clock)
    assert old_db.call_rows("verify_credits") == []


def test_an_upgraded_schema_equals_a_new_one(weir_cluster, weir_dsn, old_dsn):
    migrate(old_dsn)
    assert schema_dump(weir_cluster, old_dsn) == schema_dump(weir_cluster, weir_dsn)


def test_the_ledger_is_neither_rewritten_nor_read(old_db, roles):
    ledger = """
        select relname, pg_relation_filenode(relid), seq_tup_read + idx_tup_fetch
        from pg_stat_xact_user_tables
        where relname in ('credit_entries', 'credit_draws', 'credit_requests', 'credit_holds',
                          'credit_subtotals', 'history') order by 1"""
    unsettled = old_db.value("select count(*) from weir.credit_holds where captured is null")
    assert 0 < unsettled < old_db.value("select count(*) from weir.credit_holds")
    with old_db.transaction():
        old_db.run("set local enable_seqscan = off")  # as the planner chooses for a large table
        expected = [
            (table, file, read + (unsettled if table == "credit_holds" else 0))
            for table, file, read in old_db.rows(ledger)
        ]
        old_db.run(install_sql())
        assert old_db.rows(ledger) == expected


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
    with pytest.raises(WeirError, match=f"{obstacle.split()[0]} charge.* uses function") as caught:
        migrate(old_dsn)
    assert caught.value.code == "upgrade_blocked"
    assert schema_dump(weir_cluster, old_dsn) == before


def test_a_lifecycle_whose_table_is_gone_is_named_and_stops_nothing(old_dsn, old_db, roles, caplog):
    old_db.run("drop table listings cascade")
    assert migrate(old_dsn)
    assert '"listing"' in caplog.text


def test_a_schema_only_copy_of_format_1_upgrades(weir_cluster, old_dsn, empty_dsn):
    dump = subprocess.check_output([weir_cluster.binaries / "pg_dump", "--schema-only", old_dsn])
    psql(weir_cluster, empty_dsn, input=dump)
    assert len(migrate(empty_dsn)) == latest_version() - 1
    command(empty_dsn, "doctor")
