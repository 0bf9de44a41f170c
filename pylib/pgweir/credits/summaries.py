"""One owner in one answer."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, TypeVar

from pgweir.calls.call import Rows, build
from pgweir.credits.plans import Allowance, Budget
from pgweir.credits.results import Grant, N

T = TypeVar("T")
_COUNTS = "entry_id", "hold_id", "priority"


@dataclass(frozen=True, slots=True)
class Subscription:
    """The plan that an owner is on."""

    plan: str
    """The plan in force now."""
    next_plan: str | None
    """The plan that takes over at `changes_at`; None if the subscription ends then, or goes on."""
    changes_at: datetime | None
    """When a change that is waiting takes effect."""
    as_of: datetime
    """The time of the last event that was applied."""


@dataclass(frozen=True, slots=True)
class OpenHold(Generic[N]):
    """Credit that is set aside now."""

    hold_id: int
    """Unique for its owner."""
    amount: N
    """How much is held."""
    spender: list[str] | None
    """The path whose budgets count it, if any."""
    description: str | None
    """The text that it was given, if any."""
    expires_at: datetime
    """When it lapses."""


@dataclass(frozen=True, slots=True)
class BucketSummary(Generic[N]):
    """All that decides what one bucket may spend. On a money bucket, amounts are `Decimal`."""

    currency: str | None
    """None for plain credits."""
    balance: N
    """The balance now."""
    available: N
    """The balance less open holds."""
    minimum_balance: N
    """How low the guard lets it go."""
    holds: list[OpenHold[N]]
    """The open holds, oldest first."""
    allowance: Allowance[N] | None
    """The allowance, if it has one."""
    grants: list[Grant[N]]
    """The additions that have credit left, or have yet to start."""
    budgets: list[Budget[N]]
    """Each before those below it."""
    unpaid: N
    """The sum of its unpaid usage."""


@dataclass(frozen=True, slots=True)
class CreditSummary:
    """An owner's plan and buckets."""

    owner: str
    """The owner's key."""
    subscription: Subscription | None
    """None if it is on no plan."""
    values: dict[str, int]
    """The values of its plan."""
    buckets: dict[str, BucketSummary[Any]]
    """Each bucket that it has used, by name."""


def summary_of(rows: Rows) -> CreditSummary:
    """Decodes weir.credit_summary."""
    row = json.loads(rows[0], parse_float=Decimal)
    subscription = row["subscription"] and build(Subscription, row["subscription"])
    buckets = {name: _bucket(row["buckets"][name]) for name in sorted(row["buckets"])}
    return CreditSummary(row["owner"], subscription, row["values"], buckets)


def _bucket(row: dict[str, Any]) -> BucketSummary[Any]:
    def built(kind: type[T], figures: dict[str, Any]) -> T:
        amounts = [n for n, value in figures.items() if type(value) is int and n not in _COUNTS]
        return build(kind, figures | {n: Decimal(figures[n]) for n in amounts if row["currency"]})

    parts = {
        "holds": [built(OpenHold, hold) for hold in row["holds"]],
        "allowance": row["allowance"] and built(Allowance, row["allowance"]),
        "grants": [built(Grant, grant) for grant in row["grants"]],
        "budgets": [built(Budget, budget) for budget in row["budgets"]],
    }
    return built(BucketSummary, row | parts)
