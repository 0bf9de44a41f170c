"""The jobs of the workload. Each run leaves a row."""

import fcntl
import os
import subprocess
from pathlib import Path

from pgweir import Jobs, PermanentFailure, WithoutOverlapping, current_job

jobs = Jobs()


def _record(job: str, key: object, lane: int | None) -> None:
    run = "insert into runs select %s, %s, %s, now(), clock_timestamp() from pg_sleep(0.001)"
    jobs.weir.run(lambda tx: tx.connection.execute(run, [job, str(key), lane]))


def _record_by_id(job: str) -> None:
    _record(job, getattr(current_job(), "job_id", None), None)


@jobs.job(max_attempts=50, backoff="0.1 seconds")
def index_listing(history_id: int, **_: str) -> None:
    _record("index_listing", history_id, None)


@jobs.job(
    max_attempts=50,
    backoff="0.1 seconds",
    middleware=[WithoutOverlapping("lane_{lane}", wait=True)],
)
def exclusive(key: str, lane: int) -> None:
    _record("exclusive", key, lane)


@jobs.job(cron="* * * * * *", max_attempts=50, backoff="0.1 seconds")
def tick() -> None:
    _record_by_id("tick")


@jobs.job(max_attempts=50, backoff="0.1 seconds")
def member(fails: bool) -> None:
    _record_by_id("member")
    if fails:
        raise PermanentFailure("as it was meant to")


@jobs.job(max_attempts=50, backoff="0.1 seconds")
def then(group: str) -> None:
    _record_by_id("then")


@jobs.job(max_attempts=50, backoff="0.1 seconds")
def on_failure(group: str) -> None:
    _record_by_id("on_failure")


@jobs.job(max_attempts=50, backoff="0.1 seconds", middleware=[WithoutOverlapping(None, wait=True)])
def spawn(key: str, cancelled: bool) -> None:
    """Its subprocess inherits a file lock, so the next run can tell if it outlived this one."""
    with Path(os.environ["STRESS_FOLDER"], "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _record("orphan", key, None)
        _record("spawn", key, None)
        if cancelled and (job := current_job()):
            jobs.weir.cancel_job(job.job_id)
        seconds = "120" if cancelled else "0.3"
        subprocess.run(["sleep", seconds], pass_fds=[lock.fileno()], check=True)
