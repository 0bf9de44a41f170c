"""Named plans, and how a change of plan reaches an owner's allowance and budgets."""

from dataclasses import dataclass, replace

from tests.credits.model.allowance import Terms
from tests.credits.model.periods import LONG_AGO, NEVER, Calendar, period


@dataclass(eq=False)
class Plan:
    name: str
    allowance: Terms | None = None  # whose calendar may lack an anchor
    budgets: tuple = ()
    calls: int | None = None  # a rate for each key
    lanes: int | None = None  # slots of the whole owner
    version: int = 0  # of the allowance and the budgets
    on_change: str = "next_period"

    def define(self, allowance, budgets, on_change):
        if (allowance, budgets) != (self.allowance, self.budgets):
            self.allowance, self.budgets, self.on_change = allowance, budgets, on_change
            self.version += 1


class Subscription:
    def __init__(self, wallet, budgets):
        self.wallet, self.budgets = wallet, budgets
        self.plan = self.earlier_plan = None  # from `starts`, and until then
        self.starts = self.anchor = self.as_of = LONG_AGO
        self.events = set()  # (as_of, plan)
        self.version = None
        self.budgets_due = NEVER

    def in_force(self):
        return self.plan if self.starts <= self.wallet.now else self.earlier_plan

    def has_allowance(self):
        return bool(self.wallet.allowance) and self.wallet.allowance.from_plan

    def is_behind(self):
        return bool(self.plan) and self.plan.version != self.version

    def period_end(self):
        if self.has_allowance():
            return self.wallet.allowance.grant.expires
        return period(Calendar("1 month", self.anchor), self.wallet.now)[1]

    def change(self, plan, as_of, on_change):
        """Subscribes, or with None unsubscribes. Returns false for a stale event."""
        if as_of and (as_of < self.as_of or (as_of, plan) in self.events):
            return False
        self.as_of = as_of or self.wallet.now
        self.events.add((self.as_of, plan))
        self.earlier_plan, self.plan = self.in_force(), plan
        on_change = self.meaning_of(on_change, as_of)
        if on_change == "reset" or not (self.earlier_plan or self.has_allowance()):
            self.anchor = self.as_of
        waits = on_change == "next_period" and self.earlier_plan
        self.starts = self.period_end() if waits else self.wallet.now
        self.carry(on_change, self.starts)
        return True

    def meaning_of(self, on_change, as_of):
        is_repeat = on_change == "reset" and not as_of and self.plan is self.earlier_plan
        has_no_period = on_change == "next_period" and not self.earlier_plan
        return "keep_usage" if self.plan and (is_repeat or has_no_period) else on_change

    def sweep(self):
        if not self.is_behind():
            return
        if self.starts > self.wallet.now:
            self.carry("next_period", self.starts)
        elif self.plan.on_change == "next_period":
            self.carry("next_period", self.period_end())
        else:
            self.carry("keep_usage", self.wallet.now)

    def carry(self, on_change, at):
        self.version = self.plan and self.plan.version
        self.budgets_due = at
        self.carry_allowance(on_change, at)
        self.carry_budgets()

    def carry_allowance(self, on_change, at):
        if self.wallet.renews() and not self.has_allowance():
            return  # The owner's own overrides the plan's.
        if terms := self.plan and self.plan.allowance:
            calendar = replace(terms.calendar, anchor=terms.calendar.anchor or self.anchor)
            self.wallet.allowance_to_change(at).change(replace(terms, calendar=calendar), on_change)
            self.wallet.allowance.from_plan = True
        elif self.has_allowance():
            self.wallet.allowance.end(on_change)
        self.wallet.settle()

    def carry_budgets(self):
        if self.budgets_due <= self.wallet.now:
            self.budgets_due = NEVER
            self.budgets.follow(self.plan.budgets if self.plan else ())
