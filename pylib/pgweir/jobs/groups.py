"""The methods of a client for groups of jobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pgweir.calls.arguments import batch_item
from pgweir.calls.call import Call, Rows, call, nothing, one, repeatable, scalar, select
from pgweir.calls.group import CallGroup, E, operation
from pgweir.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class JobGroupRecord:
    """A group as it stands, with how many of its members have each status."""

    group_id: int
    """Its id."""
    status: Literal["open", "running", "failed", "completed", "cancelled"]
    """It is failed while a member is buried or cancelled. Only the last two are final."""
    total: int
    """All its members, also those that the sweep has removed."""
    pending: int
    """Members that wait."""
    running: int
    """Members that a worker has."""
    completed: int
    """Members that have completed."""
    skipped: int
    """Members that were skipped, which does not fail the group."""
    cancelled: int
    """Members that were cancelled, or deleted before they had succeeded."""
    buried: int
    """Members that have failed for good."""
    created_at: datetime
    """When it was opened."""
    ended_at: datetime | None
    """When it was completed or cancelled."""
    then_job_id: int | None
    """Its `then` job, once that is enqueued."""
    on_failure_job_id: int | None
    """Its `on_failure` job, once that is enqueued."""


class JobGroupCalls(CallGroup[E]):
    """The methods of a client for groups. `Jobs.group` opens and closes one around a block."""

    @operation
    def open_job_group(
        self, then: Mapping[str, Any] | None = None, on_failure: Mapping[str, Any] | None = None
    ) -> Call[int]:
        """Makes a group, and returns its id. Each argument is a job, as for `enqueue_many`."""
        jobs = [None if job is None else batch_item(job) for job in (then, on_failure)]
        return call("open_job_group", scalar, *jobs)

    @operation
    def close_job_group(self, group_id: int) -> Call[None]:
        """Lets the group end once its members have. Until it does, it still takes more."""
        return repeatable("close_job_group", nothing, group_id)

    @operation
    def cancel_job_group(self, group_id: int) -> Call[None]:
        """Ends the group and cancels its members. Raises InvalidArgument if it has completed."""
        return repeatable("cancel_job_group", nothing, group_id)

    @operation
    def get_job_group(self, group_id: int) -> Call[JobGroupRecord]:
        """The group with this id. Raises InvalidArgument if there is none."""

        def decode(rows: Rows) -> JobGroupRecord:
            if not rows:
                raise InvalidArgument(f"there is no group {group_id}", {"code": "unknown_group"})
            return one(JobGroupRecord)(rows)

        query = "select * from weir.job_groups where group_id = $1"
        return select(query, decode, group_id=group_id)
