"""Python values on their way to SQL. These checks stop only what SQL could no longer see."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from json.encoder import encode_basestring
from uuid import UUID

from pgweir.errors import InvalidArgument

Duration = timedelta | str
"""A `timedelta`, or PostgreSQL's interval text, such as "90 days"."""

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_HAS_NUL = "has a NUL character, which PostgreSQL cannot store"


class Literal(str):
    """Text that the server casts, so that no driver's adapters have a say in it."""

    cast: str
    """The SQL that makes the value, with {} for the text."""

    def as_json(self) -> str:
        """The value as an argument in a batch."""
        return encode_basestring(self)


class _Interval(Literal):
    cast = "cast({} as interval)"


class _DurationText(Literal):
    cast = "weir.parse_duration({})"


class Jsonb(Literal):
    """JSON text."""

    cast = "cast({} as jsonb)"

    def as_json(self) -> str:
        return self


def unfit(name: str, problem: str) -> InvalidArgument:
    """The error for a bad argument, with its name in the message and in `details`."""
    return InvalidArgument(f"{name} {problem}", {"argument": name})


def wrong_type(name: str, wanted: str, value: object) -> InvalidArgument:
    """The error for an argument that is not what `wanted` describes, such as "an int"."""
    return unfit(name, f"must be {wanted}, not {type(value).__name__}")


def whole(name: str, value: int, bits: int = 64) -> int:
    """Refuses floats and bools, which a driver or a JSON document might turn into a number."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, int)):
        raise wrong_type(name, "an int", value)
    if (value if value >= 0 else ~value).bit_length() >= bits:
        raise unfit(name, f"is out of range for a {bits}-bit integer")
    return int(value)


def flag(name: str, value: bool) -> bool:
    """Refuses all but a bool, since PostgreSQL and Python disagree on whether "no" is true."""
    if not isinstance(value, bool):
        raise wrong_type(name, "a bool", value)
    return value


def text(name: str, value: object) -> str:
    """A plain str that PostgreSQL can store, also from an enum of str or a lazy translation."""
    if type(value) is str and value.isascii() and "\0" not in value:
        return value
    if not hasattr(value, "casefold"):
        raise wrong_type(name, "text", value)
    plain = str.__str__(value) if isinstance(value, str) else str(value)
    if "\0" in plain:
        raise unfit(name, _HAS_NUL)
    if not plain.isascii() and (found := _SURROGATE.search(plain)):
        raise unfit(name, f"has the lone surrogate {found[0]!a}, which is not a character")
    return plain


def texts(name: str, values: Iterable[object]) -> list[str]:
    """A list of texts. One text is refused, since it would pass for a list of its letters."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise wrong_type(name, "a list of texts", values)
    return [text(name, value) for value in values]


def known_keywords(given: Mapping[str, object], known: Collection[str]) -> None:
    """What Python would check by itself, for keywords that are declared in a TypedDict."""
    if unknown := [name for name in given if name not in known]:
        raise InvalidArgument(f"unknown argument: {', '.join(unknown)}")


def moment(name: str, value: datetime) -> datetime:
    """Refuses all but an aware datetime, which alone names the same instant everywhere."""
    if not isinstance(value, datetime):
        raise wrong_type(name, "an aware datetime", value)
    if value.utcoffset() is None:
        raise unfit(name, f"({value}) has no time zone; pass an aware datetime")
    return value


def aware(value: datetime) -> datetime:
    """`moment` for an instant that is not an argument of its own."""
    return moment("the instant", value)


def duration(value: Duration | None, name: str = "a duration") -> Literal | None:
    """A duration for the server, which refuses text that PostgreSQL would misread."""
    if value is None:
        return None
    if isinstance(value, timedelta):
        return _Interval(_interval_text(value))
    if not isinstance(value, str):
        raise wrong_type(name, 'a timedelta or text like "90 days"', value)
    return _DurationText(text(name, value))


def document(value: object, name: str = "a document", *, exact: bool = False) -> Literal | None:
    """JSON text. Times, decimals and UUIDs become text, or if it must be `exact`, are refused."""
    if value is None:
        return None
    try:
        written = (_encode_exactly if exact else _encode)(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise unfit(name, f"cannot be sent as JSON: {error}") from error
    # Once the escaped backslashes are gone, each remaining backslash starts an escape.
    if r"\u0000" in written.replace(r"\\", ""):
        raise unfit(name, _HAS_NUL)
    return Jsonb(text(name, written))


@lru_cache(maxsize=256)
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


# An SQL_ASCII database refuses escapes such as \u00e9, so characters go as they are.
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode
_encode_exactly = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
