"""The queue methods of a client."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from pgweir.calls.arguments import batch
from pgweir.calls.call import Call, Rows, call, many, nothing, one, scalar, select
from pgweir.calls.executor import Executor, awaited
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, known_keywords, unfit, whole
from pgweir.db.waiting import TASKS, THREADS
from pgweir.errors import InvalidArgument
from pgweir.jobs.records import COLUMNS, JobRecord, JobStatus, job_records

if TYPE_CHECKING:
    from pgweir.jobs.group_block import JobGroup

_LARGEST_PAGE = 10_000
OnDuplicate = Literal["keep", "replace", "debounce"]
"""What a call does to the waiting job that has its name and `dedupe_key`."""


class EnqueueOptions(TypedDict, total=False):
    """How a job is queued. None leaves an option at its default."""

    queue: str | None
    """The queue's name. Default: the job's declared one, or "default"."""
    priority: int | None
    """Higher runs first. Default: the job's declared priority, or 0."""
    run_at: datetime | None
    """The job does not start before this aware datetime. Default: now."""
    max_attempts: int | None
    """How often it may fail before it is buried. Default: the registered job's figure, or 3."""
    backoff: Duration | None
    """The wait after the first failure, which doubles with each one after. Default: 2 seconds."""
    dedupe_key: Key | None
    """If a job with this name and key is waiting, the call returns that job and adds none."""
    on_duplicate: OnDuplicate | None
    """That job gets the higher priority, and with "keep", the default, the earlier time. "replace"
    also gives it the new arguments. "debounce" gives it the new arguments and the new `run_at`."""
    limit_key: Key | None
    """Groups the jobs that one limit would hold up. A worker fills it in if it is left out."""
    group: "JobGroup | int | None"
    """The group that the job joins, or its id."""
    arg_notes: Mapping[str, Any] | None
    """Set by a registered job: what JSON drops from its arguments, such as a time's zone."""


class JobFilter(TypedDict, total=False):
    """Which jobs a call is about: those that match all that is given."""

    status: JobStatus | None
    """Their status."""
    job: str | None
    """Their name."""
    queue: str | None
    """Their queue."""
    args: Mapping[str, Any] | None
    """Values that their arguments must contain, such as `{"supplier_id": 7}`."""
    group_id: int | None
    """The group that they are members of."""


def sql_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """`EnqueueOptions` under the names that they have in SQL."""
    known_keywords(options, EnqueueOptions.__annotations__)
    return dict(_with_group_id(options))


def _with_group_id(item: Any) -> Any:
    if not isinstance(item, Mapping) or "group" not in item:
        return item
    item = dict(item)
    group = item.pop("group")
    return item | {"group_id": getattr(group, "group_id", group)}


def page_size(limit: int) -> int:
    """Raises InvalidArgument unless a page may be that long."""
    if not 1 <= whole("limit", limit) <= _LARGEST_PAGE:
        raise unfit("limit", f"must be from 1 to {_LARGEST_PAGE}")
    return limit


@dataclass(frozen=True, slots=True)
class Enqueued:
    """The result of enqueuing a job."""

    job_id: int
    """The id of the new job, or of the waiting one that the call was folded into."""
    created: bool
    """False if the call was folded into a waiting job with its name and `dedupe_key`."""


