"""The columns of the tables that several commands print."""

from pgweir.cli.output import print_part
from pgweir.console.readers import Row
from pgweir.console.words import instant

ALLOWANCE_COLUMNS = (
    "amount every rollover used remaining period_end next_amount overage overage_max from_plan"
)
BUDGET_COLUMNS = "spender every max used held period_end from_plan"


def print_limits(limits: list[Row]) -> None:
    """Takes rows of `weir.limits`."""
    names = "key", "kind", "duration", "used", "max", "is_refusing"
    rows = [[*map(row.get, names), row["until"] and instant(row["until"])] for row in limits]
    print_part("Limits", ["key", "kind", "per", "used", "max", "is_refusing", "until"], rows)
