"""Seeded random moves, made on the ledger and on the model, which must agree after each.

`MODEL_SEEDS=100:140` runs other seeds. Those of one run must be within the same hundred.
"""

import os

import pytest

from tests.credits.model import (
    credit_moves as credit,
    plan_moves as plan,
    ticket_moves as ticket,
)
from tests.credits.model.walk import Walk, close_books, pause, sweep, wait

SEEDS = range(*map(int, os.environ.get("MODEL_SEEDS", "0:4").split(":")))

SPENDING = {credit.deduct: 4, credit.hold: 3, credit.capture: 3, credit.refund: 3, wait: 5}
SPENDING |= {credit.record_usage: 2, credit.add: 1, credit.grant: 1, credit.batch: 1, sweep: 0.5}
SPENDING |= {
    credit.revoke: 0.5,
    close_books: 0.7,
    plan.repeat_webhook: 1,
    plan.use_another_bucket: 0.7,
}

GRANTS = SPENDING | {credit.grant: 6, credit.add: 2, credit.revoke: 2, credit.transfer: 2}
GRANTS |= {credit.set_balance: 1, credit.extend_hold: 1, plan.set_allowance: 0.7}

ALLOWANCES = SPENDING | {plan.set_allowance: 5, plan.there_and_back: 3, plan.cancel_allowance: 0.5}
ALLOWANCES |= {credit.set_balance: 0.5, credit.transfer: 0.5, credit.extend_hold: 0.5}

PLANS = SPENDING | {plan.subscribe: 5, plan.there_and_back: 3, plan.redefine_plan: 1.5, sweep: 2}
PLANS |= {plan.set_budget: 1.5, plan.remove_budget: 0.7, plan.clear_budget: 1, credit.transfer: 0.5}
PLANS |= {plan.set_allowance: 0.4, plan.cancel_allowance: 1, plan.repeat_webhook: 2}

TICKETS = {move: weight / 3 for move, weight in SPENDING.items()}
TICKETS |= {ticket.admit: 5, ticket.report: 5, ticket.settle: 4, ticket.extend_ticket: 1.5}
TICKETS |= {ticket.collect_unpaid: 1.5, pause: 4, credit.add: 1.5, credit.grant: 2, sweep: 1}
TICKETS |= {plan.subscribe: 2.5, plan.set_budget: 0.3, ticket.rush: 2.5, ticket.outlast: 4}

MOVES = {"grants": GRANTS, "allowances": ALLOWANCES, "plans": PLANS, "tickets": TICKETS}


@pytest.mark.parametrize("kind", MOVES)
def test_the_ledger_agrees_with_the_model(db, weir_clock, capsys, topology, kind):
    for seed in SEEDS if topology == "plain" else SEEDS[:1]:
        capsys.readouterr()  # a failure shows the moves of its own walk alone
        Walk(db, weir_clock, seed).run(MOVES[kind], steps=75)
