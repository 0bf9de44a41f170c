"""Moves that change allowances, budgets and named plans."""

from dataclasses import replace

from tests.credits.model.allowance import Terms
from tests.credits.model.budgets import Budget
from tests.credits.model.periods import BERLIN, DAY, HOUR, NEVER, Calendar
from tests.support import raises

ON_CHANGE = ["keep_usage", "keep_usage", "next_period", "reset"]


def some_terms(walk):
    every = walk.pick(["12 hours", "1 day", "1 day", "1 week", "1 month", "1 month"])
    anchor = walk.pick(walk.anchors) if walk.chance(0.3) else None
    calendar = Calendar(every, anchor, walk.pick(["UTC", BERLIN, BERLIN]))
    limits = walk.pick([0, 3, 8, 8, 20, 20]), walk.pick([0, 4, 30]), walk.pick([0, 0, 6, 25])
    return Terms(calendar, *limits)


def some_budget(walk, every, each=""):
    calendar = Calendar.ordinary(every, walk.pick(["UTC", BERLIN, BERLIN]), walk.start.year)
    return Budget(walk.pick([0, 10, 20, 40, 40]), calendar, each)


def as_arguments(terms):
    return {
        "amount": terms.amount,
        "every": terms.calendar.every,
        "anchor": terms.calendar.anchor and terms.calendar.anchor.isoformat(),
        "time_zone": terms.calendar.zone,
        "rollover_max": terms.rollover_max,
        "overage_max": terms.overage_max,
    }


def put_allowance(walk, customer, terms, on_change):
    """A key or a reset's anchor makes the call safe to repeat later, and any is safe at once."""
    key = walk.new_key() if walk.chance(0.3) else None
    options = as_arguments(terms) | {"on_change": on_change, "idempotency_key": key}
    is_dated = on_change == "reset" and terms.calendar.anchor
    (walk.webhook if key or is_dated else walk.write)(customer, "set_allowance", **options)
    customer.set_allowance(terms, on_change)
    if walk.chance(0.2):
        walk.write(customer, "set_allowance", **options)


def set_allowance(walk, customer):
    terms, on_change = some_terms(walk), walk.pick(ON_CHANGE)
    if customer.wallet.allowance and walk.chance(0.5):
        calendar = replace(customer.wallet.allowance.next_terms.calendar, anchor=None)
        terms = replace(terms, calendar=calendar)
    if on_change == "reset":
        terms = replace(terms, calendar=replace(terms.calendar, anchor=some_event_time(walk)))
    put_allowance(walk, customer, terms, on_change)


def some_event_time(walk):
    return walk.pick([None, None, walk.now, walk.now - HOUR, walk.now - 2 * DAY])


def cancel_allowance(walk, customer):
    if customer.wallet.renews() and customer.subscription.has_allowance():
        with raises("22023", "set_by_plan"):
            walk.call("cancel_allowance", customer.owner)
    else:
        assert walk.write(customer, "cancel_allowance") == customer.wallet.renews()
        customer.cancel_allowance()


def use_another_bucket(walk, customer):
    """The model ignores it, but its renewals and expiries share the owner's ids."""
    bucket = walk.pick(["before", "later"])
    if walk.chance(0.5):
        walk.write(customer, "set_allowance", bucket=bucket, **as_arguments(some_terms(walk)))
    else:
        term = {walk.pick(["starts_at", "expires_at"]): walk.now + DAY}
        walk.write(customer, "add_credits", 5, bucket=bucket, **term)
    walk.write(customer, "try_deduct_credits", 2, bucket=bucket)


def set_budget(walk, customer):
    path, every = walk.spender(), walk.pick(["1 day", "1 month"])
    budget = some_budget(walk, every)
    zone = budget.calendar.zone
    walk.write(customer, "set_budget", list(path), budget.max, every, time_zone=zone)
    customer.budgets.own[path, every] = budget


def remove_budget(walk, customer):
    key = walk.recent(customer.budgets.own)[0]
    if key:
        assert walk.write(customer, "remove_budget", list(key[0]), key[1])
        customer.budgets.remove(key)


