"""A call as a value: its SQL, its arguments and its decoder. Executors do the I/O.

Rows come back as JSON text. That reads the same through every driver, row factory and DateStyle.
"""

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, Generic, TypeVar, get_args, get_type_hints

from pgweir.calls.arguments import converted, converters_of
from pgweir.calls.catalog import facts_of
from pgweir.calls.values import Literal

T = TypeVar("T")
Rows = Sequence[str]
LockKey = tuple[str, str]
"""Something that a call locks: a kind, such as "owner", and a key."""
SLOW_SECONDS = 3600
_decode_json = json.JSONDecoder().raw_decode  # `json.loads` without its search for white space


@dataclass(frozen=True)
class Dialogue(Generic[T]):
    """Several calls in one transaction. An operation or a decoder may return one.

    The generator yields each call and is sent its result. After a conflict it starts again.
    """

    start: Callable[[], Generator["Call[Any]", Any, T]]
    """Makes a new generator for each attempt."""
    repeatable: bool = False
    """Safe to start again if the connection is lost."""


Decoder = Callable[[Rows], T | Dialogue[T]]


@dataclass(slots=True)
class Call(Generic[T]):
    """One statement, and how to turn its rows into a result."""

    sql: str
    """Has $1, $2... for the arguments, and selects one column of JSON text."""
    arguments: Sequence[object]
    """Already checked and converted."""
    decode: Decoder[T]
    """Makes the result from the rows, or raises the refusal that they hold."""
    repeatable: bool = False
    """Safe to send again if the connection is lost in mid-call."""
    side: bool = False
    """Commits by itself, on a connection kept for the purpose, even inside a transaction."""
    once: bool = False
    """For a side call: a retried transaction gets the first answer, and does not send it."""
    durable: bool = True
    """If false, a call with a transaction to itself does not wait for the disk."""
    keys: tuple[LockKey, ...] = ()
    """What it locks, if that is known. Only such calls are gathered."""
    batch: str = ""
    """The function that can make it together with others, if there is one."""
    function: str = ""
    """The function that it calls, if it is more than a query."""
    keywords: tuple[str, ...] = ()
    """The names of the last arguments. The others go by position."""
    timeout: float | None = None
    """Seconds until it must have been answered, in place of the client's timeout."""
    lock_timeout: float | None = None
    """Seconds that it waits for a lock, in place of the client's."""
    may_be_shed: bool = True
    """Whether it may be turned away when too many calls are waiting."""
    if_lost: Callable[[Any], object] | None = None
    """Is given the keeper's executor if the call ends in OutcomeUnknown."""


def call(function: str, decode: Decoder[T], /, *required: object, **optional: object) -> Call[T]:
    """A call of `weir.<function>`. Optional arguments that are None are left to their defaults.

    Every argument is checked and converted for its parameter; see `calls.arguments`.
    """
    facts, converters = facts_of(function), converters_of(function)
    named = {name: value for name, value in optional.items() if value is not None}
    arguments: tuple[Any, ...] = (
        *map(converted, converters, required, converters.values()),
        *map(converted, named, named.values(), map(converters.get, named)),
    )
    casts = tuple([value.cast if isinstance(value, Literal) else None for value in arguments])
    made = Call(_function_sql(function, keywords := tuple(named), casts), arguments, decode)
    made.function, made.keywords, made.repeatable = function, keywords, "idempotency_key" in named
    made.keys, made.batch = tuple(zip(facts.locks, arguments, strict=False)), facts.batch
    if facts.is_slow:
        made.timeout = SLOW_SECONDS
    return made


def repeatable(
    function: str, decode: Decoder[T], /, *required: object, **optional: object
) -> Call[T]:
    """The same for a function that only looks, or that is harmless to repeat."""
    made = call(function, decode, *required, **optional)
    made.repeatable = True
    return made


def select(query: str, decode: Decoder[T], /, *ready: object, **named: object) -> Call[T]:
    """A query on pgweir's views, with $1, $2... for its arguments, in the order given.

    Pass a user's values by name, so that they are checked as in `call`.
    """
    arguments = (*ready, *map(converted, named, named.values()))
    return Call(_as_json(f"({query})"), arguments, decode, repeatable=True)


def side_call(made: Call[T], *, once: bool = False) -> Call[T]:
    """Makes the call commit by itself on a second connection, whatever becomes of the caller's."""
    made.side, made.once = True, once
    return made


@lru_cache(maxsize=1024)
def _function_sql(function: str, names: tuple[str, ...], casts: tuple[str | None, ...]) -> str:
    labels = [""] * (len(casts) - len(names)) + [f'"{name}" => ' for name in names]
    arguments = (
        label + (cast.format(f"cast(${position} as text)") if cast else f"${position}")
        for position, (label, cast) in enumerate(zip(labels, casts, strict=True), start=1)
    )
    return _as_json(f"weir.{function}({', '.join(arguments)})")


def _as_json(source: str) -> str:
    # A column would win over a row of the same name, so the row has one that no column has.
    return f"select cast(pg_catalog.to_json(whole_row) as text) from {source} as whole_row"


def scalar(rows: Rows) -> Any:
    """Decodes a single value, or a single row as a dict."""
    return json.loads(rows[0] or "null")


def scalars(rows: Rows) -> list[Any]:
    """Decodes each row as `scalar` does."""
    values: list[Any] = _decode_json(f"[{','.join(rows)}]")[0]
    return values


def instant(rows: Rows) -> datetime:
    """Decodes a single timestamptz."""
    return datetime.fromisoformat(scalar(rows))


def nothing(rows: Rows) -> None:
    """Decodes the result of a function that returns void."""


@cache
def _builder(kind: Any) -> Callable[[dict[str, Any]], Any]:
    hints = get_type_hints(kind)
    names = [field.name for field in fields(kind)]
    instants = [name for name in names if datetime in (hints[name], *get_args(hints[name]))]

    def from_row(row: dict[str, Any]) -> Any:
        for name in instants:
            if row[name] is not None:
                row[name] = datetime.fromisoformat(row[name])
        return kind(*[row[name] for name in names])

    return from_row


def build(kind: type[T], row: dict[str, Any]) -> T:
    """Makes a dataclass from a row. Columns that a newer schema has added are left out."""
    made: T = _builder(kind)(row)  # type: ignore[arg-type]
    return made


def one(kind: type[T]) -> Callable[[Rows], T]:
    """A decoder of one row into this dataclass."""
    return lambda rows: build(kind, json.loads(rows[0]))


def many(kind: type[T]) -> Callable[[Rows], list[T]]:
    """A decoder of each row into this dataclass."""
    return lambda rows: [build(kind, row) for row in scalars(rows)]
