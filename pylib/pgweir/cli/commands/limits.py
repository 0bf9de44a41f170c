import shlex

import click

from pgweir import Weir
from pgweir.cli.columns import print_limits
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_json, say
from pgweir.console.limits import keys_with, limits_of
from pgweir.console.readers import Reader
from pgweir.text import printable


@click.group("limits")
def command() -> None:
    """See and step in on rate limits, breakers and leases."""


@command.command()
@click.argument("part", default="")
@click.option("--after", metavar="KEY", help="The previous page's last key.")
@click.option("--limit", type=click.IntRange(1, 10000), default=50, show_default=True)
@json_option
@pass_weir
def show(weir: Weir, part: str, after: str | None, limit: int, as_json: bool) -> None:
    """Show the limits in use whose key contains PART, and whether each is refusing."""
    reader = Reader(weir)
    found = limits_of(reader, keys := keys_with(reader, part, after, limit))
    if as_json:
        print_json(found)
    elif found:
        print_limits(found)
    else:
        say(f"No limit in use has a key that contains {part!r}.")
    if len(keys) == limit:
        click.echo(printable(f"For the next page, add --after {shlex.quote(keys[-1])}"), err=True)


@command.command("reset-rate")
@click.argument("key")
@click.option("--per", help='Only the bucket with this window, such as "1 hour".')
@pass_weir
def reset_rate(weir: Weir, key: str, per: str | None) -> None:
    """Forget KEY's hits."""
    say(f"Reset {key}." if weir.reset_rate_limit(key, per) else f"{key} had no hits.")


@command.command("reset-breaker")
@click.argument("key")
@pass_weir
def reset_breaker(weir: Weir, key: str) -> None:
    """Forget KEY's failures."""
    say(f"Reset {key}." if weir.reset_breaker(key) else f"{key} had no failures.")


@command.command("break-lease")
@click.argument("key")
@pass_weir
def break_lease(weir: Weir, key: str) -> None:
    """Take KEY from its holders. A worker kills the job that held it."""
    say(f"Took {key} from {weir.break_lease(key)} holder(s).")
