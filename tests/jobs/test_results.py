"""Results, progress, cancelling, and what is kept of a failure."""

import asyncio
import json
from datetime import timedelta
from threading import Timer

import pytest
from psycopg.types.json import Jsonb

from pgweir import AsyncWeir, InvalidArgument
from tests.jobs.support import RATE, claim, enqueue, finish, job
from tests.support import collide, raises


@pytest.fixture
def running(db):
    db.call("enqueue_job", "a")
    return claim(db)


def test_each_job_of_a_batch_gets_its_own_result(db, weir):
    results = [{"rows": 3}, "text", 0, False, None, "x" * 2**20]
    enqueue(db, "a", [{}] * len(results))
    claim(db)
    outcomes = [
        {"job_id": n, "claim": 1, "outcome": "completed", "result": result}
        for n, result in enumerate(results, start=1)
    ]
    assert len(db.call_rows("finish_jobs", Jsonb(outcomes))) == 6
    *stored, too_large = weir.list_jobs()[::-1]
    assert [(j.status, j.result) for j in stored] == [("completed", r) for r in results[:-1]]
    assert (too_large.status, too_large.result) == ("completed", None)
    assert "1048578 bytes" in too_large.reason


def test_progress_belongs_to_the_standing_claim(db, weir_clock, running):
    assert db.call("report_progress", 1, 1, {"done": 1})
    assert job(db).progress == {"done": 1}
    with raises("22023", "document_too_large"):
        db.call("report_progress", 1, 1, {"text": "x" * 16384})
    weir_clock.advance("1 minute")
    claim(db)
    assert not db.call("report_progress", 1, 1, {"done": 2})
    assert job(db).progress is None


@pytest.mark.parametrize(
    "ending", ["cancelled", "failed", "buried", "deferred", "released", "skipped", "lapsed"]
)
def test_a_marked_job_ends_as_cancelled_and_can_be_retried(db, weir_clock, running, ending):
    db.call("cancel_job", 1)
    assert (job(db).status, job(db).cancel_requested) == ("running", True)
    assert [db.column("select weir.jobs_to_stop(%s)", name) for name in "wx"] == [[1], []]
    if ending != "lapsed":
        finish(db, running, ending, **RATE)
    weir_clock.advance("1 hour")
    assert (claim(db), job(db).status, db.call("has_jobs")) == ([], "cancelled", False)

    db.call("retry_job", 1)
    again = claim(db)
    assert db.column("select weir.jobs_to_stop('w')") == []
    finish(db, again, "failed")
    assert job(db).status == "pending"


def test_a_marked_job_that_completes_has_completed(db, running):
    db.call("cancel_job", 1)
    finish(db, running, "completed", result=1)
    assert (job(db).status, job(db).return_value) == ("completed", 1)


def test_a_cancellation_that_meets_a_claim_marks_the_run(db, weir_dsn):
    db.call("enqueue_job", "a")
    collide(weir_dsn, claim, lambda operator: operator.call("cancel_job", 1))
    assert (job(db).status, job(db).cancel_requested) == ("running", True)


def test_waiting_ends_with_the_job_or_the_timeout(db, weir, running):
    with pytest.raises(TimeoutError, match="job 1"):
        weir.wait_for_job(1, timedelta(milliseconds=30))
    (worker := Timer(0.05, lambda: finish(db, running, "completed", result=[1]))).start()
    assert weir.wait_for_job(1).result == [1]
    worker.join()
    for job_id, timeout in [(2, 1), (1, -1), (1, float("nan")), (1, "1 minute")]:
        with pytest.raises(InvalidArgument):
            weir.wait_for_job(job_id, timeout)


def test_waiting_leaves_the_event_loop_free(db, weir_dsn, running):
    async def main():
        async with AsyncWeir(weir_dsn) as weir:
            with pytest.raises(TimeoutError):
                await weir.wait_for_job(1, 0)
            asyncio.get_running_loop().call_later(0.05, finish, db, running, "buried")
            return await weir.wait_for_job(1, 30)

    assert asyncio.run(main()).status == "buried"


@pytest.mark.parametrize(("backoff", "hours"), [("1 hour", 1), ("2 hours", 2)])
def test_a_long_backoff_keeps_its_length_and_its_jitter(db, weir_clock, backoff, hours):
    enqueue(db, "a", [{}] * 50, backoff=backoff)
    for _ in range(2):
        now = weir_clock.advance("1 day")
        finish(db, claim(db, 50), "failed")
        times = db.column("select run_at from weir.jobs")
        waits = {(at - now) / timedelta(hours=hours) for at in times}
        assert len(waits) > 45  # Two may be drawn alike.
        assert 0.75 <= min(waits) < 1 < max(waits) <= 1.25


def test_a_long_error_keeps_both_ends(db, cli, running):
    head = 'Traceback:\n  File "a.py", line 1\n    fail()\nValueError: first\n'
    finish(db, running, "failed", error=head + "more\n" * 9000 + "last")
    error = job(db).last_error
    assert (len(error), error.startswith(head), error.endswith("last")) == (8000, True, True)
    assert "ValueError: first" in cli("jobs", "list").stdout


def test_json_that_python_cannot_handle_spoils_no_page(db, weir, cli):
    texts = ['{"a": ' + "[" * n + "]" * n + "}" for n in (199, 600, 3000)]
    texts.append('{"a": ' + "9" * 9000 + "}")
    for text in texts:
        db.run("select weir.enqueue_job('a', %s::jsonb)", text)
    expected = [json.loads(texts[0]), *({"unparsed_json": text} for text in texts[1:])]
    assert [j.args for j in weir.list_jobs()][::-1] == expected
    assert [j["args"] for j in json.loads(cli("jobs", "list", "--json").stdout)][::-1] == expected


def test_the_commands_show_progress_cancelling_and_the_result(db, cli, running):
    db.call("report_progress", 1, 1, {"done": 7})
    assert '{"done": 7}' in cli("jobs", "list").stdout
    assert "will be stopped" in cli("jobs", "cancel", 1).stdout
    assert "did not end" in cli("jobs", "wait", 1, "--timeout", 0).stderr
    finish(db, running, "completed", result={"rows": 9})
    waited = cli("jobs", "wait", 1)
    assert (waited.returncode, '{"rows": 9}' in waited.stdout) == (0, True)
