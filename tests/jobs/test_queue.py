import json
from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from pgweir.schema import migrate
from tests.jobs.support import RATE, claim, enqueue, finish, job
from tests.support import MICROSECOND, collide, every_isolation, race, raises


def test_claims_go_by_priority_then_time_and_skip_what_is_not_theirs(db, weir_clock):
    db.call("enqueue_job", "a")
    db.call("enqueue_job", "a", queue="other", priority=5)
    db.call("enqueue_job", "a", priority=9, run_at=weir_clock.now() + MICROSECOND)
    db.call("enqueue_job", "unknown", priority=9)
    db.call("enqueue_job", "a", queue="paused", priority=9)
    db.call("pause_queue", "paused")
    assert [claim(db, 1, jobs=["a"])[0].job_id for _ in range(2)] == [2, 1]
    weir_clock.advance(MICROSECOND)
    assert claim(db, jobs=["a"], queues=["other"]) == []
    assert [j.job_id for j in claim(db, jobs=["a"])] == [3]
    db.call("resume_queue", "paused")
    assert {j.job_id for j in claim(db)} == {4, 5}


def test_an_open_claim_holds_only_the_jobs_that_it_took(db, connect, weir_clock):
    kinds = [{"job": f"job{n % 3}", "queue": f"queue{n % 2}"} for n in range(30)]
    db.call_rows("enqueue_jobs", Jsonb(kinds))
    with db.transaction():
        assert {j.job_id for j in claim(db, 20)} == set(range(1, 21))
        assert {j.job_id for j in claim(connect(), 2)} == {21, 22}


@every_isolation
def test_no_job_is_claimed_twice(db, weir_dsn, isolation):
    db.call_rows("enqueue_jobs", Jsonb([{"job": "a"}] * 60))
    claims = race(weir_dsn, 12, lambda racer, _: claim(racer, 5), isolation)
    assert sorted(j.job_id for jobs in claims for j in jobs) == list(range(1, 61))


def test_backoff_doubles_up_to_an_hour_and_ends_in_burial(db, weir_clock):
    db.call("enqueue_job", "a", max_attempts=4, backoff="25 minutes")
    for attempt, minutes in enumerate([25, 50, 100], start=1):
        finish(db, claim(db), "failed", error=f"error {attempt}")
        wait = (job(db).run_at - weir_clock.now()) / timedelta(minutes=1)
        assert 0.75 <= wait / min(minutes, 60) <= 1.25
        assert claim(db) == []
        weir_clock.set(job(db).run_at)
    finish(db, claim(db), "failed", error="error 4")
    assert (job(db).status, job(db).last_error, len(job(db).errors)) == ("buried", "error 4", 4)
    db.call("retry_job", 1)
    assert claim(db)[0].attempt == 1


def test_after_fifty_deferrals_the_first_failure_gets_the_first_step(db, weir_clock):
    db.call("enqueue_job", "a")
    for _ in range(50):
        finish(db, claim(db), "deferred")
    finish(db, claim(db), "failed")
    assert job(db).attempts == 1
    assert 1.5 <= (job(db).run_at - weir_clock.now()).total_seconds() <= 2.5


def test_a_lapsed_claim_is_fenced_out_and_spends_its_attempt(db, weir_clock):
    db.call("enqueue_job", "a", max_attempts=2)
    first = claim(db)
    fence = Jsonb([{"job_id": 1, "claim": first[0].claim}])
    weir_clock.advance("29 seconds")
    assert db.call("renew_jobs", fence) == 1
    weir_clock.advance("30 seconds")
    assert finish(db, first, "completed") == db.call_rows("renew_jobs", fence) == []
    assert claim(db)[0].recovered
    assert finish(db, first, "completed") == finish(db, first, "failed") == []
    weir_clock.advance("30 seconds")
    db.run("call weir.sweep()")
    assert (job(db).status, "lapsed" in job(db).last_error) == ("buried", True)


@every_isolation
def test_racing_enqueues_fold_into_one_job(weir_dsn, isolation):
    results = race(
        weir_dsn, 10, lambda db, _: db.call("enqueue_job", "a", dedupe_key="k"), isolation
    )
    assert (len({r.job_id for r in results}), sum(r.created for r in results)) == (1, 1)


def test_a_job_that_was_folded_into_waits_for_the_callers_commit(db, connect):
    db.call("enqueue_job", "a", dedupe_key="k")
    with db.transaction():
        assert not db.call("enqueue_job", "a", dedupe_key="k").created
        assert claim(connect()) == []


def test_nothing_is_folded_into_a_job_that_is_being_claimed(db, weir_dsn):
    db.call("enqueue_job", "a", dedupe_key="k")
    _, second = collide(weir_dsn, claim, lambda c: c.call("enqueue_job", "a", dedupe_key="k"))
    assert second.created


@pytest.mark.parametrize("ending", ["failed", "deferred", "lapsed"])
def test_a_job_can_come_back_while_its_twin_waits(db, weir_clock, ending):
    db.call("enqueue_job", "a", dedupe_key="k")
    running = claim(db)
    assert db.call("enqueue_job", "a", dedupe_key="k").created
    if ending != "lapsed":
        finish(db, running, ending)
    weir_clock.advance("1 minute")
    assert len(finish(db, claim(db), "completed")) == 2


