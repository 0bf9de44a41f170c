"""Reports on a bucket: what was spent, which grant paid, and what a key's call made."""

from dataclasses import dataclass
from datetime import datetime
from typing import Generic

from pgweir.calls.call import Call, many, select
from pgweir.calls.group import E, operation
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, Literal, text
from pgweir.credits.results import N
from pgweir.credits.scope import Scope

_DRAWS = "select * from weir.list_draws($1, $3) where bucket = $2 order by expires_at, grant_id"
_REQUEST = "select * from weir.find_request($1, $2)"


@dataclass(frozen=True, slots=True)
class UsageLine(Generic[N]):
    """What one group spent in one period."""

    period_start: datetime
    """When the period began."""
    period_end: datetime
    """When the next begins."""
    spender: list[str] | None
    """The group's path, in a report by spender."""
    value: str | None
    """The group's value, in a report by a metadata key; None for entries without that key."""
    amount: N
    """What it spent, less refunds."""
    entries: int
    """In how many entries."""


@dataclass(frozen=True, slots=True)
class Draw(Generic[N]):
    """What an entry took from an expiring grant or an allowance, or gave to it."""

    grant_id: int
    """The entry that added the grant."""
    amount: N
    """Negative for what was taken."""
    expires_at: datetime
    """When the grant expires."""
    covers_debt: bool
    """True if the grant lost this to an overdraft."""


@dataclass(frozen=True, slots=True)
class CreditRequest:
    """What the call with an idempotency key made."""

    operation: str
    """What it asked for, such as add, deduct or hold."""
    entry_id: int | None
    """The entry that it wrote, if any."""
    hold_id: int | None
    """The hold that it placed, if any."""


class _Grouping(Literal):
    """A report's `by` is text, where other functions' is a duration."""

    cast = "cast({} as text)"


class ReportCalls(Scope[E, N]):
    """The calls that report on a bucket."""

    @operation
    def usage(
        self,
        since: datetime,
        until: datetime | None = None,
        *,
        every: Duration = "1 day",
        by: str | None = None,
        time_zone: str = "UTC",
    ) -> Call[list[UsageLine[N]]]:
        """Spending from `since` up to `until` or now, for each period of the calendar that has any.

        `by` is "spender" or a metadata key. Spending is what budgets count.
        """
        return self._repeatable(
            "credit_usage",
            self._each(UsageLine),
            since,
            until=until,
            every=every,
            by=None if by is None else _Grouping(text("by", by)),
            bucket=self.bucket,
            time_zone=time_zone,
        )

    @operation
    def draws(self, entry_id: int | None) -> Call[list[Draw[N]]]:
        """Which grants paid for an entry. The rest of its amount is credit that does not expire."""
        return self._select(_DRAWS, self._each(Draw), entry_id=entry_id)

    @operation
    def find(self, idempotency_key: Key) -> Call[CreditRequest | None]:
        """What the owner's call with this key made, in any bucket; None if the key is unused."""
        return select(
            _REQUEST,
            lambda rows: many(CreditRequest)(rows)[0] if rows else None,
            owner=self.owner,
            idempotency_key=idempotency_key,
        )
