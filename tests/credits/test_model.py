"""Seeded random moves, made on the ledger and on the model, which must agree after each."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from psycopg.types.json import Jsonb

from tests.credits.model import Wallet, next_boundary
from tests.support import raises

HOUR = timedelta(hours=1)
START = datetime(2021, 1, 1, tzinfo=UTC)
SPENDERS = [(), ("a",), ("a", "x"), ("a", "x"), ("a", "y"), ("b",), ("b", "x")]
PLAIN = {"grant": 3, "add": 2, "deduct": 4, "set": 1, "batch": 2, "hold": 4, "extend": 1}
PLAIN |= {"capture": 3, "refund": 3, "revoke": 1, "transfer": 1, "wait": 5}
ALLOWANCES = PLAIN | {"grant": 1, "add": 1, "set_allowance": 4, "cancel_allowance": 0.5}
BUDGETS = ALLOWANCES | {"add": 4, "set_budget": 3, "remove_budget": 0.5}


def instant(hours):
    return None if hours is None else START + hours * HOUR


class Walk:
    """Each move takes an owner and its wallet."""

    def __init__(self, db, clock, seed, moves):
        self.db, self.clock, self.moves = db, clock, moves
        self.random = random.Random(seed)
        self.wallets = {f"{side}{seed}": Wallet() for side in "uv"}
        self.past = []
        clock.set(START)

    def run(self, steps):
        for move in self.random.choices(list(self.moves), list(self.moves.values()), k=steps):
            owner = self.some_owner()
            getattr(self, move)(owner, self.wallets[owner])
            for each in self.wallets if move in ("wait", "batch", "transfer") else [owner]:
                self.compare(each, self.wallets[each])
        for owner, hour, balance in self.past:
            assert self.db.call("credit_balance", owner, as_of=instant(hour)) == balance, hour
        for owner in self.wallets:
            assert self.db.call_rows("verify_credits", owner) == []

    def call(self, function, *arguments, **named):
        print(self.clock.now(), function, arguments, named)
        return self.db.call(function, *arguments, **named)

    def some_owner(self):
        return self.random.choices(list(self.wallets), [5, 1])[0]

    def pick(self, options):
        return self.random.choice(list(options)) if options else None

    def some_spend(self):
        return self.random.randint(1, 12), self.pick(SPENDERS), self.random.random() < 0.2

    def judge(self, result, wallet, amount, spender, overdraft=False):
        """Checks the answer to a spend against the model, and returns whether it was allowed."""
        budgets = wallet.budgets_in_the_way(amount, spender)
        is_short = not overdraft and wallet.available() < amount
        assert [(d["code"], d.get("spender"), d.get("used")) for d in result.denials] == [
            ("budget_exceeded", list(path), wallet.used(path, every)) for path, every in budgets
        ] + [("insufficient_credits", None, None)] * is_short
        if is_short and not budgets:
            assert result.retry_at == instant(wallet.renewal_that_affords(amount))
        assert result.ok == (not budgets and not is_short)
        return result.ok

    def grant(self, owner, wallet):
        # Which of two grants with one date goes first depends on ids that the model does not have,
        # so beside an allowance these end between its boundaries.
        lasts = self.random.randint(1, 3) - 0.5 * ("set_allowance" in self.moves)
        amount = self.random.randint(1, 12)
        added = self.call("add_credits", owner, amount, expires_at=instant(wallet.now + lasts))
        wallet.add(added.entry_id, amount, lasts)

    def add(self, owner, wallet):
        amount = self.random.randint(1, 12)
        wallet.add(self.call("add_credits", owner, amount).entry_id, amount)

    def deduct(self, owner, wallet):
        amount, spender, overdraft = self.some_spend()
        options = {"spender": list(spender), "allow_overdraft": overdraft}
        self.judge(
            self.call("check_deduction", owner, amount, **options),
            *(wallet, amount, spender, overdraft),
        )
        result = self.call("try_deduct_credits", owner, amount, **options)
        if self.judge(result, wallet, amount, spender, overdraft):
            wallet.spend(result.entry_id, amount, spender)

    def set(self, owner, wallet):
        balance, _, overdraft = self.some_spend()
        change = balance - wallet.balance()
        result = self.call("try_set_credits", owner, balance, allow_overdraft=overdraft)
        assert result.ok == (change >= 0 or overdraft or wallet.available() + change >= 0)
        if change > 0:
            wallet.add(result.entry_id, change)
        elif change and result.ok:
            wallet.spend(result.entry_id, -change, counts=False)

    def batch(self, *_):
        changes = []
        for _ in range(self.random.randint(1, 5)):
            amount, spender, overdraft = self.some_spend()
            change = {"owner": self.some_owner(), "amount": amount * self.pick([1, -1, -1])}
            changes.append(change | {"spender": spender, "allow_overdraft": overdraft})
        print(changes)
        results = self.db.call_rows("modify_credits_batch", Jsonb(changes))
        for change, result in zip(changes, results, strict=True):
            owner, amount, spender, overdraft = change.values()
            if amount > 0:
                self.wallets[owner].add(result.entry_id, amount)
            elif self.judge(result, self.wallets[owner], -amount, spender, overdraft):
                self.wallets[owner].spend(result.entry_id, -amount, spender)

    def hold(self, owner, wallet):
        (amount, spender, _), lasts = self.some_spend(), self.random.randint(1, 5)
        result = self.call("try_hold_credits", owner, amount, lasts * HOUR, spender=list(spender))
        if self.judge(result, wallet, amount, spender):
            wallet.hold(result.hold_id, amount, lasts, spender)

    def extend(self, owner, wallet):
        if wallet.covered(hold := self.pick(wallet.holds)):
            lasts = self.random.randint(1, 3)
            self.call("extend_hold", owner, hold, lasts * HOUR)
            wallet.holds[hold].ends = max(wallet.holds[hold].ends, wallet.now + lasts)

    def capture(self, owner, wallet):
        if not (hold_id := self.pick(list(wallet.holds)[-2:])):
            return
        amount, covered = max(self.random.randint(-3, 12), 0), wallet.covered(hold_id)
        result = self.call("try_capture_hold", owner, hold_id, amount)
        hold = wallet.holds.pop(hold_id)
        fits = amount <= wallet.available() and not wallet.budgets_in_the_way(amount, hold.spender)
        assert result.ok == (amount <= covered or fits)
        if not result.ok:
            wallet.holds[hold_id] = hold
            return
        if amount:
            wallet.spend(result.entry_id, amount, hold.spender)
        wallet.expire()
        assert result.balance == wallet.balance()

    def refund(self, owner, wallet):
        if not (entry := self.pick([entry for entry in wallet.spends if entry > 0][-4:])):
            return
        amount = self.random.randint(1, 8)
        if amount > len(wallet.spends[entry].paid_by):
            with raises("22023", "refund_too_large"):
                self.call("refund_credits", owner, entry, amount)
        else:
            wallet.refund(entry, amount)
            assert self.call("refund_credits", owner, entry, amount).balance == wallet.balance()

    def revoke(self, owner, wallet):
        if entry := self.pick(list(wallet.additions)[-4:]):
            assert self.call("revoke_grant", owner, entry).requested == -wallet.revoke(entry)

    def transfer(self, owner, wallet):
        (other,) = self.wallets.keys() - {owner}
        amount, spender, _ = self.some_spend()
        result = self.call("try_transfer_credits", owner, other, amount, spender=list(spender))
        is_capped = wallet.budgets_in_the_way(amount, spender)
        assert result.ok == (amount <= wallet.transferable() and not is_capped)
        if result.ok:
            wallet.send(result.entry_id, amount, spender)
            self.wallets[other].add(result.to_entry_id, amount)

    def set_allowance(self, owner, wallet):
        amount, every = self.pick([0, 3, 8, 8, 20]), self.pick([1, 2, 2, 3])
        most, on_change = self.pick([0, 4, 30]), self.pick(["keep_usage", "next_period", "reset"])
        self.call(
            "set_allowance", owner, amount, every * HOUR, rollover_max=most, on_change=on_change
        )
        wallet.set_allowance(amount, every, most, on_change)

    def cancel_allowance(self, owner, wallet):
        assert self.call("cancel_allowance", owner) == bool(wallet.renews())
        if wallet.allowance:
            wallet.allowance.cancelled = True

    def set_budget(self, owner, wallet):
        spender, every, most = self.pick(SPENDERS), self.pick([2, 12]), self.random.randint(0, 40)
        self.call("set_budget", owner, list(spender), most, every * HOUR)
        wallet.budgets[spender, every] = most

    def remove_budget(self, owner, wallet):
        spender, every = self.pick(wallet.budgets) or ((), 2)
        was_there = wallet.budgets.pop((spender, every), None) is not None
        assert self.call("remove_budget", owner, list(spender), every * HOUR) == was_there

    def wait(self, *_):
        hours = self.pick([1, 1, 1, 1, 2, 9])
        for owner, wallet in self.wallets.items():
            for _ in range(hours):
                self.past.append((owner, wallet.now, wallet.balance()))
                wallet.pass_an_hour()
        self.clock.advance(hours * HOUR)
        for owner, hour, balance in self.past[-2 * hours :]:
            assert self.db.call("credit_balance", owner, as_of=instant(hour)) == balance, hour
        if self.random.random() < 0.3:
            print("sweep")
            while self.db.value("select weir_private.sweep_credits(weir_private.now())"):
                pass

    def compare(self, owner, wallet):
        balances = "select weir.credit_balance(%s), weir.credit_available(%s)"
        assert self.db.row(balances, owner, owner) == (wallet.balance(), wallet.available())

        grants = "select entry_id, remaining from weir.credit_grants where owner = %s"
        left = dict(self.db.rows(grants, owner))
        for entry in wallet.additions:
            assert left.pop(entry) == wallet.left_of(entry)
        of_allowances = sum(grant.left for grant in wallet.grants if grant.entry is None)
        # A renewal gets a row of its own only when it is recorded.
        is_recorded = "select %s < all (select due_at from weir_private.credit_owners"
        if self.db.value(f"{is_recorded} where owner = %s)", self.clock.now(), owner):
            assert sum(left.values()) == of_allowances
        assert sum(left.values()) <= of_allowances

        expected = []
        if wallet.renews():
            plan = wallet.allowance
            ends = instant(plan.grant.expires)
            expected = [(plan.period_amount, ends, plan.used(), plan.grant.left, plan.rollover)]
        view = "select amount, period_end, used, remaining, rollover from weir.credit_allowances"
        assert self.db.rows(f"{view} where owner = %s", owner) == expected

        view = "select * from weir.credit_budgets where owner = %s"
        assert {
            (tuple(row.spender), row.every / HOUR): (row.max, row.used, row.held, row.period_end)
            for row in self.db.rows(view, owner)
        } == {
            (path, every): (
                most,
                wallet.used(path, every),
                wallet.held(path),
                instant(next_boundary(wallet.now, every)),
            )
            for (path, every), most in wallet.budgets.items()
        }


@pytest.mark.parametrize(
    "moves", [PLAIN, ALLOWANCES, BUDGETS], ids=["grants", "allowances", "budgets"]
)
def test_the_ledger_agrees_with_the_model(db, weir_clock, capsys, moves):
    for seed in range(12):
        capsys.readouterr()  # a failure shows the moves of its own walk alone
        Walk(db, weir_clock, seed, moves).run(steps=60)
