"""A move to another server by logical replication, with two real servers."""

import subprocess
from types import SimpleNamespace

import pytest

from pgweir.cluster import Cluster
from pgweir.schema import migrate
from pgweir.testing import new_database
from tests.listings import TABLE, Listings, limit, problems, quota
from tests.support import Db, psql, race, wait_until

RULES = {
    "active": quota(5, "user_id") | {"ttl": "1 day", "expires_via": "expire"},
    "publish": {"rate_limits": [limit(9)], "enqueues": ["index"]},
}
SETTINGS = {"wal_level": "logical", "fsync": "off", "wal_retrieve_retry_interval": "20ms"}


@pytest.fixture(scope="module")
def servers():
    with Cluster(SETTINGS) as old, Cluster(SETTINGS) as new:
        yield old, new


@pytest.fixture
def move(servers):
    """A database in use, and on the other server, a copy of its schema."""
    old, new = servers
    with new_database(old) as old_name, new_database(new) as new_name:
        old_dsn, new_dsn = old.dsn(old_name), new.dsn(new_name)
        migrate(old_dsn)
        with Db.open(old_dsn) as source, Db.open(new_dsn) as target:
            source.run(TABLE)
            listings = Listings(source)
            listings.define(**RULES)
            listings.add(1, 2)
            listings.apply(1, "publish")
            source.call("add_credits", "u", 100), source.call("redact_actor", "ann")
            dump = subprocess.check_output([old.binaries / "pg_dump", "--schema-only", old_dsn])
            psql(new, new_dsn, input=dump)
            yield SimpleNamespace(old=source, new=target, old_dsn=old_dsn, new_dsn=new_dsn)
            target.run("drop subscription if exists move")


def subscribe(move, tables="all tables"):
    move.old.run(f"create publication move for {tables}")
    move.new.run(f"create subscription move connection '{move.old_dsn}' publication move")
    errors = "select sync_error_count + apply_error_count from pg_stat_subscription_stats"
    copied = "select bool_and(srsubstate = 'r') from pg_subscription_rel"
    wait_until(lambda: move.new.value(errors) or move.new.value(copied))
    assert move.new.value(errors) == 0


def cut_over(move):
    move.old.call("add_credits", "last write", 1)
    wait_until(lambda: move.new.call("credit_balance", "last write"))
    move.new.run("drop subscription move")


def test_no_id_is_used_again_and_every_rule_holds(move, cli):
    subscribe(move)
    deleted = move.old.call("enqueue_job", "a").job_id
    move.old.call("delete_job", deleted)
    migrate(move.new_dsn)
    doctor = cli("doctor", "--dsn", move.new_dsn)
    assert (doctor.returncode, "is a subscriber" in doctor.stdout) == (0, True)
    cut_over(move)

    ids = race(move.new_dsn, 8, lambda db, _: db.call("enqueue_job", "a").job_id)
    assert len(set(ids)) == 8 and min(ids) > deleted
    listings = Listings(move.new)
    listings.apply(2, "publish", "close")
    moves = move.new.call_rows("subject_history", "listing", "2")
    assert [row.transition for row in moves] == ["close", "publish", None]
    assert listings.undo(2) == []
    move.new.call("redact_actor", "bob")
    assert move.new.call("deduct_credits", "u", 1).balance == 99
    assert problems(move.new) == move.new.call_rows("verify_credits") == []


def test_migrating_before_the_subscription_does_not_break_its_first_copy(move):
    assert "pgweir migrate" in problems(move.new)[0]
    migrate(move.new_dsn)
    move.new.call("grant_access", "pg_signal_backend", "read")
    subscribe(move)
    for table in "receipt_secret", "lifecycles", "sweep_progress":
        query = f"table weir_private.{table}"
        assert move.new.rows(query) == move.old.rows(query)
    cut_over(move)
    assert Listings(move.new).attempt(2, "publish") == problems(move.new) == []


def test_tables_that_were_left_out_are_found_and_migrate_writes_nothing(move):
    subscribe(move, "table weir_private.credit_entries")
    migrate(move.new_dsn)
    assert move.new.rows("table weir.lifecycles") == []
    (problem,) = problems(move.new)
    assert "are in no subscription" in problem


def test_a_definition_that_changed_during_the_move_is_found_and_mended(move):
    subscribe(move)
    Listings(move.old).define(**RULES, close={"requires_reason": True})
    cut_over(move)
    (problem,) = problems(move.new)
    assert "was defined again" in problem
    migrate(move.new_dsn)
    assert problems(move.new) == []
    assert Listings(move.new).attempt(1, "close") == ["reason_required"]


@pytest.mark.parametrize("ids", ["history_ids", "job_ids", "schedule_ids", "redaction_ids"])
def test_a_sequence_that_was_set_too_low_is_found_and_mended(db, listings, ids):
    listings.define(**RULES)
    listings.add(1)
    listings.apply(1, "publish")
    db.call("redact_actor", "ann")
    assert problems(db) == []
    db.run(f"alter sequence weir_private.{ids} restart with 1")
    (problem,) = problems(db)
    assert ids in problem
    db.call("skip_used_ids")
    assert problems(db) == []


def test_every_table_and_sequence_is_fit_for_a_move(db):
    assert not db.column("""
        select relname from pg_class c
        where relnamespace = 'weir_private'::regnamespace and relkind = 'r'
          and not exists (select from pg_index where indrelid = c.oid and indisprimary)""")
    # No step is ever committed, and a lifecycle's number is checked before it is used.
    assert db.column("""
        select sequencename from pg_sequences
        where schemaname = 'weir_private' and start_value > 0 order by 1""") == [
        "lifecycles_number_seq",
        "quota_bounds_step_seq",
    ]
