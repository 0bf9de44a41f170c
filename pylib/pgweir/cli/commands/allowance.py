from typing import Any

import click

from pgweir.cli.amounts import amount, amount_argument
from pgweir.cli.buckets import AnyBucket, calendar_options, pass_bucket
from pgweir.cli.columns import ALLOWANCE_COLUMNS
from pgweir.cli.options import idempotency_option, json_option, on_change_option
from pgweir.cli.output import print_json, print_records, say


@click.group("allowance")
def command() -> None:
    """Set and show the credit that renews each period."""


@command.command("set")
@click.option("--every", metavar="PERIOD", help="Default: as it was, or 1 month.")
@calendar_options
@click.option(
    "--rollover-max", type=amount, help="The most that is carried over. Default: as it was, or 0."
)
@click.option(
    "--overage-max",
    type=amount,
    help="The most that a period may spend beyond the balance. Default: as it was, or 0.",
)
@on_change_option("keep_usage")
@idempotency_option
@json_option
@pass_bucket
@amount_argument()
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
        print_records([allowance], ALLOWANCE_COLUMNS, as_json=False)
    else:
        say(_none_in(bucket))


def _none_in(bucket: AnyBucket) -> str:
    return f"{bucket.owner!r} has no allowance in bucket {bucket.bucket!r}"
