"""The queue methods of a client."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypedDict, Unpack

from pgweir.db.arguments import batch
from pgweir.db.call import Call, Rows, call, many, nothing, one, scalar, select
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.keys import Key
from pgweir.db.values import Duration, known_keywords
from pgweir.errors import InvalidArgument

JobStatus = Literal["pending", "running", "completed", "skipped", "buried"]
"""Where a job stands. A buried job has failed for good, and waits for an operator."""


class EnqueueOptions(TypedDict, total=False):
    """How a job is queued. None leaves an option at its default."""

    queue: str | None
    """The queue's name. Default: "default"."""
    priority: int | None
    """Higher runs first. Default: 0."""
    run_at: datetime | None
    """The job does not start before this aware datetime. Default: now."""
    max_attempts: int | None
    """How often it may fail before it is buried. Default: the registered job's figure, or 3."""
    backoff: Duration | None
    """The wait after the first failure, which doubles with each one after. Default: 2 seconds."""
    dedupe_key: Key | None
    """If a job with this key is waiting, the call returns that job and adds none."""
    limit_key: Key | None
    """Groups the jobs that one limit would hold up. A worker fills it in if it is left out."""


@dataclass(frozen=True, slots=True)
class Enqueued:
    """The result of enqueuing a job."""

    job_id: int
    """The id of the new job, or of the waiting one that the call was folded into."""
    created: bool
    """False if the call was folded into a waiting job with the same `dedupe_key`."""


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A job as the queue has it."""

    job_id: int
    """Its id. Newer jobs have higher ones."""
    job: str
    """The name that it was enqueued under."""
    args: dict[str, Any]
    """Its arguments, by name."""
    queue: str
    """The queue that it is in."""
    status: JobStatus
    """Where it stands. A job that waits for a limit or a retry is pending."""
    priority: int
    """Higher runs first."""
    attempts: int
    """How many attempts it has spent, the running one included."""
    max_attempts: int | None
    """How many it may spend. None until its first claim, if that was left to the worker."""
    run_at: datetime
    """For a pending job, the earliest that it can start."""
    created_at: datetime
    """When it was enqueued."""
    finished_at: datetime | None
    """When it was completed, skipped or buried."""
    dedupe_key: str | None
    """The key that folds other calls into it while it waits."""
    worker: str | None
    """The name of the worker that claimed it."""
    reason: str | None
    """Why it was skipped or deferred."""
    last_error: str | None
    """The text of its latest failure."""
    errors: list[dict[str, Any]]
    """Its last twenty failures."""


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
        known_keywords(options, EnqueueOptions.__annotations__)
        return call("enqueue_job", one(Enqueued), job, args, **options)

    @operation
    def enqueue_many(self, jobs: Iterable[Mapping[str, Any]]) -> Call[list[Enqueued]]:
        """Adds up to 10,000 jobs, each a mapping of `job`, `args` and options of `enqueue`."""
        return call("enqueue_jobs", many(Enqueued), batch("jobs", jobs))

    @operation
    def list_jobs(
        self,
        *,
        status: JobStatus | None = None,
        job: str | None = None,
        queue: str | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> Call[list[JobRecord]]:
        """A page of jobs, newest first. `before` is the previous page's last `job_id`."""
        query = """
            select * from weir.jobs
            where status = coalesce($1, status) and job = coalesce($2, job)
              and queue = coalesce($3, queue) and job_id < coalesce($4, 9223372036854775807)
            order by job_id desc limit $5"""
        return select(
            query, many(JobRecord), status=status, job=job, queue=queue, before=before, limit=limit
        )

    @operation
    def get_job(self, job_id: int) -> Call[JobRecord]:
        """The job with this id. Raises InvalidArgument if there is none."""

        def decode(rows: Rows) -> JobRecord:
            if not rows:
                raise InvalidArgument(f"there is no job {job_id}", {"code": "unknown_job"})
            return one(JobRecord)(rows)

        return select("select * from weir.jobs where job_id = $1", decode, job_id=job_id)

    @operation
    def retry_job(self, job_id: int) -> Call[None]:
        """Gives a buried or skipped job all its attempts again, or makes a pending one due now."""
        return call("retry_job", nothing, job_id)

    @operation
    def cancel_job(self, job_id: int) -> Call[None]:
        """Ends a pending or buried job as skipped. Raises InvalidArgument for any other."""
        return call("cancel_job", nothing, job_id)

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
