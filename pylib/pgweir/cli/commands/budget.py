from typing import Any

import click

from pgweir.cli.buckets import AnyBucket, amount, calendar_options, every_option, pass_bucket
from pgweir.cli.options import json_option
from pgweir.cli.output import print_records, say

_COLUMNS = "spender every max used held period_end"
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
@calendar_options
@json_option
@pass_bucket
@click.argument("max", type=amount)
def set_(bucket: AnyBucket, as_json: bool, **budget: Any) -> None:
    """Let a spender take at most MAX from OWNER's bucket in each period."""
    bucket.set_budget(**budget)
    of_spender = [found for found in bucket.budgets() if found.spender == list(budget["spender"])]
    print_records(of_spender, _COLUMNS, as_json)


@command.command()
@json_option
@pass_bucket
def show(bucket: AnyBucket, as_json: bool) -> None:
    """List OWNER's budgets in their current periods."""
    print_records(bucket.budgets(), _COLUMNS, as_json)


@command.command()
@spender_option
@every_option
@pass_bucket
def remove(bucket: AnyBucket, spender: tuple[str, ...], every: str) -> None:
    """Remove one of OWNER's budgets. Exits 1 if it is not there."""
    if not bucket.remove_budget(spender, every):
        raise click.ClickException(
            f"{bucket.owner!r} has no budget for {list(spender)} every {every!r} "
            f"in bucket {bucket.bucket!r}"
        )
    say("Removed.")
