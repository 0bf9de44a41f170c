"""Random admissions, settlements and extensions, against a model that keeps every hit."""

import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from tests.admission.requests import request
from tests.support import raises

# The clock moves by whole slices of the one-minute windows, so their answers are exact.
STEP, PER, RPM, TPM, SLOTS = 3, 60, 6, 400, 3


@dataclass
class Ticket:
    text: str
    amount: int
    admitted_at: int
    until: int
    cost: int
    settled: bool = False


@dataclass
class Model:
    now: int = 0
    balance: int = 300
    tickets: list = field(default_factory=list)
    late_hits: list = field(default_factory=list)

    def open(self):
        return [t for t in self.tickets if not t.settled and t.until > self.now]

    def available(self):
        return self.balance - sum(t.amount for t in self.open())

    def hits(self):
        recent = [t for t in self.tickets if t.admitted_at + PER > self.now]
        late = sum(cost for at, cost in self.late_hits if at + PER > self.now)
        return +Counter(rpm=len(recent), tpm=sum(t.cost for t in recent) + late)

    def in_the_way(self, amount):
        reasons = {
            "org": amount > self.available() and amount > 0,
            "rpm": self.hits()["rpm"] + 1 > RPM,
            "tpm": self.hits()["tpm"] + (amount or 1) > TPM,
            "streams": len(self.open()) >= SLOTS,
        }
        return [key for key, refuses in reasons.items() if refuses]

    def settle(self, ticket, used):
        ticket.settled = True
        charged = min(used, self.available())
        self.balance -= charged
        if ticket.admitted_at + PER <= self.now and used > ticket.cost:
            self.late_hits.append((self.now, used - ticket.cost))
        ticket.cost = used
        return charged


def admit(db, model, dice):
    amount, ttl = dice.choice([0, 20, 90, 150]), dice.choice([6, 30, 120])
    asked = request(amount, rpm=RPM, tpm=TPM, slots=SLOTS)
    checked = db.call("check_admission", asked)
    answer = db.call("try_admit", asked, timedelta(seconds=ttl))
    assert [denial["key"] for denial in answer.denials] == model.in_the_way(amount)
    assert checked.denials == answer.denials
    if answer.ok:
        model.tickets.append(Ticket(answer.ticket, amount, model.now, model.now + ttl, amount or 1))


def settle(db, model, dice):
    ticket, used = dice.choice(model.tickets[-4:]), dice.choice([0, 5, 60, 200])
    arguments = "settle_admission", ticket.text, used, {"tpm": used}
    if not ticket.settled:
        assert db.call(*arguments).charged == model.settle(ticket, used)
    elif used == ticket.cost:
        assert db.call(*arguments).replayed
    else:
        with raises("22023", "ticket_settled"):
            db.call(*arguments)


def extend(db, model, dice):
    ticket = dice.choice(model.tickets[-4:])
    if ticket in model.open():
        db.call("extend_admission", ticket.text, "45 seconds")
        ticket.until = max(ticket.until, model.now + 45)
    else:
        with raises("22023", "ticket_settled" if ticket.settled else "ticket_lapsed"):
            db.call("extend_admission", ticket.text)


def top_up(db, model, dice):
    db.call("add_credits", "org", 80)
    model.balance += 80


def sweep(db, model, dice):
    db.run("call weir.sweep()")


@pytest.mark.parametrize("seed", range(3))
def test_tickets_agree_with_the_model(db, taken, weir_clock, seed):
    dice, model = random.Random(seed), Model()
    db.call("add_credits", "org", model.balance)
    admit(db, model, dice)
    for _ in range(200):
        dice.choices([admit, settle, extend, top_up, sweep], [8, 6, 3, 2, 1])[0](db, model, dice)
        if seconds := STEP * dice.choice([0, 0, 0, 1, 2, 9]):
            weir_clock.advance(timedelta(seconds=seconds))
            model.now += seconds
        assert taken() == (model.available(), model.hits(), +Counter(streams=len(model.open())))
    assert db.call("credit_balance", "org") == model.balance
    assert db.call_rows("verify_credits") == []
