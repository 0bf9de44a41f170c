"""Named plans, and how a change of plan reaches an owner's allowance and budgets."""

from dataclasses import dataclass, replace
from datetime import datetime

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
    defined_at: datetime = LONG_AGO

    def define(self, allowance, budgets, on_change, now):
        if (allowance, budgets) != (self.allowance, self.budgets):
            self.allowance, self.budgets, self.on_change = allowance, budgets, on_change
            self.version, self.defined_at = self.version + 1, now


class Subscription:
    def __init__(self, wallet, budgets):
        self.wallet, self.budgets = wallet, budgets
        self.plan = self.earlier_plan = None  # from `starts`, and until then
        self.starts = self.anchor = self.as_of = LONG_AGO
        self.events = set()  # (as_of, plan)
        self.version = None
        self.budgets_due = NEVER

    def in_force(self, at=None):
        return self.plan if self.starts <= (at or self.wallet.now) else self.earlier_plan

    def has_allowance(self):
        return bool(self.wallet.allowance) and self.wallet.allowance.from_plan

    def is_behind(self):
        return bool(self.plan) and self.plan.version != self.version

    def current_period(self):
        if self.has_allowance():
            return self.wallet.allowance.grant.since, self.wallet.allowance.grant.expires
        return period(Calendar("1 month", self.anchor), self.wallet.now)

    def after_period_of(self, decided_at):
        start, end = self.current_period()
        return self.wallet.now if decided_at < start else end

    def change(self, plan, as_of, on_change):
        """Subscribes, or with None unsubscribes. Returns false for a stale event."""
        if as_of and (as_of < self.as_of or (as_of, plan) in self.events):
            return False
        self.as_of = as_of or self.wallet.now
        self.events.add((self.as_of, plan))
        stays = plan and plan is self.in_force()
        resets = on_change == "reset" and (as_of or not stays)
        if resets or not (stays and plan is self.plan):
            self.move_to(plan, resets, waits=on_change == "next_period")
        return True

    def move_to(self, plan, resets, waits):
        now = self.wallet.now
        is_new = not (self.in_force() or self.in_force(self.as_of) or self.has_allowance())
        has_renewed = self.has_allowance() and now > self.as_of <= self.current_period()[0]
        self.earlier_plan, self.plan = self.in_force(), plan
        if resets or is_new:
            self.anchor = self.as_of
        self.starts = self.after_period_of(self.as_of) if waits and self.earlier_plan else now
        self.carry(self.starts, resets and not (plan and has_renewed))

    def sweep(self):
        if not self.is_behind():
            return
        if self.starts > self.wallet.now:
            self.carry(self.starts)
        elif self.plan.on_change == "next_period":
            self.carry(self.after_period_of(self.plan.defined_at))
        else:
            self.carry(self.wallet.now)

    def carry(self, at, resets=False):
        self.version = self.plan and self.plan.version
        self.budgets_due = at
        at_once = "reset" if resets else "keep_usage"
        self.carry_allowance("next_period" if at > self.wallet.now else at_once, at)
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
            self.budgets.planned = self.plan.budgets if self.plan else ()
