"""The credit that a bucket has, and the order in which it is spent."""

from dataclasses import dataclass, field
from datetime import datetime

from tests.credits.model.periods import NEVER


@dataclass(eq=False)
class Grant:
    """An addition, or one period of an allowance."""

    since: datetime
    expires: datetime = NEVER
    size: int = 0  # less what was revoked, or has expired
    priority: int = 50
    category: str | None = None
    left: int = 0  # not kept for an addition without terms
    repaid: int = 0  # of debt, as an allowance's period ended
    rolls_over: bool = True  # what holds keep of it beyond its date
    reservations: dict = field(default_factory=dict)  # hold -> amount

    def has_terms(self):
        return (self.expires, self.priority, self.category) != (NEVER, 50, None)


@dataclass(eq=False)
class Hold:
    amount: int
    ends: datetime
    spender: tuple
    settled: bool = False


@dataclass(eq=False)
class Loss:
    """Credit that expired unused, and still pays for work that was done while it was there."""

    since: datetime
    until: datetime
    left: int
    grant: Grant


class Purse:
    def __init__(self, now):
        self.now = now
        self.plain = 0  # credit without terms; negative in debt
        self.additions = []  # oldest first
        self.grants = []  # the additions with terms, and the allowance's periods
        self.holds = []
        self.losses = []

    def covered(self, hold):
        return hold.amount if not hold.settled and self.now < hold.ends else 0

    def held(self, path=()):
        return sum(self.covered(hold) for hold in self.holds if hold.spender[: len(path)] == path)

    def reserved(self, grant):
        wanted = sum(part for hold, part in grant.reservations.items() if self.covered(hold))
        return min(wanted, grant.left)

    def free(self, grant):
        return grant.left - self.reserved(grant)

    def balance(self):
        return self.plain + sum(grant.left for grant in self.grants)

    def available(self):
        return self.balance() - self.held()

    def transferable(self):
        expiring = [grant for grant in self.grants if grant.expires != NEVER]
        lasting = self.balance() - sum(grant.left for grant in expiring)
        return min(lasting, self.available() - sum(map(self.free, expiring)))

    def left_of(self, addition):
        """Credit without terms is spent oldest first, so the newest additions have what is left."""
        if addition.has_terms():
            return addition.left
        newer = self.additions[self.additions.index(addition) + 1 :]
        theirs = sum(other.size for other in newer if not other.has_terms())
        return max(min(self.plain - theirs, addition.size), 0)

    def in_line(self):
        live = [grant for grant in self.grants if grant.left]
        return sorted(live, key=lambda grant: (grant.priority, grant.expires))

    def free_credits(self, lasting_only=False):
        """Each credit that no hold needs, as its grant or None, in the order of spending."""
        line = [grant for grant in self.in_line() for _ in range(self.free(grant))]
        plain = [None] * (self.available() - len(line))
        line = [grant for grant in line if grant.expires == NEVER or not lasting_only]
        early = [grant for grant in line if grant.priority <= 50]
        return early + plain + line[len(early) :]

    def take(self, amount, lasting_only=False):
        """Takes free credit, then held credit, and then makes a debt. Returns what paid."""
        paid_by = self.free_credits(lasting_only)[:amount]
        for grant in paid_by:
            self.move(grant, -1)
        while len(paid_by) < amount:
            grant = next(iter(self.in_line()), None) if self.plain <= 0 else None
            self.move(grant, -1)
            paid_by.append(grant)
        return paid_by

    def move(self, grant, change):
        if grant:
            grant.left += change
        else:
            self.plain += change

    def forget_used_reservations(self, grant):
        """If a spend has taken held credit, it is the newest holds that lose it."""
        left = grant.left
        for hold in filter(self.covered, grant.reservations):
            grant.reservations[hold] = min(grant.reservations[hold], left)
            left -= grant.reservations[hold]

    def repay_from(self, grant):
        part = min(grant.left, max(-self.plain, 0))
        grant.left -= part
        self.plain += part
        return part

    def hold(self, amount, lasts, spender):
        hold = Hold(amount, self.now + lasts, spender)
        for grant in filter(None, self.free_credits()[:amount]):
            grant.reservations[hold] = grant.reservations.get(hold, 0) + 1
        self.holds.append(hold)
        return hold

    def lost_credits(self, at):
        """Each credit that was there at that time and has expired unused, as its loss."""
        losses = [loss for loss in self.losses if at and loss.since <= at < loss.until]
        losses.sort(key=lambda loss: loss.until)
        return [loss for loss in losses for _ in range(loss.left)]
