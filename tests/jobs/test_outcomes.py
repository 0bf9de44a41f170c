import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager

import pytest
from pydantic import SecretStr

from pgweir import (
    InvalidArgument,
    InvalidJob,
    JobNotCompleted,
    Jobs,
    PermanentFailure,
    RateLimited,
    ThrottlesExceptions,
    current_job,
    report_progress,
)
from pgweir.testing import run_due_jobs, run_due_jobs_async

ERRORS = {"key": KeyError, "os": OSError, "final": PermanentFailure}
application = Jobs("dbname=production host=/nonexistent")


@application.job
async def double(number: int) -> int:
    report_progress({"attempt": current_job().attempt})
    return 2 * number


def fail(how):
    raise ERRORS[how]("no")


@pytest.mark.parametrize("number", [1, 2])
def test_an_applications_jobs_run_in_each_tests_database(weir, number):
    handle = double.enqueue(number)
    with pytest.raises(TimeoutError):
        handle.result(0)
    assert [job.job_id for job in run_due_jobs(application)] == [1]
    assert (handle.result(), double.handle(1).read().progress) == (2 * number, {"attempt": 1})
    assert current_job() is None
    application.close()


def test_a_handle_is_awaited_and_cancelled(weir):
    async def scenario():
        async with application.async_weir:
            kept, dropped = await double.enqueue_async(1), await double.enqueue_async(2)
            await dropped.cancel_async()
            await run_due_jobs_async(application)
            assert await kept.result_async() == 2
            with pytest.raises(JobNotCompleted, match="was cancelled"):
                await dropped.result_async()

    asyncio.run(scenario())
    application.close()


def test_a_result_that_cannot_be_stored_does_not_run_the_job_again(jobs):
    @jobs.job
    def make(how: str) -> str:
        return {"object": object(), "nul": "\0", "huge": "x" * 2_000_000}[how]

    handles = [make.enqueue(how) for how in ("object", "nul", "huge")]
    assert [job.status for job in run_due_jobs(jobs)] == ["completed"] * 3
    for handle in handles:
        with pytest.raises(InvalidJob, match=r"result was not stored: (Unable|it has)"):
            handle.result()


@pytest.mark.parametrize("retry_on", [OSError, (OSError,), lambda e: isinstance(e, OSError)])
def test_only_the_named_exceptions_are_retried(jobs, retry_on):
    job = jobs.job(retry_on=retry_on)(fail)
    job.enqueue("os"), job.enqueue("key")
    assert [run.status for run in run_due_jobs(jobs)] == ["pending", "buried"]


def test_a_job_fails_for_good(jobs):
    handle = jobs.job(max_attempts=9)(fail).enqueue("final")
    assert [(job.status, job.attempts) for job in run_due_jobs(jobs)] == [("buried", 1)]
    with pytest.raises(JobNotCompleted, match="PermanentFailure: no"):
        handle.result()


def test_a_breaker_counts_only_the_named_exceptions(jobs):
    job = jobs.job(max_attempts=1, middleware=[ThrottlesExceptions(1, on=OSError)])(fail)
    job.enqueue_many({"how": how} for how in ("key", "key", "os", "os"))
    assert [run.status for run in run_due_jobs(jobs)] == ["buried"] * 3 + ["pending"]
    with pytest.raises(InvalidArgument, match="on must be an exception class"):
        ThrottlesExceptions(on=[OSError])


def test_only_a_job_that_was_turned_away_spends_an_attempt(jobs, db, weir_clock):
    limit = RateLimited(max=2, window=3600, spend_attempt=True)
    jobs.job(name="call", middleware=[limit])(lambda: None).enqueue_many([{}] * 8)
    for _ in range(5):
        run_due_jobs(jobs)
        weir_clock.advance("1 minute")
    runs = db.rows("select status, attempts from weir.jobs order by job_id")
    assert runs == [("completed", 1)] * 2 + [("pending", 1)] + [("pending", 0)] * 5
    for _ in range(3):
        weir_clock.advance("1 hour")
        run_due_jobs(jobs)
    assert db.column("select distinct status from weir.jobs") == ["completed"]


def test_progress_is_any_small_document(jobs):
    job = jobs.job(name="report", max_attempts=1)(lambda value: report_progress(value))
    job.enqueue_many({"value": value} for value in (0.5, "x" * 16_382, "x" * 16_383))
    half, largest, too_large = run_due_jobs(jobs)
    assert (half.progress, largest.status) == (0.5, "completed")
    assert "progress has more than 16384 bytes" in too_large.last_error


