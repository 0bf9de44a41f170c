"""What a run did, and what its audit found."""

from typing import Any, get_args

import click
import psycopg

from pgweir.cli.output import print_table
from stress.journal import Outcome
from stress.storm import Storm

_EFFECTS = """
    select 'ledger entries', count(*) from weir.credit_entries
    union all
    select 'rows of history', count(*) from weir.lifecycle_history
    union all
    select 'allowance renewals', count(*) - count(distinct owner) from weir.credit_entries
    where kind = 'allowance' and refers_to is null
    union all
    (select 'jobs: ' || job || ' ' || status, count(*) from weir.jobs group by 1 order by 1)"""

_ERRORS = """
    select kind, error, count(*) from journal where outcome = 'error'
    group by 1, 2 order by 3 desc limit 20"""


def print_report(
    db: psycopg.Connection[Any], storm: Storm, violations: dict[str, int], seconds: float
) -> None:
    """Prints the counts of operations, effects, faults and violations. It follows the audit."""
    outcomes, counts = get_args(Outcome), storm.counts
    kinds = [*sorted(counts.by_kind.items()), ("all", counts.by_outcome)]
    tables: list[tuple[list[str], list[Any]]] = [
        (["operation", *outcomes], [[kind, *(n[o] for o in outcomes)] for kind, n in kinds]),
        (["effect", "count"], db.execute(_EFFECTS).fetchall()),
        (["fault", "count"], list(storm.faults.items())),
        (["operation", "unexpected error", "count"], db.execute(_ERRORS).fetchall()),
        (["check", "violations"], list(violations.items())),
    ]
    for headers, rows in tables:
        if rows:
            print_table(headers, rows)
            click.echo()
    click.echo(
        f"{counts.answered():,} operations in {seconds:,.0f} s, "
        f"with {sum(violations.values()):,} violations"
    )
