"""Tickets: every hit that they spent, the slots that they take, and what their work is billed."""

from dataclasses import dataclass, field
from datetime import datetime

from tests.credits.model.periods import SECOND
from tests.credits.model.purse import Hold

# The clock moves by whole slices of these windows, so their answers are exact.
SLICE, WINDOW = 3 * SECOND, 60 * SECOND


@dataclass
class Hit:
    at: datetime
    cost: int


@dataclass(eq=False)
class Ticket:
    hold: Hold
    hits: dict  # by rate
    slots: tuple
    settled: bool = False
    used: int | None = None  # as last reported
    reported_at: datetime | None = None  # while that report waits
    billed: int = 0
    unpaid: int = 0
    unpaid_since: datetime | None = None
    captures: list = field(default_factory=list)


class Tickets:
    def __init__(self, wallet, budgets):
        self.wallet, self.budgets = wallet, budgets
        self.all = []
        self.hits = []  # (rate, hit)

    def is_open(self, ticket):
        return not ticket.settled and self.wallet.now < ticket.hold.ends

    def is_recent(self, hit):
        return self.wallet.now < hit.at + WINDOW

    def counted(self, rate):
        return sum(hit.cost for key, hit in self.hits if key == rate and self.is_recent(hit))

    def taken(self, lease):
        return sum(lease in ticket.slots for ticket in self.all if self.is_open(ticket))

    def in_the_way(self, rates, leases):
        """`rates` has each one's limit and cost, and `leases` each one's slots."""
        full = [rate for rate, (most, cost) in rates.items() if self.counted(rate) + cost > most]
        return full + [lease for lease, most in leases.items() if self.taken(lease) >= most]

    def admit(self, hold, rates, leases):
        hits = {rate: Hit(self.wallet.now, cost) for rate, (_, cost) in rates.items()}
        self.hits += hits.items()
        self.all.append(Ticket(hold, hits, tuple(leases)))
        return self.all[-1]

    def correct(self, ticket, rate, cost):
        hit = ticket.hits[rate]
        if not self.is_recent(hit) and cost > hit.cost:
            self.hits.append((rate, Hit(self.wallet.now, cost - hit.cost)))
        hit.cost = cost

    def report(self, ticket, used):
        if not ticket.settled:
            ticket.used, ticket.reported_at = used, self.wallet.now

    def bill_lapsed(self, but=None):
        for ticket in self.all:
            if ticket.reported_at and not self.is_open(ticket) and ticket is not but:
                self.bill(ticket, ticket.used, ticket.reported_at)

    def settle(self, ticket, used):
        self.bill(ticket, used, None if self.is_open(ticket) else ticket.reported_at)
        ticket.settled, ticket.used = True, used

    def collect(self):
        for ticket in self.all:
            if ticket.unpaid:
                self.bill(ticket, ticket.billed, ticket.unpaid_since)

    def bill(self, ticket, used, worked_at):
        """Charges or refunds what `used` differs by from what was taken so far."""
        owed = used - (ticket.billed - ticket.unpaid)
        self.refund(ticket, -owed)
        covered, ticket.hold.settled = self.wallet.covered(ticket.hold), True
        charge = max(min(owed, max(covered, self.room(ticket.hold.spender, worked_at))), 0)
        ticket.captures.append(self.wallet.capture(ticket.hold, charge, worked_at))
        ticket.billed, ticket.unpaid = used, max(owed - charge, 0)
        ticket.reported_at, ticket.unpaid_since = None, worked_at or self.wallet.now

    def room(self, spender, worked_at):
        credit = len(self.wallet.lost_credits(worked_at)) + max(self.wallet.spendable(), 0)
        return min([credit, *self.budgets.rooms(spender).values()])

    def refund(self, ticket, amount):
        for capture in reversed(ticket.captures):
            if (part := min(amount, len(capture.paid_by))) > 0:
                self.wallet.refund(capture, part)
                amount -= part
