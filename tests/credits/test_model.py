"""Random operations against a model that tracks every single credit by itself."""

from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pgweir import Change, InsufficientCredits, InvalidArgument

NEVER = float("inf")
HOUR = timedelta(hours=1)
amounts = st.integers(1, 12)
hours = st.integers(1, 3)
sides = st.sampled_from([0, 0, 0, 1])
picks = st.integers(0, 9)
overdrafts = st.sampled_from([False, False, True])


@dataclass(eq=False)
class Coin:
    expires: float = NEVER
    grant: int = 0
    hold: int | None = None


@dataclass
class Wallet:
    """Expiring credit is coins; the rest is one number, which is negative in debt."""

    coins: list = field(default_factory=list)
    lasting: int = 0
    holds: dict = field(default_factory=dict)  # unsettled: id -> (amount, ends)
    deductions: dict = field(default_factory=dict)  # id -> coins not yet refunded
    additions: dict = field(default_factory=dict)  # id -> size, or None if it expires
    now: int = 0

    def is_open(self, hold):
        return hold in self.holds and self.now < self.holds[hold][1]

    def free_coins(self):
        return [coin for coin in self.coins if not self.is_open(coin.hold)]

    def balance(self):
        return self.lasting + len(self.coins)

    def available(self):
        return self.balance() - sum(self.holds[h][0] for h in self.holds if self.is_open(h))

    def take(self, coins):
        self.coins = [coin for coin in self.coins if coin not in coins]
        return coins

    def repay(self):
        self.coins.sort(key=lambda coin: (coin.expires, coin.grant))
        repaid = self.take(self.coins[: max(-self.lasting, 0)])
        self.lasting += len(repaid)
        return repaid

    def expire(self):
        self.take([coin for coin in self.free_coins() if coin.expires <= self.now])

    def spend(self, entry, amount):
        paid = self.take(self.free_coins()[:amount])
        self.lasting -= amount - len(paid)
        paid = sorted(paid + self.repay(), key=lambda coin: (coin.expires, coin.grant))
        self.deductions[entry] = paid + [Coin() for _ in range(amount - len(paid))]

    def change(self, entry, amount):
        if amount < 0:
            self.spend(entry, -amount)
        elif amount:
            self.lasting += amount
            self.additions[entry] = amount

    def left_of(self, entry):
        if self.additions[entry] is None:
            return sum(coin.grant == entry for coin in self.coins)
        newer = sum(size or 0 for other, size in self.additions.items() if other > entry)
        return max(min(self.lasting - newer, self.additions[entry]), 0)


def pick(options, number):
    return sorted(options)[number % len(options)] if options else None


def refused(call, *arguments, **options):
    with pytest.raises(InsufficientCredits):
        call(*arguments, **options)


