"""Reports on a bucket: what was spent, which grant paid, and what a key's call made."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic

from pgweir.calls.call import Call, many, select
from pgweir.calls.group import E, operation
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, Literal, document, texts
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
    """The group's value of the first metadata key; None for entries without that key."""
    amount: N
    """What it spent, less refunds."""
    entries: int
    """In how many entries."""
    keys: dict[str, str | None]
    """The group's value of each metadata key that the report is by."""
    sums: dict[str, float]
    """The total of each metadata key that was to be summed."""


@dataclass(frozen=True, slots=True)
class Draw(Generic[N]):
    """What an entry took from a grant or an allowance, or gave to it."""

    grant_id: int
    """The entry that added the grant."""
    amount: N
    """Negative for what was taken."""
    expires_at: datetime | None
    """When the grant expires, if it does."""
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
    """A report's `by`, which is the text of an array."""

    cast = "cast(array(select jsonb_array_elements_text(cast({} as jsonb))) as text)"


class ReportCalls(Scope[E, N]):
    """The calls that report on a bucket."""

    @operation
    def usage(
        self,
        since: datetime,
        until: datetime | None = None,
        *,
        every: Duration = "1 day",
        by: str | Sequence[str] | None = None,
        sums: Sequence[str] | None = None,
        time_zone: str = "UTC",
    ) -> Call[list[UsageLine[N]]]:
        """Spending from `since` up to `until` or now, for each period of the calendar that has any.

        `by` is "spender" or a metadata key, or several. `sums` names metadata keys whose numbers
        are added up. Spending is what budgets count.
        """
        keys = [by] if isinstance(by, str) else by
        return self._repeatable(
            "credit_usage",
            self._each(UsageLine),
            since,
            until=until,
            every=every,
            by=None if keys is None else _Grouping(document(texts("by", keys))),
            sums=sums,
            bucket=self.bucket,
            time_zone=time_zone,
        )

    @operation
    def draws(self, entry_id: int | None) -> Call[list[Draw[N]]]:
        """Which grants paid for an entry. Other credit, overage or debt paid the rest."""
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
