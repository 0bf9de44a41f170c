"""Runs one claimed job in a child, and says how it ended, in the words of `weir.finish_jobs`."""

import asyncio
import logging
import traceback
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from psycopg.errors import ReadOnlySqlTransaction

from pgweir.calls import observers
from pgweir.calls.executor import at_once
from pgweir.calls.values import document
from pgweir.errors import LockTimeout, OutcomeUnknown, Unavailable
from pgweir.jobs.hooks import await_inside, run_inside
from pgweir.jobs.job import Job
from pgweir.jobs.records import JobRecord
from pgweir.jobs.registry import Jobs
from pgweir.middleware.context import Defer, JobContext, Supervisor, running
from pgweir.middleware.failures import PermanentFailure, causes
from pgweir.middleware.pipeline import InvalidJob, best_effort
from pgweir.middleware.timeout import await_within, run_within

Claim = dict[str, Any]
"""A row of `weir.claim_jobs`, with `args` still as text, and the `timeout` that applies."""
Outcome = dict[str, Any]

log = logging.getLogger("pgweir.worker")
_OUTAGES = (Unavailable, OutcomeUnknown, LockTimeout, ReadOnlySqlTransaction)
_DEPLOY_TIME = timedelta(minutes=15)
_DEPLOY_PAUSE = timedelta(seconds=5)
"""How long a job waits for a worker whose code is new enough for it."""
_LONGEST_ERROR = 7900
_LONGEST_MESSAGE = 2000
_LARGEST_RESULT_BYTES = 1024 * 1024


