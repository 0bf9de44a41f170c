"""Spending by day, drawn as bars."""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from math import ceil
from typing import Any
from zoneinfo import ZoneInfo

from rich.text import Text

from pgweir import UsageLine
from pgweir.cli.output import print_table

_LONGEST_BAR = 36


def print_bars(
    lines: Sequence[UsageLine[Any]],
    days: Sequence[date],
    time_zone: ZoneInfo,
    by: Sequence[str],
    sums: Sequence[str],
) -> None:
    """A bar for each line, and an empty row for each day that has none."""
    most = max((line.amount for line in lines), default=0) or 1
    rows: dict[date, list[tuple[object, ...]]] = {day: [] for day in days}
    for line in lines:
        group = [line.spender if key == "spender" else line.keys.get(key) for key in by]
        totals = [Decimal(str(line.sums.get(key) or 0)) for key in sums]
        bar = Text("█" * ceil(line.amount * _LONGEST_BAR / most), "cyan")
        day = line.period_start.astimezone(time_zone).date()
        rows.setdefault(day, []).append((*group, *totals, line.amount, bar))

    idle = (*[None] * (len(by) + len(sums)), 0)
    print_table(
        ["day", *by, *sums, "spent", ""],
        [(day, *row) for day, found in rows.items() for row in found or [idle]],
    )
