"""The methods of a client for schedules that are made at run time."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Unpack

from pgweir.calls.arguments import batch_item
from pgweir.calls.call import Call, Rows, call, many, repeatable, scalar, select
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.values import Duration
from pgweir.jobs.calls import EnqueueOptions, page_size, sql_options


@dataclass(frozen=True, slots=True)
class PeriodicJob:
    """A schedule, as the view `weir.periodic_jobs` has it."""

    name: str
    """The schedule's own name."""
    job: str
    """The job that each tick enqueues."""
    cron: str
    """Its cron expression."""
    time_zone: str
    """The zone that the expression is read in."""
    args: dict[str, Any] | None
    """None unless the schedule is your role's, or you have the manage level."""
    is_paused: bool
    """Whether it has been paused."""
    next_tick_at: datetime | None
    """None while it is paused."""
    last_tick_at: datetime | None
    """When it last enqueued its job."""
    last_job_id: int | None
    """The job that it last enqueued."""
    seen_at: datetime | None
    """When a worker last declared it. None if it was set at run time."""


class PeriodicCalls(CallGroup[E]):
    """The methods of a client that set, pause and list schedules."""

    @operation
    def set_periodic_job(
        self,
        name: str,
        job: str,
        cron: str,
        args: Mapping[str, Any] | None = None,
        time_zone: str = "UTC",
        *,
        max_delay: Duration | None = None,
        **options: Unpack[EnqueueOptions],
    ) -> Call[datetime | None]:
        """Adds or changes a schedule, and returns its next tick, or None if it is paused.

        A tick that is more than `max_delay` late is skipped. The other keyword arguments are those
        of `enqueue`. Raises InvalidArgument for a bad expression or zone.
        """
        more = {"max_delay": max_delay, "options": batch_item(sql_options(options))}
        return repeatable("set_periodic_job", _instant, name, job, cron, args, time_zone, **more)

    @operation
    def pause_periodic_job(self, name: str) -> Call[bool]:
        """Stops a schedule's ticks. False if it was paused already."""
        return call("pause_periodic_job", scalar, name)

    @operation
    def resume_periodic_job(self, name: str) -> Call[bool]:
        """Lets a schedule tick again, from now on. Returns whether it was paused."""
        return call("resume_periodic_job", scalar, name)

    @operation
    def delete_periodic_job(self, name: str) -> Call[bool]:
        """Forgets a schedule, and returns whether there was one."""
        return call("delete_periodic_job", scalar, name)

    @operation
    def list_periodic_jobs(
        self, *, after: str | None = None, limit: int = 100
    ) -> Call[list[PeriodicJob]]:
        """Up to 10,000 schedules, by name. `after` is the previous page's last `name`."""
        query = "select * from weir.periodic_jobs where name > $2 order by name limit $1"
        return select(query, many(PeriodicJob), page_size(limit), name=after or "")


def _instant(rows: Rows) -> datetime | None:
    written = scalar(rows)
    return written and datetime.fromisoformat(written)