def test_a_throttled_backlog_is_parked_once_and_let_out_as_there_is_room(db, weir_clock):
    def versions():
        return set(db.column("select (job_id, xmin)::text from weir_private.jobs"))

    db.call_rows("enqueue_jobs", Jsonb([{"job": "a", "limit_key": "r"}] * 100))
    db.call("spend_rate_limit", "r", 2, "1 minute", 2)
    finish(db, claim(db, 1), "deferred", **RATE)
    db.call("enqueue_job", "a", limit_key="other")
    assert [j.job_id for j in claim(db)] == [101]
    assert (job(db, 50).status, job(db, 50).run_at) == ("pending", weir_clock.advance("1 minute"))

    before = versions()
    assert {j.job_id for j in claim(db)} == {1, 2, 101}
    assert len(versions() - before) == 3


def test_a_job_that_pays_for_a_refusal_waits_for_the_limit_with_the_rest(db, weir_clock):
    enqueue(db, "a", [{}] * 6, limit_key="r")
    db.call("spend_rate_limit", "r", 2, "1 minute", 2)
    finish(db, claim(db, 1), "failed", **RATE)
    weir_clock.advance("59 seconds")
    assert (claim(db), db.call("has_jobs")) == ([], True)
    assert db.column("select attempts from weir.jobs order by job_id") == [1, 0, 0, 0, 0, 0]
    weir_clock.advance("1 second")
    assert len(claim(db)) == 2


def test_an_enqueue_takes_part_in_a_two_phase_commit():
    with Cluster({"max_prepared_transactions": "1", "fsync": "off"}) as cluster:
        migrate(cluster.dsn())
        with connect(cluster.dsn()) as db:
            for decision, claims in [("rollback", 0), ("commit", 2)]:
                db.execute("""
                    begin;
                    select weir.enqueue_jobs('[{"job": "a"}]'), weir.resume_queue('default');
                    select weir.retry_job(job_id) from weir.enqueue_job('a', dedupe_key => 'k');
                    prepare transaction 'order'""")
                assert db.execute("select weir.claim_jobs('w', 9)").rowcount == 0
                db.execute(f"{decision} prepared 'order'")
                assert db.execute("select weir.claim_jobs('w', 9)").rowcount == claims


def test_labelling_parks_jobs_without_claiming_them(db):
    db.call_rows("enqueue_jobs", Jsonb([{"job": "a"}] * 3))
    db.call("spend_rate_limit", "r", 2, "1 minute", 2)
    finish(db, claim(db, 1), "deferred", **RATE)
    assert len(db.call_rows("unlabelled_jobs", "a")) == 2
    labels = [{"job_id": 2, "limit_key": "r"}, {"job_id": 3, "limit_key": "s"}]
    assert db.call("label_jobs", Jsonb(labels)) == 2
    assert [j.job_id for j in claim(db)] == [3]


def test_the_sweep_removes_finished_jobs_but_not_buried_ones(db, weir_clock):
    for outcome in ("completed", "skipped", "buried"):
        db.call("enqueue_job", "a")
        finish(db, claim(db), outcome)
    db.call("configure", keep_finished_jobs="1 hour")
    for wait, left in [("59 minutes", 3), ("1 minute", 1)]:
        weir_clock.advance(wait)
        db.run("call weir.sweep()")
        assert db.value("select count(*) from weir.jobs") == left


@pytest.mark.parametrize(
    ("item", "code"),
    [
        ({}, "missing_argument"),
        ({"job": "a", "args": [1]}, "invalid_args"),
        ({"job": "a", "args": {"a": "x" * 2**20}}, "document_too_large"),
        ({"job": "a", "max_attempts": 0}, "invalid_max_attempts"),
        ({"job": "a", "run_at": "infinity"}, "invalid_instant"),
        ({"job": "a", "phase": "completed"}, "unknown_key"),
    ],
)
def test_a_bad_job_is_named_by_its_position(db, item, code):
    with raises("22023", code) as error:
        db.call_rows("enqueue_jobs", Jsonb([{"job": "a"}, item]))
    assert error.detail["position"] == 2


def test_the_operators_commands(db, cli):
    db.call("enqueue_job", "a", {"n": 1})
    finish(db, claim(db), "buried", error="Oops: \x1b[2J\n  at pay (app.js:1)")
    assert "Oops: \\x1b[2J" in cli("jobs", "list", "--status", "buried").stdout
    assert "Oops: \\x1b[2J" in cli("jobs", "show", 1).stdout
    cli("jobs", "retry", 1), cli("jobs", "pause")
    assert claim(db) == []
    cli("jobs", "resume"), cli("jobs", "cancel", 1)
    assert json.loads(cli("jobs", "show", 1, "--json").stdout)["reason"] == "cancelled"
    assert "is cancelled" in cli("jobs", "cancel", 1).stderr
    cli("jobs", "delete", 1)
    assert "no job 1" in cli("jobs", "show", 1).stderr
