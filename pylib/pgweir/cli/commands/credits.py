import json
import sys
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any
from zoneinfo import ZoneInfo

import click

from pgweir import CreditResult, Weir
from pgweir.cli import late_usage
from pgweir.cli.buckets import AnyBucket, amount, pass_bucket
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_change, print_json, print_records, print_table, say
from pgweir.cli.statements import write_statement
from pgweir.cli.usage import last_days, print_bars, start_of, zone

_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}
overdraft_option = click.option(
    "--allow-overdraft/--no-overdraft", default=None, help="Overrule the settings."
)


@click.group("credits", commands=late_usage.COMMANDS)
def command() -> None:
    """Read and change the credit ledger."""


@command.command()
@click.argument("owner")
@click.option("--bucket", help="Default: all of the owner's buckets.")
@click.option("--as-of", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601, with a zone.")
@json_option
@pass_weir
def balance(
    weir: Weir, owner: str, bucket: str | None, as_of: datetime | None, as_json: bool
) -> None:
    """Show OWNER's balances."""
    names = [bucket] if bucket else weir.credits(owner).buckets() or ["default"]
    buckets = [weir.credits(owner, name) for name in names]
    rows = [
        {"bucket": credits.bucket, "balance": credits.balance(as_of)}
        | ({} if as_of else {"available": credits.available()})
        for credits in buckets
    ]
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])


@command.command()
@click.option("--after", type=int, metavar="ENTRY_ID", help="The previous page's last entry.")
@click.option("--limit", default=100, show_default=True)
@click.option("--newest-first", is_flag=True)
@json_option
@pass_bucket
def statement(bucket: AnyBucket, as_json: bool, **page: Any) -> None:
    """List OWNER's entries with a running balance."""
    lines = bucket.statement(**page)
    print_records(lines, "entry_id created_at kind amount balance spender description", as_json)
    if len(lines) == page["limit"]:
        click.echo(f"For the next page, add --after {lines[-1].entry_id}", err=True)


@command.command()
@pass_bucket
def export(bucket: AnyBucket) -> None:
    """Write all of OWNER's statement as CSV, in UTF-8."""
    with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as file:
        write_statement(bucket, file)


@command.command()
@click.option("--days", type=click.IntRange(1, 3660), default=14, show_default=True)
@click.option("--by", metavar="KEY", help='Split each day by "spender", or by a metadata key.')
@click.option("--time-zone", type=zone, default="UTC", show_default=True)
@json_option
@pass_bucket
def usage(bucket: AnyBucket, days: int, by: str | None, time_zone: ZoneInfo, as_json: bool) -> None:
    """Draw what OWNER spent on each of the last days."""
    shown = last_days(days, time_zone)
    lines = bucket.usage(start_of(shown[0], time_zone), by=by, time_zone=time_zone.key)
    if as_json:
        print_json(lines)
    else:
        print_bars(lines, shown, time_zone, by)


def write_command(write: Callable[..., CreditResult[Any]]) -> click.Command:
    @command.command(write.__name__.removesuffix("_"), context_settings=_NEGATIVE_NUMBERS)
    @click.option("--description")
    @click.option("--metadata", type=json.loads, metavar="JSON")
    @click.option("--idempotency-key")
    @json_option
    @pass_bucket
    @click.argument("amount", type=amount)
    @wraps(write)
    def run(bucket: AnyBucket, as_json: bool, **arguments: Any) -> None:
        print_change(bucket.owner, bucket.bucket, write(bucket, **arguments), as_json)

    return run


@write_command
@click.option("--expires-at", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601.")
def add(credits: AnyBucket, **options: Any) -> CreditResult[Any]:
    """Add AMOUNT to OWNER's bucket."""
    return credits.add(**options)


@write_command
@overdraft_option
@click.option("--spender", multiple=True, metavar="KEY", help="Once for each key of the path.")
def deduct(credits: AnyBucket, **options: Any) -> CreditResult[Any]:
    """Deduct AMOUNT from OWNER's bucket."""
    return credits.deduct(**options)


@write_command
@overdraft_option
def set_(credits: AnyBucket, **options: Any) -> CreditResult[Any]:
    """Bring OWNER's bucket to a balance of AMOUNT."""
    return credits.set(options.pop("amount"), **options)


@command.command()
@click.argument("owner", required=False)
@json_option
@pass_weir
def verify(weir: Weir, owner: str | None, as_json: bool) -> None:
    """Check everything derived from the ledger against it. Exits 1 on a disagreement."""
    problems = weir.verify_credits(owner)
    if problems or as_json:
        print_records(problems, "owner bucket problem entry_id expected actual", as_json)
    else:
        say("The ledger and everything derived from it agree.")
    raise SystemExit(bool(problems))