class JobCalls(CallGroup[E]):
    """The methods of a client that fill, inspect and control the job queue."""

    @operation
    def enqueue(
        self, job: str, args: Mapping[str, Any] | None = None, **options: Unpack[EnqueueOptions]
    ) -> Call[Enqueued]:
        """Adds a job by name, which workers see once the transaction commits.

        `args` must be plain JSON, and `EnqueueOptions` describes the keyword arguments. A
        registered job's own `enqueue` also checks that the arguments fit its function.
        """
        return call("enqueue_job", one(Enqueued), job, args, **sql_options(options))

    @operation
    def enqueue_many(self, jobs: Iterable[Mapping[str, Any]]) -> Call[list[Enqueued]]:
        """Adds up to 10,000 jobs, each a mapping of `job`, `args` and options of `enqueue`."""
        items = map(_with_group_id, jobs) if isinstance(jobs, Iterable) else jobs
        return call("enqueue_jobs", many(Enqueued), batch("jobs", items))

    @operation
    def list_jobs(
        self, *, before: int | None = None, limit: int = 100, **which: Unpack[JobFilter]
    ) -> Call[list[JobRecord]]:
        """Up to 10,000 jobs, newest first. `before` is the previous page's last `job_id`."""
        known_keywords(which, JobFilter.__annotations__)
        given = {**which, "before": before}
        names = [*which, "before_job_id"]
        named = "".join(f", {name} => ${n}" for n, name in enumerate(names, start=2))
        query = f"""
            select {COLUMNS} from weir.jobs
            where job_id = any (array(select unnest(weir.find_jobs(max_jobs => $1{named}))))
            order by job_id desc"""
        return select(query, job_records, page_size(limit), **given)

    @operation
    def get_job(self, job_id: int) -> Call[JobRecord]:
        """The job with this id. Raises InvalidArgument if there is none."""

        def decode(rows: Rows) -> JobRecord:
            if not rows:
                raise InvalidArgument(f"there is no job {job_id}", {"code": "unknown_job"})
            return job_records(rows)[0]

        return select(f"select {COLUMNS} from weir.jobs where job_id = $1", decode, job_id=job_id)

    @operation
    def _is_unfinished(self, job_id: int) -> Call[bool]:
        query = "select job_id from weir.jobs where job_id = $1 and finished_at is null"
        return select(query, bool, job_id=job_id)

    @operation
    async def wait_for_job(
        self: "JobCalls[Any]", job_id: int, timeout: float | timedelta | None = None
    ) -> JobRecord:
        """Waits until a job has ended, and returns it. Its `status` says how it ended.

        Raises TimeoutError after `timeout` seconds, which leaves the job as it is, and
        InvalidArgument if there is no such job. Commit the enqueue first: no worker sees the job
        before that.
        """
        deadline = _deadline(timeout)
        waiting = THREADS if isinstance(self._executor, Executor) else TASKS
        pause = 0.02  # short at first, since most jobs are
        while await awaited(self._is_unfinished(job_id)):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"job {job_id} did not end within the timeout")
            await waiting.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.5)
        job: JobRecord = await awaited(self.get_job(job_id))
        return job

    @operation
    def retry_job(self, job_id: int) -> Call[None]:
        """Makes a job due now. A buried, skipped or cancelled one gets all its attempts again."""
        return call("retry_job", nothing, job_id)

    @operation
    def cancel_job(self, job_id: int) -> Call[None]:
        """Ends a pending or buried job as cancelled, or has a running one stopped by its worker.

        A running job may still complete first. Raises InvalidArgument for any other status.
        """
        return call("cancel_job", nothing, job_id)

    @operation
    def retry_jobs(self, **which: Unpack[JobFilter]) -> Call[int]:
        """Retries all jobs that match, by default the buried ones, and returns how many."""
        known_keywords(which, JobFilter.__annotations__)
        return call("retry_jobs", scalar, **which)

    @operation
    def cancel_jobs(self, **which: Unpack[JobFilter]) -> Call[int]:
        """Cancels the pending, running and buried jobs that match, and returns how many."""
        known_keywords(which, JobFilter.__annotations__)
        return call("cancel_jobs", scalar, **which)

    @operation
    def delete_job(self, job_id: int) -> Call[None]:
        """Deletes a job. Raises InvalidArgument if it is running."""
        return call("delete_job", nothing, job_id)

    @operation
    def pause_queue(self, queue: str) -> Call[bool]:
        """Stops claims from a queue; running jobs finish. False if it was paused already."""
        return call("pause_queue", scalar, queue)

    @operation
    def resume_queue(self, queue: str) -> Call[bool]:
        """Lets workers claim from a queue again. Returns whether it was paused."""
        return call("resume_queue", scalar, queue)


def _deadline(timeout: float | timedelta | None) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return float("inf")
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidArgument(
            f"timeout must be seconds or a timedelta, and not negative; got {timeout!r}",
            {"argument": "timeout"},
        )
    return time.monotonic() + seconds
