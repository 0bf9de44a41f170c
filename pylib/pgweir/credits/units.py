"""How a bucket's amounts travel: as whole credits, or as money that the server converts."""

import json
from dataclasses import replace
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from typing import Any, Protocol, TypeVar

from pgweir.calls.call import Call, Rows, scalars
from pgweir.calls.values import Literal, document, text, unfit, whole, wrong_type
from pgweir.credits.results import N

T = TypeVar("T")
_NOT_AMOUNTS = "entries", "every_parts", "metadata", "priority", "sums"
_ROUNDING_UP = Context(prec=40, rounding=ROUND_CEILING)


class Units(Protocol[N]):
    """What lets one method serve both kinds of bucket."""

    @property
    def currency(self) -> str | None:
        """None for whole credits."""

    def amount(self, name: str, value: N | None) -> object:
        """The argument for an amount."""

    def id(self, name: str, value: int | None) -> object:
        """The argument for the id of the entry or hold that an amount applies to."""

    def answering(self, made: Call[T]) -> Call[T]:
        """The call, with the amounts of its answer in these units."""

    def parse(self, rows: Rows) -> list[Any]:
        """The value of each row of such an answer."""

    def rounded_up(self, name: str, value: N, like: N) -> N:
        """Usage as the bucket that answered `like` can store it. This sends nothing."""


class WholeCredits:
    """The ledger's own units, which need no converting."""

    currency = None

    def amount(self, name: str, value: int | None) -> object:
        return None if value is None else whole(name, value)

    id = amount

    def answering(self, made: Call[T]) -> Call[T]:
        return made

    def parse(self, rows: Rows) -> list[Any]:
        return scalars(rows)

    def rounded_up(self, name: str, value: int, like: int) -> int:
        return whole(name, value)


class _MinorUnits(Literal):
    cast = (
        "(select weir.to_minor_units(cast(given ->> 0 as numeric), given ->> 1, given ->> 2)"
        " from cast({} as jsonb) as given)"
    )

    def as_json(self) -> str:
        return json.dumps(json.loads(self)[0])


class _IdInBucket(Literal):
    cast = (
        "(select weir.id_in_bucket(given ->> 0, cast(given ->> 1 as bigint), given ->> 2)"
        " from cast({} as jsonb) as given)"
    )

    def as_json(self) -> str:
        return json.dumps(json.loads(self)[1])


class Currency:
    """Whole units of a currency. The server converts them both ways, in the same statement."""

    def __init__(self, owner: str, bucket: str, currency: str) -> None:
        self._owner, self._bucket = owner, text("bucket", bucket)
        self.currency = text("currency", currency)

    def amount(self, name: str, value: Decimal | None) -> object:
        if value is None:
            return None
        return _MinorUnits(document([_decimal(name, value), self.currency, self._bucket]))

    def id(self, name: str, value: int | None) -> object:
        if value is None:
            return None
        return _IdInBucket(document([self._owner, whole(name, value), self._bucket]))

    def answering(self, made: Call[T]) -> Call[T]:
        count = len(made.arguments)
        sql = (
            f"select cast(weir.in_currency(cast(answer as jsonb), ${count + 1}, ${count + 2})"
            f" as text) from ({made.sql}) as answers (answer)"
        )
        arguments = *made.arguments, self.currency, self._bucket
        keywords = *made.keywords, "currency", "bucket"
        return replace(made, sql=sql, arguments=arguments, keywords=keywords)

    def parse(self, rows: Rows) -> list[Any]:
        return [with_decimals(row) for row in rows]

    def rounded_up(self, name: str, value: Decimal, like: Decimal) -> Decimal:
        value, scale = _decimal(name, value), -int(like.as_tuple().exponent)
        if not value.is_finite() or value.copy_abs() > Fraction(2**63 - 1, 10**scale):
            raise unfit(name, f"is out of range: {value}")
        return value.quantize(like, context=_ROUNDING_UP)


def _decimal(name: str, value: Decimal | int) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, Decimal | int):
        raise wrong_type(name, "a Decimal", value)
    return Decimal(value)


def with_decimals(row: str) -> Any:
    """Every number as a Decimal, but for ids, counts and the user's own JSON."""
    exact = json.loads(row, parse_float=Decimal, parse_int=Decimal)
    if isinstance(exact, dict):
        for name, plain in json.loads(row).items():
            if name.endswith("_id") or name in _NOT_AMOUNTS:
                exact[name] = plain
    return exact
