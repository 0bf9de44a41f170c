"""The figures of a chart of stacked bars, in percent of its width and height."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from pgweir import times
from pgweir.console.visits import Visit

Point = tuple[Hashable, str, int | Decimal]
"""A bar, a series, and how much it adds."""


@dataclass(frozen=True)
class Part:
    """One series' piece of a bar. `series` is an index, and `top` is measured from the top."""

    series: int
    top: float
    height: float


@dataclass(frozen=True)
class Bar:
    """It has a figure for every series, but a part only for each figure above zero."""

    label: str
    figures: list[Decimal]
    parts: list[Part]


@dataclass(frozen=True)
class Chart:
    """`highest` is the total that the tallest bar shows, and `text_of` formats a figure."""

    series: Sequence[str]
    bars: list[Bar]
    highest: Decimal
    text_of: Callable[[Decimal], str]


def stacked(
    labels: Mapping[Any, str],
    series: Sequence[str],
    points: Iterable[Point],
    text_of: Callable[[Decimal], str],
) -> Chart:
    """A bar for each label. Points that belong to none are left out."""
    figures = {bar: [Decimal(0)] * len(series) for bar in labels}
    for bar, name, figure in points:
        if bar in figures:
            figures[bar][series.index(name)] += figure
    highest = max(sum((f for f in row if f > 0), Decimal(0)) for row in figures.values())
    bars = [Bar(labels[bar], row, _parts(row, highest)) for bar, row in figures.items()]
    return Chart(series, bars, highest, text_of)


def _parts(figures: Sequence[Decimal], highest: Decimal) -> list[Part]:
    parts, top = [], 100.0
    for series, figure in enumerate(figures):
        if figure > 0:
            top -= (height := float(100 * figure / highest))
            parts.append(Part(series, round(top, 2), round(height, 2)))
    return parts


def last_days(visit: Visit, count: int) -> dict[date, str]:
    """The labels of so many days, of which today is the last."""
    return {day: f"{day:%b} {day.day}" for day in times.last_days(count, visit.zone, visit.now)}
