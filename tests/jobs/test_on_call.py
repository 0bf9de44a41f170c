"""Declared options, burials, why a job waits, and acting on many jobs."""

import json

import psycopg
import pytest
from psycopg.types.json import Jsonb

from pgweir import InvalidArgument
from pgweir.testing import run_due_jobs
from tests.jobs.support import RATE, claim, enqueue, finish, statuses
from tests.support import wait_until


def test_declared_options_hold_wherever_a_job_is_enqueued(jobs, db, listings):
    def placed():
        return db.rows("select queue, priority, max_attempts from weir.jobs order by job_id")

    db.call("enqueue_job", "bill", run_at="2999-01-01Z")
    db.call("enqueue_job", "bill", priority=0, run_at="2999-01-01Z")
    jobs.job(name="bill", queue="billing", priority=9, max_attempts=7)(lambda **args: None)
    run_due_jobs(jobs)
    assert placed() == [("billing", 9, None), ("billing", 0, None)]

    listings.define(publish={"enqueues": ["bill"]})
    listings.add(1), listings.apply(1, "publish")
    credits = jobs.weir.credits("ann")
    credits.add(10), credits.watch(below=5, job="bill"), credits.deduct(6)
    db.call("enqueue_job", "bill"), enqueue(db, "bill", [{}]), jobs.weir.enqueue("bill")
    db.call("enqueue_job", "bill", queue="default", priority=0, max_attempts=1)
    assert placed()[2:] == [("billing", 9, 7)] * 5 + [("default", 0, 1)]


def test_each_burial_reaches_sentry_and_the_hook_once(db, worker, tmp_path, monkeypatch):
    monkeypatch.setenv("BURIALS", str(path := tmp_path / "burials"))
    enqueue(db, "abandoned", [{}], max_attempts=1)
    claim(db, ttl="0.01 seconds")  # by a worker that is never heard of again
    names = ["dies", "gives_up", "hangs", "raises"]
    db.call_rows("enqueue_jobs", Jsonb([{"job": name} for name in names]))
    assert worker("--until-empty", app="burial_app").wait() == 0
    assert sorted(map(json.loads, path.read_text().splitlines())) == [
        *(["hook", name] for name in ["abandoned", *names]),
        ["sentry", "abandoned", "JobLost", None],
        ["sentry", "dies", "JobLost", None],
        ["sentry", "gives_up", "PermanentFailure", "gives_up"],
        ["sentry", "hangs", "JobTimeout", None],
        ["sentry", "raises", "KeyError", "raises"],
    ]


def test_a_job_says_when_it_started_and_what_it_waits_for(db, weir, weir_clock):
    def waiting_for(name, outcome=None, **more):
        job_id = weir.enqueue(name, **{} if outcome else more).job_id
        if outcome:
            finish(db, claim(db, jobs=[name]), outcome, **more)
            assert weir.get_job(job_id).started_at == weir_clock.now()
        return weir.get_job(job_id).waiting_for

    db.call("declare_jobs", Jsonb([{"job": "known"}])), weir.pause_queue("paused")
    assert waiting_for("known") == "a worker"
    assert waiting_for("mistyped") == "a worker that declares it"
    assert waiting_for("known", queue="paused") == "its queue to be resumed"
    assert waiting_for("a", run_at=weir_clock.now().replace(year=2999)) == "its time"
    assert waiting_for("b", "failed") == "its next attempt"
    assert waiting_for("c", "deferred", reason="why") == "the end of a deferral"
    assert waiting_for("d", "deferred", **RATE) == "room in a rate limit"
    assert waiting_for("e", "completed") is None


def test_a_throttled_backlog_with_no_worker_ages(db, weir_clock):
    enqueue(db, "a", [{}])
    finish(db, claim(db), "deferred", **RATE)
    weir_clock.advance("1 hour")
    assert db.value("select value from weir.gauges where name = 'queue_age_seconds'") == 3600


def test_jobs_are_listed_retried_and_cancelled_by_a_filter(db, weir, cli):
    enqueue(db, "mail", [{"to": "ann", "n": 1}, {"to": "bob", "n": 2}, {"to": "ann", "n": 3}])
    finish(db, claim(db), "buried")
    enqueue(db, "mail", [{"to": "ann"}], run_at="2999-01-01Z")
    assert [job.job_id for job in weir.list_jobs(args={"to": "ann"}, before=4)] == [3, 1]
    assert weir.retry_jobs(job="mail", args={"to": "ann"}) == 2
    assert weir.get_job(4).run_at.year == 2999
    assert "1 job(s) are cancelled" in cli("jobs", "cancel", "--arg", "n=3", "--yes").stdout
    assert statuses(db) == {"pending": 2, "buried": 1, "cancelled": 1}
    for bad in ({}, {"args": {}}, {"status": "completed"}, {"name": "mail"}):
        with pytest.raises((InvalidArgument, TypeError)):
            weir.cancel_jobs(**bad)
    with pytest.raises(InvalidArgument, match="give a status"):
        weir.retry_jobs(group_id=None)
    for limit in (0, 10_001):
        with pytest.raises(InvalidArgument, match="from 1 to 10000"):
            weir.list_jobs(limit=limit)


def test_the_options_of_a_worker_that_has_gone_give_way(db, weir_clock):
    def declare(queue, starting):
        db.call("declare_jobs", Jsonb([{"job": "a", "queue": queue}]), starting)
        return db.value("select queue from weir.declared_jobs")

    assert [declare("new", True), declare("old", True), declare("new", False)][1:] == ["old"] * 2
    for _ in range(2):
        weir_clock.advance("45 seconds")
        assert (declare("old", False), declare("new", False)) == ("old", "old")
    weir_clock.advance("61 seconds")
    assert declare("new", False) == "new"


def test_an_uncommitted_cancel_costs_no_other_job_its_claim(db, weir_dsn, worker):
    enqueue(db, "exclusive", [{"n": 1}, {"n": 2}], max_attempts=1)
    worker("--lease", "2", "--processes", "2")
    wait_until(lambda: statuses(db) == {"running": 2})
    with psycopg.connect(weir_dsn) as canceller:
        canceller.execute("select weir.cancel_job(1)")
        outlives = "select max(claimed_until) > min(claimed_until) + '3 s' from weir.jobs"
        wait_until(lambda: db.value(outlives))
    wait_until(lambda: statuses(db) == {"cancelled": 1, "running": 1})


def test_a_worker_in_sql_gives_early_jobs_their_declared_attempts_and_backoff(db):
    db.call("enqueue_job", "a")
    db.call("declare_jobs", Jsonb([{"job": "a", "max_attempts": 9, "backoff": "1 hour"}]))
    assert [job.max_attempts for job in claim(db, 1)] == [9]
    assert db.value("select backoff = '1 hour' from weir_private.jobs")