def clear_budget(walk, customer):
    budgets = customer.budgets
    path, every = key = walk.pick(budgets.of(walk.spender()) or [((), "1 day")])
    was_there = walk.write(customer, "clear_budget", list(path), every)
    if key not in budgets.of(path):
        assert not was_there
    elif was_there:
        budgets.clear(key)
    else:  # A budget for each spender is there only once that has spent.
        assert budgets.of(path)[key].each and not budgets.used(key)


def document_of(plan):
    budgets = [
        {"max": b.max, "every": b.calendar.every, "time_zone": b.calendar.zone}
        | {"each": b.each or None}
        for b in plan.budgets
    ]
    return {
        "name": plan.name,
        "allowances": plan.allowance and {"default": as_arguments(plan.allowance)},
        "budgets": budgets or None,
        "rates": plan.calls and {"calls": {"max_hits": plan.calls, "per": "60s", "each": "key:"}},
        "slots": plan.lanes and {"lanes": {"max": plan.lanes}},
    }


def define(walk, plan):
    allowance = some_terms(walk) if walk.chance(0.85) else None
    kinds = [("1 day", "key:"), ("1 month", "team:"), ("1 month", "")]
    budgets = tuple(some_budget(walk, *kind) for kind in kinds if walk.chance(0.35))
    on_change = walk.pick(["keep_usage", "next_period"])
    plan.define(allowance, budgets, on_change, walk.now)
    plan.calls, plan.lanes = walk.pick([None, 1, 2]), walk.pick([None, 2, 4])
    walk.call("define_plan", document_of(plan), on_change)


def redefine_plan(walk, customer):
    define(walk, customer.subscription.plan or walk.pick(walk.plans))


def change_plan(walk, customer, plan, on_change, as_of=None):
    key = walk.new_key() if walk.chance(0.3) else None
    call = ("subscribe", plan.name) if plan else ("unsubscribe",)
    options = {"as_of": as_of, "on_change": on_change, "idempotency_key": key}
    applied = (walk.webhook if key or as_of else walk.write)(customer, *call, **options)
    assert applied == customer.subscription.change(plan, as_of, on_change)


def subscribe(walk, customer):
    plan = walk.pick([*walk.plans, None])
    change_plan(walk, customer, plan, walk.pick(ON_CHANGE), some_event_time(walk))


def figures(walk, customer):
    """The balance, the allowance and what its period has used. The debt is their difference."""
    query = """select used, remaining, overage, period_end from weir.credit_allowances
               where owner = %s and bucket = 'default'"""
    allowance = walk.db.rows(query, customer.owner)
    return walk.db.call("credit_balance", customer.owner), allowance


def is_steady(customer):
    """Whether the terms in force are the last that were asked for, and nothing waits."""
    subscription, allowance = customer.subscription, customer.wallet.allowance
    return (
        customer.wallet.renews()
        and allowance.terms == allowance.next_terms
        and not allowance.withheld
        and not subscription.is_behind()
        and subscription.budgets_due == NEVER
        and not any(ticket.reported_at for ticket in customer.tickets.all)
    )


def there_and_back(walk, customer):
    if not is_steady(customer):
        return
    before, on_change = figures(walk, customer), walk.pick(ON_CHANGE[:3])
    if customer.subscription.has_allowance():
        plan = customer.subscription.plan
        change_plan(walk, customer, walk.pick([*walk.plans, None]), on_change)
        change_plan(walk, customer, plan, on_change)
    else:
        terms = customer.wallet.allowance.terms
        put_allowance(walk, customer, some_terms(walk), on_change)
        put_allowance(walk, customer, terms, on_change)
    assert figures(walk, customer) == before


def repeat_webhook(walk, customer):
    """The model hears nothing of it, so the checks then show that it changed nothing."""
    if delivered := walk.delivered[customer]:
        function, arguments, named = walk.pick(delivered)
        result = walk.write(customer, function, *arguments, **named)
        assert not result or result.replayed