def run(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> Outcome:
    """`run_async` for a plain job, which never suspends it."""
    return at_once(run_async(jobs, claim, supervisor))


async def run_async(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> Outcome:
    """Runs a job inside its timeout, hooks and middleware. No error of the job's escapes."""
    if observers.current is None:
        return await _run(jobs, claim, supervisor)
    with observers.current.running(claim) as ended:
        ended(outcome := await _run(jobs, claim, supervisor))
    return outcome


async def _run(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> Outcome:
    registered = jobs.registered[claim["job"]]
    try:
        job = _context(jobs, claim, supervisor)
    except Exception as error:
        misfit = partial(_of_misfit, jobs, claim, error)
        return await asyncio.to_thread(misfit) if registered.pipeline.is_async else misfit()
    call = jobs.hooks, job, partial(registered.pipeline.run, job)
    try:
        with running(job):
            if registered.pipeline.is_async:
                result = await await_within(claim["timeout"], job, partial(await_inside, *call))
            else:
                result = run_within(claim["timeout"], job, partial(run_inside, *call))
            return _of_return(registered, job, result)
    except BaseException as error:  # also sys.exit()
        return _of_error(registered, job, error)


def _context(jobs: Jobs, claim: Claim, supervisor: Supervisor) -> JobContext:
    job = jobs.registered[claim["job"]].context(claim["args"], claim["arg_notes"])
    job.job_id, job.attempt, job.recovered = claim["job_id"], claim["attempt"], claim["recovered"]
    job.group_id, job.supervisor = claim["group_id"], supervisor
    return job


def _of_misfit(jobs: Jobs, claim: Claim, error: Exception) -> Outcome:
    """Arguments that do not fit this worker's function may fit the next one's, so none buries.

    A new argument is the mark of a deploy in progress, which would outlast the job's attempts.
    So a young job that has one waits for a newer worker, and spends none.
    """
    conversion = jobs.registered[claim["job"]].conversion
    if isinstance(error, InvalidJob) and (
        "field" in error.details or conversion.has_only_extras(claim["args"])
    ):
        run_at: datetime | None = datetime.now(UTC) + _DEPLOY_PAUSE
        with best_effort("read the job's age"):
            run_at = next_look(jobs.weir.get_job(claim["job_id"]))
        if run_at:
            log.warning("job %s waits for a newer worker: %s", claim["job_id"], error)
            return _deferred(f"waits for a newer worker: {error}", run_at=run_at.isoformat())
    return _failed(error.with_traceback(None))


def next_look(job: JobRecord) -> datetime | None:
    """When a newer worker may be there for a running job; None once a deploy would have ended."""
    started_at = job.started_at or job.created_at
    return started_at + _DEPLOY_PAUSE if started_at - job.created_at < _DEPLOY_TIME else None


def _of_return(registered: Job[..., Any], job: JobContext, result: Any) -> Outcome:
    if not job.started:
        reason = _storable(job.skip_reason or "skipped by middleware")
        return {"outcome": "skipped", "reason": reason}
    if result is None:
        return {"outcome": "completed"}
    try:
        plain, _ = registered.conversion.result.encode(result)
        if len((document(plain, "it") or "").encode()) > _LARGEST_RESULT_BYTES:
            raise ValueError(f"it has more than {_LARGEST_RESULT_BYTES} bytes")
    except Exception as error:  # the work is done, and failing the job would do it again
        log.error("the result of job %s (%s) is not stored: %s", job.job_id, job.name, error)
        return {"outcome": "completed", "reason": _storable(f"its result was not stored: {error}")}
    return {"outcome": "completed", "result": plain}


def _of_error(registered: Job[..., Any], job: JobContext, error: BaseException) -> Outcome:
    if job.waiting and job.waiting[0] is error:
        _, limit, spend_attempt = job.waiting
        outcome = _failed(error) if spend_attempt else _deferred(error)
        return outcome | {"limit_key": limit.limit_key, "waits_for": limit.waits_for}
    raised = causes(error)
    instants = [cause.retry_at for cause in raised if isinstance(cause, Defer) and cause.retry_at]
    if len(instants) == len(raised):
        return _deferred(raised[0], run_at=max(instants).isoformat())
    if isinstance(error, _OUTAGES) and not job.started:
        return _deferred(error, run_at=_in_seconds(1))
    return _failed(error, "buried" if is_final(registered, error, job.started) else "failed")


def _failed(error: BaseException, outcome: str = "failed") -> Outcome:
    # Each part is shortened by itself, so that a long message cannot push out the traceback.
    parts = (_storable(part, _LONGEST_MESSAGE) for part in traceback.format_exception(error))
    text, name = _storable("".join(parts).strip()), _storable(class_path(error))
    return {"outcome": outcome, "error": text, "exception": name, "raised": error}


def class_path(error: BaseException) -> str:
    """The error's class with its module, such as "builtins.ValueError"."""
    return f"{type(error).__module__}.{type(error).__qualname__}"


def buries(claim: Claim, outcome: Outcome) -> bool:
    """Whether the queue will bury the job for this outcome, unless it was cancelled meanwhile."""
    is_last: bool = claim["attempt"] >= claim["max_attempts"]
    return outcome["outcome"] == "buried" or (outcome["outcome"] == "failed" and is_last)


def for_the_queue(claim: Claim, outcome: Outcome) -> Outcome:
    """The outcome without the exception itself, which is logged if it buries the job."""
    if (error := outcome.pop("raised", None)) is not None and buries(claim, outcome):
        log_burial(claim["job_id"], claim["job"], claim["attempt"], error)
    return outcome


def log_burial(job_id: int, name: str, attempt: int, error: BaseException) -> None:
    """Logs at ERROR that a job has failed for good, with the error's traceback if it has one."""
    log.error("job %s (%s, attempt %s) buried", job_id, name, attempt, exc_info=error)


def is_final(registered: Job[..., Any], error: BaseException, started: bool = True) -> bool:
    """Whether the exception buries the job, whatever attempts it has left."""
    if any(isinstance(cause, PermanentFailure) for cause in causes(error)):
        return True
    try:
        return started and not registered.retries(error)
    except Exception:
        log.exception("the retry_on of job %s raised, so the job is retried", registered.name)
        return False


def left_to_others() -> Outcome:
    """Puts back, with its attempt, a job that was claimed for a child with other code."""
    reason = "the job has changed or is gone in the code that this worker's child imported"
    return {"outcome": "deferred", "reason": reason, "run_at": _in_seconds(5)}


def _deferred(why: BaseException | str, **until: Any) -> Outcome:
    return {"outcome": "deferred", "reason": _storable(str(why)), **until}


def _in_seconds(seconds: float) -> str:
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def _storable(text: str, length: int = _LONGEST_ERROR) -> str:
    """Escapes NUL and lone surrogates, which PostgreSQL refuses. Long text keeps its ends."""
    text = text.replace("\0", "\\0").encode(errors="backslashreplace").decode()
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} [...] {text[7 - length // 2 :]}"
