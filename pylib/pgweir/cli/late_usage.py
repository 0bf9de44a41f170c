"""The commands of `pgweir credits` for tickets, and for usage that is unpaid or was lost."""

import shlex
from collections.abc import Sequence
from typing import Any, TextIO, get_args

import click

from pgweir import IdempotencyConflict, InvalidArgument, TicketStatus, Weir
from pgweir.admission.lost_usage import read_usage
from pgweir.calls.group import executor_of
from pgweir.cli.amounts import amount_argument, minor_units_option, unit_of
from pgweir.cli.buckets import AnyBucket, currency_of, pass_bucket, print_change
from pgweir.cli.options import json_option, note_options, pass_weir, time_option
from pgweir.cli.output import amount_text, print_json, print_records, say
from pgweir.client import Calls
from pgweir.text import printable

limit_option = click.option("--limit", type=click.IntRange(1), default=100, show_default=True)


@click.command()
@click.option("--status", type=click.Choice(get_args(TicketStatus)))
@click.option("--before", type=int, metavar="HOLD_ID", help="The previous page's last hold.")
@limit_option
@json_option
@pass_bucket
def tickets(bucket: AnyBucket, as_json: bool, **page: Any) -> None:
    """List OWNER's tickets, newest first."""
    found = bucket.tickets(**page)
    print_records(found, "hold_id ticket_id status reserved reported spender expires_at", as_json)
    _offer_next_page(found, page["limit"], "--before")


@click.command()
@click.option("--after", type=int, metavar="HOLD_ID", help="The previous page's last hold.")
@limit_option
@json_option
@pass_bucket
def unpaid(bucket: AnyBucket, as_json: bool, **page: Any) -> None:
    """List what OWNER used and could not be charged, oldest first."""
    found = bucket.unpaid_usage(**page)
    print_records(found, "hold_id occurred_at amount spender description", as_json)
    _offer_next_page(found, page["limit"], "--after")
    if not found and page["after"] is None:
        _point_at_other_buckets(bucket)


@click.command()
@json_option
@pass_bucket
def collect(bucket: AnyBucket, as_json: bool) -> None:
    """Charge as much of OWNER's unpaid usage as can now be paid."""
    result = bucket.collect_unpaid()
    if as_json:
        print_json(result)
    else:
        figures = {name: getattr(result, name) for name in ("collected", "unpaid", "balance")}
        told = [f"{name} {amount_text(n, currency_of(bucket))}" for name, n in figures.items()]
        say(f"{bucket.owner} {bucket.bucket}: {', '.join(told)}")
    if not result.collected and not result.unpaid:
        _point_at_other_buckets(bucket)


def _point_at_other_buckets(bucket: AnyBucket) -> None:
    """Says where the owner does owe, so that an empty answer is not taken for no debt."""
    for name, other in Calls(executor_of(bucket)).credit_summary(bucket.owner).buckets.items():
        if other.unpaid and name != bucket.bucket:
            owed = f"bucket {name!r} has {amount_text(other.unpaid, other.currency)}"
            hint = f"Nothing is unpaid in bucket {bucket.bucket!r}, but {owed}"
            click.echo(printable(f"{hint}: add --bucket {shlex.quote(name)}"), err=True)


@click.command("record-usage")
@time_option("--occurred-at", "When the work was done")
@note_options
@click.option("--spender", multiple=True, metavar="KEY", help="Once for each key of the path.")
@json_option
@pass_bucket
@amount_argument()
def record_usage(bucket: AnyBucket, as_json: bool, **usage: Any) -> None:
    """Deduct AMOUNT for work that is done, even into debt."""
    print_change(bucket, bucket.record_usage(**usage), as_json)


@click.command("record-lost-usage")
@click.argument(
    "file", type=click.File(encoding="utf-8-sig", errors="surrogateescape"), default="-"
)
@minor_units_option
@pass_weir
def record_lost_usage(weir: Weir, file: TextIO, minor_units: bool) -> None:
    """Book the usage that clients logged as lost.

    FILE, or standard input, has one log message, or its JSON object, on each line. A line that
    fails is reported and skipped, and the exit status is then 1. A repeat writes nothing.
    On a money bucket, a line that names no currency needs --minor-units.
    """
    has_failed = False
    for number, line in enumerate(file, start=1):
        if line.isspace():
            continue
        try:
            _book(weir, read_usage(line), minor_units)
        except (InvalidArgument, IdempotencyConflict) as error:
            click.echo(printable(f"line {number}: {error}"), err=True)
            has_failed = True
    raise SystemExit(has_failed)


def _book(weir: Weir, usage: dict[str, Any], in_minor_units: bool) -> None:
    unit = unit_of(weir, usage["bucket"])
    in_currency = "currency" in usage
    if unit.currency and not (in_currency or in_minor_units):
        raise InvalidArgument(
            f"bucket {unit.bucket!r} holds money, so say what {usage['used']} means: "
            f'give the line "currency": "{unit.currency}", or add --minor-units'
        )
    bill = weir.record_lost_usage(usage)
    charged, unpaid = (
        amount_text(figure if in_currency else unit.from_ledger(int(figure)), unit.currency)
        for figure in (bill.charged, bill.unpaid)
    )
    repeat = " (billed already; nothing was written)" if bill.replayed else ""
    say(f"{usage['owner']} {unit.bucket}: charged {charged} in all, unpaid {unpaid}{repeat}")


def _offer_next_page(page: Sequence[Any], limit: int, option: str) -> None:
    if len(page) == limit:
        click.echo(f"For the next page, add {option} {page[-1].hold_id}", err=True)


COMMANDS = tickets, unpaid, collect, record_usage, record_lost_usage
