"""Arguments and options of the commands that work on one bucket."""

from collections.abc import Callable
from datetime import datetime
from decimal import Decimal, InvalidOperation
from functools import wraps
from typing import Any

import click

from pgweir import Bucket, Executor, Weir
from pgweir.cli.options import pass_weir

AnyBucket = Bucket[Executor, Any]
every_option = click.option("--every", default="1 month", show_default=True, metavar="PERIOD")


def calendar_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --every, --anchor and --time-zone."""
    anchor = click.option(
        "--anchor",
        type=datetime.fromisoformat,
        metavar="TIME",
        help="When some period starts: ISO 8601, with a zone.",
    )
    time_zone = click.option(
        "--time-zone", metavar="ZONE", help="Such as Europe/Berlin. Default: as it was, or UTC."
    )
    return every_option(anchor(time_zone(command)))


def amount(written: str) -> int | Decimal:
    """Reads a number exactly. Only a bucket with a currency takes one with decimals."""
    try:
        return Decimal(written) if "." in written else int(written)
    except (InvalidOperation, ValueError):
        raise ValueError(f"{written!r} is not an amount") from None


def pass_bucket(command: Callable[..., None]) -> Callable[..., None]:
    """Adds OWNER, --bucket, --currency and --dsn, and passes that bucket in their place."""

    @click.argument("owner")
    @click.option("--bucket", default="default", show_default=True)
    @click.option("--currency", help="A money bucket's currency. Amounts are then in its units.")
    @pass_weir
    @wraps(command)
    def with_bucket(weir: Weir, owner: str, bucket: str, currency: str | None, **rest: Any) -> None:
        if currency is not None:
            money = weir.money(owner, currency, bucket)
            money.balance()  # Checks the currency, which a listing without rows would not.
            command(money, **rest)
        elif any(isinstance(value, Decimal) for value in rest.values()):
            raise click.UsageError("an amount with decimals needs --currency, on a money bucket")
        else:
            command(weir.credits(owner, bucket), **rest)

    return with_bucket
