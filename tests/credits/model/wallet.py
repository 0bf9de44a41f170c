"""One bucket through time: what adds to it, spends from it and expires."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime

from tests.credits.model.allowance import Allowance
from tests.credits.model.periods import LONG_AGO
from tests.credits.model.purse import Grant, Loss, Purse

OVERAGE = "overage"


@dataclass(eq=False)
class Spend:
    made: datetime
    counts_at: datetime
    spender: tuple
    movement: str  # spent, transferred or adjusted
    paid_by: list  # for each credit not yet refunded: a loss, a grant, None or OVERAGE


def source_name(source):
    if isinstance(source, Grant):
        return source.category
    return "expired" if isinstance(source, Loss) else source


def in_order_of_paying(paid_by):
    """A refund takes these from the end."""
    return sorted(paid_by, key=lambda source: (source is None, paid_by.index(source)))


class Wallet(Purse):
    def __init__(self, now):
        super().__init__(now)
        self.allowance = None
        self.scheduled = []
        self.spends = []  # those that budgets count
        self.closed_until = LONG_AGO
        self.usage = []  # (when reports show it, amount)
        self.movements = Counter()  # by movement and source, but for allowances and expiries
        self.past = []  # (instant, balance)

    def wait_until(self, end):
        while self.now < end:
            following = min(at for at in [end, *self.events()] if at > self.now)
            last_instant = following - datetime.resolution
            self.past += [(self.now, self.balance()), (last_instant, self.balance())]
            self.now = following
            self.settle()

    def events(self):
        yield from (hold.ends for hold in self.holds)
        yield from (grant.expires for grant in self.grants)
        yield from (addition.since for addition in self.scheduled)

    def settle(self):
        """Does all that happens by itself at this instant."""
        ended = self.end_period()
        for grant in self.grants:
            if grant.expires <= self.now and self.free(grant):
                rolls_over = grant.category == "allowance" and grant.rolls_over
                if self.allowance and rolls_over and grant is not ended:
                    grant.left -= self.allowance.roll_over(self.free(grant))
                self.expire(grant, self.now)
        if self.allowance:
            self.allowance.fit()
        for addition in [each for each in self.scheduled if each.since <= self.now]:
            self.scheduled.remove(addition)
            self.add(addition)

    def end_period(self):
        """If the allowance's period is over, returns its grant."""
        if not self.allowance or (grant := self.allowance.grant).expires > self.now:
            return None
        if self.reserved(grant) > max(self.allowance.due(), 0) and not self.allowance.cancelled:
            for earlier in self.grants:
                earlier.rolls_over = False
        grant.repaid = self.repay_from(grant)
        if self.allowance.cancelled:
            self.allowance = None
        else:
            self.allowance.renew()
        return grant

    def expire(self, grant, at):
        lost = self.free(grant)
        grant.left -= lost
        grant.size -= lost
        self.losses.append(Loss(grant.since, at, lost, grant))

    def repay(self):
        """All grants pay off a debt at once, but for the allowance's current one."""
        for grant in self.in_line():
            if not self.allowance or grant is not self.allowance.grant:
                self.repay_from(grant)

    def allowance_to_change(self, first_renewal):
        self.allowance = self.allowance or Allowance(self, first_renewal)
        return self.allowance

    def renews(self):
        return bool(self.allowance) and not self.allowance.cancelled

    def spendable(self):
        return self.available() + (self.allowance.overage_left() if self.allowance else 0)

    def renewal_that_affords(self, amount):
        if not self.renews():
            return None
        later = deepcopy(self, {id(self.past): [], id(self.usage): []})
        later.wait_until(self.allowance.grant.expires)
        return later.now if later.spendable() >= amount else None

    def add(self, addition, movement="added"):
        if addition.since > self.now:
            self.scheduled.append(addition)
            return
        self.additions.append(addition)
        self.movements[movement, addition.category] += addition.size
        if addition.has_terms():
            self.grants.append(addition)
        self.move(addition if addition.has_terms() else None, addition.size)
        self.repay()

    def spend(self, amount, spender=(), movement="spent", worked_at=None, counts_at=None):
        revived = self.lost_credits(worked_at)[:amount]
        for loss in revived:
            loss.left -= 1
            loss.grant.size += 1
        rest = amount - len(revived)
        overage = self.overage_for(rest) if movement == "spent" else 0
        taken = self.take(rest - overage, lasting_only=movement == "transferred")
        if self.allowance:
            self.forget_used_reservations(self.allowance.grant)
        paid_by = revived + in_order_of_paying(taken) + [OVERAGE] * overage
        spend = Spend(self.now, counts_at or self.now, spender, movement, paid_by)
        self.book(spend)
        return spend

    def overage_for(self, amount):
        below_zero = amount - min(max(self.balance(), 0), amount)
        return min(below_zero, self.allowance.overage_left()) if self.allowance else 0

    def book(self, spend):
        for source in spend.paid_by:
            name = source_name(source) if spend.movement == "spent" else None
            self.movements[spend.movement, name] -= 1
        self.book_overage(spend.paid_by.count(OVERAGE))
        self.book_usage(spend, len(spend.paid_by))
        if spend.movement != "adjusted":
            self.spends.append(spend)
        if self.allowance:
            self.allowance.spends.append(spend)

    def book_overage(self, amount):
        self.movements["overage", None] += amount
        if self.allowance:
            self.allowance.overages.append((self.now, amount))

    def book_usage(self, spend, amount):
        if spend.movement != "adjusted":
            self.usage.append((max(spend.counts_at, self.closed_until), amount))

    def capture(self, hold, amount, worked_at=None):
        hold.settled = True
        spend = self.spend(amount, hold.spender, worked_at=worked_at)
        self.settle()
        return spend

    def refund(self, spend, amount):
        for _ in range(amount):
            self.give_back(spend.paid_by.pop())
        self.movements["refunded", None] += amount
        self.book_usage(spend, -amount)
        self.repay()
        for grant in self.grants:
            if grant.expires <= self.now and self.free(grant):
                self.expire(grant, grant.expires)
        self.settle()

    def give_back(self, source):
        if source == OVERAGE:
            self.book_overage(-1)
        elif isinstance(source, Loss):
            source.left += 1
            source.grant.size -= 1
        else:
            self.move(source, 1)

    def revocable(self, addition, into_debt):
        if into_debt or addition not in self.additions:
            return max(addition.size, 0)
        return self.left_of(addition)

    def revoke(self, addition, amount, into_debt):
        addition.size -= amount
        for loss in self.losses:
            if into_debt and loss.grant is addition and addition.size <= 0:
                loss.left = 0
        if addition in self.additions:
            self.movements["revoked", None] -= amount
            of_its_own = min(amount, addition.left)
            addition.left -= of_its_own
            self.plain -= amount - of_its_own
            self.repay()
        elif addition in self.scheduled and not addition.size:
            self.scheduled.remove(addition)
