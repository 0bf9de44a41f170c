from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

from tests.jobs.support import RATE, claim, finish, job
from tests.support import collide, every_isolation, race, raises

HOUR = timedelta(hours=1)


def add(db, args=None, name="a", **options):
    return db.call("enqueue_job", name, args or {}, dedupe_key="k", **options)


def test_a_key_belongs_to_its_jobs_name(db):
    results = [add(db, name=name) for name in ("send", "delete", "send", "delete")]
    assert [tuple(r) for r in results] == [(1, True), (2, True), (1, False), (2, False)]


@pytest.mark.parametrize("hours", [(0, 24), (24, 0), (1, 2), (2, 1)])
@pytest.mark.parametrize("priorities", [(1, 5), (5, 1)])
def test_each_kind_of_fold(db, weir_clock, hours, priorities):
    times = [weir_clock.now() + HOUR * n for n in hours]
    expected = {"keep": (0, min(times)), "replace": (1, min(times)), "debounce": (1, times[1])}
    for mode, (n, run_at) in expected.items():
        for call in (0, 1):
            options = {"run_at": times[call], "priority": priorities[call], "on_duplicate": mode}
            twin = add(db, {"n": call}, mode, **options)
        folded = job(db, twin.job_id)
        assert (folded.args, folded.run_at, folded.priority) == ({"n": n}, run_at, 5)
        assert len(claim(db, jobs=[mode])) == (run_at == weir_clock.now())


def test_new_arguments_get_all_the_attempts_and_leave_the_old_gate(db):
    add(db, {"n": 1}, limit_key="r")
    db.call("spend_rate_limit", "r", 2, "1 minute", 2)
    finish(db, claim(db), "failed", **RATE)
    add(db, priority=1)
    assert claim(db) == []
    add(db, {"n": 2}, on_duplicate="replace")
    assert [(j.args, j.attempt) for j in claim(db)] == [({"n": 2}, 1)]


def test_a_job_debounced_at_a_gate_keeps_its_new_time(db, weir_clock):
    add(db, limit_key="r")
    db.call("spend_rate_limit", "r", 2, "1 minute", 2)
    finish(db, claim(db), "deferred", **RATE)
    add(db, limit_key="r", on_duplicate="debounce", run_at=weir_clock.now() + HOUR)
    weir_clock.advance("59 minutes")
    assert claim(db) == []
    weir_clock.advance("1 minute")
    assert len(claim(db)) == 1


@every_isolation
@pytest.mark.parametrize("mode", ["keep", "replace"])
def test_racing_folds_lose_no_time_or_priority(db, weir_dsn, weir_clock, isolation, mode):
    now = weir_clock.now()
    race(
        weir_dsn,
        8,
        lambda racer, n: add(racer, priority=n, run_at=now + HOUR * n, on_duplicate=mode),
        isolation,
    )
    assert db.rows("select priority, run_at from weir.jobs") == [(7, now)]


def test_a_job_that_is_being_claimed_keeps_its_arguments(db, weir_dsn):
    add(db, {"n": 1})
    collide(weir_dsn, claim, lambda rival: add(rival, {"n": 2}, on_duplicate="replace"))
    assert db.column("select args -> 'n' from weir.jobs order by job_id") == [1, 2]


@pytest.mark.parametrize("item", [{"on_duplicate": "replace"}, {"on_duplicate": "drop"}])
def test_on_duplicate_needs_a_known_value_and_a_key(db, item):
    with raises("22023", "invalid_on_duplicate"):
        db.call_rows("enqueue_jobs", Jsonb([{"job": "a", **item}]))


def test_from_python_singly_and_in_a_batch(weir):
    first = weir.enqueue("a", {"n": 1}, dedupe_key=7)
    weir.enqueue("a", {"n": 2}, dedupe_key=7, on_duplicate="replace")
    assert weir.get_job(first.job_id).args == {"n": 2}
    weir.enqueue_many([{"job": "a", "args": {"n": 3}, "dedupe_key": 7, "on_duplicate": "debounce"}])
    assert [j.args for j in weir.list_jobs()] == [{"n": 3}]


@pytest.mark.parametrize("mode", ["keep", "replace", "debounce"])
@pytest.mark.parametrize("ending", ["failed", "deferred"])
@pytest.mark.parametrize("twin_has_run", [False, True])
def test_stale_arguments_do_not_come_back(db, mode, ending, twin_has_run):
    add(db, {"n": 1}, on_duplicate=mode)
    stale = claim(db)
    add(db, {"n": 2}, on_duplicate=mode)
    if twin_has_run:
        finish(db, claim(db), "completed")
    finish(db, stale, ending)
    expected = ("pending", None) if mode == "keep" else ("skipped", "superseded by job 2")
    assert (job(db).status, job(db).reason) == expected


def test_an_older_twin_supersedes_nothing(db):
    add(db, on_duplicate="replace")
    finish(db, claim(db), "completed")
    add(db)
    finish(db, claim(db), "failed")
    assert job(db, 2).status == "pending"
