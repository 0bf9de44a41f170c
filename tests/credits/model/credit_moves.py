"""Moves that add, spend, hold and give back credit."""

from psycopg.types.json import Jsonb

from tests.credits.model.periods import DAY, HOUR, NEVER, SECOND
from tests.credits.model.purse import Grant
from tests.support import raises

NOTE = "an addition"  # tells these from an allowance's rows in weir.credit_grants
SPANS = [HOUR, 6 * HOUR, DAY, 2 * DAY, 8 * DAY, 40 * DAY]


def denials_in(result):
    return [(each["code"], each.get("spender"), each.get("used")) for each in result.denials]


def judge(result, customer, amount, spender, overdraft=False):
    """Checks the answer to a spend against the model, and returns whether it was allowed."""
    expected = customer.refusals(amount, spender, overdraft)
    assert (result.ok, denials_in(result)) == (not expected, expected)
    if expected and expected[0][0] == "insufficient_credits":
        assert result.retry_at == customer.wallet.renewal_that_affords(amount)
    return result.ok


def added(customer, entry_id, addition, movement="added"):
    customer.wallet.add(addition, movement)
    customer.additions[entry_id] = addition


def add(walk, customer):
    amount, key = walk.amount(), walk.new_key()
    result = walk.webhook(customer, "add_credits", amount, NOTE, idempotency_key=key)
    added(customer, result.entry_id, Grant(walk.now, size=amount))


def grant(walk, customer):
    starts = walk.now + walk.pick(SPANS[:4]) * walk.chance(0.25)
    # The odd second avoids a tie with an allowance, whose age depends on when it was recorded.
    expires = starts + walk.pick(SPANS) + SECOND if walk.chance(0.7) else None
    amount, priority = walk.amount(), walk.pick([10, 50, 50, 90])
    category = walk.pick([None, "paid", "promotional"])
    terms = {"starts_at": starts, "expires_at": expires, "priority": priority, "category": category}
    result = walk.write(customer, "add_credits", amount, NOTE, **terms)
    added(customer, result.entry_id, Grant(starts, expires or NEVER, amount, priority, category))


def deduct(walk, customer):
    amount, spender, overdraft = walk.amount(), walk.spender(), walk.chance(0.2)
    options = {"spender": list(spender), "allow_overdraft": overdraft}
    checked = walk.call("check_deduction", customer.owner, amount, **options)
    judge(checked, customer, amount, spender, overdraft)
    result = walk.write(customer, "try_deduct_credits", amount, **options)
    if judge(result, customer, amount, spender, overdraft):
        customer.deductions[result.entry_id] = customer.wallet.spend(amount, spender)
        assert result.balance == customer.wallet.balance()


def record_usage(walk, customer):
    amount, spender = walk.amount(), walk.spender()
    at = walk.now - walk.pick(SPANS) * walk.chance(0.9)
    options = {"spender": list(spender), "idempotency_key": walk.new_key()}
    result = walk.webhook(customer, "record_usage", amount, at, **options)
    spend = customer.wallet.spend(amount, spender, worked_at=at, counts_at=at)
    customer.deductions[result.entry_id] = spend
    assert result.balance == customer.wallet.balance()


def set_balance(walk, customer):
    balance, overdraft, wallet = walk.amount(), walk.chance(0.2), customer.wallet
    result = walk.write(customer, "try_set_credits", balance, NOTE, allow_overdraft=overdraft)
    change = balance - wallet.balance()
    assert result.ok == (change >= 0 or overdraft or wallet.available() + change >= 0)
    if change > 0:
        added(customer, result.entry_id, Grant(walk.now, size=change), "adjusted")
    elif change and result.ok:
        customer.deductions[result.entry_id] = wallet.spend(-change, movement="adjusted")


def batch(walk, _):
    changes = [
        (walk.customer(), walk.amount() * walk.pick([1, -1, -1]), walk.spender(), walk.chance(0.2))
        for _ in range(walk.pick([2, 3, 5]))
    ]
    keys = "owner", "amount", "spender", "allow_overdraft", "description"
    items = [dict(zip(keys, (who.owner, *rest, NOTE), strict=True)) for who, *rest in changes]
    walk.note("modify_credits_batch", items)
    results = walk.db.call_rows("modify_credits_batch", Jsonb(items))
    for (customer, amount, spender, overdraft), result in zip(changes, results, strict=True):
        walk.touch(customer)
        if amount > 0:
            added(customer, result.entry_id, Grant(walk.now, size=amount))
        elif judge(result, customer, -amount, spender, overdraft):
            customer.deductions[result.entry_id] = customer.wallet.spend(-amount, spender)


def transfer(walk, customer):
    (other,) = (each for each in walk.customers if each is not customer)
    amount, spender = walk.amount(), walk.spender()
    arguments = other.owner, amount, NOTE
    result = walk.write(customer, "try_transfer_credits", *arguments, spender=list(spender))
    walk.touch(other)
    is_capped = customer.budgets.in_the_way(amount, spender)
    assert result.ok == (amount <= customer.wallet.transferable() and not is_capped)
    if result.ok:
        customer.wallet.spend(amount, spender, "transferred")
        added(other, result.to_entry_id, Grant(walk.now, size=amount), "transferred")


def hold(walk, customer):
    amount, spender, lasts = walk.amount(), walk.spender(), walk.pick(SPANS)
    result = walk.write(customer, "try_hold_credits", amount, lasts, spender=list(spender))
    if judge(result, customer, amount, spender):
        customer.holds[result.hold_id] = customer.wallet.hold(amount, lasts, spender)


def extend_hold(walk, customer):
    hold_id, held = walk.recent(customer.holds)
    if held and customer.wallet.covered(held):
        lasts = walk.pick(SPANS)
        held.ends = max(held.ends, walk.now + lasts)
        assert walk.call("extend_hold", customer.owner, hold_id, lasts) == held.ends


def capture(walk, customer):
    hold_id, held = walk.recent(customer.holds)
    if not held:
        return
    amount = walk.amount() * walk.chance(0.75)
    result = walk.write(customer, "try_capture_hold", hold_id, amount)
    covered, held.settled = customer.wallet.covered(held), True
    assert result.ok == (amount <= covered or not customer.refusals(amount, held.spender))
    held.settled = result.ok
    if result.ok:
        spend = customer.wallet.capture(customer.holds.pop(hold_id), amount)
        customer.deductions |= {result.entry_id: spend} if amount else {}
        assert result.balance == customer.wallet.balance()


def refund(walk, customer):
    entry_id, spend = walk.recent(customer.deductions)
    if not spend:
        return
    amount = walk.dice.randint(1, len(spend.paid_by) + 1)
    if amount > len(spend.paid_by):
        with raises("22023", "refund_too_large"):
            walk.call("refund_credits", customer.owner, entry_id, amount)
        return
    result = walk.write(customer, "refund_credits", entry_id, amount)
    customer.wallet.refund(spend, amount)
    assert result.balance == customer.wallet.balance()


def revoke(walk, customer):
    entry_id, addition = walk.recent(customer.additions)
    if not addition:
        return
    into_debt = walk.chance(0.5)
    walk.touch(customer)
    most = customer.wallet.revocable(addition, into_debt)
    amount = walk.dice.randint(1, most) if most and walk.chance(0.4) else None
    options = {"into_debt": into_debt, "idempotency_key": walk.new_key()}
    result = walk.webhook(customer, "revoke_grant", entry_id, amount, **options)
    customer.wallet.revoke(addition, amount or most, into_debt)
    assert result.balance == customer.wallet.balance()