def test_a_long_error_keeps_its_type_and_traceback(jobs):
    @jobs.job
    def shout():
        raise LookupError("first" + "\0" * 50_000 + "last") from OSError("y" * 50_000)

    shout.enqueue()
    (job,) = run_due_jobs(jobs)
    assert all(part in job.last_error for part in ("OSError: y", "in shout", "LookupError: first"))
    assert job.last_error.endswith("last")


def test_a_duplicate_replaces_the_arguments(jobs):
    job = jobs.job(name="same", dedupe_key="k", on_duplicate="replace")(lambda n: n)
    first, second = job.enqueue(1), job.enqueue(2)
    run_due_jobs(jobs)
    assert (second.created, first.result()) == (False, 2)


def test_hooks_surround_each_job(jobs):
    events = []

    @jobs.around_job
    @contextmanager
    def plain(job):
        events.append(job.name)
        try:
            yield
        finally:
            events.append("end")

    @jobs.around_job
    @asynccontextmanager
    async def awaited(job):
        events.append("async")
        yield

    jobs.job(fail).enqueue("key")
    jobs.job(name="nap")(asyncio.sleep).enqueue(0)
    run_due_jobs(jobs)
    assert events == ["fail", "end", "nap", "async", "end"]


DJANGO_PROGRAM = """
import os, django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection
from psycopg.conninfo import conninfo_to_dict
from pgweir import Jobs
from pgweir.testing import run_due_jobs

options = conninfo_to_dict(os.environ["PGWEIR_DSN"])
settings.configure(DATABASES={"default": {
    "ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options,
    "CONN_MAX_AGE": None}})
django.setup()
jobs = Jobs()

def query(sql):
    connection.cursor().execute(sql)

async def query_async(sql):
    await sync_to_async(query)(sql)

for job in jobs.job(query), jobs.job(query_async):
    for sql in "select pg_terminate_backend(pg_backend_pid())", "select 1":
        job.options(max_attempts=1).enqueue(sql)
print(*(job.status for job in run_due_jobs(jobs)))
jobs.close()
"""


def test_a_dropped_django_connection_fails_no_later_job(weir_dsn):
    environment = os.environ | {"PGWEIR_DSN": weir_dsn}
    output = subprocess.check_output([sys.executable, "-c", DJANGO_PROGRAM], env=environment)
    assert output.split() == [b"buried", b"completed"] * 2


def test_a_handle_says_why_it_has_no_result(weir):
    with closing(Jobs()) as jobs:

        @jobs.job
        def secret() -> SecretStr:
            return SecretStr("abc")

        lost, cancelled = secret.enqueue(), secret.enqueue()
        cancelled.cancel()
        run_due_jobs(jobs)
        with pytest.raises(InvalidJob, match=r"was not stored: .* prints alike"):
            lost.result()
        with pytest.raises(JobNotCompleted, match=r"was cancelled$"):
            cancelled.result()
        with pytest.raises(InvalidArgument, match=r"belongs to .*secret, not to .*double"):
            double.handle(lost.job_id).result()
    application.close()


@pytest.mark.parametrize("matches", [OSError, lambda error: isinstance(error, OSError)])
@pytest.mark.parametrize("hows", [["os"], ["key"], ["final"], ["os", "final"]])
def test_a_group_counts_as_the_exceptions_in_it(weir, matches, hows):
    with closing(Jobs()) as jobs:

        @jobs.job(retry_on=matches, middleware=[ThrottlesExceptions(key="k", on=matches)])
        def grouped():
            raise ExceptionGroup("outer", [ExceptionGroup("inner", [ERRORS[h]("") for h in hows])])

        grouped.enqueue()
        assert run_due_jobs(jobs)[0].status == ("pending" if hows == ["os"] else "buried")
        assert weir.breaker("k", 10, "10 minutes").check().failures == ("os" in hows)


def test_a_thread_reports_progress_through_its_job(weir):
    with closing(Jobs()) as jobs, ThreadPoolExecutor() as pool:

        @jobs.job
        def threaded():
            pool.submit(current_job().report_progress, 1).result()
            pool.submit(report_progress, 2).result()

        threaded.enqueue()
        (job,) = run_due_jobs(jobs)
        assert (job.progress, "cannot tell which job" in job.last_error) == (1, True)
        report_progress(3)
