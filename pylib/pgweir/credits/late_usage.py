"""Usage that reaches the ledger after the fact: what is reported, unpaid, or recorded by hand."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, Unpack

from pgweir.calls.call import Call, build
from pgweir.calls.group import E, operation
from pgweir.credits.results import CreditResult, N
from pgweir.credits.scope import Notes, Scope, Spender

TicketStatus = Literal["open", "lapsed", "settled"]
"""What has become of a ticket."""


class UsageNotes(Notes, total=False):
    """What usage that is recorded after the fact may carry."""

    spender: Spender | None
    """Who spent. The budgets of this path count it, but cannot refuse it."""


@dataclass(frozen=True, slots=True)
class UnpaidUsage(Generic[N]):
    """What finished work used beyond what the guard and the budgets let it be charged."""

    hold_id: int
    """The hold that the work ran under. Pass the last one as `after` for the next page."""
    amount: N
    """What is still owed."""
    spender: list[str] | None
    """The path whose budgets must have room for it, if the work had one."""
    description: str | None
    """The text that its entry will have, if any."""
    metadata: Any
    """The JSON value that its entry will have, if any."""
    occurred_at: datetime
    """When the work was done."""


@dataclass(frozen=True, slots=True)
class Collection(Generic[N]):
    """The answer to collecting a bucket's unpaid usage."""

    collected: N
    """What this call charged."""
    unpaid: N
    """What is still owed."""
    balance: N
    """The balance that this call left."""


@dataclass(frozen=True, slots=True)
class TicketRecord(Generic[N]):
    """A ticket as the server remembers it, without its secret."""

    ticket_id: str
    """What logs call it. It is not enough to settle the ticket."""
    hold_id: int
    """Its hold. Pass the last one as `before` for the next page."""
    spender: list[str] | None
    """The path that it was admitted for, if any."""
    reserved: N
    """What was set aside."""
    reported: N | None
    """The last report, or the settlement; None if there has been neither."""
    status: TicketStatus
    """A lapsed ticket is charged its last report."""
    expires_at: datetime
    """When it lapses. It is forgotten a day later."""


class LateUsageCalls(Scope[E, N]):
    """The calls that show and charge usage which a settlement has not."""

    @operation
    def record_usage(
        self,
        amount: N,
        occurred_at: datetime | None = None,
        description: str | None = None,
        **notes: Unpack[UsageNotes],
    ) -> Call[CreditResult[N]]:
        """Deducts for work that is already done. It needs the manage level.

        No guard or budget refuses it, so it may leave a debt. Credit that has expired unused since
        `occurred_at` pays first, and budgets and reports count it then. A time up to a day ahead is
        taken as now, and a later one raises InvalidArgument.
        """
        used, decode = self._units.amount("amount", amount), self._accepted(CreditResult)
        optional = {"occurred_at": occurred_at, "description": description, **notes}
        return self._call("record_usage", decode, used, bucket=self.bucket, **optional)

    @operation
    def collect_unpaid(self) -> Call[Collection[N]]:
        """Charges as much unpaid usage as the guard and the budgets now allow, oldest first.

        It needs the manage level.
        """
        return self._call(
            "collect_unpaid", lambda rows: build(Collection, self._value(rows)), self.bucket
        )

    @operation
    def unpaid_usage(
        self, *, after: int | None = None, limit: int = 100
    ) -> Call[list[UnpaidUsage[N]]]:
        """A page of what is owed, oldest first. `after` is the previous page's last `hold_id`."""
        return self._repeatable(
            "list_unpaid_usage", self._each(UnpaidUsage), self.bucket, after, limit
        )

    @operation
    def tickets(
        self, *, status: TicketStatus | None = None, before: int | None = None, limit: int = 100
    ) -> Call[list[TicketRecord[N]]]:
        """A page of tickets, newest first. `before` is the previous page's last `hold_id`."""
        page = self.bucket, status, before, limit
        return self._repeatable("list_tickets", self._each(TicketRecord), *page)
