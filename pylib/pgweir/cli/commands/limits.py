import click

from pgweir import Weir
from pgweir.cli.options import pass_weir
from pgweir.cli.output import say


@click.group("limits")
def command() -> None:
    """Step in on rate limits, breakers and leases."""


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
