"""The calls that only a worker makes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pgweir.calls.call import Call, nothing, repeatable, scalar, scalars, select
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.values import document
from pgweir.jobs.job import Job
from pgweir.worker.outcomes import Claim, Outcome


class Queue(CallGroup[E]):
    """The queue, as one worker sees it.

    Jobs' arguments are fetched as text and parsed in the child, so that a document that Python
    cannot parse fails its own job and not the supervisor.
    """

    def __init__(self, executor: E, worker: str, ttl: float, queues: list[str] | None) -> None:
        super().__init__(executor)
        self._worker, self._ttl, self._queues = worker, f"{ttl:f} seconds", queues

    @operation
    def claim(self, count: int, names: list[str], defaults: str | None) -> Call[list[Claim]]:
        query = """
            select job_id, claim, job, cast(args as text), cast(arg_notes as text), attempt,
                   max_attempts, recovered, queue, traceparent, tracestate, group_id
            from weir.claim_jobs($1, $2, $3, $4, $5, $6)"""
        claim = select(
            query, scalars, self._worker, count, self._ttl, self._queues, names, defaults
        )
        claim.repeatable = False
        return claim

    @operation
    def declare_jobs(self, jobs: Iterable[Job[..., Any]], starting: bool = True) -> Call[None]:
        items = [{"job": job.name, **job.declared_options} for job in jobs]
        return repeatable("declare_jobs", nothing, document(items), starting)

    @operation
    def declare_schedules(
        self, schedules: Iterable[Mapping[str, Any]], starting: bool
    ) -> Call[list[dict[str, Any]]]:
        return repeatable("declare_periodic_jobs", scalars, document(list(schedules)), starting)

    @operation
    def tick(self) -> Call[float | None]:
        return repeatable("tick_periodic_jobs", scalar)

    @operation
    def take_burials(self, names: list[str]) -> Call[list[int]]:
        return repeatable("take_burials", scalars, self._queues, names)

    @operation
    def own_claims(self, names: list[str]) -> Call[list[Claim]]:
        query = "select job_id, claim from weir.worker_claims($1) where job = any ($2)"
        return select(query, scalars, self._worker, names)

    @operation
    def renew(self, claims: Sequence[Mapping[str, int]], skip_locked: bool) -> Call[list[int]]:
        listed = document(_in_lock_order(claims))
        return repeatable("renew_jobs", scalars, listed, self._ttl, skip_locked)

    @operation
    def finish(self, outcomes: Sequence[Outcome]) -> Call[list[int]]:
        return repeatable("finish_jobs", scalars, document(_in_lock_order(outcomes)))

    @operation
    def report_progress(self, reports: Sequence[Mapping[str, Any]]) -> Call[None]:
        """Each report has a claim's fence, and `progress` as JSON text."""
        query = """
            select weir.report_progress(r.job_id, r.claim, cast(r.progress as jsonb))
            from pg_catalog.jsonb_to_recordset($1) r (job_id bigint, claim integer, progress text)
        """
        return select(query, nothing, document(_in_lock_order(reports)))

    @operation
    def jobs_to_stop(self) -> Call[list[int]]:
        return repeatable("jobs_to_stop", scalars, self._worker)

    @operation
    def has_jobs(self, names: list[str]) -> Call[bool]:
        return repeatable("has_jobs", scalar, self._queues, names)

    @operation
    def unlabelled(self, name: str) -> Call[list[Claim]]:
        query = "select job_id, cast(args as text) from weir.unlabelled_jobs($1)"
        return select(query, scalars, name)

    @operation
    def label(self, labels: Sequence[Mapping[str, Any]]) -> Call[int]:
        return repeatable("label_jobs", scalar, document(labels))


def _in_lock_order(items: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return sorted(items, key=lambda item: item["job_id"])
