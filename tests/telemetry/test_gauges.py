import subprocess
import sys
from http.client import HTTPConnection

import pytest
from psycopg.conninfo import make_conninfo
from psycopg.types.json import Jsonb

from tests.jobs.support import claim, enqueue, finish


def gauge(db, name, label=""):
    return dict(
        db.rows("select labels ->> %s, value from weir.gauges where name = %s", label, name)
    )


def test_a_reader_sees_jobs_by_state_and_open_breakers(db, login):
    enqueue(db, "mail", [{}] * 6)
    done, buried, parked, _ = claim(db, 4)
    finish(db, [done], "completed")
    finish(db, [buried], "buried", error="no")
    db.call("record_failure", "secret", "1 hour")
    db.call("record_failure", "other", "1 hour")
    limit = {"limit_key": "b", "waits_for": {"breaker": "secret", "max_failures": 1}}
    finish(db, [parked], "deferred", **limit)
    enqueue(db, "mail", [{}], run_at="2999-01-01T00:00:00Z")

    reader = login("read")
    states = {"due": 2, "scheduled": 1, "throttled": 1, "running": 1, "buried": 1}
    assert gauge(reader, "jobs", "state") == states
    assert gauge(reader, "open_breakers") == {None: 1}
    assert gauge(reader, "failing_breakers") == {None: 2}
    assert "secret" not in str(reader.rows("select * from weir.gauges"))


def test_gauges_follow_the_clock_with_no_worker_or_sweep(db, weir_clock):
    db.run("create table posts (id text primary key, status text)")
    definition = {"name": "post", "table": "posts", "key": "id", "column": "status"}
    definition |= {"initial": "draft", "states": {"draft": {}, "live": {}}}
    definition |= {"transitions": {"publish": {"from": ["draft"], "to": "live", "run_by": "any"}}}
    db.call("define_lifecycle", Jsonb(definition))
    db.run("insert into posts (id) values ('a')")
    soon = db.value("select weir_private.now() + interval '1 minute'")
    db.call("schedule_transition", "post", "a", "publish", soon)
    db.call("enqueue_job", "mail", run_at=soon)
    db.call("add_credits", "ann", 5)
    db.call("hold_credits", "ann", 5, "1 minute")
    assert gauge(db, "open_holds") == {None: 1}
    assert gauge(db, "overdue_schedules", "lifecycle") == {"post": 0}
    assert gauge(db, "queue_age_seconds", "queue") == {"default": 0}

    weir_clock.advance("11 minutes")
    assert gauge(db, "open_holds") == {None: 0}
    assert gauge(db, "overdue_schedules", "lifecycle") == {"post": 1}
    assert gauge(db, "jobs", "state") == {"due": 1}
    assert gauge(db, "queue_age_seconds", "queue")["default"] >= 600


@pytest.mark.quick
def test_the_command_serves_on_loopback_and_outlives_a_fault(db, weir_dsn, cli):
    enqueue(db, "mail", [{}])
    command = [sys.executable, "-m", "pgweir", "metrics", "--port=0", "--dsn", weir_dsn]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            *_, host, _, port = server.stdout.readline().split()
            assert host == "127.0.0.1,"

            def scrape():
                connection = HTTPConnection("127.0.0.1", int(port))
                connection.request("GET", "/metrics")
                with connection.getresponse() as response:
                    return response.read().decode()

            assert 'pgweir_jobs{job_name="mail",queue="default",state="due"} 1.0' in scrape()
            assert "cannot listen" in cli("metrics", "--port", port).stderr
            db.run("drop view weir.gauges")
            assert "pgweir_up 0.0" in scrape()
        finally:
            server.terminate()
    assert server.returncode == 0


def test_the_command_needs_only_the_monitor_level(db, login, weir_dsn, cli):
    enqueue(db, "mail", [{}])
    dsn = make_conninfo(weir_dsn, user=login("monitor").info.user)
    assert "pgweir_up 1.0" in cli("metrics", "--once", "--dsn", dsn).stdout


def test_the_command_shows_tickets_and_usage_and_explains_each_gauge(db, cli):
    request = {"credits": {"owner": "ann", "amount": 0, "bucket": "tokens"}}
    db.call("report_usage", db.call("admit", request).ticket, 3)
    db.call("settle_admission", db.call("admit", request).ticket, 7)
    lines = cli("metrics", "--once").stdout.splitlines()
    assert {
        "pgweir_open_tickets 1.0",
        'pgweir_reported_usage{bucket="tokens"} 3.0',
        'pgweir_unpaid_usage{bucket="tokens"} 7.0',
    } <= set(lines)
    assert all(line.split()[3:] for line in lines if line.startswith("# HELP"))
