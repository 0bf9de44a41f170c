"""Runs one claimed job in a child, and says how it ended, in the words of `weir.finish_jobs`."""

import json
import traceback
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from pgweir.errors import LockTimeout, OutcomeUnknown, Unavailable
from pgweir.jobs.registry import Jobs
from pgweir.middleware.context import Defer, JobContext, Supervisor
from pgweir.middleware.pipeline import InvalidJob
from pgweir.middleware.timeout import await_within, run_within

Claim = dict[str, Any]
"""A row of `weir.claim_jobs`, with `args` still as text, and the `timeout` that applies."""
Outcome = dict[str, Any]


def run(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> Outcome:
    job = None
    try:
        job = _context(jobs, claim, supervisor)
        run_within(claim["timeout"], job, partial(jobs.registered[job.name].pipeline.run, job))
    except BaseException as error:  # also sys.exit()
        return _of_error(job, error)
    return _of_return(job)


async def run_async(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> Outcome:
    job = None
    try:
        job = _context(jobs, claim, supervisor)
        call = partial(jobs.registered[job.name].pipeline.run, job)
        await await_within(claim["timeout"], job, call)
    except BaseException as error:
        return _of_error(job, error)
    return _of_return(job)


def _context(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> JobContext:
    job = jobs.registered[claim["job"]].pipeline.context(jobs, (), json.loads(claim["args"]))
    job.job_id, job.attempt, job.recovered = claim["job_id"], claim["attempt"], claim["recovered"]
    job.supervisor = supervisor
    return job


def _of_return(job: JobContext) -> Outcome:
    if job.started:
        return {"outcome": "completed"}
    return {"outcome": "skipped", "reason": _storable(job.skip_reason or "skipped by middleware")}


def _of_error(job: JobContext | None, error: BaseException) -> Outcome:
    if job is None or (isinstance(error, InvalidJob) and not job.started):
        return {"outcome": "buried", "error": _storable(f"{type(error).__name__}: {error}")}
    if job.waiting and job.waiting[0] is error:
        limit = job.waiting[1]
        return _deferred(error, limit_key=limit.limit_key, waits_for=limit.waits_for)
    if isinstance(error, Defer) and error.retry_at:
        return _deferred(error, run_at=error.retry_at.isoformat())
    if isinstance(error, Unavailable | OutcomeUnknown | LockTimeout) and not job.started:
        return _deferred(error, run_at=(datetime.now(UTC) + timedelta(seconds=1)).isoformat())
    return {"outcome": "failed", "error": _storable("".join(traceback.format_exception(error)))}


def _deferred(error: BaseException, **until: Any) -> Outcome:
    return {"outcome": "deferred", "reason": _storable(str(error)), **until}


def _storable(text: str) -> str:
    # PostgreSQL stores neither NUL nor lone surrogates.
    return text[-8000:].strip().replace("\0", "\\0").encode(errors="backslashreplace").decode()
