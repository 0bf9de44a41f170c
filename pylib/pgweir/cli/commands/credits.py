from collections.abc import Callable
from functools import wraps
from typing import Any
from zoneinfo import ZoneInfo

import click

from pgweir import CreditResult
from pgweir.cli import books, late_usage, owners
from pgweir.cli.amounts import amount_argument
from pgweir.cli.buckets import AnyBucket, pass_bucket, print_change, require_entry_in
from pgweir.cli.options import json_option, note_options, time_option
from pgweir.cli.output import print_csv, print_json, print_records
from pgweir.cli.usage import print_bars
from pgweir.spreadsheets import STATEMENT_COLUMNS, statement_rows
from pgweir.times import last_days, start_of, zone

_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}
overdraft_option = click.option(
    "--allow-overdraft/--no-overdraft", default=None, help="Overrule the settings."
)


@click.group("credits", commands=[*books.COMMANDS, *late_usage.COMMANDS, *owners.COMMANDS])
def command() -> None:
    """Read and change the credit ledger."""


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
    print_csv(STATEMENT_COLUMNS, statement_rows(bucket))


@command.command()
@click.option("--days", type=click.IntRange(1, 3660), default=14, show_default=True)
@click.option(
    "--by", multiple=True, metavar="KEY", help='Split by "spender" or a metadata key. Repeatable.'
)
@click.option(
    "--sum", "sums", multiple=True, metavar="KEY", help="Add up a metadata key. Repeatable."
)
@click.option("--time-zone", type=zone, default="UTC", show_default=True)
@json_option
@pass_bucket
def usage(bucket: AnyBucket, days: int, time_zone: ZoneInfo, as_json: bool, **keys: Any) -> None:
    """Draw what OWNER spent on each of the last days."""
    shown = last_days(days, time_zone)
    given = {name: names for name, names in keys.items() if names}
    lines = bucket.usage(start_of(shown[0], time_zone), time_zone=time_zone.key, **given)
    if as_json:
        print_json(lines)
    else:
        print_bars(lines, shown, time_zone, **keys)


def write_command(write: Callable[..., CreditResult[Any]]) -> click.Command:
    """Makes a command with an AMOUNT from a function that changes a bucket."""

    @command.command(write.__name__.removesuffix("_"), context_settings=_NEGATIVE_NUMBERS)
    @note_options
    @json_option
    @pass_bucket
    @amount_argument()
    @wraps(write)
    def run(bucket: AnyBucket, as_json: bool, **arguments: Any) -> None:
        print_change(bucket, write(bucket, **arguments), as_json)

    return run


@write_command
@time_option("--starts-at", "When it joins the balance")
@time_option("--expires-at", "When what is left of it goes")
@click.option("--priority", type=int, help="From 0 to 100; lower is spent first. Default: 50.")
@click.option("--category", help="Its name in the report, such as paid or promotional.")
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
@click.option("--into-debt", is_flag=True, help="Take what was spent too, as for a chargeback.")
@note_options
@json_option
@pass_bucket
@click.argument("entry_id", type=int)
@amount_argument(required=False)
def revoke(bucket: AnyBucket, entry_id: int, as_json: bool, **options: Any) -> None:
    """Take back AMOUNT of OWNER's addition ENTRY_ID, by default all that is left of it."""
    require_entry_in(bucket, entry_id)
    print_change(bucket, bucket.revoke(entry_id, **options), as_json)


@command.command()
@note_options
@json_option
@pass_bucket
@click.argument("entry_id", type=int)
@amount_argument(required=False)
def refund(bucket: AnyBucket, entry_id: int, as_json: bool, **options: Any) -> None:
    """Give back AMOUNT of OWNER's deduction ENTRY_ID, by default all that is left of it."""
    require_entry_in(bucket, entry_id)
    print_change(bucket, bucket.refund(entry_id, **options), as_json)
