"""Options that several commands share."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any, get_args

import click

from pgweir import OnChange, Weir
from pgweir.text import argument_value, printable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
dsn_option = click.option(
    "--dsn",
    envvar="PGWEIR_DSN",
    default="",
    help="The database, as a libpq string. Default: PGWEIR_DSN, then the PG* variables.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
idempotency_option = click.option("--idempotency-key", help="A repeat with it changes nothing.")
yes_option = click.option("--yes", is_flag=True, help="Do not ask.")


def time_option(name: str, meaning: str) -> Decorator:
    """An option that is an instant."""
    described = f"{meaning}: ISO 8601, with a zone."
    return click.option(name, type=datetime.fromisoformat, metavar="TIME", help=described)


def args_option(meaning: str) -> Decorator:
    """Adds --arg, which gives the mapping `args`, or None."""

    def by_name(context: object, option: object, pairs: tuple[str, ...]) -> dict[str, Any] | None:
        if any("=" not in pair for pair in pairs):
            raise click.BadParameter("write it as NAME=VALUE")
        split = (pair.split("=", 1) for pair in pairs)
        return {name: argument_value(text) for name, text in split} or None

    described = f"{meaning}; repeatable. VALUE is JSON, or else text."
    return click.option(
        "--arg", "args", multiple=True, callback=by_name, metavar="NAME=VALUE", help=described
    )


def on_change_option(default: OnChange) -> Decorator:
    """Adds --on-change."""
    return click.option(
        "--on-change",
        type=click.Choice(get_args(OnChange)),
        default=default,
        show_default=True,
        help="What the change does to the current period.",
    )


def confirm(question: str, yes: bool) -> None:
    """Ends the command with status 1 unless the user agrees, or gave --yes."""
    if not yes:
        click.confirm(printable(question), abort=True, err=True)


def pass_weir(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --dsn, and passes a client for it as the first argument."""

    @dsn_option
    @wraps(command)
    def with_weir(dsn: str, **arguments: Any) -> None:
        with Weir(dsn) as weir:
            command(weir, **arguments)

    return with_weir


def note_options(write: Callable[..., None]) -> Callable[..., None]:
    """Adds what any write may carry."""
    description = click.option("--description")
    metadata = click.option("--metadata", type=json.loads, metavar="JSON")
    return description(metadata(idempotency_option(write)))