def test_the_ledger_agrees_with_the_model(weir, weir_clock, db):
    runs = count()

    class Ledger(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.start = weir_clock.now()
            self.pairs = [(weir.credits(f"u{next(runs)}"), Wallet()) for _ in range(2)]
            self.past = []

        @rule(side=sides, amount=amounts, lasts=hours)
        def grant(self, side, amount, lasts):
            real, model = self.pairs[side]
            entry = real.add(amount, expires_at=weir_clock.now() + lasts * HOUR).entry_id
            model.additions[entry] = None
            model.coins += [Coin(model.now + lasts, entry) for _ in range(amount)]
            model.repay()

        @rule(side=sides, amount=amounts, overdraft=overdrafts, how=st.sampled_from("+-="))
        def change(self, side, amount, overdraft, how):
            real, model = self.pairs[side]
            call, change = {
                "+": (real.modify, amount),
                "-": (real.deduct, -amount),
                "=": (real.set, amount - model.balance()),
            }[how]
            if change >= 0 or overdraft or model.available() + change >= 0:
                model.change(call(amount, allow_overdraft=overdraft).entry_id, change)
            else:
                refused(call, amount)

        @rule(changes=st.lists(st.tuples(sides, amounts, st.booleans(), overdrafts), max_size=5))
        def batch(self, changes):
            changes = [(self.pairs[s], n if adds else -n, o) for s, n, adds, o in changes]
            results = weir.modify_credits_batch(
                Change(real.owner, amount, allow_overdraft=o) for (real, _), amount, o in changes
            )
            for ((_, model), amount, overdraft), result in zip(changes, results, strict=True):
                assert result.ok == (amount > 0 or overdraft or model.available() + amount >= 0)
                if result.ok:
                    model.change(result.entry_id, amount)

        @rule(side=sides, amount=amounts, lasts=hours)
        def hold(self, side, amount, lasts):
            real, model = self.pairs[side]
            if model.available() < amount:
                return refused(real.hold, amount)
            hold = real.hold(amount, lasts * HOUR).hold_id
            for coin in model.free_coins()[:amount]:
                coin.hold = hold
            model.holds[hold] = (amount, model.now + lasts)
            return None

        @rule(side=sides, number=picks, lasts=hours)
        def extend(self, side, number, lasts):
            real, model = self.pairs[side]
            if model.is_open(hold := pick(model.holds, number)):
                real.extend(hold, lasts * HOUR)
                amount, ends = model.holds[hold]
                model.holds[hold] = (amount, max(ends, model.now + lasts))

        @rule(side=sides, number=picks, amount=st.integers(0, 12))
        def capture(self, side, number, amount):
            real, model = self.pairs[side]
            if hold := pick(model.holds, number):
                covered = model.holds[hold][0] if model.is_open(hold) else 0
                if amount > covered and amount > model.available() + covered:
                    refused(real.capture, hold, amount)
                    return
                result = real.capture(hold, amount)
                del model.holds[hold]
                model.change(result.entry_id, -amount)
                model.expire()
                assert result.balance == model.balance()

        @rule(side=sides, number=picks, amount=amounts)
        def refund(self, side, number, amount):
            real, model = self.pairs[side]
            if not (entry := pick(model.deductions, number)):
                return
            if amount > len(model.deductions[entry]):
                with pytest.raises(InvalidArgument, match="left to refund"):
                    real.refund(entry, amount)
                return
            real.refund(entry, amount)
            for coin in [model.deductions[entry].pop() for _ in range(amount)]:
                if coin.grant:
                    model.coins.append(Coin(coin.expires, coin.grant))
                else:
                    model.lasting += 1
            model.repay()
            model.expire()

        @rule(side=sides, number=picks)
        def revoke(self, side, number):
            real, model = self.pairs[side]
            if entry := pick(model.additions, number):
                left = model.left_of(entry)
                assert real.revoke(entry).requested == -left
                if model.additions[entry] is None:
                    model.take([coin for coin in model.coins if coin.grant == entry])
                else:
                    model.additions[entry] -= left
                    model.lasting -= left

        @rule(side=sides, amount=amounts)
        def transfer(self, side, amount):
            (real, model), (other, receiver) = self.pairs[side], self.pairs[1 - side]
            if amount > min(model.lasting, model.available() - len(model.free_coins())):
                refused(real.transfer, other.owner, amount)
            else:
                receiver.change(real.transfer(other.owner, amount).to_entry_id, amount)
                model.lasting -= amount

        @rule(sweeps=st.booleans())
        def an_hour_passes(self, sweeps):
            self.past += [(real, weir_clock.now(), model.balance()) for real, model in self.pairs]
            weir_clock.advance(HOUR)
            for _, model in self.pairs:
                model.now += 1
                model.expire()
            while sweeps and db.value("select weir_private.sweep_credits(weir_private.now())"):
                pass

        @invariant()
        def they_agree(self):
            for real, model in self.pairs:
                assert (real.balance(), real.available()) == (model.balance(), model.available())
                left = {grant.entry_id: grant.remaining for grant in real.grants()}
                assert left == {entry: model.left_of(entry) for entry in model.additions}

        def teardown(self):
            for real, instant, balance in self.past:
                assert real.balance(instant) == balance

    options = {"max_examples": 40, "stateful_step_count": 40, "derandomize": True}
    run_state_machine_as_test(Ledger, settings=settings(deadline=None, database=None, **options))
