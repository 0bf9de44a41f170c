"""Moves that admit work, report it and settle it."""

from tests.admission.requests import rate
from tests.credits.model.budgets import is_for, prefixes
from tests.credits.model.credit_moves import add, denials_in
from tests.credits.model.periods import DAY, HOUR, SECOND
from tests.support import raises

RPM, TPM, STREAMS = 4, 30, 3


def limits_of(customer, amount, spender):
    """The rates and the leases that a request meets, by name and path."""
    rates = {("rpm", ()): (RPM, 1), ("tpm", ()): (TPM, amount or 1)}
    leases = {("streams", ()): STREAMS}
    plan = customer.subscription.in_force()
    if plan and plan.calls:
        paths = [path for path in prefixes(spender) if is_for("key:", path)]
        rates |= {("calls", path): (plan.calls, 1) for path in paths}
    if plan and plan.lanes:
        leases["lanes", ()] = plan.lanes
    return rates, leases


def request_of(owner, amount, spender):
    return {
        "credits": {"owner": owner, "amount": amount, "spender": spender},
        "rates": [rate(f"{owner}/rpm", RPM), rate(f"{owner}/tpm", TPM, amount or 1)],
        "leases": [{"key": f"{owner}/streams", "slots": STREAMS}],
    }


def judge(answer, customer, amount, spender):
    of_credit = customer.refusals(amount, spender) if amount else []
    of_limits = customer.tickets.in_the_way(*limits_of(customer, amount, spender))
    assert denials_in(answer)[: len(of_credit)] == of_credit
    others = answer.denials[len(of_credit) :]
    names = [each.get("name") or each["key"].split("/")[-1] for each in others]
    assert sorted(names) == sorted(name for name, _ in of_limits)
    assert answer.ok == (not answer.denials)
    return answer.ok


def admit(walk, customer):
    amount, spender = walk.amount() * walk.chance(0.8), walk.spender()
    lasts = walk.pick([6 * SECOND, 30 * SECOND, 120 * SECOND, HOUR, DAY])
    request = request_of(customer.owner, amount, spender)
    judge(walk.call("check_admission", request), customer, amount, spender)
    answer = walk.call("try_admit", request, lasts)
    walk.touch(customer)
    if judge(answer, customer, amount, spender):
        hold = customer.wallet.hold(amount, lasts, spender)
        ticket = customer.tickets.admit(hold, *limits_of(customer, amount, spender))
        customer.secrets[answer.ticket] = ticket


def rush(walk, customer):
    """Several requests at once and with credit for them, so that the rates and slots fill up."""
    for move in add, add, admit, admit, walk.pick([settle, report]), admit, admit:
        move(walk, customer)


def some_ticket(walk, customer):
    """A ticket that the sweep cannot have deleted yet."""
    secrets = customer.secrets.items()
    return walk.recent({text: each for text, each in secrets if walk.now < each.hold.ends + DAY})


def some_usage(walk):
    return walk.pick([0, 2, 5, 9, 25])


def charge(walk, customer, ticket, used, result):
    walk.touch(customer, settling=ticket)
    customer.tickets.settle(ticket, used)
    expected = used - ticket.unpaid, ticket.unpaid, customer.wallet.balance()
    assert (result.charged, result.unpaid, result.balance) == expected


def settle(walk, customer, chosen=None):
    text, ticket = chosen or some_ticket(walk, customer)
    if not ticket:
        return
    used, tokens = some_usage(walk), ("tpm", ())
    arguments = "settle_admission", text, used, {f"{customer.owner}/tpm": used}
    if not ticket.settled:
        charge(walk, customer, ticket, used, walk.call(*arguments))
        customer.tickets.correct(ticket, tokens, used)
    elif used == ticket.used == ticket.hits[tokens].cost:
        assert walk.call(*arguments).replayed
    else:
        with raises("22023", "ticket_settled"):
            walk.call(*arguments)


def report(walk, customer, chosen=None):
    text, ticket = chosen or some_ticket(walk, customer)
    if not ticket:
        return
    used, final = some_usage(walk), walk.chance(0.2)
    result = walk.call("report_usage", text, used, final=final)
    if final and (not ticket.settled or used > ticket.used):
        charge(walk, customer, ticket, used, result)
    else:
        customer.tickets.report(ticket, used)


def extend_ticket(walk, customer, chosen=None):
    text, ticket = chosen or some_ticket(walk, customer)
    if ticket and customer.tickets.is_open(ticket):
        lasts = walk.pick([45 * SECOND, 30 * HOUR])
        ticket.hold.ends = max(ticket.hold.ends, walk.now + lasts)
        assert walk.call("extend_admission", text, lasts).expires_at == ticket.hold.ends
    elif ticket:
        with raises("22023", "ticket_settled" if ticket.settled else "ticket_lapsed"):
            walk.call("extend_admission", text)


def outlast(walk, customer):
    """Work that reports, goes on until its ticket was to lapse, and settles after a write."""
    add(walk, customer)
    admit(walk, customer)
    chosen = _, ticket = next(reversed(customer.secrets.items()), (None, None))
    if ticket and customer.tickets.is_open(ticket):
        ends = ticket.hold.ends
        report(walk, customer, chosen)
        if walk.chance(0.4):
            extend_ticket(walk, customer, chosen)
        walk.wait_until(ends)
        add(walk, customer)
        walk.audits[customer].check_tickets()
        settle(walk, customer, chosen)


def collect_unpaid(walk, customer):
    result = walk.write(customer, "collect_unpaid")
    owed = sum(ticket.unpaid for ticket in customer.tickets.all)
    customer.tickets.collect()
    unpaid = sum(ticket.unpaid for ticket in customer.tickets.all)
    assert result == (owed - unpaid, unpaid, customer.wallet.balance())
