"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from pgweir import Weir

dsn_option = click.option(
    "--dsn",
    envvar="PGWEIR_DSN",
    default="",
    help="The database, as a libpq string. Default: PGWEIR_DSN, then the PG* variables.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def pass_weir(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --dsn, and passes a client for it as the first argument."""

    @dsn_option
    @wraps(command)
    def with_weir(dsn: str, **arguments: Any) -> None:
        with Weir(dsn) as weir:
            command(weir, **arguments)

    return with_weir
