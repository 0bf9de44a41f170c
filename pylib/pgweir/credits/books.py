"""Closing the books, and their roll-forward."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from pgweir.calls.call import (
    SLOW_SECONDS,
    Call,
    Rows,
    repeatable,
    scalar,
    scalars,
    select,
    side_call,
)
from pgweir.calls.executor import awaited
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key

_MOVEMENTS = """
    select m.movement, m.source, b.currency,
           cast(m.amount * coalesce(cast('1e-' || b.scale as numeric), 1) as text) as amount
    from weir.credit_movements($1, $2, $3, $4) with ordinality m
    left join weir.money_buckets b on b.bucket = $3 order by m.ordinality"""
_CLOSED_UNTIL = "select max(until) as until from weir.closings where finished_at is not null"


@dataclass(frozen=True, slots=True)
class Movement:
    """One line of a roll-forward."""

    movement: str
    """Such as opening, added, allowances, overage, spent, expired or closing."""
    source: str | None
    """The category of what was added, or what paid for what was spent."""
    amount: int | Decimal
    """Signed, so the lines before closing add up to it. On a money bucket it is a Decimal."""
    currency: str | None
    """The bucket's currency, if it has one."""


class BookCalls(CallGroup[E]):
    """The calls that finance needs."""

    @operation
    def credit_movements(
        self, since: datetime, until: datetime, bucket: str = "default", owner: Key | None = None
    ) -> Call[list[Movement]]:
        """How a bucket's balances before `since` became those before `until`, of all or one."""
        made = select(_MOVEMENTS, _movements, since=since, until=until, bucket=bucket, owner=owner)
        made.timeout = SLOW_SECONDS
        return made

    @operation
    async def close_books(self, until: datetime) -> None:
        """Stores all that was due before `until`, after which no report before it changes.

        It commits as it goes, and needs the manage level. If it fails, call it again.
        """
        step = side_call(repeatable("close_books_step", scalar, until))
        while await awaited(self._executor.run(step)):
            pass

    @operation
    def books_closed_until(self) -> Call[datetime | None]:
        """The `until` of the last closing that has finished, if any."""
        return select(
            _CLOSED_UNTIL,
            lambda rows: (until := scalar(rows)["until"]) and datetime.fromisoformat(until),
        )


def _movements(rows: Rows) -> list[Movement]:
    def amount(row: dict[str, Any]) -> int | Decimal:
        return Decimal(row["amount"]) if row["currency"] else int(row["amount"])

    return [Movement(**row | {"amount": amount(row)}) for row in scalars(rows)]
