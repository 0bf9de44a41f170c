"""Python values on their way to SQL. These checks stop only what SQL could no longer see."""

import json
from collections.abc import Collection, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

from pgweir.errors import InvalidArgument

Duration = timedelta | str
"""A `timedelta`, or PostgreSQL's interval text, such as "90 days"."""


class Literal(str):
    """Text that the server casts, so that no driver's adapters have a say in it."""

    sql_type: str


class _Interval(Literal):
    sql_type = "interval"


class _Jsonb(Literal):
    sql_type = "jsonb"


def whole(name: str, value: int) -> int:
    """Refuses floats and bools, which a driver or a JSON document might turn into a number."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidArgument(f"{name} must be an int, not {type(value).__name__}")
    return int(value)


def known_keywords(given: Mapping[str, object], known: Collection[str]) -> None:
    """What Python would check by itself, for keywords that are declared in a TypedDict."""
    if unknown := [name for name in given if name not in known]:
        raise InvalidArgument(f"unknown argument: {', '.join(unknown)}")


def aware(value: datetime) -> datetime:
    if value.utcoffset() is None:
        raise InvalidArgument(f"{value} has no time zone; pass an aware datetime")
    return value


def duration(value: Duration | None) -> Literal | None:
    if value is None:
        return None
    if isinstance(value, timedelta):
        return _Interval(_interval_text(value))
    # PostgreSQL would take a bare number for seconds, which "--older-than 90" does not mean.
    if not isinstance(value, str) or not value.strip("0123456789.+- "):
        raise InvalidArgument(f'a duration is a timedelta or text like "90 days", not {value!r}')
    return _Interval(value)


def document(value: object, *, exact: bool = False) -> Literal | None:
    """Times, decimals and UUIDs are written as text, or if it must be `exact`, refused."""
    if value is None:
        return None
    try:
        # An SQL_ASCII database refuses escapes such as \u00e9, so characters go as they are.
        default = None if exact else _plain
        return _Jsonb(json.dumps(value, allow_nan=False, ensure_ascii=False, default=default))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"cannot be sent as JSON: {error}") from error


def _interval_text(value: timedelta) -> str:
    # Every part carries its sign, so that IntervalStyle cannot change how it is read.
    if value < timedelta(0):
        return f"{value.days} days +{value.seconds}.{value.microseconds:06} seconds"
    parts = [f"{value.days} days"] if value.days else []
    if value.seconds or value.microseconds or not parts:
        parts.append(
            f"{value.seconds}.{value.microseconds:06}".rstrip("0").rstrip(".") + " seconds"
        )
    return " ".join(parts)


def _plain(value: object) -> str:
    if isinstance(value, datetime):
        return aware(value).isoformat()
    if isinstance(value, timedelta):
        return _interval_text(value)
    if isinstance(value, date | Decimal | UUID):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")
