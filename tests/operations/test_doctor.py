import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgweir.schema import latest_version
from tests.listings import quota
from tests.support import wait_until


def findings(db):
    return [(row.topic, row.severity) for row in db.call_rows("check_health")]


def test_a_new_database_is_healthy(cli):
    report = cli("doctor", "--json")
    assert (report.returncode, json.loads(report.stdout)) == (
        0,
        {"healthy": True, "schema_version": latest_version(), "findings": []},
    )


@pytest.mark.parametrize(
    ("fault", "topic", "severity"),
    [
        ("insert into listings values (1, 1, 'active')", "sweep", "problem"),
        ("select weir.spend_rate_limit('k', 1, '1 second')", "sweep", "warning"),
        ("select weir.enqueue_job('a')", "queue", "problem"),
        ("select weir.enqueue_job('a'), weir.claim_jobs('w')", "queue", "problem"),
        ("select weir.enqueue_job('a'), weir.pause_queue('default')", "queue", "warning"),
        ('alter table listings disable trigger "!weir_1_guard"', "triggers", "problem"),
        ('drop trigger "!weir_1_quota_insert" on listings', "triggers", "problem"),
        ("alter table listings rename to ads", "triggers", "problem"),
        ("alter table weir_private.credit_entries disable trigger user", "triggers", "problem"),
        ("drop index by_user", "indexes", "warning"),
        ("grant execute on function weir.add_credits to public", "grants", "problem"),
    ],
)
def test_each_fault_is_found(listings, db, weir_clock, cli, fault, topic, severity):
    db.run("create index by_user on listings (user_id)")
    listings.define(active=quota(1, "user_id") | {"ttl": "1 second", "expires_via": "expire"})
    assert findings(db) == []
    db.run(fault)
    weir_clock.advance("6 minutes")
    assert findings(db) == [(topic, severity)]
    if topic == "queue":
        report = cli("doctor")
        assert (report.returncode, f"queue: {severity}" in report.stdout) == (
            severity == "problem",
            True,
        )


def test_defining_again_mends_the_triggers(listings, db):
    listings.define()
    db.run("alter table listings disable trigger user")
    assert listings.define().changed
    assert findings(db) == []


def test_a_role_that_later_reads_all_data_is_found(db, login):
    db.run(f"grant pg_read_all_data to {login('use').info.user}")
    assert findings(db) == [("grants", "problem")]


def test_who_blocks_whom(db, connect):
    holder, waiter = connect(), connect()
    with ThreadPoolExecutor() as threads, holder.transaction():
        holder.call("add_credits", "u", 1)
        threads.submit(waiter.call, "add_credits", "u", 1)
        (found,) = wait_until(lambda: db.call_rows("check_health"))
    assert (
        f"{waiter.info.backend_pid} (postgres) is blocked by process {holder.info.backend_pid}"
        in found.message
    )
