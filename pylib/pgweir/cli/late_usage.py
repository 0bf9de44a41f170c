"""The commands of `pgweir credits` for tickets, and for usage that is unpaid or was lost."""

import json
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, TextIO, get_args

import click

from pgweir import IdempotencyConflict, InvalidArgument, TicketStatus, Weir
from pgweir.cli.buckets import AnyBucket, amount, pass_bucket
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_change, print_json, print_records, say
from pgweir.credits.lost_usage import read_usage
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


@click.command()
@json_option
@pass_bucket
def collect(bucket: AnyBucket, as_json: bool) -> None:
    """Charge as much of OWNER's unpaid usage as can now be paid."""
    result = bucket.collect_unpaid()
    if as_json:
        print_json(result)
    else:
        say(
            f"{bucket.owner} {bucket.bucket}: collected {Decimal(result.collected):f}, "
            f"unpaid {Decimal(result.unpaid):f}, balance {Decimal(result.balance):f}"
        )


@click.command("record-usage")
@click.option(
    "--occurred-at", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601, with a zone."
)
@click.option("--description")
@click.option("--metadata", type=json.loads, metavar="JSON")
@click.option("--idempotency-key")
@click.option("--spender", multiple=True, metavar="KEY", help="Once for each key of the path.")
@json_option
@pass_bucket
@click.argument("amount", type=amount)
def record_usage(bucket: AnyBucket, as_json: bool, **usage: Any) -> None:
    """Deduct AMOUNT for work that is done, even into debt."""
    print_change(bucket.owner, bucket.bucket, bucket.record_usage(**usage), as_json)


@click.command("record-lost-usage")
@click.argument("file", type=click.File(encoding="utf-8", errors="surrogateescape"), default="-")
@pass_weir
def record_lost_usage(weir: Weir, file: TextIO) -> None:
    """Book the usage that clients logged as lost.

    FILE, or standard input, has the JSON object of one log message on each line. A line that
    fails is reported and skipped, and the exit status is then 1. A repeat writes nothing.
    """
    has_failed = False
    for number, line in enumerate(file, start=1):
        if line.isspace():
            continue
        try:
            usage = read_usage(line)
            print_change(usage["owner"], usage["bucket"], weir.record_lost_usage(usage))
        except (InvalidArgument, IdempotencyConflict) as error:
            click.echo(printable(f"line {number}: {error}"), err=True)
            has_failed = True
    raise SystemExit(has_failed)


def _offer_next_page(page: Sequence[Any], limit: int, option: str) -> None:
    if len(page) == limit:
        click.echo(f"For the next page, add {option} {page[-1].hold_id}", err=True)


COMMANDS = tickets, unpaid, collect, record_usage, record_lost_usage
