"""A model of an allowance, as docs/plans.md describes it, to replay each subscriber's ledger on."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import psycopg

_PERIOD = timedelta(minutes=1)

# Each deduction with the balance that it left, and each change of plan, in their owner's order.
_EVENTS = """
    select owner, kind, at, amount, balance from (
      select owner, entry_id as position, kind, created_at as at, -amount as amount,
             sum(amount) over (partition by owner order by entry_id) as balance
      from weir.credit_entries where owner like 'subscriber:%'
      union all
      select owner, version + 0.5, on_change, period_start, amount, null from plan_changes
    ) events
    where kind not in ('allowance', 'expiry') order by position"""


@dataclass
class Allowance:
    amount: int
    next_amount: int
    rollover_max: int
    period_end: datetime
    rollover: int = 0
    used: int = 0

    def left(self) -> int:
        return max(self.amount + self.rollover - self.used, 0)

    def advance_to(self, at: datetime) -> None:
        while self.period_end <= at:
            self._renew(self.period_end)

    def change(self, amount: int, on_change: str, at: datetime) -> None:
        self.next_amount = amount
        if on_change == "keep_usage":
            self.amount = amount
        elif on_change == "reset" and amount != self.amount:
            self._renew(at)

    def _renew(self, at: datetime) -> None:
        self.rollover = min(self.left(), self.rollover_max)
        self.amount, self.used, self.period_end = self.next_amount, 0, at + _PERIOD


def count_wrong_balances(db: psycopg.Connection[Any]) -> int:
    """How many deductions left another balance in the ledger than they leave in the model."""
    plans = db.execute("select owner, amount, rollover_max, anchor from plans")
    allowances = {
        owner: Allowance(amount, amount, rollover_max, anchor + _PERIOD)
        for owner, amount, rollover_max, anchor in plans
    }
    wrong = 0
    for owner, kind, at, amount, balance in db.execute(_EVENTS):
        allowance = allowances[owner]
        allowance.advance_to(at)
        if balance is None:
            allowance.change(amount, kind, at)
        else:
            wrong += balance != allowance.left() - amount
            allowance.used += amount
    return wrong
