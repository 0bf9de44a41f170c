"""Jobs that run by a cron expression."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from pgweir.calls.call import Call, many, repeatable, scalar
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.values import document, text, unfit


@dataclass(frozen=True)
class Periodic:
    """A schedule as the application declares it. Raises InvalidArgument if it could never tick."""

    name: str
    cron: str
    time_zone: str
    job: dict[str, Any]
    """What each tick enqueues, as an item of `enqueue_many`."""

    def __post_init__(self) -> None:
        for field in ("name", "cron", "time_zone"):
            if not 1 <= len(text(field, getattr(self, field))) <= 250:
                raise unfit(field, "must have 1 to 250 characters")
        try:
            ZoneInfo(self.time_zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            problem = f"{self.time_zone!r} is not a zone such as 'Europe/Berlin'"
            raise unfit("time_zone", problem) from None
        try:
            self.tick_after(datetime.now(UTC))
        except CronSimError as error:
            raise unfit("cron", f"{self.cron!r} is not a cron expression: {error}") from None
        except StopIteration:
            raise unfit("cron", f"{self.cron!r} matches no date") from None

    def tick_after(self, instant: datetime) -> datetime:
        """The first tick later than an instant."""
        ticks = CronSim(self.cron, instant.astimezone(ZoneInfo(self.time_zone)))
        # In the hour that daylight time repeats, the library may first offer a tick that is past.
        return next(utc for tick in ticks if (utc := tick.astimezone(UTC)) > instant)


@dataclass(frozen=True, slots=True)
class Turn:
    """A row of `weir.declare_periodic_jobs`."""

    name: str
    tick_after: datetime | None
    seconds_left: float


class Ticks(CallGroup[E]):
    """The calls that keep schedules ticking."""

    @operation
    def declare(self, schedules: Collection[Periodic], starting: bool) -> Call[list[Turn]]:
        """Says which schedules this process has, and learns which of them need a tick."""
        items = document([vars(schedule) for schedule in schedules])
        return repeatable("declare_periodic_jobs", many(Turn), items, starting)

    @operation
    def tick(self, schedule: Periodic, after: datetime) -> Call[int | None]:
        """Enqueues the tick that is due, unless another worker has, and names the next."""
        same = (schedule.name, schedule.cron, schedule.time_zone)
        return repeatable("tick_periodic_job", scalar, *same, schedule.tick_after(after))
