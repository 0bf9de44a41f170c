"""A wallet in plain Python, which lives through every hour and renews at every boundary.

Time is in hours. The ledger leaves renewals until the next write and skips idle periods, so the two
share no arithmetic.
"""

from copy import deepcopy
from dataclasses import dataclass, field


@dataclass(eq=False)
class Grant:
    expires: float
    entry: int | None = None  # None if an allowance gave it
    left: int = 0
    reservations: dict = field(default_factory=dict)  # hold id -> amount


@dataclass
class Hold:
    amount: int
    ends: int
    spender: tuple


@dataclass
class Spend:
    at: int
    spender: tuple
    counts: bool  # towards budgets
    paid_by: list  # for each credit not yet refunded, its grant or None


@dataclass
class Allowance:
    amount: int
    every: int
    anchor: int
    rollover_max: int
    grant: Grant
    period_amount: int = 0
    rollover: int = 0
    granted: int = 0
    start: int = 0
    used_earlier: int = 0
    cancelled: bool = False

    def used(self):
        return self.used_earlier + self.granted - self.grant.left


def next_boundary(now, every, anchor=0):
    return now + every - (now - anchor) % every


@dataclass
class Wallet:
    now: int = 0
    lasting: int = 0  # credit that does not expire; negative in debt
    grants: list = field(default_factory=list)
    holds: dict = field(default_factory=dict)  # the unsettled ones, by id
    spends: dict = field(default_factory=dict)  # by entry id
    additions: dict = field(default_factory=dict)  # entry id -> its grant, or its size if it lasts
    budgets: dict = field(default_factory=dict)  # (spender, every) -> max
    draws: list = field(default_factory=list)  # (hour, grant, amount taken)
    allowance: Allowance | None = None

    def covered(self, hold):
        is_open = hold in self.holds and self.now < self.holds[hold].ends
        return self.holds[hold].amount if is_open else 0

    def held(self, spender=()):
        within = [id for id, hold in self.holds.items() if hold.spender[: len(spender)] == spender]
        return sum(map(self.covered, within))

    def free(self, grant):
        reserved = sum(amount for hold, amount in grant.reservations.items() if self.covered(hold))
        return max(grant.left - reserved, 0)

    def balance(self):
        return self.lasting + sum(grant.left for grant in self.grants)

    def available(self):
        return self.balance() - self.held()

    def transferable(self):
        return min(self.lasting, self.available() - sum(map(self.free, self.grants)))

    def in_line(self):
        return sorted(self.grants, key=lambda grant: grant.expires)

    def left_of(self, entry):
        if isinstance(self.additions[entry], Grant):
            return self.additions[entry].left
        sizes = [size for other, size in self.additions.items() if other > entry]
        newer = sum(size for size in sizes if not isinstance(size, Grant))
        return max(min(self.lasting - newer, self.additions[entry]), 0)

    def used(self, spender, every):
        return sum(
            len(spend.paid_by)
            for spend in self.spends.values()
            if spend.counts
            and spend.at // every == self.now // every
            and spend.spender[: len(spender)] == spender
        )

    def budgets_in_the_way(self, amount, spender):
        return sorted(
            (path, every)
            for (path, every), most in self.budgets.items()
            if spender[: len(path)] == path
            and self.used(path, every) + self.held(path) + amount > most
        )

    def renewal_that_affords(self, amount):
        if not self.renews():
            return None
        later = deepcopy(self)
        while later.now < self.allowance.grant.expires:
            later.pass_an_hour()
        return later.now if later.available() >= amount else None

    def draw(self, grant, amount):
        grant.left -= amount
        self.draws.append((self.now, grant, amount))

    def repay(self):
        """Grants pay off any debt. Returns the grant of each credit that this took."""
        paid_by = []
        for grant in self.in_line():
            part = min(grant.left, max(-self.lasting, 0))
            self.draw(grant, part)
            self.lasting += part
            paid_by += [grant] * part
        return paid_by

    def add(self, entry, amount, lasts=None):
        if lasts:
            self.additions[entry] = Grant(self.now + lasts, entry, amount)
            self.grants.append(self.additions[entry])
            self.repay()
        else:
            self.additions[entry] = amount
            self.lasting += amount

    def spend(self, entry, amount, spender=(), counts=True):
        paid_by = []
        for grant in self.in_line():
            part = min(self.free(grant), amount - len(paid_by))
            self.draw(grant, part)
            paid_by += [grant] * part
        self.lasting -= amount - len(paid_by)
        paid_by += self.repay()
        paid_by += [None] * (amount - len(paid_by))
        self.spends[entry] = Spend(self.now, spender, counts, paid_by)

    def send(self, entry, amount, spender):
        """A transfer's entry goes under a negative id, since it has no refund."""
        self.lasting -= amount
        self.spends[-entry] = Spend(self.now, spender, True, [None] * amount)

    def hold(self, hold, amount, lasts, spender):
        wanted = amount
        for grant in self.in_line():
            grant.reservations[hold] = min(self.free(grant), wanted)
            wanted -= grant.reservations[hold]
        self.holds[hold] = Hold(amount, self.now + lasts, spender)

    def refund(self, entry, amount):
        self.spends[entry].paid_by.sort(key=[*self.in_line(), None].index)
        for _ in range(amount):
            if grant := self.spends[entry].paid_by.pop():
                self.draw(grant, -1)
            else:
                self.lasting += 1
        self.repay()
        self.expire(rolls_over=False)

    def revoke(self, entry):
        left = self.left_of(entry)
        if isinstance(self.additions[entry], Grant):
            self.additions[entry].left = 0
        else:
            self.additions[entry] -= left
            self.lasting -= left
        return left

    def renews(self):
        return self.allowance and not self.allowance.cancelled

    def fund(self, amount):
        self.allowance.granted += amount
        self.allowance.grant.left += amount
        self.repay()

    def expire(self, rolls_over=True):
        """Ends the period if it is over, and takes away the free credit that is past its date."""
        plan = self.allowance
        if self.renews() and plan.grant.expires <= self.now:
            plan.grant = Grant(next_boundary(self.now, plan.every, plan.anchor))
            self.grants.append(plan.grant)
            plan.period_amount, plan.rollover, plan.granted = plan.amount, 0, 0
            plan.start, plan.used_earlier = plan.grant.expires - plan.every, 0
            self.fund(plan.amount)
        elif plan and plan.grant.expires <= self.now:
            self.allowance = None

        for grant in self.grants:
            if grant.expires <= self.now and (lost := self.free(grant)):
                grant.left -= lost
                if rolls_over and grant.entry is None and self.renews():
                    kept = max(min(lost, plan.rollover_max - plan.rollover), 0)
                    plan.rollover += kept
                    self.fund(kept)
        if self.renews():
            self.fund(min(self.lacking(), 0))

    def lacking(self):
        """How far the allowance is from what its plan leaves, or from what holds keep of it."""
        plan = self.allowance
        reserved = plan.grant.left - self.free(plan.grant)
        return max(plan.period_amount + plan.rollover - plan.used(), reserved) - plan.grant.left

    def pass_an_hour(self):
        self.now += 1
        self.expire()

    def set_allowance(self, amount, every, rollover_max, on_change):
        if not (plan := self.allowance):
            self.allowance = Allowance(amount, every, self.now, rollover_max, Grant(self.now))
            self.expire()
            return

        changes = (amount, every) != (plan.period_amount, plan.every)
        plan.amount, plan.every, plan.rollover_max = amount, every, rollover_max
        plan.cancelled = False
        if changes and on_change == "reset":
            plan.anchor = plan.grant.expires = self.now
            self.expire()
        elif changes and on_change == "keep_usage":
            plan.period_amount = amount
            plan.grant.expires = next_boundary(self.now, every, plan.anchor)
            if plan.start != (start := plan.grant.expires - every):
                earlier = [
                    grant for grant in self.grants if not grant.entry and grant != plan.grant
                ]
                paid = sum(n for at, grant, n in self.draws if at >= start and grant in earlier)
                plan.start, plan.used_earlier = start, max(paid, 0)
            self.fund(self.lacking())
        else:
            self.expire()
