"""Amounts, times and durations as people read them."""

import json
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

_UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}


def amount(figure: int | Decimal | str, currency: str | None = None, sign: str = "") -> str:
    """Such as 1,500, or 15.00 USD. With the sign "+", it always has one."""
    return f"{Decimal(figure):{sign},f}" + (f" {currency}" if currency else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 job" or "1,500 jobs". The plural is always made with an s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def instant(moment: datetime | str) -> datetime:
    """Parses ISO 8601 text, and leaves a datetime as it is."""
    return datetime.fromisoformat(moment) if isinstance(moment, str) else moment


def time(moment: datetime | str, zone: ZoneInfo) -> str:
    """Such as 2025-01-31 09:30:00 CET. A time that Python cannot hold is shown as it came."""
    try:
        return f"{instant(moment).astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"
    except (OverflowError, ValueError):  # PostgreSQL has more years than Python
        return str(moment)


def span(seconds: float | Decimal) -> str:
    """A length of time in its largest unit, such as "3 hours"."""
    unit = next((name for name, size in _UNITS.items() if seconds >= size), "second")
    return counted(int(seconds) // _UNITS[unit], unit)


def distance(moment: datetime | str, now: datetime) -> str:
    """Such as "in 2 days" or "5 minutes ago"."""
    try:
        seconds = (instant(moment) - now).total_seconds()
    except ValueError:
        return ""
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"


def per(duration: str) -> str:
    """Such as "per month" or "per 30 days"."""
    return f"per {duration.removeprefix('1 ') if duration.count(' ') == 1 else duration}"


def spender(path: list[str] | None) -> str:
    """A path such as "team > alice", or an empty string for no spender."""
    return " > ".join(path or ())


def document(value: object) -> str:
    """JSON with non-ASCII text left unescaped, and decimals written as floats."""
    return json.dumps(value, ensure_ascii=False, default=float)


def sentence(message: object) -> str:
    """One of the database's messages, with a capital and a full stop."""
    text = str(message)
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."
