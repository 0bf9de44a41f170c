"""The commands of `pgweir credits` for all of one owner."""

from datetime import datetime
from typing import Any

import click

from pgweir import CreditSummary, Subscription, Weir
from pgweir.cli.amounts import Unit, unit_of
from pgweir.cli.buckets import open_bucket
from pgweir.cli.columns import ALLOWANCE_COLUMNS, BUDGET_COLUMNS
from pgweir.cli.options import confirm, json_option, pass_weir, time_option, yes_option
from pgweir.cli.output import print_json, print_part, print_table, say, time_text

_BUCKET_COLUMNS = "currency balance available minimum_balance unpaid"
_GRANT_COLUMNS = "entry_id amount remaining priority category starts_at expires_at description"
_HOLD_COLUMNS = "hold_id amount spender expires_at description"


@click.command()
@click.argument("owner")
@click.option("--bucket", help="Default: all of the owner's buckets.")
@time_option("--as-of", "The instant to look at")
@json_option
@pass_weir
def balance(
    weir: Weir, owner: str, bucket: str | None, as_of: datetime | None, as_json: bool
) -> None:
    """Show OWNER's balances."""
    names = [bucket] if bucket else weir.credits(owner).buckets() or ["default"]
    rows = [_balance(weir, owner, unit_of(weir, name), as_of) for name in names]
    if as_json:
        print_json(rows)
    else:
        headers = list(dict.fromkeys(name for row in rows for name in row))
        print_table(headers, [[row.get(name) for name in headers] for row in rows])


def _balance(weir: Weir, owner: str, unit: Unit, as_of: datetime | None) -> dict[str, object]:
    bucket = open_bucket(weir, owner, unit)
    return (
        {"bucket": unit.bucket, "balance": bucket.balance(as_of)}
        | ({} if as_of else {"available": bucket.available()})
        | ({"currency": unit.currency} if unit.currency else {})
    )


@click.command()
@click.argument("owner")
@json_option
@pass_weir
def summary(weir: Weir, owner: str, as_json: bool) -> None:
    """Show OWNER's plan, and all that decides what its buckets may spend."""
    found = weir.credit_summary(owner)
    if as_json:
        print_json(found)
    else:
        print_summary(found)


def subscription_text(owner: str, subscription: Subscription | None) -> str:
    """A sentence on the owner's plan, and on the change that is waiting."""
    if subscription is None:
        return f"{owner} is on no plan."
    now = f"{owner} is on plan {subscription.plan}"
    if subscription.changes_at is None:
        return f"{now}."
    then = f"plan {subscription.next_plan}" if subscription.next_plan else "no plan"
    return f"{now} until {time_text(subscription.changes_at)}, and then on {then}."


def print_summary(found: CreditSummary) -> None:
    """A line about the owner's plan, then a table for each part of the summary that has rows."""
    say(subscription_text(found.owner, found.subscription))
    print_part("Values", ["name", "value"], sorted(found.values.items()))
    buckets = found.buckets.items()
    parts: list[tuple[str, str, list[tuple[str, Any]]]] = [
        ("Buckets", _BUCKET_COLUMNS, list(buckets)),
        ("Allowances", ALLOWANCE_COLUMNS, [(n, b.allowance) for n, b in buckets if b.allowance]),
        ("Budgets", BUDGET_COLUMNS, [(n, budget) for n, b in buckets for budget in b.budgets]),
        ("Grants", _GRANT_COLUMNS, [(n, grant) for n, b in buckets for grant in b.grants]),
        ("Holds", _HOLD_COLUMNS, [(n, hold) for n, b in buckets for hold in b.holds]),
    ]
    for title, columns, records in parts:
        names = columns.split()
        rows = [[bucket, *(getattr(record, name) for name in names)] for bucket, record in records]
        print_part(title, ["bucket", *names], rows)


@click.command("close-owner")
@click.argument("owner")
@yes_option
@pass_weir
def close_owner(weir: Weir, owner: str, yes: bool) -> None:
    """End OWNER's plan, allowances, scheduled additions, watches and holds, now."""
    confirm(f"End the plan, allowances, scheduled additions, watches and holds of {owner}?", yes)
    weir.close_owner(owner)
    say(f"{owner} is closed. Its ledger, its other credit and any debt stay.")


COMMANDS = balance, summary, close_owner
