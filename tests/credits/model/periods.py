"""Periods, found by counting from the anchor one at a time."""

from calendar import monthrange
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

SECOND, HOUR, DAY = timedelta(seconds=1), timedelta(hours=1), timedelta(days=1)
NEVER = datetime.max.replace(tzinfo=UTC)
LONG_AGO = datetime(1990, 1, 1, tzinfo=UTC)
BERLIN = "Europe/Berlin"


def add_months(local, count):
    year, month = divmod(local.year * 12 + local.month - 1 + count, 12)
    day = min(local.day, monthrange(year, month + 1)[1])
    return local.replace(year=year, month=month + 1, day=day)


@dataclass(frozen=True)
class Calendar:
    every: str
    anchor: datetime
    zone: str = "UTC"

    @classmethod
    def ordinary(cls, every, zone, year):
        """The days or months on the wall."""
        return cls(every, datetime(year, 1, 1, tzinfo=ZoneInfo(zone)).astimezone(UTC), zone)

    def start_of(self, number):
        if self.every == "12 hours" or number == 0:
            return self.anchor + number * 12 * HOUR
        local = self.anchor.astimezone(ZoneInfo(self.zone))
        if self.every == "1 month":
            local = add_months(local, number)
        else:
            local += number * {"1 day": DAY, "1 week": 7 * DAY}[self.every]
        # A time that the clocks skip or repeat is taken as the later of its two readings.
        return max(local.replace(fold=fold).astimezone(UTC) for fold in (0, 1))


@cache
def period(calendar, at):
    """The start and the end of the period that includes `at`."""
    number = 0
    while calendar.start_of(number) > at:
        number -= 1
    while calendar.start_of(number + 1) <= at:
        number += 1
    return calendar.start_of(number), calendar.start_of(number + 1)
