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
    select 'entries of overage', count(*) from weir.credit_entries where kind = 'overage'
    union all
    select 'changes of subscription', count(*) from weir.subscription_changes
    union all
    select 'tokens delivered', sum(delivered) from journal
    union all
    select 'tokens unpaid', coalesce(sum(amount), 0)::bigint from weir.unpaid_usage
    where owner like 'viewer:%'
    union all
    select 'tokens unreported at a kill', coalesce(sum(delivered - reported), 0)::bigint
    from journal join last_reports on description = 'stream ' || key where delivered > reported
    union all
    (select 'groups ' || status, count(*) from weir.job_groups group by 1 order by 1)
    union all
    (select 'jobs: ' || job || ' ' || status, count(*) from weir.jobs group by 1 order by 1)"""

_ERRORS = """
    select kind, error, count(*) from journal where outcome = 'error'
    group by 1, 2 order by 3 desc limit 20"""


def print_report(
    db: psycopg.Connection[Any], storm: Storm, violations: dict[str, int], seconds: float
) -> None:
    """Prints the counts of operations, effects, events and violations. It follows the audit."""
    outcomes, counts = get_args(Outcome), storm.counts
    kinds = [*sorted(counts.by_kind.items()), ("all", counts.by_outcome)]
    tables: list[tuple[list[str], list[Any]]] = [
        (["operation", *outcomes], [[kind, *(n[o] for o in outcomes)] for kind, n in kinds]),
        (["effect", "count"], db.execute(_EFFECTS).fetchall()),
        (["event", "count"], list((storm.events + storm.fleet.mishaps).items())),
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
