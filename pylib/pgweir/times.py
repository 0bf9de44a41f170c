"""Zones, days and months, as people write them."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError


def zone(name: str) -> ZoneInfo:
    """The time zone of this name. Raises ValueError if there is none."""
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not UTC or a zone such as Europe/Berlin") from None


def month(written: str) -> tuple[datetime, datetime]:
    """The start of the month YYYY-MM and that of the next, in no zone yet."""
    try:
        start = datetime.fromisoformat(f"{written}-01T00:00")
        return start, (start + timedelta(days=31)).replace(day=1)
    except (ValueError, OverflowError):
        raise ValueError(f"{written!r} is not a month such as 2025-03") from None


def in_zone(moment: datetime, time_zone: ZoneInfo | None) -> datetime:
    """The time, taken as one of this zone unless it has its own."""
    return moment if moment.tzinfo else moment.replace(tzinfo=time_zone)


def last_days(count: int, time_zone: ZoneInfo, now: datetime | None = None) -> list[date]:
    """So many days, of which today is the last."""
    today = (now or datetime.now(time_zone)).astimezone(time_zone).date()
    return [today - timedelta(days=back) for back in reversed(range(count))]


def start_of(day: date, time_zone: ZoneInfo) -> datetime:
    """The day's midnight."""
    return datetime.combine(day, time(), time_zone)
