import json
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any

import click

from pgweir import CreditResult, Credits, Weir
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_json, print_records, print_table, say
from pgweir.db.executor import Executor

Bucket = Credits[Executor]
_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}
bucket_option = click.option("--bucket", default="default", show_default=True)
overdraft_option = click.option(
    "--allow-overdraft/--no-overdraft", default=None, help="Overrule the settings."
)


@click.group("credits")
def command() -> None:
    """Read and change the credit ledger."""


@command.command()
@click.argument("owner")
@click.option("--bucket", help="Default: all of the owner's buckets.")
@click.option("--as-of", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601, with a zone.")
@json_option
@pass_weir
def balance(
    weir: Weir, owner: str, bucket: str | None, as_of: datetime | None, as_json: bool
) -> None:
    """Show OWNER's balances."""
    names = [bucket] if bucket else weir.credits(owner).buckets() or ["default"]
    buckets = [weir.credits(owner, name) for name in names]
    rows = [
        {"bucket": credits.bucket, "balance": credits.balance(as_of)}
        | ({} if as_of else {"available": credits.available()})
        for credits in buckets
    ]
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])


@command.command()
@click.argument("owner")
@bucket_option
@click.option("--after", type=int, metavar="ENTRY_ID", help="The previous page's last entry.")
@click.option("--limit", default=100, show_default=True)
@click.option("--newest-first", is_flag=True)
@json_option
@pass_weir
def statement(weir: Weir, owner: str, bucket: str, as_json: bool, **page: Any) -> None:
    """List OWNER's entries with a running balance."""
    lines = weir.credits(owner, bucket).statement(**page)
    print_records(lines, "entry_id created_at kind amount balance description", as_json)
    if len(lines) == page["limit"]:
        click.echo(f"For the next page, add --after {lines[-1].entry_id}", err=True)


def write_command(write: Callable[..., CreditResult[int]]) -> click.Command:
    @command.command(write.__name__.removesuffix("_"), context_settings=_NEGATIVE_NUMBERS)
    @click.argument("owner")
    @click.argument("amount", type=int)
    @bucket_option
    @click.option("--description")
    @click.option("--metadata", type=json.loads, metavar="JSON")
    @click.option("--idempotency-key")
    @json_option
    @pass_weir
    @wraps(write)
    def run(weir: Weir, owner: str, bucket: str, as_json: bool, **arguments: Any) -> None:
        result = write(weir.credits(owner, bucket), **arguments)
        if as_json:
            print_json(result)
        else:
            repeat = " (a repeat; nothing was written)" if result.replayed else ""
            say(f"{owner} {bucket}: {result.requested:+}, balance {result.balance}{repeat}")

    return run


@write_command
@click.option("--expires-at", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601.")
def add(credits: Bucket, amount: int, **options: Any) -> CreditResult[int]:
    """Add AMOUNT to OWNER's bucket."""
    return credits.add(amount, **options)


@write_command
@overdraft_option
def deduct(credits: Bucket, amount: int, **options: Any) -> CreditResult[int]:
    """Deduct AMOUNT from OWNER's bucket."""
    return credits.deduct(amount, **options)


@write_command
@overdraft_option
def set_(credits: Bucket, amount: int, **options: Any) -> CreditResult[int]:
    """Bring OWNER's bucket to a balance of AMOUNT."""
    return credits.set(amount, **options)


@command.command()
@click.argument("owner", required=False)
@json_option
@pass_weir
def verify(weir: Weir, owner: str | None, as_json: bool) -> None:
    """Check everything derived from the ledger against it. Exits 1 on a disagreement."""
    problems = weir.verify_credits(owner)
    if problems or as_json:
        print_records(problems, "owner bucket problem entry_id expected actual", as_json)
    else:
        say("The ledger and everything derived from it agree.")
    raise SystemExit(bool(problems))
