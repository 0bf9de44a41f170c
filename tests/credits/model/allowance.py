"""An allowance's terms, and what its period has used, counted from the spends themselves."""

from dataclasses import dataclass, replace

from tests.credits.model.periods import Calendar, period
from tests.credits.model.purse import Grant


@dataclass(frozen=True)
class Terms:
    calendar: Calendar
    amount: int = 0
    rollover_max: int = 0
    overage_max: int = 0


class Allowance:
    def __init__(self, purse, first_renewal):
        """It starts with an empty period."""
        self.purse = purse
        self.terms = self.next_terms = Terms(Calendar("1 month", first_renewal))
        self.cancelled = self.from_plan = False
        self.start_afresh()
        self.open_period(purse.now, first_renewal)

    def start_afresh(self):
        """No later change of calendar reaches back beyond this."""
        self.grants, self.spends, self.overages = [], [], []

    def open_period(self, start, end):
        self.grant = Grant(start, end, category="allowance")
        self.grants.append(self.grant)
        self.purse.grants.append(self.grant)
        self.rollover = self.withheld = 0

    def used(self):
        """Debt that earlier periods repaid counts, but not what a hold kept beyond their end."""
        repaid = sum(grant.repaid for grant in self.grants if grant.expires > self.grant.since)
        return repaid + sum(
            source in self.grants and spend.made < source.expires
            for spend in self.spends
            if spend.made >= self.grant.since
            for source in spend.paid_by
        )

    def follows(self, calendar):
        return not self.withheld and self.grant.expires == period(calendar, self.purse.now)[1]

    def overage(self):
        return sum(amount for at, amount in self.overages if at >= self.grant.since)

    def overage_left(self):
        return self.terms.overage_max and max(self.terms.overage_max - self.overage(), 0)

    def is_listed(self):
        gives = self.terms.amount or self.terms.overage_max
        return not self.cancelled or (self.from_plan and gives)

    def due(self):
        return self.terms.amount + self.rollover - self.withheld - self.used()

    def fit(self):
        """What is left is the amount and the rollover less what was used, or what holds keep."""
        self.grant.left = max(self.due(), self.purse.reserved(self.grant))

    def roll_over(self, amount):
        """Takes what it may of credit that an earlier period left, and returns how much."""
        room = 0 if self.cancelled else max(self.terms.rollover_max - self.rollover, 0)
        self.rollover += min(amount, room)
        return min(amount, room)

    def renew(self):
        old = self.grant
        rollover = min(self.purse.free(old), self.terms.rollover_max)
        old.left -= rollover
        start, end = period(self.next_terms.calendar, self.purse.now)
        if start < old.expires:
            self.start_afresh()
        self.open_period(start, end)
        self.terms, self.rollover = self.next_terms, rollover

    def change(self, terms, on_change):
        self.next_terms, self.cancelled = terms, False
        if on_change == "reset":
            self.grant.expires = self.purse.now
            self.start_afresh()
        elif on_change == "keep_usage" and self.grant.expires > self.purse.now:
            self.terms, self.withheld = terms, 0
            self.grant.since, self.grant.expires = period(terms.calendar, self.purse.now)

    def end(self, on_change):
        if on_change != "next_period":
            self.change(replace(self.next_terms, amount=0, overage_max=0), on_change)
            self.withheld = self.rollover
        self.cancelled = True
