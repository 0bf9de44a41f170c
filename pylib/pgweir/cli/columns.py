"""The columns of the tables that several commands print."""

ALLOWANCE_COLUMNS = (
    "amount every rollover used remaining period_end next_amount overage overage_max from_plan"
)
BUDGET_COLUMNS = "spender every max used held period_end from_plan"
