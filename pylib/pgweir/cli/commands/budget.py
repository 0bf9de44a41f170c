from typing import Any

import click

from pgweir.cli.amounts import amount_argument
from pgweir.cli.buckets import AnyBucket, calendar_options, pass_bucket
from pgweir.cli.columns import BUDGET_COLUMNS
from pgweir.cli.options import json_option
from pgweir.cli.output import print_records, say

every_option = click.option("--every", default="1 month", show_default=True, metavar="PERIOD")
spender_option = click.option(
    "--spender",
    multiple=True,
    metavar="KEY",
    help="Once for each key of the path, outermost first. Default: the whole owner.",
)


@click.group("budget")
def command() -> None:
    """Set and show the caps on spending."""


@command.command("set")
@spender_option
@every_option
@calendar_options
@json_option
@pass_bucket
@amount_argument("max")
def set_(bucket: AnyBucket, as_json: bool, **budget: Any) -> None:
    """Let a spender take at most MAX from OWNER's bucket in each period."""
    bucket.set_budget(**budget)
    of_spender = [found for found in bucket.budgets() if found.spender == list(budget["spender"])]
    print_records(of_spender, BUDGET_COLUMNS, as_json)


@command.command()
@json_option
@pass_bucket
def show(bucket: AnyBucket, as_json: bool) -> None:
    """List OWNER's budgets in their current periods."""
    print_records(bucket.budgets(), BUDGET_COLUMNS, as_json)


@command.command()
@spender_option
@every_option
@pass_bucket
def remove(bucket: AnyBucket, spender: tuple[str, ...], every: str) -> None:
    """Remove one of OWNER's budgets. Exits 1 if it is not there."""
    if not bucket.remove_budget(spender, every):
        raise _no_budget(bucket, spender, every)
    say("Removed.")


@command.command()
@spender_option
@every_option
@pass_bucket
def clear(bucket: AnyBucket, spender: tuple[str, ...], every: str) -> None:
    """Make one of OWNER's budgets forget what this period has used. Exits 1 if it is not there."""
    if not bucket.clear_budget(spender, every):
        raise _no_budget(bucket, spender, every)
    say("Cleared.")


def _no_budget(bucket: AnyBucket, spender: tuple[str, ...], every: str) -> click.ClickException:
    return click.ClickException(
        f"{bucket.owner!r} has no budget for {list(spender)} every {every!r} "
        f"in bucket {bucket.bucket!r}"
    )
