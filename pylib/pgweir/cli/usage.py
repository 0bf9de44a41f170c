"""Spending by day, drawn as bars."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from math import ceil
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from rich.text import Text

from pgweir import UsageLine
from pgweir.cli.output import print_table

_LONGEST_BAR = 36


def zone(name: str) -> ZoneInfo:
    """The time zone of this name, or a ValueError for click to show."""
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not UTC or a zone such as Europe/Berlin") from None


def last_days(count: int, time_zone: ZoneInfo) -> list[date]:
    """So many days, of which today is the last."""
    today = datetime.now(time_zone).date()
    return [today - timedelta(days=back) for back in reversed(range(count))]


def start_of(day: date, time_zone: ZoneInfo) -> datetime:
    return datetime.combine(day, time(), time_zone)


def print_bars(
    lines: Sequence[UsageLine[Any]], days: Sequence[date], time_zone: ZoneInfo, by: str | None
) -> None:
    """A bar for each line, and an empty row for each day that has none."""
    most = max((line.amount for line in lines), default=0) or 1
    rows: dict[date, list[tuple[object, ...]]] = {day: [] for day in days}
    for line in lines:
        group = [line.spender if by == "spender" else line.value] if by else []
        bar = Text("█" * ceil(line.amount * _LONGEST_BAR / most), "cyan")
        day = line.period_start.astimezone(time_zone).date()
        rows.setdefault(day, []).append((*group, line.amount, bar))

    idle = (None, 0) if by else (0,)
    print_table(
        ["day", *(["spender" if by == "spender" else "value"] if by else []), "spent", ""],
        [(day, *row) for day, found in rows.items() for row in found or [idle]],
    )
