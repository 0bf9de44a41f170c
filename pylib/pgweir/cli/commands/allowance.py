from typing import Any

import click

from pgweir.cli.buckets import AnyBucket, amount, calendar_options, pass_bucket
from pgweir.cli.options import json_option
from pgweir.cli.output import print_json, print_records, say

_COLUMNS = "amount every rollover used remaining period_end next_amount"


@click.group("allowance")
def command() -> None:
    """Set and show the credit that renews each period."""


@command.command("set")
@calendar_options
@click.option("--rollover-max", type=amount, help="The most that is carried over. Default: 0.")
@click.option(
    "--on-change",
    type=click.Choice(["keep_usage", "next_period", "reset"]),
    default="keep_usage",
    show_default=True,
    help="What another amount or calendar does to the current period.",
)
@json_option
@pass_bucket
@click.argument("amount", type=amount)
def set_(bucket: AnyBucket, as_json: bool, **plan: Any) -> None:
    """Give OWNER's bucket AMOUNT for each period."""
    bucket.set_allowance(**plan)
    _show(bucket, as_json)


@command.command()
@json_option
@pass_bucket
def show(bucket: AnyBucket, as_json: bool) -> None:
    """Show OWNER's allowance in its current period."""
    _show(bucket, as_json)


@command.command()
@pass_bucket
def cancel(bucket: AnyBucket) -> None:
    """Stop renewing OWNER's allowance. Exits 1 if there is none."""
    if not bucket.cancel_allowance():
        raise click.ClickException(_none_in(bucket))
    say("Cancelled. This period's credit stays until the period ends.")


def _show(bucket: AnyBucket, as_json: bool) -> None:
    allowance = bucket.allowance()
    if as_json:
        print_json(allowance)
    elif allowance:
        print_records([allowance], _COLUMNS, as_json=False)
    else:
        say(_none_in(bucket))


def _none_in(bucket: AnyBucket) -> str:
    return f"{bucket.owner!r} has no allowance in bucket {bucket.bucket!r}"
