"""Arguments and options of the commands that work on one bucket."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from pgweir import Bucket, CreditResult, Executor, Money, Weir
from pgweir.calls.call import repeatable, scalar
from pgweir.calls.group import executor_of
from pgweir.cli.amounts import Unit, Written, unit_of
from pgweir.cli.options import pass_weir, time_option
from pgweir.cli.output import amount_text, print_json, say

AnyBucket = Bucket[Executor, Any]
bucket_option = click.option("--bucket", default="default", show_default=True)


def calendar_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --anchor and --time-zone."""
    anchor = time_option("--anchor", "When some period starts")
    time_zone = click.option(
        "--time-zone", metavar="ZONE", help="Such as Europe/Berlin. Default: as it was, or UTC."
    )
    return anchor(time_zone(command))


def open_bucket(weir: Weir, owner: str, unit: Unit) -> AnyBucket:
    """The owner's bucket, which answers in its currency if it has one."""
    if unit.currency:
        return weir.money(owner, unit.currency, unit.bucket)
    return weir.credits(owner, unit.bucket)


def currency_of(bucket: AnyBucket) -> str | None:
    """None for plain credits."""
    return bucket.currency if isinstance(bucket, Money) else None


def print_change(bucket: AnyBucket, result: CreditResult[Any], as_json: bool = False) -> None:
    """What a write did, and the balance that it left."""
    if as_json:
        print_json(result)
        return
    currency = currency_of(bucket)
    change, left = (
        amount_text(result.requested, currency, "+"),
        amount_text(result.balance, currency),
    )
    repeat = " (a repeat; nothing was written)" if result.replayed else ""
    say(f"{bucket.owner} {bucket.bucket}: {change}, balance {left}{repeat}")


def require_entry_in(bucket: AnyBucket, entry_id: int) -> None:
    """Raises if the entry is in another bucket, where an amount could mean something else."""
    check = repeatable("id_in_bucket", scalar, bucket.owner, entry_id, bucket.bucket)
    executor_of(bucket).run(check)


def pass_bucket(command: Callable[..., None]) -> Callable[..., None]:
    """Adds OWNER, --bucket, --currency and --dsn, and passes that bucket in their place.

    Each amount among the other arguments is passed in the bucket's unit.
    """

    @click.argument("owner")
    @bucket_option
    @click.option("--currency", help="A money bucket's currency. Amounts given are then in it.")
    @pass_weir
    @wraps(command)
    def with_bucket(weir: Weir, owner: str, bucket: str, currency: str | None, **rest: Any) -> None:
        unit, in_minor_units = unit_of(weir, bucket), rest.pop("minor_units", False)
        if currency is not None:
            weir.money(owner, currency, bucket).balance()  # Raises unless the bucket holds that.
        amounts = {
            name: unit.read(value, currency is not None, in_minor_units)
            for name, value in rest.items()
            if isinstance(value, Written)
        }
        command(open_bucket(weir, owner, unit), **rest | amounts)

    return with_bucket
