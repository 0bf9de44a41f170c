"""The credit rules in plain Python, and a random walk that holds the ledger to them.

The model lives through every boundary, remembers what paid for each single credit, and counts usage
from that history. The ledger catches up lazily, skips idle periods and keeps running sums.

The model is periods, purse, allowance, wallet, budgets, subscription, tickets and customer. The
rest drives it: walk, the three files of moves, and checks.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("checks", "credit_moves", "plan_moves", "ticket_moves"))
)
