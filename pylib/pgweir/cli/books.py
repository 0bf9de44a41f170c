"""The commands of `pgweir credits` for finance: the roll-forward, closing, and the audit."""

from dataclasses import astuple, replace
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import click

from pgweir import CreditProblem, Weir, times
from pgweir.cli.amounts import Unit, unit_of
from pgweir.cli.buckets import bucket_option
from pgweir.cli.options import confirm, json_option, pass_weir, yes_option
from pgweir.cli.output import print_csv, print_json, print_records, print_table, say
from pgweir.text import printable

_MOVEMENT = "movement", "source", "amount", "currency"
_NO_END = datetime(9000, 1, 1, tzinfo=UTC)  # The server ends a report at its own now.
_PROBLEMS_OF_COUNTS = "extras_in", "late_entry", "rules"


@click.command()
@click.option("--month", type=times.month, metavar="YYYY-MM")
@click.option("--since", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601. Included.")
@click.option("--until", type=datetime.fromisoformat, metavar="TIME", help="Default: now.")
@click.option(
    "--time-zone",
    type=times.zone,
    default="UTC",
    show_default=True,
    help="Of the month, and of times that have none.",
)
@bucket_option
@click.option("--owner", help="Default: all owners together.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, in UTF-8.")
@json_option
@pass_weir
def report(
    weir: Weir, bucket: str, owner: str | None, as_csv: bool, as_json: bool, **period: Any
) -> None:
    """Show how a bucket's opening balances became its closing ones."""
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    lines = weir.credit_movements(*_range(**period), bucket, owner)
    if not any(line.amount for line in lines):
        click.echo(printable(f"Bucket {bucket!r} had nothing in that time; see --bucket"), err=True)
    if as_json:
        print_json(lines)
    else:
        (print_csv if as_csv else print_table)(_MOVEMENT, map(astuple, lines))


def _range(
    month: tuple[datetime, datetime] | None,
    since: datetime | None,
    until: datetime | None,
    time_zone: ZoneInfo,
) -> tuple[datetime, datetime]:
    """The instants that the options name."""
    if month and not (since or until):
        since, until = month
    elif month or not since:
        raise click.UsageError("give either --month, or --since with or without --until")
    return times.in_zone(since, time_zone), times.in_zone(until or _NO_END, time_zone)


@click.command()
@click.argument("until", type=datetime.fromisoformat)
@click.option("--time-zone", type=times.zone, help="The zone of an UNTIL that has none.")
@yes_option
@pass_weir
def close(weir: Weir, until: datetime, time_zone: ZoneInfo | None, yes: bool) -> None:
    """Close the books of all buckets before UNTIL, in ISO 8601. This cannot be undone.

    If it is interrupted, the same command goes on from there.
    """
    until = times.in_zone(until, time_zone)
    if until.tzinfo is None:
        raise click.UsageError("UNTIL needs a zone, as in 2025-04-01T00:00Z, or --time-zone")
    confirm(f"Close the books of all buckets before {until}? This cannot be undone.", yes)
    weir.close_books(until)
    say(f"The books are closed before {until}.")


@click.command()
@click.argument("owner", required=False)
@json_option
@pass_weir
def verify(weir: Weir, owner: str | None, as_json: bool) -> None:
    """Check everything derived from the ledger against it. Exits 1 on a disagreement."""
    found = weir.verify_credits(owner)
    units = {name: unit_of(weir, name) for name in {p.bucket for p in found} if name}
    problems = [_in_unit(problem, units.get(problem.bucket or "")) for problem in found]
    if problems or as_json:
        print_records(problems, "owner bucket problem entry_id expected actual", as_json)
    else:
        say("The ledger and everything derived from it agree.")
    raise SystemExit(bool(problems))


def _in_unit(problem: CreditProblem, unit: Unit | None) -> CreditProblem:
    """The problem with its figures in the bucket's unit, if they are amounts."""
    if unit is None or problem.problem in _PROBLEMS_OF_COUNTS:
        return problem
    counts = {"expected": problem.expected, "actual": problem.actual}
    amounts: dict[str, Any] = {k: unit.from_ledger(n) for k, n in counts.items() if n is not None}
    return replace(problem, **amounts)


COMMANDS = report, close, verify
