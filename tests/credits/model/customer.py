"""All that the model knows of one owner."""

from dataclasses import replace

from tests.credits.model.budgets import Budgets
from tests.credits.model.periods import LONG_AGO, period
from tests.credits.model.subscription import Subscription
from tests.credits.model.tickets import Tickets
from tests.credits.model.wallet import Wallet


class Customer:
    def __init__(self, owner, now):
        self.owner = owner
        self.wallet = Wallet(now)
        self.budgets = Budgets(self.wallet)
        self.subscription = Subscription(self.wallet, self.budgets)
        self.tickets = Tickets(self.wallet, self.budgets)
        self.last_reset = LONG_AGO
        # What the ledger calls the model's things.
        self.additions, self.deductions, self.holds, self.secrets = {}, {}, {}, {}

    def write(self, settling=None):
        """What waits for the owner's next write."""
        self.subscription.carry_budgets()
        self.tickets.bill_lapsed(but=settling)

    def refusals(self, amount, spender, overdraft=False):
        """The code, path and usage of each denial that a spend would get."""
        keys = self.budgets.in_the_way(amount, spender)
        denials = [("budget_exceeded", list(key[0]), self.budgets.used(key)) for key in keys]
        is_short = not overdraft and self.wallet.spendable() < amount
        return denials + [("insufficient_credits", None, None)] * is_short

    def set_allowance(self, terms, on_change):
        """The terms' calendar lacks an anchor if the call gives none."""
        now, anchor = self.wallet.now, terms.calendar.anchor
        if on_change == "reset" and anchor and anchor <= self.last_reset:
            return
        allowance = self.wallet.allowance_to_change(now)
        old = allowance.next_terms.calendar
        calendar = replace(terms.calendar, anchor=anchor or old.anchor)
        is_same = (terms.amount, calendar) == (allowance.terms.amount, old)
        if on_change == "reset" and is_same and allowance.follows(calendar):
            on_change, self.last_reset = "keep_usage", anchor or self.last_reset
        elif on_change == "reset":
            calendar = replace(calendar, anchor=anchor or now)
            self.last_reset = max(self.last_reset, calendar.anchor)
            has_renewed = now > calendar.anchor <= allowance.grant.since
            if has_renewed and period(calendar, now)[0] == anchor:
                on_change = "keep_usage"
        allowance.change(replace(terms, calendar=calendar), on_change)
        allowance.from_plan = False
        self.wallet.settle()

    def cancel_allowance(self):
        if self.wallet.renews():
            self.wallet.allowance.end("next_period")
            self.subscription.carry_allowance("next_period", self.wallet.now)
