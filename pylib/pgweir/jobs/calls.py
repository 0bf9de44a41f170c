"""The queue methods of a client."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypedDict, Unpack

from pgweir.db.call import Call, Rows, call, many, nothing, one, scalar, select
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.values import Duration, document, duration, known_keywords
from pgweir.errors import InvalidArgument

Status = Literal["pending", "running", "completed", "skipped", "buried"]


class EnqueueOptions(TypedDict, total=False):
    queue: str | None
    priority: int | None
    run_at: datetime | None
    max_attempts: int | None
    backoff: Duration | None
    dedupe_key: str | None
    limit_key: str | None


@dataclass(frozen=True, slots=True)
class Enqueued:
    job_id: int
    created: bool


@dataclass(frozen=True, slots=True)
class JobRecord:
    job_id: int
    job: str
    args: dict[str, Any]
    queue: str
    status: Status
    priority: int
    attempts: int
    max_attempts: int | None
    run_at: datetime
    created_at: datetime
    finished_at: datetime | None
    dedupe_key: str | None
    worker: str | None
    reason: str | None
    last_error: str | None
    errors: list[dict[str, Any]]


class JobCalls(CallGroup[E]):
    @operation
    def enqueue(
        self, job: str, args: Mapping[str, Any] | None = None, **options: Unpack[EnqueueOptions]
    ) -> Call[Enqueued]:
        """Adds a job by name. A registered job's own `enqueue` also checks the arguments."""
        known_keywords(options, EnqueueOptions.__annotations__)
        named = {**options, "backoff": duration(options.get("backoff"))}
        return call("enqueue_job", one(Enqueued), job, document(args, exact=True), **named)

    @operation
    def enqueue_many(self, jobs: Iterable[Mapping[str, Any]]) -> Call[list[Enqueued]]:
        """Adds up to 10,000 jobs, each a mapping of `job`, `args` and options of `enqueue`."""
        return call("enqueue_jobs", many(Enqueued), document(list(jobs)))

    @operation
    def list_jobs(
        self,
        *,
        status: Status | None = None,
        job: str | None = None,
        queue: str | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> Call[list[JobRecord]]:
        """Newest first. `before` is the previous page's last id."""
        query = """
            select * from weir.jobs
            where status = coalesce($1, status) and job = coalesce($2, job)
              and queue = coalesce($3, queue) and job_id < coalesce($4, 9223372036854775807)
            order by job_id desc limit $5"""
        return select(query, many(JobRecord), status, job, queue, before, limit)

    @operation
    def get_job(self, job_id: int) -> Call[JobRecord]:
        def decode(rows: Rows) -> JobRecord:
            if not rows:
                raise InvalidArgument(f"there is no job {job_id}", {"code": "unknown_job"})
            return one(JobRecord)(rows)

        return select("select * from weir.jobs where job_id = $1", decode, job_id)

    @operation
    def retry_job(self, job_id: int) -> Call[None]:
        return call("retry_job", nothing, job_id)

    @operation
    def cancel_job(self, job_id: int) -> Call[None]:
        return call("cancel_job", nothing, job_id)

    @operation
    def delete_job(self, job_id: int) -> Call[None]:
        return call("delete_job", nothing, job_id)

    @operation
    def pause_queue(self, queue: str) -> Call[bool]:
        return call("pause_queue", scalar, queue)

    @operation
    def resume_queue(self, queue: str) -> Call[bool]:
        return call("resume_queue", scalar, queue)
