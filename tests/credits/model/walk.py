"""Seeded random moves, each made on the ledger and on the model, and the moves of time itself."""

import random
from datetime import UTC, datetime

from tests.credits.model import plan_moves
from tests.credits.model.checks import SPENDERS, Audit
from tests.credits.model.customer import Customer
from tests.credits.model.periods import DAY, HOUR
from tests.credits.model.subscription import Plan
from tests.credits.model.tickets import SLICE

# Month ends, and the days before Berlin's clocks change. Most are at half past two there, which
# is in the hour that is skipped or repeated.
STARTS = [(1, 29, 23, 0), (1, 31, 1, 30), (3, 24, 1, 30), (8, 31, 0, 30), (10, 24, 0, 30)]


class Walk:
    """A move takes the walk and a customer. Closed books cannot reopen, so seeds must rise."""

    def __init__(self, db, clock, seed):
        self.db, self.clock, self.dice = db, clock, random.Random(seed)
        year = 1997 + 3 * (seed % 100)
        self.start = self.now = clock.set(datetime(year, *self.pick(STARTS), tzinfo=UTC))
        self.anchors = [self.start, *(self.start.replace(month=1, day=day) for day in (29, 30, 31))]
        self.customers = [Customer(f"{side}{seed}", self.now) for side in "uv"]
        self.audits = {customer: Audit(db, customer) for customer in self.customers}
        self.delivered = {customer: [] for customer in self.customers}
        self.plans = [Plan(f"{letter}{seed}") for letter in "abc"]
        self.touched = set()
        self.note("seed", seed)
        for plan in self.plans:
            plan_moves.define(self, plan)

    def run(self, moves, steps):
        for move, seed in self.choose(moves, steps):
            self.step(move, seed)
        for audit in self.audits.values():
            audit.at_the_end()

    def choose(self, moves, steps):
        """Each step has its own seed, so that leaving one out does not change the others."""
        chosen = self.dice.choices(list(moves), list(moves.values()), k=steps)
        return [(move, self.dice.random()) for move in chosen]

    def step(self, move, seed):
        self.dice.seed(seed)
        customer = self.customer()
        self.touched = {customer}
        move(self, customer)
        for each, audit in self.audits.items():
            if each in self.touched:
                audit.after_a_move()

    def note(self, *what):
        print(f"{self.now:%Y-%m-%d %H:%M:%S}", *what)

    def call(self, function, *arguments, **named):
        self.note(function, *arguments, *(f"{k}={v}" for k, v in named.items() if v is not None))
        return self.db.call(function, *arguments, **named)

    def touch(self, customer, settling=None):
        customer.write(settling)
        self.touched.add(customer)

    def write(self, customer, function, *arguments, **named):
        self.touch(customer)
        return self.call(function, customer.owner, *arguments, **named)

    def webhook(self, customer, function, *arguments, **named):
        """A write that may be delivered again at any later time."""
        self.delivered[customer].append((function, arguments, named))
        return self.write(customer, function, *arguments, **named)

    def pick(self, options):
        return self.dice.choice(list(options))

    def chance(self, share):
        return self.dice.random() < share

    def recent(self, things):
        """One of the last items of a dict, or two Nones."""
        return self.pick(list(things.items())[-4:] or [(None, None)])

    def customer(self):
        return self.customers[self.chance(0.12)]

    def amount(self):
        return self.dice.randint(1, 12)

    def spender(self):
        return self.pick(SPENDERS)

    def new_key(self):
        return f"event {self.dice.getrandbits(48)}"

    def wait_until(self, end):
        self.now = self.clock.set(end)
        self.note("wait")
        for customer in self.customers:
            customer.wallet.wait_until(end)
        self.touched.update(self.customers)


def pause(walk, _):
    walk.wait_until(walk.now + SLICE * walk.pick([1, 2, 9, 20]))


def wait(walk, customer):
    ends = [walk.now + span for span in (HOUR, 6 * HOUR, DAY, DAY, 3 * DAY, 9 * DAY)]
    if allowance := customer.wallet.allowance:
        boundary = allowance.grant.expires
        ends += [boundary, boundary, max(boundary - SLICE, walk.now)]
    walk.wait_until(walk.pick(ends) if walk.chance(0.95) else walk.now + 35 * DAY)


def sweep(walk, _):
    walk.note("sweep")
    walk.db.run("call weir.sweep()")
    for customer in walk.customers:
        walk.touch(customer)
        customer.subscription.sweep()


def close_books(walk, customer):
    until = walk.now - walk.pick([0, 1, 30]) * HOUR
    if until <= customer.wallet.closed_until:
        return
    while walk.call("close_books_step", until):
        pass
    for each in walk.customers:
        each.wallet.closed_until = until
        walk.touch(each)
        walk.audits[each].close(until)
